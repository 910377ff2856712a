"""A pass over a tensor: how its threads walk, and the constants that its kernel has."""

from collections.abc import Sequence
from typing import NamedTuple

from lowprec.core import dtypes, hadamard
from lowprec.core import operations as ops
from lowprec.core.fusion import ACTIVATIONS, Fusion
from lowprec.core.layout import FIELD_NAMES, ceil_div
from lowprec.core.operands import field_operand
from lowprec.core.scheme import Scheme
from lowprec.kernels.planning.geometry import Framing, Traits
from lowprec.kernels.planning.source import SIDES, SLOT_OF, Kernel
from lowprec.kernels.planning.text import Constants, dtype_constant
from lowprec.kernels.planning.walks import THREADS, RowWalk, TileWalk, team_for

# 16-bit values for each thread, and threads in each block, as measured on an H100 and an H200.
WORKLOADS = {
    "measure": (64, THREADS),
    "convert": (16, THREADS),
    "convert narrow": (32, 128),  # With fewer bytes to move, each thread's set-up would show.
    "convert two levels": (64, 128),  # Each thread also works out the global scale.
    "small": (16, 128),
    "search": (64, 128),  # Much of a candidate's cost is for each thread, not for each value.
    "measure gated": (32, THREADS),
    "convert gated": (16, THREADS),
    "norm": (32, 512),  # A thread block is as large as its row needs, up to this.
}
MAP_BYTES = 128  # Of the driver's CUtensorMap.
_SHORTEST_STRETCH = 64  # Values that a team loads side by side. Fewer would scatter its accesses.
# Of a multiprocessor. The last two are the least that any GPU admits.
_REGISTERS, _MOST_RESIDENT_THREADS, _MOST_RESIDENT_BLOCKS = 1 << 16, 1024, 16
_RESIDENT_FUSED_TILES = 2  # A second array takes registers.
_SPARE_REGISTERS = 32  # For each thread of a norm, beside the values of two arrays.


class Pass(NamedTuple):
    """One kernel's trip over a tensor."""

    kernel: Kernel
    operands: tuple[str, ...]
    walk: RowWalk | TileWalk | None = None  # Only passes with a walk can share a launch.
    threads: int = THREADS
    starts_early: bool = False  # From sm_90, before the kernel in front ends; it waits for that.
    cluster: int = 1  # Thread blocks in a cluster. More than one needs `starts_early`.


class TensorMap(NamedTuple):
    """An operand as lines of bytes, and the box of them that a tensor copy takes."""

    operand: str
    line_bytes: int
    lines: int
    pitch: int
    box_bytes: int
    box_lines: int


class Launch(NamedTuple):
    """A pass with the sizes of one tensor."""

    step: Pass
    blocks: int
    sizes: bytes  # The arguments after the operands.
    shared_bytes: int = 0
    maps: tuple[TensorMap | None, ...] = ()  # They follow the sizes. None leaves one unused.


class PassBuilder:
    """Chooses walks and defines kernels for one operation, on arrays with the given traits."""

    def __init__(self, operation: ops.Operation, traits: Traits) -> None:
        self.operation, self.traits = operation, traits
        self.plans = operation.plans((0, 0))  # No size changes a layout.
        self.dtypes = operation.value_dtypes
        moved = [self.dtypes[name] for name in ("x", "restored") if name in self.dtypes]
        self.itemsize = max(map(dtypes.itemsize, moved), default=2)
        self.fusion = operation.fusion if isinstance(operation, ops.Quantize) else None
        self.searches = isinstance(operation, ops.Quantize) and operation.search
        self.is_stochastic = "tensor_index" in operation.operands
        scheme = self.plans[0].scheme if self.plans else operation  # A `Rotate` has no plans.
        self.hadamard = getattr(scheme, "hadamard", 0)
        self.axes = dict.fromkeys(SIDES, 0)
        self.slots: dict[str, str] = {}
        for direction, plan in enumerate(self.plans):
            turned = traits.loads_turned != bool(direction)
            self.axes[SIDES[turned]] = -plan.axis
            for name in FIELD_NAMES:
                self.slots[field_operand(name, direction)] = SLOT_OF[field_operand(name, turned)]

    def chunk_width(self, scheme: Scheme) -> int:
        """The values in a chunk, which lies in one block and fills whole words if it can."""
        block, traits = scheme.block_columns or 0, self.traits
        if block % 16:
            return 8
        if 8 * scheme.element.bits % 32 or self.hadamard or (traits.is_tiled and scheme.is_square):
            return 16
        if traits.is_small and block >= 128 and not traits.is_tiled:
            return 8  # Latency is all that counts, and two narrow chunks of a block load sooner.
        # Wide chunks of restored values fill whole sectors only if they are aligned.
        fills_sectors = self.itemsize == 2 and traits.aligned_width == 16
        return 16 if "restored" not in self.dtypes or fills_sectors else 8

    def _workload(self, stage: str) -> str:
        """The key in WORKLOADS."""
        if self.traits.is_small:
            return "small"
        if self.searches and stage != "measure":
            return "search"
        usual = "measure" if stage == "measure" else "convert"
        if "up" in self.dtypes:
            return f"{usual} gated"
        only_packs = stage == "quantize" and not (self.fusion or self.is_stochastic)
        if not only_packs or "restored" in self.dtypes or self.traits.aligned_width < 16:
            return usual
        scheme = self.plans[0].scheme
        if scheme.has_global_scale and not self.hadamard:
            return "convert two levels"
        return "convert narrow" if scheme.element.bits < 8 else usual

    def _stretch(self, stage: str, width: int) -> int:
        if self.searches:  # Arithmetic bounds it, however its accesses fall.
            return 0
        stores_by_eights = stage == "quantize" and width * self.plans[0].scheme.element.bits % 32
        return 8 * width if stores_by_eights else _SHORTEST_STRETCH

    def walk_rows(self, stage: str, width: int, group: int, whole_blocks: bool = False) -> RowWalk:
        values, threads = WORKLOADS[self._workload(stage)]
        wanted = max(values * 2 // self.itemsize // width, 1)
        chunks = max(ceil_div(group or self.traits.length, width), 1)
        shared = min(self.hadamard, group or self.hadamard)  # Of a rotated run, by one team.
        team, each = team_for(
            chunks, wanted, width, whole_blocks, shared // width, self._stretch(stage, width)
        )
        spans = 1 if self.searches else max(wanted // each, 1)
        sizes = max(threads, team), team, each, spans, width, group
        return RowWalk(*sizes, stage == "quantize", self.hadamard // shared if shared else 1)

    def _resident_blocks(self, walk: RowWalk | TileWalk, aligned: bool) -> int:
        """The thread blocks that share a multiprocessor's registers; 0 lets the compiler say."""
        if isinstance(walk, TileWalk):
            resident = 2 if self.itemsize > 2 else 4 if aligned else 3
            if self.fusion and not self.fusion.gathers:
                resident = min(resident, _RESIDENT_FUSED_TILES)
            resident -= len(self.plans) * bool(self.hadamard) + 2 * self.searches
            return max(resident - (self.is_stochastic and "restored" in self.dtypes), 1)
        if not walk.row_team or not aligned:
            return 0
        # A norm waits for its whole row, so other rows must be there to keep memory busy.
        words = walk.spans * walk.chunks * walk.width * self.itemsize // 4
        threads = min(_REGISTERS // (2 * words + _SPARE_REGISTERS), _MOST_RESIDENT_THREADS)
        return max(min(threads // walk.threads, _MOST_RESIDENT_BLOCKS), 1)

    def define(
        self,
        stage: str,
        walk: RowWalk | TileWalk,
        width: int,
        operands: Sequence[str],
        constants: Constants,
        rule: str | None = None,
    ) -> Pass:
        """The pass of a row or tile kernel. `constants` add to the common ones, or replace them."""
        traits, fusion = self.traits, self.fusion or Fusion("silu")
        aligned = traits.aligned_width >= width
        constants = {
            "THREADS": walk.threads,
            "RESIDENT_BLOCKS": self._resident_blocks(walk, aligned),
            "WIDTH": width,
            "ALIGNED": aligned,
            "INPUT": dtype_constant(self.dtypes.get("x")),
            "OUTPUT": dtype_constant(self.dtypes.get("restored")),
            "BATCH_DIMS": traits.batch_dims,
            "VIEWS": len(traits.turned),
            "SIDES": 1 + traits.is_tiled,
            "STRAIGHT_AXIS": self.axes["straight"],
            "TURNED_AXIS": self.axes["turned"],
            "HAS_OFFSET": any(plan.scheme.has_offset for plan in self.plans),
            "STACKED": traits.is_stacked,
            "GROUP": 0,
            "LONG_BLOCKS": False,
            "HADAMARD": self.hadamard,
            "NORM": (self.hadamard or 1) ** -0.5,
            "SIGNS_WITHIN_16": hadamard.SIGNS_WITHIN_16,
            "SIGNS_OF_SIXTEENS": hadamard.SIGNS_OF_SIXTEENS,
            "ROW_TEAM": 0,
            "ACTIVATION": fusion.name.upper() if fusion.name in ACTIVATIONS else "SILU",
            "PICK_COUNT": 1,
            "NORM_EPSILON": fusion.eps,
            "WEIGHT_DTYPE": dtype_constant(self.dtypes.get("weight")),
            **walk.constants,
            **constants,
        }
        kernel = Kernel.define(
            f"{stage}_{'tiles' if traits.is_tiled else 'rows'}",
            [self.slots.get(name, name) for name in operands],
            self.operation.given,
            Framing.size_count(traits),
            constants,
            rule,
            traits.is_wide,
        )
        # Tiles fall short of a copy, so a hidden launch shows. Small calls are bound by the host.
        starts_early = traits.is_tiled and not traits.is_small
        return Pass(kernel, tuple(operands), walk, walk.threads, starts_early)
