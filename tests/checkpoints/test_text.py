"""Text files as editors save them."""

import pytest

from lowprec.checkpoints.text import MOST_CHARACTERS, read_text

TEXT = "Naïve café, 世界.\nThe second line.\n"


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le"])
@pytest.mark.parametrize("repeats", [1, 40_000])
def test_a_mark_and_line_ends_change_nothing(tmp_path, encoding, newline, repeats):
    (tmp_path / "text").write_text(TEXT * repeats, encoding=encoding, newline=newline)
    assert read_text(tmp_path / "text") == (TEXT * repeats)[:MOST_CHARACTERS]


def test_a_code_page_is_refused_with_advice(tmp_path):
    (tmp_path / "text").write_text("Naïve café.", encoding="cp1252")
    with pytest.raises(ValueError, match=r"not UTF-8 or UTF-16 text; save it as UTF-8"):
        read_text(tmp_path / "text")
