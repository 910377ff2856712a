"""Modules whose weights are packed. Each field of a weight is a buffer, as in `weight_scale`."""

import dataclasses
import functools
import weakref
from collections.abc import Callable
from types import FunctionType
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from lowprec import ops
from lowprec.arrays.placement import Header, stacked_dims_of
from lowprec.arrays.quantized import QuantizedArray
from lowprec.checkpoints.activations import Activations, for_weights
from lowprec.core import dtypes
from lowprec.core.text import from_text, to_text
from lowprec.files.manifest import Record
from lowprec.formats import Format, as_format
from lowprec.interop import in_graph
from lowprec.interop.torch import DTYPES
from lowprec.torch.arguments import NESTED
from lowprec.torch.parents import watch_parents
from lowprec.torch.serving import parts as packed
from lowprec.torch.serving.products import Pack, linear
from lowprec.torch.serving.weights import READ_ONLY, PackedWeight

# For a field that has moved, the move and its result: tied layers must go on sharing it.
_moves = WeakIdKeyDictionary()


def _weight_of(text: str, held: dict[str, Tensor]) -> PackedWeight:
    pack: Pack = from_text(text)
    parts = tuple(
        QuantizedArray._wrap(Header.of_factor(factor, length), [held[each] for each in buffers])
        for buffers, length, factor in pack.parts
    )
    dtype, order = DTYPES[parts[0].dtype], held[pack.order] if pack.order else None
    return PackedWeight(parts if pack.is_transposed else packed.transposed(parts), dtype, order)


@in_graph
def _values_of(text: str, held: dict[str, Tensor]) -> Tensor:
    return _weight_of(text, held).dequantize()


@in_graph
def _rows_of(text: str, held: dict[str, Tensor], ids: Tensor) -> Tensor:
    return _weight_of(text, held).rows(ids)


def _as_bytes(text: str, device: torch.device) -> Tensor:
    return torch.tensor(list(text.encode()), dtype=torch.uint8, device=device)


class Packed(nn.Module):
    """Mixed into the class of a module that has packed weights."""

    _packs: dict[str, str]  # The text of each.
    _dense_names: tuple[str, ...]  # Those of the dense module's parameters, in their order.
    _input_amaxes: dict[str, float] = {}  # noqa: RUF012  (In a text, each would need its own graph.)

    def _pack(self, name: str) -> Pack:
        return from_text(self._packs[name])

    def _weight(self, name: str) -> Tensor:
        read = _values_of if torch.compiler.is_dynamo_compiling() else _weight_of
        return read(self._packs[name], self._buffers)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        watch_parents()

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in vars(self).get("_packs", ()):
            return super().__setattr__(name, value)
        old = self._weight(name)
        if not isinstance(value, QuantizedArray | PackedWeight):
            raise RuntimeError(READ_ONLY)
        if tuple(value.shape) != old.shape:
            raise ValueError(f"{name} is {tuple(old.shape)}, but was given {tuple(value.shape)}")
        if getattr(value, "order", None) is not None and not isinstance(self, QuantizedLinear):
            raise ValueError(f"{name} was given reordered columns, which only a linear layer takes")
        if isinstance(value, QuantizedArray):
            value = PackedWeight((value.to("torch", old.device),), old.dtype)
        hold(self, name, value, self._pack(name).is_transposed)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Codes and scales move with the module, but keep their dtypes."""
        for name in self._packs:
            weight = self._weight(name)
            dtype = fn(torch.empty(0, dtype=weight.dtype, device=weight.device)).dtype
            if dtype != weight.dtype:
                weight = PackedWeight(weight.parts, dtype, weight.order)
                hold(self, name, weight, self._pack(name).is_transposed)

        fields = {id(self._buffers[name]) for name in self._field_names()}
        texts = {id(self._buffers[f"{n}_format"]): self._pack(n).formats for n in self._packs}

        def sparing_fields(tensor: Tensor) -> Tensor:
            if id(tensor) not in fields and id(tensor) not in texts:
                return fn(tensor)
            like = fn(tensor.new_empty(0))
            if text := texts.get(id(tensor)):  # Even `to_empty` keeps it.
                return tensor if like.device == tensor.device else _as_bytes(text, like.device)
            move, result = _moves.get(tensor, (None, None))
            if move is None or move() is not fn or (moved := result()) is None:
                moved = fn(tensor) if like.dtype == tensor.dtype else tensor.to(like.device)
                if moved is not tensor and isinstance(fn, FunctionType):
                    _moves[tensor] = weakref.ref(fn), weakref.ref(moved)
            return moved

        return super()._apply(sparing_fields, recurse)

    def _field_names(self) -> list[str]:
        return [buffer for name in self._packs for buffer in self._pack(name).buffers]

    def _order_parameters(self) -> None:
        """As in the dense module: PEFT's keys and optimizers' states go by that order."""
        for name in filter(self._parameters.__contains__, self._dense_names):
            self._parameters[name] = self._parameters.pop(name)

    def packed_weights(self) -> dict[str, Tensor]:
        """By name, and as the model's checkpoints lay them out."""
        return {name: self._weight(name) for name in self._packs}

    def state_names(self) -> list[str]:
        """Those in its state dict that take the place of the packed weights."""
        return [*self._field_names(), *(f"{name}_format" for name in self._packs)]

    def _load_from_state_dict(self, state: Any, prefix: str, *arguments: Any) -> None:
        """PyTorch raises these errors even with `strict=False`, which would drop the weight."""
        *_, errors = arguments
        given = {key.removeprefix(prefix): state[key] for key in state if key.startswith(prefix)}
        misfits = [
            f"{prefix}{name} {why}" for name in self._packs if (why := self._misfit(name, given))
        ]
        errors += misfits
        for name in self._packs:  # A state dict need not name the format.
            pack, text = self._pack(name), self._buffers[f"{name}_format"]
            if isinstance(field := given.get(pack.buffers[0]), Tensor):
                text = _as_bytes(pack.formats, field.device)
            state[f"{prefix}{name}_format"] = text
        if not misfits:
            super()._load_from_state_dict(state, prefix, *arguments)

    def _misfit(self, name: str, given: dict[str, Any]) -> str | None:
        """Why a state dict cannot replace a packed weight, unless it has all of it or nothing."""
        if name in given:
            return "is packed, so it takes no dense values; load them before quantize_model"
        text, own = given.get(f"{name}_format"), self._pack(name).formats
        codes = [] if text is None or text.is_meta else text.tolist()
        if (saved := bytes(map(int, codes)).decode(errors="replace") or own) != own:
            return f"is {own}, but was saved as {saved}"
        fields = self._pack(name).buffers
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
        formats = [f"{name}={self._pack(name).formats}" for name in sorted(self._packs)]
        asked = [own for name in self._packs if (own := self._pack(name).activations)]
        formats += [f"activations={own}" for own in dict.fromkeys(asked)]
        return ", ".join(filter(None, [super().extra_repr(), *formats]))


def _weight_property(name: str) -> Any:
    return property(lambda self: self._weight(name))


class QuantizedLinear(Packed, nn.Linear):
    """An `nn.Linear` with a frozen, packed weight. Gradients reach its input and its bias.

    It works under `torch.compile(fullgraph=True)`, `torch.export`, CUDA graphs, `deepcopy` and
    pickle. `.to()` and autocast leave the dtypes of codes and scales alone.

    - `weight` is a read-only tensor with no memory of its own. Multiplying by it reads the codes,
      and most other uses dequantize it. Assign a `QuantizedArray` in any format to replace it.
    - `weight.quantized` is its `QuantizedArray`, or a tuple of them where it joins projections with
      tensor-wide scales of their own.
    - `weight.order` is None, or after GPTQ's `desc_act` the column that each stored one stands for.
    - The state dict has the buffers `weight_data`, `weight_scale`, any other field, and
      `weight_format`, which holds the format's name. `load_state_dict` checks that name, while
      `functional_call` and accelerate's loading by `device_map` check only shapes.
    - `load_state_dict` takes all the fields of a weight, or with `strict=False` none. Dense values,
      another format or only some fields raise, though the other modules are still loaded. So load
      dense weights before `quantize_model`.
    - As they are buffers, give `DistributedDataParallel` `broadcast_buffers=False`, or it sends
      them at every step. FSDP does not shard them, and `parameters()` leaves them out.

    Packed experts hold their weights in the same way, keep their class's name, and take one launch
    for each weight. A slot whose expert is out of range adds nothing. Any other packed module, such
    as a subclass of `nn.Linear`, keeps its own `forward`, and may dequantize at each call.

    With `activations`, a format or "dynamic" as for `quantize_model`, a layer computes
    `matmul(quantize(x, activations), weight.T)` at every size and on every device.

    - The gradient passes straight through the cast. Calibration sees dense activations, and a state
      dict does not hold the setting.
    - Projections that share an input cast it once: in a graph that Inductor compiles, and eagerly
      within transformers' own modules, except under `inference_mode`, which hides writes.
    - On Hopper, an eager bfloat16 layer casts up to 8 rows within its product, with the same bits.
      That needs an 8-bit format with a scale for each row, or each 32, 64 or 128 values.
    - On a GPU, Inductor also fuses an RMSNorm, its residual, or a SiLU or GELU gate into the cast,
      so a code may differ from an eager layer's. A norm is not fused under `dynamic=True`. Experts
      fuse their gather and gate, unless a gradient is wanted.
    - A module that reads `layer.weight` itself multiplies dense activations. A warning names those
      that keep their own `forward`.
    """

    was_transposed = False  # Whether its model's checkpoints hold it as `[in, out]`.
    weight = _weight_property("weight")

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        format: Format | str = "int4",
        activations: Format | str | None = None,
    ) -> None:
        (asked,) = for_weights(activations, [as_format(format)], [False])
        self.__setstate__(vars(nn.Linear(in_features, out_features, bias, device, dtype)))
        self._round(self._parameters["weight"], as_format(format))
        set_activations(self, "weight", asked)

    def _round(self, weight: Tensor, format: Format) -> None:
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
        if input.is_nested:
            raise TypeError(NESTED)
        return linear(self, input, self.bias)


class _Lookup(nn.Embedding):
    """Comes just before `nn.Embedding` among a table's classes, for any `super().forward`."""

    def forward(self, input: Tensor) -> Tensor:
        return _rows_of(self._packs["weight"], self._buffers, input)


def unfilled(weight: Tensor, format: Format, axis: int = -1, batch_dims: int = 0) -> QuantizedArray:
    """What quantizing a weight on the meta device gives."""
    shape, dtype = tuple(weight.shape), dtypes.float_name(weight.dtype)
    fields = Record(format, shape, dtype, axis).fields(batch_dims).values()
    arrays = [torch.empty(shape, dtype=DTYPES[dtype], device="meta") for shape, dtype in fields]
    return QuantizedArray._wrap(Header.of(format, dtype, shape, axis, "compact"), arrays)


def hold(module: nn.Module, name: str, weight: PackedWeight, is_transposed: bool) -> None:
    """Put a weight's fields in the place of the parameter, or the packed weight, of that name."""
    packs = vars(module).setdefault("_packs", {})
    old = from_text(packs[name]) if name in packs else Pack((), is_transposed)
    vars(module).setdefault("_dense_names", tuple(module._parameters))
    module._parameters.pop(name, None)
    for buffer in old.buffers:
        del module._buffers[buffer]
    parts = []
    for index, q in enumerate(weight.parts if is_transposed else packed.transposed(weight.parts)):
        stem = name if len(weight.parts) == 1 else f"{name}_{index}"
        header = q._header._replace(dtype=dtypes.float_name(weight.dtype))
        buffers = tuple(f"{stem}_{field}" for field in header.names)
        module._buffers.update(zip(buffers, q._arrays, strict=True))
        factor = header.factor(stacked_dims_of(header, q.scale, q._arrays[-1]))
        parts.append((buffers, header.length, factor))
    if order := None if weight.order is None else f"{name}_order":
        module._buffers[order] = weight.order
    packs[name] = to_text(pack := Pack(tuple(parts), is_transposed, old.activations, order))
    # For state dicts, since the fields of two formats may look alike.
    module._buffers.pop(f"{name}_format", None)
    module._buffers[f"{name}_format"] = _as_bytes(pack.formats, weight.device)
    watch_parents()


def set_activations(module: Packed, name: str, activations: Activations | None) -> None:
    module._packs[name] = to_text(dataclasses.replace(module._pack(name), activations=activations))
    if not activations or activations.when != "calibrated":
        vars(module).get("_input_amaxes", {}).pop(name, None)


@functools.cache
def mixed_class(mixin: Any, dense: type, names: tuple[str, ...]) -> type:
    """`dense` under a mixin, with any named parameters packed.

    It keeps its name, which transformers goes by.
    """

    def __reduce_ex__(self: Packed, protocol: Any) -> tuple[Any, ...]:
        return _blank, (mixin, dense, names), self.__getstate__()

    members: dict[str, Any] = {name: _weight_property(name) for name in names}
    members |= {"dense_class": dense, "__reduce_ex__": __reduce_ex__}
    bases = [mixin, dense]
    if issubclass(dense, nn.Embedding) and "weight" in names:
        bases.insert(1 if dense is nn.Embedding else 2, _Lookup)
    return type(dense.__name__, tuple(bases), members)


def _blank(mixin: type, dense: type, names: tuple[str, ...]) -> Any:
    """Pickles name this, since they cannot name a class that is made at run time."""
    return object.__new__(mixed_class(mixin, dense, names))
