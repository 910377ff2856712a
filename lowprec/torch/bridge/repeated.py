"""A layer's products, which come as bare tensors and are mostly like earlier ones."""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor

from lowprec.arrays.quantized import QuantizedArray
from lowprec.dispatch.caching import SIGNATURES
from lowprec.dispatch.direct import DirectCall
from lowprec.interop import is_compiling, untraced
from lowprec.interop.torch import signature_check
from lowprec.ops.products.packed import route_for
from lowprec.ops.products.problem import read
from lowprec.torch.bridge.labels import read_label


def multiply(
    label: str, lengths: Any, x: Tensor, arrays: list[Tensor], bias: Any, offsets: Any
) -> Tensor:
    """With no gradient. Checking tensors against the last ones takes a tenth of describing them."""
    if is_compiling():  # After a graph break. A graph cannot see writes through a pointer.
        return untraced(multiply, label, lengths, x, arrays, bias, offsets)
    tensors = [x, *arrays]
    if bias is not None:
        tensors.append(bias)
    if offsets is not None:
        tensors.append(offsets)
    known = _known(label, lengths[0], x.numel(), arrays[0].numel(), bias is None, offsets is None)
    for is_same, run in known:
        if is_same(*tensors):
            return run(tensors)[0]
    (dtype,), (header,) = read_label(label, lengths)
    problem, *operands = read(x, QuantizedArray._wrap(header, arrays), bias, offsets, dtype)
    route, call = route_for(problem)
    if isinstance(call, DirectCall):
        known[:] = [(signature_check(tensors), call.run), *known[:3]]
    return route(*operands)


@functools.lru_cache(SIGNATURES)
def _known(*key: Any) -> list[tuple[Callable[..., bool], Callable[..., Any]]]:
    """For these sizes, the calls for the last few shapes, devices, strides and modes."""
    return []
