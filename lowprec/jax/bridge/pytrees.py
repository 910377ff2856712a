"""Importing this makes `QuantizedArray` and `QuantizedPair` JAX pytrees.

The first JAX array that lowprec sees does so too. Rebuilding checks nothing, because JAX also puts
placeholders and partition specs where the arrays go; a result is checked when it is first used.
"""

from typing import Any

from jax.tree_util import GetAttrKey, register_pytree_with_keys

from lowprec.arrays.pair import QuantizedPair
from lowprec.arrays.quantized import Header, QuantizedArray

_Children = list[tuple[GetAttrKey, Any]]


def _fields(q: QuantizedArray) -> tuple[_Children, Header]:
    return [(GetAttrKey(name), q._field(name)) for name in q._header.names], q._header


def _halves(pair: QuantizedPair) -> tuple[_Children, None]:
    rowwise, columnwise = pair
    return [(GetAttrKey("rowwise"), rowwise), (GetAttrKey("columnwise"), columnwise)], None


register_pytree_with_keys(QuantizedArray, _fields, QuantizedArray._wrap)
register_pytree_with_keys(QuantizedPair, _halves, lambda _, halves: QuantizedPair._wrap(*halves))
