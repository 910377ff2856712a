"""Opening a checkpoint as a transformers model whose weights stay packed."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lowprec import interop
from lowprec.arrays.quantized import QuantizedArray
from lowprec.checkpoints import configs, experts
from lowprec.checkpoints.families import FusedExperts, family_of
from lowprec.checkpoints.notices import needing, warn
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
    **options: Any,
) -> Any:
    """A transformers model on packed weights, from anything that `lowprec convert` reads.

    With `format`, weights are quantized as they arrive, as by `quantize_model`. The dense model is
    never in memory. Other options, such as `device_map` and `dtype`, go to transformers.
    """
    with needing("from_pretrained", '"transformers>=5.17" accelerate'):
        from lowprec.torch.hf import building, quantizer
    if format is None and (skip or overrides or search):
        raise ValueError("skip, overrides and search say how to quantize, so they need a format")
    request = None if format is None else read_request(format, skip, overrides, search)
    if refused := [name for name in _REFUSED if options.get(name) is not None]:
        raise ValueError(f"{refused[0]} cannot be given, since lowprec reads the weights itself")
    source = _open(os.fspath(name_or_folder), options)
    folder = source.location.folder
    assert folder is not None
    readers, stored = _readers(source)
    intake = quantizer.Intake(stored, request)
    kind, options = building.loader_for(folder, source.dtype, options)
    configs.open_to_transformers(options["config"])
    try:
        state = {name: _Unread(read) for name, read in readers.items()}
        loaded = kind.from_pretrained(
            None, state_dict=state, quantization_config=quantizer.Settings(intake), **options
        )
    except Exception:
        if intake.error:
            raise intake.error from None
        raise
    model = loaded[0] if isinstance(loaded, tuple) else loaded  # With `output_loading_info`.
    intake.finish()
    quantizer.mark_packed(model)
    model.name_or_path = model.config.name_or_path = os.fspath(name_or_folder)
    model.left_dense = intake.left
    warn([*source.warnings, *intake.warnings])
    return loaded


def _open(name: str, options: dict[str, Any]) -> Model:
    """This takes the options that say where the files are."""
    hub_options = {key: options.pop(key) for key in _HUB_OPTIONS if key in options}
    if subfolder := options.pop("subfolder", ""):
        hub_options |= {"allow_patterns": [f"{subfolder}/*"], "ignore_patterns": None}
    source = open_model(os.fspath(fetch(name, **hub_options) / subfolder))
    source.location.check_complete()
    if not source.config:
        raise ValueError(f"{name} has no {CONFIG}, which transformers needs")
    return source


class _Unread:
    """transformers reads each tensor by indexing, as it would a safetensors file."""

    def __init__(self, read: Callable[[], Tensor]) -> None:
        self._read = read

    def __getitem__(self, key: Any) -> Tensor:
        return self._read()


def _read(weight: Weight) -> Tensor:
    value = weight.read()
    if isinstance(value, QuantizedArray):
        q = value.with_scale_layout("compact").to("torch")
        return PackedWeight((q,), DTYPES[weight.dtype])
    return interop.convert(value, "torch", None)


def _readers(source: Model) -> tuple[dict[str, Callable[[], Tensor]], list[Weight]]:
    """By the names that transformers knows, and a weight that stands for each.

    It merges the separate experts of most families. Those of the others are merged here.
    """
    form = family_of(source.config).experts
    readers: dict[str, Callable[[], Tensor]] = {}
    stored, apart = [], defaultdict(list)
    for weight in source.weights:
        if form and form.split != "merges" and (layer := experts.fused_into(weight)):
            apart[layer].append(weight)
        else:
            readers[weight.name] = partial(_read, weight)
            stored.append(weight)
    for members in apart.values():
        assert form is not None
        for name, sides in experts.sides_of(members, form).items():
            readers[name] = partial(_fused, sides, form)
            stored.append(sides[0][0]._replace(name=name))
    return readers, stored


def _fused(sides: list[list[Weight]], form: FusedExperts) -> Tensor:
    fused = torch.cat([torch.stack([*map(_read, side)]) for side in sides], 1)
    return fused.mT.contiguous() if form.is_transposed else fused
