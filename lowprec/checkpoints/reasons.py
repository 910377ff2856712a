"""Why a weight is left unquantized. Code compares these values, and only messages word them."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Reason:
    """Why one weight is left as it is."""

    wording: str
    is_skip: bool = False  # Whether a skip pattern caused it, directly or through a fused set.
    pattern: str | None = None  # The skip pattern that matches the weight itself.

    def text(self, option_prefix: str = "--") -> str:
        """The reason as a user reads it. `option_prefix` is "" where options are keywords."""
        if self.pattern is None:
            return self.wording
        return f"{option_prefix}{self.wording} {self.pattern}"


def skipped_by(pattern: str) -> Reason:
    return Reason("skip", is_skip=True, pattern=pattern)


FUSED_WITH_SKIPPED = Reason("vLLM fuses it with a skipped projection", is_skip=True)

# The defaults that an override may set aside.
EMBEDDING = Reason("embedding")
ROUTER = Reason("router")
HEAD = Reason("output head")
TOWER = Reason("vision or audio tower")
SERVED_DENSE = Reason("vLLM holds it dense")
OUTSIDE_LAYERS = Reason("outside the layers")

FUSED_EXPERTS = Reason("fused experts")
