"""Products of two results, from PyTorch and from CuPy, beside bfloat16 and cuBLASLt."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.nn.functional import ScalingType, scaled_mm

import lowprec as lp
from parts.graphs import FRAMEWORKS, check, copies, held_by, microseconds, randn

BLOCKWISE, GRADIENT = ("fp8-1x128", "fp8-128x128"), ("fp8-1x128", "fp8-1x128")
# The least speed against bfloat16: dense, and grouped.
TARGETS = {
    BLOCKWISE: (1.70, 1.70),
    ("fp8-row", "fp8-row"): (1.70, 1.70),
    ("fp8", "fp8"): (1.70, 1.70),
    GRADIENT: (1.30, 1.40),
    ("int8-row", "int8-row"): (1.90, 1.80),
    ("fp8-row", "int4"): (1.30, 1.20),
    ("fp8-row", "mxfp4"): (1.55, 1.50),
    ("mxfp8", "mxfp8"): (1.15, None),
}
SHAPES = [(8192, 8192, 8192), (4096, 14336, 4096), (4096, 4096, 14336)]  # M, N and K.
AWKWARD_SHAPES = [(4352, 4096, 4096), (2304, 4096, 7168), (5000, 5000, 5008), (3072, 1536, 7168)]
GROUPED = [(8, 16384, 14336, 4096), (64, 32768, 1536, 2048)]  # Experts, tokens, N and K.
FEW_TOKENS = (1, 16, 64, 128)
_SCALINGS = {
    "fp8": ScalingType.TensorWise,
    "fp8-row": ScalingType.RowWise,
    "fp8-1x128": ScalingType.BlockWise1x128,
    "fp8-128x128": ScalingType.BlockWise128x128,
}
Formats = tuple[str, str]


def _timed(call: Callable[[], Any]) -> float:
    return microseconds(lambda _: call(), [None], 4)


def _ours(a: Any, b: Any, offsets: Any, part: Any, exact: Any) -> dict[str, float]:
    """In each framework. `exact` is what that part of the product should be."""
    times = {}
    for framework in FRAMEWORKS:
        left, right, ends = (held_by(framework, each) for each in (a, b.mT, offsets))
        call = functools.partial(lp.matmul, left, right, offsets=ends)
        check(call()[part], exact)
        times[f"{framework} us"] = _timed(call)
    return times


def _row(job: str, times: dict[str, float], dense: float, target: float | None) -> dict:
    row = {"job": job, **times, "bfloat16 us": dense, "speed-up": dense / max(times.values())}
    return (
        row if target is None else row | {"target": str(target), "met": row["speed-up"] >= target}
    )


def _cublas(x: Any, weights: Any, formats: Formats) -> float:
    """Through PyTorch, on the layout of scales that it needs."""
    a, b = (
        lp.quantize(*each, scale_layout="gemm") for each in zip((x, weights), formats, strict=True)
    )
    codes = [each.data.view(torch.float8_e4m3fn) for each in (a, b)]
    scales = a.scale.t() if "x" in formats[0] else a.scale, b.scale.t()
    arguments = scales[0], _SCALINGS[formats[0]], scales[1], _SCALINGS[formats[1]]
    return _timed(functools.partial(scaled_mm, codes[0], codes[1].t(), *arguments))


def _dense(wanted: Callable[[str], Any], with_peers: bool) -> Iterator[dict]:
    for m, n, k in SHAPES + AWKWARD_SHAPES:
        x, weights, is_usual = randn(m, k), randn(n, k), (m, n, k) in SHAPES
        dense = functools.cache(
            functools.partial(_timed, functools.partial(torch.mm, x, weights.T))
        )
        for formats, (target, _) in TARGETS.items() if is_usual else [(BLOCKWISE, (1.50, None))]:
            if not wanted(job := f"{' by '.join(formats)} {m}x{n}x{k}"):
                continue
            a, b = map(lp.quantize, (x, weights), formats)
            exact = a.dequantize("float32")[-16:] @ b.dequantize("float32").T
            row = _row(job, _ours(a, b, None, slice(-16, None), exact), dense(), target)
            if with_peers and set(formats) <= set(_SCALINGS) and m % 16 == 0:
                row["cuBLASLt us"] = _cublas(x, weights, formats)
                row["met"] &= row["torch us"] <= row["cuBLASLt us"] or not is_usual
            yield row


def _grouped(wanted: Callable[[str], Any]) -> Iterator[dict]:
    """Experts have equal shares of the tokens. A weight's gradient has its groups along K."""
    for experts, tokens, n, k in GROUPED:
        x, weights, each = randn(tokens, k), randn(experts, n, k), tokens // experts
        offsets = torch.arange(each, tokens + 1, each, device="cuda", dtype=torch.int32)
        for formats, (_, target) in TARGETS.items():
            if not target or not wanted(job := f"{' by '.join(formats)} {experts} experts"):
                continue
            if formats == GRADIENT:
                factors, part = (randn(tokens, n).T, x.T), (-1, slice(-16, None))
            else:
                factors, part = (x, weights), slice(-16, None)
            a, b = map(lp.quantize, factors, formats)
            left, right = a.dequantize("float32")[-16:], b.dequantize("float32")
            exact = left[:, -each:] @ right[:, -each:].T if b.ndim == 2 else left @ right[-1].T
            dense = _timed(functools.partial(torch._grouped_mm, factors[0], factors[1].mT, offsets))
            yield _row(job, _ours(a, b, offsets, part, exact), dense, target)


def _few_tokens(wanted: Callable[[str], Any]) -> Iterator[dict]:
    """Against a bfloat16 a by the same b."""
    weights = randn(8192, 8192)
    for formats in TARGETS:
        qs = None
        for tokens in FEW_TOKENS:
            if not wanted(job := f"{' by '.join(formats)} {tokens}x8192x8192"):
                continue
            qs = qs or copies(functools.partial(lp.quantize, weights, formats[1]))
            x = randn(tokens, 8192)
            a = lp.quantize(x, formats[0])
            check(a @ qs[0].T, a.dequantize("float32") @ qs[0].dequantize("float32").T)
            ours, dense = (microseconds(lambda q, own=own: own @ q.T, qs) for own in (a, x))
            yield {"job": job, "us": ours, "bfloat16 a us": dense, "met": ours <= dense}


def rows(wanted: Callable[[str], Any], with_peers: bool) -> Iterator[dict]:
    yield from _dense(wanted, with_peers)
    yield from _grouped(wanted)
    yield from _few_tokens(wanted)
