"""What converting asks of a dialect that can be written."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from lowprec.arrays.quantized import QuantizedArray
from lowprec.checkpoints import experts, names
from lowprec.checkpoints.activations import Activations, dynamic_format
from lowprec.checkpoints.dialects import patterns
from lowprec.checkpoints.families import SERVED_AS, Family
from lowprec.checkpoints.reasons import FUSED_EXPERTS, Reason
from lowprec.checkpoints.weight import Weight
from lowprec.core.layout import Field, Shape
from lowprec.files.manifest import Record
from lowprec.formats import Format

# What a request calls each loader, and what a message does.
LOADERS = {"transformers": "transformers", "vllm": "vLLM", "lowprec": "lowprec"}
Setting = Activations | str | None  # Those of a packed model, or else `--activations`.


class TargetError(ValueError):
    """A target cannot hold what was asked for. The advice is for `convert`."""

    def __init__(self, cause: str, advice: str) -> None:
        super().__init__(cause, advice)
        self.cause, self.advice = cause, advice

    def __str__(self) -> str:
        return f"{self.cause}; {self.advice}"


class Contents(NamedTuple):
    """What a checkpoint holds, for its config to describe."""

    family: Family
    quantized: dict["Target", list[Weight]]  # The commonest kind outside the experts is first.
    dense: list[Weight]
    asked: dict[str, Reason]  # Quantized weights that are dense by default, each with the reason.
    keeps_codes: bool  # Whether each weight is written as it is.

    @property
    def first(self) -> "Target":
        return next(iter(self.quantized))

    @property
    def quantized_modules(self) -> list[str]:
        return [weight.module for weights in self.quantized.values() for weight in weights]

    def dense_modules(self) -> list[str]:
        """The modules that stay dense, by their names on disk, with a layer's experts as one."""
        modules = [
            experts.module_of(weight) or weight.module
            for weight in self.dense
            if experts.is_fused(weight) or (weight.module != weight.name and len(weight.shape) == 2)
        ]
        quantized = self.quantized_modules
        head = [] if any(names.ends_in(each, "lm_head") for each in quantized) else ["lm_head"]
        return list(dict.fromkeys([*modules, *head]))

    def served_dense_modules(self) -> list[str]:
        """`dense_modules`, and the names that vLLM gives them, joined or not."""

        def served(modules: list[str]) -> list[str]:
            parts = (each.rpartition(".") for each in modules if not names.one_expert(each))
            others = (
                parent + dot + other
                for parent, dot, leaf in parts
                for other in SERVED_AS.get(leaf, ())
            )
            return [*names.with_joined(modules), *others]

        dense, taken = self.dense_modules(), set(served(self.quantized_modules))
        return list(dict.fromkeys([*dense, *(name for name in served(dense) if name not in taken)]))

    def dense_expressions(self) -> list[str]:
        """The dense modules under any loader's names, and the modules that have no tensor."""
        quantized, modules = self.quantized_modules, []
        taken = set(names.with_joined(quantized))
        for module in self.dense_modules():
            if names.ends_in(module, "experts"):
                # vLLM asks about each projection of the first, fused or not, and they must agree.
                modules += [f"{module}.0.{projection}" for projection in experts.PROJECTIONS]
            else:
                # Some of its models ask about a joined module, and not about the members.
                modules += [name for name in names.with_joined([module]) if name not in taken]
        return patterns.covering(modules, quantized, given=[patterns.outside_the_layers(quantized)])


class Target(ABC):
    """One format in one dialect. The constructor refuses what the dialect cannot hold.

    `format` may then differ from the one asked for; `notes` says why. `dtype` is the model's.
    """

    needs_config = True  # Whether its weights are unreadable without config.json.
    splits_experts = True  # Whether it holds a matrix for each expert, rather than 3-D tensors.
    holds_rotations = False
    holds_partial_blocks = False  # In a row. Square blocks may be partial in any target.
    loaders: tuple[str, ...] = tuple(LOADERS)  # Those that it is written for.

    def __init__(
        self,
        format: Format,
        activations: Setting,
        dtype: str,
        for_experts: bool = False,
    ) -> None:
        if format.hadamard and not self.holds_rotations:
            raise TargetError(
                f"{format} is rotated, and the loaders of this target would not undo that",
                f"drop -had{format.hadamard}, or use --target lowprec",
            )
        self.format, self.dtype, self.for_experts = format, dtype, for_experts
        self.is_dynamic = activations not in (None, "none")
        self.given = activations if isinstance(activations, Activations) else None
        self.notes: list[str] = []
        self._adapt(format, activations)

    @abstractmethod
    def _adapt(self, format: Format, activations: Setting) -> None:
        """Refuse what was asked for, or change it to what the dialect holds."""

    @classmethod
    def model_dtype(cls, formats: Iterable[Format], dtype: str) -> str:
        """What a model of this dtype must compute in, once it holds these formats."""
        return dtype

    @classmethod
    def takes_activations(cls, format: Format) -> bool:
        return True

    @classmethod
    def calibrates_activations(cls, format: Format) -> bool:
        """Whether activations in this format need a scale that only calibration can give."""
        return False

    @property
    def input_format(self) -> Format | None:
        if self.given:
            return Format.parse(self.given.format)
        return dynamic_format(self.format, self.for_experts) if self.is_dynamic else None

    @property
    def needs_input_amax(self) -> bool:
        if self.given:
            return self.given.when == "calibrated"
        return self.is_dynamic and self.calibrates_activations(self.format)

    @classmethod
    def declines(cls, weight: Weight, is_stack: bool, family: Family) -> Reason | None:
        """Why it cannot hold a weight quantized, if so. A stack is of a known layout."""
        can_split = is_stack and family.experts and family.experts.split
        must_split = cls.splits_experts and experts.is_fused(weight)
        return FUSED_EXPERTS if must_split and not can_split else None

    @property
    def shares_amax(self) -> bool:
        """Whether fused projections need one tensor-wide scale: vLLM keeps only the largest."""
        scheme = self.format._scheme
        return scheme.has_global_scale or (scheme.is_per_tensor and self.is_dynamic)

    def fits(self, shape: Shape) -> bool:
        """Whether it holds a weight of this shape, which has the blocked axis last."""
        scheme = self.format._scheme
        is_whole = shape[-1] % (scheme.block_columns or 1) == 0
        return is_whole or scheme.is_square or self.holds_partial_blocks

    @abstractmethod
    def fields(self, name: str, record: Record, batch_dims: int) -> dict[str, Field]:
        """The tensors that take a weight's place."""

    def pack(self, q: QuantizedArray, input_amax: float | None) -> list[np.ndarray]:
        """The bytes of each of `fields`, in order. `input_amax` is what calibration measured."""
        return list(q._arrays)

    @classmethod
    @abstractmethod
    def settings(cls, contents: Contents) -> dict[str, Any]:
        """The `quantization_config`."""

    @classmethod
    def metadata(cls, records: Mapping[str, Record]) -> dict[str, str]:
        """What a shard's header must say of the quantized weights in it."""
        return {}
