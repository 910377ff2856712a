"""Products in which one operand is quantized, or both.

`problem` checks the arguments. A dense `a` by a quantized `b` is `packed`, and `routes` brings
every other case to that one or to the framework's own product.
"""

from typing import Any

from lowprec.arrays.quantized import QuantizedArray
from lowprec.core.layout import HOST
from lowprec.interop import is_compiling, leaves_graph, untraced
from lowprec.ops.products import routes
from lowprec.ops.products.problem import Problem, read

__all__ = ["matmul"]


def matmul(a: Any, b: Any, bias: Any, offsets: Any, out_dtype: Any, out: Any) -> Any:
    if is_compiling():
        arrays = [each.data if isinstance(each, QuantizedArray) else each for each in (a, b)]
        if leaves_graph(arrays[0]) or leaves_graph(arrays[1]):
            return untraced(matmul, a, b, bias, offsets, out_dtype, out)
    problem, a, b, bias, offsets, target = read(a, b, bias, offsets, out_dtype, out)
    if problem.is_packed:
        product = routes.by_packed(problem, a, b, bias, offsets, target)
    else:
        with problem.framework.selecting(problem.device):
            product = _by_other_routes(problem, a, b, bias, offsets)
    if out is None:
        return product
    if product is not target:
        problem.framework.write(problem.framework.backed(target), ..., product)
    return out


def _by_other_routes(problem: Problem, a: Any, b: Any, bias: Any, offsets: Any) -> Any:
    dense = [each for each in (a, b) if not isinstance(each, QuantizedArray)]
    if len(dense) == 2:
        raise TypeError("neither a nor b is quantized; use their framework's own product")
    for array in (*dense, bias, offsets):
        if array is not None:
            problem.framework.backed(array)
    if dense or problem.framework.name != "torch" or problem.device == HOST or b.ndim != 2:
        return routes.multiply(a, b, bias, offsets, problem.dtype)
    import lowprec.torch.bridge.scaled as scaled

    return routes.with_bias(problem, bias, lambda dtype: scaled.multiply(a, b.T, dtype))
