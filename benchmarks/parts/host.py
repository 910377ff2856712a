"""Small calls from PyTorch, where the time is Python's and the launch's, against a plain cast."""

import functools
import itertools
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
import lowprec.torch as lpt

FORMAT = "fp8-1x128"
_FROZEN = lpt.QuantizedLinear, torch.nn.Linear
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


def _against(job: str, ours: Callable[[], float], unit: Callable[[], float], most: Any) -> dict:
    """The two are timed in turn, so that a change in the host's speed touches both."""
    ours(), unit()
    mine, theirs = map(statistics.median, zip(*[(ours(), unit()) for _ in range(9)], strict=True))
    row = {"job": job, "us": mine, "unit us": theirs, "ratio": mine / theirs}
    return row if most is None else row | {"target": str(most), "met": row["ratio"] <= most}


def _first_calls() -> dict:
    with tempfile.TemporaryDirectory() as cache:
        source = str(Path(lp.__file__).parents[1])
        env = os.environ | {"LOWPREC_CACHE_DIR": cache, "PYTHONPATH": source}
        cold, cached = (
            float(subprocess.check_output([sys.executable, "-c", _FIRST_CALL], env=env))
            for _ in range(2)
        )
    return {"job": "first call", "s": cold, "cached s": cached, "target": "1", "met": cold <= 1}


def _randn(*shape: int) -> Any:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def _new_rows(function: Callable[..., Any]) -> Callable[[], float]:
    """Each call has a row count that none had before. Rows are short, so the GPU keeps up."""
    x, counts = _randn(8192, 1024), itertools.count(1024)
    for rows in (1008, 1000, 1001):  # Each kind of edge has its kernel.
        function(x[:rows], FORMAT)

    def timing() -> float:
        views = iter([x[: next(counts)] for _ in range(300)])
        return _eager(lambda: function(next(views), FORMAT), 300)

    return timing


def _calls(x: Any) -> Iterator[tuple[str, Callable[[], float], Any]]:
    """Each job, a timing of it, and the most casts that it may take."""

    def timed(function: Any, *arguments: Any, repeats: int = 2000, **options: Any) -> Any:
        return lambda: _eager(functools.partial(function, *arguments, **options), repeats)

    q, noise = lp.quantize(x, FORMAT), {"rounding": "stochastic", "seed": lp.RandomState(0, like=x)}
    assert torch.equal(q.dequantize().cpu(), lp.fake_quantize(x.cpu(), FORMAT))
    yield "quantize", timed(lp.quantize, x, FORMAT), 2.0
    yield "quantize with out=", timed(lp.quantize, x, FORMAT, out=q), 1.3
    yield "dequantize", timed(q.dequantize), 1.6
    yield "fake_quantize", timed(lp.fake_quantize, x, FORMAT), 2.0
    yield "quantize_both", timed(lp.quantize_both, x, FORMAT), 3.0
    yield "nvfp4", timed(lp.quantize, x, "nvfp4"), 3.0
    yield "per-tensor fp8", timed(lp.quantize, x, "fp8"), 3.0
    yield "delayed", timed(lp.quantize, x, _with_history(x)), 3.0
    yield "delayed, first step", timed(lp.quantize, x, lp.DelayedScaling(like=x)), None
    yield "RandomState", timed(lp.quantize, x, FORMAT, **noise), 3.0

    a = lp.quantize(x, FORMAT, scale_layout="gemm")
    b = lp.quantize(_randn(512, 7168), "fp8-128x128", scale_layout="gemm")
    exact = a.dequantize("float32") @ b.dequantize("float32").T
    assert (lpt.scaled_mm(a, b, native=True) - exact).norm() < 0.01 * exact.norm()
    yield "scaled_mm", timed(lpt.scaled_mm, a, b), 3.5
    yield "new row count", _new_rows(lp.quantize), 6.0
    yield "new row count, both", _new_rows(lp.quantize_both), None

    xs = [_randn(1024, 1024) for _ in range(128)]
    qs, scalings = lp.quantize_many(xs, "mxfp8"), list(map(_with_history, xs))
    assert torch.equal(qs[-1].data, lp.quantize(xs[-1], "mxfp8").data)
    pairs = lp.quantize_many(xs, scalings, both=True)
    many = functools.partial(timed, lp.quantize_many, xs, repeats=100)
    yield "quantize_many with out=", many("mxfp8", out=qs), 30.0
    yield "quantize_many", many("mxfp8"), 100.0
    yield "quantize_many delayed both with out=", many(scalings, both=True, out=pairs), 30.0


def _with_history(x: Any) -> lp.DelayedScaling:
    scaling = lp.DelayedScaling(like=x)
    lp.quantize(x, scaling)
    scaling.update()
    return scaling


def _training_step(kind: Any, bias: bool) -> Callable[[], float]:
    layer = kind(512, 512, bias, device="cuda", dtype=torch.bfloat16)
    x, gradient = _randn(512, 512).requires_grad_(), _randn(512, 512)
    return lambda: _eager(lambda: layer(x).backward(gradient), 300)


def _new_token_counts(kind: Any) -> Callable[[], float]:
    layer = kind(512, 512, False, device="cuda", dtype=torch.bfloat16)
    x, counts = _randn(8192, 512), itertools.count(1024, 16)

    def step() -> None:
        rows = x[: next(counts)]
        layer(rows.detach().requires_grad_()).backward(rows)

    return lambda: _eager(step, 40)


def rows(wanted: Callable[[str], Any], with_peers: bool) -> Iterator[dict]:
    x = _randn(16, 7168)

    def cast() -> Any:
        return x.to(torch.float8_e4m3fn)

    for job, timing, most in _calls(x):
        if wanted(job):
            yield _against(job, timing, lambda: _eager(cast), most)
    for job, bias in (("Linear against nn.Linear", False), ("Linear with a bias", True)):
        if wanted(job):
            steps = (_training_step(kind, bias) for kind in (lpt.Linear, torch.nn.Linear))
            yield _against(job, *steps, 2.0)
    if wanted(job := "QuantizedLinear and its gradient"):
        frozen = (lambda *a, own=own, **k: own(*a, **k).requires_grad_(False) for own in _FROZEN)
        yield _against(job, *(_training_step(kind, False) for kind in frozen), 1.0)
    if wanted(job := "Linear on a new row count"):
        yield _against(job, *map(_new_token_counts, (lpt.Linear, torch.nn.Linear)), None)
    weights = _randn(512, 7168)
    q = lp.quantize(weights, "int4")
    units = {
        "torch.mm": functools.partial(torch.mm, x, weights.T),
        "x @ w.T": lambda: x @ weights.T,
    }
    for (name, unit), most in zip(units.items(), (1.0, None), strict=True):
        if wanted(job := f"x @ q.T against {name}"):
            calls = (functools.partial(_eager, call) for call in (lambda: x @ q.T, unit))
            yield _against(job, *calls, most)
    if wanted("in a graph"):
        quantize = functools.partial(lp.quantize, x, FORMAT)
        quantize()
        yield _against("in a graph", _captured(quantize), _captured(cast), 1.0)
    if wanted("first call"):
        yield _first_calls()
