"""Steps in plain `jax.numpy`, for where there is no kernel. They are the NumPy backend, traced."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from lowprec import cpu
from lowprec.core.operations import Dequantize, Factor, Multiply, Quantize
from lowprec.cpu.reference import fusion, pieces
from lowprec.interop.jax import FRAMEWORK
from lowprec.jax.bridge.steps import Step
from lowprec.jax.bridge.traced import Traced
from lowprec.ops.products import experts

Arrays = Sequence[jax.Array]
_FUSED_OPERANDS = "up", "weight", "residual"


def call(step: Step, inputs: Arrays, run: Callable[[Step, Arrays], Arrays]) -> Arrays:
    """`run` takes any simpler steps that this one is made of, which may have kernels."""
    operation = step.operation
    if isinstance(operation, Multiply):
        return [_multiply(step, operation, inputs, run)]
    outputs = [jnp.zeros(own.shape, own.dtype) for own in step.output_types]
    row = [*map(Traced, (*inputs, *outputs)), *step.numbers]
    operands: dict[str, Any] = dict(zip(operation.operands, row, strict=True))
    token = pieces.UNCUT.set(True)
    try:
        if isinstance(operation, Quantize) and operation.fusion:
            return _fused(step, operation, operands, run)
        cpu.run([step.task], [operands])
    finally:
        pieces.UNCUT.reset(token)
    return [operands[name].value for name in operation.outputs]


def _fused(step: Step, operation: Quantize, operands: dict[str, Any], run: Any) -> Arrays:
    assert operation.fusion
    operands = operands | {"x": fusion.fused(operation.fusion, operands)}
    given = tuple([own for own in operation.given if own[0] not in _FUSED_OPERANDS])
    plain = dataclasses.replace(operation, given=given, fusion=None)
    inputs = [operands[name].value for name in plain.inputs]
    fields = run(dataclasses.replace(step, operation=plain), inputs)
    return [*fields, *[operands[name].value for name in operation.outputs[len(fields) :]]]


def _multiply(step: Step, operation: Multiply, inputs: Arrays, run: Any) -> jax.Array:
    dtype, unused = "float64" if operation.a == "float64" else "float32", iter(inputs)

    def values(side: Factor | str, shape: tuple[int, ...]) -> jax.Array:
        if isinstance(side, str):
            return next(unused).astype(dtype)
        settings = side.scheme, side.axis, side.scale_layout, dtype, side.stacked_dims
        fields = [next(unused) for _ in side.scheme.field_names]
        return run(Step(Dequantize(*settings), shape), fields)[0]

    a, b = map(values, (operation.a, operation.b), operation.operand_shapes(step.shape))
    given = dict(zip(dict(operation.given), unused, strict=True))
    bias = given["bias"].astype(dtype) if "bias" in given else None
    if operation.has_offsets:
        product = experts.dense_product(FRAMEWORK, a, b, bias, given["offsets"])
    else:
        product = FRAMEWORK.product(a, b, bias)
    return product.astype(operation.product)
