"""The way from a public function to the launch, against a stand-in for CuPy."""

import struct
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from stand_in import Array, Memset

import lowprec as lp
from lowprec import fused
from lowprec.kernels.planning import source
from lowprec.kernels.runtime import launcher


def array(*shape, shift=0, device=0):
    flat = np.empty(int(np.prod(shape)) + shift, "bfloat16")
    return Array(flat[shift:].reshape(shape), device)


def test_each_array_and_number_reaches_its_slot(stand_in):
    x = array(64, 256)
    row, column = lp.quantize_both(x, "nvfp4", amax=2.0, rounding="stochastic", seed=2**64 - 1)
    (launched,) = stand_in.events
    fields = {
        f"{side}_{name.upper()}": getattr(q, name).data.ptr
        for side, q in (("STRAIGHT", row), ("TURNED", column))
        for name in ("data", "scale", "global_scale")
    }
    numbers = {"AMAX_BITS": 0x40000000, "SEED": 2**64 - 1, "TENSOR_INDEX": 0}
    assert launched.jobs == [{"X": x.data.ptr, **fields, **numbers}]
    assert (launched.name, launched.blocks, launched.stream) == ("quantize_tiles", 2, 5)


def test_a_repeated_call_has_the_new_addresses_and_stream(stand_in):
    results = [lp.quantize(array(8, 256), "mxfp8")]
    stand_in.stream, x = 9, array(8, 256)
    results.append(lp.quantize(x, "mxfp8"))
    first, second = stand_in.events
    assert (second.stream, second.jobs[0]["X"]) == (9, x.data.ptr)
    assert [e.jobs[0]["STRAIGHT_DATA"] for e in (first, second)] == [
        q.data.data.ptr for q in results
    ]


def test_a_call_on_the_same_arrays_sends_their_addresses_again(stand_in):
    x, other = array(8, 256), array(8, 256, shift=1)
    outs = [lp.quantize(x, name) for name in ("mxfp8", "fp8")]
    stand_in.events.clear()
    for out in outs * 2:
        lp.quantize(x, out.format, out=out)
    first, again = stand_in.events[:4], stand_in.events[4:]
    assert again[0] == first[0] and list(map(type, again)) == list(map(type, first))
    assert again[2].jobs[0]["STATISTICS"] == again[1].address
    lp.quantize(other, "mxfp8", out=outs[0])
    assert stand_in.events[-1].jobs == [first[0].jobs[0] | {"X": other.data.ptr}]


def test_a_call_on_the_same_arrays_follows_its_scratch(stand_in, kernel_patch):
    x = array(8, 256)
    out, addresses = lp.quantize(x, "fp8"), [4096, 4096, 8192, 8192, 4096]
    scratches = ((address, None) for address in addresses)
    kernel_patch.setattr(lp.interop.framework_named("cupy"), "scratch", lambda *_: next(scratches))
    for address in addresses:
        stand_in.events.clear()
        lp.quantize(x, "fp8", out=out)
        memset, *launches = stand_in.events
        assert [memset.address, *(each.jobs[0]["STATISTICS"] for each in launches)] == [address] * 3


def test_statistics_are_cleared_and_measured_first(stand_in):
    lp.quantize_many([array(8, 256), array(8, 256), array(2, 20000)], ["fp8", "nvfp4", "fp8-row"])
    memset, *launches = stand_in.events
    stages = [launched.name.partition("_")[0] for launched in launches]
    assert stages == ["measure"] * 2 + ["quantize"] * 3
    for part in (launches[:2], launches[2:]):
        places = [job["STATISTICS"] - memset.address for each in part for job in each.jobs]
        assert (places, memset.nbytes) == ([0, 4, 8], 16)

    stand_in.events.clear()
    result = lp.amax(array(8, 256))
    assert stand_in.events[0] == Memset(result.data.ptr, 4, 5)


def test_a_norm_that_needs_its_own_pass_hands_over_its_sum_and_factors(stand_in):
    x, residual, weight = array(64, 256), array(64, 256), array(256)
    _, summed = fused.rms_norm(x, weight, "nvfp4", residual=residual, both=True)
    memset, *launches = stand_in.events
    assert [each.name for each in launches] == ["factor_rows", "measure_tiles", "quantize_tiles"]
    (first,), *others = (each.jobs for each in launches)
    end = memset.address + memset.nbytes
    terms = {"X": x.data.ptr, "RESIDUAL": residual.data.ptr}
    assert first == {**terms, "SUMMED": summed.data.ptr, "ROW_FACTORS": end}
    for (job,) in others:
        assert (job["X"], job["ROW_FACTORS"]) == (summed.data.ptr, end)
        assert memset.address == job["STATISTICS"] < end - 4 * 64


@pytest.mark.parametrize(("driver", "counts"), [(13000, [128, 2]), (12000, [8] * 16 + [2])])
def test_alike_tensors_share_launches(stand_in, kernel_patch, driver, counts):
    kernel_patch.setattr(launcher, "driver_version", lambda: driver)
    xs = [array(8 * (1 + index % 3), 256) for index in range(130)]
    results = lp.quantize_many(xs, "mxfp8")
    assert [len(launched.jobs) for launched in stand_in.events] == counts
    jobs = [job for launched in stand_in.events for job in launched.jobs]
    assert [job["X"] for job in jobs] == [x.data.ptr for x in xs]
    assert [job["STRAIGHT_SCALE"] for job in jobs] == [q.scale.data.ptr for q in results]
    assert stand_in.events[0].first_blocks[:5] == [0, 1, 3, 6, 7]
    assert sum(launched.blocks for launched in stand_in.events) == sum(x.shape[0] // 8 for x in xs)


def test_alignment_is_read_at_each_call(stand_in):
    for shift in (0, 1, 0):
        lp.quantize(array(8, 256, shift=shift), "mxfp8")
    lp.quantize_many([array(8, 256), array(8, 256, shift=1)], "mxfp8")
    aligned = [launched.constants["ALIGNED"] for launched in stand_in.events]
    assert aligned == ["true", "false", "true", "true", "false"]


@pytest.mark.parametrize("format", ["fp8-1x128", "fp8", "fp8-row", "nvfp4"])
def test_a_new_row_count_seldom_needs_a_new_kernel(stand_in, kernel_patch, format):
    def step(rows):
        x = array(rows, 4096)
        lp.quantize(x, format).dequantize()
        lp.quantize_both(x, format, scale_layout="gemm")
        lp.fake_quantize(x, format)

    step(256), step(264), step(257)
    loaded = len(stand_in.sources)
    kernel_patch.setattr(source.Kernel, "define", None)  # Nor is one chosen again.
    for rows in range(129, 1000, 7):
        step(rows)
    assert len(stand_in.sources) == loaded


def test_work_runs_on_the_arrays_gpu(stand_in):
    on_each = [array(8, 256, device=device) for device in (1, 0, 1)]
    results = lp.quantize_many(on_each, "mxfp8")
    assert [q.data.data.device_id for q in results] == [1, 0, 1]
    assert [(e.device, e.stream, len(e.jobs)) for e in stand_in.events] == [(1, 6, 2), (0, 5, 1)]
    assert stand_in.cuda.runtime.getDevice() == 0


def test_an_export_selects_the_arrays_gpu(stand_in, kernel_patch):
    pytest.importorskip("jax")
    jax, current = lp.interop.framework_named("jax"), stand_in.cuda.runtime.getDevice
    kernel_patch.setattr(jax, "check_device", lambda device: None)
    kernel_patch.setattr(jax, "from_dlpack", lambda producer: current())
    kernel_patch.setattr(jax, "shares", lambda *_: True)
    assert lp.quantize(array(8, 256, device=1), "mxfp8").to("jax").data == 1
    assert current() == 0


def test_a_cast_reads_the_draw_and_not_the_state(stand_in):
    x = array(8, 256)
    random = lp.RandomState(1, like=x)
    lp.quantize_many([x, x], "mxfp8", rounding="stochastic", seed=random)
    draw, cast = stand_in.events
    assert draw.jobs[0]["RANDOM_STATE"] == random._arrays[0].data.ptr
    found = draw.jobs[0]["DRAW"]
    assert [(job["DRAW"], job["TENSOR_INDEX"]) for job in cast.jobs] == [(found, 0), (found, 1)]


def test_threads_keep_their_parameters_apart(stand_in):
    xs = [array(8, 256) for _ in range(400)]
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(4) as pool:
            results = list(pool.map(lambda x: lp.quantize(x, "mxfp8"), xs))
    finally:
        sys.setswitchinterval(interval)
    launched = {(e.jobs[0]["X"], e.jobs[0]["STRAIGHT_DATA"]) for e in stand_in.events}
    assert launched == {(x.data.ptr, q.data.data.ptr) for x, q in zip(xs, results, strict=True)}


@pytest.mark.parametrize(
    ("architecture", "rows", "attributes"),
    [("sm_90a", 1024, {6: 1}), ("sm_90a", 64, {}), ("compute_89", 1024, {})],
)
def test_large_tiles_start_early_where_they_can_wait(
    stand_in, monkeypatch, architecture, rows, attributes
):
    monkeypatch.setenv("LOWPREC_ARCH", architecture)
    lp.quantize_both(array(rows, 1024), "mxfp8")
    assert [launched.attributes for launched in stand_in.events] == [attributes]


def test_a_product_is_one_launch_that_may_start_early(stand_in):
    x, q = array(64, 4096), lp.empty((4096, 4096), "int4", like=array(1))
    bias = Array(np.empty(4096, np.float32))
    y = lp.matmul(x, q.T, bias=bias)
    (launched,) = stand_in.events
    arrays = {
        "X": x,
        "STRAIGHT_DATA": q.data,
        "STRAIGHT_SCALE": q.scale,
        "BIAS": bias,
        "PRODUCT": y,
    }
    assert launched.jobs == [{name: each.data.ptr for name, each in arrays.items()}]
    assert (launched.name, launched.blocks, launched.stream) == ("multiply_tiles", 128, 5)
    assert (launched.constants["SPLIT"], launched.attributes) == ("2", {4: 2, 6: 1})
    assert int(launched.constants["SHARED_BYTES"]) <= launched.shared_bytes <= 227 << 10


@pytest.mark.parametrize(
    ("architecture", "name"), [("sm_75", "multiply_plainly"), ("sm_80", "multiply_tiles")]
)
def test_older_gpus_multiply_with_what_they_have(stand_in, monkeypatch, architecture, name):
    monkeypatch.setenv("LOWPREC_ARCH", architecture)
    lp.matmul(array(64, 4096), lp.empty((4096, 4096), "int4", like=array(1)).T)
    (launched,) = stand_in.events
    assert (launched.name, launched.attributes) == (name, {})


def test_two_results_are_described_anew_wherever_they_lie(stand_in):
    for _ in range(2):
        a, b = (lp.empty((rows, 4096), "fp8-row", like=array(1)) for rows in (2048, 8192))
        y = lp.matmul(a, b.T, bias=Array(np.empty(8192, np.float32)))
        launched = stand_in.events.pop()
        assert (launched.name, launched.blocks, stand_in.events) == ("multiply_results", 132, [])
        assert launched.jobs[0]["PRODUCT"] == y.data.ptr
        end = int(launched.constants["ARGUMENT_BYTES"])
        tall, wide = struct.iter_unpack("3Q2I96x", launched.parameters[end - 256 : end])
        assert (tall[:4], wide[:4]) == (
            (a.data.data.ptr, 4096, 2048, 128),
            (b.data.data.ptr, 4096, 8192, 128),
        )
