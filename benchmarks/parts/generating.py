"""Generating at batch 1 from models with random weights, packed and in bfloat16.

Compiled variants have processes of their own, so that all compile at once. Eager ones share one,
since the host's speed differs by a few percent from process to process. All are timed in turns.
"""

import gc
import multiprocessing
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import transformers

import lowprec.torch as lpt

PROMPT = 16
TOLERANCE = 0.03  # Of the norm of a layer's output, against that of its dequantized weights.
_LLAMA = transformers.LlamaConfig(
    vocab_size=128256,
    hidden_size=4096,
    intermediate_size=14336,
    num_hidden_layers=32,
    num_attention_heads=32,
    num_key_value_heads=8,
)
MODELS = {
    "llama-8b": _LLAMA,
    # A quarter of the layers of Qwen3-30B-A3B.
    "moe": transformers.Qwen3MoeConfig(
        num_hidden_layers=12, head_dim=128, num_experts=128, moe_intermediate_size=768
    ),
    "w8a8": _LLAMA,
}
# Each is compared with the first. A second word is a format for activations.
VARIANTS = dict.fromkeys(MODELS, ("bfloat16", "int4", "nvfp4")) | {
    "w8a8": ("fp8-row", "fp8-row dynamic")
}
# New tokens, rounds, and the Llama's least speed-up. Compiled modes have a static cache.
MODES = {"eager": (24, 7, 1.0), "compiled generate": (200, 3, 1.7), "compiled loop": (200, 3, 1.7)}
COMPILED = [*MODES][1:]
MOST_MEMORY, LEAST_WITH_ACTIVATIONS = 0.4, 0.9


def _model(name: str, variant: str) -> Any:
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(MODELS[name], dtype=torch.bfloat16)
    model.generation_config.eos_token_id = None
    if variant == "bfloat16":
        return model.eval()
    dense = model.model.layers[0].mlp
    twin = type(dense)(model.config).to("cuda", torch.bfloat16)
    format, _, activations = variant.partition(" ")
    lpt.quantize_model(model.eval(), format, activations=activations or None)
    _check(dense, twin, model.config.hidden_size, TOLERANCE * (3 if activations else 1))
    return model


@torch.no_grad()
def _check(packed: Any, twin: Any, width: int, tolerance: float) -> None:
    for name, parameter in twin.named_parameters():
        module, _, leaf = name.rpartition(".")
        parameter.copy_(getattr(packed.get_submodule(module), leaf))
    x = torch.randn(1, 1, width, device="cuda", dtype=torch.bfloat16)
    got, wanted = packed(x).float(), twin(x).float()
    if not (error := float((got - wanted).norm() / wanted.norm())) < tolerance:
        raise AssertionError(f"a packed layer is {error:.3f} of its norm from the dequantized one")


class Generator:
    def __init__(self, name: str, variant: str) -> None:
        transformers.logging.set_verbosity_error()
        self._model, self._prompt = _model(name, variant), torch.arange(PROMPT, device="cuda")[None]
        torch.cuda.empty_cache()
        # With a new cache for each call, the CUDA graph would be recorded again too.
        length = PROMPT + MODES[COMPILED[0]][0]
        self._cache = transformers.StaticCache(self._model.config, max_cache_len=length)
        self._compiled_step = torch.compile(self._step, mode="reduce-overhead", fullgraph=True)

    def _step(self, tokens: Any) -> Any:
        return self._model(tokens, past_key_values=self._cache).logits[:, -1:].argmax(-1)

    @torch.no_grad()
    def _tokens(self, mode: str, count: int) -> Any:
        if mode == "eager":
            return self._model.generate(self._prompt, max_new_tokens=count)
        self._cache.reset()
        if mode == "compiled generate":
            whole = transformers.CompileConfig(fullgraph=True)
            options = {"past_key_values": self._cache, "compile_config": whole}
            return self._model.generate(self._prompt, max_new_tokens=count, **options)
        # Unlike `generate`, this does not wait for each token before it queues the next.
        tokens = [self._prompt, self._step(self._prompt)]
        for _ in range(count - 1):
            tokens.append(self._compiled_step(tokens[-1]).clone())
        return torch.cat(tokens, 1)

    def __call__(self, mode: str) -> tuple[float, float]:
        """Tokens a second, and the GiB of its weights and of the most that it held beside them."""
        torch.cuda.reset_peak_memory_stats()
        before, start = torch.cuda.memory_allocated(), time.perf_counter()
        tokens = self._tokens(mode, MODES[mode][0]).cpu()
        rate = (tokens.shape[1] - PROMPT) / (time.perf_counter() - start)
        held = torch.cuda.max_memory_allocated() - before + self._model.get_memory_footprint()
        return rate, held / 2**30


def _serve(name: str, modes: list[str], variant: str, pipe: Any, building: Any) -> None:
    # What transformers imports lazily, and the GPU's context, need not wait for the lock.
    torch.zeros(1, device="cuda"), transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(MODELS[name])]
    with building:  # All the dense models together would not fit.
        generator = Generator(name, variant)
    pipe.send([generator(mode) for mode in modes])  # Compiling, and recording graphs.
    while mode := pipe.recv():
        pipe.send(generator(mode))


def _ask(pipe: Any, mode: str) -> tuple[float, float]:
    pipe.send(mode)
    return pipe.recv()


def _rows_of(name: str, mode: str, generators: list[Any]) -> Iterator[dict]:
    _, count, least = MODES[mode]
    rounds = [[generator(mode) for generator in generators] for _ in range(count)]
    medians = [
        [*map(statistics.median, zip(*each, strict=True))] for each in zip(*rounds, strict=True)
    ]
    for variant, (rate, memory) in zip(VARIANTS[name], medians, strict=True):
        speed_up, share = rate / medians[0][0], memory / medians[0][1]
        row = {"job": f"generate {name} {mode} {variant}", "tokens/s": rate, "GiB": memory}
        row |= {"speed-up": speed_up, "of its memory": share}
        if name == "llama-8b" and variant != "bfloat16":
            met = speed_up >= least and share <= MOST_MEMORY
            row |= {"target": f"{least}; {MOST_MEMORY}", "met": met}
        elif " " in variant:
            row |= {
                "target": str(LEAST_WITH_ACTIVATIONS),
                "met": speed_up >= LEAST_WITH_ACTIVATIONS,
            }
        yield row


def _compiled_rows(jobs: list[tuple[str, list[str]]]) -> Iterator[dict]:
    """Each job is a model and its modes, which a process for each variant compiles in turn."""
    context, processes = multiprocessing.get_context("spawn"), []
    lock, pipes = context.Lock(), {}
    try:
        for name, modes, variant in ((*job, each) for job in jobs for each in VARIANTS[job[0]]):
            pipes[name, modes[0], variant], theirs = context.Pipe()
            arguments = name, modes, variant, theirs, lock
            processes.append(context.Process(target=_serve, args=arguments))
            processes[-1].start()
            theirs.close()  # So that a process which fails is an EOFError here.
        for pipe in pipes.values():
            pipe.recv()
        for name, modes in jobs:
            generators = [partial(_ask, pipes[name, modes[0], each]) for each in VARIANTS[name]]
            for mode in modes:
                yield from _rows_of(name, mode, generators)
    finally:
        for process in processes:
            process.kill()
            process.join()  # So that its memory is free for what follows.


def rows(wanted: Callable[[str], Any], with_peers: bool) -> Iterator[dict]:
    chosen = {name: [m for m in COMPILED if wanted(f"generate {name} {m}")] for name in MODELS}
    for together in (("llama-8b", "moe"), ("w8a8",)):  # As many as fit.
        jobs = [(name, chosen[name]) for name in together if chosen[name]]
        if len(jobs) == 1:  # There is then room for each mode to have its own copies.
            jobs = [(name, [mode]) for name, modes in jobs for mode in modes]
        yield from _compiled_rows(jobs)
    for name in MODELS:
        if wanted(f"generate {name} eager"):
            yield from _rows_of(name, "eager", [Generator(name, each) for each in VARIANTS[name]])
            gc.collect()
            torch.cuda.empty_cache()
