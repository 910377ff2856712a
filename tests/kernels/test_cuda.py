"""Streams, graphs, devices and memory, through CuPy."""

import numpy as np
import pytest
from backends import CUPY, NUMPY, Recording, host, overwrite
from checks import Poisoned, assert_follows_formulas, assert_same_fields, assert_same_values, moved
from samples import sample

import lowprec as lp

pytestmark = pytest.mark.gpu


@pytest.fixture
def cupy():
    import cupy

    yield cupy
    cupy.cuda.Device().synchronize()


@pytest.mark.parametrize("name", ["fp8-1x128", "nvfp4"])
def test_runs_after_a_slow_write_on_a_side_stream(cupy, name):
    x = sample()
    source, target = cupy.asarray(x), cupy.asarray(np.zeros_like(x))
    lp.quantize(target, name).dequantize()  # Compiling later would give the write time to finish.
    ballast = cupy.empty(1 << 28, np.uint8)
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        for _ in range(200):
            ballast.data.memset_async(0, ballast.nbytes, stream)
        target.data.copy_from_device_async(source.data, source.nbytes, stream)
        q = lp.quantize(target, name)
    stream.synchronize()
    assert_follows_formulas(q, x)


@pytest.mark.parametrize("name", ["fp8", "fp8-1x128", "nvfp4"])
def test_a_graph_replays_on_changed_input(cupy, name):
    x, recording = cupy.asarray(sample()), Recording(cupy)

    def step():
        pair = lp.quantize_both(x, name)
        return pair, pair.dequantize(), lp.fake_quantize(x, name), lp.amax(x)

    step()
    with recording.capturing():
        pair, restored, fake, amax = step()
    for size in (100, 0.01):  # A smaller amax shows statistics left over from the last replay.
        values = sample(seed=1) * np.float32(size)
        overwrite(x, values)
        recording.replay()
        for half in pair:
            assert_follows_formulas(half, values)
        assert_same_values(restored, lp.fake_quantize(values, name))
        assert_same_values(fake, restored)
        assert host(amax) == np.abs(values).max()


@pytest.mark.parametrize("name", ["fp8", "fp8-1x128", "fp8-row"])
def test_tiles_wait_for_a_product_that_lets_them_start_early(cupy, name):
    x, recording = cupy.asarray(sample((64, 4096), "bfloat16")), Recording(cupy)
    weights = lp.quantize(cupy.asarray(sample((8192, 4096), "bfloat16")), "int4")
    y = lp.matmul(x, weights.T)
    wanted = lp.quantize_both(host(y), name)

    def step():
        y.data.memset_async(0, y.nbytes, cupy.cuda.get_current_stream())
        return lp.quantize_both(lp.matmul(x, weights.T, out=y), name)

    pairs = [step() for _ in range(3)]
    with recording.capturing():
        pairs.append(step())
    recording.replay()
    for pair in pairs:
        for half, wanted_half in zip(pair, wanted, strict=True):
            assert_same_fields(half, wanted_half)


class Training:
    """A step with delayed scaling, many tensors, noop and stochastic rounding."""

    SHAPES = ((128, 256), (0, 256), (160, 384))

    def __init__(self, backend):
        models = [np.zeros(shape, "bfloat16") for shape in self.SHAPES]
        self.xs, self.skip = [backend.array(x) for x in models], backend.array(np.False_)
        self.scalings = [lp.DelayedScaling(history=3, like=self.skip) for _ in models]
        self.random = lp.RandomState(11, like=self.skip)
        outputs = Poisoned(backend)
        self.weights = [outputs.like(lp.quantize_both(x, "fp8")) for x in models]
        self.gradient = outputs.like(lp.quantize(models[0], "nvfp4", scale_layout="gemm"))

    def feed(self, number):
        for x, shape in zip(self.xs, self.SHAPES, strict=True):
            overwrite(x, sample(shape, seed=number) * 3.0 ** (number % 3))
        overwrite(self.skip, number in (2, 3))

    def step(self):
        noise = {"rounding": "stochastic", "seed": self.random}
        lp.quantize_many(
            self.xs, self.scalings, both=True, out=self.weights, noop=self.skip, **noise
        )
        lp.quantize(self.xs[0], "nvfp4", scale_layout="gemm", out=self.gradient, **noise)
        for scaling in self.scalings:
            scaling.update()

    def assert_matches(self, other, label):
        for mine, theirs in zip(self._results(), other._results(), strict=True):
            assert_same_fields(mine, theirs, f"{label} {mine!r}")
        assert self._states() == other._states(), label

    def _results(self):
        return [self.gradient, *(half for pair in self.weights for half in pair)]

    def _states(self):
        return [state.state_dict() for state in (self.random, *self.scalings)]


def test_a_captured_training_step_matches_eager_steps(cupy):
    Training(CUPY).step()
    captured, eager, on_cpu = Training(CUPY), Training(CUPY), Training(NUMPY)
    recording = Recording(cupy)
    with recording.capturing():
        captured.step()
    for number in range(7):
        for training in (captured, eager, on_cpu):
            training.feed(number)
        recording.replay()
        eager.step()
        on_cpu.step()
        eager.assert_matches(on_cpu, f"eager step {number}")
        captured.assert_matches(on_cpu, f"replay {number}")


def test_a_graph_measures_whenever_its_state_has_no_scale(cupy):
    x, scaling, recording = cupy.asarray(sample()), lp.DelayedScaling(), Recording(cupy)
    first, q = scaling.state_dict(), lp.quantize(x, scaling)
    scaling.update()
    cupy.cuda.Device().synchronize()
    with recording.capturing():
        lp.quantize(x, scaling, out=q)
    delayed = host(q.scale)
    x *= 1e-6
    recording.replay()
    assert host(q.scale) == delayed
    scaling.load_state_dict(first)
    recording.replay()
    assert_same_fields(q, lp.quantize(x, "fp8"))


def test_each_replay_has_fresh_noise(cupy):
    values = np.full((129, 129), 1.125, np.float32)
    values[:, ::32] = 6
    x, recording = cupy.asarray(values), Recording(cupy)
    options = {"rounding": "stochastic", "seed": lp.RandomState(0, like=x)}
    y = lp.fake_quantize(x, "mxfp4", **options)
    with recording.capturing():
        lp.fake_quantize(x, "mxfp4", out=y, **options)
    rounded_up = []
    for _ in range(2):
        recording.replay()
        rounded_up.append(host(y)[values != 6] == 1.5)
    assert np.mean(rounded_up) == pytest.approx(1 / 4, abs=0.02)
    assert np.mean(rounded_up[0] & rounded_up[1]) == pytest.approx(1 / 16, abs=0.02)


def test_state_cannot_be_bound_during_capture(cupy):
    x, scaling, random = cupy.asarray(sample()), lp.DelayedScaling(), lp.RandomState(0)
    lp.amax(x)
    with Recording(cupy).capturing():
        lp.amax(x)
        with pytest.raises(RuntimeError, match=r"DelayedScaling .* graph capture.*like="):
            lp.quantize(x, scaling)
        with pytest.raises(RuntimeError, match=r"RandomState .* graph capture.*like="):
            lp.quantize(x, "fp8", rounding="stochastic", seed=random)
    assert lp.quantize(x, scaling).shape == x.shape


@pytest.mark.parametrize(
    ("call", "most"),
    [
        (lambda x: lp.quantize(x, "mxfp8", scale_layout="gemm"), 1),
        (lambda x: lp.quantize(x, "mxfp8", axis=-2), 1),
        (lambda x: lp.quantize(x.T, "mxfp8"), 1),
        (lambda x: lp.quantize_both(x, "fp8-1x128", scale_layout="gemm"), 1),
        (lambda x: lp.quantize(x, "nvfp4", amax=3.0), 1),
        (lambda x: lp.fake_quantize(x, "mxfp4"), 1),
        (lambda x: lp.quantize_many([x] * 64, "mxfp8"), 8),
    ],
    ids=["gemm", "columnwise", "transposed", "both", "given amax", "fake", "many"],
)
def test_number_of_launches(cupy, call, most):
    x, recording = cupy.asarray(sample((160, 384), "bfloat16")), Recording(cupy)
    call(x)
    with recording.capturing():
        call(x)
    assert 1 <= recording.count_nodes() <= most


def test_runs_on_the_arrays_gpu_and_keeps_the_current_one(cupy):
    if cupy.cuda.runtime.getDeviceCount() < 2:
        pytest.skip("it needs two GPUs")
    with cupy.cuda.Device(1):
        x = cupy.asarray(sample())
    q = lp.quantize(x, "nvfp4")
    assert (q.data.device.id, cupy.cuda.runtime.getDevice()) == (1, 0)
    assert_follows_formulas(q, sample())
    with pytest.raises(ValueError, match="lives in cupy on cuda:0"):
        lp.quantize(x, lp.DelayedScaling(like=cupy.asarray(sample())))


def test_host_and_gpu_arrays_do_not_mix(cupy):
    x = sample()
    on_gpu = cupy.asarray(x)
    with pytest.raises(ValueError, match="lives in numpy on cpu"):
        lp.quantize(on_gpu, lp.DelayedScaling(like=x))
    with pytest.raises(ValueError, match="in numpy on cpu"):
        lp.quantize(on_gpu, "fp8", out=lp.quantize(x, "fp8"))
    with pytest.raises(ValueError, match="in numpy on cpu"):
        moved(lp.quantize(x, "fp8"), CUPY).dequantize(out=x)


def test_running_out_of_memory_raises_cupys_error(cupy):
    x = sample((1025, 1025))
    on_gpu, pool = cupy.asarray(x), cupy.cuda.MemoryPool()
    pool.set_limit(size=1 << 16)
    with cupy.cuda.using_allocator(pool.malloc), pytest.raises(cupy.cuda.memory.OutOfMemoryError):
        lp.quantize(on_gpu, "nvfp4")
    assert_follows_formulas(lp.quantize(on_gpu, "nvfp4"), x)
