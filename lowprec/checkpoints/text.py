"""The text that a model is run on: a user's, or one that is built in."""

import io
import json
from pathlib import Path

from lowprec.files.documents import blaming

MOST_CHARACTERS = 1 << 20
BUILT_IN = """\
The ferry leaves the harbour at seven each morning, whatever the weather. Most of its passengers \
work on the mainland, and they know one another well enough to sit in silence. In winter the \
crossing takes almost an hour, because the captain steers wide of the sandbank to the north.

Bread needs only flour, water, salt and time. Yeast feeds on the sugars in the dough and gives off \
gas, which the gluten holds in small bubbles. A cold kitchen slows all of this down, and many \
bakers think that the loaf tastes better for it.

"Did you remember the tickets?" she asked. He looked in one pocket, and then in the other. "I \
thought that you had them," he said at last, and they both began to laugh.

A prime number has exactly two divisors. The first few are 2, 3, 5, 7, 11 and 13. To see that \
there is no largest one, multiply all the primes on any list and add one: no number on the list \
divides the result, so the list cannot be complete.

def mean(values):
    if not values:
        raise ValueError("the list is empty")
    return sum(values) / len(values)

The Moon has no light of its own. We see the part that faces the Sun, and as the Moon goes round \
the Earth that part seems to grow and shrink. Its pull also raises the tides, which is why the sea \
comes in about fifty minutes later each day.

Thank you for your letter of 14 March. We have looked into the matter, and we agree that you were \
charged twice. The money will be back in your account within five working days. \
Please let us know if there is anything else that we can do.
"""


def read_text(path: Path) -> str:
    """Read a user's UTF-8 or UTF-16 text file, up to `MOST_CHARACTERS` of it."""
    with blaming(path), path.open("rb") as file:
        try:
            text = io.TextIOWrapper(file, json.detect_encoding(file.peek(4))).read(MOST_CHARACTERS)
        except UnicodeDecodeError:
            raise ValueError("it is not UTF-8 or UTF-16 text; save it as UTF-8") from None
        if "\0" in text or not text.strip():
            raise ValueError("it is not text" if text.strip() else "it holds no text")
    return text
