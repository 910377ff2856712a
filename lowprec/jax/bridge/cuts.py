"""Where a task can be cut into parts whose results, side by side, are those of the whole."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from lowprec.core import cuts
from lowprec.core.layout import Plan, Shape, move_to_end
from lowprec.core.operands import field_operand
from lowprec.core.operations import Dequantize, Factor, Multiply, Operation, Quantize, Rotate
from lowprec.core.tasks import Task

Dims = tuple[int | None, ...]  # For each dimension of an array, that of the values it runs along.
_KNOWN_SETTINGS = "scheme", "dtype", "axes", "scale_layout", "given", "restored", "stacked_dims"


class Cuts(NamedTuple):
    pieces: Shape  # For each dimension of the values, the most equal parts that it can be cut into.
    dims: dict[str, Dims]  # Of each array. Any that are left off the end run along none.
    leaders: tuple[str, ...]  # The inputs whose cuts are kept, the first one's above all.
    summed: int | None = None  # A dimension whose parts give results that must be added.

    def dims_of(self, name: str, rank: int) -> Dims:
        return (*self.dims[name], *[None] * rank)[:rank]


def cuts_of(operation: Operation, shape: Shape, is_noise_local: bool) -> Cuts | None:
    """None if it must run whole, as must whatever is not known here.

    The parts of a task that measures its tensor must be given the amax of the whole.
    """
    if 0 in shape or not _is_known(operation):
        return None
    if isinstance(operation, Multiply):
        return _of_product(operation, shape)
    every = tuple(range(len(shape)))
    grains, dims = [1] * len(shape), dict[str, Dims](x=every, restored=every)
    if isinstance(operation, Rotate):
        grains[-1] = operation.hadamard
    for direction, plan in enumerate(operation.plans(shape)):
        stored = move_to_end(every, plan.axis)
        layout = "compact" if plan.is_compact else "gemm"
        grains = list(
            map(math.lcm, grains, cuts.shard_grains(plan.scheme, shape, plan.axis, layout))
        )
        fields = _field_dims(plan, stored, operation.stacked_dims)
        dims |= {field_operand(name, direction): own for name, own in fields.items()}
        stack = stored[: operation.stacked_dims]
        given = stack if plan.scheme.is_per_tensor else stored
        dims |= {"amax": stack, "given_scale": given, "given_offset": given}
        dims["importance"] = stored[-1:]
    if is_noise_local:  # Otherwise a value's noise comes from its position in the whole.
        dims["draw"] = ()
    if not dims.keys() >= {*operation.inputs, *operation.outputs}:
        return None
    return Cuts(_pieces(shape, grains), dims, operation.inputs[:1])


def _pieces(shape: Shape, grains: Sequence[int]) -> Shape:
    sizes = zip(shape, grains, strict=True)
    return tuple([1 if size % grain else size // grain for size, grain in sizes])


def _of_product(operation: Multiply, shape: Shape) -> Cuts:
    """Its shape is b's leading dimensions or the count of offsets, those of a, and then N."""
    every, grains = tuple(range(len(shape))), [1] * len(shape)
    of_a, of_b = operation.operand_shapes(every)
    dims = dict[str, Dims](x=of_a, offsets=())
    factors = [operation.b, operation.a]
    for direction, plan in enumerate(operation.plans(shape)):
        factor, own = factors[direction], (of_b, of_a)[direction]
        assert isinstance(factor, Factor)
        steps = cuts.shard_grains(plan.scheme, plan.shape, plan.axis, factor.scale_layout)
        fields = _field_dims(plan, move_to_end(own, plan.axis), factor.stacked_dims)
        if plan.scheme.block == "row":  # Its scale is known, and serves both sides of a cut.
            steps = cuts.grains(plan.scheme, len(own), plan.axis)
            fields["scale"] = fields["offset"] = fields["scale"][:-1]
        for dim, step in zip(own, steps, strict=True):
            grains[dim] = math.lcm(grains[dim], step)
        dims |= {field_operand(name, direction): each for name, each in fields.items()}
    # Offsets count in the whole, and a stack of matrices meets the other's stack.
    whole = every[:1] + of_a[operation.divides_length :][:1] if operation.has_offsets else ()
    stacks = of_b[:-2] + of_a[:-2] if len(of_b) > 2 else ()
    for dim in (*whole, *stacks):
        grains[dim] = shape[dim]
    task = Task(operation, shape)
    rank = len(task.fields["product"].shape)
    dims["product"] = (*[None] * rank, *of_a[:-1], of_b[-1])[-rank:]
    dims["product"] = tuple([None if dim in stacks else dim for dim in dims["product"]])
    dims["bias"] = (None,) * operation.is_bias_stacked + of_b[-1:]
    # Packed weights stay where they are. Of two results, the larger does.
    leaders = ["data", operation.inputs[0]]
    if isinstance(operation.a, Factor):
        leaders.sort(key=lambda name: -task.fields[name].nbytes)
    return Cuts(_pieces(shape, grains), dims, tuple(leaders), of_a[-1])


def _is_known(operation: Operation) -> bool:
    if not isinstance(operation, Quantize):
        return isinstance(operation, Dequantize | Multiply | Rotate)
    settings = {name: getattr(operation, name) for name in _KNOWN_SETTINGS}
    if operation != Quantize(**settings, search=operation.search):
        return False
    # With a scale already, it measures only to find a NaN, which one part cannot tell the others.
    return not operation.measures_tensor or {"amax", "given_scale"}.isdisjoint(operation.inputs)


def _field_dims(plan: Plan, stored: Dims, stacked_dims: int) -> dict[str, Dims]:
    scale = stored
    if plan.scheme.is_per_tensor:
        scale = stored[:stacked_dims]
    elif plan.grid.order == "column_major":
        scale = (*stored[:-2], *reversed(stored[-2:]))
    return {"data": stored, "scale": scale, "offset": scale, "global_scale": stored[:stacked_dims]}
