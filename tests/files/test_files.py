"""`save` and `load`."""

import errno
import json
import os
import random
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors
import safetensors.numpy
from backends import host
from checkpoint_helpers import matrix, mutated
from checks import assert_same_bits, assert_same_fields, peak_bytes

import lowprec as lp
from lowprec.core.layout import Field
from lowprec.files.container import TAGS
from lowprec.files.manifest import Record, describe

FORMATS = [
    *("int8", "int8-row", "int4-g32-asym", "int4-deepspeed", "int4-asym-zp-bf16", "int8-g8-fp16"),
    *("fp8", "fp8-e5m2-row", "fp8-1x128-eps1e-12", "fp8-32x32-pow2", "mxfp8-e5m2-floor"),
    *("mxfp6", "mxfp6-e3m2", "mxfp4", "nvfp4", "nvfp4-16x16"),
]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "some arrays.safetensors"


def assert_same(got, wanted):
    for member in ("format", "shape", "dtype", "axis", "scale_layout"):
        assert getattr(got, member) == getattr(wanted, member)
    assert_same_fields(got, wanted)


@pytest.mark.parametrize("format", FORMATS)
def test_every_format_axis_and_layout_comes_back_equal(path, format):
    saved = {
        f"{shape} {axis} {layout}": lp.quantize(
            matrix(*shape), format, axis=axis, scale_layout=layout
        )
        for shape in [(2, 37, 70), (45,), (0, 32)]
        for axis in range(-min(len(shape), 2 if "x" in format[3:] else 3), 0)
        for layout in ("compact", "gemm")
    }
    lp.save(path, saved)
    loaded = lp.load(path)
    assert loaded.keys() == saved.keys()
    for name in saved:
        assert_same(loaded[name], saved[name])


def test_arrays_of_any_framework_are_saved_and_loaded(path, any_backend):
    x = matrix(8, 64, dtype="float16")
    lp.save(path, {"q": lp.quantize(x, "nvfp4"), "x": x, "one": np.float32(3)})
    device = "cuda" if any_backend.on_gpu else "cpu"
    loaded = lp.load(path, framework=any_backend.framework, device=device)
    assert any_backend.holds(loaded["x"]) and any_backend.holds(loaded["q"].global_scale)
    lp.save(path, loaded | {"transposed": loaded["x"].T})
    again = lp.load(path)
    assert_same(again["q"], lp.quantize(x, "nvfp4"))
    assert_same_bits(again["transposed"], x.T)
    assert again["one"].shape == () and host(loaded["one"]) == 3


def test_plain_arrays_keep_their_values_whatever_their_strides(path):
    x = np.arange(24, dtype=np.float32).reshape(4, 6)
    saved = {
        "transposed": x.T,
        "reversed": x[::-1, ::2],
        "broadcast": np.broadcast_to(x[0], (3, 6)),
        "big-endian": x.astype(">f4"),
        "odd bytes": np.array([True, False, True]),
        "wide": np.array([2**40]),
        "bfloat16 é": x.astype("bfloat16"),
    }
    lp.save(path, saved)
    for loaded in (lp.load(path), safetensors.numpy.load_file(path)):
        for name, array in saved.items():
            assert loaded[name].dtype.name == array.dtype.name
            np.testing.assert_array_equal(loaded[name], array)


def test_torch_parameters_and_float8_are_saved(path):
    torch = pytest.importorskip("torch")
    parameter = torch.nn.Parameter(torch.arange(6.0).bfloat16())
    lp.save(path, {"p": parameter, "codes": torch.arange(6.0).to(torch.float8_e4m3fn)})
    loaded = lp.load(path, framework="torch")
    assert torch.equal(loaded["p"], parameter) and loaded["codes"].dtype == torch.float8_e4m3fn
    assert loaded["codes"].float().tolist() == [0, 1, 2, 3, 4, 5]


def test_jax_never_narrows_an_array_silently(path):
    pytest.importorskip("jax")
    lp.save(path, {"ids": np.array([2**40])})
    with pytest.raises((ValueError, TypeError), match="int64"):
        lp.load(path, framework="jax")


def test_a_version_1_file_opens():
    """Never write this file again: it stands for those that users have kept."""
    loaded = lp.load(Path(__file__).parents[1] / "data" / "version-1.safetensors")
    x = loaded.pop("x")
    np.testing.assert_array_equal(x, np.arange(-60, 60).reshape(3, 40) / 8)
    assert len(loaded) == 6
    for name, q in loaded.items():
        format, axis, layout = name.split()
        assert_same(q, lp.quantize(x, format, axis=int(axis), scale_layout=layout))


def test_a_file_without_lowprec_metadata_loads_as_plain_arrays(path):
    safetensors.numpy.save_file({"x": np.ones(3)}, path)
    assert lp.load(path)["x"].tolist() == [1, 1, 1]


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ([np.ones(1)], "must be a dict"),
        ({1: np.ones(1)}, "must be a string"),
        ({"x": [1.0]}, r"arrays\['x'\] is of type list"),
        ({"x": np.array(["text"])}, r"arrays\['x'\] is str"),
        ({"__metadata__": np.ones(1)}, "keeps the name"),
        ({"x": lp.quantize_both(np.ones((2, 2)), "fp8")}, "rowwise"),
        ({"x": lp.quantize(np.ones(2), "fp8"), "x:offset": np.ones(1)}, "x:offset"),
    ],
)
def test_what_cannot_be_saved_is_refused(path, arrays, message):
    with pytest.raises((TypeError, ValueError), match=message):
        lp.save(path, arrays)
    assert not list(path.parent.iterdir())


def test_a_failed_write_leaves_the_old_file(path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    lp.save(path, {"old": np.ones(1)})
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match=f"No space.*{path.name}"):
        lp.save(path, {"new": np.ones(1)})
    assert list(lp.load(path)) == ["old"] and list(path.parent.iterdir()) == [path]


def test_saving_again_keeps_the_permissions(path):
    lp.save(path, {})
    path.chmod(0o600)
    lp.save(path, {"x": np.ones(1)})
    assert path.stat().st_mode & 0o777 == 0o600


def test_a_file_cut_anywhere_is_called_truncated(path):
    lp.save(path, {"w": lp.quantize(matrix(2, 32), "mxfp4")})
    whole = path.read_bytes()
    for length in range(len(whole)):
        path.write_bytes(whole[:length])
        with pytest.raises(ValueError, match=f"{path.name}: it is truncated"):
            lp.load(path)


@pytest.mark.parametrize(
    ("start", "message"),
    [
        ((10**8 + 1).to_bytes(8, "little"), "the limit is 100,000,000"),
        (b"version https://git-lfs.github.com/spec/v1\nsize 9\n", "Git LFS"),
    ],
)
def test_other_files_are_refused_by_their_first_bytes(path, start, message):
    path.write_bytes(start)
    with pytest.raises(ValueError, match=message):
        lp.load(path)


def saved_parts(path):
    lp.save(path, {"w": lp.quantize(matrix(4, 64), "nvfp4")})
    with safetensors.safe_open(path, "numpy") as file:
        return safetensors.numpy.load_file(path), json.loads(file.metadata()["lowprec"])


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda arrays, top, w: top.update(version=2), "newer lowprec"),
        (lambda arrays, top, w: w.update(shape=[4, 128]), r"w: data is uint8 \(4, 32\)"),
        (lambda arrays, top, w: w.update(format="mxfp4"), "has no global_scale"),
        (lambda arrays, top, w: w.update(format="fp5"), "unknown format"),
        (lambda arrays, top, w: w.update(axis=5), "axis is 5"),
        (lambda arrays, top, w: w.update(dtype="int8"), "dtype is int8"),
        (lambda arrays, top, w: w.update(scale_layout="gemm"), "w: scale is"),
        (lambda arrays, top, w: arrays.pop("w:scale"), "needs scale"),
        (lambda arrays, top, w: arrays.update({"w:scale": np.ones((4, 4))}), "scale is float64"),
        (lambda arrays, top, w: arrays.update(w=np.ones(1)), "both a quantized and a plain"),
    ],
)
def test_an_inconsistent_file_is_named_with_its_fault(path, edit, message):
    arrays, document = saved_parts(path)
    edit(arrays, document, document["quantized"]["w"])
    safetensors.numpy.save_file(arrays, path, {"lowprec": json.dumps(document)})
    with pytest.raises(ValueError, match=f"{path.name}: .*{message}"):
        lp.load(path)


def opens(path):
    """Whether a file loads and dequantizes. If it does not, the error must name it."""
    try:
        loaded = lp.load(path)
    except ValueError as error:
        assert str(error).startswith(str(path))
        return False
    for value in loaded.values():
        if isinstance(value, lp.QuantizedArray):
            assert value.dequantize().shape == value.shape
    return True


def test_fuzzed_metadata_works_or_is_refused_clearly(path):
    arrays, document = saved_parts(path)
    draws, outcomes = random.Random(0), set()
    for _ in range(1500):
        metadata = {"lowprec": json.dumps(mutated(document, draws))}
        path.write_bytes(safetensors.numpy.save(arrays, metadata))
        outcomes.add(opens(path))
    assert outcomes == {True, False}


def test_fuzzed_headers_work_or_are_refused_clearly(path):
    lp.save(path, {"w": lp.quantize(matrix(4, 64), "int4-asym"), "none": np.ones((0, 2))})
    whole = path.read_bytes()
    end = 8 + int.from_bytes(whole[:8], "little")
    draws, outcomes = random.Random(0), set()
    for _ in range(700):
        header = json.dumps(mutated(json.loads(whole[8:end]), draws)).encode()
        path.write_bytes(len(header).to_bytes(8, "little") + header + whole[end:])
        outcomes.add(opens(path))
        damaged = bytearray(whole)
        damaged[draws.randrange(end)] = draws.randrange(256)
        path.write_bytes(damaged)
        outcomes.add(opens(path))
    assert outcomes == {True, False}


def test_saving_to_a_link_replaces_what_it_leads_to(path, tmp_path):
    (tmp_path / "store").mkdir()
    path.symlink_to("store/real.safetensors")
    for name in ("first", "second"):
        lp.save(path, {name: np.ones(1)})
        assert path.is_symlink() and list(lp.load(tmp_path / "store/real.safetensors")) == [name]


def test_only_a_regular_file_is_replaced(path, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    path.symlink_to("pipe")
    with pytest.raises(OSError, match="Not a regular file"):
        lp.save(path, {})
    assert path.is_fifo()


def test_packed_and_fnuz_floats_have_the_values_that_torch_gives_them(path):
    torch = pytest.importorskip("torch")
    from safetensors.torch import load_file, save_file

    pairs = torch.tensor([[0x21, 0xF7]], dtype=torch.uint8).view(torch.float4_e2m1fn_x2)
    save_file({"f4": pairs, "fnuz": torch.tensor([1.5, -240]).to(torch.float8_e4m3fnuz)}, path)
    loaded = lp.load(path)
    assert loaded["f4"].astype(np.float32).tolist() == [[0.5, 1, 6, -6]]
    assert loaded["fnuz"].astype(np.float32).tolist() == [1.5, -240]
    lp.save(path, loaded)
    assert load_file(path)["f4"].view(torch.uint8).tolist() == [[0x21, 0xF7]]
    with pytest.raises(ValueError, match="does not fill whole bytes"):
        lp.save(path, {"odd": loaded["f4"][:, :3]})


def test_no_header_opens_that_the_safetensors_library_refuses(path):
    whole = safetensors.numpy.save({"a": np.ones((2, 3), "f4"), "b": np.ones(4, "i1")}, {"k": "v"})
    end = 8 + int.from_bytes(whole[:8], "little")
    draws, outcomes = random.Random(0), set()
    for _ in range(700):
        header = json.dumps(mutated(json.loads(whole[8:end]), draws)).encode()
        path.write_bytes(len(header).to_bytes(8, "little") + header + whole[end:])
        if opens(path):
            safetensors.deserialize(path.read_bytes())
        outcomes.add(opens(path))
    assert outcomes == {True, False}


@pytest.mark.parametrize("framework", ["numpy", "torch"])
def test_mapped_results_are_read_only_and_lie_over_the_file(path, framework):
    pytest.importorskip(framework)
    x = matrix(64, 256)
    saved = {name: lp.quantize(x, name, scale_layout="gemm") for name in ("nvfp4", "int4-zp-bf16")}
    plain = {"row": x[0], "none": x[:0], "nibbles": np.ones(4, "float4_e2m1fn")}
    lp.save(path, saved | (plain if framework == "numpy" else {"row": x[0]}))
    before, loaded = path.read_bytes(), lp.load(path, framework=framework, mmap=True)
    assert_same_bits(loaded["row"], x[0])
    for name, wanted in saved.items():
        q, values = loaded[name], loaded[name].dequantize()
        assert_same(q, wanted)
        for own in (q, q[:32], q.T.T):
            with pytest.raises(ValueError, match="read-only"):
                own[0] = 0
        with pytest.raises(ValueError, match="read-only"):
            lp.quantize(values, name, scale_layout="gemm", out=q)
        copy = q.copy()
        copy[:] = 0
        assert not copy.dequantize().any()
    if framework == "torch":  # Which cannot refuse it.
        loaded["row"].zero_()
    assert path.read_bytes() == before
    lp.save(path, {})
    assert_same(loaded["nvfp4"], saved["nvfp4"])


@pytest.mark.skipif(sys.platform != "linux", reason="it needs a file with holes")
def test_a_mapped_table_may_be_larger_than_memory(path):
    rows, small = 1 << 30, lp.quantize(matrix(2, 256), "int8-row")
    fields = {"t:scale": Field((rows, 1), "float32"), "t:data": Field((rows, 256), "int8")}
    header, end = {}, 0
    for name, field in fields.items():
        span = [end, end := end + field.nbytes]
        header[name] = {"dtype": TAGS[field.dtype], "shape": field.shape, "data_offsets": span}
    header["__metadata__"] = describe({"t": Record(small.format, (rows, 256), "float32")})
    text = json.dumps(header).encode().ljust(1016)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name, array in zip(fields, (small.scale, small.data), strict=True):
            file.seek(1024 + header[name]["data_offsets"][1] - array.nbytes)
            file.write(array.tobytes())
    table = lp.load(path, mmap=True)["t"]
    assert_same_fields(table[[-2, -1]], small)
    query, tail = np.ones(256, np.float32), table[-100_000:]
    assert np.allclose((tail @ query)[-2:], small @ query, atol=1e-3)
    for product in (lambda: tail @ query, lambda: query @ tail.T):
        assert peak_bytes(product) < tail.nbytes / 3


@pytest.mark.parametrize("options", [{"framework": "jax"}, {"framework": "torch", "device": 0}])
def test_mapping_is_refused_where_it_would_copy(path, options):
    pytest.importorskip(options["framework"])
    lp.save(path, {})
    with pytest.raises(ValueError, match="mmap=True gives"):
        lp.load(path, mmap=True, **options)
