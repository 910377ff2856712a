"""Forward plus backward of `lowprec.torch.Linear` beside `nn.Linear` in bfloat16, without bias."""

import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from lowprec.torch import Linear

SPEEDUP = 1.3
ROUNDS, STEPS = 7, 10
TOLERANCE = 0.06  # Rounding both operands to FP8 moves a product by about 0.04 of its norm.


def _milliseconds(step: Callable[[], object]) -> tuple[float, float]:
    """A step's time on the GPU, and the host's time to queue it. The larger one sets the pace."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    step()  # Keeps the GPU busy while the timed steps are queued.
    start.record()
    began = time.perf_counter()
    for _ in range(STEPS):
        step()
    queued = (time.perf_counter() - began) * 1e3
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / STEPS, queued / STEPS


def measure(size: int = 8192) -> dict[str, float]:
    """Median times of a `size` × `size` layer on `size` tokens, and bfloat16's over lowprec's."""
    torch.manual_seed(0)
    where = {"device": "cuda", "dtype": torch.bfloat16}
    plain, quantized = (kind(size, size, bias=False, **where) for kind in (nn.Linear, Linear))
    quantized.load_state_dict(plain.state_dict())
    x, dy = torch.randn(size, size, requires_grad=True, **where), torch.randn(size, size, **where)

    def step(layer: nn.Linear) -> tuple[torch.Tensor, ...]:
        y = layer(x)
        return y.detach(), *torch.autograd.grad(y, [x, layer.weight], dy)

    for name, actual, wanted in zip(("y", "dx", "dw"), step(quantized), step(plain), strict=True):
        error = float((actual.float() - wanted.float()).norm() / wanted.float().norm())
        if not error < TOLERANCE:
            raise RuntimeError(f"{name} is {error:.3f} of its norm away from bfloat16's")

    # In turns, so that both meet the same clocks as the GPU warms up.
    rounds = [
        (*_milliseconds(lambda: step(plain)), *_milliseconds(lambda: step(quantized)))
        for _ in range(ROUNDS)
    ]
    plain_ms, _, ms, host_ms = map(statistics.median, zip(*rounds, strict=True))
    return {"bfloat16 ms": plain_ms, "ms": ms, "host ms": host_ms, "ratio": plain_ms / ms}


def rows(wanted: Callable[[str], Any], with_peers: bool) -> Iterator[dict]:
    if wanted(job := "linear forward and backward"):
        row = measure()
        yield {"job": job, **row, "target": str(SPEEDUP), "met": row["ratio"] >= SPEEDUP}
