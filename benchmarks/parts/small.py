"""16 × 7168 from PyTorch, where the time is Python's and the launch's, against a plain cast."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

import lowprec as lp

FORMAT = "fp8-1x128"
_FIRST_CALL = f"""
import time, cupy, lowprec, numpy
x = cupy.asarray(numpy.ones((16, 7168), "bfloat16"))
start = time.perf_counter()
lowprec.quantize(x, "{FORMAT}").data.get()
print(time.perf_counter() - start)
"""


def _eager(call: Callable[[], Any], repeats: int = 2000) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / repeats * 1e6


def _captured(call: Callable[[], Any], calls: int = 200) -> Callable[[], float]:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(calls):
            call()
    return lambda: _eager(graph.replay, 50) / calls


def _against(job: str, ours: Callable[[], float], cast: Callable[[], float], most: float) -> dict:
    """The two are timed in turn, so that a change in the host's speed touches both."""
    mine, theirs = map(statistics.median, zip(*[(ours(), cast()) for _ in range(9)], strict=True))
    ratio = mine / theirs
    return {"job": job, "us": mine, "cast us": theirs, "ratio": ratio} | {
        "target": str(most),
        "met": ratio <= most,
    }


def _first_calls() -> dict:
    with tempfile.TemporaryDirectory() as cache:
        source = str(Path(lp.__file__).parents[1])
        env = os.environ | {"LOWPREC_CACHE_DIR": cache, "PYTHONPATH": source}
        cold, cached = (
            float(subprocess.check_output([sys.executable, "-c", _FIRST_CALL], env=env))
            for _ in range(2)
        )
    return {"job": "first call", "s": cold, "cached s": cached, "target": "1", "met": cold <= 1}


def rows(wanted: Callable[[str], Any], with_peers: bool) -> Iterator[dict]:
    x = torch.randn(16, 7168, device="cuda", dtype=torch.bfloat16)
    out = lp.quantize(x, FORMAT)
    assert torch.equal(out.dequantize().cpu(), lp.fake_quantize(x.cpu(), FORMAT))

    def cast() -> Any:
        return x.to(torch.float8_e4m3fn)

    def fresh() -> Any:
        return lp.quantize(x, FORMAT)

    def in_place() -> Any:
        return lp.quantize(x, FORMAT, out=out)

    if wanted("eager"):
        yield _against("eager", lambda: _eager(fresh), lambda: _eager(cast), 2.2)
    if wanted("eager with out="):
        yield _against("eager with out=", lambda: _eager(in_place), lambda: _eager(cast), 1.3)
    if wanted("in a graph"):
        yield _against("in a graph", _captured(fresh), _captured(cast), 1.0)
    if wanted("first call"):
        yield _first_calls()
