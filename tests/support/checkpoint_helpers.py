"""Small checkpoints, written and read without lowprec's own container, and the command line."""

import contextlib
import copy
import io
import json
import re
import shlex
import subprocess
import sys
from typing import NamedTuple

import ml_dtypes  # noqa: F401  (teaches NumPy "bfloat16" and "float8_*")
import numpy as np
import pytest
import safetensors
import safetensors.numpy
from processes import ROOT

from lowprec.cli import main

INDEX = "model.safetensors.index.json"
DTYPES = {
    "BF16": "bfloat16",
    "F16": "float16",
    "F32": "float32",
    "F8_E4M3": "float8_e4m3fn",
    "I8": "int8",
    "U8": "uint8",
    "I32": "int32",
    "I64": "int64",
}
LLAMA = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "vocab_size": 96,
    "tie_word_embeddings": True,
}
Q, K, V, OUT = (f"model.layers.0.self_attn.{x}_proj.weight" for x in "qkvo")
GATE, UP, DOWN = (f"model.layers.0.mlp.{x}_proj.weight" for x in ("gate", "up", "down"))
PROJECTIONS = (Q, K, V, OUT, GATE, UP, DOWN)
on_each_device = pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
)


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


def run(*arguments):
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        try:
            status = main([*map(str, arguments)])
        except SystemExit as exit:
            status = exit.code
    return Outcome(status, out.getvalue(), err.getvalue())


def run_after(setup, *arguments, **options):
    """The command in a process of its own, once `setup` has run there."""
    code = f"import sys\n{setup}\nfrom lowprec.cli import main\nsys.exit(main())"
    command = [sys.executable, "-c", code, *map(str, arguments), "--device", "cpu"]
    return subprocess.run(command, capture_output=True, text=True, cwd=ROOT, **options)


def report(*arguments, device="cpu"):
    outcome = run(*arguments, "--json", "--device", device)
    assert outcome.status == 0, outcome.err
    return json.loads(outcome.out)


def refusal(*arguments, device="cpu"):
    """The one line that a command fails with."""
    outcome = run(*arguments, "--device", device)
    assert outcome.status != 0 and outcome.out == ""
    assert outcome.err.startswith("lowprec: error: ") and outcome.err.count("\n") == 1, outcome.err
    return outcome.err


def fatal_warnings(written, loader):
    """Those that say that a loader will stop with an error."""
    harmless = "now asks for|only in the first forward|rounds no activations"
    texts = [text for text in written["warnings"] if text.startswith(loader)]
    return [text for text in texts if not re.search(harmless, text)]


def ways_in(message):
    """Each set of options that a refusal or a warning says to add."""
    found = re.findall(r"; (?:the same)?([^;]*?)(?: without --override)? works", message)
    return [shlex.split(options) for options in found]


def advice_in(message):
    return ways_in(message)[0]


def matrix(*shape, seed=0, size=0.05, dtype="bfloat16"):
    return (size * np.random.default_rng(seed).standard_normal(shape)).astype(dtype)


def llama_tensors(dtype="bfloat16"):
    """Each projection has another magnitude, so that a scale in the wrong place shows."""
    shapes = [(128, 128)] * 4 + [(256, 128)] * 2 + [(128, 256)]
    tensors = {
        name: matrix(*shape, seed=at, size=0.03 + 0.01 * at, dtype=dtype)
        for at, (name, shape) in enumerate(zip(PROJECTIONS, shapes, strict=True))
    }
    for norm in ("layers.0.input_layernorm", "layers.0.post_attention_layernorm", "norm"):
        tensors[f"model.{norm}.weight"] = np.ones(128, dtype)
    return tensors | {"model.embed_tokens.weight": matrix(96, 128, seed=9, dtype=dtype)}


def write_model(folder, tensors, config=None, shards=1):
    """With several shards, neighbouring tensors land in different ones."""
    folder.mkdir(parents=True)
    names = [f"model-{at + 1:05}-of-{shards:05}.safetensors" for at in range(shards)]
    names = names if shards > 1 else ["model.safetensors"]
    index = {name: names[at % shards] for at, name in enumerate(tensors)}
    for shard in names:
        its = {name: np.array(tensors[name], order="C") for name in index if index[name] == shard}
        safetensors.numpy.save_file(its, folder / shard, {"format": "pt"})
    if shards > 1:
        (folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": index}))
    if config is not None:
        (folder / "config.json").write_text(json.dumps(config))
    return folder


def write_llama(folder, dtype="bfloat16", shards=1, **changes):
    return write_model(folder, llama_tensors(dtype) | changes, LLAMA | {"dtype": dtype}, shards)


def read_model(folder):
    return {
        name: np.frombuffer(item["data"], DTYPES[item["dtype"]]).reshape(item["shape"])
        for shard in folder.glob("*.safetensors")
        for name, item in safetensors.deserialize(shard.read_bytes())
    }


def read_config(folder):
    return json.loads((folder / "config.json").read_text())


def served_as(folder, *parts):
    """The group that vLLM finds for the module that it joins from these, or None if it is dense."""
    settings = read_config(folder)["quantization_config"]

    def is_hit(target, name):
        return re.match(target[3:], name) if target.startswith("re:") else target == name

    def group_of(name):
        if any(is_hit(target, name) for target in settings["ignore"]):
            return None
        groups = settings["config_groups"].values()
        named = [g for g in groups if any(is_hit(target, name) for target in g["targets"])]
        return next(iter(named + [g for g in groups if "Linear" in g["targets"]]), None)

    first, *others = map(group_of, parts)
    assert all(other is first for other in others)
    return first


def contents(folder):
    files = filter(lambda path: path.is_file(), folder.rglob("*"))
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def dequantized(folder, format="fp32"):
    out = folder.with_name(f"{folder.name}-{format}")
    report("convert", folder, out, "--format", format)
    return read_model(out)


ODD_VALUES = [
    *(None, True, False, 0, -1, 1, 3, 4, 8, 16, 32, 2**63, -(2**70), 0.5, float("nan")),
    *("", "x", "int8", "mxfp4", "gemm", "float16", "int", "float", "group", "block", "tensor"),
    *("re:(", "../x", "\0", "\ud800", ",,", [], [0, 0], [1, 2**70], [2**40, 8], [[]], {}, {"a": 1}),
]


def mutated(document, random):
    """A copy of a JSON document with a few values, at any depth, replaced or removed."""

    def places(node):
        for key in list(node) if isinstance(node, dict) else range(len(node)):
            yield node, key
            if isinstance(node[key], dict | list):
                yield from places(node[key])

    document = copy.deepcopy(document)
    for _ in range(random.choice([1, 1, 2, 3])):
        if found := list(places(document)):
            node, key = random.choice(found)
            if random.random() < 0.2:
                del node[key]
            else:
                node[key] = copy.deepcopy(random.choice(ODD_VALUES))
    return document
