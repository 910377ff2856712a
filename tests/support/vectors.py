"""Files that other libraries wrote, which are kept outside the project."""

import os
from pathlib import Path

import pytest
from processes import ROOT

FOLDER = Path(os.environ.get("LOWPREC_VECTORS") or ROOT.parent / "shared" / "vectors")


def vector(name):
    if not (FOLDER / name).exists():
        stop = pytest.fail if os.environ.get("CI") else pytest.skip
        stop(f"{name} is not in {FOLDER}; set LOWPREC_VECTORS to the recorded vectors' folder")
    return FOLDER / name
