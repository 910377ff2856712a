"""Read and convert model checkpoints, with no need of PyTorch.

A *model* is a `.safetensors` or `.npy` file, a model folder, or a Hugging Face id (extra `hub`). A
file or folder of that name comes first, and `./name` is never taken for an id. Offline, an id opens
with whatever is in the cache. A file named `model*.safetensors` is read with the `config.json`
beside it.

In a folder, lowprec reads the weights that transformers would: the config's `transformers_weights`,
else `model.safetensors`, else the index. It warns if an index names other files.

**Quantized input.** All of `convert`'s targets are read, and so are these, without their libraries.
The `quantization_config` may be under `text_config`.

- GPTQ in 2, 3, 4 and 8 bits, as `gptq` or `gptq_v2`, with `dynamic` overrides or a
  `quantize_config.json`. Codes are kept as "int4-g128-fp16" and the like, with "-asym-zp" unless
  every zero point is in the middle. No format holds the reordered columns of `desc_act`, so there
  `convert` and `load` take the exact values.
- AWQ's 4-bit `gemm`, as "int4-g128-asym-zp-fp16" and the like.
- bitsandbytes NF4, with nested scales and any `quant_storage`, as "nf4". Where blocks cross rows,
  groups are shorter; if those would be no multiple of 8, only the values are kept. Its FP4 becomes
  "fp8-1x64" and its int8 "int8-row", within float32's rounding.
- ModelOpt's NVFP4, FP8 and MXFP8.
- DeepSeek-V4-Flash's block FP8 and MXFP4 experts, and Mistral Small 4's per-tensor FP8. These two
  follow transformers' source: no published file of either has been opened.

A global scale of zero or nearly zero gives finite values and a warning. Codes without their scale
are an error, and so is a scale or zero point that the config has no use for. Plain F4, F6 and FNUZ
tensors are listed and copied.

**Not read:** pickled weights; GGUF; other packings of GPTQ and AWQ, such as Marlin's or `gemv`; and
compressed-tensors with sparse storage, rotations or reordered columns.

**Limits.**

- A safetensors header or an index may have 100,000,000 bytes, and a config 16,000,000. Each may
  have 6,000,000 keys and values. Larger ones are refused unparsed.
- `re:` patterns, yours or a config's, are refused once matching has taken 2 seconds more than a
  millisecond for each name. A config's may have 500,000 characters in all, with repeats such as
  `{100}` written out.
- A shard's name in an index may not be absolute or hold `..`. A shard may be a link to anywhere.
"""

from lowprec.checkpoints.api import convert, load

__all__ = ["convert", "load"]
