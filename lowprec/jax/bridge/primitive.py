"""An `Operation` as a JAX primitive: its types, its rule under `vmap`, and its lowerings."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir, xla
from jax.sharding import ManualAxisType

from lowprec import cpu
from lowprec.core.layout import HOST, Shape
from lowprec.core.operands import OPERANDS, field_operand
from lowprec.core.operations import Dequantize, Multiply, Operation, Quantize, RoundWithFeedback
from lowprec.core.tasks import slots_for
from lowprec.dispatch import Call, Request
from lowprec.interop.jax import FRAMEWORK, check_width, gathered, ordinal_of
from lowprec.jax.bridge import native
from lowprec.jax.bridge.sharding import explicit_sharding, lower
from lowprec.jax.bridge.steps import Step

_primitive = Primitive("lowprec")
_primitive.multiple_results = True


class RecordedCall(Call):
    """JAX arrays cannot be written to, so each task is a step of a program.

    With `is_noise_local` each shard draws its own noise, so the bytes depend on the sharding.
    """

    def __init__(self, requests: Sequence[Request], is_noise_local: bool = False) -> None:
        self._requests, self._is_noise_local = requests, is_noise_local

    def run(self, inputs: Sequence[Any], outputs: Any = None, numbers: Sequence[int] = ()) -> Any:
        results, unused_inputs, unused_numbers = list[Any](), iter(inputs), iter(numbers)
        for operation, shape, _ in self._requests:
            arrays = [next(unused_inputs) for _ in operation.inputs]
            for at, name in enumerate(operation.inputs):
                check_width(arrays[at].dtype, "the array")
                if name == "draw" or OPERANDS[name].kind == "scalar":
                    arrays[at] = _beside(arrays[0], arrays[at])
            own_numbers = tuple([next(unused_numbers) for _ in operation.numbers])
            step = Step(operation, tuple(shape), own_numbers, self._is_noise_local)
            is_followed = FRAMEWORK.is_followed(*arrays)
            results += _step(step, *arrays) if is_followed else _primitive.bind(*arrays, step=step)
        return results


def _eagerly(*inputs: Any, step: Step) -> Sequence[jax.Array]:
    """With no kernel, NumPy is quicker than compiling: on the host, and always for GPTQ."""
    first = inputs[0] if isinstance(inputs[0], jax.Array) else jnp.asarray(inputs[0])
    device, *others = first.devices()
    is_whole = not others and all(len(getattr(own, "devices", set)()) <= 1 for own in inputs)
    suits_numpy = isinstance(step.operation, RoundWithFeedback) or (
        is_whole and device.platform == "cpu"
    )
    platform = device.platform if ordinal_of(device) == HOST else "cuda"
    if not suits_numpy or native.has_kernel(step, platform):
        return xla.apply_primitive(_primitive, *inputs, step=step)
    outputs = [np.empty(own.shape, own.dtype) for own in step.output_types]
    row = [*map(np.asarray, inputs), *outputs, *step.numbers]
    cpu.run([step.task], slots_for((step.operation,)).named(row))
    return jax.device_put(outputs, device if first.committed and is_whole else None)


@functools.partial(jax.jit, static_argnums=0)
def _step(step: Step, *inputs: Any) -> list[Any]:
    """The operation's outputs, detached."""
    return _primitive.bind(*jax.lax.stop_gradient(inputs), step=step)


def _beside(x: Any, scalar: Any) -> Any:
    """An amax or a seed that can follow x: JAX does not move one that was put on a device."""
    if isinstance(x, Tracer) or isinstance(scalar, Tracer | np.ndarray):
        return scalar
    return np.asarray(scalar) if scalar.committed and scalar.devices() != x.devices() else scalar


def _output_types(*inputs: Any, step: Step) -> list[Any]:
    operation = step.operation
    varying = {
        name: aval.manual_axis_type.varying
        for name, aval in zip(operation.inputs, inputs, strict=True)
    }
    from_amax_alone = _given_scales(operation)
    types = []
    for name, own in zip(operation.outputs, step.output_types, strict=True):
        axes = varying["amax"] if name in from_amax_alone else frozenset().union(*varying.values())
        types.append(
            jax.core.ShapedArray(
                own.shape,
                own.dtype,
                sharding=explicit_sharding(step, inputs, name),
                manual_axis_type=ManualAxisType(varying=axes),
            )
        )
    return types


def _given_scales(operation: Operation) -> list[str]:
    """The outputs that shards have in common when they share an amax."""
    if not isinstance(operation, Quantize) or "amax" not in operation.inputs:
        return []
    name = str(operation.scheme.tensor_wide_field)
    return [field_operand(name, direction) for direction in range(len(operation.axes))]


def _batch(
    inputs: Sequence[Any], axes: Sequence[int | None], *, step: Step
) -> tuple[Sequence[Any], list[int]]:
    operation, shape = step.operation, step.shape
    mapped = {
        index: jnp.moveaxis(inputs[index], axis, 0)
        for index, axis in enumerate(axes)
        if axis is not None
    }
    count = len(next(iter(mapped.values())))

    def bind(operation: Operation, shape: Shape, replaced: dict[int, Any]) -> Sequence[Any]:
        operands = [replaced.get(index, array) for index, array in enumerate(inputs)]
        return _primitive.bind(
            *operands, step=dataclasses.replace(step, operation=operation, shape=shape)
        )

    stacked = _stacked(operation, shape) if len(mapped) == len(inputs) else None
    is_plain = isinstance(operation, Multiply) and operation.b_rank == 2
    if is_plain and [operation.inputs[index] for index in mapped] == ["x"]:
        stacked = operation  # More rows of x.
    if stacked is None:
        mapped = {index: gathered(array, dims=[0]) for index, array in mapped.items()}
        outputs = jax.lax.map(functools.partial(bind, operation, shape), mapped)
    else:
        outputs = bind(stacked, (count, *shape), mapped)
    return outputs, [0] * len(outputs)


def _stacked(operation: Operation, shape: Shape) -> Operation | None:
    """One operation that equals several of these along a new first axis, if there is one."""
    if not isinstance(operation, Quantize | Dequantize):
        return None
    plan, scheme = operation.plans(shape)[0], operation.scheme
    # Stacked vectors become a matrix, whose rows would share square blocks and GEMM tiles.
    if len(shape) == 1 and (scheme.is_square or not plan.is_compact):
        return None
    if dict(operation.given).keys() - {"amax"}:  # Noise would run on from one call to the next.
        return None
    dims = operation.stacked_dims + scheme.needs_tensor_amax
    return dataclasses.replace(operation, stacked_dims=dims)


_primitive.def_impl(_eagerly)
_primitive.def_abstract_eval(_output_types)
batching.primitive_batchers[_primitive] = _batch
mlir.register_lowering(_primitive, lower)
