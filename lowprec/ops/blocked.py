"""cuBLAS's swizzle of one-byte scales, as operations of their own."""

from lowprec import dispatch, interop
from lowprec.core.arguments import as_size, is_size
from lowprec.core.elements import E4M3
from lowprec.core.layout import ScaleGrid
from lowprec.core.operations import RearrangeScales
from lowprec.core.scheme import Scheme
from lowprec.core.types import Array, ArrayT
from lowprec.interop import in_graph

_SCHEME = Scheme(E4M3, (1, 1), "mx", "float8_e8m0fnu")  # A one-byte scale for each value.
_TO_BLOCKED = RearrangeScales(_SCHEME, (-1, -1), ("compact", "gemm"))
_FROM_BLOCKED = RearrangeScales(_SCHEME, (-1, -1), ("gemm", "compact"))


@in_graph
def to_blocked(scale: ArrayT) -> ArrayT:
    """Swizzle one-byte scales into cuBLAS's zero-padded tiles of 128×4.

    `[..., R, C]` becomes `[..., 32·⌈R/128⌉, 16·T]`, where `T = ⌈C/4⌉`. Within a matrix, entry
    `(r, c)` goes to the flat position
    `(r // 128 * T + c // 4) * 512 + r % 32 * 16 + r % 128 // 32 * 4 + c % 4`.
    """
    rows, columns = _matrix_shape(scale, "scale")
    return _rearrange(scale, rows, columns, _TO_BLOCKED)


@in_graph
def from_blocked(blocked: ArrayT, rows: int, cols: int) -> ArrayT:
    """Undo `to_blocked`, giving `[..., rows, cols]`. It also takes one matrix flattened."""
    if not all(is_size(size) and size >= 0 for size in (rows, cols)):
        raise ValueError(f"rows and cols are {rows!r} and {cols!r}; they must be sizes")
    grid = ScaleGrid.blocked(as_size(rows), as_size(cols))
    _, blocked = interop.adopt(blocked, "blocked")
    if tuple(blocked.shape) == (grid.size,):
        blocked = blocked.reshape(grid.shape)
    if _matrix_shape(blocked, "blocked") != grid.shape:
        raise ValueError(
            f"blocked has shape {tuple(blocked.shape)}; {rows} × {cols} scales need {grid.shape}"
        )
    return _rearrange(blocked, grid.rows, grid.columns, _FROM_BLOCKED)


def _matrix_shape(array: Array, argument: str) -> tuple[int, int]:
    _, array = interop.adopt(array, argument)
    if array.dtype.itemsize != 1:
        raise TypeError(
            f"{argument} is {array.dtype}; it must be of a one-byte dtype, such as uint8"
        )
    if array.ndim < 2:
        raise ValueError(
            f"{argument} has shape {tuple(array.shape)}; it needs two dimensions or more"
        )
    return array.shape[-2], array.shape[-1]


def _rearrange(array: ArrayT, rows: int, columns: int, operation: RearrangeScales) -> ArrayT:
    framework, array = interop.adopt(array)
    view = framework.describe(array)
    as_bytes = framework.contiguous(framework.reinterpret(array, "uint8"))
    shape = (*view.shape[:-2], rows, columns)
    (result,) = dispatch.run(framework, view.device, operation, shape, as_bytes)
    return framework.reinterpret(result, view.dtype)
