"""bfloat16 times packed weights, inside a CUDA graph, beside cuBLAS and PyTorch's tinygemm."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

import lowprec as lp
from parts.gpu import copy_speed, figures
from parts.graphs import check, copies, microseconds, randn

FORMATS = ("int4-bf16", "mxfp4", "nvfp4")
TOKENS = (1, 16, 64, 256, 4096)
# Microseconds on an H100 for each of FORMATS: the best of Humming, Machete, tinygemm and
# triton_kernels, from a separate run.
BEST_PEERS = {
    (4096, 4096): {1: (6.6, 10.4, 10.5), 16: (10.1, 10.8, 10.6), 64: (12.8, 13.2, 13.1)},
    (8192, 8192): {1: (17.8, 18.4, 19.5), 16: (18.9, 20.2, 20.9), 64: (25.6, 27.7, 28.2)},
    (28672, 8192): {1: (45.1, 48.8, 51.3), 16: (47.7, 50.1, 55.5), 64: (71.2, 67.9, 81.1)},
}
MOST = {1: 1.0, 16: 1.0, 64: 1.25, 256: 1.5, 4096: 1.15}  # Of the best peer's time, or cuBLAS's.
WIDER_FORMATS = ("int8", "int8-asym", "fp8", "fp8-row", "fp8-128x128", "mxfp8", "int4-asym", "int4")


def _ours(x: Any, weights: Any, format: str, then: Callable[[Any], Any] = id) -> float:
    qs = copies(lambda: lp.quantize(weights, format))
    check((x @ qs[0].T)[:16], x[:16].float() @ qs[0].dequantize("float32").T)
    return microseconds(lambda q: then(x @ q.T), qs, 24 if len(x) <= 256 else 4)


def _cublas(x: Any, weights: Any, then: Callable[[Any], Any] = id) -> float:
    launches = 24 if len(x) <= 256 else 4
    return microseconds(lambda w: then(x @ w.T), copies(weights.clone), launches)


def _tinygemm(x: Any, weights: Any, then: Callable[[Any], Any] = id) -> float:
    rows, length = weights.shape
    codes = lp.quantize(weights, "int4").data
    packed = copies(lambda: torch._convert_weight_to_int4pack(codes, 8))
    pairs = [(each, randn(length // 128, rows, 2)) for each in packed]
    return microseconds(lambda w: then(torch._weight_int4pack_mm(x, w[0], 128, w[1])), pairs)


def _against_peers(wanted: Callable[[str], Any], with_peers: bool) -> Iterator[dict]:
    for (rows, length), peers in BEST_PEERS.items():
        weights = randn(rows, length)
        for tokens in TOKENS:
            x = randn(tokens, length)
            cublas = functools.cache(functools.partial(_cublas, x, weights))
            for place, format in enumerate(FORMATS):
                if not wanted(job := f"{format} {rows}x{length} M={tokens}"):
                    continue
                row = {"job": job, "us": _ours(x, weights, format), "cuBLAS us": cublas()}
                if with_peers and tokens in peers and format.startswith("int4"):
                    row["tinygemm us"] = _tinygemm(x, weights)
                target = MOST[tokens] * (peers[tokens][place] if tokens in peers else cublas())
                yield row | {"target us": target, "met": row["us"] <= target}
        # As in a model, where another kernel is in front and less of a product can start early.
        if wanted(job := f"int4-bf16 {rows}x{length} M=1, then relu"):
            x, then = randn(1, length), torch.relu_
            row = {"job": job, "us": _ours(x, weights, "int4-bf16", then)}
            row["cuBLAS us"] = _cublas(x, weights, then)
            yield row | ({"tinygemm us": _tinygemm(x, weights, then)} if with_peers else {})


def _experts(format: str, speed: float) -> dict:
    experts, tokens, rows, length = 128, 64, 1536, 2048
    weights, x = randn(experts, rows, length), randn(tokens, length)
    qs = copies(lambda: lp.quantize(weights, format, batch_dims=1).mT)
    generator = torch.Generator().manual_seed(0)
    chosen = torch.randint(experts, (tokens,), generator=generator).sort().values.cuda()
    offsets = chosen.bincount(minlength=experts).cumsum(0).int()
    exact = x.float()[:, None] @ qs[0].mT.dequantize("float32")[chosen].mT
    check(lp.matmul(x, qs[0], offsets=offsets), exact[:, 0])
    time = microseconds(lambda q: lp.matmul(x, q, offsets=offsets), qs * 2)
    moved = qs[0].nbytes * len(chosen.unique()) // experts
    return figures(f"{format} experts", time, moved, speed, 0.70)


def rows(wanted: Callable[[str], Any], with_peers: bool) -> Iterator[dict]:
    yield from _against_peers(wanted, with_peers)
    speed, weights = copy_speed((16384, 8192), "bfloat16"), randn(28672, 8192)
    for format in WIDER_FORMATS:
        if wanted(job := f"{format} 28672x8192 M=1"):
            nbytes = lp.quantize(weights, format).nbytes
            yield figures(job, _ours(randn(1, 8192), weights, format), nbytes, speed, 0.85)
    for format in FORMATS:
        if wanted(f"{format} experts"):
            yield _experts(format, speed)
    for dtype, formats in (("float16", FORMATS[1:]), ("bfloat16", ("int4", "fp8-128x128"))):
        for format in formats:
            for tokens in (16, 256):
                if wanted(job := f"{format} 8192x8192 M={tokens} {dtype}"):
                    x, own = (randn(n, 8192, dtype=getattr(torch, dtype)) for n in (tokens, 8192))
                    yield {"job": job, "us": _ours(x, own, format), "cuBLAS us": _cublas(x, own)}
