"""A transformers model that holds only the weights that it is told to."""

import importlib
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lowprec import interop
from lowprec.checkpoints.devices import finite_amax
from lowprec.checkpoints.reading.model import Model
from lowprec.checkpoints.weight import Weight
from lowprec.torch.hf.building import Failure, Places, class_of, dense_config, quietly

_loading: Any = importlib.import_module("transformers.core_model_loading")
_modeling: Any = importlib.import_module("transformers.modeling_utils")


def as_tensor(weight: Weight) -> Tensor:
    value = weight.read()
    values = value if isinstance(value, np.ndarray) else value.dequantize("float32")
    if weight.must_be_finite:
        finite_amax(weight.name, values)
    return interop.convert(values, "torch", None)


class Skeleton:
    """A float32 model, in which a parameter that is not held is all NaN and takes no memory.

    transformers' own loader puts each weight in place, since it renames, merges and splits them.
    """

    def __init__(self, source: Model, device: str) -> None:
        self.device = device
        with quietly("does not load"):
            self.model = _without_weights(source)
            places = Places(self.model)
            found = {weight.name: places.of(weight.name) for weight in source.weights}
        self._transforms, self._state = places.transforms, places.state
        # For each weight on disk that the model has a use for, the first parameter that it goes to.
        self.places = {name: place for name, place in found.items() if place in self._state}
        self._sources = defaultdict(list)
        for weight in source.weights:
            self._sources[found[weight.name]].append(weight)
        self.parameters = [name for name, _ in self.model.named_parameters(remove_duplicate=False)]
        self._held: set[str] = set()

    def prepare(self) -> None:
        """Give it its buffers, which are computed or else small, and no parameter."""
        with quietly("does not load"):
            for name, buffer in list(self.model.named_buffers(remove_duplicate=False)):
                self._set(name, torch.zeros_like(buffer, device=self.device))
            self.model.initialize_weights()
        # Made once: small tensors that outlived each block would keep its memory from being reused.
        self._absent = {name: self._filler(self._state[name]) for name in self.parameters}
        self._drop(self.parameters)
        self._load(self._state.keys() - set(self.parameters))

    @contextmanager
    def holding(self, names: Iterable[str]) -> Iterator[list[str]]:
        """Hold the named parameters for a while, and yield those that the checkpoint lacks."""
        holders = {name: self.holder_of(name) for name in names}
        added = {*holders, *holders.values()} - self._held
        self._held |= added
        try:
            self._load(added)
            self._compute(added - self._sources.keys())
            for name, holder in holders.items():
                self._set(name, self.model.get_parameter(holder))
            yield [name for name in holders if _is_absent(self.model.get_parameter(name))]
        finally:
            self._held -= added
            self._drop(added)

    def holder_of(self, name: str) -> str:
        """The name under which the checkpoint holds a parameter, which may be a tied one's."""
        tied = self.model.all_tied_weights_keys
        first = tied.get(name, name)
        fellows = [name, first, *(other for other in tied if tied[other] == first)]
        return next((each for each in fellows if each in self._sources), name)

    def _load(self, names: Iterable[str]) -> None:
        tensors = {w.name: as_tensor(w) for name in names for w in self._sources.get(name, ())}
        settings = _modeling.LoadStateDictConfig(
            device_map={"": self.device}, dtype=torch.float32, weight_mapping=self._transforms
        )
        with quietly("does not load"):
            report, _ = _loading.convert_and_load_state_dict_in_model(self.model, tensors, settings)
        if unfit := [*report.conversion_errors, *(key for key, *_ in report.mismatched_keys)]:
            raise Failure(f"does not load in transformers: the weights do not fit {min(unfit)}")

    def _compute(self, names: set[str]) -> None:
        """Initialize the parameters that are never saved, such as sinusoidal positions."""
        for name in names & set(self.model._keys_to_ignore_on_save or ()):
            empty = torch.zeros_like(self._state[name], device=self.device)
            self._set(name, nn.Parameter(empty, requires_grad=False))
            with quietly("does not load"):
                self.model._init_weights(self.model.get_submodule(name.rpartition(".")[0]))

    def _drop(self, names: Iterable[str]) -> None:
        for name in names:
            self._set(name, self._absent[name])

    def _filler(self, like: Tensor) -> nn.Parameter:
        value = math.nan if like.is_floating_point() else 0
        one = torch.full((), value, dtype=like.dtype, device=self.device)
        return nn.Parameter(one.expand(like.shape), requires_grad=False)

    def _set(self, name: str, tensor: Tensor) -> None:
        module, _, leaf = name.rpartition(".")
        setattr(self.model.get_submodule(module), leaf, tensor)


def _is_absent(parameter: Tensor) -> bool:
    return parameter.numel() > 1 and not any(parameter.stride())


def _without_weights(source: Model) -> nn.Module:
    # RWKV would divide its weights in place, against an overflow that only float16 has.
    config, _ = dense_config(source.location.folder, trust_remote_code=False, rescale_every=0)
    kind = class_of(config)
    build = getattr(kind, "from_config", None) or kind._from_config
    with torch.device("meta"):
        # Only the eager experts multiply by one matrix at a time.
        model = build(config, dtype=torch.float32, experts_implementation="eager")
    return model.float().eval()
