"""The product of two quantized matrices."""

from torch import Tensor

from lowprec.arrays.placement import Placement
from lowprec.arrays.quantized import QuantizedArray, check_quantized
from lowprec.core import dtypes
from lowprec.core.arguments import check_flag
from lowprec.core.types import DTypeLike
from lowprec.dispatch import Call, prepared
from lowprec.interop import Framework, in_graph
from lowprec.ops.products import routes
from lowprec.ops.products.problem import Problem


@in_graph
def scaled_mm(
    a: QuantizedArray, b: QuantizedArray, out_dtype: DTypeLike = None, *, native: bool = False
) -> Tensor:
    """Compute `a @ b.T` of two quantized arrays, as `lowprec.matmul(a, b.T)` does.

    It has no gradient.

    Args:
        a: `[..., K]`.
        b: `[N, K]`.
        out_dtype: The default is `a.dtype`.
        native: Whether the tensor cores must take both operands as they are stored, even where
            dequantizing is faster. If they cannot, a `ValueError` gives the reason.
    """
    check_flag("native", native)
    check_tensors(a, "a")
    check_tensors(b, "b")
    dtype = a.dtype if out_dtype is None else dtypes.float_name(out_dtype, "out_dtype")
    left, right = a._placed(), b._placed()
    framework = right.framework if right.framework.is_traced else left.framework
    call = _prepare[framework.is_traced](framework, left, right, dtype, native)
    return call.run([*a._arrays, *b._arrays])[0]


def product_of(
    framework: Framework, a: Placement, b: Placement, dtype: str, native: bool = False
) -> Call:
    """The call for `a @ b.T`, which takes the arrays of a and then those of b."""
    if len(b.shape) != 2 or a.shape[-1] != b.shape[-1]:
        raise ValueError(f"a is {a.shape} and b is {b.shape}; a @ b.T needs [..., K] and [N, K]")
    problem = Problem(framework, a, b.transposed(), None, None, dtype, None)
    if native and (obstacle := routes.obstacle(problem)):
        raise ValueError(f"native is True, but {obstacle}")
    is_forced = native and not framework.is_traced
    return routes.native_call(problem) if is_forced else routes.call_for(problem)


_prepare = prepared(product_of)


def check_tensors(q: QuantizedArray, argument: str) -> None:
    check_quantized(q, argument)
    if not isinstance(q._views[0], Tensor):
        raise TypeError(f"{argument} does not hold PyTorch tensors; pass {argument}.to('torch')")
