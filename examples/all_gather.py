"""Gather a sharded weight in NVFP4. Run: torchrun --nproc-per-node=2 examples/all_gather.py"""

import os

import torch
import torch.distributed as dist

import lowprec as lp
from lowprec.torch import all_gather, all_reduce_amax

has_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
if has_gpus:
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl" if has_gpus else "gloo")
rank, ranks = dist.get_rank(), dist.get_world_size()

torch.manual_seed(0)  # Every rank makes the whole weight here, only to check the result.
weight = torch.randn(512 * ranks, 1024).to("cuda" if has_gpus else "cpu", torch.bfloat16)
shard = weight.chunk(ranks)[rank]

# NVFP4 has one scale for the whole tensor, so the ranks first agree on its amax.
q = lp.quantize(shard, "nvfp4", amax=all_reduce_amax(shard))
whole = all_gather(q)

if rank == 0:
    print(f"gathered {whole.shape} from {ranks} ranks")
    print(f"each sent {q.nbytes:,} bytes instead of {shard.nbytes:,}")
    same = torch.equal(whole.dequantize(), lp.fake_quantize(weight, "nvfp4"))
    print(f"equal to quantizing the whole: {same}")
dist.destroy_process_group()
