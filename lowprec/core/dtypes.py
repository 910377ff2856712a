"""Array dtypes by name, which is how they pass between frameworks."""

import functools

import ml_dtypes  # noqa: F401  (teaches NumPy the names "bfloat16" and "float8_*")
import numpy as np

from lowprec.core.types import DTypeLike

FLOATS = ("float16", "bfloat16", "float32", "float64")
FLOAT32_MAX = float(np.finfo(np.float32).max)

# The largest magnitude that dequantizing gives, since it computes in float32.
LARGEST = {
    "float16": 65504.0,
    "bfloat16": float.fromhex("0x1.fep127"),
    "float32": FLOAT32_MAX,
    "float64": FLOAT32_MAX,
}


class Name(str):
    """A dtype's name, which also equals NumPy's dtype of that name and its type of scalars."""

    __hash__ = str.__hash__

    def __init__(self, name: str) -> None:
        self.name, self.type = name, np.dtype(name).type

    def __eq__(self, other: object) -> bool:
        if isinstance(other, type):
            if issubclass(other, np.generic):  # It may be abstract, and so no dtype.
                return other is self.type
            return np.dtype(other).type is self.type
        return self.name == other

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __reduce__(self) -> tuple[object, ...]:
        return float_name, (self.name,)


NAMES = {name: Name(name) for name in FLOATS}


@functools.cache
def itemsize(name: str) -> int:
    return np.dtype(name).itemsize


def float_name(dtype: DTypeLike, argument: str = "dtype") -> str:
    """The name of a float dtype given as a string or as any framework's dtype."""
    name = str(dtype).rpartition(".")[2]  # Without any module, as in "torch.float16".
    if name not in FLOATS and dtype is not None:
        try:
            name = np.dtype(dtype).name  # type: ignore[call-overload]
        except (TypeError, ValueError):
            name = repr(dtype)
    if name not in FLOATS:
        raise TypeError(f"{argument} is {name}; it must be one of {', '.join(FLOATS)}")
    return name
