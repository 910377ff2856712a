"""Packed models, low-precision training and collectives, for PyTorch 2.11 or later.

The functions of `lowprec` take tensors without this module. For them:

- Outputs and scratch come from PyTorch's allocator. A full GPU raises `torch.OutOfMemoryError`, and
  later calls work.
- Sparse and meta tensors, and those whose storage was freed or shrunk, are refused. So is a
  `DTensor`, except by `fake_quantize`: pass `x.to_local()`. A call leaves a storage resizable, as
  FSDP needs; only sharing a CPU array through `q.to` pins it.
- Gradients pass through `fake_quantize`, to the dense operands of `matmul`, and from the sum of
  `fused.rms_norm`. Every other output is detached. `out=` and `q[index] = x` count as in-place
  changes. The transforms of `torch.func` are not supported.

**Under `torch.compile`**, calls run the same kernels and give the same bytes. Shapes may be
dynamic, and quantized arrays may be arguments and return values. For `mode="reduce-overhead"`, make
state objects with `like=`.

- These stay in the graph, with every option: the quantizing and fused functions, `dequantize`,
  `amax`, `matmul`, `scaled_mm`, `Linear`, `RandomState`, `DelayedScaling` and its `update`,
  indexing, writing, `at`, transposes, `reshape`, `copy`, `stack`, `empty`, `zeros`, `q.to(device)`,
  `update_usage`, `with_scale_layout`, `typed`, `to_blocked` and `from_blocked`.
- These break it: arrays that are not tensors, `q.to` another framework, `gptq`, and whatever reads
  values on the host, as `state_dict` does, and `concatenate` or a write when it compares
  tensor-wide scales. So does an `out` whose fields are views of different dtypes.
- A state object also breaks it in code that the backward pass may recompute (a checkpoint, or an
  `activation_memory_budget` below 1), and when it is first used under `no_grad` or
  `inference_mode`, which `like=` avoids. Under a checkpoint, eager or not, the recomputed cast uses
  its state a second time. None of this applies to a `Linear`'s own state.

`torch.export`, `make_fx` and dispatch modes see each call as an operator. An exported program keeps
the gradients of `fake_quantize`, `matmul` and `Linear`, and loads wherever this module is imported.
`torch.jit.trace` takes `Linear` and refuses the rest.
"""

from lowprec.formats.recipes import Recipe
from lowprec.torch.distributed.collectives import all_gather, all_reduce_amax
from lowprec.torch.matmul import scaled_mm
from lowprec.torch.serving.loading import from_pretrained
from lowprec.torch.serving.modules import QuantizedLinear
from lowprec.torch.serving.quantizing import quantize_model
from lowprec.torch.serving.saving import save_pretrained
from lowprec.torch.serving.unpacking import dequantize_model
from lowprec.torch.training.controls import reuse_weights, share_scales, update_scales
from lowprec.torch.training.linear import Linear
from lowprec.torch.training.swapping import swap_linear

__all__ = [
    "Linear",
    "QuantizedLinear",
    "Recipe",
    "all_gather",
    "all_reduce_amax",
    "dequantize_model",
    "from_pretrained",
    "quantize_model",
    "reuse_weights",
    "save_pretrained",
    "scaled_mm",
    "share_scales",
    "swap_linear",
    "update_scales",
]
