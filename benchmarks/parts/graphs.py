"""Inputs, checks and timing for products, which are replayed in CUDA graphs."""

import math
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import cupy
import torch

import lowprec as lp
from parts.gpu import ROTATED_BYTES

FRAMEWORKS = ("torch", "cupy")
_STREAM = torch.cuda.Stream()
_SAME_STREAM = cupy.cuda.ExternalStream(_STREAM.cuda_stream)


def randn(*shape: int, dtype: Any = torch.bfloat16) -> Any:
    return torch.randn(shape, device="cuda", dtype=dtype)


def held_by(framework: str, array: Any) -> Any:
    """A tensor or a result, as that framework's. CuPy takes bfloat16 by its bits."""
    if framework == "torch" or array is None:
        return array
    if isinstance(array, lp.QuantizedArray):
        return array.to("cupy")
    if array.dtype == torch.bfloat16:
        return cupy.from_dlpack(array.view(torch.int16)).view("bfloat16")
    return cupy.from_dlpack(array)


def copies(make: Callable[[], Any]) -> list[Any]:
    """So many that the L2 cache holds none when its turn comes."""
    first = make()
    return [first, *[make() for _ in range(max(math.ceil(ROTATED_BYTES / first.nbytes) - 1, 1))]]


def microseconds(call: Callable[[Any], Any], weights: Sequence[Any], launches: int = 24) -> float:
    """The median of 5 replays of a graph that takes the weights in turn."""
    turns = list(weights) * max(launches // len(weights), 1)
    graph, events = torch.cuda.CUDAGraph(), [torch.cuda.Event(True) for _ in range(6)]
    torch.cuda.synchronize()
    with torch.cuda.stream(_STREAM), _SAME_STREAM:
        call(weights[0])
        graph.capture_begin(capture_error_mode="relaxed")  # CuPy's pool may have to grow.
        for each in turns:
            call(each)
        graph.capture_end()
        torch.cuda.synchronize()
        time.sleep(0.05)  # Or the work before would still hold the clock down.
        for event in events:
            graph.replay()
            event.record()
    events[-1].synchronize()
    times = map(torch.cuda.Event.elapsed_time, events, events[1:])
    return statistics.median(times) * 1e3 / len(turns)


def check(product: Any, exact: Any, most_error: float = 4e-3) -> None:
    if isinstance(product, cupy.ndarray):
        is_bfloat16 = product.dtype == "bfloat16"
        product = torch.from_dlpack(product.view("int16") if is_bfloat16 else product)
        product = product.view(torch.bfloat16) if is_bfloat16 else product
    if not (product - exact).norm() < most_error * exact.norm():
        raise AssertionError("the product differs from that of the dequantized operands")
