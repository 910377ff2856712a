"""Dividing a converted model among files, and writing them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np

from lowprec.checkpoints.dialects.target import Target
from lowprec.checkpoints.planning.steps import Step
from lowprec.checkpoints.reading.locate import SINGLE_SHARD
from lowprec.files import container

Write = Callable[[str, np.ndarray], None]


def split(steps: Sequence[Step], limit: int) -> dict[str, list[Step]]:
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


@contextmanager
def writing(shards: Mapping[Path, Sequence[Step]], dialect: type[Target] | None) -> Iterator[Write]:
    """A function that writes tensors in any order, keeping open only the unfinished files."""
    fields = {
        path: {name: field for step in steps for name, field in step.fields.items()}
        for path, steps in shards.items()
    }
    shard_of = {name: path for path in shards for name in fields[path]}
    unwritten = {path: len(fields[path]) for path in shards}
    opened: dict[Path, tuple[ExitStack, Write]] = {}

    def file_at(path: Path) -> tuple[ExitStack, Write]:
        if path not in opened:
            metadata = {"format": "pt"}  # transformers asks for it.
            if dialect:
                records = {step.weight.name: step.record for step in shards[path] if step.target}
                metadata |= dialect.metadata(records)
            file = files.enter_context(ExitStack())
            opened[path] = file, file.enter_context(container.writing(path, fields[path], metadata))
        return opened[path]

    def write(name: str, array: np.ndarray) -> None:
        file, write_tensor = file_at(path := shard_of[name])
        write_tensor(name, array)
        unwritten[path] -= 1
        if not unwritten[path]:
            file.close()

    with ExitStack() as files:
        yield write
        for path in shards:  # An empty one is written too, and one that was missed is an error.
            file_at(path)
