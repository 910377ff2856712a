"""How many threads a call on the CPU may use, and whose."""

import os

# Their count, and the address of OpenMP's `GOMP_parallel` if they are to be that runtime's.
Threads = tuple[int, int | None]


def thread_count() -> int:
    """As many as the process's affinity and OMP_NUM_THREADS allow."""
    cores = (
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    )
    asked = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return min(int(asked), cores) if asked.isdecimal() and int(asked) else cores
