"""What becomes of each weight: the tensors that take its place."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from lowprec.checkpoints import experts
from lowprec.checkpoints.devices import finite_amax
from lowprec.checkpoints.dialects.target import Target
from lowprec.checkpoints.experts import Stack
from lowprec.checkpoints.families import FusedExperts
from lowprec.checkpoints.planning.request import Storage, can_search
from lowprec.checkpoints.planning.selection import joined_sets
from lowprec.checkpoints.reasons import Reason
from lowprec.checkpoints.weight import Weight
from lowprec.core.layout import Field, move_to_end
from lowprec.files.container import stored_bytes
from lowprec.files.manifest import Record


class Step(NamedTuple):
    weight: Weight
    fields: dict[str, Field]
    skipped: Reason | None = None  # Why it is left alone.
    target: Target | None = None  # None where it stays dense.
    axis: int = -1
    joined: Sequence[Weight] = ()  # The projections, itself included, that share its amax.
    search: bool = False
    keeps_codes: bool = False  # Whether rounding it again would be an error.

    @property
    def record(self) -> Record:
        assert self.target is not None
        return Record(self.target.format, self.weight.shape, self.weight.dtype, self.axis)

    @property
    def storage(self) -> Storage:
        return self.target.format if self.target else self.fields[self.weight.name].dtype

    @property
    def tensor_wide_field(self) -> str | None:
        return self.record.format._scheme.tensor_wide_field

    @property
    def batch_dims(self) -> int:
        """1 for fused experts, each of which has a tensor-wide scale of its own; else 0."""
        return int(experts.is_fused(self.weight))

    @property
    def needs_input_amax(self) -> bool:
        return bool(self.target and self.target.needs_input_amax)

    @property
    def fits(self) -> bool:
        return not self.target or self.target.fits(move_to_end(self.weight.shape, self.axis))

    @property
    def nbytes(self) -> int:
        return sum(stored_bytes(*field) for field in self.fields.values())

    def finite_amax(self, values: Any) -> float:
        """The amax of what is rounded, which in a rotated format is the rotated values."""
        run = self.record.format.hadamard
        return finite_amax(self.weight.name, values.swapaxes(self.axis, -1), run)


class Observed(NamedTuple):
    """The statistics of one weight's inputs that calibration measured."""

    hessian: Callable[[int], np.ndarray | None]  # Of its nth matrix; None if no token reached it.
    input_amax: float


class Stage(NamedTuple):
    """Steps that are ready to be written, with what calibration measured for them."""

    steps: Sequence[Step]
    observed: Mapping[str, Observed]  # By the weight's name.


def dense(weight: Weight, dtype: str, skipped: Reason | None) -> Step:
    return Step(weight, {weight.name: Field(weight.shape, dtype)}, skipped)


def quantized(weight: Weight, target: Target, stack: Stack | None, search: bool) -> Iterator[Step]:
    """The step for a weight, or one for each matrix of experts that the target holds apart."""
    if stack and target.splits_experts:
        steps = [Step(each, {}, target=target) for each in stack.split()]
    else:
        # Other loaders than lowprec's take one axis for granted.
        own = None if target.needs_config else weight.axis
        steps = [Step(weight, {}, target=target, axis=own or (stack.axis if stack else -1))]
    for step in steps:
        fields = target.fields(step.weight.name, step.record, step.batch_dims)
        yield step._replace(fields=fields, search=search and can_search(target.format))


def unchanged(step: Step) -> Step:
    """The same step, for a weight that must keep its codes."""
    weight = step.weight
    if step.target and (weight.format, weight.axis) != (step.target.format, step.axis):
        raise ValueError(
            f"{weight.name} is {weight.format} along axis {weight.axis}, but the target needs "
            f"{step.target.format} along axis {step.axis}"
        )
    return step._replace(joined=(), keeps_codes=True)


def with_shared_amaxes(steps: list[Step]) -> list[Step]:
    sharing = (step.weight for step in steps if step.target and step.target.shares_amax)
    joined = {weight.name: members for members in joined_sets(sharing) for weight in members}
    return [
        step._replace(joined=joined[step.weight.name]) if step.weight.name in joined else step
        for step in steps
    ]


def with_dense_experts_fused(steps: list[Step], form: FusedExperts) -> list[Step]:
    """The steps, with dense experts fused for loaders that read them in no other form."""
    layers, others = defaultdict(list), []
    for step in steps:
        if not step.target and (layer := experts.fused_into(step.weight)):
            layers[layer].append(step)
        else:
            others.append(step)
    for members in layers.values():
        (field,), skipped = members[0].fields.values(), members[0].skipped
        for name, sides in experts.sides_of([step.weight for step in members], form).items():
            others.append(dense(experts.fuse(name, sides, form, field.dtype), field.dtype, skipped))
    return others


def check_names(steps: Sequence[Step]) -> None:
    owners: dict[str, str] = {}
    for step in steps:
        for name in step.fields:
            if name in owners:
                raise ValueError(
                    f"{owners[name]} and {step.weight.name} would both be written to {name}"
                )
            owners[name] = step.weight.name
