"""The neighbours of the large jobs: other dtypes, shapes and group sizes."""

from collections.abc import Callable, Iterator
from typing import Any

from parts.gpu import Job

FLOOR = 0.8
_GROUPS = ["g16", "g32", "g64", "g96", "g512", "g4096", "row"]
_FORMATS = ["fp8", "fp8-1x128", "fp8-128x128", "mxfp8", "mxfp4", "nvfp4"]
_SHAPES = [(4096, 7168), (131072, 128), (128, 131072), (64, 2048, 1408)]
_INPUTS = [
    *({"dtype": dtype} for dtype in ("bfloat16", "float16", "float32")),
    *({"shape": shape} for shape in _SHAPES),
]


def _jobs(**given: Any) -> Iterator[Job]:
    for name in (*_FORMATS, *(f"{kind}-{group}" for kind in ("int8", "int4") for group in _GROUPS)):
        yield Job("quantize", name, FLOOR, **given)
    for name in ("fp8-1x128", "mxfp4", "int4-g16", "int8-g96", "int4-row"):
        yield Job("dequantize", name, FLOOR, **given)
    for name in ("fp8-1x128", "mxfp8"):
        yield Job("both", name, FLOOR, **given)
    yield Job("quantize", "fp8-1x128", FLOOR, ("columnwise",), **given)
    yield Job("fake", "mxfp4", FLOOR, **given)


def rows(wanted: Callable[[str], Any], with_peers: bool) -> Iterator[dict]:
    return (job.measure() for given in _INPUTS for job in _jobs(**given) if wanted(str(job)))
