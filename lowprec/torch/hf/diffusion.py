"""The quantizer for diffusers, which saves a packed state dict as it is. It imports diffusers."""

import importlib
import os
from pathlib import Path
from typing import Any, Self

from torch import Tensor, nn

from lowprec.checkpoints.activations import Activations
from lowprec.checkpoints.configs import quantization
from lowprec.checkpoints.notices import warn
from lowprec.checkpoints.reading.locate import read_config
from lowprec.files.documents import blaming, entry
from lowprec.formats import Format
from lowprec.torch.hf import methods
from lowprec.torch.serving.arrivals import Arrivals
from lowprec.torch.serving.kinds import Place, give_activations, holds_packed, weights_of
from lowprec.torch.serving.modules import unfilled
from lowprec.torch.serving.saving import check_savable, dense_folder_error
from lowprec.torch.serving.unpacking import METHOD, dequantize_model, unmark_dense
from lowprec.torch.serving.weights import PackedWeight

_quantizers: Any = importlib.import_module("diffusers.quantizers.auto")
_base: Any = importlib.import_module("diffusers.quantizers.base")
_models: Any = importlib.import_module("diffusers.models.modeling_utils")


class Contents:
    """A saved model's `quantization_config`: each packed weight's format, and its input's."""

    quant_method = METHOD

    def __init__(self, weights: dict[str, dict[str, str]]) -> None:
        self.weights = weights

    @classmethod
    def of(cls, model: nn.Module) -> Self:
        weights = {}
        for path, place in weights_of(model).items():
            if place.is_packed:
                pack, (q, *others) = place.module._pack(place.name), place.weight.parts
                is_usual = (q.axis, q.scale_layout) == (place.summed_axis or -1, "compact")
                if others or pack.order or not is_usual:
                    raise ValueError(
                        f"{path} is not laid out as quantize_model would, so it cannot be saved"
                    )
                inputs = {"activations": pack.activations.format} if pack.activations else {}
                weights[path] = {"format": pack.formats, **inputs}
        return cls(weights)

    @classmethod
    def from_dict(cls, settings: dict[str, Any]) -> Self:
        with blaming("quantization_config"):
            return cls(entry(settings, "weights", dict))

    def to_dict(self) -> dict[str, Any]:
        return {"quant_method": str(METHOD), "weights": self.weights}

    def lay_out(self, model: nn.Module) -> list[str]:
        """Give an empty model the packed layers, and return any warnings."""
        places, inputs = weights_of(model), dict[Place, Activations | None]()
        for path, own in self.weights.items():
            with blaming(f"quantization_config: {path}"):
                if not (place := places.get(path)):
                    raise ValueError("the model has no such weight")
                format, axis = Format.parse(entry(own, "format", str)), place.summed_axis or -1
                place.pack(
                    PackedWeight((unfilled(place.weight, format, axis),), place.weight.dtype)
                )
                if name := entry(own, "activations", str, None):
                    inputs[place] = Activations(str(Format.parse(name)))
        return give_activations(model, inputs)


class Quantizer(_base.DiffusersQuantizer):
    """Fills a saved model's packed layers, or with a `LowprecConfig` packs dense weights."""

    is_serializable = is_trainable = is_compileable = use_keep_in_fp32_modules = True
    supports_parallel_loading = False
    _arrivals: Arrivals | None = None

    def validate_environment(self, *_: object, device_map: object = None, **__: object) -> None:
        if isinstance(device_map, dict) and "disk" in device_map.values():
            raise ValueError("diffusers cannot offload a packed model to disk; use a device or cpu")

    def _process_model_before_weight_loading(self, model: nn.Module, **_: object) -> None:
        if isinstance(settings := self.quantization_config, Contents):
            warn(settings.lay_out(model))
            places = {path: p for path, p in weights_of(model).items() if p.is_packed}
            self._taken = {
                f"{path.rpartition('.')[0]}.{field}"
                for path, (module, name) in places.items()
                for field in (*module._pack(name).buffers, f"{name}_format")
            }
        else:
            self._arrivals = Arrivals(model, settings.request, {})
            self._taken = {*self._arrivals.sizes}

    def update_missing_keys(self, model: nn.Module, missing: list[str], prefix: str) -> list[str]:
        if lacking := self._taken.intersection(missing):
            raise ValueError(f"the checkpoint lacks {min(lacking)}")
        return missing

    def check_if_quantized_param(
        self, model: nn.Module, value: Tensor, name: str, *_: object, **__: object
    ) -> bool:
        return name in self._taken

    def check_quantized_param_shape(self, name: str, wanted: Tensor, given: Tensor) -> None:
        raise ValueError(
            f"{name} is {tuple(given.shape)} in the checkpoint, but the config calls for "
            f"{tuple(wanted.shape)}"
        )

    def create_quantized_param(
        self,
        model: nn.Module,
        value: Tensor,
        name: str,
        device: Any,
        state: dict[str, Tensor],
        *_: object,
        **__: object,
    ) -> None:
        if self._arrivals:
            self._arrivals.take(name, value.to(device))
            return
        path, field = name.rpartition(".")[::2]
        held, value = model.get_submodule(path)._buffers, state[name]  # Before diffusers cast it.
        if value.dtype != held[field].dtype:
            raise ValueError(f"{name} is {value.dtype}, but its format needs {held[field].dtype}")
        held[field] = value.to(device)

    def _process_model_after_weight_loading(self, model: nn.Module, **_: object) -> None:
        if arrivals := self._arrivals:
            self._arrivals = None
            warn(arrivals.finish(self.quantization_config.activations))
        model.is_quantized = False  # Or diffusers would refuse to cast it.
        mark_packed(model)
        unmark_dense(model)

    def dequantize(self, model: nn.Module) -> nn.Module:
        return dequantize_model(model)


def mark_packed(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, _models.ModelMixin) and holds_packed(module):
            module.hf_quantizer, module.quantization_method = Quantizer(Contents({})), METHOD


def _save_pretrained(
    dense: methods.Method,
    model: nn.Module,
    save_directory: str | os.PathLike[str],
    *given: Any,
    force: bool = False,
    **named: Any,
) -> None:
    """With a config that lists what is packed by now. diffusers raises on it without lowprec."""
    check_savable(model)
    folder = Path(save_directory)
    is_replacing = not force and any(folder.glob("diffusion_pytorch_model*"))
    if is_replacing and not quantization(read_config(folder)):
        raise dense_folder_error(folder)
    mark_packed(model)
    model.register_to_config(quantization_config=Contents.of(model).to_dict())
    dense(model, save_directory, *given, **named)


_quantizers.AUTO_QUANTIZER_MAPPING[METHOD] = Quantizer
_quantizers.AUTO_QUANTIZATION_CONFIG_MAPPING[METHOD] = Contents
methods.when_packed(
    _models.ModelMixin, save_pretrained=_save_pretrained, num_parameters=methods.num_parameters
)
