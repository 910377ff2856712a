"""Importing this lets Flax serialize a result, and a Linen layer take one as its kernel."""

from typing import Any

import jax
from flax import serialization
from flax.core import meta

from lowprec.arrays.quantized import QuantizedArray
from lowprec.jax.bridge.pytrees import label_of
from lowprec.jax.packed import Kernel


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
# Linen unboxes a parameter, and then compares the shape of its first leaf with the dense kernel's.
meta.AxisMetadata.register(QuantizedArray)
QuantizedArray.unbox = lambda q: Kernel(q, q.shape)  # type: ignore[attr-defined]
