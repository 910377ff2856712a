"""Calls from several threads, each on its own stream."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import reference
from checks import assert_follows_formulas, assert_same_values
from samples import sample

import lowprec as lp

THREADS = 8


def own_stream(backend):
    if not backend.on_gpu:
        return contextlib.nullcontext()
    import cupy

    return cupy.cuda.Stream(non_blocking=True)


def test_threads_and_streams_at_once(backend):
    start = threading.Barrier(THREADS, timeout=120)

    def work(number):
        # The threads race to first use of each kernel, and their tensor-wide statistics differ.
        x = sample((301, 151), seed=number) * 10.0**number
        start.wait()
        with own_stream(backend):
            array = backend.array(x)
            names = ["fp8-e5m2-pow2", "nvfp4", "int8-g40"] * (10 if backend.on_gpu else 1)
            results = [lp.quantize(array, name) for name in names]
            results += lp.quantize_many([array, array], "nvfp4")
            restored = results[1].dequantize()
            for q in results:
                assert_follows_formulas(q, x)
            assert_same_values(restored, reference.round_trip(x, "nvfp4"))

    with ThreadPoolExecutor(THREADS) as pool:
        list(pool.map(work, range(THREADS)))
