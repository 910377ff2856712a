"""Calls from several threads and streams, and how the CPU divides work among its own."""

import contextlib
import math
import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import reference
from backends import host
from caches import forget_what_was_prepared
from checks import assert_follows_formulas, assert_same_values
from cpus import needs_compiler
from processes import run_python
from samples import sample

import lowprec as lp
from lowprec.cpu import threads
from lowprec.cpu.reference.pieces import PIECE_VALUES, cut, whole
from lowprec.cpu.simd import products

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


def every_kind_of_result(x):
    """Of an array that is large enough to be shared among threads."""
    q, a = lp.quantize(x, "nvfp4", rounding="stochastic", seed=3), lp.quantize(x[:40], "int8-row")
    asymmetric = lp.quantize(x, "int4-asym", search=True)
    sums = [x[:n] @ each.T for n in (1, 7, 40) for each in (q, asymmetric)]
    sums += [a @ q.T, a[:3] @ q.T, x.T[:1] @ q, x.T[:9] @ q]
    streamed = lp.quantize(x, "int4")
    sums += [x[:1] @ streamed.T, a[:1] @ streamed.T]
    arrays = q.data, q.scale, q.dequantize(), lp.fake_quantize(x, "fp8", axis=0), *sums
    return [host(each).tobytes() for each in arrays]


@needs_compiler
def test_the_count_of_threads_changes_no_byte(kernel_patch):
    x, outcomes = sample((700, 1100)), []
    for count in (1, 2, 5, 64):
        forget_what_was_prepared()
        for module in (threads, products):
            kernel_patch.setattr(module, "thread_count", lambda count=count: count)
        outcomes.append(every_kind_of_result(x))
    assert outcomes == outcomes[:1] * 4


@pytest.mark.parametrize(("asked", "count"), [("1", 1), ("1,4", 1), ("9999", 0), ("", 0), ("x", 0)])
def test_omp_num_threads_is_a_limit(monkeypatch, asked, count):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(6), raising=False)
    monkeypatch.setenv("OMP_NUM_THREADS", asked)
    assert threads.thread_count() == (count or 6)


@needs_compiler
def test_a_thread_that_flushes_subnormals_gets_the_same_bytes_and_keeps_its_mode():
    torch = pytest.importorskip("torch")
    x, least = sample((300, 500)) * np.float32(2.0**-130), np.float32(2.0**-140)
    wanted = every_kind_of_result(x)
    if not torch.set_flush_denormal(True):
        pytest.skip("this processor cannot flush")
    try:
        got, still_flushes = every_kind_of_result(x), (least + least).tobytes() == bytes(4)
    finally:
        torch.set_flush_denormal(False)
    assert got == wanted and still_flushes


@needs_compiler
def test_other_python_threads_run_during_a_call():
    x = sample((2048, 2048))
    out = lp.fake_quantize(x, "int4", search=True)
    out[...] = np.nan
    worker = threading.Thread(target=lambda: lp.fake_quantize(x, "int4", search=True, out=out))
    worker.start()
    was_half_done = False
    while worker.is_alive() and not was_half_done:
        was_half_done = not np.isnan(out[0, 0]) and np.isnan(out[-1, -1])
    worker.join()
    assert was_half_done


@pytest.mark.slow
@needs_compiler
@pytest.mark.parametrize("framework", ["numpy", "torch"])
def test_parent_and_child_keep_their_threads_after_a_fork(framework):
    pytest.importorskip(framework)
    program = f"""
import os, signal, numpy as np, {framework} as xp, lowprec as lp
os.environ["OMP_NUM_THREADS"] = "2"
getattr(xp, "set_num_threads", int)(2)
x = xp.asarray(np.random.default_rng(0).standard_normal((1024, 1024), np.float32))
def work():
    return float((lp.fake_quantize(x, "int4") * x).sum())
before = work()
for _ in range(5):
    work()
    if not os.fork():
        signal.alarm(60)
        os._exit(work() != before)
    print(os.wait()[1], work() == before)
"""
    assert run_python("-c", program).split() == ["0", "True"] * 5


@pytest.mark.slow
@needs_compiler
@pytest.mark.skipif(sys.platform != "linux", reason="it counts threads in /proc")
def test_tensors_use_pytorchs_threads_and_lowprecs_own_end():
    pytest.importorskip("torch")
    program = """
import os, time, torch, lowprec as lp
from lowprec.interop.numpy import NumPy
NumPy.host_threads = lambda _: (4, None)
def count():
    return len(os.listdir("/proc/self/task"))
x = torch.randn(1024, 1024)
lp.quantize(x, "int4")
torch.set_num_threads(3)
idle = count()
lp.quantize(x, "int4")
shared = count()
x.exp()
print(shared - idle, count() - shared)
lp.quantize(x.numpy(), "int4")
deadline = time.time() + 30
while count() > shared and time.time() < deadline:
    time.sleep(0.01)
print(count() - shared)
"""
    assert run_python("-c", program).split() == ["2", "0", "0"]
