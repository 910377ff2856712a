"""A step on one device's own arrays: by a kernel if its platform has one, or else portably."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import mlir
from jax.sharding import AbstractMesh

from lowprec.core.operations import Multiply
from lowprec.jax.bridge import native, portable
from lowprec.jax.bridge.steps import Step

DEVICES = "devices"  # The one axis of the mesh that a partitioned step sees.
Groups = tuple[tuple[int, ...], ...]

_primitive = Primitive("lowprec_local")
_primitive.multiple_results = True


def run(step: Step, inputs: Sequence[Any], summed: Groups = ()) -> Sequence[Any]:
    """If the inputs are sharded XLA gathers them, and every device does all of the work.

    The devices of each group in `summed` have parts of a product's length, and get its total.
    """
    return _primitive.bind(*inputs, step=step, summed=summed)


def _on(platform: str, step: Step, inputs: Sequence[Any]) -> Sequence[Any]:
    if native.has_kernel(step, platform):
        return native.call(step, platform, inputs)
    return portable.call(step, inputs, functools.partial(_on, platform))


def _total(platform: str, step: Step, inputs: Sequence[Any], summed: Groups) -> Sequence[Any]:
    """Parts are added in float32, and only the first has the bias."""
    operation, inputs = step.operation, list(inputs)
    assert isinstance(operation, Multiply)
    if "bias" in operation.inputs:
        place, firsts = operation.inputs.index("bias"), [group[0] for group in summed]
        is_first = jax.numpy.isin(jax.lax.axis_index(DEVICES), jax.numpy.array(firsts))
        inputs[place] = jax.numpy.where(is_first, inputs[place], 0)
    wide = dataclasses.replace(operation, product=max(operation.product, "float32"))
    (part,) = _on(platform, dataclasses.replace(step, operation=wide), inputs)
    return [jax.lax.psum(part, DEVICES, axis_index_groups=summed).astype(operation.product)]


def _lower(platform: str, context: Any, *values: Any, step: Step, summed: Groups) -> Any:
    def function(*inputs: Any) -> Sequence[Any]:
        return _total(platform, step, inputs, summed) if summed else _on(platform, step, inputs)

    # None of the caller's settings or meshes may change what is traced here.
    with (
        jax.sharding.use_abstract_mesh(AbstractMesh((), ())),
        jax.enable_x64(),
        jax.numpy_rank_promotion("allow"),
        jax.numpy_dtype_promotion("standard"),
    ):
        # In a program for several platforms, these hold the index of the one that runs.
        wide = ir.RankedTensorType.get((), ir.IntegerType.get_signless(64))
        context = context.replace(
            avals_in=_plain(context.avals_in),
            avals_out=_plain(context.avals_out),
            dim_var_values=[stablehlo.convert(wide, own) for own in context.dim_var_values],
        )
        return mlir.lower_fun(function)(context, *values)


def _plain(types: Sequence[Any]) -> list[Any]:
    return [jax.core.ShapedArray(own.shape, own.dtype) for own in types]


_primitive.def_abstract_eval(lambda *_, step, summed: _plain(step.output_types))
mlir.register_lowering(_primitive, functools.partial(_lower, "other"))
for _platform in ("cpu", "cuda"):
    mlir.register_lowering(_primitive, functools.partial(_lower, _platform), platform=_platform)
