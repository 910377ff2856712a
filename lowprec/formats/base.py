"""What every format shares: its name, its size and its two methods."""

import difflib
import functools
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from typing import TYPE_CHECKING, Any, ClassVar

from lowprec.core import dtypes
from lowprec.core.arguments import is_integer
from lowprec.core.hadamard import read_run
from lowprec.core.scheme import Block, Scheme

FAMILIES: dict[str, type["Format"]] = {}
# What a name can start with: a family, and any arguments that the word stands for.
_HEADS: dict[str, tuple[type["Format"], dict[str, Any]]] = {}
_LONGEST_NAME = 200
# A hyphen parts modifiers, unless it is the sign of an exponent, as in "eps1e-12".
_SEPARATOR = re.compile(r"(?<![0-9.]e)-")


@dataclass(frozen=True, repr=False)
class Format:
    """The base class of formats: an element type, a block, and a rule for the block's scale.

    Formats are frozen dataclasses that can be hashed and pickled. `str(format)` is its name,
    without defaults, and `Format.parse` is the inverse.

    Every format takes `hadamard`, as its last argument: None, 16, 32, 64 or 128 ("had16" in a
    name). Each run of that many values along the axis is then rotated before it is quantized, which
    spreads outliers. A block's length must be a multiple of the run, or a power of two from 16 up.
    """

    if TYPE_CHECKING:  # Each class declares it last, since PyTorch 2.11 binds arguments by field.

        @property
        def hadamard(self) -> int | None: ...

    _family: ClassVar[str]
    _examples: ClassVar[tuple[str, ...]]  # Modifiers to suggest after a wrong name.

    def __init_subclass__(cls) -> None:
        if "_family" in vars(cls):
            FAMILIES[cls._family] = cls
            heads = vars(cls).get("_heads", {cls._family: {}})
            _HEADS.update({head: (cls, arguments) for head, arguments in heads.items()})

    def _check_rotation(self, block: Block) -> None:
        """A kernel's threads share a run as they share a block, 16 values to each."""
        run = read_run(self.hadamard)
        object.__setattr__(self, "hadamard", run)
        length = block[1] if isinstance(block, tuple) else 0
        if run and length % run and (run % length or length < 16):
            raise ValueError(
                f"hadamard is {run} and blocks are {length} long; they must be a multiple of "
                f"{run}, or a power of two from 16 up"
            )

    @property
    def _scheme(self) -> Scheme:
        return _scheme_of(self)

    def _declare(self) -> Scheme:
        raise TypeError("Format is a base class; use one such as lowprec.FP8() or Format.parse()")

    def _usual(self) -> "Format":
        """The equal format that results carry."""
        return self

    def _words(self) -> Iterator[str]:
        """The parts of the name, apart from defaults and the rotation."""
        raise NotImplementedError

    @classmethod
    def _read_modifier(cls, word: str) -> dict[str, Any] | None:
        """The arguments that one part of a name stands for, or None if it means nothing."""
        raise NotImplementedError

    @property
    def bits_per_value(self) -> float:
        """Bits of storage per value, with block scales and offsets but not a row's or tensor's."""
        scheme = self._scheme
        if not scheme.block_columns:
            return float(scheme.element.bits)
        block_bits = 8 * dtypes.itemsize(scheme.scale_storage) + 32 * scheme.has_offset
        return scheme.element.bits + block_bits / (scheme.block_rows * scheme.block_columns)

    def quantize(self, x: Any, **options: Any) -> Any:
        """Return `lowprec.quantize(x, self, **options)`."""
        import lowprec

        return lowprec.quantize(x, self, **options)

    def dequantize(self, q: Any, dtype: Any = None, *, out: Any = None) -> Any:
        """Return `lowprec.dequantize(q, dtype, out=out)`, for a q that is in this format."""
        import lowprec

        is_pair = hasattr(q, "get_metadata")
        format = q.get_metadata()["format"] if is_pair else getattr(q, "format", self)
        if format != self:
            raise ValueError(f"q is in {format}, not {self}; call q.dequantize() instead")
        return lowprec.dequantize(q, dtype, out=out)

    def __str__(self) -> str:
        return "-".join((*self._words(), *[f"had{self.hadamard}"] * bool(self.hadamard)))

    def __repr__(self) -> str:
        """Arguments that are seldom given are shown only if they are."""
        shown = [
            f"{each.name}={getattr(self, each.name)!r}"
            for each in fields(self)
            if each.repr or getattr(self, each.name) != each.default
        ]
        return f"{type(self).__qualname__}({', '.join(shown)})"

    @staticmethod
    def parse(name: str) -> "Format":
        """Return the format with this name, such as "int4-g32-asym".

        A name is the class in lower case, then modifiers joined by hyphens, in any order and letter
        case. Each class gives its modifiers in parentheses. Modifiers that conflict are a
        `ValueError`.
        """
        if not isinstance(name, str):
            raise TypeError(f"a format name must be a string such as 'mxfp4', not {name!r}")
        return _parse(name)


@functools.lru_cache(maxsize=512)
def _scheme_of(format: Format) -> Scheme:
    return format._declare()


@functools.lru_cache(maxsize=512)
def _parse(name: str) -> Format:
    if len(name) > _LONGEST_NAME:
        raise ValueError(f"format name {name[:40]!r}... is over {_LONGEST_NAME} characters long")
    head, *words = _SEPARATOR.split(name.strip().lower())
    if head not in _HEADS:
        raise _unknown(name, f"the families are {', '.join(sorted(_HEADS))}")
    family, implied = _HEADS[head]
    arguments: dict[str, Any] = {}
    set_by: dict[str, str] = {}
    for word in words:
        is_rotation = re.fullmatch("had[0-9]+", word)
        meaning = {"hadamard": int(word[3:])} if is_rotation else family._read_modifier(word)
        if meaning is None:
            raise _unknown(name, f"{head} has no modifier {word!r}")
        for argument, value in meaning.items():
            if arguments.setdefault(argument, value) != value:
                raise ValueError(
                    f"format {name!r}: {set_by[argument]!r} and {word!r} conflict; keep one"
                )
            set_by[argument] = word
    try:
        return family(**implied, **arguments)
    except ValueError as error:
        raise ValueError(f"format {name!r}: {error}") from None


def _unknown(name: str, reason: str) -> ValueError:
    known = list(_HEADS)
    known += [f"{head}-{word}" for head, (cls, _) in _HEADS.items() for word in cls._examples]
    near = difflib.get_close_matches(name.lower(), known, n=4, cutoff=0.5)
    hint = f". Near names: {', '.join(near)}" if near else ""
    return ValueError(f"unknown format {name!r}: {reason}{hint}")


def as_format(format: object) -> Format:
    if isinstance(format, Format):
        return format._usual()
    if isinstance(format, str):
        return _parse(format)
    if isinstance(format, type) and issubclass(format, Format):
        raise TypeError(f"format is the class {format.__name__}; call it: {format.__name__}()")
    raise TypeError(f"format must be a lowprec.Format or a name such as 'mxfp4', not {format!r}")


def unrotated(format: Format) -> Format:
    return replace(format, hadamard=None)  # type: ignore[call-arg]


def span_of(scheme: Scheme) -> int | None:
    """How many neighbours along the axis a block or a rotation ties together; None for a row."""
    columns = 1 if scheme.is_per_tensor else scheme.block_columns
    return columns and math.lcm(columns, scheme.hadamard or 1)


def is_group_size(value: Any) -> bool:
    return is_integer(value) and 0 < value < 1 << 48 and value % 8 == 0


def read_group_size(value: Any, words: tuple[str, ...]) -> Any:
    if is_group_size(value):
        return int(value)
    if not isinstance(value, str) or value not in words:
        raise ValueError(
            f"group_size is {value!r}; it must be a positive multiple of 8, or "
            + " or ".join(map(repr, words))
        )
    return value


def block_of_groups(group_size: Any) -> Block:
    return group_size if isinstance(group_size, str) else (1, group_size)  # type: ignore[return-value]


def group_word(group_size: int | str) -> str:
    return group_size if isinstance(group_size, str) else f"g{group_size}"


def read_group(word: str) -> dict[str, Any] | None:
    if word in ("row", "tensor"):
        return {"group_size": word}
    return {"group_size": int(word[1:])} if re.fullmatch("g[0-9]+", word) else None


def as_block(value: Any) -> tuple[int, int] | None:
    """A pair of integers as a tuple; None for anything else."""
    if isinstance(value, tuple | list) and len(value) == 2 and all(map(is_integer, value)):
        return int(value[0]), int(value[1])
    return None


def read_block(word: str) -> dict[str, Any] | None:
    match = re.fullmatch(r"([0-9]+)x([0-9]+)", word)
    return {"block": (int(match[1]), int(match[2]))} if match else None
