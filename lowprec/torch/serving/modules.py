"""Modules whose weights are packed. Each field of a weight is a buffer, as in `weight_scale`."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from lowprec import ops
from lowprec.arrays.quantized import Header, QuantizedArray
from lowprec.core import dtypes
from lowprec.dispatch.caching import constant
from lowprec.files.manifest import Record
from lowprec.formats import Format, as_format
from lowprec.interop import is_compiling
from lowprec.interop.torch import DTYPES
from lowprec.torch.bridge import gradient
from lowprec.torch.bridge.labels import label_of, read_label
from lowprec.torch.serving import parts as packed
from lowprec.torch.serving.weights import READ_ONLY, PackedWeight, as_autocast

# A packed weight is described by one text. Before each run a compiled graph checks every value that
# it used, and it can pass over a module only if that holds nothing but tensors and plain values.
# The text has the buffers, length and settings of each part, as the right operand of a product.
_TRANSPOSED = "transposed;"  # Starts the text of a weight that is `[in, out]` itself.


class _Pack(NamedTuple):
    """Pickles of earlier releases hold this, in place of the text."""

    text: str
    is_transposed: bool
    dtype: torch.dtype


@constant
def _read_parts(text: str, *before: Any) -> tuple[tuple[tuple[str, ...], int, str], ...]:
    """Each part's buffers, length and label. A product's label starts with its dtype."""
    words = [dtypes.float_name(dtype, "the dtype of input") for dtype in before]
    parts = [part.split(" ", 2) for part in text.removeprefix(_TRANSPOSED).split(";")]
    return tuple(
        (tuple(buffers.split(",")), int(length), label_of(*words, settings))
        for buffers, length, settings in parts
    )


def multiply(module: Any, name: str, x: Tensor, bias: Any = None, offsets: Any = None) -> Tensor:
    """By a packed weight. As a method, it would be one more check for each layer of a graph."""
    if x.is_meta:
        columns = module._weight(name).shape[-1 if module._is_transposed(name) else -2]
        return x.new_empty(*x.shape[:-1], columns)
    x, held, outputs, start = as_autocast(x), module._buffers, [], 0
    parts = _read_parts(module._packs[name], x.dtype)
    for buffers, length, label in parts:
        arrays = [held[each] for each in buffers]
        if len(parts) == 1:
            return gradient.multiply_fields(label, [length], x, arrays, bias, offsets)
        stop = start + arrays[0].shape[-2]
        own_bias, start = None if bias is None else bias[..., start:stop], stop
        outputs.append(gradient.multiply_fields(label, [length], x, arrays, own_bias, offsets))
    return torch.cat(outputs, -1)


class Packed(nn.Module):
    """Mixed into the class of a module that has packed weights."""

    _packs: dict[str, str]  # The text of each.

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for name, pack in state.get("_packs", {}).items():
            if isinstance(pack, _Pack):
                self._packs[name] = _TRANSPOSED * pack.is_transposed + pack.text

    def _is_transposed(self, name: str) -> bool:
        return self._packs[name].startswith(_TRANSPOSED)

    def _weight(self, name: str) -> Tensor:
        results = []
        for buffers, length, label in _read_parts(self._packs[name]):
            _, (header,) = read_label(label, [length])
            results.append(QuantizedArray._wrap(header, [self._buffers[each] for each in buffers]))
        parts = tuple(results) if self._is_transposed(name) else packed.transposed(tuple(results))
        if is_compiling():
            return packed.values_of(parts, DTYPES[header.dtype])
        return PackedWeight(parts, DTYPES[header.dtype])

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in vars(self).get("_packs", ()):
            return super().__setattr__(name, value)
        old = self._weight(name)
        if not isinstance(value, QuantizedArray | PackedWeight):
            raise RuntimeError(READ_ONLY)
        if tuple(value.shape) != old.shape:
            raise ValueError(f"{name} is {tuple(old.shape)}, but was given {tuple(value.shape)}")
        if isinstance(value, QuantizedArray):
            value = PackedWeight((value.to("torch", old.device),), old.dtype)
        hold(self, name, value, self._is_transposed(name))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Codes and scales move with the module, but keep their dtypes."""
        fields = {id(self._buffers[name]) for name in self._field_names()}
        for name in self._packs:
            weight = self._weight(name)
            dtype = fn(torch.empty(0, dtype=weight.dtype, device=weight.device)).dtype
            if dtype != weight.dtype:
                hold(self, name, PackedWeight(weight.parts, dtype), self._is_transposed(name))

        def sparing_fields(tensor: Tensor) -> Tensor:
            if id(tensor) in fields and (like := fn(tensor.new_empty(0))).dtype != tensor.dtype:
                return tensor.to(like.device)
            return fn(tensor)

        return super()._apply(sparing_fields, recurse)

    def _field_names(self) -> list[str]:
        return [name for text in self._packs.values() for name in _buffers_of(text)]

    def packed_weights(self) -> dict[str, Tensor]:
        """By name, and as the model's checkpoints lay them out."""
        return {name: self._weight(name) for name in self._packs}

    def state_names(self) -> list[str]:
        """Those in its state dict that take the place of the packed weights."""
        return [*self._field_names(), *(f"{name}_format" for name in self._packs)]

    def _format_names(self, name: str) -> str:
        return " ".join(label.split()[0] for *_, label in _read_parts(self._packs[name]))

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        """With the format's name, since the fields of two formats may look alike."""
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for name in self._packs:
            text = list(self._format_names(name).encode())
            destination[f"{prefix}{name}_format"] = torch.tensor(
                text, dtype=torch.uint8, device="cpu"
            )

    def _load_from_state_dict(self, state: Any, prefix: str, *arguments: Any) -> None:
        """PyTorch raises these errors even with `strict=False`, which would drop the weight."""
        *_, errors = arguments
        given = {key.removeprefix(prefix): state[key] for key in state if key.startswith(prefix)}
        misfits = [
            f"{prefix}{name} {why}" for name in self._packs if (why := self._misfit(name, given))
        ]
        errors += misfits
        for name in self._packs:
            state.pop(f"{prefix}{name}_format", None)
        if not misfits:
            super()._load_from_state_dict(state, prefix, *arguments)

    def _misfit(self, name: str, given: dict[str, Any]) -> str | None:
        """Why a state dict cannot replace a packed weight, unless it has all of it or nothing."""
        if name in given:
            return "is packed, so it takes no dense values; load them before quantize_model"
        text, own = given.get(f"{name}_format"), self._format_names(name)
        if text is not None and (saved := bytes(map(int, text.tolist())).decode()) != own:
            return f"is {own}, but was saved as {saved}"
        fields = _buffers_of(self._packs[name])
        others = {*self._parameters, *self._buffers, *self.state_names()} - {*fields}
        found = [key for key in given if key.startswith(f"{name}_") and "." not in key]
        if (found := [key for key in found if key not in others]) and {*found} != {*fields}:
            return f"is held as {', '.join(fields)}, but the state dict has {', '.join(found)}"
        for field in found:
            held, new = self._buffers[field], given[field]
            assert held is not None
            if isinstance(new, Tensor) and (new.dtype, new.shape) != (held.dtype, held.shape):
                return (
                    f"needs {field} as {held.dtype} {tuple(held.shape)}, but the state dict has "
                    f"{new.dtype} {tuple(new.shape)}"
                )
        return None

    def extra_repr(self) -> str:
        formats = [f"{name}={self._format_names(name)}" for name in self._packs]
        return ", ".join(filter(None, [super().extra_repr(), *formats]))


def _buffers_of(text: str) -> list[str]:
    return [name for buffers, _, _ in _read_parts(text) for name in buffers]


def _weight_property(name: str) -> Any:
    return property(lambda self: self._weight(name))


class QuantizedLinear(Packed, nn.Linear):
    """`nn.Linear` with a frozen, packed weight. Gradients reach its input and its bias.

    `weight` is a read-only tensor, and `weight.quantized` has the codes. To change them, assign
    a `QuantizedArray` to `weight`.
    """

    was_transposed = False  # Whether its model's checkpoints hold it as `[in, out]`.
    weight = _weight_property("weight")

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Any = None,
        dtype: Any = None,
        *,
        format: Format | str = "int4",
    ) -> None:
        self.__setstate__(vars(nn.Linear(in_features, out_features, bias, device, dtype)))
        self._round(self._parameters["weight"], as_format(format))

    def _round(self, weight: Any, format: Format) -> None:
        q = unfilled(weight, format) if weight.is_meta else ops.quantize(weight.detach(), format)
        hold(self, "weight", PackedWeight((q,), weight.dtype), False)

    def packed_weights(self) -> dict[str, Tensor]:
        return {"weight": self.weight.T if self.was_transposed else self.weight}

    def reset_parameters(self) -> None:
        old, has_bias = self.weight, self.bias is not None
        fresh = nn.Linear(self.in_features, self.out_features, has_bias, old.device, old.dtype)
        self._round(fresh.weight, old.parts[0].format)
        if has_bias:
            self.bias.detach().copy_(fresh.bias.detach())

    def forward(self, input: Tensor) -> Tensor:
        return multiply(self, "weight", input, self.bias)


def unfilled(weight: Tensor, format: Format, axis: int = -1, batch_dims: int = 0) -> QuantizedArray:
    """What quantizing a weight on the meta device gives."""
    shape, dtype = tuple(weight.shape), dtypes.float_name(weight.dtype)
    fields = Record(format, shape, dtype, axis).fields(batch_dims).values()
    arrays = [torch.empty(shape, dtype=DTYPES[dtype], device="meta") for shape, dtype in fields]
    return QuantizedArray._wrap(Header.of(format, dtype, shape, axis, "compact"), arrays)


def hold(module: Any, name: str, weight: PackedWeight, is_transposed: bool) -> None:
    """Put a weight's fields in the place of the parameter, or the packed weight, of that name."""
    packs = vars(module).setdefault("_packs", {})
    module._parameters.pop(name, None)
    for buffer in _buffers_of(packs[name]) if name in packs else ():
        del module._buffers[buffer]
    parts = []
    for index, q in enumerate(weight.parts if is_transposed else packed.transposed(weight.parts)):
        stem = name if len(weight.parts) == 1 else f"{name}_{index}"
        buffers = tuple(f"{stem}_{field}" for field in q._header.names)
        module._buffers.update(zip(buffers, q._arrays, strict=True))
        format, _, *rest = q._header.settings()
        settings = label_of(format, dtypes.float_name(weight.dtype), *rest)
        parts.append(f"{','.join(buffers)} {q._header.length} {settings}")
    packs[name] = _TRANSPOSED * is_transposed + ";".join(parts)


@functools.cache
def packed_class(mixin: Any, dense: type, names: tuple[str, ...]) -> type:
    """`dense`, with the named parameters packed. It keeps its name, which transformers goes by."""

    def __reduce_ex__(self: Packed, protocol: Any) -> tuple[Any, ...]:
        return _blank, (mixin, dense, names), self.__getstate__()

    members: dict[str, Any] = {name: _weight_property(name) for name in names}
    members |= {"dense_class": dense, "__reduce_ex__": __reduce_ex__}
    return type(dense.__name__, (mixin, dense), members)


def _blank(mixin: type, dense: type, names: tuple[str, ...]) -> Any:
    """Pickles name this, since they cannot name a class that is made at run time."""
    return object.__new__(packed_class(mixin, dense, names))
