"""Calls from several threads and streams, and how the CPU divides work among its own."""

import contextlib
import math
import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import reference
from backends import host
from checks import assert_follows_formulas, assert_same_values
from processes import run_python
from samples import sample

import lowprec as lp
from lowprec.cpu.reference.pieces import PIECE_VALUES, cut, whole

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


def test_one_random_state_gives_every_thread_its_own_noise(backend):
    x, random, start = sample((4, 64)), lp.RandomState(0), threading.Barrier(4, timeout=120)

    def work(_):
        with own_stream(backend):
            array = backend.array(x)
            start.wait()
            noise = {"rounding": "stochastic", "seed": random}
            results = [lp.quantize(array, "int4", **noise) for _ in range(100)]
            return [host(q.data).tobytes() for q in results]

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(4) as pool:
            distinct = {codes for part in pool.map(work, range(4)) for codes in part}
    finally:
        sys.setswitchinterval(interval)
    assert len(distinct) == random.state_dict()["calls"] == 400


def test_large_calls_work_while_python_exits():
    program = """
import atexit, threading, numpy as np, lowprec as lp
x = np.ones((2048, 4096), np.float32)
def work(when):
    print(when, lp.fake_quantize(x, "fp8").sum() == x.size)
atexit.register(work, "atexit")
threading.Thread(target=lambda: (threading.main_thread().join(), work("late"))).start()
"""
    assert run_python("-c", program).split() == ["late", "True", "atexit", "True"]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="it needs fork")
def test_a_forked_child_has_a_copy_of_a_random_state():
    program = """
import os, numpy as np, lowprec as lp
random = lp.RandomState(0)
child = os.fork()
if child:
    os.wait()
x = np.linspace(0, 1, 64)
print(lp.quantize(x, "int4", rounding="stochastic", seed=random).data.tobytes().hex())
"""
    from_child, from_parent = run_python("-c", program).split()
    assert from_child == from_parent


@pytest.mark.parametrize(
    ("shape", "unit", "widest"),
    [
        ((1, 1 << 24), (128, 128), PIECE_VALUES),
        ((1 << 16, 2, 128), (128, 128), PIECE_VALUES),
        ((2, 1 << 23), (1, 32), 256),
    ],
    ids=["one row", "low matrices", "transposed"],
)
def test_the_count_of_pieces_follows_the_values(shape, unit, widest):
    assert len(list(cut(whole(shape), unit, widest))) == math.prod(shape) // PIECE_VALUES
