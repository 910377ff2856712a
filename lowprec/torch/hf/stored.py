"""A checkpoint's weights, as lowprec reads them, for transformers' loader. It imports that."""

import contextlib
import importlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from lowprec import interop
from lowprec.arrays.quantized import QuantizedArray, in_layout
from lowprec.checkpoints import experts
from lowprec.checkpoints.families import FusedExperts, family_of
from lowprec.checkpoints.reading.locate import Location, has_suffix, locate
from lowprec.checkpoints.reading.model import Model, open_model
from lowprec.checkpoints.weight import Weight
from lowprec.interop.torch import DTYPES
from lowprec.torch.serving.weights import PackedWeight

_loading: Any = importlib.import_module("transformers.core_model_loading")
_UNREAD = "lowprec_field"


@dataclass
class Lazy:
    """A tensor that is made when transformers indexes it, as one in a safetensors file is."""

    sources: list[Weight]
    make: Callable[[], Tensor]

    def __getitem__(self, key: object) -> Tensor:
        return self.make()


def lazy_state(source: Model) -> dict[str, Lazy]:
    """A state dict under the names that transformers knows.

    transformers merges the separate experts of most families. Those of the others are merged here.
    """
    form = family_of(source.config).experts
    state, apart = {}, defaultdict(list)
    for weight in source.weights:
        if form and form.split != "merges" and (layer := experts.fused_into(weight)):
            apart[layer].append(weight)
        else:
            state[weight.name] = Lazy([weight], partial(_read, weight))
    for members in apart.values():
        assert form is not None
        for name, sides in experts.sides_of(members, form).items():
            state[name] = Lazy([w for side in sides for w in side], partial(_fused, sides, form))
    return state


def _read(weight: Weight) -> Tensor:
    value = weight.codes.read()
    if isinstance(value, QuantizedArray):
        q = in_layout(value, "compact").to("torch")
        order = weight.reordered and torch.from_numpy(weight.reordered.order)
        return PackedWeight((q,), DTYPES[weight.dtype], order)
    return interop.convert(value, "torch", None)


def _fused(sides: list[list[Weight]], form: FusedExperts) -> Tensor:
    fused = torch.cat([torch.stack([*map(_read, side)]) for side in sides], 1)
    return fused.mT.contiguous() if form.is_transposed else fused


def open_files(files: list[str] | None) -> Model | None:
    """The checkpoint that transformers has found, if lowprec reads files of that kind."""
    if not files or not has_suffix(files[0], ".safetensors"):
        return None
    shards = sorted(map(Path, files))
    location = Location(shards, folder := shards[0].parent, {})
    with contextlib.suppress(ValueError):  # Only its index says which of two copies counts.
        location = found if (found := locate(str(folder))).shards == shards else location
    return open_model(str(folder), location)


class Detour:
    """Has transformers, which reads files itself, get each quantized weight from lowprec.

    One of a weight's arrays is renamed to stand for it, and the others to be ignored. That one
    takes the weight's way to a device and a dtype, and is exchanged for the weight on arrival.
    """

    def __init__(self, state: dict[str, Lazy]) -> None:
        self._names, self._weights = dict[str, str](), dict[str, Lazy]()
        for name, lazy in state.items():
            if any(weight.codes.format or len(weight.parts) > 1 for weight in lazy.sources):
                parts: list[Any] = [part for w in lazy.sources for part in w.parts.values()]
                # One that has the weight's own name cannot be ignored.
                first = min(parts, key=lambda part: (part.name != name, part.nbytes))
                self._names |= {part.name: _UNREAD for part in parts} | {first.name: name}
                self._weights[first.name] = lazy

    def exchanged(self, key: str, tensor: Tensor) -> Tensor:
        """What a tensor that was read under this key stands for."""
        lazy = self._weights.pop(key, None)
        return tensor if lazy is None else lazy.make().to(tensor.device, tensor.dtype)

    @contextlib.contextmanager
    def within(self, conversions: list[Any], model: nn.Module) -> Iterator[None]:
        """Change transformers' conversions for a load. It uses them again to save."""
        names, exchanged = self._names, self.exchanged

        class Renaming(_loading.WeightRenaming):
            def rename_source_key(self, key: str) -> tuple[str, str | None]:
                return (names[key], key) if key in names else (key, None)

        class Converter(_loading.WeightConverter):
            __slots__ = ()

            def add_tensor(self, target: str, key: str, pattern: str, read: Any) -> None:
                super().add_tensor(target, key, pattern, lambda: exchanged(key, read()))

        converters = [each for each in conversions if type(each) is _loading.WeightConverter]
        ignored = model._keys_to_ignore_on_load_unexpected or ()
        model._keys_to_ignore_on_load_unexpected = {*ignored, _UNREAD}
        conversions.insert(0, Renaming(_UNREAD, _UNREAD))
        for each in converters:
            each.__class__ = Converter
        yield
        del conversions[0]
        for each in converters:
            each.__class__ = _loading.WeightConverter
