"""The jobs whose arithmetic shows on an H200, whose memory is 1.4 times as fast as an H100's."""

from collections.abc import Callable, Iterator
from typing import Any

from parts.gpu import Job

_ROWWISE = ("mxfp4", "mxfp6", "mxfp6-e3m2", "int4", "int4-asym", "nvfp4")
JOBS = [
    *(Job("quantize", name, 0.97) for name in _ROWWISE),
    Job("quantize", "nvfp4", None, ("amax",)),
    Job("quantize", "mxfp4", 0.88, ("columnwise",)),
    Job("both", "mxfp4", 0.75),
    Job("both", "int4", None),
    Job("both", "nvfp4", None, ("amax",)),
    *(Job("both", name, 0.92) for name in ("fp8-1x128", "fp8-128x128", "mxfp8", "int8")),
    *(Job("quantize", name, None) for name in ("fp8-1x128", "mxfp8")),
    *(Job("dequantize", name, None) for name in ("int4", "mxfp4", "nvfp4", "mxfp8")),
]


def rows(wanted: Callable[[str], Any], with_peers: bool) -> Iterator[dict]:
    return (job.measure() for job in JOBS if wanted(str(job)))
