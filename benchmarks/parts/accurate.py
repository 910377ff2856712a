"""Rotated formats, the other elements and searching, on 16384 × 8192 bfloat16; and GPTQ."""

import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import cupy

import lowprec as lp
from parts.gpu import Job

_RUNS = {16: (0.95, 0.85), 32: (0.95, 0.80), 128: (0.85, 0.70)}  # The targets for 8 and 4 bits.
_ELEMENTS = ["int2", "int3", "int5", "int6", "int7", "int8-tensor", "mxint8"]
_ELEMENTS += ["mxfp4-e3m0", "mxfp6-e4m1", "mxfp8-e3m4", "nf4"]
_SEARCHED = ["int4-g32", "int4-g64-bf16", "int4", "int4-asym", "int8-row", "fp8-1x128"]
_SEARCHED += ["fp8-128x128", "mxfp8", "mxfp4", "nvfp4", "nf4"]

JOBS = [
    *(
        Job("quantize", f"{name}-had{run}", targets["4" in name], ("amax",) * (name == "nvfp4"))
        for run, targets in _RUNS.items()
        for name in ("fp8-1x128", "mxfp8", "int4", "mxfp4", "nvfp4")
    ),
    Job("quantize", "nvfp4-had16", 0.85),
    Job("quantize", "nvfp4-had16", None, ("columnwise",)),
    *(Job("both", name, None) for name in ("fp8-1x128-had16", "nvfp4-had16")),
    *(Job("dequantize", f"{n}-had{run}", None) for run in (16, 128) for n in ("mxfp8", "mxfp4")),
    *(
        Job(function, name, 0.6 if name == "nf4" else 0.9)
        for function in ("quantize", "dequantize")
        for name in _ELEMENTS
    ),
    *(Job("quantize", name, 0.1, ("search",)) for name in _SEARCHED),
    *(Job("quantize", name, None, ("search", "columnwise")) for name in ("int4", "int8-row")),
]


def _gptq(format: str) -> dict:
    """By the wall clock, with correlated inputs."""
    rng = cupy.random.default_rng(0)
    shapes = (4096, 14336), (4096, 14336), (4096, 512), (512, 14336)
    w, noise, *factors = (rng.standard_normal(shape, "float32") for shape in shapes)
    x = noise + factors[0] @ factors[1] / 8
    hessian, timings = x.T @ x, []
    for _ in range(4):
        cupy.cuda.Device().synchronize()
        start = time.perf_counter()
        q = lp.gptq(w, format, hessian)
        cupy.cuda.Device().synchronize()
        timings.append(time.perf_counter() - start)
    ours, nearest = (
        float(((x @ (each.dequantize() - w).T) ** 2).sum()) for each in (q, lp.quantize(w, format))
    )
    if not ours < nearest / 2:
        raise AssertionError(f"gptq in {format} leaves {ours / nearest:.2f} of the error")
    seconds = statistics.median(timings[1:])
    figures = {"s": seconds, "first s": timings[0], "error left": ours / nearest}
    return {"job": f"gptq {format} 4096x14336", **figures, "target": "1", "met": seconds <= 1}


def rows(wanted: Callable[[str], Any], with_peers: bool) -> Iterator[dict]:
    yield from (job.measure() for job in JOBS if wanted(str(job)))
    yield from (_gptq(name) for name in ("int4-bf16", "nvfp4") if wanted(f"gptq {name}"))
