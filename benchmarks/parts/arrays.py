"""Results as arrays: scoring and looking up embeddings on the CPU, and attention on a GPU."""

import functools
import importlib.util
from collections.abc import Iterator

import numpy as np

import lowprec as lp
from lowprec import kernels
from parts.cpu import Wanted, _milliseconds

EMBEDDINGS, WIDTH = 1_000_000, 384
CACHE, QUERIES = (8, 8, 32768, 128), 4


def _scoring(wanted: Wanted, with_peers: bool) -> Iterator[dict]:
    if not wanted(job := "arrays score 1,000,000 x 384 int8-row"):
        return
    dense = np.random.default_rng(0).standard_normal((EMBEDDINGS, WIDTH), np.float32)
    table, query = lp.quantize(dense, "int8-row"), dense[0].copy()
    exact = dense @ query
    assert np.linalg.norm(query @ table.T - exact) < 0.01 * np.linalg.norm(exact)
    theirs = min(_milliseconds([lambda: query @ dense.T]), _milliseconds([lambda: dense @ query]))
    for form, call in (("x @ q.T", lambda: query @ table.T), ("q @ x", lambda: table @ query)):
        ours = _milliseconds([call])
        row = {"job": f"{job} {form}", "ms": ours, "NumPy ms": theirs, "speed-up": theirs / ours}
        yield row | {"target": "3", "met": theirs / ours >= 3}
    if with_peers and importlib.util.find_spec("faiss"):
        import faiss

        kind = faiss.ScalarQuantizer.QT_8bit
        index = faiss.IndexScalarQuantizer(WIDTH, kind, faiss.METRIC_INNER_PRODUCT)
        index.train(dense[:100_000])
        index.add(dense)
        # faiss only scores as it searches, so both find the ten best.
        ours = _milliseconds([lambda: np.argpartition(query @ table.T, -10)[-10:]])
        theirs = _milliseconds([lambda: index.search(query[None], 10)])
        row = {"job": f"{job} top 10", "ms": ours, "faiss ms": theirs, "speed-up": theirs / ours}
        yield row | {"target": "1", "met": ours <= theirs}


def _look_up(table: lp.QuantizedArray, ids: np.ndarray) -> np.ndarray:
    return table[ids].dequantize()


def _lookups(wanted: Wanted) -> Iterator[dict]:
    rng = np.random.default_rng(0)
    for framework in filter(importlib.util.find_spec, ("numpy", "torch")):
        for rows in (1024, 262_144):
            if not wanted(job := f"arrays look up {rows:,} x 4096 int4 {framework}"):
                continue
            some = lp.quantize(rng.standard_normal((1024, 4096), np.float32), "int4")
            table = lp.concatenate([some] * (rows // 1024)).to(framework)
            ids = importlib.import_module(framework).asarray(rng.integers(rows, size=(4096, 1, 1)))
            assert np.array_equal(
                _look_up(table, ids[0]), _look_up(some, np.asarray(ids[0]) % 1024)
            )
            ours = _milliseconds([functools.partial(_look_up, table, own) for own in ids])
            yield {"job": job, "ms": ours, "target": "0.1", "met": ours <= 0.1}


def _attention(wanted: Wanted) -> Iterator[dict]:
    """One token, in a CUDA graph. A cache of this size passes through L2 many times over."""
    import torch

    from parts import graphs

    attend_densely = torch.nn.functional.scaled_dot_product_attention
    dense, query = graphs.randn(2, *CACHE), graphs.randn(*CACHE[:2], QUERIES, CACHE[3])
    caches = [lp.quantize(own, "fp8-row") for own in dense]
    # The same queries as heads of their own, which PyTorch may have a quicker kernel for.
    as_heads = query.reshape(CACHE[0], -1, 1, CACHE[3])

    def attend(count: int) -> torch.Tensor:
        keys, values = (cache[:, :, :count] for cache in caches)
        return ((query * CACHE[3] ** -0.5) @ keys.mT).softmax(-1) @ values

    for name, count in (("full", CACHE[2]), ("half full", CACHE[2] // 2)):
        if not wanted(job := f"arrays attention fp8-row {name}"):
            continue
        filled = dense[:, :, :, :count]
        exact = attend_densely(query, *[own[:, :, :count].dequantize() for own in caches])
        graphs.check(attend(count).float(), exact.float(), 0.02)
        peers = [
            lambda own: attend_densely(query, *own),
            lambda own: attend_densely(as_heads, *own, enable_gqa=True),
        ]
        theirs = min(graphs.microseconds(peer, [filled], 8) for peer in peers)
        ours = graphs.microseconds(attend, [count], 8)
        row = {"job": job, "us": ours, "bfloat16 us": theirs, "speed-up": theirs / ours}
        yield row | {"target": "1.1", "met": theirs / ours >= 1.1}


def rows(wanted: Wanted, with_peers: bool) -> Iterator[dict]:
    yield from _scoring(wanted, with_peers)
    yield from _lookups(wanted)
    if not kernels.why_unavailable() and importlib.util.find_spec("torch"):
        yield from _attention(wanted)
