"""What each rank checks when test_torch_distributed.py starts it: `torch_ranks.py DEVICE`."""

import sys
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch_helpers import assert_same, randn

import lowprec as lp
from lowprec.torch import all_gather, all_reduce_amax


def gathers_to_the_whole(device, rank, ranks):
    for sizes in [(128, 128), (256, 37), (0, 5), (0, 0)]:
        whole = randn(sum(sizes[:ranks]), 72, device=device, dtype=torch.bfloat16)
        shard = whole.split(sizes[:ranks])[rank]
        for format, options in [
            ("mxfp6", {}),
            ("int4-g32-asym-bf16", {"axis": 0}),
            ("fp8-128x128", {"scale_layout": "gemm"}),
            ("fp8", {}),
            ("nvfp4", {"scale_layout": "gemm"}),
        ]:
            amax = all_reduce_amax(shard) if format in ("fp8", "nvfp4") else None
            gathered = all_gather(lp.quantize(shard, format, amax=amax, **options))
            assert gathered.data.device == whole.device
            assert_same(gathered, lp.quantize(whole, format, **options))


def sends_only_quantized_bytes(device):
    q = lp.quantize(randn(128, 1024, device=device), "mxfp4", scale_layout="gemm")
    name = "all_gather_single" if hasattr(dist, "all_gather_single") else "all_gather_into_tensor"
    with mock.patch.object(dist, name, wraps=getattr(dist, name)) as gather:
        all_gather(q)
    assert [call.args[1].nbytes for call in gather.call_args_list] == [16, 128 * (512 + 32)]


def shares_a_nan(device, rank, ranks):
    for culprit in range(ranks):
        x = torch.tensor([-torch.nan if rank == culprit else torch.inf], device=device)
        assert all_reduce_amax(x).isnan()
    assert all_reduce_amax(torch.tensor([-torch.inf], device=device)) == torch.inf


def every_rank_refuses_unlike_shards(device, rank):
    x = randn(20, 64, device=device, seed=rank)
    with pytest.raises(ValueError, match="shards must be alike"):
        all_gather(lp.quantize(x, ["mxfp4", "mxfp8"][rank]))
    with pytest.raises(ValueError, match="same amax="):
        all_gather(lp.quantize(x, "fp8"))
    with pytest.raises(ValueError, match="cuts a block"):
        all_gather(lp.quantize(x, "mxfp4", axis=0))


def stays_within_its_group(device, rank):
    group, x = dist.new_group([1]), randn(4, 32, device=device, seed=rank)
    if rank == 1:
        q = lp.quantize(x, "fp8", amax=all_reduce_amax(x, group))
        assert_same(all_gather(q, group), lp.quantize(x, "fp8"))
    else:
        with pytest.raises(ValueError, match="not in group"):
            all_gather(lp.quantize(x, "fp8"), group)


if __name__ == "__main__":
    device = sys.argv[1]
    dist.init_process_group("nccl" if device == "cuda" else "gloo", timeout=timedelta(seconds=120))
    rank, ranks = dist.get_rank(), dist.get_world_size()
    gathers_to_the_whole(device, rank, ranks)
    sends_only_quantized_bytes(device)
    shares_a_nan(device, rank, ranks)
    if ranks == 2:
        every_rank_refuses_unlike_shards(device, rank)
        stays_within_its_group(device, rank)
    dist.barrier()
    sys.stdout.write(f"rank {rank} passed on {dist.get_backend()}\n")
    dist.destroy_process_group()
