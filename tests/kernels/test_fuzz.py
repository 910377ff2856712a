"""A seeded differential fuzzer: the GPU against the CPU, and the CPU against the formulas.

A kernel takes far longer to compile than to run, so each drawn `Setup`, which fixes all that a
kernel depends on, is tried on many shapes and values. LOWPREC_FUZZ_CASES sets the number of cases.
"""

import pytest
from fuzzing import (
    CASES_PER_SETUP,
    SHARDS,
    check_against_reference,
    check_cpu_against_formulas,
    fuzz,
    vary_kernels,
)


@pytest.mark.gpu
@pytest.mark.parametrize("shard", range(SHARDS))
def test_gpu_against_cpu(shard, request):
    vary_kernels(request, shard)
    fuzz(check_against_reference, shard, CASES_PER_SETUP)


@pytest.mark.parametrize("shard", range(SHARDS))
def test_cpu_against_formulas(shard):
    fuzz(check_cpu_against_formulas, shard, 1)
