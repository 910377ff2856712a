"""What planning may know of the GPU that a kernel is for."""

from typing import NamedTuple

RESERVED_BYTES = 1024  # Of shared memory, which the driver keeps for each thread block.


def capability_of(architecture: str) -> int:
    return int(architecture.partition("_")[2].rstrip("af"))


class Gpu(NamedTuple):
    architecture: str = "sm_75"  # As it is compiled for.
    multiprocessors: int = 1
    shared_bytes: int = 48 << 10  # The most that a thread block can have.

    @property
    def capability(self) -> int:
        return capability_of(self.architecture)

    @property
    def starts_early(self) -> bool:
        """Whether a kernel can start before the one in front of it ends, and wait for that."""
        return self.capability >= 90

    @property
    def has_warpgroups(self) -> bool:
        """Whether it has Hopper's `wgmma`, which later GPUs lack. Only then are clusters used."""
        return self.architecture.endswith("_90a")

    def resident_blocks(self, shared_bytes: int) -> int:
        return (self.shared_bytes + RESERVED_BYTES) // (shared_bytes + RESERVED_BYTES)

    def shared_bytes_of_one_in(self, blocks: int) -> int:
        """The most that each of so many thread blocks can have on a multiprocessor."""
        return ((self.shared_bytes + RESERVED_BYTES) // blocks - RESERVED_BYTES) // 128 * 128

    def shared_bytes_to_admit(self, blocks: int) -> int:
        """The shared memory with which at most `blocks` thread blocks fit on a multiprocessor."""
        return self.shared_bytes_of_one_in(blocks + 1) + 128


ANY_GPU = Gpu()
