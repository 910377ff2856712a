"""Fused casts to 16384 × 8192 from bfloat16, beside eager PyTorch followed by `quantize`."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch.nn import functional

import lowprec as lp
from lowprec import fused
from parts import gpu

SHAPE = (16384, 8192)
_ACTIVATIONS = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": functools.partial(functional.gelu, approximate="tanh"),
}


@functools.lru_cache(maxsize=1)
def _tensors() -> tuple[Any, ...]:
    """Gate and up as the halves of one array, then x, a residual, a place for the sum, a weight."""
    generator = torch.Generator("cuda").manual_seed(0)
    randn = functools.partial(torch.randn, device="cuda", dtype=torch.bfloat16, generator=generator)
    halves = randn(SHAPE[0], 2 * SHAPE[1]).chunk(2, -1)
    return *halves, randn(SHAPE), randn(SHAPE), randn(SHAPE), randn(SHAPE[1])


class Job(NamedTuple):
    step: str  # An activation, "rms_norm" or "residual rms_norm".
    format: str
    target: float | None = None
    options: tuple[str, ...] = ()  # Of: both, gemm, amax.

    def __str__(self) -> str:
        return " ".join((self.step, self.format, *self.options))

    def _values(self) -> Any:
        """As eager PyTorch computes them."""
        gate, up, x, residual, _, weight = _tensors()
        if self.step in _ACTIVATIONS:
            return _ACTIVATIONS[self.step](gate) * up
        x = x + residual if "residual" in self.step else x
        return functional.rms_norm(x, SHAPE[1:], weight, 1e-6)

    def _fused(self, out: Any, **options: Any) -> Any:
        gate, up, x, residual, summed, weight = _tensors()
        options["both"] = "both" in self.options
        if self.step in _ACTIVATIONS:
            return fused.gated(gate, up, self.format, activation=self.step, out=out, **options)
        if "residual" not in self.step:
            return fused.rms_norm(x, weight, self.format, out=out, **options)
        options |= {"residual": residual, "out": (out, summed)}
        return fused.rms_norm(x, weight, self.format, **options)[0]

    def measure(self, with_peer: bool = True) -> dict:
        options: dict[str, Any] = {"scale_layout": "gemm" if "gemm" in self.options else "compact"}
        if "amax" in self.options:
            options["amax"] = lp.amax(self._values())
        is_both = "both" in self.options
        quantize: Any = lp.quantize_both if is_both else lp.quantize
        wanted = quantize(self._values(), self.format, **options)
        out = quantize(torch.zeros_like(_tensors()[2]), self.format, **options)
        call = functools.partial(self._fused, out, **options)
        halves = list(zip(call(), wanted, strict=True)) if is_both else [(call(), wanted)]
        differing = max(float((q.data != other.data).float().mean()) for q, other in halves)
        if differing > 0.02:
            raise AssertionError(f"{self}: {differing:.2%} of the bytes differ from PyTorch's")

        needs_amax = lp.Format.parse(self.format)._scheme.needs_tensor_amax
        reads = 1 + (needs_amax and "amax" not in options)
        arrays = reads * (1 if self.step == "rms_norm" else 2) + ("residual" in self.step)
        moved = arrays * _tensors()[2].nbytes + sum(q.nbytes for q, _ in halves)
        speed = gpu.copy_speed(SHAPE, "bfloat16")
        row = gpu.figures(str(self), gpu.microseconds([call]), moved, speed, self.target)
        if with_peer:
            eager = [lambda: quantize(self._values(), self.format, out=wanted, **options)]
            row["eager us"] = gpu.microseconds(eager)
        return row | {"bytes unlike PyTorch's": f"{differing:.1e}"}


JOBS = [
    Job("silu", "fp8-1x128", 1.0),
    Job("silu", "mxfp4", 0.95),
    Job("silu", "nvfp4", 0.95, ("amax",)),
    Job("residual rms_norm", "fp8-row", 0.98),
    Job("residual rms_norm", "fp8-1x128", 0.98),
    *(Job(step, "fp8-1x128", None, ("gemm",)) for step in ("silu", "residual rms_norm")),
    *(Job("silu", name) for name in ("fp8-row", "nvfp4")),
    *(Job(activation, "fp8-1x128") for activation in ("gelu", "gelu_tanh")),
    *(Job("residual rms_norm", name) for name in ("mxfp8", "nvfp4")),
    *(Job("rms_norm", name) for name in ("fp8-row", "fp8-1x128")),
    *(Job(step, "fp8-1x128", None, ("both",)) for step in ("silu", "residual rms_norm")),
]


def rows(wanted: Callable[[str], Any], with_peers: bool) -> Iterator[dict]:
    yield from (job.measure(with_peers) for job in JOBS if wanted(str(job)))
