"""The rotation of runs of values, which spreads an outlier over its neighbours."""

from lowprec.core.arguments import is_integer

RUNS = (16, 32, 64, 128)

# Value i of a run is negated if just one of bit i % 16 of the first and bit i // 16 of the second
# is set. The first is TransformerEngine's. The second is a Golay sequence, whose spectrum is flat.
SIGNS_WITHIN_16, SIGNS_OF_SIXTEENS = 0xD7E8, 0x48


def rotated_dtype(dtype: str) -> str:
    """What holds rotated values, which can be √n times as large as any of their input's.

    Those of float16 are still rounded to it, unless they lie beyond its range.
    """
    return "float32" if dtype == "float16" else dtype


def read_run(hadamard: int | None) -> int | None:
    if hadamard is not None and not (is_integer(hadamard) and hadamard in RUNS):
        raise ValueError(f"hadamard is {hadamard!r}; it must be None, 16, 32, 64 or 128")
    return hadamard and int(hadamard)
