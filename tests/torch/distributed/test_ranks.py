"""Real processes. The checks are in torch_ranks.py and torch_parallel_ranks.py."""

import pytest
from processes import ROOT, torchrun

pytestmark = pytest.mark.slow


def test_two_gloo_ranks():
    output = torchrun(2, ROOT / "tests/support/torch_ranks.py", "cpu")
    assert output.count("passed on gloo") == 2


@pytest.mark.gpu
def test_one_nccl_rank():
    assert "passed on nccl" in torchrun(1, ROOT / "tests/support/torch_ranks.py", "cuda")


def test_models_on_two_gloo_ranks():
    assert torchrun(2, ROOT / "tests/support/torch_parallel_ranks.py").count("passed") == 2


def test_the_example():
    output = torchrun(2, ROOT / "examples/all_gather.py")
    assert "gathered (1024, 1024) from 2 ranks" in output
    assert "equal to quantizing the whole: True" in output
