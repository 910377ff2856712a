"""How threads walk over a batch of matrices. A walk is chosen once; its grid follows the sizes."""

from typing import NamedTuple

from lowprec.core.layout import ceil_div, round_up

THREADS = 256
TILE = 128
MOST_VALUES_PER_THREAD = 64
LONGEST_ROW_BLOCK = THREADS * MOST_VALUES_PER_THREAD  # Longer ones need a statistics pass.
_MOST_LANES_TO_SHARE = 64  # Rows that take no more threads than this share a thread block.


# These are made for each new size, and a plain tuple takes a tenth of the time of a named one.
# A matrix whose blocks run along its rows: rows, length, groups, padded rows and padded groups.
Extent = tuple[int, int, int, int, int]
# A count of thread blocks, then the divisors by which each finds its place: across, down, segments.
Grid = tuple[int, int, int, int]


class RowWalk(NamedTuple):
    """A `team` of threads takes `spans` spans of a row, and each thread `chunks` chunks of a span.

    A chunk has `width` values. A span stays within a block of `group` values, or a row for 0.
    """

    threads: int
    team: int
    chunks: int
    spans: int
    width: int
    group: int
    covers_padding: bool  # Only a walk that writes scales has work there.
    teams_per_run: int = 1  # A rotated run may take in several blocks.
    loops: bool = False  # Whether one team takes all of a block, however long.
    row_team: int = 0  # If not 0, this many neighbouring threads hold a whole row.
    rounds: int = 1  # A thread block does the work of this many, one after another.

    @property
    def constants(self) -> dict[str, int]:
        sizes = {"TEAM": self.team, "CHUNKS": self.chunks, "SPANS": self.spans}
        sizes["ROUNDS"] = self.rounds
        return sizes | {"SPAN_PER_GROUP": self.group > 0, "ROW_TEAM": self.row_team}

    def grid(self, matrices: int, extent: Extent) -> Grid:
        threads, team, chunks, spans, width, group, covers_padding, teams_per_run = self[:8]
        rows, length, _, padded_rows, _ = extent
        segments = 1 if self.loops else ceil_div(group or length, team * chunks * width) or 1
        across = (ceil_div(length, group) or 1 if group else 1) * segments
        across += -across % (self.row_team * spans // team or teams_per_run)
        down = max(rows, padded_rows * covers_padding, 1)
        blocks = ceil_div(matrices * down * across, self.rounds * spans * threads // team)
        return blocks or 1, across, down, segments

    def holding_rows(self, length: int, wanted: int, most_threads: int) -> "RowWalk | None":
        """The same teams with whole rows in a thread block, and about `wanted` values a thread."""
        across = self.grid(1, (1, length, 0, 0, 0))[1]
        lanes, each = across * self.team, self.chunks * self.width
        if lanes <= _MOST_LANES_TO_SHARE:
            return self._replace(spans=1, row_team=1 << (lanes - 1).bit_length())
        spans = max(min(wanted // each, across), ceil_div(lanes, most_threads))
        threads = round_up(ceil_div(lanes, spans), max(self.team, 32))
        if spans * each > MOST_VALUES_PER_THREAD:
            return None
        return self._replace(threads=threads, spans=spans, row_team=threads)


class TileWalk(NamedTuple):
    """A thread block takes one tile, and a `team` of threads each block in it."""

    team: int = 1
    rows: int = TILE  # How much of a tile is used: a whole number of blocks.
    columns: int = TILE
    threads: int = THREADS

    @property
    def constants(self) -> dict[str, int]:
        return {"TEAM": self.team, "TILE_ROWS": self.rows, "TILE_COLUMNS": self.columns}

    def grid(self, matrices: int, extent: Extent) -> Grid:
        rows, length, *_ = extent
        across, down = ceil_div(length, self.columns) or 1, ceil_div(rows, self.rows) or 1
        return matrices * down * across or 1, across, down, 1


def team_for(
    chunks: int, wanted: int, width: int, whole_blocks: bool, least: int, stretch: int
) -> tuple[int, int]:
    """The threads in a team, `least` or more, and the chunks for each, near to `wanted`.

    It leaves the fewest lanes idle, and then prefers teams that load `stretch` values side by side.
    """
    if not whole_blocks and chunks > 32 * wanted:
        return 32, wanted
    choices = []
    for each in range(1, MOST_VALUES_PER_THREAD // width + 1):
        team = max(1 << (ceil_div(chunks, each) - 1).bit_length(), least)
        if team <= (THREADS if whole_blocks else 32):
            is_scattered = each > 1 and team * width < stretch
            choices.append((team * each, is_scattered, abs(each - wanted), team, each))
    return min(choices)[-2:]
