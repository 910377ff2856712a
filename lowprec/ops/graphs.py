"""Which quantizing calls `torch.compile` must leave out of its graph, to run them eagerly."""

from collections.abc import Sequence
from typing import Any

from lowprec.arrays.pair import QuantizedPair
from lowprec.arrays.quantized import QuantizedArray
from lowprec.arrays.state import DelayedScaling, RandomState
from lowprec.interop import leaves_graph
from lowprec.ops.options import Options

_STATES = (DelayedScaling, RandomState)


def must_leave(
    xs: Sequence[Any], formats: Sequence[Any], options: Options, outs: Sequence[Any] | None
) -> bool:
    import lowprec.torch.bridge.dynamo as dynamo

    if any([leaves_graph(x) for x in xs]) or _shares_buffer(outs or ()):  # noqa: C419
        return True
    states = [each for each in (*formats, options.seed) if isinstance(each, _STATES)]
    # A cast that is repeated in the backward pass would find its state moved on.
    if states and dynamo.may_recompute():
        return True
    # In inference mode Dynamo cannot guard on the NumPy arrays of a state that has no home yet.
    return None in [state._home for state in states] and dynamo.may_be_in_inference_mode()


def _shares_buffer(outs: Sequence[Any]) -> bool:
    """Whether fields may be views of one buffer in several dtypes, which no graph can write."""
    results = [q for out in outs for q in (out if isinstance(out, QuantizedPair) else [out])]
    arrays = [array for q in results if isinstance(q, QuantizedArray) for array in q._arrays]
    tensors = [array for array in arrays if not leaves_graph(array)]
    is_mixed = len({tensor.dtype for tensor in tensors}) > 1
    return is_mixed and True in [tensor._base is not None for tensor in tensors]
