"""Lowering a step so that each device works on its own shard.

XLA settles shardings only as it compiles, so there the step is cut, by `custom_partitioning`.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.custom_partitioning import custom_partitioning
from jax.extend.sharding import GSPMDSharding
from jax.interpreters import mlir
from jax.sharding import AbstractMesh, PartitionSpec
from jaxlib.xla_client import HloSharding, OpSharding

from lowprec.core.hadamard import rotated_dtype
from lowprec.core.layout import Shape
from lowprec.core.operations import Amax, Operation, Quantize, Rotate
from lowprec.core.tasks import Task
from lowprec.interop.jax import as_bits
from lowprec.jax.bridge.callback import Backend, Step
from lowprec.jax.bridge.cuts import Cuts


def explicit_sharding(step: Step, first: Any, name: str, rank: int) -> Any:
    """That of an output's type, given the first input's."""
    if not any(first.spec) or (cuts := step.cuts) is None:
        return first.update(spec=PartitionSpec())
    axes = [(own,) if isinstance(own, str) else own or () for own in first.spec]
    shards = [math.prod(first.mesh.shape[axis] for axis in own) for own in axes]
    kept = cuts.kept(step.operation.inputs[0], shards)
    spec = [first.spec[kept[dim]] if dim in kept else None for dim in cuts.dims_of(name, rank)]
    return first.update(spec=PartitionSpec(*spec))


def lower(backend: Backend, context: Any, *values: Any, step: Step) -> Sequence[Any]:
    module = context.module_context
    count = getattr(module.axis_context, "num_devices", 1)  # Inside shard_map it has none.
    run: Callable[..., Sequence[Any]] = backend.whole
    if count > 1 and getattr(jax.config, "jax_use_shardy_partitioner", True):
        # Only the count of the devices matters. If JAX were asked for the real ones, it would
        # refuse programs that have an abstract mesh, or two meshes.
        devices = (jax.devices()[0],) * count
        module = module.replace(axis_context=mlir.ShardingContext(count, devices))
        context = context.replace(module_context=module)
        run = _Spread(backend, module, devices).run

    return mlir.lower_fun(lambda *inputs: _typed(step, inputs, run(step, inputs)))(context, *values)


def _typed(step: Step, inputs: Sequence[Any], outputs: Sequence[Any]) -> Sequence[Any]:
    """With their explicit shardings, of which a callback's outputs have none."""
    first = jax.typeof(inputs[0]).sharding
    if not first.mesh.explicit_axes:
        return outputs
    return [
        jax.sharding.reshard(array, explicit_sharding(step, first, name, array.ndim))
        for name, array in zip(step.operation.outputs, outputs, strict=True)
    ]


class _Spread(NamedTuple):
    """Steps of a program for several devices."""

    backend: Backend
    module: Any
    devices: tuple[Any, ...]

    def run(self, step: Step, inputs: Sequence[Any]) -> Sequence[Any]:
        operation, cuts = step.operation, step.cuts
        if isinstance(operation, Amax) and not operation.given:
            largest = _largest(inputs[0], 0).reshape(1)
            return self.backend.whole(step._replace(shape=(1,)), [largest])
        if cuts is None:
            return self.backend.whole(step, inputs)
        if isinstance(operation, Quantize) and operation.measures_tensor:
            return self._with_amax(step, operation, inputs)
        return self._cut(step, cuts, inputs)

    def _cut(self, step: Step, cuts: Cuts, inputs: Sequence[Any]) -> Sequence[Any]:
        named = zip(step.operation.inputs, inputs, strict=True)
        inputs = [self._draws(array) if name == "draw" else array for name, array in named]
        call = custom_partitioning(lambda *inputs: self.backend.whole(step, inputs))
        shapes = [array.shape for array in (*inputs, *step.task.outputs)]
        rule, sizes = _rule(cuts, step.operation, shapes)
        partition = functools.partial(self._partition, step, cuts, self._register(step))
        call.def_partition(partition, decode_shardings=False, sharding_rule=rule, **sizes)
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
            own = step._replace(operation=dataclasses.replace(operation, axes=axes, given=given))
            cuts = step._replace(operation=dataclasses.replace(operation, axes=axes)).cuts
            assert cuts is not None
            outputs += self._cut(own, cuts, [*inputs, _largest(values, operation.stacked_dims)])
        return outputs

    def _register(self, step: Step) -> int:
        """The index of a callback for shards of any size.

        XLA would lose one that was made while it partitions, so it is made beforehand.
        """
        backend, operation = self.backend, step.operation
        values = operation.operands.index("x" if "x" in operation.inputs else "restored")

        def callback(context: Any, *buffers: Any) -> tuple[()]:
            backend.run(step._replace(shape=tuple(buffers[values].shape)), context, buffers)
            return ()

        self.module.add_host_callback(callback)
        return len(self.module.host_callbacks) - 1

    def _partition(
        self, step: Step, cuts: Cuts, callback: int, _: Any, inputs: Any, outputs: Any
    ) -> tuple[Any, ...]:
        """Keep the cuts of the first input that leave blocks whole, and bring the rest in line."""
        operation, first = step.operation, inputs[0]
        tiles = _tiles(first.sharding, first.ndim, len(self.devices))
        kept = cuts.kept(operation.inputs[0], tiles.shape[:-1])
        counts = [tiles.shape[kept[dim]] if dim in kept else 1 for dim in range(len(step.shape))]
        shape = tuple([size // count for size, count in zip(step.shape, counts, strict=True)])
        task = Task(operation, shape)

        def sharding(name: str, array: Any) -> Any:
            if name == "draw":  # Each shard has its own, and its copies must have the same.
                devices = _grouped(tiles, list(kept.values())).reshape(math.prod(counts), -1)
            else:
                dims = cuts.dims_of(name, array.ndim)
                devices = _grouped(tiles, [kept[dim] for dim in dims if dim in kept])
                devices = devices.reshape(*[1 if dim is None else counts[dim] for dim in dims], -1)
            return GSPMDSharding(self.devices, _tiled(devices))

        # JAX traces this under the caller's mesh, where any other work would gain constraints.
        def on_shard(*arrays: Any) -> Sequence[Any]:
            call = jax.ffi.ffi_call(self.backend.target, self.backend.buffers(task))
            return list(call(*arrays, index=np.uint64(callback)))[: len(outputs)]

        return (
            AbstractMesh((len(self.devices),), ("devices",)),
            on_shard,
            list(map(sharding, operation.outputs, outputs)),
            tuple(map(sharding, operation.inputs, inputs)),
        )


def _largest(x: Any, stacked_dims: int) -> Any:
    """The amax of each stacked tensor. Magnitudes order as their bits do, with NaN on top."""
    magnitudes = as_bits(x) << 1 >> 1
    largest = magnitudes.max(tuple(range(stacked_dims, x.ndim)), initial=0)
    return jax.lax.bitcast_convert_type(largest, x.dtype)


def _rule(cuts: Cuts, operation: Operation, shapes: Sequence[Shape]) -> tuple[str, dict[str, int]]:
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
    return rule, {factor: size for factor, size in sizes.items() if factor not in alone}


def _tiles(sharding: Any, rank: int, count: int) -> np.ndarray:
    """The devices' numbers, with an axis for each of an array's and a last one for its copies."""
    own = sharding._to_xla_hlo_sharding(rank)
    if not own.is_tiled():
        return np.arange(count).reshape(*[1] * rank, -1)
    return np.reshape(own.tile_assignment_devices(), (*own.tile_assignment_dimensions()[:rank], -1))


def _grouped(tiles: np.ndarray, axes: Sequence[int]) -> np.ndarray:
    """With only these axes, and a last one that takes in the others."""
    moved = np.moveaxis(tiles, axes, range(len(axes)))
    return moved.reshape(*moved.shape[: len(axes)], -1)


def _tiled(tiles: np.ndarray) -> Any:
    """The inverse of `_tiles`."""
    if tiles.size == tiles.shape[-1]:
        return HloSharding.replicate()
    devices = np.ascontiguousarray(tiles, np.int64)
    return HloSharding.subgroup_with_device_ordering(devices, [OpSharding.Type.REPLICATED])
