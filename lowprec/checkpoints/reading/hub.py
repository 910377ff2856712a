"""Models on Hugging Face, and their place in its cache."""

import re
from pathlib import Path
from typing import Any

_FILE_SUFFIXES = (".safetensors", ".npy", ".npz", ".json", ".bin", ".pt", ".pth", ".ckpt")


def is_model_id(text: str) -> bool:
    """Whether it has the form `name` or `owner/name`, and not that of a file."""
    is_file = text.lower().endswith(_FILE_SUFFIXES)
    return not is_file and re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", text) is not None


def download(model_id: str, options: dict[str, Any]) -> tuple[Path, tuple[Path, ...]]:
    """Fetch a model: its folder in the cache and, when offline, the files that this lacks."""
    try:
        import huggingface_hub as hub
    except ImportError:
        raise ImportError(
            f"{model_id} is not a file or folder. To fetch it from Hugging Face, run: "
            "pip install huggingface_hub"
        ) from None
    try:
        return Path(hub.snapshot_download(model_id, **options)), ()
    except Exception as error:  # Its errors share no base class, and change with its HTTP client.
        if snapshot := getattr(error, "snapshot_path", None):  # transformers fetches only a part.
            folder = Path(snapshot)
            files = hub.get_cached_repo_tree(
                model_id, revision=folder.name, cache_dir=options.get("cache_dir")
            )
            return folder, tuple(Path(f.path) for f in files if not (folder / f.path).exists())
        reason = " ".join(str(error).split())
        raise OSError(
            f"{model_id} is not a file or folder, and Hugging Face did not supply it: {reason}"
        ) from error


def repository_of(path: Path) -> Path | None:
    """The cached model whose blob this links to. A blob may be a link again, to a shared store."""
    while path.exists() and path.is_symlink():
        target = path.parent / path.readlink()
        path = target.parent.resolve() / target.name
        if path.parent.name == "blobs" and path.parent.parent.name.startswith("models--"):
            return path.parent.parent
    return None
