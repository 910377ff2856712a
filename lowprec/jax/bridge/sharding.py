"""Lowering a step so that each device works on its own shard.

XLA settles shardings only as it compiles, so there the step is cut, by `custom_partitioning`.
"""

import functools
import math
import zlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.custom_partitioning import custom_partitioning
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend.sharding import GSPMDSharding
from jax.interpreters import mlir
from jax.sharding import AbstractMesh, PartitionSpec
from jaxlib.xla_client import HloSharding, OpSharding

from lowprec.core.hadamard import rotated_dtype
from lowprec.core.layout import Shape
from lowprec.core.operations import Amax, Operation, Quantize, Rotate
from lowprec.core.text import to_text
from lowprec.interop.jax import as_bits
from lowprec.jax.bridge import local
from lowprec.jax.bridge.cuts import Cuts
from lowprec.jax.bridge.steps import Step


def explicit_sharding(step: Step, inputs: Sequence[Any], name: str) -> Any:
    """That of an output's type, given the inputs' types."""
    shardings = [own.sharding for own in inputs]
    sharding = next((own for own in shardings if any(own.spec)), shardings[0])
    if not any(sharding.spec) or (cuts := step.cuts) is None:
        return sharding.update(spec=PartitionSpec())
    kept, used = dict[int | None, Any](), set[str]()
    for leader in cuts.leaders:
        spec = shardings[step.operation.inputs.index(leader)].spec
        for dim, own in zip(cuts.dims_of(leader, len(spec)), spec, strict=True):
            axes = {own} if isinstance(own, str) else set(own or ())
            count = math.prod(sharding.mesh.shape[axis] for axis in axes)
            is_free = own and dim not in kept and used.isdisjoint(axes)
            if is_free and dim is not None and cuts.pieces[dim] % count == 0:
                kept[dim], used = own, used | axes
    dims = cuts.dims_of(name, len(step.task.fields[name].shape))
    return sharding.update(spec=PartitionSpec(*map(kept.get, dims)))


def lower(context: Any, *values: Any, step: Step) -> Sequence[Any]:
    module = context.module_context
    count = getattr(module.axis_context, "num_devices", 1)  # Inside shard_map it has none.
    run: Callable[..., Sequence[Any]] = local.run
    if count > 1 and getattr(jax.config, "jax_use_shardy_partitioner", True):
        # Only the count of the devices matters. If JAX were asked for the real ones, it would
        # refuse programs that have an abstract mesh, or two meshes.
        devices = (jax.devices()[0],) * count
        module = module.replace(axis_context=mlir.ShardingContext(count, devices))
        context = context.replace(module_context=module)
        run = _Spread(devices).run

    return mlir.lower_fun(lambda *inputs: _typed(step, inputs, run(step, inputs)))(context, *values)


def _typed(step: Step, inputs: Sequence[Any], outputs: Sequence[Any]) -> Sequence[Any]:
    """With their explicit shardings, of which a custom call's outputs have none."""
    types = list(map(jax.typeof, inputs))
    shardings = [explicit_sharding(step, types, name) for name in step.operation.outputs]
    if not shardings[0].mesh.explicit_axes:
        return outputs
    return list(map(jax.sharding.reshard, outputs, shardings))


class _Spread(NamedTuple):
    """Steps of a program for several devices."""

    devices: tuple[Any, ...]

    def run(self, step: Step, inputs: Sequence[Any]) -> Sequence[Any]:
        operation, cuts = step.operation, step.cuts
        if isinstance(operation, Amax) and not operation.given:
            return local.run(replace(step, shape=(1,)), [_largest(inputs[0], 0).reshape(1)])
        if cuts is None:
            return local.run(step, inputs)
        if isinstance(operation, Quantize) and operation.measures_tensor:
            return self._with_amax(step, operation, inputs)
        return self._cut(step, cuts, inputs)

    def _cut(self, step: Step, cuts: Cuts, inputs: Sequence[Any]) -> Sequence[Any]:
        named = zip(step.operation.inputs, inputs, strict=True)
        inputs = [self._draws(array) if name == "draw" else array for name, array in named]
        call = custom_partitioning(lambda *inputs: local.run(step, inputs))
        shapes = [array.shape for array in (*inputs, *step.task.outputs)]
        rule, sizes = _rule(cuts, step.operation, shapes)
        partition = functools.partial(self._partition, step, cuts)
        call.def_partition(partition, decode_shardings=False, sharding_rule=rule, **sizes)
        # Nothing else in the program would tell the compilation cache which step this is.
        with set_xla_metadata(lowprec=zlib.crc32(to_text(step).encode())):
            return call(*inputs)

    def _draws(self, draw: Any) -> Any:
        """One for each device, told apart by the count of calls. A shard reads its first."""
        return (draw + np.outer(range(len(self.devices)), (0, 0, 1, 0)).astype(np.uint32)).ravel()

    def _with_amax(self, step: Step, operation: Quantize, inputs: Sequence[Any]) -> Sequence[Any]:
        """XLA finds each tensor's amax across the devices, and the shards are given it."""
        x, run, outputs = inputs[0], operation.scheme.hadamard, list[Any]()
        dtype = rotated_dtype(operation.dtype) if run else operation.dtype
        given = (*operation.given, ("amax", dtype))
        # Each direction has its own rotated values.
        for axes in [(axis,) for axis in operation.axes] if run else [operation.axes]:
            values = x
            if run:
                values = jnp.moveaxis(x, axes[0], -1)
                rotation = Step(Rotate(operation.dtype, run), values.shape)
                (values,) = _typed(rotation, [values], self.run(rotation, [values]))
            own = replace(step, operation=replace(operation, axes=axes, given=given))
            cuts = replace(step, operation=replace(operation, axes=axes)).cuts
            assert cuts is not None
            outputs += self._cut(own, cuts, [*inputs, _largest(values, operation.stacked_dims)])
        return outputs

    def _partition(
        self, step: Step, cuts: Cuts, _: Any, inputs: Any, outputs: Any
    ) -> tuple[Any, ...]:
        """Keep the leaders' cuts that leave blocks whole, and bring the rest in line."""
        operation, count = step.operation, len(self.devices)
        kept = dict[int | None, np.ndarray]()  # For a dimension, each device's part of it.
        for leader in cuts.leaders:
            array = inputs[operation.inputs.index(leader)]
            dims = cuts.dims_of(leader, array.ndim)
            for dim, parts in zip(dims, _parts(array, count), strict=True):
                if dim is None or dim in kept or cuts.pieces[dim] % (parts.max() + 1):
                    continue
                if parts.any() and _grid([*kept.values(), parts], count) is not None:
                    kept[dim] = parts
        uncut = np.zeros(count, int)
        counts = [int(kept.get(dim, uncut).max()) + 1 for dim in range(len(step.shape))]
        shape = tuple([size // parts for size, parts in zip(step.shape, counts, strict=True)])

        def sharding(name: str, array: Any) -> Any:
            if name == "draw":  # Each shard has its own, and its copies must have the same.
                grid: Any = _grid(list(kept.values()), count)
                grid = grid.reshape(-1, grid.shape[-1])
            else:
                grid = _grid(
                    [kept.get(dim, uncut) for dim in cuts.dims_of(name, array.ndim)], count
                )
            return GSPMDSharding(self.devices, _tiled(grid))

        summed: local.Groups = ()
        if cuts.summed in kept:
            others = [parts for dim, parts in kept.items() if dim != cuts.summed]
            grid: Any = _grid([*others, kept[cuts.summed]], count)
            summed = tuple(map(tuple, grid.swapaxes(-1, -2).reshape(-1, grid.shape[-2]).tolist()))
        return (
            AbstractMesh((count,), (local.DEVICES,)),
            lambda *arrays: local.run(replace(step, shape=shape), arrays, summed),
            list(map(sharding, operation.outputs, outputs)),
            tuple(map(sharding, operation.inputs, inputs)),
        )


def _largest(x: Any, stacked_dims: int) -> Any:
    """The amax of each stacked tensor. Magnitudes order as their bits do, with NaN on top."""
    magnitudes = as_bits(x) << 1 >> 1
    largest = magnitudes.max(tuple(range(stacked_dims, x.ndim)), initial=0)
    return jax.lax.bitcast_convert_type(largest, x.dtype)


def _rule(cuts: Cuts, operation: Operation, shapes: Sequence[Shape]) -> tuple[str, dict[str, Any]]:
    """In Shardy's notation, which dimensions go together, and the sizes that it cannot infer.

    A dimension is its pieces, which all of the arrays share, and then what a piece holds.
    """
    terms, sizes, alone = [], dict[str, int](), set[str]()
    for name, shape in zip((*operation.inputs, *operation.outputs), shapes, strict=True):
        words = []
        for place, dim in enumerate(cuts.dims_of(name, len(shape))):
            size, pieces = shape[place], 1 if dim is None else cuts.pieces[dim]
            factors = {f"pieces{dim}": pieces, f"within{dim}_{size}": size // pieces}
            factors = {factor: own for factor, own in factors.items() if own > 1}
            if dim is None or not factors:
                factors = {f"{name}{place}": size}
            sizes |= factors
            alone |= factors.keys() if len(factors) == 1 else set()
            words.append(f"({' '.join(factors)})" if len(factors) > 1 else next(iter(factors)))
        terms.append(" ".join(words))
    count = len(operation.inputs)
    rule = f"{', '.join(terms[:count])} -> {', '.join(terms[count:])}"
    options: dict[str, Any] = {name: size for name, size in sizes.items() if name not in alone}
    if (summed := f"pieces{cuts.summed}") in sizes:
        options["reduction_factors"] = (summed,)
    return rule, options


def _parts(array: Any, count: int) -> np.ndarray:
    """`[dimension, device]`: which part of the array's dimension the device has."""
    own, parts = array.sharding._to_xla_hlo_sharding(array.ndim), np.zeros((array.ndim, count), int)
    if own.is_tiled():
        places = np.unravel_index(range(count), own.tile_assignment_dimensions())
        parts[:, list(own.tile_assignment_devices())] = places[: array.ndim]
    return parts


def _grid(parts: Sequence[np.ndarray], count: int) -> np.ndarray | None:
    """The devices, with an axis for each of these cuts and a last one for copies.

    None unless the cuts are independent, as those along different axes of a mesh are.
    """
    shape = [own.max() + 1 for own in parts]
    cells = np.ravel_multi_index(parts, shape) if parts else np.zeros(count, int)
    if np.ptp(np.bincount(cells, minlength=math.prod(shape))):
        return None
    return np.argsort(cells, kind="stable").reshape(*shape, -1)


def _tiled(grid: np.ndarray) -> Any:
    if grid.size == grid.shape[-1]:
        return HloSharding.replicate()
    devices = np.ascontiguousarray(grid, np.int64)
    return HloSharding.subgroup_with_device_ordering(devices, [OpSharding.Type.REPLICATED])
