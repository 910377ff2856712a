"""The `quantization_config` that asks transformers or diffusers for packed weights."""

import importlib
from collections.abc import Iterable, Mapping
from typing import Any, Self

from lowprec.checkpoints.activations import for_weights
from lowprec.checkpoints.planning.request import Request, storage_name
from lowprec.checkpoints.reading.model import Model
from lowprec.formats import Format
from lowprec.torch.serving.choosing import read_request
from lowprec.torch.serving.unpacking import METHOD

_quantizers: Any = importlib.import_module("transformers.quantizers")
_settings: Any = importlib.import_module("transformers.utils.quantization_config")


@_quantizers.register_quantization_config(METHOD)
class LowprecConfig(_settings.QuantizationConfigMixin):
    """A `quantization_config` that packs each weight as it is loaded.

    The arguments and the outcome are those of `lowprec.torch.quantize_model`, but only a few dense
    weights are held at once. A checkpoint of the "lowprec" target loads as it is stored, and
    transformers ignores a config that is passed with it. To change such a checkpoint as it loads,
    or to open another library's, use `lowprec.torch.from_pretrained`.
    """

    quant_method = METHOD

    def __init__(
        self,
        format: Format | str,
        *,
        skip: str | Iterable[str] = (),
        overrides: Mapping[str, Format | str] | None = None,
        search: bool = False,
        activations: Format | str | None = None,
    ) -> None:
        request = read_request(format, skip, overrides, search, activations)
        formats = [request.format, *dict(request.overrides).values()]
        packed = [each for each in formats if isinstance(each, Format)]
        for_weights(activations, packed, [False] * len(packed))
        # Plain values, since it is written into a config.json.
        self.format, self.skip, self.search = storage_name(request.format), [*request.skip], search
        self.overrides = {pattern: storage_name(each) for pattern, each in request.overrides}
        self.activations = None if activations is None else str(activations)

    @property
    def request(self) -> Request | None:
        return read_request(self.format, self.skip, self.overrides, self.search, self.activations)

    def to_dict(self) -> dict[str, Any]:
        """The order of overrides counts, and transformers sorts the keys of its JSON."""
        pairs = [[pattern, format] for pattern, format in self.overrides.items()]
        return {"quant_method": str(METHOD), **super().to_dict(), "overrides": pairs}

    @classmethod
    def from_dict(
        cls, config_dict: dict[str, Any], return_unused_kwargs: bool = False, **kwargs: Any
    ) -> Any:
        given = {key: own for key, own in config_dict.items() if key != "quant_method"}
        if isinstance(given.get("activations"), dict):  # A checkpoint's, which are for each weight.
            del given["activations"]
        if isinstance(given.get("overrides"), list):
            given["overrides"] = dict(given["overrides"])
        return super().from_dict(given, return_unused_kwargs, **kwargs)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, LowprecConfig) and self.to_dict() == other.to_dict()


class Opened(LowprecConfig):
    """For lowprec's `from_pretrained`, which opens the checkpoint itself and needs no format."""

    source: Model
    activations: Any
    request = None

    def __init__(
        self,
        format: Format | str | None,
        skip: str | Iterable[str],
        overrides: Mapping[str, Format | str] | None,
        search: bool,
        activations: Format | str | None,
    ) -> None:
        self.activations = activations
        if format is not None:
            self.request = read_request(format, skip, overrides, search, activations)
        elif skip or overrides or search:
            raise ValueError(
                "skip, overrides and search say how to quantize, so they need a format"
            )

    def __deepcopy__(self, memo: object) -> Self:
        return self  # transformers copies configs freely.

    def to_dict(self) -> dict[str, Any]:
        return {"quant_method": str(METHOD)}
