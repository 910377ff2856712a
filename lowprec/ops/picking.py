"""Moving rows between tokens and experts. The package's own layers make the picks, unchecked.

`picks` holds int32 rows of the matrix x, in which -1 stands for zeros. `weights` is float32 of the
same shape.
"""

from collections.abc import Sequence

from lowprec import dispatch, interop
from lowprec.arrays.quantized import QuantizedArray, wrap
from lowprec.core.layout import HOST, View
from lowprec.core.operations import DotRows, SortSlots, SumRows, interned
from lowprec.core.types import Array, ArrayT
from lowprec.interop import in_graph
from lowprec.ops.casts import Fused, cast
from lowprec.ops.options import FormatLike, Options


def sort_slots(choices: ArrayT, experts: int) -> Sequence[ArrayT]:
    """The outputs of `SortSlots`, for a few choices in int32 or int64: its work is their square."""
    framework, choices = interop.adopt(choices)
    dtype, shape, _, device = framework.describe(choices)
    operation = interned(SortSlots, (("choices", dtype),))
    choices = framework.contiguous(choices)
    return dispatch.run(framework, device, operation, (*shape, experts), choices)


@in_graph
def sum_rows(x: ArrayT, picks: Array, weights: Array | None = None) -> ArrayT:
    """`Σ x[picks[t, j]] · weights[t, j]` over j, in float32 and in one order."""
    if weights is None:
        return _run(SumRows, x, picks, [])
    return _run(SumRows, x, picks, [weights], (("pick_weights", None),))


def dot_rows(x: ArrayT, picks: Array, partner: Array) -> ArrayT:
    """`x[picks[t, j]] · partner[t]`, in float32."""
    return _run(DotRows, x, picks, [partner])


def _run(kind: type, x: ArrayT, picks: Array, others: list[Array], *settings: object) -> ArrayT:
    framework, x = interop.adopt(x)
    dtype, (sources, length), _, device = framework.describe(x)
    operation = interned(kind, dtype, int(picks.shape[1]), *settings)
    arrays = map(framework.contiguous, (x, picks, *others))
    return dispatch.run(framework, device, operation, (sources, picks.shape[0], length), *arrays)[0]


def quantize_rows(
    tensors: Sequence[Array], format: FormatLike, axes: tuple[int, ...], options: Options
) -> list[QuantizedArray]:
    """Quantize `x[picks] · weights` along each axis. `tensors` are x, `[P]` picks and any weights.

    On a GPU that matrix is never written.
    """
    (framework, x), others = interop.adopt(tensors[0]), tensors[1:]
    dtype, (sources, length), _, device = framework.describe(x)
    view, fused = View(dtype, (others[0].shape[0], length), (length, 1), device), None
    # The kernels know which axis is picked only by its stride.
    if device == HOST or 1 in view.shape:
        x = sum_rows(x, *[each[:, None] for each in others])
    else:
        x, *others = map(framework.contiguous, (x, *others))
        given = (("picks", None), ("pick_weights", None))[: len(others)]
        fused = Fused((("gather", 0.0), given, (), (sources,)), others)
    arrays, placements = cast(framework, x, view, format, axes, options, None, None, fused)
    return wrap(placements, arrays)
