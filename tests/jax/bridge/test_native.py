"""Programs that call the backends through XLA's foreign function interface."""

import ctypes
import pickle
import struct

import numpy as np
import pytest
from cpus import needs_compiler
from jax_helpers import contents, platform_devices, values
from processes import run_python

import lowprec as lp
from lowprec import cpu, kernels
from lowprec.core.operations import Amax, Multiply, Quantize
from lowprec.core.tasks import Request, Task, slots_for
from lowprec.kernels.runtime.script import scratch_bytes, script_for

jax = pytest.importorskip("jax")
native = pytest.importorskip("lowprec.jax.bridge.native")
pytestmark = needs_compiler


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def device(request):
    return platform_devices(request.param)[0]


def program(x, w):
    q = lp.quantize(w, "nvfp4", rounding="stochastic", seed=3)
    return q.data, q.scale, x @ q.T


def test_a_program_runs_no_python(device, monkeypatch):
    arrays = jax.device_put((values(8, 64), values(32, 64)), device)
    compiled = jax.jit(program).lower(*arrays).compile()
    assert "callback" not in compiled.as_text()
    monkeypatch.delattr(native, "_prepare")
    monkeypatch.delattr(cpu, "run")
    results = compiled(*arrays)
    monkeypatch.undo()
    expected = program(values(8, 64), values(32, 64))
    assert contents(results[:2]) == contents(expected[:2])
    np.testing.assert_allclose(results[2], expected[2], rtol=1e-4, atol=1e-2)


def exported(function, *arrays, **options):
    checks = [jax.export.DisabledSafetyCheck.custom_call("lowprec")]
    return jax.export.export(jax.jit(function), disabled_checks=checks, **options)(*arrays)


IN_A_NEW_PROCESS = """
import pickle, sys
import jax, lowprec.jax, lowprec as lp
from jax.experimental.compilation_cache.compilation_cache import reset_cache
from jax.experimental.serialize_executable import deserialize_and_load

folder, platform = sys.argv[1:]
device = jax.devices(platform)[0]
arrays, exported, compiled = pickle.load(open(f"{folder}/given", "rb"))
arrays = jax.device_put(arrays, device)
results = [jax.export.deserialize(exported).call(*arrays)]
results.append(deserialize_and_load(*compiled, platform, [device])(*arrays))

jax.config.update("jax_compilation_cache_dir", f"{folder}/cache")
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
reset_cache()
events = []
jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
results.append(jax.jit(lambda w: lp.quantize(w, "nf4").data)(arrays[1]))
pickle.dump(jax.device_get(results), open(f"{folder}/results", "wb"))
print(sum(event.endswith("cache_hits") for event in events))
"""


@pytest.mark.slow
def test_stored_programs_give_the_same_bytes_in_a_new_process(device, tmp_path):
    from jax.experimental.serialize_executable import serialize

    given = values(8, 64), values(32, 64)
    arrays, platform = jax.device_put(given, device), device.platform.replace("gpu", "cuda")
    stored = exported(program, *arrays, platforms=[platform]).serialize()
    compiled = serialize(jax.jit(lambda x, w: program(x[:4], w)).lower(*arrays).compile())
    (tmp_path / "given").write_bytes(pickle.dumps((given, stored, compiled)))
    expected = (
        program(*arrays),
        program(arrays[0][:4], arrays[1]),
        lp.quantize(given[1], "nf4").data,
    )
    for hits in "01":
        assert run_python("-c", IN_A_NEW_PROCESS, str(tmp_path), platform).split()[-1] == hits
        assert contents(pickle.loads((tmp_path / "results").read_bytes())) == contents(expected)


def test_results_cross_a_program_that_is_stored_for_several_platforms():
    def function(q):
        return lp.quantize_both(q.dequantize(), "mxfp4"), q.T

    q = jax.device_put(lp.quantize(values(8, 70), "int4-g32"), jax.devices("cpu")[0])
    stored = exported(function, q, platforms=["tpu", "cpu"]).serialize()
    with jax.default_device(jax.devices("cpu")[0]):
        assert contents(jax.export.deserialize(stored).call(q)) == contents(function(q))


def test_a_program_of_another_version_is_refused(monkeypatch):
    x = jax.device_put(values(3, 40), jax.devices("cpu")[0])
    with monkeypatch.context() as patch:
        patch.setattr(native, "__version__", "0.0.1")
        patch.setattr(native, "_prepare", lambda *_: None)
        old = exported(lambda x: lp.quantize(x, "mxfp6").data, x, platforms=["cpu"])
    with pytest.raises(jax.errors.JaxRuntimeError, match="made with lowprec 0"):
        old.call(x).block_until_ready()


def test_a_gpus_program_is_exported_with_no_gpu_and_a_tpus_has_no_custom_call():
    x, w = values(8, 64), values(32, 64)
    assert exported(program, x, w, platforms=["cuda"]).mlir_module().count("call @lowprec") == 2
    for_tpu = jax.export.export(jax.jit(program), platforms=["tpu"])(x, w)
    assert "@lowprec" not in for_tpu.mlir_module()


def cast(format, *given, **settings):
    return Quantize(lp.Format.parse(format)._scheme, "bfloat16", (-1,), given=given, **settings)


def factor(format, axis):
    return lp.quantize(np.ones((128, 128), "float32"), format, axis=axis)._header.factor()


@pytest.mark.parametrize("shift", [0, 2])
@pytest.mark.parametrize(
    ("operation", "shape"),
    [
        (cast("fp8", ("seed", None), ("tensor_index", None)), (4, 64)),
        (
            cast("int8-row", ("weight", "float32"), fusion=lp.core.fusion.Fusion("rms_norm")),
            (2, 1 << 18),
        ),
        (Amax("float32"), (5, 7)),
        (Multiply("bfloat16", factor("int4", -2), "bfloat16"), (8, 4096, 4096)),
        (Multiply(factor("fp8-1x128", -1), factor("fp8-128x128", -2), "bfloat16"), (512, 512, 512)),
    ],
)
def test_a_script_launches_what_a_launcher_does(stand_in, operation, shape, shift):
    task, arrays = Task(operation, shape), (*operation.inputs, *operation.outputs)
    *addresses, scratch = [(n + 1 << 32) + shift * (n == 0) for n in range(len(arrays) + 1)]
    numbers = dict(zip(operation.numbers, (2**63 + 9, 3), strict=False))
    memory = type("Memory", (), {"scratch": lambda _, nbytes, device: (scratch, None)})()
    launcher = kernels.Launcher((Request(operation, shape),), slots_for((operation,)), 0)
    launcher.run([*addresses, *numbers.values()], 77, memory)
    expected, stand_in.events = stand_in.events, []

    word, pointer = ctypes.c_uint64, ctypes.c_void_p

    def zero(at, value, nbytes, stream):
        stand_in.cuda.runtime.memsetAsync(at, value, nbytes, stream)
        return 0

    def encode(target, dtype, rank, address, sizes, _, box):
        ctypes.memset(target, 0, 128)
        sizes, box = ctypes.string_at(sizes, 16), ctypes.string_at(box, 8)
        return stand_in._encode(target, dtype, rank, pointer(address), sizes, None, box)

    def launch(config, function, parameters):
        config = ctypes.string_at(config, struct.calcsize("7IPPI"))
        stand_in._launch_early(config, pointer(function), pointer(parameters), None)
        return 0

    functions = [
        ctypes.CFUNCTYPE(ctypes.c_int, *[word] * own.__code__.co_argcount)(own)
        for own in (lambda: 0, zero, encode, launch)
    ]
    script = script_for(task, numbers, frozenset(arrays[:1] if shift else ()), 0)
    driver = (pointer * 4).in_dll(native.library(), "driver")
    before, driver[:] = driver[:], [ctypes.cast(own, pointer).value for own in functions]
    try:
        buffers = struct.pack(f"{len(arrays) + 1}Q", *addresses, scratch)
        assert not native.library().perform(native.packed(script), buffers, pointer(77))
    finally:
        driver[:] = before
    assert stand_in.events == expected
    assert scratch_bytes(task) == sum(
        e.nbytes for e in expected if getattr(e, "address", 0) == scratch
    )
