"""Writing a converted model, which appears only when it is whole."""

import errno
import json
import os
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from lowprec.checkpoints.conversion import Conversion, Step
from lowprec.checkpoints.devices import Device
from lowprec.checkpoints.locate import CONFIG, INDEX, SINGLE_SHARD, is_description
from lowprec.checkpoints.pipeline import Pipeline
from lowprec.files import atomic, container


def _is_single_file(out: Path) -> bool:
    return out.suffix == ".safetensors" and not out.is_dir()


def _settled(out: Path) -> Path:
    """Without "..", which could lead to an existing folder by way of one that is yet to be made."""
    return out.resolve() if ".." in out.parts else out


def check_output(conversion: Conversion, out: Path, force: bool) -> None:
    out = _settled(out)
    location, target = conversion.model.location, conversion.target
    if out.exists():
        # Links are followed both ways: the input may be a folder of links into the output.
        shards = [*location.shards, *(shard.resolve() for shard in location.shards)]
        if any(out.samefile(path) for shard in shards for path in (shard, shard.parent)):
            raise ValueError(f"{out} is or holds the input, which is never overwritten")
        if location.folder and out.samefile(location.folder):
            raise ValueError(f"{out} is the input, which is never overwritten")
        if not out.is_dir() and not _is_single_file(out):
            raise ValueError(f"{out} is a file; OUT must be a folder, or end in .safetensors")
        is_empty = out.is_dir() and all(p.suffix == atomic.PARTIAL_SUFFIX for p in out.iterdir())
        if not is_empty and not force:
            raise ValueError(f"{out} exists; pass --force to replace it")
    if _is_single_file(out) and target and target.needs_config:
        raise ValueError(f"this target needs a {CONFIG}: give a folder, or use --target lowprec")
    free = shutil.disk_usage(next(filter(Path.exists, [out, *out.absolute().parents]))).free
    if conversion.nbytes > free:
        reason = f"No space for {conversion.nbytes:,} bytes ({free:,} are free)"
        raise OSError(errno.ENOSPC, reason, str(out))


def write_output(
    conversion: Conversion,
    out: Path,
    device: Device,
    shard_bytes: int,
    advance: Callable[[int], Any],
) -> None:
    """`advance` is told of each number of input bytes that has been dealt with."""
    pipeline, target = Pipeline(conversion.target, device), conversion.target

    def write_shard(path: Path, steps: Sequence[Step]) -> None:
        fields = {name: field for step in steps for name, field in step.fields.items()}
        metadata = {"format": "pt"}  # transformers asks for it.
        if target:
            metadata |= target.metadata([step.weight for step in steps if step.quantize])
        with container.writing(path, fields, metadata) as write:
            pipeline.run(steps, write, advance)

    out = _settled(out)
    out.parent.mkdir(parents=True, exist_ok=True)
    if _is_single_file(out):
        with atomic.replacing(out) as staged:
            write_shard(staged, conversion.steps)
        return

    # An existing folder may be a mount point, so its files are staged inside it.
    with atomic.staging(out if out.is_dir() else out.parent, out) as staged:
        staged.mkdir()
        shards = _split(conversion.steps, shard_bytes)
        for name, steps in shards.items():
            write_shard(staged / name, steps)
        for path in conversion.model.location.companions:
            shutil.copyfile(path, staged / path.name)
        index = {key: name for name in shards for step in shards[name] for key in step.fields}
        _write_json(
            staged / INDEX, {"metadata": {"total_size": conversion.nbytes}, "weight_map": index}
        )
        if conversion.config:
            _write_json(staged / CONFIG, conversion.config)
        _publish(staged, out)


def _split(steps: Sequence[Step], limit: int) -> dict[str, list[Step]]:
    shards: list[list[Step]] = [[]]
    used = 0
    for step in steps:
        if used and used + step.nbytes > limit:
            shards.append([])
            used = 0
        shards[-1].append(step)
        used += step.nbytes
    if len(shards) == 1:
        return {SINGLE_SHARD: shards[0]}
    return {
        f"model-{number:05}-of-{len(shards):05}.safetensors": shard
        for number, shard in enumerate(shards, 1)
    }


def _write_json(path: Path, document: dict[str, Any]) -> None:
    path.write_text(json.dumps(document, indent=2) + "\n", encoding="utf-8")


def _publish(staged: Path, out: Path) -> None:
    """In an existing folder, the old checkpoint goes and all else stays."""
    new = sorted(staged.iterdir(), key=lambda path: (path.name == CONFIG, path.name == INDEX))
    for path in new:
        atomic.flush_to_disk(path)
    if not out.is_dir():
        staged.rename(out)
        return
    # The config goes first and comes last, so that no loader opens a mixture.
    for path in [*filter(is_description, out.iterdir()), *out.glob("model*.safetensors")]:
        path.unlink()
    for path in new:
        os.replace(path, out / path.name)
