"""A Hugging Face cache, laid out as huggingface_hub does it."""

import hashlib
import os

from checkpoint_helpers import contents

COMMIT = "c" * 40


def cache(folder, root, model_id):
    """The snapshot of a folder's files. The blobs of weights are links again, to a shared store."""
    repository = root / f"models--{model_id.replace('/', '--')}"
    snapshot = repository / "snapshots" / COMMIT
    for name, data in contents(folder).items():
        blob = repository / "blobs" / hashlib.sha256(name.encode() + data).hexdigest()
        is_large = name.endswith((".safetensors", "tokenizer.json"))
        stored = root / "blobs" / blob.name[:2] / blob.name if is_large else blob
        for path in (stored, blob, snapshot / name):
            path.parent.mkdir(parents=True, exist_ok=True)
        stored.write_bytes(data)
        for link, target in [(blob, stored)] * is_large + [(snapshot / name, blob)]:
            link.symlink_to(os.path.relpath(target, link.parent))
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(COMMIT)
    return snapshot
