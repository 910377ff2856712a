"""The float step that a fused cast takes before it quantizes."""

from dataclasses import dataclass

from lowprec.core.layout import Field

ACTIVATIONS = ("silu", "gelu", "gelu_tanh")


@dataclass(frozen=True)
class Fusion:
    """`activation(x) · up`, or `rms_norm(x + residual) · weight`. Each is in the dtype of x."""

    name: str  # An activation, or "rms_norm".
    eps: float = 0.0

    @property
    def normalizes(self) -> bool:
        return self.name == "rms_norm"

    def fields(self, named: dict[str, Field]) -> dict[str, Field]:
        """Those of any operands that it may have, given an operation's others."""
        x = named["x"]
        own = {"up": x, "residual": x, "summed": x, "row_factors": Field(x.shape, "float32")}
        if self.normalizes:
            own["weight"] = Field(x.shape[-1:], named["weight"].dtype)
        return own
