"""A layer's products: one packed weight, by tensors that are mostly like the last ones."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from lowprec import products
from lowprec.interop.torch import FRAMEWORK, signature_check
from lowprec.products.packed import Route, route_for
from lowprec.products.problem import read
from lowprec.quantized import QuantizedArray


class Multiplier:
    """Checking tensors against the last call's takes a tenth of describing them."""

    def __init__(self, q: QuantizedArray) -> None:
        self.q = q
        self._last: dict[tuple[bool, bool], tuple[Callable[..., bool], Route]] = {}

    def __call__(self, x: Tensor, bias: Any, offsets: Any) -> Tensor:
        if FRAMEWORK.is_followed(x, bias) or FRAMEWORK.current().is_traced:
            return products.matmul(x, self.q, bias, offsets, None, None)
        absent = bias is None, offsets is None
        given = [x] if all(absent) else [each for each in (x, bias, offsets) if each is not None]
        if (last := self._last.get(absent)) and last[0](*given):
            return last[1](x, self.q, bias, offsets, None)
        problem = read(x, self.q, bias, offsets, None)[0]
        if problem.is_packed and not problem.framework.is_traced:
            self._last[absent] = signature_check(given), route_for(problem)
        return products.matmul(x, self.q, bias, offsets, None, None)
