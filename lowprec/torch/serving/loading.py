"""Opening a checkpoint as a transformers model whose weights stay packed."""

import importlib
import inspect
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from lowprec.checkpoints.notices import needing, warn
from lowprec.checkpoints.reading.filenames import ADAPTER, ADAPTER_CONFIG
from lowprec.checkpoints.reading.locate import CONFIG, fetch, read_config
from lowprec.checkpoints.reading.model import open_model
from lowprec.files.documents import blaming, entry
from lowprec.formats import Format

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
    """Load a transformers model with packed weights, from anything that `lowprec convert` reads.

    It needs the extra `models`. The class is the one that the config names.

    - A PEFT adapter beside the weights is applied, which needs PEFT. A folder with only an adapter
      loads the base model that it names.
    - A quantized weight is held dense, with a warning, if transformers rearranges it across its
      blocks, or if it is tied and is no embedding.
    - With GPTQ's `desc_act`, a linear layer keeps its codes and reorders its input.

    Args:
        name_or_folder: A model folder or a Hugging Face id.
        format: Quantize each weight as it arrives, as `quantize_model` would, so that the dense
            model is never in memory. What is stored in another format is rounded again. With None,
            weights stay as they are stored.
        skip: As for `quantize_model`. It needs `format`, as the next two do.
        overrides: As for `quantize_model`.
        search: As for `quantize_model`.
        activations: As for `quantize_model`. By default, a checkpoint's dynamic 8-bit activations
            are quantized on a device where that product is faster. Dynamic 4-bit activations, and
            those with calibrated scales, run dense.
        options: Passed to transformers, such as `device_map`, `dtype` and `revision`. Those that
            would have it read the weights itself are refused: `quantization_config`, `state_dict`,
            `gguf_file`, `variant` and tensor parallelism.
    """
    with needing("from_pretrained", '"transformers>=5.17" accelerate'):
        from lowprec.torch.hf import building, config, methods, stored
    settings = config.Opened(format, skip, overrides, search, activations)
    if refused := [name for name in _REFUSED if options.get(name) is not None]:
        raise ValueError(f"{refused[0]} cannot be given, since lowprec reads the weights itself")
    name, adapter_name = os.fspath(name_or_folder), options.pop("adapter_name", None)
    name, folder, adapter = _find(name, options)
    settings.source = source = open_model(os.fspath(folder))
    source.location.check_complete()
    if not source.config:
        raise ValueError(f"{name} has no {CONFIG}, which transformers needs")
    if adapter and not any((adapter / each).exists() for each in ADAPTER[1:]):
        warn([f"{adapter} has an {ADAPTER_CONFIG} but no adapter's weights, so none is applied"])
        adapter = None
    if adapter:
        with needing(f"the adapter in {adapter}", "peft"):
            importlib.import_module("peft")
    kind, options = building.loader_for(source, options)
    state = stored.lazy_state(source)
    loaded = kind.from_pretrained(None, state_dict=state, quantization_config=settings, **options)
    model = loaded[0] if isinstance(loaded, tuple) else loaded  # With `output_loading_info`.
    model.name_or_path = model.config.name_or_path = name
    if adapter:
        load = inspect.unwrap(type(model).load_adapter)  # A dense model needs the same care.
        methods.load_adapter(load, model, os.fspath(adapter), adapter_name)
    return loaded


def _find(name: str, options: dict[str, Any]) -> tuple[str, Path, Path | None]:
    """A model's name and path, and any adapter's folder. It takes the options that say where."""
    hub_options = {key: options.pop(key) for key in _HUB_OPTIONS if key in options}
    subfolder = options.pop("subfolder", "")
    only = {"allow_patterns": [f"{subfolder}/*"], "ignore_patterns": None} if subfolder else {}
    path = fetch(name, **hub_options, **only) / subfolder
    if not (path / ADAPTER_CONFIG).exists():
        return name, path, None
    if (path / CONFIG).exists():
        return name, path, path
    settings = read_config(path, ADAPTER_CONFIG)
    with blaming(path / ADAPTER_CONFIG):
        base = entry(settings, "base_model_name_or_path", str)
    return base, fetch(base, **hub_options | {"revision": settings.get("revision")}), path
