"""How a linear layer's operands are cast in training, whatever the framework."""

import dataclasses
from dataclasses import KW_ONLY, dataclass

from lowprec.core.arguments import check_choice, check_flag, is_integer
from lowprec.formats import Format, as_format

ROLES = ("input", "weight", "gradient")


@dataclass(frozen=True)
class Recipe:
    """How a training layer quantizes its input, its weight and the gradient of its output.

    Each of the layer's three products quantizes its two operands along the axis that it sums over.
    Wherever a recipe is asked for, these names serve too: "fp8-blockwise", "fp8-current",
    "fp8-delayed", "mxfp8" and "nvfp4".

    An operand whose format is None stays dense. The other operand of its products is then
    dequantized, so they gain no speed.

    Args:
        input: The format of the input, or None.
        weight: The format of the weight, or None.
        gradient: The format of the output's gradient. With None, the backward pass uses the rounded
            values of the forward pass and passes the gradient straight through, which is
            quantization-aware training.
        stochastic: Whether to round the gradient stochastically. It needs `gradient`.
        hadamard: Rotate both operands of the weight's gradient, in runs of this many tokens. It
            needs `gradient`, and a format with its own rotation is refused.
        history: Delay the scales, which then come from this many past steps. Each format must be
            per-tensor e4m3 or e5m2.
    """

    input: Format | str | None
    weight: Format | str | None
    gradient: Format | str | None
    _: KW_ONLY
    stochastic: bool = False
    hadamard: int | None = None
    history: int | None = None

    def __post_init__(self) -> None:
        formats = {n: as_format(own) for n in ROLES if (own := getattr(self, n)) is not None}
        for name, format in formats.items():
            object.__setattr__(self, name, format)
        check_flag("stochastic", self.stochastic)
        if self.stochastic and "gradient" not in formats:
            raise ValueError("stochastic is True, but gradient is None, so nothing is rounded")
        if self.hadamard is not None:
            self._check_rotation(formats)
            object.__setattr__(self, "hadamard", int(self.hadamard))
        if self.history is not None:
            self._check_delay(formats)
            object.__setattr__(self, "history", int(self.history))

    def __str__(self) -> str:
        for name, recipe in NAMED.items():
            if recipe == self:
                return name
        formats = [repr(own and str(own)) for own in (self.input, self.weight, self.gradient)]
        options = {
            "stochastic": self.stochastic,
            "hadamard": self.hadamard,
            "history": self.history,
        }
        return f"Recipe({', '.join(formats + [f'{n}={own}' for n, own in options.items() if own])})"

    def _column_format(self, role: str) -> Format | None:
        """An operand's format along its columns, which for the input and gradient are tokens."""
        format = getattr(self, role)
        if self.hadamard is None or role == "weight":
            return format
        return dataclasses.replace(format, hadamard=self.hadamard)

    def _check_rotation(self, formats: dict[str, Format]) -> None:
        for name in ("input", "gradient"):
            if name not in formats:
                raise ValueError(f"hadamard is {self.hadamard!r}, but {name} is None; give both")
            if formats[name].hadamard:
                raise ValueError(f"hadamard is given, but {formats[name]} has its own rotation")
            self._column_format(name)  # Raises if its blocks do not fit such runs.

    def _check_delay(self, formats: dict[str, Format]) -> None:
        if not is_integer(self.history) or self.history < 1:  # type: ignore[operator]
            raise ValueError(f"history is {self.history!r}; it must be a count of steps, or None")
        for name, format in formats.items():
            if format._family != "fp8" or not format._scheme.is_per_tensor:
                raise ValueError(f"{name} is {format}; with history it must be per-tensor FP8")
            if not format._scheme.element.has_nan:
                raise ValueError(f"{name} is {format}; with history it must be of e4m3 or e5m2")
            if self.hadamard or format.hadamard:
                raise ValueError("history is given with a rotation, which delayed scales lack")


NAMED = {
    "fp8-blockwise": Recipe("fp8-1x128", "fp8-128x128", "fp8-1x128"),
    "fp8-current": Recipe("fp8", "fp8", "fp8-e5m2"),
    "fp8-delayed": Recipe("fp8", "fp8", "fp8-e5m2", history=1024),
    "mxfp8": Recipe("mxfp8", "mxfp8", "mxfp8"),
    "nvfp4": Recipe("nvfp4", "nvfp4-16x16", "nvfp4", stochastic=True, hadamard=16),
}


def as_recipe(recipe: Recipe | str) -> Recipe:
    if isinstance(recipe, Recipe):
        return recipe
    check_choice("recipe", recipe, NAMED)
    return NAMED[recipe]
