"""What a backend needs to know about a format: an element type, a block and a scale rule."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from lowprec.core.elements import Element, IntElement

Block = tuple[int, int] | Literal["row", "tensor"]


@dataclass(frozen=True)
class Scheme:
    """`x ≈ decode(data) · (decode(scale) · global_scale) + offset`, block by block."""

    element: Element
    block: Block
    rule: str  # A key of each backend's table of scale rules.
    scale_dtype: str = "float32"  # One-byte scales are named by their float8 dtype.
    has_offset: bool = False
    has_global_scale: bool = False
    power_of_two: bool = False
    epsilon: float = 0.0
    exponent_carry: int = 0  # MX: added to the bits of an amax before its exponent is taken.
    hadamard: int = 0  # The length of the runs that are rotated first, if any are.

    @cached_property
    def block_rows(self) -> int:
        return self.block[0] if isinstance(self.block, tuple) else 1

    @cached_property
    def block_columns(self) -> int | None:
        """None where a block takes in whole rows, whatever their length."""
        return self.block[1] if isinstance(self.block, tuple) else None

    @cached_property
    def has_zero_point(self) -> bool:
        return self.rule == "zero_point"

    @cached_property
    def is_square(self) -> bool:
        return self.block_rows > 1

    @cached_property
    def is_per_tensor(self) -> bool:
        return self.block == "tensor"

    @cached_property
    def has_direction(self) -> bool:
        """Whether a matrix gets other values when it is cast along its other axis."""
        return self.hadamard > 0 or not (self.is_square or self.is_per_tensor)

    @cached_property
    def needs_tensor_amax(self) -> bool:
        return self.is_per_tensor or self.has_global_scale

    @cached_property
    def has_gemm_layout(self) -> bool:
        """Whether `scale_layout="gemm"` differs from the compact layout."""
        return isinstance(self.block, tuple) and self.rule in ("fp8", "mx", "nvfp4")

    @cached_property
    def field_names(self) -> tuple[str, ...]:
        optional = ("offset",) * self.has_offset + ("global_scale",) * self.has_global_scale
        return ("data", "scale", *optional)

    @cached_property
    def tensor_wide_field(self) -> str | None:
        if self.has_global_scale:
            return "global_scale"
        return "scale" if self.is_per_tensor else None

    @cached_property
    def data_storage(self) -> str:
        is_signed = isinstance(self.element, IntElement) and self.element.bits == 8
        return "int8" if is_signed else "uint8"

    @cached_property
    def scale_storage(self) -> str:
        """The dtype of the `scale` array: float8 does not pass through every framework."""
        return "uint8" if self.scale_dtype.startswith("float8") else self.scale_dtype
