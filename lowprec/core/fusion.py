"""The float step that a fused cast takes before it quantizes."""

from dataclasses import dataclass

from lowprec.core.layout import Field, Shape

ACTIVATIONS = ("silu", "gelu", "gelu_tanh")


@dataclass(frozen=True)
class Fusion:
    """`activation(x) · up`, `rms_norm(x + residual) · weight`, or `x[picks] · pick_weights`.

    Each is in the dtype of x.
    """

    name: str  # An activation, "rms_norm" or "gather".
    eps: float = 0.0

    @property
    def normalizes(self) -> bool:
        return self.name == "rms_norm"

    @property
    def gathers(self) -> bool:
        return self.name == "gather"

    def fields(self, named: dict[str, Field]) -> dict[str, Field]:
        """Those of any operands that it may have, given an operation's others."""
        x = named["x"]
        own = {"up": x, "residual": x, "summed": x, "row_factors": Field(x.shape, "float32")}
        if self.normalizes:
            own["weight"] = Field(x.shape[-1:], named["weight"].dtype)
        return own


def picked_fields(shape: Shape, dtype: str, *count: int) -> dict[str, Field]:
    """For a task whose shape is the rows of x, and then the shape of what is picked from them."""
    picks = (shape[-2], *count)
    own = {"picks": Field(picks, "int32"), "pick_weights": Field(picks, "float32")}
    return own | {"x": Field((shape[0], shape[-1]), dtype)}
