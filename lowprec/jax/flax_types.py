"""A result as Flax knows it. Importing this lets `flax.serialization` store one."""

from typing import Any, Self

import jax
from flax import serialization, struct
from flax.core import meta

from lowprec.arrays.quantized import QuantizedArray
from lowprec.jax.bridge.pytrees import label_of
from lowprec.jax.packed import Kernel


class PackedKernel(struct.PyTreeNode, meta.AxisMetadata):
    """Wraps a `QuantizedArray` as the `kernel` of a Linen layer, which would refuse it bare.

    The layer dequantizes it, unless it has lowprec's `dot_general` and `promote_dtype`.
    """

    value: QuantizedArray

    def unbox(self) -> Kernel:
        return Kernel(self.value, self.value.shape)

    def replace_boxed(self, val: Any) -> Self:
        return self.replace(value=val)

    def add_axis(self, index: int, params: dict[Any, Any]) -> Self:
        return self

    remove_axis = add_axis


def _to_state(q: QuantizedArray) -> dict[str, Any]:
    return {"format": _described(q), **dict(zip(q._header.names, q._arrays, strict=True))}


def _from_state(target: QuantizedArray, state: dict[str, Any]) -> QuantizedArray:
    found = state.get("format") if isinstance(state, dict) else "a dense array"
    if found != _described(target):
        path = serialization.current_path()
        raise ValueError(f"{path} was saved as {found}, but the target is {_described(target)}")
    return jax.tree.structure(target).unflatten([state[name] for name in target._header.names])


def _described(q: QuantizedArray) -> str:
    return f"{label_of(q._header)} of shape {q.shape}"


serialization.register_serialization_state(QuantizedArray, _to_state, _from_state)
