"""Cutting an array into pieces that fit the processor's cache, and pieces into blocks."""

import contextlib
import contextvars
import itertools
import math
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

import ml_dtypes
import numpy as np

from lowprec.core.layout import Shape, round_up
from lowprec.core.scheme import Scheme
from lowprec.cpu.threads import thread_count

PIECE_VALUES = 1 << 18
_MOST_THREADS = 4  # Each holds several megabytes of temporaries, and more would wait on the GIL.
_PIECES_PER_THREAD = 8

# glibc keeps spare memory only up to twice the largest block that it has seen freed. Show it one,
# or it gives back and refetches a piece's temporaries each time, which doubles the time.
np.empty(32 * PIECE_VALUES, np.uint8)

# A piece is one slice for each axis of an array `[..., M, K]`.
Piece = tuple[slice, ...]
T = TypeVar("T")
# While it is set, a region is one piece. A compiler does its own dividing.
UNCUT = contextvars.ContextVar("uncut", default=False)


def is_traced(array: object) -> bool:
    return not isinstance(array, np.ndarray | np.generic)


def as_matrices(array: np.ndarray, axis: int = -1) -> np.ndarray:
    """A view `[..., M, K]` with the given axis last."""
    return np.atleast_2d(np.moveaxis(array, axis, -1))


def whole(shape: Shape) -> Piece:
    return tuple(slice(0, size) for size in shape)


def extents(piece: Piece) -> Shape:
    return tuple(part.stop - part.start for part in piece)


def load(x: np.ndarray, piece: Piece) -> np.ndarray:
    """A contiguous float32 copy of a piece."""
    if x.dtype == ml_dtypes.bfloat16:  # Twice as fast as the cast.
        return np.left_shift(x[piece].view(np.uint16), 16, dtype=np.uint32, order="C").view("f4")
    return x[piece].astype(np.float32, order="C")


def unit_of(scheme: Scheme, block: tuple[int, int] = (1, 8)) -> tuple[int, int]:
    """The rows and columns of the smallest piece. By default it may lie within a long block."""
    return block[0], round_up(block[1], scheme.hadamard or 1)


def widest_for(values: np.ndarray) -> int:
    """The width of pieces. In a transposed array they are narrow, to cover whole cache lines."""
    is_transposed = values.shape[-2] > 1 and abs(values.strides[-2]) < abs(values.strides[-1])
    return 256 if is_transposed else PIECE_VALUES


def cut_array(values: np.ndarray, unit: tuple[int, int]) -> Iterator[Piece]:
    return cut(whole(values.shape), unit, widest_for(values))


def cut(region: Piece, unit: tuple[int, int], widest: int = PIECE_VALUES) -> Iterator[Piece]:
    """Pieces of about PIECE_VALUES that are made of whole units, however large a unit is.

    They are no wider than `widest`, unless there are too few rows to fill them.
    """
    if UNCUT.get():
        return iter([region] if all(extents(region)) else [])
    *sizes, length = extents(region)
    widest = max(widest, PIECE_VALUES // max(math.prod(sizes), 1))
    height = max(min(unit[0], sizes[-1]), 1)
    steps = [round_up(max(min(length, widest, PIECE_VALUES // height), 1), unit[1])]
    values = steps[0]
    for size, least in zip(reversed(sizes), itertools.chain(unit[:1], itertools.repeat(1))):  # noqa: B905
        steps.append(round_up(max(min(size, PIECE_VALUES // values), 1), least))
        values *= max(min(size, steps[-1]), 1)
    return itertools.product(
        *(
            [slice(at, min(at + step, part.stop)) for at in range(part.start, part.stop, step)]
            for part, step in zip(region, reversed(steps), strict=True)
        )
    )


def for_each(work: Callable[[Piece], T], pieces: Iterator[Piece]) -> list[T]:
    """Map over pieces, on a few threads if there are many: NumPy's loops release the GIL."""
    todo = list(pieces)
    threads = min(thread_count(), _MOST_THREADS, len(todo) // _PIECES_PER_THREAD)
    results: list[Any] = [None] * len(todo)
    failures: list[BaseException] = []
    turns = iter(range(len(todo)))

    def take_turns() -> None:
        try:
            with np.errstate(all="ignore"):  # A thread does not inherit its parent's setting.
                for turn in turns:
                    if not failures:
                        results[turn] = work(todo[turn])
        except BaseException as error:
            failures.append(error)

    # Once Python begins to exit, an executor refuses work, and new threads may be refused too.
    helpers = []
    with contextlib.suppress(RuntimeError):
        for _ in range(threads - 1):
            helper = threading.Thread(target=take_turns)
            helper.start()
            helpers.append(helper)
    take_turns()
    for helper in helpers:
        helper.join()
    if failures:
        raise failures[0]
    return results


def row_numbers(piece: Piece, shape: Shape, like: np.ndarray) -> np.ndarray:
    """For a piece of leading axes, the index of each entry if `shape` were flattened."""
    numbers = np.zeros((), np.int64, like=like)
    for part, size in zip(piece, shape, strict=True):
        numbers = numbers[..., None] * size + np.arange(part.start, part.stop, like=like)
    return numbers


class Blocking(NamedTuple):
    """Views a piece `[..., m, k]` as `[..., m / rows, rows, k / columns, columns]`."""

    rows: int
    columns: int

    @classmethod
    def of(cls, scheme: Scheme, length: int) -> "Blocking":
        whole_row = round_up(max(length, 1), 8)
        return cls(scheme.block_rows, min(scheme.block_columns or whole_row, whole_row))

    def split(self, values: np.ndarray) -> np.ndarray:
        *batch, height, width = values.shape
        rows, columns = min(self.rows, height), min(self.columns, width)
        spare = [(0, -height % rows), (0, -width % columns)]
        if spare != [(0, 0), (0, 0)]:  # Repeating the edge changes no block's statistics.
            values = np.pad(values, [(0, 0)] * len(batch) + spare, mode="edge")
        return values.reshape(*batch, -1, rows, values.shape[-1] // columns, columns)

    @staticmethod
    def join(blocks: np.ndarray, piece: Piece) -> np.ndarray:
        *batch, height, width = extents(piece)
        return blocks.reshape(*batch, -1, blocks.shape[-2] * blocks.shape[-1])[..., :height, :width]

    def entries(self, tensor_wide: np.ndarray | None, piece: Piece, shape: Shape) -> Any:
        """Pick each row of blocks' entry from one for each stacked tensor. None stays None."""
        if tensor_wide is None or tensor_wide.size == 1:
            return None if tensor_wide is None else tensor_wide.reshape(1, 1)
        rows = row_numbers(piece[:-1], shape[:-1], tensor_wide)[..., :: self.rows, None]
        return tensor_wide.reshape(-1)[rows // (math.prod(shape[:-1]) // tensor_wide.size)]


def spread(per_block: np.ndarray) -> np.ndarray:
    """Make `[..., m / rows, k / columns]` broadcast against values that are split into blocks."""
    return per_block[..., None, :, None]
