"""4096 × 4096 bfloat16 on two cores, against eager torchao."""

import contextlib
import functools
import importlib.util
import os
import statistics
import time
import tracemalloc
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import lowprec as lp

SPEEDUP, SPARE_MIB = 3, 64


@contextlib.contextmanager
def _two_cores() -> Iterator[None]:
    if not hasattr(os, "sched_setaffinity"):
        yield
        return
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cores), max(cores)})
    try:
        yield
    finally:
        os.sched_setaffinity(0, cores)


def _seconds(call: Callable[[], Any]) -> float:
    timings = []
    for _ in range(7):
        start = time.perf_counter()
        call()
        timings.append(time.perf_counter() - start)
    return statistics.median(timings)


def _with_spare_mib(call: Callable[[], Any]) -> tuple[Any, float]:
    tracemalloc.start()
    result = call()
    spare = (tracemalloc.get_traced_memory()[1] - result.nbytes) / 2**20
    tracemalloc.stop()
    return result, spare


def _product_row(weights: np.ndarray, tokens: int) -> dict:
    """Beside NumPy's product with weights that are already float32."""
    q, x = lp.quantize(weights, "nvfp4"), weights[:tokens]
    dense, wide = q.dequantize("float32"), x.astype(np.float32)
    product, spare = _with_spare_mib(lambda: x @ q.T)
    assert np.allclose(product.astype(np.float32), wide @ dense.T, rtol=0.01, atol=0.01)
    row = {"job": f"cpu product M={tokens}", "ms": 1e3 * _seconds(lambda: x @ q.T)}
    row["float32 ms"] = 1e3 * _seconds(lambda: wide @ dense.T)
    return row | {"spare MiB": spare, "met": spare <= SPARE_MIB}


def _row(name: str, x: np.ndarray, with_torchao: bool) -> dict:
    q, spare = _with_spare_mib(lambda: lp.quantize(x, name))
    assert np.mean((q.dequantize("float32") - x) ** 2) < 0.02  # x has a variance of 1.
    rate = x.size / _seconds(functools.partial(lp.quantize, x, name)) / 1e6
    row = {"job": f"cpu {name}", "M values/s": rate, "spare MiB": spare, "met": spare <= SPARE_MIB}
    if with_torchao:
        from parts import peers

        theirs = x.size / _seconds(peers.on_the_cpu(name, x, q)) / 1e6
        met = row["met"] and rate >= SPEEDUP * theirs
        row |= {"torchao": theirs, "ratio": rate / theirs, "target": str(SPEEDUP), "met": met}
    return row


def rows(wanted: Callable[[str], Any], with_peers: bool) -> Iterator[dict]:
    x = np.random.default_rng(0).standard_normal((4096, 4096), np.float32).astype("bfloat16")
    with_torchao = with_peers and importlib.util.find_spec("torchao") is not None
    with _two_cores():
        names = [name for name in ("mxfp8", "mxfp4", "nvfp4") if wanted(f"cpu {name}")]
        yield from (_row(name, x, with_torchao) for name in names)
        yield from (_product_row(x, n) for n in (1, 4096) if wanted(f"cpu product M={n}"))
