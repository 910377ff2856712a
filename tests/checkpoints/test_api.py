"""`lowprec.checkpoints.load` and `convert`."""

import numpy as np
import pytest
from checkpoint_helpers import PROJECTIONS, contents, llama_tensors, report, write_llama
from checks import assert_same_fields

import lowprec as lp
from lowprec import checkpoints


def test_the_public_names():
    assert checkpoints.__all__ == ["convert", "load"]


def test_convert_is_the_command(tmp_path):
    source = write_llama(tmp_path / "in")
    with pytest.warns(UserWarning, match="--skip absent matches no tensor"):
        got = checkpoints.convert(
            source,
            tmp_path / "a",
            lp.MXFP4(),
            skip="absent",
            overrides={"down_proj": "int8"},
            max_shard_size=50_000,
            device="cpu",
        )
    options = "--format mxfp4 --skip absent --override down_proj=int8 --max-shard-size 50KB"
    wanted = report("convert", source, tmp_path / "b", *options.split())
    assert got == wanted | {"out": str(tmp_path / "a")}
    assert contents(tmp_path / "a") == contents(tmp_path / "b")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": "gguf"}, "target is 'gguf'"),
        ({"loader": "sglang"}, "loader is 'sglang'"),
        ({"loader": "vllm", "target": "lowprec"}, "vLLM does not read the lowprec target"),
        ({"activations": "static"}, "activations is 'static'"),
        ({"overrides": ["a=int8"]}, "must be a dict"),
        ({"overrides": {"a": "mxpf4"}}, "unknown format"),
        ({"skip": [3]}, "must be a string"),
        ({"max_shard_size": -1}, "not a size"),
        ({"search": "yes"}, "search is 'yes'"),
        ({"calibrate": True}, "must be a file's path"),
        ({"force": "no"}, "force is 'no'"),
    ],
)
def test_wrong_arguments_are_named(tmp_path, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        checkpoints.convert(tmp_path / "absent", tmp_path / "out", "int8", **options)


def test_load_gives_results_and_plain_arrays(tmp_path):
    checkpoints.convert(
        write_llama(tmp_path / "in"), tmp_path / "out", "int4", max_shard_size="9KB"
    )
    loaded, tensors = checkpoints.load(tmp_path / "out"), llama_tensors()
    assert loaded.keys() == tensors.keys()
    for name, x in tensors.items():
        if name in PROJECTIONS:
            assert_same_fields(loaded[name], lp.quantize(x, "int4-bf16"))
        else:
            np.testing.assert_array_equal(loaded[name], x, strict=True)
