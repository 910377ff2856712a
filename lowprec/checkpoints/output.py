"""Writing a converted model, which appears only when it is whole."""

import errno
import filecmp
import json
import shutil
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from lowprec.checkpoints import companions, sharding
from lowprec.checkpoints.companions import DESCRIPTIONS, is_named, listing
from lowprec.checkpoints.conversion import Conversion
from lowprec.checkpoints.devices import Device
from lowprec.checkpoints.locate import (
    CONFIG,
    INDEX,
    NUMBERED_SHARD,
    SINGLE_SHARD,
    has_suffix,
    indexed_shards,
    locate,
)
from lowprec.checkpoints.pipeline import Pipeline
from lowprec.checkpoints.steps import Stage, Step
from lowprec.files import atomic


class Output:
    """The constructor makes every check, and changes nothing."""

    def __init__(self, conversion: Conversion, out: Path, force: bool) -> None:
        # ".." could lead to an existing folder by way of one that is yet to be made.
        self._out = out = out.resolve() if ".." in out.parts or out.is_symlink() else out
        self._conversion = conversion
        self._is_file = has_suffix(out, ".safetensors") and not out.is_dir()
        if out.exists():
            self._check_existing(force)
        if self._is_file and conversion.dialect and conversion.dialect.needs_config:
            raise ValueError(
                f"this target needs a {CONFIG}: give a folder, or use --target lowprec"
            )
        self._copies, self.notes, self.warnings = companions.find(conversion.model.location, out)
        if self._is_file:
            self._copies = {}
        self._check_copies()
        self._check_space()
        if out.is_dir() and (strays := _strays(out)):
            self.warnings.append(
                f"these in OUT are deleted as a checkpoint's, though no loader would read them "
                f"there: {listing(strays)}"
            )
        folders = dict.fromkeys([out, out.parent])
        if left := [path for each in folders for path in each.glob(f".*{atomic.PARTIAL_SUFFIX}")]:
            self.warnings.append(
                f"a run that was killed, or is still going, left {listing(left)}; once it has "
                "ended, that can be deleted"
            )

    def _check_existing(self, force: bool) -> None:
        out, location = self._out, self._conversion.model.location
        # Links are followed both ways: the input may be a folder of links into the output.
        shards = [*location.shards, *(shard.resolve() for shard in location.shards)]
        if any(out.samefile(path) for shard in shards for path in (shard, shard.parent)):
            raise ValueError(f"{out} is or holds the input, which is never overwritten")
        if location.folder and out.samefile(location.folder):
            raise ValueError(f"{out} is the input, which is never overwritten")
        if not out.is_dir() and not self._is_file:
            raise ValueError(f"{out} is a file; OUT must be a folder, or end in .safetensors")
        is_empty = out.is_dir() and all(p.suffix == atomic.PARTIAL_SUFFIX for p in out.iterdir())
        if not is_empty and not force:
            raise ValueError(f"{out} exists; pass --force to replace it")

    def _check_copies(self) -> None:
        """What a copy would land on."""
        inputs = {path.resolve() for path in self._copies.values()}
        replaced: list[Path] = []
        kept: list[Path] = []
        for place, source in self._copies.items():
            path = self._out / place
            if path.is_dir() or any((self._out / above).is_file() for above in place.parents):
                raise ValueError(f"{path} cannot be written: a file or folder is in its way")
            if path.is_file() and not filecmp.cmp(source, path, shallow=False):
                if path.parent.resolve() / path.name in inputs:
                    raise ValueError(f"{path} is part of the input, which is never overwritten")
                # No loader reads these, and they are the likeliest to be the user's own writing.
                is_prose = is_named(path, ("*.md", "readme*", ".git*"))
                (kept if is_prose else replaced).append(place)
        self._copies = {place: path for place, path in self._copies.items() if place not in kept}
        for verb, places in (("replace", replaced), ("differ, but do not replace", kept)):
            if places:
                self.warnings.append(f"the model's files {verb} these in OUT: {listing(places)}")

    def _check_space(self) -> None:
        out = self._out
        needed = self._conversion.nbytes + sum(p.stat().st_size for p in self._copies.values())
        free = shutil.disk_usage(next(filter(Path.exists, [out, *out.absolute().parents]))).free
        if needed > free:
            reason = f"No space for {needed:,} bytes ({free:,} are free)"
            raise OSError(errno.ENOSPC, reason, str(out))

    def write(
        self,
        stages: Iterable[Stage],
        device: Device,
        shard_bytes: int,
        advance: Callable[[int], Any],
    ) -> None:
        """The stages hold every step. `advance` is told of each number of bytes that is done."""
        conversion, out, pipeline = self._conversion, self._out, Pipeline(device)

        def write_shards(shards: dict[Path, list[Step]]) -> None:
            with sharding.writing(shards, conversion.dialect) as write:
                for stage in stages:
                    pipeline.run(stage, write, advance)

        out.parent.mkdir(parents=True, exist_ok=True)
        if self._is_file:
            with atomic.replacing(out) as staged:
                write_shards({staged: conversion.steps})
            return

        # An existing folder may be a mount point, so its files are staged inside it.
        with atomic.staging(out if out.is_dir() else out.parent, out) as staged:
            staged.mkdir()
            shards = sharding.split(conversion.steps, shard_bytes)
            write_shards({staged / name: steps for name, steps in shards.items()})
            for place, path in self._copies.items():
                (staged / place).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(path, staged / place)
            index = {key: name for name in shards for step in shards[name] for key in step.fields}
            _write_json(
                staged / INDEX, {"metadata": {"total_size": conversion.nbytes}, "weight_map": index}
            )
            if conversion.config:
                _write_json(staged / CONFIG, conversion.config)
            _publish(staged, out)


def _write_json(path: Path, document: dict[str, Any]) -> None:
    path.write_text(json.dumps(document, indent=2) + "\n", encoding="utf-8")


def _publish(staged: Path, out: Path) -> None:
    """In an existing folder, the old checkpoint goes and all else stays."""
    new = [path.relative_to(staged) for path in staged.rglob("*") if path.is_file()]
    for place in new:
        atomic.flush_to_disk(staged / place)
    if not out.is_dir():
        staged.rename(out)
        return
    # The config goes first and comes last, so that no loader opens a mixture.
    for path in _old_checkpoint(out):
        path.unlink()
    for place in sorted(new, key=lambda place: (place == Path(CONFIG), place == Path(INDEX))):
        (out / place).parent.mkdir(parents=True, exist_ok=True)
        shutil.move(staged / place, out / place)


def _strays(out: Path) -> list[Path]:
    """Files that must go, or loaders would mistake them, but that are no whole checkpoint's."""
    try:
        shards = locate(str(out)).shards
    except (OSError, ValueError):
        shards = []
    return [
        path.relative_to(out)
        for path in _old_checkpoint(out)
        if not shards or (has_suffix(path, ".safetensors") and path not in shards)
    ]


def _old_checkpoint(out: Path) -> list[Path]:
    """Its config, then its index and shards."""
    named = {INDEX, SINGLE_SHARD} | {
        n for n in indexed_shards(out) if has_suffix(n, ".safetensors")
    }

    def is_own(name: str) -> bool:
        numbered = NUMBERED_SHARD.fullmatch(name)
        return name in named or bool(numbered and numbered[1] == "model")

    files = [path for path in out.iterdir() if not path.is_dir()]
    return [p for p in files if is_named(p, DESCRIPTIONS)] + [p for p in files if is_own(p.name)]
