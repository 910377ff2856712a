"""Forward plus backward of a Llama with random weights, beside bfloat16 and torchao's float8."""

import copy
import gc
import importlib.util
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from transformers import LlamaConfig, LlamaModel

from lowprec.torch import swap_linear, update_scales

SEQUENCE, ROUNDS, STEPS = 2048, 7, 5
TOLERANCE = 0.25  # Of a norm. FP8 moves a random model's gradients by about half of this.
RECIPE_TOLERANCE = 0.35  # e5m2 gradients and MX scales move them further.


class Size(NamedTuple):
    hidden: int
    mlp: int
    layers: int
    tokens: int


SIZES = {"large": Size(4096, 14336, 2, 8192), "small": Size(2048, 8192, 4, 4096)}
MODES = {"eager": None, "compiled": "default", "graphs": "reduce-overhead"}
# For each size and mode, the variants that are timed beside bfloat16. A target is the variant to
# compare with, and the least speed-up over it.
RUNS: dict[tuple[str, str], dict[str, tuple[str, float] | None]] = {
    ("large", "compiled"): {
        "torchao": None,
        "fp8-1x128": ("bfloat16", 1.25),
        "fp8": ("torchao", 1.0),
    },
    ("large", "eager"): {"fp8-1x128": ("bfloat16", 1.15)},
    ("small", "compiled"): {"torchao": None, "fp8-1x128": ("torchao", 1.0)},
    ("small", "graphs"): {"fp8-1x128": ("bfloat16", 1.0)},
    ("small", "eager"): {"fp8-1x128": ("bfloat16", 1 / 1.4)},
}
RECIPES = ("fp8-blockwise", "fp8-current", "fp8-delayed", "mxfp8")


def _llama(size: Size) -> Any:
    torch.manual_seed(0)
    config = LlamaConfig(
        hidden_size=size.hidden,
        intermediate_size=size.mlp,
        num_hidden_layers=size.layers,
        num_attention_heads=32,
        num_key_value_heads=8,
        vocab_size=256,
        use_cache=False,
    )
    with torch.device("cuda"):
        return LlamaModel(config).bfloat16()


def milliseconds_of(step: Callable[[], Any], count: int) -> float:
    """By the wall clock, after one more step."""
    step()
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(count):
        step()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / count * 1e3


class Trainer:
    def __init__(self, base: Any, size: Size, variant: str, mode: str) -> None:
        self.model = copy.deepcopy(base)
        if variant == "torchao":
            from torchao.float8 import convert_to_float8_training

            convert_to_float8_training(self.model)
        elif variant in RECIPES:
            swap_linear(self.model, recipe=variant)
        elif variant != "bfloat16":
            swap_linear(self.model, variant)
        self._is_delayed = variant == "fp8-delayed"
        if MODES[mode]:
            for layer in self.model.layers:
                layer.compile(mode=MODES[mode], dynamic=False)
        torch.manual_seed(1)
        shape = (size.tokens // SEQUENCE, SEQUENCE)
        self._tokens = torch.randint(256, shape, device="cuda")
        self._gradient = torch.randn(*shape, size.hidden, device="cuda", dtype=torch.bfloat16)

    def step(self) -> None:
        self.model.zero_grad()
        torch.compiler.cudagraph_mark_step_begin()
        self.model(self._tokens).last_hidden_state.backward(self._gradient)
        if self._is_delayed:  # As an optimizer's step would.
            update_scales(self.model)

    def first_gradient(self) -> Any:
        """It has passed through every layer, both ways."""
        for _ in range(4):  # Compiling, and recording any graphs.
            self.step()
        gradient = self.model.layers[0].self_attn.v_proj.weight.grad.float()
        self.model.zero_grad()
        return gradient

    def milliseconds(self) -> float:
        elapsed = milliseconds_of(self.step, STEPS)
        self.model.zero_grad()
        return elapsed

    def peak_gibibytes(self) -> float:
        """Its parameters, and the most that a step holds beside them."""
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        self.step()
        self.model.zero_grad()
        parameters = sum(parameter.nbytes for parameter in self.model.parameters())
        return (torch.cuda.max_memory_allocated() - before + parameters) / 2**30


def measure(size: str, mode: str, variants: list[str], count: int = ROUNDS) -> dict[str, dict]:
    torch.compiler.reset()
    gc.collect()
    base = _llama(SIZES[size])
    trainers = {name: Trainer(base, SIZES[size], name, mode) for name in ("bfloat16", *variants)}
    gradients = {name: trainer.first_gradient() for name, trainer in trainers.items()}
    for name in variants:
        error = float(
            (gradients[name] - gradients["bfloat16"]).norm() / gradients["bfloat16"].norm()
        )
        if not 0 < error < (RECIPE_TOLERANCE if name in RECIPES else TOLERANCE):
            raise AssertionError(f"{name}: a gradient is {error:.3f} of its norm from bfloat16's")
    # In turns, so that all meet the same clocks and the same host.
    rounds = [[trainer.milliseconds() for trainer in trainers.values()] for _ in range(count)]
    times = map(statistics.median, zip(*rounds, strict=True))
    figures = {name: {"ms": ms} for name, ms in zip(trainers, times, strict=True)}
    if mode != "graphs":  # A graph's pool does not count as allocated.
        for name, trainer in trainers.items():
            figures[name]["GiB"] = trainer.peak_gibibytes()
    return figures


def recipe_rows(wanted: Callable[[str], Any]) -> Iterator[dict]:
    for mode in ("eager", "compiled"):
        names = [name for name in RECIPES if wanted(f"recipe large {mode} {name}")]
        if not names:
            continue
        with torch._dynamo.config.patch(recompile_limit=32):  # Past it, layers would run eagerly.
            figures = measure("large", mode, names, count=3)
        for name, own in figures.items():
            speed_up = figures["bfloat16"]["ms"] / own["ms"]
            yield {"job": f"recipe large {mode} {name}", **own, "speed-up": speed_up}


def rows(wanted: Callable[[str], Any], with_peers: bool) -> Iterator[dict]:
    has_torchao = with_peers and importlib.util.find_spec("torchao")
    for (size, mode), targets in RUNS.items():
        if not wanted(job := f"train {size} {mode}"):
            continue
        figures = measure(
            size, mode, [name for name in targets if name != "torchao" or has_torchao]
        )
        for name, own in figures.items():
            row = {"job": f"{job} {name}", **own, "speed-up": figures["bfloat16"]["ms"] / own["ms"]}
            if (target := targets.get(name)) and target[0] in figures:
                met = figures[target[0]]["ms"] / own["ms"] >= target[1]
                row |= {"target": f"{target[1]:.2f} of {target[0]}", "met": met}
            yield row
        if size == "large" and "torchao" in figures:
            ours, theirs = figures["fp8-1x128"]["GiB"], figures["torchao"]["GiB"]
            yield {
                "job": f"{job} memory",
                "GiB": ours,
                "target": f"{theirs:.2f}",
                "met": ours <= theirs,
            }
