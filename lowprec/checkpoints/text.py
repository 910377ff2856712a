"""Reading the text that a user gives a model to run on."""

import codecs
from pathlib import Path

from lowprec.files.documents import blaming

MOST_BYTES = 1 << 20


def read_text(path: Path) -> str:
    """No more than its first `MOST_BYTES`."""
    with blaming(path):
        with path.open("rb") as file:
            data = file.read(MOST_BYTES)
        is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        try:  # An incremental decoder lets the last character be cut short.
            text = codecs.getincrementaldecoder("utf-16" if is_wide else "utf-8-sig")().decode(data)
        except UnicodeDecodeError:
            raise ValueError("it is not UTF-8 or UTF-16 text") from None
        if "\0" in text or not text.strip():
            raise ValueError("it is not text" if text.strip() else "it holds no text")
    return text
