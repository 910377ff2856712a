"""The quantizer through which transformers' loader hands over weights. It imports transformers."""

import contextlib
import copy
import importlib
from collections.abc import Mapping
from functools import partial
from typing import Any, NoReturn, Self

import torch
from torch import Tensor, nn

from lowprec.checkpoints.activations import for_weights
from lowprec.checkpoints.configs import QUANTIZATION, open_to_transformers
from lowprec.checkpoints.notices import warn
from lowprec.checkpoints.planning.request import Request
from lowprec.checkpoints.reading.model import Model
from lowprec.formats import Format
from lowprec.torch.hf import methods, stored
from lowprec.torch.hf.building import Places, transformers
from lowprec.torch.hf.config import LowprecConfig, Opened
from lowprec.torch.serving import offloading
from lowprec.torch.serving.arrivals import Arrivals
from lowprec.torch.serving.kinds import Place, holds_packed, weights_of
from lowprec.torch.serving.modules import Packed
from lowprec.torch.serving.unpacking import METHOD, dequantize_model, unmark_dense

_quantizers: Any = importlib.import_module("transformers.quantizers")
_accelerate: Any = importlib.import_module("transformers.integrations.accelerate")


@_quantizers.register_quantizer(METHOD)
class Quantizer(_quantizers.HfQuantizer):
    """Its methods are in the order in which transformers calls them."""

    is_trainable = is_compileable = True
    _load: "_Load | None" = None

    def __init__(self, quantization_config: LowprecConfig, **options: Any) -> None:
        super().__init__(quantization_config, **options)
        # transformers hands weights over, and one at a time, only if it takes them for dense.
        self._is_stored, self.pre_quantized = options.get("pre_quantized", True), False

    def update_attn_implementation(self, config: Any) -> Any:
        """The one hook that has the config before transformers looks for files."""
        if getattr(config, "distributed_config", None):
            raise ValueError(
                "a packed model cannot be sharded as it loads; drop distributed_config"
            )
        if getattr(config, "transformers_weights", None) == "":
            open_to_transformers(config)
        return config

    update_tp_plan = update_attn_implementation  # That hook in transformers 5.17.

    def _process_model_before_weight_loading(self, model: nn.Module, **options: Any) -> None:
        settings = self.quantization_config
        is_opened = isinstance(settings, Opened)
        source = settings.source if is_opened else stored.open_files(options["checkpoint_files"])
        keeps_codes = self._is_stored and source and any(w.format for w in source.weights)
        request, inputs = (None, None) if keeps_codes else (settings.request, settings.activations)
        self._load = _Load(model, source, request, inputs, reads_files=not is_opened)
        self._load.device_map = options["device_map"]

    def update_weight_conversions(self, conversions: list[Any], *_: object) -> list[Any]:
        if self._load:
            self._load.start(conversions)
        return conversions

    def param_element_size(self, model: nn.Module, param_name: str, param: Tensor) -> float:
        """transformers divides a model among devices by this, and reserves memory on each."""
        sizes = self._load.arrivals.sizes if self._load else {}
        return sizes.get(param_name, param.element_size())

    def validate_environment(self, *_: object, device_map: object = None, **__: object) -> None:
        if self._load:  # transformers has made the map.
            self._load.device_map = device_map

    def param_needs_quantization(self, model: nn.Module, param_name: str, **_: object) -> bool:
        return self._load is not None and param_name in self._load.arrivals.sizes

    def get_quantize_ops(self) -> "_Load | None":
        return self._load

    def _process_model_after_weight_loading(self, model: nn.Module, **_: object) -> nn.Module:
        load, self._load = self._load, None
        assert load is not None
        warnings = load.finish()
        for module in model.modules():
            if isinstance(module, transformers.PreTrainedModel):
                # Some models would run other code than they do once `quantize_model` packs them.
                vars(module.config).pop("_is_quantized", None)
                vars(module.config).pop(QUANTIZATION, None)
        mark_packed(model)
        if holds_packed(model):
            if not isinstance(self.quantization_config, Opened):
                model.hf_quantizer = self
            model.config.quantization_config = model.hf_quantizer.quantization_config
        unmark_dense(model)
        warn(warnings)
        return model

    def is_serializable(self, *_: object, **__: object) -> bool:
        return True

    def dequantize(self, model: nn.Module, dtype: torch.dtype | None = None) -> nn.Module:
        """With a dtype, the whole model takes it: layers of two dtypes could not run."""
        return dequantize_model(model if dtype in (None, model.dtype) else model.to(dtype))


class _Load:
    """One call of `from_pretrained`, and the operation that it applies to weights."""

    arrivals: Arrivals
    device_map: Any = None

    def __init__(
        self,
        model: nn.Module,
        source: Model | None,
        request: Request | None,
        activations: Format | str | None,
        reads_files: bool,
    ) -> None:
        self._model, self._request, self._activations = model, request, activations
        self._warnings = source.warnings if source else []
        self._state = stored.lazy_state(source) if source else {}
        self._detour = stored.Detour(self._state if reads_files else {})
        self._withheld: dict[Packed, dict[str, Tensor]] = {}
        self._undo = contextlib.ExitStack()

    def __deepcopy__(self, memo: object) -> Self:
        return self  # transformers copies its conversions, which hold this.

    def start(self, conversions: list[Any]) -> None:
        """Choose the weights. The model is still on the meta device."""
        model, request = self._model, self._request
        places = Places(model, copy.deepcopy(conversions))
        weights = [(name, lazy.sources[0].codes) for name, lazy in self._state.items()]
        # In this order, the largest amax serves all of a layer's experts.
        weights.sort(key=lambda pair: pair[1].input_amax or 0)
        quantized = {p: w for n, w in weights if w.format and w.size for p in places.all_of(n)}
        wanted = [request.format, *dict(request.overrides).values()] if request else []
        formats = [f for f in wanted if isinstance(f, Format)]
        formats += [w.format for w in quantized.values() if w.format]
        if not formats and self._activations not in (None, "none"):
            raise ValueError("activations are quantized only beside packed weights; give a format")
        for_weights(self._activations, formats, [False] * len(formats))
        self.arrivals = Arrivals(model, request, quantized)
        self._undo.enter_context(self._detour.within(conversions, model))
        model.tie_weights = partial(self._after_weights, model.tie_weights)

    def convert(
        self,
        tensors: Mapping[str, Any],
        *,
        source_patterns: list[str],
        missing_keys: set[str],
        **_: object,
    ) -> dict[str, Tensor]:
        """Take tensors that transformers has rearranged, and leave it those that go to disk."""
        final = []
        try:
            for path, given in tensors.items():
                tensor = given[0] if isinstance(given, list) else given
                tensor = self._detour.exchanged(source_patterns[0], tensor)
                final += self.arrivals.take(path, tensor)
                missing_keys.discard(path)
        except Exception as error:
            return _Failed(error)
        return {
            name: tensor
            for path in final
            if self._device_of(path) == "disk"
            for name, tensor in self._taken_out(path).items()
        }

    def _device_of(self, path: str) -> str:
        return str(_accelerate.get_device(self.device_map, path))

    def _taken_out(self, path: str) -> dict[str, Tensor]:
        """The tensors of a weight, by their paths. It is left on the meta device."""
        prefix, _, name = path.rpartition(".")
        module, _ = place = Place(self._model.get_submodule(prefix), name)
        if not place.is_packed:
            weight = place.weight
            setattr(module, name, nn.Parameter(weight.to("meta")))
            return {path: weight.detach()}
        fields = {each: module._buffers[each] for each in module._pack(name).buffers}
        module._buffers.update({each: field.to("meta") for each, field in fields.items()})
        return {f"{prefix}.{each}": field.contiguous() for each, field in fields.items()}

    def _after_weights(self, tie_weights: Any, *arguments: Any, **keywords: Any) -> None:
        """In place of the model's `tie_weights`, which is the last call before it is dispatched."""
        model = self._model
        del model.tie_weights
        packed = self.arrivals.tie(keywords["missing_keys"])
        declared = model.all_tied_weights_keys
        own = {path: declared.pop(path) for path in [*declared] if packed & {path, declared[path]}}
        tie_weights(*arguments, **keywords)
        declared |= own
        self._warnings = [*self._warnings, *self.arrivals.finish(self._activations)]
        devices = {str(device) for device in (self.device_map or {}).values()}
        for path, module in model.named_modules() if devices - {"cpu"} else ():
            if isinstance(module, Packed) and self._device_of(f"{path}.") in ("cpu", "disk"):
                self._withheld[module] = offloading.withhold(module)

    def finish(self) -> list[str]:
        """It returns the warnings."""
        self._undo.close()
        for module, fields in self._withheld.items():
            offloading.give_back(module, fields)
        return self._warnings


class _Failed(dict[str, Tensor]):
    """Raises when it is read. Until then transformers catches errors, and hides what they say."""

    def __init__(self, error: Exception) -> None:
        self._error = error

    def items(self) -> NoReturn:
        raise self._error


def mark_packed(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, transformers.PreTrainedModel) and holds_packed(module):
            first = next(place for place in weights_of(module).values() if place.is_packed)
            settings = LowprecConfig(first.weight.parts[0].format)
            module.hf_quantizer = Quantizer(settings)
            if hasattr(module.config, QUANTIZATION):  # Any other config may be a dense model's too.
                module.config.quantization_config = settings
            module.is_quantized, module.quantization_method = True, METHOD
            # PEFT prepares a model for training only if it knows its quantizer, as by this mark.
            module.is_loaded_in_8bit = True


methods.when_packed(
    transformers.PreTrainedModel,
    save_pretrained=methods.save_pretrained,
    load_adapter=methods.load_adapter,
    num_parameters=methods.num_parameters,
    half=methods.cast,
    float=methods.cast,
)
methods.when_packed(transformers.PreTrainedConfig, to_json_file=methods.to_json_file)
