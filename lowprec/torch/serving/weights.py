"""What stands in a packed weight's place, for code that expects a tensor there.

transformers rearranges weights as it loads and saves them, and some models multiply by a layer's
weight without calling the layer. Those operations keep it packed, and any other reads its values.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from lowprec import ops
from lowprec.arrays.joining import stack
from lowprec.arrays.quantized import QuantizedArray
from lowprec.core.layout import ceil_div
from lowprec.interop.torch import internals
from lowprec.interop.torch.internals import new_wrapper_subclass, tree_map_only
from lowprec.torch.arguments import autocast_dtype
from lowprec.torch.serving import parts as packed
from lowprec.torch.serving.parts import Parts

READ_ONLY = (
    "a packed weight cannot be changed in place; assign a QuantizedArray to it, or "
    "change the dense model and quantize that"
)


class ReadOnly(Tensor):
    """Values that were decoded for the occasion, so that a write to them would be lost."""

    decoded: Tensor

    @staticmethod
    def __new__(cls: Any, values: Tensor) -> "ReadOnly":
        self = new_wrapper_subclass(
            cls, values.shape, values.stride(), dtype=values.dtype, device=values.device
        )
        self.decoded = values
        return self

    def dequantize(self) -> Tensor:
        return self.decoded

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.decoded)

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = function.__name__
        if name == "__get__":
            name = function.__self__.__name__
        elif name == "__set__" and function.__self__.__name__ == "requires_grad" and not args[1]:
            return None  # It is frozen already.
        elif name in ("__set__", "__setitem__") and isinstance(args[0], ReadOnly):
            raise RuntimeError(READ_ONLY)
        elif name in ("tolist", "numpy", "__array__"):  # These read memory without an operator.
            return function(args[0].dequantize(), *args[1:], **(kwargs or {}))
        if name in _ON_CODES:
            try:
                return _ON_CODES[name](*args, **(kwargs or {}))
            except (TypeError, ValueError):
                pass  # Other arguments, or a block that would be cut. The values will do.
        with internals.without_subclass_overrides():
            return function(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(
        cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        written = internals.written_arguments(operator, args, kwargs or {})
        if any(isinstance(each, ReadOnly) for each in written):
            raise RuntimeError(READ_ONLY)
        args, kwargs = tree_map_only(ReadOnly, lambda x: x.dequantize(), (args, kwargs or {}))
        result = operator(*args, **kwargs)
        return tree_map_only(Tensor, ReadOnly, result) if operator.is_view else result


class PackedWeight(ReadOnly):
    """A read-only tensor with no memory but that of its parts."""

    parts: Parts
    order: Tensor | None  # As after GPTQ's act-order, the column that each stored one stands for.
    _is_hf_initialized = True  # Or transformers would try to fill it with random values.
    _is_param = True  # For `get_parameter`, through which transformers ties weights.

    @staticmethod
    def __new__(
        cls: Any, parts: Parts, dtype: torch.dtype, order: Tensor | None = None
    ) -> "PackedWeight":
        shape, device = packed.shape_of(parts), parts[0].data.device
        self = new_wrapper_subclass(cls, shape, dtype=dtype, device=device)
        self.parts, self.order = parts, order
        return self

    @property
    def quantized(self) -> QuantizedArray | Parts:
        """Its codes and scales: one result, or several that lie side by side."""
        return self.parts[0] if len(self.parts) == 1 else self.parts

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        values = packed.values_of(self.parts, dtype or self.dtype)
        return values if self.order is None else values.index_select(-1, self.order.argsort())

    def rows(self, ids: Tensor) -> Tensor:
        """The lookup of an embedding. It decodes only those rows, unless blocks span rows."""
        q, *others = self.parts
        if others or q.data.is_meta or q.axis != -1 or q.format._scheme.block_rows > 1:
            return torch.embedding(self.dequantize(), ids)
        # To an embedding, a negative id is out of range.
        flat = ids.masked_fill(ids < 0, q.shape[0]).reshape(-1)
        return q[flat].dequantize(self.dtype).view(*ids.shape, q.shape[-1])

    def with_arrays(
        self, function: Callable[[Tensor], Tensor], dtype: torch.dtype
    ) -> "PackedWeight":
        order = None if self.order is None else function(self.order)
        return PackedWeight(packed.with_arrays(self.parts, function), dtype, order)

    def __repr__(self) -> str:  # type: ignore[override]
        formats = ", ".join(dict.fromkeys(str(q.format) for q in self.parts))
        return f"PackedWeight({formats}, shape={tuple(self.shape)}, dtype={self.dtype})"

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return PackedWeight, (self.parts, self.dtype, self.order)

    def __deepcopy__(self, memo: Any) -> "PackedWeight":
        return self.with_arrays(Tensor.clone, self.dtype)


def _parts(weight: Tensor) -> Parts:
    if not isinstance(weight, PackedWeight) or weight.is_meta or weight.parts[0].axis < -2:
        raise TypeError("it has no codes that can be rearranged")
    if weight.order is not None:
        raise TypeError("its codes are in another order than its values")
    return weight.parts


def _negative(axis: int, weight: Tensor) -> int:
    return axis % weight.ndim - weight.ndim


def _same(weight: Tensor) -> PackedWeight:
    if not isinstance(weight, PackedWeight):
        raise TypeError("it has no codes")
    return PackedWeight(weight.parts, weight.dtype, weight.order)


def _empty_like(weight: Tensor) -> Tensor:
    return torch.empty(0, dtype=weight.dtype, device=weight.device)


def _moved(weight: Tensor, *arguments: Any, **keywords: Any) -> Tensor:
    arguments, keywords = tree_map_only(ReadOnly, _empty_like, (arguments, keywords))
    if not isinstance(weight, ReadOnly):  # As in `x.to(layer.weight)`.
        return weight.to(*arguments, **keywords)
    like = _empty_like(weight).to(*arguments, **keywords)
    if not like.is_floating_point() or like.itemsize == 1:
        raise TypeError("values are only decoded to floats")
    if weight.is_meta:
        raise TypeError("it has no codes to move")
    return _same(weight).with_arrays(lambda array: array.to(like.device), like.dtype)


def _transpose(weight: Tensor, dim0: int = -2, dim1: int = -1) -> PackedWeight:
    if {_negative(dim0, weight), _negative(dim1, weight)} != {-2, -1}:
        raise ValueError("only the last two axes swap without moving codes")
    return PackedWeight(packed.transposed(_parts(weight)), weight.dtype)


def _matrix_transpose(weight: Tensor) -> PackedWeight:
    return _transpose(weight, 0, -1)


def _split(weight: Tensor, sizes: int | Sequence[int], dim: int = 0) -> tuple[PackedWeight, ...]:
    lengths = [
        each.shape[dim] for each in torch.empty(weight.shape, device="meta").split(sizes, dim)
    ]
    spans = itertools.pairwise([0, *itertools.accumulate(lengths)])
    axis, parts = _negative(dim, weight), _parts(weight)
    if 0 in lengths:
        raise ValueError("an empty piece has no part")
    return tuple(PackedWeight(packed.cut(parts, axis, *span), weight.dtype) for span in spans)


def _chunk(weight: Tensor, chunks: int, dim: int = 0) -> tuple[PackedWeight, ...]:
    return _split(weight, ceil_div(weight.shape[dim], chunks), dim)


def _one_of_stack(weight: Tensor, index: object) -> PackedWeight:
    if weight.ndim != 3 or type(index) is not int:
        raise ValueError("only a whole matrix stays packed")
    return PackedWeight(tuple(q[index] for q in _parts(weight)), weight.dtype)


def _squeeze(weight: Tensor, dim: int | None = None) -> PackedWeight:
    if dim or weight.shape[0] != 1 or (dim is None and 1 in weight.shape[1:]):
        raise ValueError("only a stack of one is undone")
    return _one_of_stack(weight, 0)


def _stack(tensors: Sequence[Tensor], dim: int = 0) -> PackedWeight:
    if dim != 0:
        raise ValueError("packed weights stack along a new first axis")
    return PackedWeight(
        tuple(map(stack, zip(*map(_parts, tensors), strict=True))), tensors[0].dtype
    )


def _concatenate(tensors: Sequence[Tensor], dim: int = 0) -> PackedWeight:
    parts = tuple(q for tensor in tensors for q in _parts(tensor))
    others = {(q.axis, q.shape[q.axis], q.shape[:-2]) for q in parts}
    if len(others) > 1 or _negative(dim, tensors[0]) != packed.side_axis(parts):
        raise ValueError("parts lie side by side along the axis that has no blocks")
    return PackedWeight(packed.joined(parts), tensors[0].dtype)


def _matmul(input: Tensor, other: Tensor, bias: Tensor | None = None) -> Tensor:
    (q,) = _parts(other)
    if isinstance(input, ReadOnly) or q.ndim != 2:
        raise TypeError("this is no product of activations and a matrix")
    return ops.matmul(as_autocast(input), q, bias=bias)


def as_autocast(x: Tensor) -> Tensor:
    """Cast an input as autocast would for one of PyTorch's own products."""
    is_on = internals.is_any_autocast_enabled()  # Every packed layer asks, and this is quicker.
    return x.to(dtype) if is_on and (dtype := autocast_dtype(x)) else x


# By the name of a function, method or property. Each raises where it cannot keep the codes.
_ON_CODES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(["data", "detach", "contiguous"], _same),
    **dict.fromkeys(["T", "t"], _matrix_transpose),
    **dict.fromkeys(["mT", "transpose"], _transpose),
    **dict.fromkeys(["matmul", "__matmul__"], _matmul),
    "linear": lambda input, weight, bias=None: _matmul(input, _transpose(weight), bias),
    "to": _moved,
    "split": _split,
    "chunk": _chunk,
    "squeeze": _squeeze,
    "__getitem__": _one_of_stack,
    "stack": _stack,
    "cat": _concatenate,
}
