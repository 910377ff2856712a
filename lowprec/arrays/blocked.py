"""cuBLAS's swizzle of one-byte scales, as operations of their own."""

from typing import Any

from lowprec import dispatch, interop
from lowprec.core.arguments import is_integer
from lowprec.core.elements import E4M3
from lowprec.core.layout import ScaleGrid
from lowprec.core.operations import RearrangeScales
from lowprec.core.scheme import Scheme
from lowprec.dispatch.caching import constant


def to_blocked(scale: Any) -> Any:
    """Lay out one-byte values `[..., R, C]` as zero-padded tiles `[..., 32·⌈R/128⌉, 16·⌈C/4⌉]`."""
    rows, columns = _matrix_shape(scale, "scale")
    return _rearrange(scale, rows, columns, "compact", "gemm")


def from_blocked(blocked: Any, rows: int, cols: int) -> Any:
    """Undo `to_blocked`, giving `[..., rows, cols]`. A flattened matrix is accepted too."""
    if not all(is_integer(size) and size >= 0 for size in (rows, cols)):
        raise ValueError(f"rows and cols are {rows!r} and {cols!r}; they must be sizes")
    grid = ScaleGrid.blocked(int(rows), int(cols))
    _, blocked = interop.adopt(blocked, "blocked")
    if tuple(blocked.shape) == (grid.size,):
        blocked = blocked.reshape(grid.shape)
    if _matrix_shape(blocked, "blocked") != grid.shape:
        raise ValueError(
            f"blocked has shape {tuple(blocked.shape)}; {rows} × {cols} scales need {grid.shape}"
        )
    return _rearrange(blocked, grid.rows, grid.columns, "gemm", "compact")


def _matrix_shape(array: Any, argument: str) -> tuple[int, int]:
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


@constant
def _operation(old: str, new: str) -> RearrangeScales:
    """As for a result with a one-byte scale for each value."""
    scheme = Scheme(E4M3, (1, 1), "mx", "float8_e8m0fnu")
    return RearrangeScales(scheme, (-1, -1), (old, new))


def _rearrange(array: Any, rows: int, columns: int, old: str, new: str) -> Any:
    framework, array = interop.adopt(array)
    view = framework.describe(array)
    as_bytes = framework.contiguous(framework.reinterpret(array, "uint8"))
    shape = (*view.shape[:-2], rows, columns)
    (result,) = dispatch.run(framework, view.device, _operation(old, new), shape, as_bytes)
    return framework.reinterpret(result, view.dtype)
