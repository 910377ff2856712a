"""One tensor quantized along both of its last two axes, as training needs it."""

from collections.abc import Iterator, Sequence
from typing import Any, Generic

from lowprec import dispatch
from lowprec.arrays.placement import Header
from lowprec.arrays.quantized import QuantizedArray, check_quantized, in_layout
from lowprec.core.layout import FIELD_NAMES
from lowprec.core.operations import RearrangeScales, TransposeCodes, interned
from lowprec.core.types import Array, ArrayT, DTypeLike
from lowprec.interop import in_graph

_DIRECTIONS = {"rowwise": -1, "columnwise": -2}


@in_graph
def _other_direction(q: QuantizedArray, name: str) -> QuantizedArray:
    """Square blocks and a per-tensor scale cover the same values either way: move the codes."""
    scheme, axes = q._header.scheme, (q.axis, -3 - q.axis)
    if scheme.has_direction:
        raise ValueError(
            f"the {name} half of {q.format} cannot be derived: only square blocks and per-tensor "
            "scales, unrotated, are the same both ways. Quantize the input again"
        )
    compact = in_layout(q, "compact")
    _, shape, framework, device, _ = compact._placed()
    if scheme.is_per_tensor and compact.scale.ndim == len(shape) - 1:
        raise ValueError(
            "the other direction cannot be derived: this is a stack of vectors, each with its own "
            "scale. Quantize the input again"
        )
    turn = interned(TransposeCodes, scheme, axes)
    arrays = [*dispatch.run(framework, device, turn, shape, compact.data)]
    for field, array in zip(compact._header.names[1:], compact._arrays[1:], strict=True):
        if field == scheme.tensor_wide_field:  # Copied, so that `out=` can write one direction.
            arrays.append(framework.copy(array))
        else:
            move = interned(RearrangeScales, scheme, axes, ("compact", "compact"))
            arrays += dispatch.run(framework, device, move, shape, array)
    header = Header.of(q.format, q.dtype, shape, axes[1], "compact")
    return in_layout(QuantizedArray._wrap(header, arrays), q.scale_layout)


def _summary(q: QuantizedArray) -> dict[str, Any]:
    format, dtype, _, scale_layout, *_ = q._header
    return {"format": format, "shape": q.shape, "dtype": dtype, "scale_layout": scale_layout}


class QuantizedPair(Generic[ArrayT]):
    """One tensor quantized along axes -1 and -2. It unpacks as `row, column = pair`.

    It is made with at least one half. The halves that `quantize_both` returns share no memory.
    Using a pair that has given up its arrays raises `ValueError`. It is a JAX pytree, and can be
    pickled.
    """

    def __init__(
        self,
        rowwise: QuantizedArray[ArrayT] | None = None,
        columnwise: QuantizedArray[ArrayT] | None = None,
    ) -> None:
        summaries = []
        for (name, axis), half in zip(_DIRECTIONS.items(), (rowwise, columnwise), strict=True):
            if half is not None:
                check_quantized(half, name)
                if half.axis != axis or len(half.shape) < 2:
                    raise ValueError(
                        f"{name} is {half!r}; it must have 2-D or more and axis {axis}"
                    )
                summaries.append(_summary(half))
        if not summaries:
            raise ValueError("a QuantizedPair needs rowwise, columnwise or both")
        if summaries[0] != summaries[-1]:
            raise ValueError(f"rowwise is {rowwise!r}, which does not match {columnwise!r}")
        self._hold([rowwise, columnwise])

    @staticmethod
    def _wrap(rowwise: QuantizedArray | None, columnwise: QuantizedArray | None) -> "QuantizedPair":
        self = object.__new__(QuantizedPair)
        self._hold([rowwise, columnwise])
        return self

    def _hold(self, halves: list[QuantizedArray | None]) -> None:
        self._halves = halves
        self._saved: list[Header | None] | None = None  # Set while the arrays are lent out.
        self._last_summary: dict[str, Any] = {}  # Set once there is no half left to ask.

    def _let_go(self) -> None:
        summary = self._summary()
        self._hold([None, None])
        self._last_summary = summary

    def _summary(self) -> dict[str, Any]:
        half = self.rowwise or self.columnwise
        return self._last_summary if half is None else _summary(half)

    def _any_half(self) -> QuantizedArray:
        half = self.rowwise or self.columnwise
        if half is None:
            raise ValueError(
                "this pair's arrays are gone: prepare_for_saving() took them, so call "
                "restore_from_saved() first"
                if self._saved is not None
                else "this pair's arrays are gone: it was cleared, or both directions were dropped"
            )
        return half

    # A dropped half is None. Typing that as Any spares callers a check for what they never drop.
    @property
    def rowwise(self) -> QuantizedArray[ArrayT] | Any:
        """The `QuantizedArray` with blocks along axis -1, or None."""
        return self._halves[0]

    @property
    def columnwise(self) -> QuantizedArray[ArrayT] | Any:
        """The `QuantizedArray` with blocks along axis -2, or None."""
        return self._halves[1]

    def __iter__(self) -> Iterator[QuantizedArray[ArrayT] | Any]:
        self._any_half()
        return iter(self._halves)

    def dequantize(self, dtype: DTypeLike = None, *, out: Array | None = None) -> ArrayT:
        """Return the values, from the rowwise half if there is one."""
        return self._any_half().dequantize(dtype, out=out)

    def clear(self) -> None:
        """Drop both halves. Arrays that `prepare_for_saving` gave up can still be restored."""
        if self._saved is None:
            self._let_go()

    def get_metadata(self) -> dict[str, Any]:
        """Return a dict of rowwise, columnwise, format, shape, dtype and scale_layout."""
        return {"rowwise": self.rowwise, "columnwise": self.columnwise, **self._summary()}

    def update_usage(self, rowwise: bool | None = None, columnwise: bool | None = None) -> None:
        """Drop a half with False, or rebuild a missing one from the other with True.

        Only square blocks and per-tensor scales can be rebuilt, and only without a rotation.
        """
        source = self._any_half()
        halves = list(self._halves)
        for index, (name, wanted) in enumerate(
            zip(_DIRECTIONS, (rowwise, columnwise), strict=True)
        ):
            if hasattr(wanted, "__len__") or wanted not in (None, True, False):
                raise TypeError(f"{name} is {wanted!r}; it must be True, False or None")
            if wanted and halves[index] is None:
                halves[index] = _other_direction(source, name)
            elif wanted is not None and not wanted:
                halves[index] = None
        if any(halves):
            self._hold(halves)
        else:
            self._let_go()

    def prepare_for_saving(self) -> list[ArrayT | None]:
        """Give up the arrays, as a list of eight.

        It has each half's data, scale, offset and global scale, rowwise first, with None for those
        that are absent.
        """
        arrays: list[Any] = [half and half._field(name) for half in self for name in FIELD_NAMES]
        headers = [half and half._header for half in self._halves]
        self._let_go()
        self._saved = headers  # type: ignore[assignment]
        return arrays

    def restore_from_saved(self, arrays: Sequence[Any]) -> list[Any]:
        """Take back the eight arrays of `prepare_for_saving`, and return any that follow them."""
        if self._saved is None:
            raise ValueError("this pair has nothing to restore; call prepare_for_saving() first")
        count = len(FIELD_NAMES)
        if len(arrays) < 2 * count:
            raise ValueError(f"arrays has {len(arrays)} entries; it needs at least {2 * count}")
        halves: list[QuantizedArray | None] = [None, None]
        for index, header in enumerate(self._saved):
            if header is not None:
                fields = dict(zip(FIELD_NAMES, arrays[index * count :], strict=False))
                halves[index] = QuantizedArray(**fields, **self._last_summary, axis=header.axis)
        self._hold(halves)
        return list(arrays[2 * count :])

    def __repr__(self) -> str:
        return f"QuantizedPair(rowwise={self.rowwise!r}, columnwise={self.columnwise!r})"
