"""The functions that `lowprec.checkpoints` exports, and the whole job of `convert`."""

import os
import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, closing, nullcontext
from pathlib import Path
from typing import Any

from lowprec import registry
from lowprec.checkpoints.devices import Device, choose_device
from lowprec.checkpoints.dialects import TARGETS
from lowprec.checkpoints.notices import needing, warn
from lowprec.checkpoints.planning.advice import plan_with_advice
from lowprec.checkpoints.planning.conversion import Conversion
from lowprec.checkpoints.planning.request import Request, pairs_of, parse_request, storage_name
from lowprec.checkpoints.planning.steps import Stage, Step
from lowprec.checkpoints.reading.model import open_model
from lowprec.checkpoints.text import MOST_CHARACTERS, read_text
from lowprec.checkpoints.writing.output import Output
from lowprec.checkpoints.writing.pipeline import Pipeline
from lowprec.core.arguments import check_choice, check_flag
from lowprec.formats import Format

ACTIVATIONS = ("none", "dynamic")
SHARD_SIZE = "5GB"

# Given a number of bytes, a context whose value is told of each number that has been written.
Progress = Callable[[int], AbstractContextManager[Callable[[int], object]]]


def load(model: str | os.PathLike[str]) -> dict[str, Any]:
    """Read a model's tensors into a dict. It takes anything that `convert` reads.

    Each quantized weight is one `QuantizedArray`, under the name that it would have dense. The
    other tensors are NumPy arrays.
    """
    opened = open_model(os.fspath(model))
    opened.location.check_complete()
    warn(opened.warnings)
    return {weight.name: weight.read() for weight in opened.weights}


def convert(
    model: str | os.PathLike[str],
    out: str | os.PathLike[str],
    format: Format | str,
    *,
    target: str | None = None,
    loader: str | None = None,
    activations: str | None = None,
    skip: Iterable[str] = (),
    overrides: Mapping[str, Format | str] | None = None,
    search: bool = False,
    calibrate: str | os.PathLike[str] | None = None,
    max_shard_size: int | str = SHARD_SIZE,
    dry_run: bool = False,
    force: bool = False,
    device: str = "auto",
) -> dict[str, Any]:
    """Write a model in another format, as `lowprec convert` does, and return the `--json` report.

    Each of the report's warnings is also issued as a `UserWarning`. Codes that are already in the
    wanted format are kept, and others are dequantized to float32 and rounded again. The input's
    activation and KV-cache scales are left out, with a warning. A weight that holds NaN or infinity
    stops the run with its name. It refuses to convert only some of a model's shards, or files with
    no index that are not one set.

    Tensors stream through one at a time, so peak memory is a small multiple of the largest,
    whatever the size of the model or its shards. Fused experts are read one by one where the target
    stores them apart, and a large tensor is requantized in bands.

    **What stays dense.** Only experts and the matrices of Linear modules inside numbered layers are
    quantized. Weights are told by name, and the report gives the reason for each that stays dense.

    - `overrides` can ask for vision and audio towers (which are quantized anyway if the model is
      nothing else), output heads, MoE routers, poolers and projectors outside the layers, and
      `eh_proj` and the indexer's `wk` and `weights_proj`, which vLLM holds dense. It must name the
      part that keeps the weight dense, or match nothing else: `vision_tower` reaches the tower,
      while `fc2` passes it by if the language model has an `fc2` too.
    - It can ask for embeddings and a tied head only under the "lowprec" target.
    - It cannot ask for norms, biases, convolutions, or GPT-2's `Conv1D`, which
      `lowprec.torch.quantize_model` does pack.
    - Up to a third of the values stay dense if transformers would lose their scales, unless
      `loader` is "vllm" or "lowprec": weights that it regroups as it loads, such as `Wqkv` in Nomic
      BERT and Jina v3, and under "hf-fp8" modules named `*weight`, as in Qwen4, and DeepSeek-V4's
      compressors.

    **Joined projections.** vLLM joins sets such as q/k/v, gate/up, `in_proj_qkv`/`in_proj_z` and
    `to_q`/`to_k`/`to_v` into one matrix each. A skip or an override of one member therefore covers
    its set, and likewise all of a layer's experts. A set shares one NVFP4 global scale, and one
    per-tensor FP8 scale where activations are quantized.

    **Fused experts.** Each expert of a 3-D tensor gets its own tensor-wide scale.
    "compressed-tensors" and "hf-fp8" store `experts.N.gate_proj`, `up_proj` and `down_proj`, and
    dequantizing fuses them again where transformers needs that. This holds for the families whose
    layout lowprec knows, among them Qwen3.5-MoE, Llama 4 and Granite. Other fused experts,
    gpt-oss's included, stay dense there, with a warning. "gpt-oss" stores the `_blocks` and
    `_scales` of `gate_up_proj` and `down_proj`, as that model is published. "lowprec" stores the
    3-D tensor, blocked along each expert's inputs.

    **Calibration** runs the unquantized model in transformers, in float32, with autocast and TF32
    off, on the GPU if `convert` uses one. It never runs remote code. It reads the text's first
    131,072 tokens or 1,048,576 characters, in unpadded windows of 512 tokens with the tokenizer's
    special tokens and no chat template. An encoder-decoder gets each window on both sides.

    - An empty or binary file is an error, as is a model that takes no text, has no tokenizer, or
      that transformers cannot run. Fewer than 2,048 tokens, or than twice the widest layer's
      inputs, is a warning.
    - An expert is rounded for the tokens that were routed to it. Where a matrix saw few tokens, its
      Hessian's diagonal is raised by inputs ÷ tokens, so that chance correlations count for less.
      One that saw none, such as an idle expert or a tower, gets only the search, with a warning. If
      that is every matrix, it is an error.
    - Where a weight runs more than once, as in ALBERT and Zamba, every run counts. The first window
      counts the runs, and a weight that later runs more often is an error.
    - A quantized model is run dequantized. Codes in the wanted format are kept unless joined layers
      need a shared scale, with a warning.
    - Memory holds one block or embedding at a time, at most one Hessian for each of its matrices,
      and the hidden states of all the text. A block that runs again later keeps its Hessians until
      it has.
    - With NVFP4 activations, each module gets `input_global_scale`: 2688 ÷ the largest input that
      it saw. A layer's experts share the largest of theirs, and any other module that no token
      reaches is an error. This is the only static activation scale that is written.

    **The output folder** gets the shards, an index, the config, and a copy of the model's other
    files and subfolders, a PEFT adapter included. Files are told by name, so look through it before
    you publish it. The report names all that is left out, other than `.git`, `.cache` and
    `__pycache__`:

    - Hidden files and folders, except `.gitattributes`.
    - Training state, logs, data sets and credentials, such as `checkpoint-500`,
      `training_args.bin`, `trainer_state.json`, `runs`, `wandb`, `*.jsonl` and `*.pem`.
    - Links that lead out of the model, or to the files above. Links are followed within the model's
      folder, into its own part of a hub cache, and into the folder that its config and weights both
      link to. A tokenizer's file or remote code may also link into any cached model, or to a file
      of the same name.
    - Weights that were not read or cannot be, such as `pytorch_model.bin`.
    - Without a `config.json`, anything but tokenizer files, a README and a licence.

    A Git LFS pointer gets a warning, and so does a tokenizer's file or the like that an offline
    cache lists but lacks. A new folder is built under the hidden name `.*.lowprec-partial`, and
    renamed when whole. The command removes it on Ctrl-C, SIGTERM and SIGHUP. A killed process
    leaves it behind, and the next run names it.

    **Replacing a checkpoint** removes the old model's files and none of your own. To tell them
    apart, the index holds a SHA-256 of each file that came with the model, under `lowprec_files`.

    - The config, index and shards are removed, with the recorded files that are unchanged. Where
      there is no record, so is what loaders read: tokenizer and processor files, chat templates,
      the generation config, remote code and sentence-transformers modules.
    - Any other README, Markdown file or `.gitattributes` stays, with a warning if the new model has
      another.
    - Any other file that would be overwritten, or that a loader would mix into the new model, such
      as an edited chat template or an adapter, is refused with nothing changed. All else stays.
    - Wherever it is stopped, the folder opens as the whole old model or the whole new one, so it
      needs room for both. New files are written into `.*.lowprec-swap` inside it. Each name that
      changes becomes a link into there, one rename switches all the links, and the real files then
      take their places.
    - A kill can leave those links, and then **the hidden folder holds the model**, until the next
      write tidies up. A name that only the other model has is then a dangling link. transformers'
      models and tokenizers pass over those, but by its source a processor raises on one in
      `additional_chat_templates`.
    - While one run writes into a folder, another is refused. Where the file system has no locks, a
      run that was killed on another machine counts as running until you delete `lock` in the hidden
      folder.
    - Without symbolic links, as on FAT or by default on Windows, replacing is refused before any
      work. A new or empty folder works there.

    Args:
        model: A file, a model folder or a Hugging Face id.
        out: A folder, never the input. For the "lowprec" target and dense formats it may be one
            `.safetensors` file, unless that would be read as part of a checkpoint beside it.
        format: A format that the target holds. "bf16", "fp16" and "fp32" dequantize, and cast the
            tensors that are in the model's dtype.
        target: "compressed-tensors", "hf-fp8", "gpt-oss" or "lowprec". The default is the first, or
            "gpt-oss" for that model in "mxfp4". A shape that does not fit is refused before
            anything is written, with options that do.
        loader: The command's `--for`: "transformers", "vllm" or "lowprec". The output need only be
            right in that loader. By default, an output that any loader of the target would misread
            is refused.
        activations: "dynamic" has the loader quantize activations too, for "int8-row", FP8, MXFP8
            and MXFP4, and with `calibrate` for NVFP4. It is the default for FP8 experts, which
            "none" undoes. "hf-fp8" always quantizes them.
        skip: Patterns of more weights to leave dense. A pattern is a glob over whole parts of a
            tensor's name on disk ("down_proj", "layers.0.*"), or "re:REGEX" from its start.
        overrides: Maps patterns to other formats, which may be dense. The last match counts, and
            `skip` beats them all.
        search: Whether to search for each block's scale. A per-tensor format has nothing to search,
            so it is refused, or gets a warning if other formats are beside it.
        calibrate: A text file to run GPTQ on (extra `calibrate`), in UTF-8 or UTF-16, with or
            without a byte-order mark, and with any line ends.
        max_shard_size: The size past which a new file starts, in bytes or as in "500MB".
        dry_run: Whether only to check and report, from headers and any text and tokenizer.
        force: Whether to replace a checkpoint at `out`.
        device: "auto", "cpu", "cuda" or "cuda:N". "auto" takes a GPU if one works.
    """
    if target is not None:
        check_choice("target", target, TARGETS)
    if activations is not None:
        check_choice("activations", activations, ACTIVATIONS)
    if not isinstance(calibrate, str | os.PathLike | None):
        raise TypeError(
            f"calibrate is of type {type(calibrate).__name__}; it must be a file's path"
        )
    check_flag("dry_run", dry_run)
    check_flag("force", force)
    text_file = None if calibrate is None else Path(calibrate)
    pairs = pairs_of(overrides)
    request = parse_request(format, target, activations, skip, pairs, search, text_file, loader)
    shard_bytes = byte_count(str(max_shard_size))
    report = run(
        os.fspath(model), Path(out), request, shard_bytes, device, dry_run=dry_run, force=force
    )
    warn(report["warnings"])
    return report


def byte_count(text: str) -> int:
    match = re.fullmatch(r"([0-9]{1,15}(?:\.[0-9]+)?) ?([KMG]?)B?", text.upper())
    if match is None:
        raise ValueError(f"{text!r} is not a size such as 500MB or 5GB")
    return int(float(match[1]) * 1000 ** ["", "K", "M", "G"].index(match[2]))


def run(
    model: str,
    out: Path,
    request: Request,
    shard_bytes: int,
    device_name: str,
    progress: Progress = lambda total: nullcontext(lambda count: None),
    *,
    dry_run: bool,
    force: bool,
) -> dict[str, Any]:
    device = choose_device(device_name)
    # Before a download that a wrong file or a missing package would waste.
    calibrator_for = _calibration(request.calibrate, device) if request.calibrate else None
    conversion = plan_with_advice(open_model(model), request)
    output = Output(conversion, out, force)
    conversion.model.location.check_complete()
    steps = conversion.steps
    calibrator = None
    if calibrator_for and _has_use_for_calibration(steps, device):
        calibrator = calibrator_for(conversion)
    if not dry_run:
        staging = closing(calibrator.stages()) if calibrator else nullcontext([Stage(steps, {})])
        with progress(conversion.nbytes) as advance, staging as stages:
            output.write(stages, device, shard_bytes, advance)
    parts: list[Any] = [conversion, output, *filter(None, [calibrator])]
    return {
        "model": model,
        "out": str(out),
        "format": storage_name(conversion.format),
        "target": conversion.target_name,
        "device": device.label,
        "dry_run": dry_run,
        "rounding": "calibrated" if calibrator else "searched" if request.search else "nearest",
        "calibration_tokens": calibrator.tokens if calibrator else 0,
        "input_bytes": sum(weight.nbytes for weight in conversion.model.weights),
        "output_bytes": conversion.nbytes,
        "converted": [step.weight.name for step in steps if not step.skipped],
        "overridden": {
            step.weight.name: storage_name(step.storage)
            for step in steps
            if not step.skipped and step.storage != conversion.format
        },
        "skipped": {step.weight.name: step.skipped.text() for step in steps if step.skipped},
        "notes": [note for part in parts for note in part.notes],
        "warnings": [warning for part in parts for warning in part.warnings],
    }


def _has_use_for_calibration(steps: list[Step], device: Device) -> bool:
    pipeline, quantized = Pipeline(device), (step for step in steps if step.target)
    return any(s.needs_input_amax or not device.call(pipeline.keeps_codes, s) for s in quantized)


def _calibration(path: Path, device: Device) -> Callable[[Conversion], Any]:
    text = read_text(path)
    with needing("--calibrate", 'torch "transformers>=5.17"'):
        calibrator = registry.calibrator()
    return lambda conversion: calibrator(conversion, text, len(text) == MOST_CHARACTERS, device)
