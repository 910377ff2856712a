"""Products in which one operand is quantized, or both.

`problem` checks the arguments, and the table in `routes` gives the call that computes them.
"""

from lowprec.arrays.quantized import QuantizedArray
from lowprec.core.types import Array, ArrayT, DTypeLike
from lowprec.interop import in_graph
from lowprec.ops.products import routes
from lowprec.ops.products.problem import read

__all__ = ["matmul"]


@in_graph
def matmul(
    a: ArrayT | QuantizedArray[ArrayT],
    b: Array | QuantizedArray,
    *,
    bias: Array | None = None,
    offsets: Array | None = None,
    out_dtype: DTypeLike = None,
    out: Array | None = None,
) -> ArrayT:
    """`a @ b + bias`, where either or both are quantized. `x @ q.T` applies a weight `[N, K]`.

    The result is the product of their values, summed in float32, and the gradient flows to a dense
    operand and to the bias.

    Args:
        a: `[..., K]`.
        b: `[..., K, N]` or `[K]`. Leading dimensions broadcast, as in `numpy.matmul`.
        bias: `[N]`, or for experts also `[E, N]`.
        offsets: E running ends of T tokens, as integers beside `a`. For `[T, K]` by `[E, K, N]`,
            rows `offsets[e - 1]:offsets[e]` use `b[e]`, and rows past the last end are zero. For
            `[M, T]` by `[T, N]`, each expert's tokens give one matrix of `[E, M, N]`.
        out_dtype: By default the dense operand's dtype, or else that of `a`.
        out: A plain array to fill and return, which sets the dtype.
    """
    problem, inputs, target = read(a, b, bias, offsets, out_dtype, out)
    product = routes.run(problem, inputs, target)
    if out is None:
        return product
    if product is not target:
        problem.framework.write(problem.framework.backed(target), ..., product)
    return out  # type: ignore[return-value]
