"""Generating at batch 1 from models with random weights, packed and in bfloat16.

Each variant has a process of its own, so that all compile at once and none holds another's memory.
They are then timed in turns.
"""

import multiprocessing
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
import transformers

import lowprec.torch as lpt

PROMPT, ROUNDS = 16, 3
TOLERANCE = 0.03  # Of the norm of a layer's output, against that of its dequantized weights.
VARIANTS = ("bfloat16", "int4", "nvfp4")
MODELS = {
    "llama-8b": transformers.LlamaConfig(
        vocab_size=128256,
        hidden_size=4096,
        intermediate_size=14336,
        num_hidden_layers=32,
        num_attention_heads=32,
        num_key_value_heads=8,
    ),
    # A quarter of the layers of Qwen3-30B-A3B.
    "moe": transformers.Qwen3MoeConfig(
        num_hidden_layers=12, head_dim=128, num_experts=128, moe_intermediate_size=768
    ),
}
# New tokens, and the Llama's least speed-up. Compiling takes a static cache and CUDA graphs.
MODES = {"eager": (48, 1.0), "compiled generate": (200, 1.7), "compiled loop": (200, 1.7)}
MOST_MEMORY = 0.4


def _model(name: str, variant: str) -> Any:
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(MODELS[name], dtype=torch.bfloat16)
    model.generation_config.eos_token_id = None
    if variant == "bfloat16":
        return model.eval()
    dense = model.model.layers[0].mlp
    twin = type(dense)(model.config).to("cuda", torch.bfloat16)
    lpt.quantize_model(model.eval(), variant)
    _check(dense, twin, model.config.hidden_size)
    return model


@torch.no_grad()
def _check(packed: Any, twin: Any, width: int) -> None:
    for name, parameter in twin.named_parameters():
        module, _, leaf = name.rpartition(".")
        parameter.copy_(getattr(packed.get_submodule(module), leaf))
    x = torch.randn(1, 1, width, device="cuda", dtype=torch.bfloat16)
    got, wanted = packed(x).float(), twin(x).float()
    if not (error := float((got - wanted).norm() / wanted.norm())) < TOLERANCE:
        raise AssertionError(f"a packed layer is {error:.3f} of its norm from the dequantized one")


def _generators(model: Any, prompt: Any) -> dict[str, Callable[[int], Any]]:
    """Unlike `generate`, the loop does not wait for each token before it queues the next."""
    # With a new cache for each call, the CUDA graph would be recorded again too.
    length = PROMPT + max(count for count, _ in MODES.values())
    cache = transformers.StaticCache(model.config, max_cache_len=length)
    options = {
        "past_key_values": cache,
        "compile_config": transformers.CompileConfig(fullgraph=True),
    }

    def step(tokens: Any) -> Any:
        return model(tokens, past_key_values=cache).logits[:, -1:].argmax(-1)

    compiled = torch.compile(step, mode="reduce-overhead", fullgraph=True)

    @torch.no_grad()
    def loop(count: int) -> Any:
        cache.reset()
        tokens = [prompt, step(prompt)]
        for _ in range(count - 1):
            tokens.append(compiled(tokens[-1]).clone())
        return torch.cat(tokens, 1)

    def generate(count: int) -> Any:
        cache.reset()
        return model.generate(prompt, max_new_tokens=count, **options)

    return {
        "eager": lambda count: model.generate(prompt, max_new_tokens=count),
        "compiled generate": generate,
        "compiled loop": loop,
    }


def _serve(name: str, variant: str, pipe: Any, building: Any) -> None:
    """For each mode that it is sent: tokens a second, and the most memory that was held."""
    transformers.logging.set_verbosity_error()
    prompt = torch.arange(PROMPT, device="cuda")[None]
    with building:  # All the dense models together would not fit.
        model = _model(name, variant)
        torch.cuda.empty_cache()
    generators = _generators(model, prompt)

    def run(mode: str) -> tuple[float, float]:
        torch.cuda.reset_peak_memory_stats()
        start = time.perf_counter()
        tokens = generators[mode](MODES[mode][0]).cpu()
        rate = (tokens.shape[1] - PROMPT) / (time.perf_counter() - start)
        return rate, torch.cuda.max_memory_allocated() / 2**30

    for mode in MODES:  # Compiling, and recording graphs.
        run(mode)
    pipe.send("ready")
    while mode := pipe.recv():
        pipe.send(run(mode))


def _rows_of(name: str, pipes: dict[str, Any]) -> Iterator[dict]:
    def ask(pipe: Any, mode: str) -> tuple[float, float]:
        pipe.send(mode)
        return pipe.recv()

    for mode in MODES:
        rounds = [[ask(pipe, mode) for pipe in pipes.values()] for _ in range(ROUNDS)]
        medians = [
            [*map(statistics.median, zip(*each, strict=True))] for each in zip(*rounds, strict=True)
        ]
        for variant, (rate, memory) in zip(pipes, medians, strict=True):
            speed_up, share = rate / medians[0][0], memory / medians[0][1]
            row = {"job": f"generate {name} {mode} {variant}", "tokens/s": rate, "GiB": memory}
            row |= {"speed-up": speed_up, "of its memory": share}
            if name == "llama-8b" and variant != "bfloat16":
                met = speed_up >= MODES[mode][1] and share <= MOST_MEMORY
                row |= {"target": f"{MODES[mode][1]}; {MOST_MEMORY}", "met": met}
            yield row


def rows(wanted: Callable[[str], Any], with_peers: bool) -> Iterator[dict]:
    context, processes = multiprocessing.get_context("spawn"), []
    pipes: dict[str, dict[str, Any]] = {name: {} for name in MODELS if wanted(f"generate {name}")}
    lock = context.Lock()
    try:
        for name, own in pipes.items():
            for variant in VARIANTS:
                own[variant], theirs = context.Pipe()
                processes.append(context.Process(target=_serve, args=(name, variant, theirs, lock)))
                processes[-1].start()
                theirs.close()  # So that a process which fails is an EOFError here.
        for own in pipes.values():
            for pipe in own.values():
                pipe.recv()
        for name, own in pipes.items():
            yield from _rows_of(name, own)
    finally:
        for process in processes:
            process.kill()
