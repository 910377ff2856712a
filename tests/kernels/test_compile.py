"""Every kind of kernel compiles with NVRTC, and the cache on disk is safe. No GPU is needed."""

import dataclasses
import os
import re
import subprocess
import sys
import typing
from pathlib import Path

import pytest

import lowprec as lp
from lowprec.core import operations as ops
from lowprec.core.elements import ELEMENTS, Element, IntElement
from lowprec.core.fusion import Fusion
from lowprec.core.tasks import Task
from lowprec.core.text import from_text
from lowprec.kernels.cuda.rules import RULES
from lowprec.kernels.planning import programs, source
from lowprec.kernels.planning.gpu import Gpu, capability_of
from lowprec.kernels.runtime import availability, compiler, nvrtc

if not os.environ.get("CI") and not nvrtc.find(nvrtc.MAJORS):
    pytest.skip("NVRTC is not installed", allow_module_level=True)

SHAPE = (1024, 1024)


def scheme(name):
    return lp.Format.parse(name)._scheme


def quantize(
    name,
    dtype="bfloat16",
    shape=SHAPE,
    axes=(-1,),
    layout="compact",
    fake=False,
    stacked=0,
    search=False,
    fusion=None,
    **given,
):
    restored = dtype if fake else None
    settings = dtype, axes, layout, (*given.items(),), restored, stacked, search, fusion
    return Task(ops.Quantize(scheme(name), *settings), shape)


def dequantize(name, dtype="bfloat16", axis=-1):
    return Task(ops.Dequantize(scheme(name), axis, "compact", dtype), SHAPE)


def multiply(name, a, tokens, length=4096, axis=-2, layout="compact", batch=(), rank=3, **given):
    """`a` is a dtype or a format. b has this rank if there are offsets or a batch."""
    dtype = a if "float" in a else "bfloat16"
    a = a if "float" in a else ops.Factor(a, scheme(a), dtype, -1, layout)
    b, leading = (
        ops.Factor(name, scheme(name), dtype, axis, layout),
        batch or (8,) * ("offsets" in given),
    )
    operation = ops.Multiply(a, b, dtype, rank if leading else 2, (*given.items(),))
    return Task(operation, (*leading, *batch, tokens, length, 8192))


def casting(task):
    operation = dataclasses.replace(task.operation, a="bfloat16", casts_to=task.operation.a)
    return Task(operation, task.shape)


PRODUCTS = [
    multiply("int4-g96-asym-bf16", "float16", 1, 1001),
    multiply("mxfp4", "bfloat16", 256, 2880, bias="float32"),
    multiply("nvfp4", "bfloat16", 16, layout="gemm", offsets="int64"),
    multiply("fp8-128x128", "bfloat16", 64),
    multiply("mxfp6", "float64", 64, axis=-1, bias="bfloat16", offsets="int32"),
    multiply("nf4", "float32", 16, batch=(3,)),
    multiply("int3", "bfloat16", 128, axis=-1),
]
HOPPER_PRODUCTS = [
    multiply("nf4", "float16", 4096),
    multiply("fp8-128x128", "fp8-1x128", 4096, bias="bfloat16"),
    multiply("fp8-1x128", "fp8-e5m2-1x128", 4096, layout="gemm", rank=2, offsets="int32"),
    multiply("int8-row", "int8-row", 4096, offsets="int64"),
    multiply("mxfp4", "fp8-row", 4096, batch=(3,)),
    multiply("int4", "fp8-row", 8),
    multiply("mxfp8", "mxfp8", 40, 1001),
    multiply("fp8-128x128", "fp8-1x128", 1, layout="gemm"),
    multiply("nvfp4", "bfloat16", 4096, axis=-1, offsets="int32", bias="float32"),
    casting(multiply("mxfp4", "fp8-row", 3)),
    casting(multiply("int8-row", "int8-g64-bf16", 16, 1001)),
]
GPUS = [Gpu("sm_75"), Gpu("sm_80", 108, 163 << 10), Gpu("sm_89", 128, 99 << 10)]
GPUS += [Gpu("sm_90a", 132, 227 << 10), Gpu("sm_100a", 148, 227 << 10)]
GPUS += [Gpu("sm_120a", 170, 99 << 10)]
# For every GPU: each kernel, and each element and dtype that some GPU has an instruction for.
EVERYWHERE = [
    quantize("int8", "float16"),
    quantize("fp8", multiplier=None, history=None, headroom_bits=None, noop="bool"),
    quantize("fp8-e5m2", amax="float64", draw=None, tensor_index=None),
    quantize("fp8-128x128-pow2", axes=(-1, -2), layout="gemm"),
    quantize("fp8-e5m2-row", axes=(-2,)),
    quantize("mxfp6", layout="gemm"),
    quantize("mxfp6-e3m2", fake=True),
    quantize("mxfp4"),
    quantize("nvfp4", noop="int32", random_state=None, tensor_index=None),
    quantize("fp8-row", shape=(3, 40000), search=True),
    quantize("fp8-1x128", fusion=Fusion("silu"), up=None),
    quantize("nvfp4", fusion=Fusion("rms_norm", 1e-6), weight="float32", residual=None),
    quantize("int8", "float16", (2, 20001), fusion=Fusion("rms_norm"), weight="float64"),
    Task(ops.Rotate("float16", 64, "float32", is_inverse=True), SHAPE),
    Task(ops.SumRows("bfloat16", 8, (("pick_weights", None),)), (64, *SHAPE)),
    Task(ops.SortSlots((("choices", "int64"),)), (4, 8, 128)),
    Task(ops.SwigluGradient("bfloat16"), SHAPE),
    Task(ops.DotRows("float16", 2), (64, 5, 47)),
    Task(ops.RoundWithFeedback(scheme("nvfp4")), (*SHAPE, 128)),
    dequantize("fp8-1x128", "float16"),
    dequantize("nvfp4", "float32", axis=-2),
    Task(ops.Dequantize(scheme("nvfp4"), -1, "gemm", "bfloat16", stacked_dims=1), SHAPE),
    Task(ops.TransposeCodes(scheme("nvfp4-16x16"), (-1, -2)), SHAPE),
    Task(ops.RearrangeScales(scheme("mxfp4"), (-1, -1), ("compact", "gemm")), SHAPE),
    Task(ops.UpdateScale(False, 448.0, 0.0, False), (1024,)),
]
# The other walks, rules and options take longer to compile, so they are dealt out among the GPUs.
SOMEWHERE = [
    quantize("int4-g24-asym-zp-bf16", "float32", (3, 5, 47)),
    quantize("int4-row-asym-deepspeed", shape=(4, 1 << 30)),
    quantize("int8-row-integer", "float64", axes=(-2,)),
    quantize("fp8", stacked=1),
    quantize("mxfp4", axes=(-2,), fake=True, seed=None, tensor_index=None),
    quantize("nvfp4", shape=(3, 64, 64), axes=(-1, -2), stacked=1, amax="bfloat16"),
    quantize("int3-asym-had32", shape=(64, 8, 8), axes=(-3,), search=True, importance="bfloat16"),
    quantize("nf4-row", shape=(3, 40001), search=True),
    quantize("fp8", "float32", (35, 131), (-1, -2), fusion=Fusion("gelu"), up=None),
    quantize("mxfp6-e5m0", axes=(-2,), fake=True, search=True),
    quantize("int7-g8-zp", given_scale=None, given_offset=None),
    quantize("nvfp4-16x16-had16", axes=(-1, -2), search=True),
    quantize("mxfp8", "float16", fusion=Fusion("gelu_tanh"), up=None),
    dequantize("mxint8-had128"),
    quantize("fp8", shape=(64, *SHAPE), fusion=Fusion("gather"), picks=None),
    quantize(
        *("fp8-1x128", "bfloat16", (64, *SHAPE), (-1, -2)),
        fusion=Fusion("gather"),
        picks=None,
        pick_weights=None,
    ),
    quantize("fp8-e5m2", axes=(-1, -2), multiplier=None, headroom_bits=None),
    quantize("fp8", multiplier=None, history=None),
    quantize("nvfp4-had16", "float16", axes=(-1, -2)),
    Task(ops.Rotate("float16", 32), SHAPE),
]
TASKS = SOMEWHERE + EVERYWHERE
each_gpu = pytest.mark.parametrize("gpu", GPUS, ids=lambda gpu: gpu.architecture)


def kernels_of(task, gpu=GPUS[0]):
    return [launch.step.kernel for launch in programs.program_for(task, gpu=gpu).launches]


KERNELS = [kernel for task in TASKS for kernel in kernels_of(task)]
SMALL_SOURCE = KERNELS[-1].source("sm_90")


def compiled(text, architecture):
    if capability_of(architecture) not in availability.load_nvrtc().capabilities():
        assert not os.environ.get("CI"), f"CI needs an NVRTC that knows {architecture}"
        pytest.skip(f"this NVRTC is older than {architecture}")
    return compiler.compile_source(text, architecture)


def test_the_sample_has_every_kernel_rule_and_element():
    tasks = EVERYWHERE + PRODUCTS + HOPPER_PRODUCTS
    names = {kernel.name for task in tasks for kernel in kernels_of(task, GPUS[3])}
    assert names == set(source._PIECES)
    assert {kernel.rule for kernel in KERNELS} == {None, *RULES}
    elements = {plan.scheme.element for task in TASKS for plan in task.plans}
    assert elements >= {ELEMENTS[name] for name in ("e4m3", "e5m2", "e2m3", "e3m2", "e2m1")}
    assert {type(element) for element in elements} == set(typing.get_args(Element))


@each_gpu
@pytest.mark.slow
def test_every_kind_of_kernel_compiles(gpu):
    tasks = EVERYWHERE + SOMEWHERE[GPUS.index(gpu) :: len(GPUS)]
    kernels = [kernel for task in tasks for kernel in kernels_of(task, gpu)]
    texts = {kernel.source(gpu.architecture) for kernel in kernels}
    for text in (*texts, kernels[0].source(gpu.architecture, jobs=128)):
        assert compiled(text, gpu.architecture).startswith(b"\x7fELF")


@each_gpu
@pytest.mark.slow
def test_products_compile_for_each_generation(gpu):
    for task in PRODUCTS + HOPPER_PRODUCTS * gpu.has_warpgroups:
        (launch,) = programs.program_for(task, gpu=gpu).launches
        assert launch.shared_bytes <= gpu.shared_bytes
        text = launch.step.kernel.source(gpu.architecture)
        assert compiled(text, gpu.architecture).startswith(b"\x7fELF")


@pytest.mark.parametrize(
    ("name", "instruction", "with_it", "without_it"),
    [
        ("fp8-1x128", "e4m3x2", "compute_89", "compute_86"),
        ("mxfp6", "e2m3x2", "compute_100a", "compute_90"),
        ("mxfp4", "e2m1x2", "compute_100a", "compute_100"),
    ],
)
def test_hardware_conversion_is_used_where_it_exists(name, instruction, with_it, without_it):
    (kernel,) = kernels_of(quantize(name))
    for architecture in (with_it, without_it):
        ptx = compiled(kernel.source(architecture), architecture).decode()
        assert (instruction in ptx) == (architecture == with_it)
        assert re.search(r"ld\.global\S*\.v4", ptx), "loads are 16 bytes wide"
        assert ".ftz" not in ptx


@pytest.mark.parametrize("name", ["fp8-row", "fp8-1x128", "mxfp4", "int4-g96-asym", "int8-g4096"])
@pytest.mark.parametrize("length", [64, 2880, 7168, 16384])
def test_a_fused_norm_of_a_usual_row_is_one_launch(name, length):
    given = {"weight": "bfloat16", "residual": None}
    task = quantize(name, shape=(4096, length), fusion=Fusion("rms_norm"), **given)
    assert [kernel.name for kernel in kernels_of(task)] == ["quantize_rows"]


@pytest.mark.parametrize("bits", [3, 5, 7])
@pytest.mark.parametrize("group", ["g32", "g64", "g128", "g256", "row"])
@pytest.mark.parametrize("shape", [(16384, 8192), (131072, 128)])
def test_codes_of_odd_widths_lie_end_to_end_for_eight_lanes(bits, group, shape):
    """Otherwise they leave two bytes at a time, in up to three times as long."""
    (launch,) = programs.program_for(quantize(f"int{bits}-{group}", shape=shape)).launches
    assert launch.step.walk.team >= 8 or launch.step.walk.chunks == 1


@pytest.mark.parametrize(("tokens", "launches"), [(1024, 1), (1100, 2), (2048, 1)])
def test_a_nearly_empty_wave_of_tiles_becomes_a_second_launch(tokens, launches):
    task = multiply("fp8-128x128", "fp8-1x128", tokens, 1 << 14)
    gpu = GPUS[3]._replace(multiprocessors=128)
    assert len(programs.program_for(task, gpu=gpu).launches) == launches


def test_a_kernel_that_starts_early_waits_before_it_touches_memory():
    gpu = GPUS[3]
    tasks = [task for task in EVERYWHERE if task.shape == SHAPE]
    tasks += PRODUCTS[:1] + HOPPER_PRODUCTS[:2]
    steps = [each.step for task in tasks for each in programs.program_for(task, gpu=gpu).launches]
    early = {step.kernel.name: step.kernel for step in steps if step.starts_early}
    assert set(early) == {
        name for name in source._PIECES if name.endswith(("_tiles", "_results", "_tokens"))
    }
    for name, kernel in early.items():
        ptx = compiled(kernel.source("compute_90a"), "compute_90a").decode()
        before, waits, _ = ptx.partition(".entry")[2].partition("griddepcontrol.wait")
        assert waits and not re.search(r"\b(ld|st|atom|red)\.global", before), name


def test_a_compile_error_carries_the_log():
    with pytest.raises(RuntimeError, match="no_such_name"):
        compiler.compile_source("int value = no_such_name;", "sm_90")


def test_an_element_that_cannot_be_packed_is_refused_by_the_piece_that_packs():
    nine_bits = dataclasses.replace(scheme("int4"), element=IntElement(9))
    (kernel,) = kernels_of(Task(ops.Quantize(nine_bits, "bfloat16", (-1,)), SHAPE))
    with pytest.raises(RuntimeError, match=r"elements\.ELEMENTS\(1\).*held in a byte"):
        compiler.compile_source(kernel.source("sm_90"), "sm_90")


def test_python_packs_the_bytes_that_each_kernel_asserts():
    for task in TASKS:
        for (kernel, operands, *_), _, sizes, *_ in programs.program_for(task).launches:
            assert f"ARGUMENT_BYTES = {8 * len(operands) + len(sizes)};" in kernel.constants
    wrong = KERNELS[0].source("sm_90").replace("ARGUMENT_BYTES = ", "ARGUMENT_BYTES = 8 + ")
    with pytest.raises(RuntimeError, match=r"job\.JOB\(\d+\).*Python packs another Job"):
        compiler.compile_source(wrong, "sm_90")


def test_an_operation_is_its_text():
    for task in TASKS + PRODUCTS + HOPPER_PRODUCTS:
        parsed = from_text(str(task.operation))
        assert dataclasses.astuple(parsed) == dataclasses.astuple(task.operation)


def test_a_cached_kernel_is_not_compiled_again(tmp_path, monkeypatch):
    monkeypatch.setenv("LOWPREC_CACHE_DIR", str(tmp_path / "new" / "folder"))
    first = compiler.compiled_file(SMALL_SOURCE, "sm_90")
    assert compiler.compiled_file(SMALL_SOURCE, "sm_75") != first
    monkeypatch.setattr(compiler, "compile_source", None)
    assert compiler.compiled_file(SMALL_SOURCE, "sm_90") == first
    assert first.parent == tmp_path / "new" / "folder"


def test_a_cache_that_cannot_be_written_is_done_without(tmp_path, monkeypatch):
    (tmp_path / "file").touch()  # Permissions would not stop root; a file in the way does.
    monkeypatch.setenv("LOWPREC_CACHE_DIR", str(tmp_path / "file" / "cache"))
    assert compiler.compiled_file(SMALL_SOURCE, "sm_90").read_bytes().startswith(b"\x7fELF")


def test_processes_that_start_together_share_one_whole_file(tmp_path):
    program = (
        "import sys; from lowprec.kernels.runtime import compiler; "
        "sys.stdout.buffer.write(compiler.compiled_file(sys.argv[1], 'sm_90').read_bytes())"
    )
    env = os.environ | {"LOWPREC_CACHE_DIR": str(tmp_path)}
    command, root = [sys.executable, "-c", program, SMALL_SOURCE], Path(lp.__file__).parents[1]
    running = [
        subprocess.Popen(command, env=env, cwd=root, stdout=subprocess.PIPE) for _ in range(4)
    ]
    seen = {process.communicate()[0] for process in running}
    (cached,) = tmp_path.iterdir()
    assert seen == {cached.read_bytes()}
