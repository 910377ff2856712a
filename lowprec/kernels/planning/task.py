"""One tensor laid out for the row and tile kernels, and the launches made from it."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from lowprec.core import dtypes
from lowprec.core import operations as ops
from lowprec.core.layout import FIELD_NAMES, Plan, Shape
from lowprec.core.operations import View
from lowprec.core.scheme import Scheme
from lowprec.kernels.planning import geometry
from lowprec.kernels.planning.geometry import THREADS, TILE, Extent, Frame, Share, Walk
from lowprec.kernels.planning.source import Kernel, dtype_constant

# For 16-bit values, as measured on an H100. A small array is spread over more multiprocessors.
SHARES = {"measure": Share(64, THREADS), "convert": Share(16, THREADS), "small": Share(16, 128)}
SMALL_ARRAY = 1 << 19


class Launch(NamedTuple):
    kernel: Kernel
    blocks: int
    threads: int
    operands: tuple[int, ...]  # Which of the operation's operands it takes; scratch comes last.
    geometry: bytes
    is_job: bool = True  # Whether it can share a launch with others of the same kernel.


class Task:
    """One tensor laid out for the kernels: views and results, each straight or turned."""

    def __init__(self, operation: ops.Operation, frame: Frame, aligned: bool) -> None:
        self.operation, self.frame, self.aligned = operation, frame, aligned
        self.views: dict[str, tuple[str, Shape]] = {}  # Each one's dtype and strides.
        self.extents = [Extent(frame.rows.size, frame.columns.size)]
        self.slots = {name: name for name in (*operation.operands, "statistics")}
        self.axes = {"straight": 0, "turned": 0}
        self.chunked_lengths: list[int] = []
        self.tensors, self.has_offset = 1, False

    def use_tiles(self, turned: bool) -> None:
        """`turned` says that the tile is loaded down the frame's columns."""
        rows, length = self.frame.rows.size, self.frame.columns.size
        self.extents = [Extent(rows, length), Extent(length, rows)][:: -1 if turned else 1]

    @property
    def is_tiled(self) -> bool:
        return len(self.extents) == 2

    def add_view(self, name: str, view: View, turned: bool = False) -> None:
        self.views[name] = view.dtype, self.frame.strides(len(self.views), turned)
        self.chunked_lengths.append((self.frame.rows if turned else self.frame.columns).size)

    def add_result(self, plan: Plan, direction: int, turned: bool, keep_matrices: bool) -> None:
        side = "turned" if turned else "straight"
        self.axes[side], self.has_offset = -plan.axis, plan.scheme.has_offset
        self.extents[turned] = Extent.of(*self.extents[turned][:2], plan.grid, keep_matrices)
        self.chunked_lengths.append(self.extents[turned].length)
        for name in FIELD_NAMES:
            if (operand := ops.Quantize.field_name(name, direction)) in self.slots:
                self.slots[operand] = f"{side}_{name}"

    def chunk_width(self, scheme: Scheme) -> int:
        """A chunk lies within one block, and its codes fill whole words."""
        block = scheme.block_columns or 0
        if block % 16:
            return 8
        if 8 * scheme.element.bits % 32 or (self.is_tiled and scheme.is_square):
            return 16
        if self._is_small() and block >= 128 and not self.is_tiled:
            return 8  # Latency is all that counts, and two narrow chunks of a block load sooner.
        # Wide chunks of restored values fill whole sectors only if they are aligned.
        fills_sectors = self._widest_item() == 2 and self._is_aligned(16, self.views.values())
        return 16 if "restored" not in self.views or fills_sectors else 8

    def walk_rows(self, stage: str, width: int, group: int, whole_blocks: bool = False) -> Walk:
        usual = "measure" if stage == "measure" else "convert"
        share = SHARES["small" if self._is_small() else usual]
        share = share._replace(values=share.values * 2 // self._widest_item())
        # Only a walk that writes scales has work in their padding.
        extent = self.extents[0] if stage == "quantize" else Extent(*self.extents[0][:2])
        return geometry.walk_rows(self.frame.matrices, extent, width, share, group, whole_blocks)

    def walk_tiles(self, team: int = 1, span: int = TILE) -> Walk:
        """`span` is how much of a tile is used along a side's blocks."""
        rows, columns = (span if self.axes[side] else TILE for side in ("turned", "straight"))
        return geometry.walk_tiles(self.frame.matrices, self.extents[0], team, rows, columns)

    def _is_small(self) -> bool:
        return self.frame.size < SMALL_ARRAY

    def _is_aligned(self, width: int, views: Iterable[tuple[str, Shape]]) -> bool:
        return (
            self.aligned
            and all(length % width == 0 for length in self.chunked_lengths)
            and all(geometry.is_aligned(strides, dtype) for dtype, strides in views)
        )

    def _widest_item(self) -> int:
        return max((dtypes.itemsize(dtype) for dtype, _ in self.views.values()), default=2)

    def launch(
        self,
        stage: str,
        walk: Walk,
        width: int,
        operands: Sequence[str],
        constants: dict[str, Any],
        rule: str | None = None,
    ) -> Launch:
        views = {name: view for name, view in self.views.items() if name in operands}
        strides = [strides for _, strides in views.values()] or [self.frame.strides(0, False)]
        aligned = self._is_aligned(width, views.values())
        constants = {
            "THREADS": walk.threads,
            # As many tiles on a multiprocessor as leave each enough registers.
            "RESIDENT_BLOCKS": 2 if self._widest_item() > 2 else 4 if aligned else 3,
            "WIDTH": width,
            "ALIGNED": aligned,
            "INPUT": dtype_constant(views["x"][0] if "x" in views else None),
            "OUTPUT": dtype_constant(views["restored"][0] if "restored" in views else None),
            "BATCH_DIMS": len(self.frame.batch),
            "VIEWS": len(strides),
            "SIDES": len(self.extents),
            "STRAIGHT_AXIS": self.axes["straight"],
            "TURNED_AXIS": self.axes["turned"],
            "HAS_OFFSET": self.has_offset,
            "STACKED": self.tensors > 1,
            "GROUP": 0,
            "LONG_BLOCKS": False,
            **walk.constants,
            **constants,
        }
        name = f"{stage}_{'tiles' if self.is_tiled else 'rows'}"
        wide = geometry.needs_wide_indices(self.frame, strides, self.extents, constants["GROUP"])
        kernel = Kernel.define(name, [self.slots[each] for each in operands], constants, rule, wide)
        known = (*self.operation.operands, "statistics")
        packed = geometry.pack_job(self.frame, walk, strides, self.extents, self.tensors)
        return Launch(kernel, walk.blocks, walk.threads, tuple(map(known.index, operands)), packed)
