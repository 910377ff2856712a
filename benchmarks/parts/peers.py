"""The same jobs in torchao and in plain PyTorch. Each gives `(codes, scales)`."""

import functools
import importlib.util
from collections.abc import Callable, Iterator
from typing import Any

import torch

import lowprec as lp


def _fp8(x: Any, group: int) -> tuple[Any, Any]:
    blocks = x.float().unflatten(-1, (-1, group))
    multiplier = 448 / blocks.abs().amax(-1, keepdim=True).clamp(min=1e-30)
    return (blocks * multiplier).clamp(-448, 448).to(torch.float8_e4m3fn), 1 / multiplier


def _mx(x: Any, name: str) -> tuple[Any, Any]:
    from torchao.prototype.mx_formats.mx_tensor import ScaleCalculationMode, to_mx

    if name == "mxfp8":
        return to_mx(x, torch.float8_e4m3fn, 32, ScaleCalculationMode.RCEIL)[::-1]
    mode = ScaleCalculationMode.FLOOR if name == "mxfp4-floor" else ScaleCalculationMode.EVEN
    return to_mx(x, torch.float4_e2m1fn_x2, 32, mode)[::-1]


def _nvfp4(x: Any, amax: Any) -> tuple[Any, Any]:
    from torchao.prototype.mx_formats.nvfp4_tensor import nvfp4_quantize

    return nvfp4_quantize(x, 16, amax / 2688)[::-1]


def _check(name: str, codes: Any, q: lp.QuantizedArray) -> None:
    """A peer may divide approximately, so a few codes may differ."""
    same = (codes.view(torch.uint8).flatten() == q.to("torch").data.flatten()).float().mean()
    if same < 0.98:
        raise AssertionError(f"{name}: only {same:.1%} of the peer's bytes are lowprec's")


def gpu_rows(shape: tuple[int, int], wanted: Callable[[str], Any]) -> Iterator[dict]:
    from parts import gpu

    x = torch.from_dlpack(gpu.inputs(shape, "bfloat16")[1][0])
    amax = lp.amax(x)
    peers = {
        ("torch.compile", "fp8-1x128"): lambda x: _fp8(x, 128),
        ("torch.compile", "fp8-row"): lambda x: _fp8(x, shape[-1]),
    }
    if importlib.util.find_spec("torchao"):
        importlib.import_module("torchao.prototype.mx_formats.nvfp4_tensor")
        peers["torchao", "mxfp8"] = lambda x: _mx(x, "mxfp8")
        # PyTorch 2.11 cannot compile torchao's "even" rule for the GPU.
        peers["torchao", "mxfp4-floor"] = lambda x: _mx(x, "mxfp4-floor")
        peers["torchao", "nvfp4"] = lambda x: _nvfp4(x, amax)
    for (peer, name), function in peers.items():
        if wanted(job := f"{peer}: quantize {name}"):
            call, q = functools.partial(torch.compile(function), x), lp.quantize(x, name)
            _check(job, call()[0], q)
            speed = gpu.copy_speed(shape, "bfloat16")
            yield gpu.figures(job, gpu.microseconds([call]), x.nbytes + q.nbytes, speed, None)
