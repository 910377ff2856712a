"""Where a task can be cut into parts whose results, side by side, are those of the whole."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from lowprec.core.cuts import shard_grains
from lowprec.core.layout import Plan, Shape, move_to_end
from lowprec.core.operands import field_operand
from lowprec.core.operations import Dequantize, Operation, Quantize, Rotate

Dims = tuple[int | None, ...]  # For each dimension of an array, that of the values it runs along.
_KNOWN_SETTINGS = "scheme", "dtype", "axes", "scale_layout", "given", "restored", "stacked_dims"


class Cuts(NamedTuple):
    pieces: Shape  # For each dimension of the values, the most equal parts that it can be cut into.
    dims: dict[str, Dims]  # Of each array. Any that are left off the end run along none.

    def dims_of(self, name: str, rank: int) -> Dims:
        return (*self.dims[name], *[None] * rank)[:rank]

    def kept(self, name: str, shards: Sequence[int]) -> dict[int, int]:
        """The dimensions of the values that stay cut, given into how many shards each dimension of
        an array is, and each one's place in that array.
        """
        places = enumerate(self.dims_of(name, len(shards)))
        return {
            dim: place
            for place, dim in places
            if dim is not None and self.pieces[dim] % shards[place] == 0
        }


def cuts_of(operation: Operation, shape: Shape, is_noise_local: bool) -> Cuts | None:
    """None if it must run whole, as must whatever is not known here.

    The parts of a task that measures its tensor must be given the amax of the whole.
    """
    if 0 in shape or not _is_known(operation):
        return None
    every = tuple(range(len(shape)))
    grains, dims = [1] * len(shape), dict[str, Dims](x=every, restored=every)
    if isinstance(operation, Rotate):
        grains[-1] = operation.hadamard
    for direction, plan in enumerate(operation.plans(shape)):
        stored = move_to_end(every, plan.axis)
        layout = "compact" if plan.is_compact else "gemm"
        grains = list(map(math.lcm, grains, shard_grains(plan.scheme, shape, plan.axis, layout)))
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
    sizes = zip(shape, grains, strict=True)
    return Cuts(tuple([1 if size % grain else size // grain for size, grain in sizes]), dims)


def _is_known(operation: Operation) -> bool:
    if not isinstance(operation, Quantize):
        return isinstance(operation, Dequantize | Rotate)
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
