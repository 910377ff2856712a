"""The quantizer through which transformers' loader hands over weights. It imports transformers."""

import importlib
from collections.abc import Mapping, Sequence
from typing import Any, Self

from torch import Tensor, nn

from lowprec.checkpoints.activations import Activations
from lowprec.checkpoints.planning.request import Request
from lowprec.checkpoints.reasons import Reason
from lowprec.checkpoints.weight import Weight
from lowprec.formats import Format
from lowprec.torch.hf.building import Places, transformers
from lowprec.torch.serving.choosing import OVERRIDDEN, Choice, activations_for, choose, tied_weights
from lowprec.torch.serving.kinds import Place, give_activations, weights_of
from lowprec.torch.serving.modules import Packed
from lowprec.torch.serving.packer import Packer
from lowprec.torch.serving.weights import PackedWeight, ReadOnly

_quantizers: Any = importlib.import_module("transformers.quantizers")
_settings: Any = importlib.import_module("transformers.utils.quantization_config")
# Not "lowprec", which is in the configs of that target: transformers cannot read those alone.
_METHOD = "lowprec-packed"
_MARKS = ("is_quantized", "quantization_method", "quantization_config", "_is_quantized")
_DEQUANTIZED = Reason("dequantized")


class LoadSettings(_settings.QuantizationConfigMixin):
    """The `quantization_config` of one load: the checkpoint's weights, and what to make of them."""

    def __init__(
        self,
        stored: Sequence[Weight] = (),
        request: Request | None = None,
        activations: Format | str | None = None,
    ) -> None:
        self.quant_method, self.stored, self.request = _METHOD, stored, request
        self.activations = activations
        self.error: Exception | None = None  # transformers would report only that there was one.

    def __deepcopy__(self, memo: object) -> Self:
        return self  # transformers copies configs freely.

    def to_dict(self) -> dict[str, str]:
        return {"quant_method": self.quant_method}


@_quantizers.register_quantizer(_METHOD)
class Quantizer(_quantizers.HfQuantizer):
    """Takes each weight that is or will be packed from transformers' loader, as it arrives."""

    is_trainable = is_compileable = True
    _sizes: Mapping[str, float] = {}  # The bytes of a value, for each weight that it takes.

    def _process_model_before_weight_loading(self, model: nn.Module, **options: Any) -> None:
        """Choose the weights. The model is still on the meta device."""
        settings, places = self.quantization_config, Places(model)
        request, nothing = settings.request, Choice({}, {}, {}, set(), [], [])
        self._choice = choice = choose(model, request) if request else nothing
        self._packer, self._tied, self._arrived = Packer(choice), tied_weights(model), set[str]()
        self._stored_sizes = {
            places.of(w.name): w.nbytes / w.size for w in settings.stored if w.format and w.size
        }
        asking = sorted(
            (w for w in settings.stored if w.activations), key=lambda w: w.input_amax or 0
        )
        # In that order, the largest amax serves all of a layer's experts.
        self._asking = {path: w for w in asking for path in places.all_of(w.name)}
        self._sizes = self._stored_sizes | {
            path: step.record.format.bits_per_value / 8 for path, step in choice.steps.items()
        }
        self.validate_environment(**options)  # transformers asks again only of a map that it makes.

    def validate_environment(self, *_: object, device_map: object = None, **__: object) -> None:
        """Refuse to offload a packed weight, each of which accelerate would move back."""
        if not isinstance(device_map, Mapping):
            return
        has_gpu = any(str(device) not in ("cpu", "disk") for device in device_map.values())
        for module, device in device_map.items():
            if str(device) == "disk" or (has_gpu and str(device) == "cpu"):
                for path in self._sizes:
                    if not module or f"{path}.".startswith(f"{module}."):
                        raise ValueError(
                            f"device_map offloads {path} to {device}, but a packed weight must "
                            "stay on the device that uses it"
                        )

    def param_needs_quantization(self, model: nn.Module, param_name: str, **_: object) -> bool:
        return param_name in self._sizes

    def param_element_size(self, model: nn.Module, param_name: str, param: Tensor) -> float:
        """transformers divides a model among devices by this, and reserves memory on each."""
        return self._sizes.get(param_name, param.element_size())

    def get_quantize_ops(self) -> Self:
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self  # transformers copies its conversions, which hold this as an operation.

    def convert(
        self, tensors: Mapping[str, Any], *, model: nn.Module, missing_keys: set[str], **_: object
    ) -> dict[str, Tensor]:
        """Take some tensors that transformers has renamed and rearranged, and leave it none."""
        try:
            for path, given in tensors.items():
                self._take(model, path, given[0] if isinstance(given, list) else given)
                missing_keys.discard(path)
        except Exception as error:
            self.quantization_config.error = self.quantization_config.error or error
            raise
        return {}

    def _take(self, model: nn.Module, path: str, tensor: Tensor) -> None:
        module, _, name = path.rpartition(".")
        place, left = Place(model.get_submodule(module), name), self._choice.left
        if tensor.shape != place.weight.shape:
            raise ValueError(
                f"{path} is {tuple(tensor.shape)} in the checkpoint, but the config calls for "
                f"{tuple(place.weight.shape)}"
            )
        is_waiting, is_overridden = path in self._packer.waiting, left.get(path) == OVERRIDDEN
        if _can_hold(place, tensor) and not (path in self._tied or is_overridden):
            place.pack(tensor)
            left.pop(path, None)
        else:
            values = tensor.dequantize().contiguous() if isinstance(tensor, ReadOnly) else tensor
            setattr(*place, nn.Parameter(values))
            place.weight._is_hf_initialized = True
            if path in self._stored_sizes and not (is_waiting or is_overridden):
                left[path] = _DEQUANTIZED
        self._arrived.add(path)
        if is_waiting and self._arrived.issuperset(fellows := self._packer.fellows(path)):
            for each in fellows:
                self._packer.pack(each)

    def finish(self, model: nn.Module) -> list[str]:
        """Pack what the checkpoint lacked or what waited for that, and return the warnings."""
        self._packer.pack_the_rest()
        mark_packed(model)
        left, warnings = self._choice.left, self._choice.warnings
        warnings += give_activations(model, self._activations(model))
        model.left_dense = {path: why.text("") for path, why in left.items()}
        if dense := [path for path, why in left.items() if why == _DEQUANTIZED]:
            warnings.append(
                f"{len(dense)} quantized weights, such as {dense[0]}, are held dense: the model "
                "ties them, or rearranges them across their blocks"
            )
        return warnings

    def _activations(self, model: nn.Module) -> dict[Place, Activations | None]:
        """Those asked for, or else those of the weights that are still in their stored formats."""
        if (asked := self.quantization_config.activations) is not None:
            return activations_for(model, self._choice, asked)
        kept = {
            place: stored
            for path, place in weights_of(model).items()
            if place.is_packed and (stored := self._asking.get(path))
            if place.weight.parts[0].format == stored.format
        }
        for (module, name), stored in kept.items():
            if stored.input_amax:
                module._input_amaxes = module._input_amaxes | {name: stored.input_amax}
        return {place: stored.activations for place, stored in kept.items()}

    def is_serializable(self, *_: object, **__: object) -> bool:
        return True

    def get_state_dict_and_metadata(self, model: nn.Module, *_: object, **__: object) -> tuple:
        """Refuse transformers' saving at its first step, unless it will write only an adapter."""
        if getattr(model, "_hf_peft_config_loaded", False):
            return None, {}
        raise ValueError(
            "no loader would read what transformers writes of a packed model; use "
            "lowprec.torch.save_pretrained(model, folder)"
        )


def _can_hold(place: Place, weight: Tensor) -> bool:
    """Whether it is packed, stands for a parameter, and has parts whose products lie in a row."""
    if not isinstance(weight, PackedWeight) or place.name not in place.module._parameters:
        return False
    if weight.order is not None:
        return isinstance(place.module, nn.Linear) and place.is_only_multiplied
    q, *others = weight.parts
    return q.ndim > 1 and q.axis > -3 and (not others or q.axis == place.summed_axis)


def mark_packed(model: nn.Module) -> None:
    """Leave only a quantizer, to refuse saving. transformers' other marks forbid `.half()`."""
    for module in model.modules():
        if isinstance(module, transformers.PreTrainedModel):
            is_packed = any(isinstance(each, Packed) for each in module.modules())
            module.hf_quantizer = Quantizer(LoadSettings()) if is_packed else None
            for mark in _MARKS:
                vars(module).pop(mark, None)
                vars(module.config).pop(mark, None)
