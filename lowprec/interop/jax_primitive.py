"""An `Operation` as a JAX primitive: its types, its rule under `vmap`, and its lowerings."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir, xla
from jax.sharding import ManualAxisType, PartitionSpec

from lowprec.core.layout import Plan, plan_for
from lowprec.core.operations import Dequantize, Operation, Quantize, View
from lowprec.interop import jax_callback

_primitive = Primitive("lowprec")
_primitive.multiple_results = True


@functools.partial(jax.jit, static_argnums=(0, 1))
def lowprec_operation(operation: Operation, numbers: tuple[int, ...], *inputs: Any) -> list[Any]:
    """The operation's outputs, detached. `numbers` are compiled in."""
    return _primitive.bind(*jax.lax.stop_gradient(inputs), operation=operation, numbers=numbers)


def check_width(dtype: Any, what: str) -> None:
    """Refuse a dtype that JAX would narrow, since the kernels would then overrun its buffer."""
    if (narrow := jax.dtypes.canonicalize_dtype(dtype)) != dtype:
        raise TypeError(
            f"{what} is {dtype}, which JAX holds only with jax_enable_x64; turn that on, or use "
            f"{narrow}"
        )


def _output_types(*inputs: Any, operation: Operation, numbers: tuple[int, ...]) -> list[Any]:
    """Outside `shard_map`, XLA gathers the inputs, so every device has all of each output."""
    varying = {
        name: aval.manual_axis_type.varying
        for name, aval in zip(operation.inputs, inputs, strict=True)
    }
    from_amax_alone = _given_scales(operation)
    types = []
    for name, (shape, dtype) in operation.outputs.items():
        check_width(np.dtype(dtype), "the result's dtype")
        axes = varying["amax"] if name in from_amax_alone else frozenset().union(*varying.values())
        types.append(
            jax.core.ShapedArray(
                shape,
                np.dtype(dtype),
                sharding=inputs[0].sharding.update(spec=PartitionSpec()),
                manual_axis_type=ManualAxisType(varying=axes),
            )
        )
    return types


def _given_scales(operation: Operation) -> list[str]:
    """The outputs that shards have in common when they share an amax."""
    if not isinstance(operation, Quantize) or "amax" not in operation.inputs:
        return []
    return [
        operation.field_name(plan.tensor_wide_field, direction)
        for direction, plan in enumerate(operation.plans)
        if plan.tensor_wide_field
    ]


def _batch(
    inputs: Sequence[Any], axes: Sequence[int | None], *, operation: Operation, numbers: Any
) -> tuple[Sequence[Any], list[int]]:
    mapped = {
        index: jnp.moveaxis(_gathered(inputs[index]), axis, 0)
        for index, axis in enumerate(axes)
        if axis is not None
    }
    count = len(next(iter(mapped.values())))

    def bind(operation: Operation, replaced: dict[int, Any]) -> Sequence[Any]:
        operands = [replaced.get(index, array) for index, array in enumerate(inputs)]
        return _primitive.bind(*operands, operation=operation, numbers=numbers)

    stacked = _stacked(operation, count) if len(mapped) == len(inputs) else None
    if stacked is None:
        outputs = jax.lax.map(functools.partial(bind, operation), mapped)
    else:
        outputs = bind(stacked, mapped)
    return outputs, [0] * len(outputs)


def _gathered(array: Any) -> Any:
    """A loop cannot run along an explicitly sharded axis."""
    sharding = jax.typeof(array).sharding
    if not any(sharding.spec):
        return array
    return jax.sharding.reshard(array, sharding.update(spec=PartitionSpec()))


def _stacked(operation: Operation, count: int) -> Operation | None:
    """One operation that equals `count` of these along a new first axis, if there is one."""

    def view(one: View) -> View:
        return View.contiguous(one.dtype, (count, *one.shape))

    def plan(one: Plan) -> Plan:
        layout = "compact" if one.is_compact else "gemm"
        return plan_for(one.scheme, (count, *one.shape), one.axis, layout)

    if isinstance(operation, Dequantize) and _stacks(operation.plan):
        tensors = count * operation.tensors if operation.plan.tensor_wide_field else 1
        return Dequantize(plan(operation.plan), view(operation.restored), tensors)
    if isinstance(operation, Quantize) and _stacks(operation.plans[0]):
        if operation.plans[0].tensor_wide_field or operation.extras.seed:
            return None
        return dataclasses.replace(
            operation,
            x=view(operation.x),
            plans=tuple(map(plan, operation.plans)),
            restored=operation.restored and view(operation.restored),
        )
    return None


def _stacks(plan: Plan) -> bool:
    """Stacked vectors become a matrix, whose rows would share square blocks and GEMM tiles."""
    return len(plan.shape) > 1 or (plan.is_compact and not plan.scheme.is_square)


_primitive.def_impl(functools.partial(xla.apply_primitive, _primitive))
_primitive.def_abstract_eval(_output_types)
batching.primitive_batchers[_primitive] = _batch
mlir.register_lowering(_primitive, mlir.lower_fun(jax_callback.on_host), platform="cpu")
mlir.register_lowering(_primitive, mlir.lower_fun(jax_callback.on_gpu), platform="cuda")
