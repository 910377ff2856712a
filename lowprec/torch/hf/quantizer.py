"""lowprec as one of transformers' quantizers. Importing this imports transformers."""

import importlib
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from lowprec.checkpoints.planning.request import Request
from lowprec.checkpoints.weight import Weight
from lowprec.torch.hf.building import Places, transformers
from lowprec.torch.serving import kinds
from lowprec.torch.serving.choosing import OVERRIDDEN, Choice, Place, choose, tied_weights
from lowprec.torch.serving.packer import Packer
from lowprec.torch.serving.weights import PackedWeight, ReadOnly

_quantizers: Any = importlib.import_module("transformers.quantizers")
_settings: Any = importlib.import_module("transformers.utils.quantization_config")
# Not "lowprec", which is in the configs of that target: transformers cannot read those alone.
_METHOD = "lowprec-packed"
_MARKS = ("is_quantized", "quantization_method", "quantization_config", "_is_quantized")


class Intake:
    """Takes each weight that is or will be packed from transformers' loader, as it arrives."""

    def __init__(self, stored: list[Weight], request: Request | None) -> None:
        self._stored, self._request = stored, request
        self.error: Exception | None = None  # transformers would report only that there was one.
        self.value_sizes: dict[str, float] = {}  # In bytes, of each weight that it takes.
        self.warnings: list[str] = []
        self.left: dict[str, str] = {}

    def __deepcopy__(self, memo: Any) -> "Intake":
        """transformers copies configs and conversions freely."""
        return self

    def begin(self, model: Any) -> None:
        """The model is on the meta device."""
        places = Places(model)
        self._tied, self._arrived = tied_weights(model), set[str]()
        self._stored_sizes = {
            places.of(w.name): w.nbytes / w.size for w in self._stored if w.format and w.size
        }
        self.value_sizes = dict(self._stored_sizes)
        choice = choose(model, self._request) if self._request else Choice({}, {}, {}, [])
        self.value_sizes |= {
            path: step.record.format.bits_per_value / 8 for path, step in choice.steps.items()
        }
        self._packer, self.left = Packer(choice), choice.left
        self.warnings += choice.warnings

    def convert(
        self, tensors: Mapping[str, Any], *, model: Any, missing_keys: Any, **_: Any
    ) -> dict[str, Tensor]:
        """transformers calls this once it has renamed and rearranged some tensors."""
        try:
            for path, given in tensors.items():
                self._take(model, path, given[0] if isinstance(given, list) else given)
                missing_keys.discard(path)
        except Exception as error:
            self.error = self.error or error
            raise
        return {}

    def _take(self, model: Any, path: str, tensor: Tensor) -> None:
        module, _, name = path.rpartition(".")
        place = Place(model.get_submodule(module), name)
        if tensor.shape != place.weight.shape:
            raise ValueError(
                f"{path} is {tuple(tensor.shape)} in the checkpoint, but the config calls for "
                f"{tuple(place.weight.shape)}"
            )
        stays_packed = path not in self._tied and self.left.get(path) != OVERRIDDEN
        if isinstance(tensor, PackedWeight) and stays_packed and _fits(place, tensor):
            kinds.pack(*place, tensor)
            self.left.pop(path, None)
        else:
            values = tensor.dequantize().contiguous() if isinstance(tensor, ReadOnly) else tensor
            setattr(*place, nn.Parameter(values))
            place.weight._is_hf_initialized = True  # type: ignore[attr-defined]
            is_wanted = path in self._packer.waiting or self.left.get(path) == OVERRIDDEN
            if path in self._stored_sizes and not is_wanted:
                self.left[path] = "dequantized"
        self._arrived.add(path)
        fellows = self._packer.fellows(path) if path in self._packer.waiting else []
        if self._arrived.issuperset(fellows):
            self._packer.measure(fellows)
            for each in fellows:
                self._packer.pack(each)

    def check_devices(self, device_map: Mapping[str, Any]) -> None:
        """accelerate offloads parameters, and would move every packed weight back."""
        has_gpu = any(str(device) not in ("cpu", "disk") for device in device_map.values())
        for module, device in device_map.items():
            if str(device) == "disk" or (has_gpu and str(device) == "cpu"):
                for path in self.value_sizes:
                    if not module or f"{path}.".startswith(f"{module}."):
                        raise ValueError(
                            f"device_map offloads {path} to {device}, but a packed weight must "
                            "stay on the device that uses it"
                        )

    def finish(self) -> None:
        """What still waits was missing from the checkpoint, or has a fellow that was."""
        self._packer.pack_the_rest()
        if dense := [path for path, reason in self.left.items() if reason == "dequantized"]:
            self.warnings.append(
                f"{len(dense)} quantized weights, such as {dense[0]}, are held dense: the model "
                "ties them, or rearranges them across their blocks"
            )


def _fits(place: Place, weight: PackedWeight) -> bool:
    """Whether the module can hold it: it is a parameter, whose parts give products side by side."""
    q, *others = weight.parts
    is_parameter = place.name in place.module._parameters
    return (
        is_parameter
        and q.ndim > 1
        and q.axis > -3
        and (not others or q.axis == kinds.summed_axis(*place))
    )


class Settings(_settings.QuantizationConfigMixin):
    def __init__(self, intake: Intake | None = None) -> None:
        self.quant_method, self.intake = _METHOD, intake

    def to_dict(self) -> dict[str, Any]:
        return {"quant_method": self.quant_method}


@_quantizers.register_quantizer(_METHOD)
class _Quantizer(_quantizers.HfQuantizer):
    is_trainable = is_compileable = True

    def validate_environment(self, *_: Any, device_map: Any = None, **__: Any) -> None:
        if isinstance(device_map, Mapping):
            self.quantization_config.intake.check_devices(device_map)

    def _process_model_before_weight_loading(self, model: Any, **options: Any) -> None:
        self.quantization_config.intake.begin(model)
        self.validate_environment(**options)  # transformers asks again only of a map that it makes.

    def param_needs_quantization(self, model: Any, param_name: str, **_: Any) -> bool:
        return param_name in self.quantization_config.intake.value_sizes

    def param_element_size(self, model: Any, param_name: str, param: Tensor) -> float:
        """transformers divides a model among devices by this, and reserves memory on each."""
        return self.quantization_config.intake.value_sizes.get(param_name, param.element_size())

    def get_quantize_ops(self) -> Intake:
        return self.quantization_config.intake

    def is_serializable(self, *_: Any, **__: Any) -> bool:
        return True

    def get_state_dict_and_metadata(self, model: Any, *_: Any, **__: Any) -> tuple[None, dict]:
        """The first step of transformers' saving, which with an adapter writes only that."""
        if getattr(model, "_hf_peft_config_loaded", False):
            return None, {}
        raise ValueError(
            "no loader would read what transformers writes of a packed model; use "
            "lowprec.torch.save_pretrained(model, folder)"
        )


def mark_packed(model: Any) -> None:
    """Leave only the quantizer, to refuse saving. The other marks would forbid `.half()`."""
    for module in model.modules():
        if isinstance(module, transformers.PreTrainedModel):
            is_packed = any(hasattr(each, "packed_weights") for each in module.modules())
            module.hf_quantizer = _Quantizer(Settings()) if is_packed else None
            for mark in _MARKS:
                vars(module).pop(mark, None)
                vars(module.config).pop(mark, None)
