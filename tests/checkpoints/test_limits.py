"""Large, empty and unusual tensors, huge headers, slow patterns, and streams that are closed."""

import json
import os
import tracemalloc

import numpy as np
import pytest
from checkpoint_helpers import (
    matrix,
    on_each_device,
    read_model,
    refusal,
    report,
    run_after,
    write_llama,
    write_model,
)
from checks import assert_same_fields

import lowprec as lp
from lowprec.checkpoints import expressions
from lowprec.checkpoints.devices import Cpu, Gpu
from lowprec.cpu.reference import pieces
from lowprec.files import documents


def write_by_hand(path, tensors, metadata=None):
    """Each tensor is a dtype's tag, a shape, and its bytes or, for a hole, their number."""
    header, end = {"__metadata__": metadata or {}}, 0
    for name, (tag, shape, data) in tensors.items():
        span = [end, end := end + (data if isinstance(data, int) else len(data))]
        header[name] = {"dtype": tag, "shape": shape, "data_offsets": span}
    text = json.dumps(header).encode()
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.write(b"".join(data for *_, data in tensors.values() if isinstance(data, bytes)))
        file.truncate(8 + len(text) + end)
    return path


@pytest.fixture
def small_bands(monkeypatch):
    for kind in (Cpu, Gpu):
        monkeypatch.setattr(kind, "band_values", 1 << 14)


@pytest.mark.parametrize("shape", [(300, 200), (5, 130, 64)])
@pytest.mark.parametrize(
    "old",
    ["fp8-128x128", "nvfp4", "int4-g32-asym", "mxfp6", "int8-row", "fp8", "int3-g16-had64"],
)
@pytest.mark.parametrize("new", ["nvfp4-16x16", "fp8", "int8-row-asym", "int8-tensor-had32"])
@on_each_device
def test_bands_change_no_byte(tmp_path, small_bands, shape, old, new, device):
    x = matrix(*shape) * np.arange(1, shape[-2] + 1).astype("bfloat16")[:, None]
    saved = {
        "rows": lp.quantize(x, old, scale_layout="gemm"),
        "columns": lp.quantize(x, old, axis=-2),
        "first": lp.quantize(x, "nvfp4", axis=0),
    }
    source, out = tmp_path / "in.safetensors", tmp_path / "out.safetensors"
    lp.save(source, saved)
    report("convert", source, out, "--format", new, "--target", "lowprec", device=device)
    for name, q in lp.load(out).items():
        assert_same_fields(q, lp.quantize(saved[name].dequantize("float32"), new))


def test_rotation_may_put_the_amax_in_a_band_of_smaller_scales(tmp_path, small_bands):
    x = np.zeros((256, 128), np.float32)
    x[0, 0], x[128:] = 2, np.sign(matrix(128, 128))
    spike = lp.quantize(np.eye(1, 128, dtype=np.float32) * 8, "int8-row-had128")
    sources = {
        "raised": lp.quantize(x, "int8-row"),
        "lowered": lp.concatenate([lp.quantize(x, "int8-row-had128"), spike]),
    }
    source, out = tmp_path / "in.safetensors", tmp_path / "out.safetensors"
    lp.save(source, sources)
    for new in ("nvfp4", "nvfp4-had64"):
        report("convert", source, out, "--format", new, "--target", "lowprec", "--force")
        for name, q in lp.load(out).items():
            assert_same_fields(q, lp.quantize(sources[name].dequantize("float32"), new))


@pytest.mark.parametrize("new", ["nvfp4", "fp8-row"])
def test_a_nan_in_a_band_of_small_values_is_found(tmp_path, small_bands, new):
    q = lp.quantize(matrix(300, 200) * np.arange(1, 301, dtype="float32")[:, None], "fp8-row")
    q.data[0, 0] = 0x7F
    source, out = tmp_path / "in.safetensors", tmp_path / "out.safetensors"
    lp.save(source, {"x": q})
    assert "x holds NaN" in refusal("convert", source, out, "--format", new, "--target", "lowprec")


@pytest.mark.parametrize("shape", [(300, 200), (70_001,), (3, 40_001), (2, 130, 300)])
@on_each_device
def test_bands_change_no_figure_of_compare(tmp_path, request, shape, device):
    x = matrix(*shape, dtype="float32")
    np.save(tmp_path / "x.npy", x * np.arange(x.size).reshape(shape))
    rotated = ["--formats", "nvfp4-had64", "int3-row-had32", "nf4"]
    commands = [("compare", tmp_path / "x.npy", *options) for options in ([], rotated)]
    whole = [each for command in commands for each in report(*command)["formats"]]
    request.getfixturevalue("small_bands")
    banded = [each for command in commands for each in report(*command, device=device)["formats"]]
    for got, wanted in zip(banded, whole, strict=True):
        for key in ("bits_per_value", "snr_db", "largest_error", "clipped", "flushed"):
            assert got[key] == pytest.approx(wanted[key]), (got["format"], key)


@pytest.mark.parametrize(
    ("shape", "axis"), [((8192, 256), -1), ((8192, 256), 0), ((32, 65536), -1), ((1 << 23,), 0)]
)
@pytest.mark.slow
def test_comparing_and_requantizing_hold_less_than_twice_the_tensor(
    tmp_path, small_bands, monkeypatch, shape, axis
):
    # Each thread's temporaries have a fixed size, which beside tensors this small would decide.
    monkeypatch.setattr(pieces, "_MOST_THREADS", 2)
    x, out = matrix(*shape), tmp_path / "out.safetensors"
    lp.save(tmp_path / "dense.safetensors", {"x": x})
    lp.save(tmp_path / "fp8.safetensors", {"x": lp.quantize(x, "fp8-row", axis=axis)})
    for command in (
        ["compare", tmp_path / "dense.safetensors", "--formats", "nvfp4"],
        ["convert", tmp_path / "fp8.safetensors", out, "--format", "nvfp4", "--target", "lowprec"],
    ):
        tracemalloc.start()
        try:
            report(*command)
            assert tracemalloc.get_traced_memory()[1] < 2 * x.nbytes
        finally:
            tracemalloc.stop()


@pytest.mark.parametrize("options", ["--format fp16", "--format int8 --target lowprec"])
def test_a_long_empty_tensor_is_not_walked(tmp_path, options):
    tensors = {"none": ("F32", [2**50, 0], b""), "x": ("F32", [1, 8], bytes(32))}
    source, out = write_by_hand(tmp_path / "in.safetensors", tensors), tmp_path / "out.safetensors"
    assert report("compare", source)["tensors"] == 1
    report("convert", source, out, *options.split())
    assert lp.load(out)["none"].shape == (2**50, 0)


def test_inspect_needs_no_room_for_the_tensors(tmp_path):
    rows = 3 << 20
    record = {"format": "fp8", "shape": [rows, 1024], "dtype": "float16", "axis": -1}
    manifest = {"version": 1, "quantized": {"q": record | {"scale_layout": "compact"}}}
    tensors = {"q:scale": ("F32", [], 4), "q:data": ("U8", [rows, 1024], rows * 1024)}
    path = write_by_hand(tmp_path / "large.safetensors", tensors, {"lowprec": json.dumps(manifest)})
    limit = "import resource; resource.setrlimit(resource.RLIMIT_AS, (2 << 30, 2 << 30))"
    done = run_after(limit, "inspect", path, env=os.environ | {"OMP_NUM_THREADS": "1"})
    assert done.returncode == 0 and "3.2 GB" in done.stdout, done.stderr


@pytest.mark.parametrize("options", ["--format bf16", "--format int8 --target lowprec"])
def test_dtypes_that_are_not_computed_with_are_listed_and_copied(tmp_path, options):
    odd = {
        "a.weight": ("F4", [2, 3], b"\x21\x43\xf5"),
        "b.weight": ("F8_E4M3FNUZ", [2, 2], b"\x80\x01\xfe\x7f"),
        "c": ("F6_E3M2", [4], b"\x9a\xbc\xde"),
    }
    source = write_by_hand(tmp_path / "in.safetensors", odd | {"x": ("F32", [1, 8], bytes(32))})
    out = tmp_path / "out.safetensors"
    report("convert", source, out, *options.split())
    listed = report("inspect", source)["tensors"][:3]
    assert [(each["format"], each["bytes"]) for each in listed] == [
        *(("float4_e2m1fn", 3), ("float8_e4m3fnuz", 4), ("float6_e3m2fn", 3))
    ]
    assert report("inspect", out)["tensors"][:3] == listed
    assert all(data in out.read_bytes() for *_, data in odd.values())


@pytest.mark.parametrize("closed", [[1], [2], [0, 1, 2]])
def test_closed_streams_change_nothing_else(tmp_path, closed):
    def close():
        for number in closed:
            os.close(number)

    source, out = write_llama(tmp_path / "in"), tmp_path / "out"
    options = ["--format", "int4-g16", "--json"]  # It has a warning to give.
    done = run_after("", "convert", source, out, *options, preexec_fn=close)
    assert done.returncode == 0 and len(report("inspect", out)["tensors"]) == 11
    assert 1 in closed or json.loads(done.stdout)["warnings"]
    assert 2 in closed or done.stderr.count("\n") == 1


def tiny_entries(entry, nbytes):
    block = ",".join(f'"@{at:03x}":{entry}' for at in range(4096))
    count = nbytes // (len(block) + 3 * 4096)
    return "{" + ",".join(block.replace("@", f"{at:04x}") for at in range(count)) + "}"


@pytest.mark.parametrize(
    ("name", "entry", "nbytes"),
    [
        ("model.safetensors", '{"dtype":"U8","shape":[0],"data_offsets":[0,0]}', 99_000_000),
        ("model.safetensors.index.json", "[[],[],[],[],[],[],[],[],[]]", 99_000_000),
        ("config.json", "[[],[],[],[],[],[],[],[],[]]", 15_000_000),
    ],
    ids=["header", "index", "config"],
)
@pytest.mark.slow
def test_json_of_too_many_entries_is_refused_before_it_is_parsed(tmp_path, name, entry, nbytes):
    text = tiny_entries(entry, nbytes).encode()
    length = len(text).to_bytes(8, "little") if name == "model.safetensors" else b""
    (tmp_path / name).write_bytes(length + text)
    limit = "import resource; resource.setrlimit(resource.RLIMIT_AS, (1 << 30, 1 << 30))"
    done = run_after(limit, "inspect", tmp_path, env=os.environ | {"OMP_NUM_THREADS": "1"})
    assert f"{name}: its JSON has" in done.stderr and "the limit is 6,000,000" in done.stderr


def test_the_limit_is_above_real_models(tmp_path):
    """One of a trillion parameters has 70,000 matrices, and 280,000 tensors in NVFP4."""
    path, q = tmp_path / "x.safetensors", lp.quantize(matrix(2, 32), "nvfp4")
    lp.save(path, {f"model.layers.{at}.mlp.experts.383.down_proj.weight": q for at in range(100)})
    with path.open("rb") as file:
        documents.check_items(file.read(int.from_bytes(file.read(8), "little")) * 1000)


def test_save_writes_no_more_entries_than_load_reads(tmp_path, monkeypatch):
    monkeypatch.setattr(documents, "ITEM_LIMIT", 300)
    path, q = tmp_path / "x.safetensors", lp.quantize(matrix(2, 32), "nvfp4")
    with pytest.raises(ValueError, match="too many arrays for one file"):
        for count in range(1, 10):
            lp.save(path, dict.fromkeys(map(str, range(count)), q))
    assert len(lp.load(path)) == count - 1 > 1


def with_targets(tmp_path, targets, modules=1):
    tensors = {"weight": np.ones((2, 8), "int8"), "weight_scale": np.float32([0.5])}
    names = [f"model.layers.{at}.self_attn.q_proj" for at in range(modules)]
    group = {"targets": [*targets, "Linear"], "weights": {"num_bits": 8}}
    settings = {"quant_method": "compressed-tensors", "format": "int-quantized"}
    config = {"quantization_config": settings | {"config_groups": {"only": group}}}
    tensors = {f"{name}.{leaf}": array for name in names for leaf, array in tensors.items()}
    return write_model(tmp_path / "in", tensors, config)


@pytest.fixture
def short_reserve(monkeypatch):
    monkeypatch.setattr(expressions, "_RESERVE", 0.2)


def test_a_pattern_that_backtracks_in_python_gets_its_answer(tmp_path):
    model = with_targets(tmp_path, ["re:(.*.*)*X"])
    assert report("inspect", model)["tensors"][0]["format"] == "int8-row"
    options = ["--format", "bf16", "--skip", "re:(.*.*)*X"]
    written = report("convert", model, tmp_path / "out", *options)
    assert "matches no tensor" in written["warnings"][0]


@pytest.mark.parametrize(
    ("patterns", "message"),
    [
        ([r"re:(.|.|.)*\d$"], "takes too long"),
        ([r"re:(.|.){0,16}\d\d\d\d"], "takes too long"),  # It is quick on any one name.
        ([rf"re:(.|.){{0,5}}\d\d{at}" for at in range(1000)], "takes too long"),
        (["re:(a{3000}){3000}"], "with repeats written out"),
        (["re:" + "(" * 30 + "a" + ")+" * 30], "with repeats written out"),
        (["re:(?R)"], "not a regular expression"),
    ],
)
def test_slow_patterns_are_refused(tmp_path, short_reserve, patterns, message):
    model = with_targets(tmp_path, patterns, modules=500)
    assert message in refusal("inspect", model)
    if len(patterns) == 1:
        dense = write_model(tmp_path / "dense", dict.fromkeys(read_model(model), matrix(2, 8)), {})
        options = ["--format", "int8", "--skip", *patterns]
        assert message in refusal("convert", dense, tmp_path / "out", *options)
