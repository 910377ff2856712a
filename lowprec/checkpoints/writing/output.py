"""Writing a converted model, which appears only when it is whole."""

import errno
import json
import shutil
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from lowprec.checkpoints.devices import Device
from lowprec.checkpoints.planning.conversion import Conversion
from lowprec.checkpoints.planning.steps import Stage, Step
from lowprec.checkpoints.reading.filenames import listing
from lowprec.checkpoints.reading.locate import CONFIG, INDEX, SINGLE_SHARD, has_suffix
from lowprec.checkpoints.writing import companions, replacement, sharding
from lowprec.checkpoints.writing.pipeline import Pipeline
from lowprec.checkpoints.writing.replacement import Replacement
from lowprec.files import atomic, swapping


class Output:
    """The place that a conversion goes to. The constructor makes every check, and writes nothing.

    With `keeps_tokenizer`, one that the user saved in the folder stays. So does one that was copied
    there, if `origin`, the folder that the model was loaded from, has the same.
    """

    def __init__(
        self,
        conversion: Conversion,
        out: Path,
        force: bool,
        *,
        keeps_tokenizer: bool = False,
        origin: Path | None = None,
    ) -> None:
        # ".." could lead to an existing folder by way of one that is yet to be made.
        self._out = out = out.resolve() if ".." in out.parts or out.is_symlink() else out
        self._conversion, self._force = conversion, force
        self._keeps_tokenizer, self._origin = keeps_tokenizer, origin
        self._is_file = has_suffix(out, ".safetensors") and not out.is_dir()
        if out.exists():
            self._check_is_no_input()
        if self._is_file and conversion.dialect and conversion.dialect.needs_config:
            raise ValueError(
                f"this target needs a {CONFIG}: give a folder, or use --target lowprec"
            )
        self._copies, self.notes, self.warnings = companions.find(conversion.model.location, out)
        if self._is_file:
            self._copies = {}
        if declined := self._plan().declined:
            self.warnings.append(
                f"these in OUT may be your own, so they stay in place of the model's: "
                f"{listing(declined)}"
            )
        self._check_space()
        folders = dict.fromkeys([out, out.parent])
        if left := [path for each in folders for path in each.glob(f".*{atomic.PARTIAL_SUFFIX}")]:
            self.warnings.append(
                f"a run that was killed, or is still going, left {listing(left)}; once it has "
                "ended, that can be deleted"
            )

    def _check_is_no_input(self) -> None:
        out, location = self._out, self._conversion.model.location
        # Links are followed both ways: the input may be a folder of links into the output.
        shards = [*location.shards, *(shard.resolve() for shard in location.shards)]
        if any(out.samefile(path) for shard in shards for path in (shard, shard.parent)):
            raise ValueError(f"{out} is or holds the input, which is never overwritten")
        if location.folder and out.samefile(location.folder):
            raise ValueError(f"{out} is the input, which is never overwritten")

    def _plan(self) -> Replacement:
        """What has to go from OUT as it is at this moment."""
        out, model = self._out, self._conversion.model
        if out.is_dir():
            is_taken = any(p.suffix != atomic.PARTIAL_SUFFIX for p in swapping.entries(out))
        elif (is_taken := out.exists()) and not self._is_file:
            raise ValueError(f"{out} is a file; OUT must be a folder, or end in .safetensors")
        if is_taken and not self._force:
            raise ValueError(f"{out} exists; pass --force to replace it")
        if self._is_file:
            self._check_stands_alone()
        if not out.is_dir():
            return Replacement(set(), [], [], [])
        planned = replacement.plan(out, self._copies, self._keeps_tokenizer, self._origin)
        paths = [*model.location.shards, *self._copies.values()]
        paths += [model.location.folder / CONFIG] if model.location.folder else []
        inputs = {path.resolve() for path in paths}
        for place in planned.old:
            path = out.resolve() / place
            is_rewritten = place in self._copies and self._copies[place].resolve() == path
            if path in inputs and not is_rewritten:
                raise ValueError(f"{out / place} is part of the input, which is never overwritten")
        return planned

    def _check_stands_alone(self) -> None:
        """Refuse a single file that would be read as part of a checkpoint beside it."""
        folder, name = self._out.parent, Path(self._out.name)
        there = replacement.checkpoint_in(folder)
        is_described = Path(INDEX) in there or (there and (folder / CONFIG).exists())
        if is_described and name in (*there, Path(SINGLE_SHARD)):
            raise ValueError(
                f"{self._out} would be read as part of the checkpoint in its folder; give that "
                "folder to replace it all, or give another name"
            )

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
        advance: Callable[[int], object],
    ) -> None:
        """Write the stages, which hold every step, and report bytes done to `advance`."""
        conversion, out, pipeline = self._conversion, self._out, Pipeline(device)
        shards = sharding.split(conversion.steps, shard_bytes)

        def write_shards(files: dict[Path, list[Step]]) -> None:
            with sharding.writing(files, conversion.dialect) as write:
                for stage in stages:
                    pipeline.run(stage, write, advance)

        def fill(folder: Path) -> Replacement:
            write_shards({folder / name: steps for name, steps in shards.items()})
            planned = self._plan()  # Again, since that may have taken hours.
            self._write_beside_shards(folder, shards, planned)
            return planned

        out.parent.mkdir(parents=True, exist_ok=True)
        if self._is_file:
            with atomic.replacing(out) as staged:
                write_shards({staged: conversion.steps})
                self._plan()
        elif out.is_dir():
            with swapping.swapping(out) as swap:
                swap.check(self._plan().old)
                swap.commit(fill(swap.new).old)
        else:
            with atomic.staging(out.parent, out) as staged:
                staged.mkdir()
                fill(staged)
                for path in filter(Path.is_file, staged.rglob("*")):
                    atomic.flush_to_disk(path)
                staged.rename(out)

    def _write_beside_shards(
        self, folder: Path, shards: dict[str, list[Step]], planned: Replacement
    ) -> None:
        conversion = self._conversion
        places = [*self._copies.keys() - {*planned.present, *planned.declined}]
        for place in places:
            (folder / place).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(self._copies[place], folder / place)
        if conversion.config:
            _write_json(folder / CONFIG, conversion.config)
            places.append(Path(CONFIG))
        record = replacement.record_of(self._out, planned.inherited)
        weight_map = {key: name for name in shards for step in shards[name] for key in step.fields}
        index = {
            "metadata": {"total_size": conversion.nbytes},
            replacement.RECORD: record | replacement.record_of(folder, places),
            "weight_map": weight_map,
        }
        _write_json(folder / INDEX, index)


def _write_json(path: Path, document: dict[str, Any]) -> None:
    path.write_text(json.dumps(document, indent=2) + "\n", encoding="utf-8")
