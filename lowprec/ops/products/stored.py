"""The call of a backend's own product, which reads the codes as they are stored."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

from lowprec import dispatch, kernels
from lowprec.arrays.placement import Placement
from lowprec.core.dtypes import itemsize
from lowprec.core.layout import HOST, row_stride
from lowprec.core.operations import Factor
from lowprec.core.types import Array
from lowprec.dispatch import Call, Request
from lowprec.ops.products import experts
from lowprec.ops.products.problem import Dense, Problem


def call_for(problem: Problem, casts_to: Factor | None = None) -> Call:
    framework, a, bias, offsets = problem.framework, problem.a, problem.bias, problem.offsets
    given, mends = [], dict[int, Callable[[Any], Array]]()  # For inputs that it cannot take.
    if bias:
        given.append(("bias", bias.view.dtype))
        if not bias.view.is_contiguous:
            mends[-2 if offsets else -1] = framework.contiguous
    if offsets:
        given.append(("offsets", experts.ends_dtype(itemsize(offsets.view.dtype))))
        if not offsets.view.is_contiguous or offsets.view.dtype != given[-1][1]:
            mends[-1] = lambda ends: framework.contiguous(experts.as_ends(framework, ends))
    operation = problem.operation(tuple(given), bias is not None and len(bias.shape) == 2)
    operation = dataclasses.replace(operation, casts_to=casts_to) if casts_to else operation
    request = Request(operation, problem.task_shape)
    if isinstance(a, Dense):
        if problem.device != HOST and row_stride(a.shape, a.view.strides) is None:
            mends[0] = framework.contiguous
        else:
            request = request._replace(strides=(a.view.strides,))
    elif problem.device != HOST and (length := kernels.padded_length(operation, request.shape)):
        assert isinstance(a, Placement)
        request = request._replace(shape=(*request.shape[:-2], length, request.shape[-1]))
        for place, plan in zip(
            (len(a.header.names), 0), operation.plans(request.shape), strict=True
        ):
            mends[place] = functools.partial(framework.padded, field=plan.data)
    call = dispatch.prepare(framework, problem.device, [request])
    return _Mending(call, mends) if mends else call


@dataclasses.dataclass
class _Mending(Call):
    """A call some of whose inputs are first copied."""

    call: Call
    mends: dict[int, Callable[[Any], Array]]

    def run(self, inputs: Sequence[Array], outputs: Any = None, numbers: Any = ()) -> Sequence[Any]:
        inputs = list(inputs)
        for place, mend in self.mends.items():
            inputs[place] = mend(inputs[place])
        return self.call.run(inputs, outputs)
