"""The CPU's casts, products and generating, beside NumPy, PyTorch and ggml where installed.

Weights are 4096 × 4096, and are taken in turn from so many copies that no cache holds them. Each
count of threads has a process of its own, since BLAS reads that count only once.
"""

import contextlib
import functools
import importlib.util
import itertools
import multiprocessing
import os
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any
from unittest import mock

import numpy as np

import lowprec as lp
from parts import ggml

SIZE, ROTATED_BYTES = 4096, 128 << 20
STANDARD = ("int4", "int8", "fp8", "fp8-1x128", "mxfp8", "mxfp6", "mxfp4", "nvfp4", "nf4")
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# By the count of tokens, the least speed against NumPy for float32, and against ggml for int8.
TARGETS = {1: (5, 1.3), 16: (2, 1.5), 256: (1, 1.15)}
Wanted = Callable[[str], Any]


def _milliseconds(calls: Sequence[Callable[[], Any]]) -> float:
    """The median, over a fifth of a second and at least five calls."""
    timings, turns = [], itertools.cycle(calls)
    next(turns)()
    while len(timings) < 5 or sum(timings) < 0.2:
        call, start = next(turns), time.perf_counter()
        call()
        timings.append(time.perf_counter() - start)
    time.sleep(0.2)  # For this pool of threads to stop spinning before another starts.
    return statistics.median(timings) * 1e3


@functools.cache
def _weights() -> list[np.ndarray]:
    first = np.random.default_rng(0).standard_normal((SIZE, SIZE), np.float32)
    return [first, first.copy(), first.copy()]


def _over_weights(call: Callable[[np.ndarray], Any]) -> float:
    return _milliseconds([functools.partial(call, each) for each in _weights()])


def _copies(nbytes: int) -> range:
    return range(ROTATED_BYTES // nbytes + 1)


def _casts(wanted: Wanted, with_peers: bool) -> Iterator[dict]:
    x, out = _weights()[0], np.empty((SIZE, SIZE), np.float32)
    for name in filter(lambda name: wanted(f"cpu quantize {name}"), STANDARD):
        q = lp.quantize(x, name)
        assert np.mean((q.dequantize() - x) ** 2) < 0.02  # x has a variance of 1.
        there = _over_weights(functools.partial(lp.quantize, format=name, out=q))
        back = _milliseconds([functools.partial(q.dequantize, out=out)])
        yield {"job": f"cpu quantize {name}", "ms": there}
        yield {"job": f"cpu dequantize {name}", "ms": back}
    if wanted("cpu quantize int4") and with_peers:
        yield {"job": "cpu reading", "ms": _over_weights(lambda each: each @ x[0])}
        if ggml.is_installed():
            packed = ggml.quantize(x, "q4_0")
            there = _over_weights(lambda each: ggml.quantize(each, "q4_0", packed))
            back = _milliseconds([lambda: ggml.dequantize_q4_0(packed, out)])
            yield {"job": "cpu ggml quantize", "ms": there}
            yield {"job": "cpu ggml dequantize", "ms": back}


def _check(product: np.ndarray, exact: np.ndarray, most_error: float) -> None:
    assert np.linalg.norm(product - exact) < most_error * np.linalg.norm(exact)


def _ours(x: np.ndarray, name: str, activations: str | None = None) -> float:
    """With any quantizing of the activations."""

    def product(q: lp.QuantizedArray) -> np.ndarray:
        return (lp.quantize(x, activations) if activations else x) @ q.T

    q = lp.quantize(_weights()[0], name)
    _check(product(q), x @ q.dequantize().T, 0.02 if activations else 1e-5)
    qs = (lp.quantize(_weights()[0], name) for _ in _copies(q.nbytes))
    return _milliseconds([functools.partial(product, each) for each in qs])


def _pytorch(x: np.ndarray) -> float:
    """Its int4 kernel, on bfloat16, which is its quickest."""
    import torch

    codes = torch.randint(16, (SIZE, SIZE), dtype=torch.int32)
    packed = torch._convert_weight_to_int4pack_for_cpu(codes, 1)
    scales = torch.rand(SIZE // 128, SIZE, 2).bfloat16()
    multiply = functools.partial(torch._weight_int4pack_mm_for_cpu, torch.from_numpy(x).bfloat16())
    return _milliseconds(
        [functools.partial(multiply, packed.clone(), 128, scales) for _ in _copies(packed.nbytes)]
    )


@functools.cache
def _ggml_weights(kind: str) -> np.ndarray:
    return ggml.quantize(_weights()[0], kind)


def _ggml(x: np.ndarray, threads: int) -> float:
    """The quickest of its 4-bit types, repacked or not."""
    timings = []
    for kind, repacks in itertools.product(ggml.TYPES, (True, False)):
        packed = _ggml_weights(kind)
        with contextlib.ExitStack() as held:
            making = (ggml.product(x, packed, kind, repacks) for _ in _copies(packed.nbytes))
            runs = list(map(held.enter_context, making))
            _check(runs[0](threads), x @ _weights()[0].T, 0.1)
            timings.append(_milliseconds([functools.partial(run, threads) for run in runs]))
    return min(timings)


def _products(wanted: Wanted, with_peers: bool) -> Iterator[dict]:
    threads = int(os.environ["OMP_NUM_THREADS"])
    for tokens, (least, least_in_int8) in TARGETS.items():
        if not wanted(job := f"cpu product M={tokens} on {threads}"):
            continue
        x = _weights()[0][:tokens].copy()
        dense, ours = _over_weights(lambda each, x=x: x @ each.T), _ours(x, "int4")
        row = {"job": job, "ms": ours, "NumPy ms": dense, "speed-up": dense / ours}
        row |= {"target": str(least), "met": dense / ours >= least}
        row |= {f"{name} ms": _ours(x, name) for name in ("nvfp4", "int8-row", "fp8-row")}
        if with_peers and importlib.util.find_spec("torch"):
            row["PyTorch ms"] = _pytorch(x)
        yield row
        row = {"job": f"{job} in int8", "ms": _ours(x, "int4", "int8-row")}
        row["groups of 32 ms"] = _ours(x, "int4-g32-fp16", "int8-g32")
        if with_peers and ggml.is_installed():
            speed_up = (theirs := _ggml(x, threads)) / row["ms"]
            row |= {"ggml ms": theirs, "speed-up": speed_up}
            row |= {"target": str(least_in_int8), "met": speed_up >= least_in_int8}
        yield row


def _generating(wanted: Wanted, with_peers: bool) -> Iterator[dict]:
    """64 tokens after a prompt of 16, in turns. Idle layers show what transformers itself takes."""
    if not (wanted("cpu generate") and importlib.util.find_spec("transformers")):
        return
    import torch
    import transformers

    import lowprec.torch as lpt

    dense = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16)
    models = {
        "bfloat16": dense,
        **{n: lpt.from_pretrained(MODEL, n) for n in ("int4-g64", "nvfp4")},
    }
    with_head = functools.partial(lpt.from_pretrained, overrides={"lm_head": "int4-g64"})
    models["int4-g64 with its head"] = with_head(MODEL, "int4-g64")
    models["idle layers"] = lpt.from_pretrained(MODEL, "int4-g64")
    models["idle layers and head"] = with_head(MODEL, "int4-g64")
    for layer in (*models["idle layers"].modules(), *models["idle layers and head"].modules()):
        if isinstance(layer, lpt.QuantizedLinear):
            zeros = {n: torch.zeros(1, n, layer.out_features).bfloat16() for n in (1, 16)}
            layer.forward = lambda x, zeros=zeros: zeros[x.shape[1]]

    def rate(model: Any) -> float:
        start, prompt = time.perf_counter(), torch.arange(100, 116)[None]
        model.generate(prompt, min_new_tokens=64, max_new_tokens=64, do_sample=False)
        return 64 / (time.perf_counter() - start)

    rounds = [list(map(rate, models.values())) for _ in range(5)]
    rates = dict(zip(models, map(statistics.median, zip(*rounds, strict=True)), strict=True))
    for name, own in rates.items():
        row = {"job": f"cpu generate {name}", "tokens/s": own, "speed-up": own / rates["bfloat16"]}
        has_target = name in ("int4-g64", "nvfp4")
        yield row | {"target": "2.5", "met": row["speed-up"] >= 2.5} if has_target else row


def _listed(part: Callable[..., Iterator[dict]], *arguments: Any) -> list[dict]:
    return list(part(*arguments))


def _apart(part: Any, threads: int, *arguments: Any, backend: str = "") -> list[dict]:
    settings = {"OMP_NUM_THREADS": str(threads), "LOWPREC_CPU_BACKEND": backend}
    context = multiprocessing.get_context("spawn")
    with mock.patch.dict(os.environ, settings), ProcessPoolExecutor(1, context) as process:
        return process.submit(_listed, part, *arguments).result()


def _compared_casts(wanted: Wanted, with_peers: bool) -> Iterator[dict]:
    ours = {row["job"]: row["ms"] for row in _apart(_casts, 1, wanted, with_peers)}
    for row in _apart(_casts, 1, wanted, False, backend="numpy"):
        job, speed_up = row["job"], row["ms"] / ours[row["job"]]
        figures = {"job": job, "ms": ours[job], "NumPy backend ms": row["ms"], "speed-up": speed_up}
        yield figures | {"target": "3", "met": speed_up >= 3}
    for peer, least in (("cpu reading", 0.7), ("cpu ggml quantize", 5), ("cpu ggml dequantize", 1)):
        if peer in ours:
            own = ours["cpu dequantize int4" if "dequantize" in peer else "cpu quantize int4"]
            row = {"job": peer, "ms": ours[peer], "int4's speed-up": ours[peer] / own}
            yield row | {"target": str(least), "met": ours[peer] / own >= least}


def rows(wanted: Wanted, with_peers: bool) -> Iterator[dict]:
    yield from _compared_casts(wanted, with_peers)
    for threads in (1, 2):
        yield from _apart(_products, threads, wanted, with_peers)
    yield from _apart(_generating, 2, wanted, with_peers)
