"""Opening a checkpoint as a transformers model whose weights stay packed."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from lowprec import interop
from lowprec.arrays.quantized import QuantizedArray
from lowprec.checkpoints import experts
from lowprec.checkpoints.activations import for_weights
from lowprec.checkpoints.families import FusedExperts, family_of
from lowprec.checkpoints.notices import needing, warn
from lowprec.checkpoints.planning.request import Request
from lowprec.checkpoints.reading.locate import CONFIG, fetch
from lowprec.checkpoints.reading.model import Model, open_model
from lowprec.checkpoints.weight import Weight
from lowprec.formats import Format
from lowprec.interop.torch import DTYPES
from lowprec.torch.serving.choosing import read_request
from lowprec.torch.serving.weights import PackedWeight

_HUB_OPTIONS = ("revision", "token", "cache_dir", "local_files_only", "force_download")
# These would have transformers read or quantize the weights itself.
_REFUSED = (
    "quantization_config",
    "state_dict",
    "gguf_file",
    "variant",
    "tp_plan",
    "distributed_config",
)


def from_pretrained(
    name_or_folder: str | os.PathLike[str],
    format: Format | str | None = None,
    *,
    skip: str | Iterable[str] = (),
    overrides: Mapping[str, Format | str] | None = None,
    search: bool = False,
    activations: Format | str | None = None,
    **options: Any,
) -> Any:
    """A transformers model on packed weights, from anything that `lowprec convert` reads.

    With `format`, weights are quantized as they arrive, as by `quantize_model`. The dense model is
    never in memory. `activations` replaces what the checkpoint asks for, of which by default only
    dynamic 8-bit ones are quantized, on a device where that is faster. Other options, such as
    `device_map` and `dtype`, go to transformers.
    """
    with needing("from_pretrained", '"transformers>=5.17" accelerate'):
        from lowprec.torch.hf import building, quantizer
    if format is None and (skip or overrides or search):
        raise ValueError("skip, overrides and search say how to quantize, so they need a format")
    request = None if format is None else read_request(format, skip, overrides, search, activations)
    if refused := [name for name in _REFUSED if options.get(name) is not None]:
        raise ValueError(f"{refused[0]} cannot be given, since lowprec reads the weights itself")
    source = _open(os.fspath(name_or_folder), options)
    _check_activations(activations, source, request)
    state, stored = _lazy_state(source)
    settings = quantizer.LoadSettings(stored, request, activations)
    kind, options = building.loader_for(source, options)
    try:
        loaded = kind.from_pretrained(
            None, state_dict=state, quantization_config=settings, **options
        )
    except Exception:
        if settings.error:
            raise settings.error from None
        raise
    model = loaded[0] if isinstance(loaded, tuple) else loaded  # With `output_loading_info`.
    model.name_or_path = model.config.name_or_path = os.fspath(name_or_folder)
    warn([*source.warnings, *model.hf_quantizer.finish(model)])
    return loaded


def _check_activations(asked: Format | str | None, source: Model, request: Request | None) -> None:
    """Before any weight is read."""
    wanted = [request.format, *dict(request.overrides).values()] if request else []
    formats = [
        f for f in (*wanted, *(w.codes.format for w in source.weights)) if isinstance(f, Format)
    ]
    if not formats and asked not in (None, "none"):
        raise ValueError("activations are quantized only beside packed weights; give a format")
    for_weights(asked, formats, [False] * len(formats))


def _open(name: str, options: dict[str, Any]) -> Model:
    """Open a checkpoint, and take the options that say where its files are out of `options`."""
    hub_options = {key: options.pop(key) for key in _HUB_OPTIONS if key in options}
    if subfolder := options.pop("subfolder", ""):
        hub_options |= {"allow_patterns": [f"{subfolder}/*"], "ignore_patterns": None}
    source = open_model(os.fspath(fetch(name, **hub_options) / subfolder))
    source.location.check_complete()
    if not source.config:
        raise ValueError(f"{name} has no {CONFIG}, which transformers needs")
    return source


class _Lazy:
    """A tensor that is made when transformers indexes it, as one in a safetensors file is."""

    def __init__(self, make: Callable[..., Tensor], *arguments: object) -> None:
        self._make, self._arguments = make, arguments

    def __getitem__(self, key: object) -> Tensor:
        return self._make(*self._arguments)


def _read(weight: Weight) -> Tensor:
    value = weight.codes.read()
    if isinstance(value, QuantizedArray):
        q = value.with_scale_layout("compact").to("torch")
        order = weight.reordered and torch.from_numpy(weight.reordered.order)
        return PackedWeight((q,), DTYPES[weight.dtype], order)
    return interop.convert(value, "torch", None)


def _lazy_state(source: Model) -> tuple[dict[str, _Lazy], list[Weight]]:
    """A state dict under the names that transformers knows, and a weight that stands for each.

    transformers merges the separate experts of most families. Those of the others are merged here.
    """
    form = family_of(source.config).experts
    state, stored, apart = {}, [], defaultdict(list)
    for weight in source.weights:
        if form and form.split != "merges" and (layer := experts.fused_into(weight)):
            apart[layer].append(weight)
        else:
            state[weight.name] = _Lazy(_read, weight)
            stored.append(weight.codes)
    for members in apart.values():
        assert form is not None
        for name, sides in experts.sides_of(members, form).items():
            state[name] = _Lazy(_fused, sides, form)
            stored.append(sides[0][0].codes._replace(name=name))
    return state, stored


def _fused(sides: list[list[Weight]], form: FusedExperts) -> Tensor:
    fused = torch.cat([torch.stack([*map(_read, side)]) for side in sides], 1)
    return fused.mT.contiguous() if form.is_transposed else fused
