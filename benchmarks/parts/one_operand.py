"""Other elements, dtypes and directions by 8192 × 8192 weights, beside cuBLAS in that dtype."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

import lowprec as lp
from parts.graphs import FRAMEWORKS, check, copies, held_by, microseconds, randn

SIZE = 8192


class Job(NamedTuple):
    dtype: str
    format: str
    tokens: int
    target: float | None
    is_across: bool = False  # As in the backward pass.

    def __str__(self) -> str:
        return f"{self.dtype} by {self.format} M={self.tokens}{' across' * self.is_across}"

    def turned(self, weights: Any) -> Any:
        return weights if self.is_across else weights.T

    def timed(self, x: Any, weights: list[Any]) -> float:
        return microseconds(lambda own: x @ self.turned(own), weights, 24 if len(x) <= 512 else 2)

    def measure(self) -> dict:
        x, weights = (randn(n, SIZE, dtype=getattr(torch, self.dtype)) for n in (self.tokens, SIZE))
        qs = copies(functools.partial(lp.quantize, weights, self.format))[
            : 2 if len(x) > 512 else None
        ]
        exact, times = x[:16].double() @ self.turned(qs[0].dequantize("float64")), {}
        for framework in FRAMEWORKS:
            own_x, *own_qs = (held_by(framework, each) for each in (x, *qs))
            most_error = 1e-6 if self.dtype == "float32" else 4e-3
            check((own_x @ self.turned(own_qs[0]))[:16], exact, most_error)
            times[f"{framework} us"] = self.timed(own_x, own_qs)
        dense = self.timed(x, copies(weights.clone))
        row = {
            "job": str(self),
            **times,
            "cuBLAS us": dense,
            "speed-up": dense / max(times.values()),
        }
        met = (
            {"target": str(self.target), "met": row["speed-up"] >= self.target}
            if self.target
            else {}
        )
        return row | met


JOBS = [
    *(
        Job("bfloat16", format, tokens, 2.0)
        for format in ("nf4", "int2", "int3", "mxfp6", "int4-g16")
        for tokens in (1, 16)
    ),
    *(Job("float32", "int4", *own) for own in ((1, 6.0), (64, 3.0), (4096, 2.0))),
    *(Job("float16", format, 4096, 0.9) for format in ("int4", "nf4")),
    *(
        Job("bfloat16", format, *own, is_across=True)
        for format in ("int4", "nf4")
        for own in ((16, 1.5), (512, 0.85), (4096, None))
    ),
]


def rows(wanted: Callable[[str], Any], with_peers: bool) -> Iterator[dict]:
    return (job.measure() for job in JOBS if wanted(str(job)))
