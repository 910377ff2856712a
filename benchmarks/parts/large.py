"""16384 × 8192 bfloat16, and 128 tensors of 1024 × 1024."""

import functools
import importlib.util
from collections.abc import Callable, Iterator
from typing import Any

import cupy

import lowprec as lp
from parts import gpu
from parts.gpu import Job

SHAPE = (16384, 8192)
_INTEGERS = [f"{kind}-g{n}" for kind in ("int8", "int4") for n in (32, 128, 1024, 8192)]
_ROWWISE = [*_INTEGERS, "int8-asym", "int4-asym", "int4-deepspeed", "int4-asym-zp-bf16"]
_ROWWISE += ["fp8-1x128", "fp8-row", "fp8-128x128", "fp8", "mxfp8", "mxfp4", "nvfp4"]
_DECODED = [
    "int8",
    "int4",
    "int4-asym",
    "fp8",
    "fp8-1x128",
    "fp8-128x128",
    "mxfp8",
    "mxfp4",
    "nvfp4",
]
_SAMPLE = ["int4", "fp8-1x128", "mxfp8", "mxfp4"]

JOBS = [
    *(Job("quantize", name, 0.98) for name in _ROWWISE),
    Job("quantize", "fp8", 0.98, ("delayed",)),
    Job("quantize", "nvfp4", 0.98, ("amax",)),
    *(
        Job(function, name, 0.9)
        for function in ("quantize", "dequantize")
        for name in ("mxfp6", "mxfp6-e3m2")
    ),
    *(Job("dequantize", name, 0.95) for name in _DECODED),
    Job("both", "fp8-1x128", 0.93),
    Job("both", "fp8-128x128", 0.95),
    Job("both", "mxfp8", 0.93),
    *(Job("both", name, 0.93, ("cold",)) for name in ("fp8-1x128", "mxfp8")),
    *(Job("both", name, 0.75) for name in ("int4", "mxfp4")),
    Job("both", "nvfp4", 0.75, ("amax",)),
    *(Job("quantize", name, 0.9, ("columnwise",)) for name in (*_SAMPLE, "fp8-row")),
    *(Job("dequantize", name, 0.9, ("columnwise",)) for name in ("fp8-1x128", "mxfp4")),
    *(
        Job("quantize", name, None, ("gemm",))
        for name in ("fp8-1x128", "fp8-128x128", "mxfp8", "mxfp4")
    ),
    Job("quantize", "nvfp4", None, ("amax", "gemm")),
    *(Job("both", name, None, ("gemm",)) for name in ("fp8-1x128", "mxfp8")),
    *(Job("fake", name, 0.95) for name in (*_SAMPLE, "nvfp4")),
    *(Job("quantize", name, 0.7, ("stochastic",)) for name in _SAMPLE),
    Job("quantize", "nvfp4", 0.7, ("amax", "stochastic")),
    *(Job("fake", name, None, ("columnwise", "stochastic")) for name in ("int4", "mxfp8", "mxfp4")),
    *(
        Job(function, name, target, shape=(16384, length))
        for length, target in ((8200, 0.9), (8191, 0.5))
        for function in ("quantize", "dequantize")
        for name in _SAMPLE
    ),
    *(
        Job(function, "fp8-1x128", None, options, shape)
        for shape in ((16384, 8191), (16383, 8192))
        for function, options in (
            ("both", ()),
            ("quantize", ("columnwise",)),
            ("dequantize", ("columnwise",)),
        )
    ),
]
MANY = {"fp8 delayed both": 0.85, **dict.fromkeys((*_SAMPLE, "fp8-128x128", "nvfp4"), 0.9)}


def rows(wanted: Callable[[str], Any], with_peers: bool) -> Iterator[dict]:
    times: dict[str, float] = {}
    for job in JOBS:
        if wanted(str(job)):
            row = job.measure()
            times[str(job)] = row["us"]
            if "gemm" in job.options and (compact := times.get(str(job).replace(" gemm", ""))):
                adds = row["us"] / compact - 1
                row |= {"adds": adds, "target": "0.03", "met": adds <= 0.03}
            yield row
    yield from (_many(name) for name in MANY if wanted(f"many {name}"))
    if with_peers and importlib.util.find_spec("torch"):
        from parts import peers

        yield from peers.gpu_rows(SHAPE, wanted)


def _many(name: str) -> dict:
    host, (whole,) = gpu.inputs(SHAPE, "bfloat16")
    host, xs = (
        host.reshape(128, 1024, 1024),
        [whole.reshape(128, 1024, 1024)[i] for i in range(128)],
    )
    format, both = name.split()[0], "both" in name

    def new_format(like: Any) -> Any:
        return lp.DelayedScaling(format, like=like) if "delayed" in name else format

    formats = [new_format(x) for x in xs]
    results = lp.quantize_many(xs, formats, both=both)
    for index in (0, -1):
        expected = lp.fake_quantize(host[index], new_format(host))
        for half in results[index] if both else [results[index]]:
            gpu.expect_equal(name, half.dequantize().get(), expected)
    for scaling in formats if "delayed" in name else ():
        scaling.update()

    call = functools.partial(lp.quantize_many, xs, formats, both=both, out=results)
    eager = gpu.microseconds([call], head_start=False)
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        call()
        time = gpu.microseconds([stream.end_capture().launch])
    written = sum(half.nbytes for result in results for half in (result if both else [result]))
    moved = Job("quantize", format, None, tuple(name.split())).reads * host.nbytes + written
    speed = gpu.copy_speed(SHAPE, "bfloat16")
    return gpu.figures(f"many {name}", time, moved, speed, MANY[name]) | {"eager us": eager}
