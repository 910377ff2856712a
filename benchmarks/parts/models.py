"""Reading prompts, training experts and training adapters, in models with random weights.

Each variant is timed in turns with bfloat16, in the same mode. Compiled means `layer.compile()` on
each layer.
"""

import copy
import gc
import importlib.util
import statistics
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
import transformers

import lowprec.torch as lpt
from parts.training import milliseconds_of

SEQUENCE, ROUNDS, STEPS = 2048, 5, 4
TOLERANCE = 0.85  # Of a norm. Four bits move a random model's gradient by 0.7; a fault, by 1.
_SHARED: dict[str, Any] = {"vocab_size": 256, "use_cache": False, "num_attention_heads": 32}
_WIDE = _SHARED | {"hidden_size": 4096, "intermediate_size": 14336, "num_key_value_heads": 8}
MODELS = {
    "llama": transformers.LlamaConfig(num_hidden_layers=4, **_WIDE),
    "qwen3-moe": transformers.Qwen3MoeConfig(
        num_hidden_layers=2, head_dim=128, num_experts=128, moe_intermediate_size=768, **_SHARED
    ),
    "mixtral": transformers.MixtralConfig(num_hidden_layers=1, **_WIDE),
}


def _torchao(element: str, model: Any) -> None:
    from torchao import quantization as ao

    fp8 = partial(ao.Float8DynamicActivationFloat8WeightConfig, granularity=ao.PerRow())
    config = fp8 if element == "fp8" else ao.Int8DynamicActivationInt8WeightConfig
    ao.quantize_(model, config(set_inductor_config=False))  # It would change every variant's.


def _packing(format: str, activations: str | None = None) -> Callable[[Any], Any]:
    return partial(lpt.quantize_model, format=format, activations=activations)


VARIANTS: dict[str, Callable[[Any], Any]] = {
    "bfloat16": lambda model: model,
    **{f"torchao {element}": partial(_torchao, element) for element in ("fp8", "int8")},
    **{name: _packing(name, "dynamic") for name in ("fp8-row", "int8-row", "fp8-128x128")},
    **{f"{name} by fp8-row": _packing(name, "fp8-row") for name in ("int4", "mxfp4")},
    **{name: _packing(name) for name in ("nf4", "int4")},
    "fp8-blockwise": partial(lpt.swap_linear, recipe="fp8-blockwise"),
}


class Job(NamedTuple):
    work: str  # "read", "train" or "lora".
    model: str
    tokens: int
    mode: str
    targets: dict[str, float | None]  # The least speed-up of each variant.

    def __str__(self) -> str:
        return " ".join(map(str, self[:4]))


_IN_8_BITS = {"torchao fp8": None, "fp8-row": 1.55, "torchao int8": None, "int8-row": 1.55}
JOBS = [
    Job("read", "llama", 8192, "compiled", _IN_8_BITS),
    Job("read", "llama", 8192, "compiled", {"int4 by fp8-row": 1.15, "mxfp4 by fp8-row": 1.35}),
    Job("read", "llama", 8192, "eager", {"torchao fp8": None, "fp8-row": 1.35}),
    Job("read", "qwen3-moe", 8192, "eager", {"fp8-128x128": 1.6}),
    Job("train", "qwen3-moe", 16384, "eager", {"fp8-blockwise": 1.5}),
    Job("train", "mixtral", 16384, "eager", {"fp8-blockwise": 1.35}),
    Job("train", "qwen3-moe", 16384, "compiled", {"fp8-blockwise": 1.15}),
    Job("train", "mixtral", 16384, "compiled", {"fp8-blockwise": 1.15}),
    Job("lora", "llama", 512, "eager", {"nf4": 0.95, "int4": 0.95}),
    Job("lora", "llama", 8192, "eager", {"nf4": 0.97, "int4": 0.97}),
]


class Runner:
    def __init__(self, job: Job, base: Any, variant: str) -> None:
        self._job, self._model = job, copy.deepcopy(base).train(job.work != "read")
        VARIANTS[variant](self._model)
        torch.manual_seed(1)
        if job.work == "lora":
            import peft

            peft.get_peft_model(self._model, peft.LoraConfig(r=16, target_modules="all-linear"))
        for layer in self._model.layers if job.mode == "compiled" else ():
            layer.compile(dynamic=False)
        shape = max(job.tokens // SEQUENCE, 1), min(job.tokens, SEQUENCE)
        like = {"device": base.device, "dtype": torch.bfloat16}
        # Tokens that all differ, so that the experts get even shares.
        self._input, self._gradient = torch.randn(2, *shape, base.config.hidden_size, **like)

    def step(self) -> Any:
        """The output, or else the first gradient that is not zero."""
        with torch.set_grad_enabled(self._job.work != "read"):
            output = self._model(inputs_embeds=self._input).last_hidden_state
        if self._job.work == "read":
            return output
        output.backward(self._gradient)
        layer = self._model.layers[0].self_attn.v_proj
        gradient = (layer.lora_B["default"] if self._job.work == "lora" else layer).weight.grad
        self._model.zero_grad()
        return gradient

    def milliseconds(self) -> float:
        return milliseconds_of(self.step, STEPS)


def measure(job: Job, variants: list[str]) -> dict[str, dict]:
    torch.compiler.reset()
    gc.collect()
    torch.manual_seed(0)
    with torch.device("cuda"):
        base = transformers.AutoModel.from_config(MODELS[job.model], dtype=torch.bfloat16)
    runners = {name: Runner(job, base, name) for name in ("bfloat16", *variants)}
    del base
    exact, *others = (runner.step().float() for runner in runners.values())
    errors = [float((own - exact).norm() / exact.norm()) for own in (exact, *others)]
    if not all(0 < error < TOLERANCE for error in errors[1:]):
        raise AssertionError(f"{job}: {variants} are {errors[1:]} of its norm from bfloat16")
    rounds = [[runner.milliseconds() for runner in runners.values()] for _ in range(ROUNDS)]
    times = [*map(statistics.median, zip(*rounds, strict=True))]
    figures = zip(runners, times, errors, strict=True)
    return {name: {"ms": ms, "speed-up": times[0] / ms, "error": e} for name, ms, e in figures}


def rows(wanted: Callable[[str], Any], with_peers: bool) -> Iterator[dict]:
    has_torchao = with_peers and importlib.util.find_spec("torchao")
    for job in JOBS:
        names = [n for n in job.targets if wanted(f"{job} {n}") and (has_torchao or job.targets[n])]
        # Past this limit, the later variants' layers would run eagerly.
        with torch._dynamo.config.patch(recompile_limit=32):
            figures = measure(job, names) if names else {}
        for name, own in figures.items():
            row = {"job": f"{job} {name}", **own}
            target = job.targets.get(name)
            yield row | {"target": str(target), "met": own["speed-up"] >= target} if target else row
