"""The checks on a checkpoint that `lowprec verify` makes before transformers loads it."""

import json
import subprocess
import sys
from pathlib import Path
from typing import Any

from lowprec.checkpoints import configs
from lowprec.checkpoints.reading.locate import CONFIG, locate, read_config
from lowprec.files.container import read_header
from lowprec.files.documents import blaming, entry

_SECONDS, _PER_NAME = 10.0, 0.001
# `re` can be stopped only with its process, and is slow on some patterns that `regex` is not.
_TRIAL = """
import json, re, sys
patterns, names = json.load(sys.stdin)
for pattern in patterns:
    try:
        list(map(re.compile(pattern).match, names))
    except Exception:
        pass  # For the loader to report.
"""


def loadable_folder(model: str, is_packed: bool) -> Path:
    """The folder of a model, or a `ValueError` if the loader would misread it or hang on it."""
    location = locate(model)
    folder = location.folder
    if folder is None or not (folder / CONFIG).exists():
        raise ValueError(f"{model} has no {CONFIG}, which transformers needs")
    if Path(model).is_file() and location.shards != locate(str(folder)).shards:
        raise ValueError(f"transformers would read other weights than {model}; give its folder")
    settings = configs.quantization(read_config(folder))
    if settings.get("quant_method") == "lowprec" and not is_packed:
        raise ValueError(f"transformers does not read the lowprec target of {model}; add --packed")
    if not is_packed:
        with blaming(folder / CONFIG):
            _check_patterns(settings, location.shards)
    return folder


def _check_patterns(settings: dict[str, Any], shards: list[Path]) -> None:
    """Try a quantization config's patterns under a timeout, which transformers lacks."""
    groups = entry(settings, "config_groups", dict, {}).values()
    lists = [entry(group, "targets", list, []) for group in groups if isinstance(group, dict)]
    given = [str(text) for texts in (*lists, entry(settings, "ignore", list, [])) for text in texts]
    patterns = [text.removeprefix("re:") for text in given if text.startswith("re:")]
    patterns += map(str, entry(settings, "modules_to_not_convert", list, []))
    if not patterns:
        return
    names = list({name.rpartition(".")[0] for shard in shards for name in read_header(shard)[0]})
    try:
        subprocess.run(
            [sys.executable, "-I", "-S", "-W", "ignore", "-c", _TRIAL],
            input=json.dumps([patterns, names]).encode(),
            timeout=_SECONDS + _PER_NAME * len(names),
        )
    except subprocess.TimeoutExpired:
        raise ValueError(
            "the patterns of its quantization_config take too long to match; simplify them"
        ) from None
