"""Small random models of transformers' own classes, and what transformers makes of a checkpoint."""

import contextlib
import inspect
import io

import numpy as np
import tokenizers
import torch
import transformers

TOKENS = torch.arange(10, 34)[None]
# Any setting that a config has is cut down to this.
SMALL = {
    **dict.fromkeys(
        ["hidden_size", "d_model", "n_embd", "embed_dim", "embedding_size", "dim"], 128
    ),
    **dict.fromkeys(["out_hidden_size", "word_embed_proj_dim", "projection_dim"], 128),
    **dict.fromkeys(["projector_input_dim", "projector_output_dim", "vision_output_dim"], 128),
    **dict.fromkeys(["intermediate_size", "intermediate_size_mlp", "d_ff", "ffn_dim"], 256),
    **dict.fromkeys(["encoder_ffn_dim", "decoder_ffn_dim", "ffn_hidden_size", "hidden_dim"], 256),
    **dict.fromkeys(["moe_intermediate_size", "shared_expert_intermediate_size"], 128),
    **dict.fromkeys(["shared_intermediate_size", "moe_shared_expert_intermediate_size"], 128),
    **dict.fromkeys(["num_hidden_layers", "num_layers", "n_layer", "n_layers", "depth"], 2),
    **dict.fromkeys(["encoder_layers", "decoder_layers", "num_decoder_layers"], 2),
    **dict.fromkeys(["num_attention_heads", "num_key_value_heads", "num_heads", "n_head"], 2),
    **dict.fromkeys(["encoder_attention_heads", "decoder_attention_heads", "n_heads"], 2),
    **dict.fromkeys(["linear_num_key_heads", "linear_num_value_heads"], 2),
    **dict.fromkeys(["head_dim", "d_kv", "linear_key_head_dim", "linear_value_head_dim"], 64),
    # Every token goes to every expert, so that no rounding changes its route.
    **dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts"], 2),
    **dict.fromkeys(["num_experts_per_tok", "top_k_experts"], 2),
    **dict.fromkeys(["n_group", "topk_group", "n_groups", "first_k_dense_replace"], 1),
    **dict.fromkeys(["q_lora_rank", "kv_lora_rank", "time_step_rank", "mamba_dt_rank"], 128),
    **dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"], 1),
    **dict.fromkeys(["image_size", "max_source_positions"], 32),
    **dict.fromkeys(["chunk_size", "mamba_chunk_size", "patch_size"], 16),
    "num_position_embeddings": 64,
    "vocab_size": 96,
}
ROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [8, 12, 12]}
MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 64, "mamba_d_state": 16}
# The name, kind, class and --skip of each, and the settings that its small model needs.
ARCHITECTURES = {
    "Llama": ("dense", "LlamaForCausalLM", "layers.0", {}),
    "Qwen3": ("dense", "Qwen3ForCausalLM", "down_proj", {"tie_word_embeddings": True}),
    "Gemma 2": ("dense", "Gemma2ForCausalLM", "layers.1.self_attn", {}),
    "Phi-3": ("dense", "Phi3ForCausalLM", "qkv_proj", {}),
    "GPT-NeoX": ("dense", "GPTNeoXForCausalLM", "layers.0", {}),
    "OPT": ("dense", "OPTForCausalLM", "layers.0.fc1", {"word_embed_proj_dim": 256}),
    "Falcon": ("dense", "FalconForCausalLM", "h.0", {}),
    "Mixtral": ("per-expert MoE", "MixtralForCausalLM", "self_attn", {}),
    "Qwen3-MoE": ("per-expert MoE", "Qwen3MoeForCausalLM", "layers.0", {}),
    "PhiMoE": ("per-expert MoE", "PhimoeForCausalLM", "o_proj", {}),
    "DeepSeek-V3": (
        "per-expert MoE",
        "DeepseekV3ForCausalLM",
        "shared_experts",
        {"v_head_dim": 64},
    ),
    "Qwen3.5-MoE": ("fused MoE", "Qwen3_5MoeForConditionalGeneration", "layers.0", {"fused": True}),
    "Llama 4": ("fused MoE", "Llama4ForConditionalGeneration", "layers.0", {}),
    "Granite MoE": ("fused MoE", "GraniteMoeForCausalLM", "experts", {}),
    "gpt-oss": ("fused MoE", "GptOssForCausalLM", "layers.0", {}),
    "LLaVA": ("multimodal", "LlavaForConditionalGeneration", "vision_tower", {}),
    "Gemma 3": ("multimodal", "Gemma3ForConditionalGeneration", "layers.0", {}),
    "Qwen2.5-VL": (
        *("multimodal", "Qwen2_5_VLForConditionalGeneration", "layers.0"),
        {"text_config": {"rope_parameters": ROPE}},
    ),
    "Qwen2-Audio": ("multimodal", "Qwen2AudioForConditionalGeneration", "layers.1.mlp", {}),
    "BERT": ("encoder", "BertForMaskedLM", "layer.0", {}),
    "ModernBERT": ("encoder", "ModernBertForMaskedLM", "Wo", {"intermediate_size": 128}),
    "Nomic BERT": ("encoder", "NomicBertForMaskedLM", "Wqkv", {}),
    "ViT": ("encoder", "ViTModel", "query", {}),
    "T5": ("encoder-decoder", "T5ForConditionalGeneration", "encoder", {}),
    "BART": ("encoder-decoder", "BartForConditionalGeneration", "decoder.layers.0", {}),
    "Whisper": ("encoder-decoder", "WhisperForConditionalGeneration", "encoder", {}),
    "Mamba": ("state-space", "MambaForCausalLM", "x_proj", {}),
    "Mamba2": ("state-space", "Mamba2ForCausalLM", "layers.0", {"num_heads": 4}),
    "Jamba": (
        *("hybrid", "JambaForCausalLM", "mamba"),
        {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
    ),
    "Bamba": ("hybrid", "BambaForCausalLM", "layers.0", MAMBA | {"attn_layer_indices": [1]}),
    "Qwen3.5": ("hybrid", "Qwen3_5ForConditionalGeneration", "in_proj_z", {}),
}


def small_settings(kind, **changes):
    """Arguments for a config class. A dict among `changes` is for the config of that name."""
    defaults, takes = kind(), inspect.signature(kind.__init__).parameters
    settings = {name: value for name, value in SMALL.items() if name in takes}
    for name in {"layer_types", "layers_block_type", "mlp_layer_types"} & takes.keys():
        if kinds := list(dict.fromkeys(getattr(defaults, name) or ())):
            settings[name] = [kinds[0], kinds[-1]]
    for name in kind.sub_configs:
        if (inner := getattr(defaults, name, None)) is not None:
            settings[name] = type(inner)(**small_settings(type(inner), **changes.pop(name, {})))
    return settings | changes


def write_small_model(folder, class_name, fused=False, **changes):
    """Its matrices are large enough for each of them to move the logits."""
    kind = getattr(transformers, class_name)
    torch.manual_seed(0)
    model = kind(kind.config_class(**small_settings(kind.config_class, **changes)))
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if weight.ndim > 1 and min(weight.shape[-2:]) >= 64:
                size = 0.06 * (1 + len(name) % 3 / 2)  # So that a scale in the wrong place shows.
                weight.normal_(0, size)
                if weight.ndim == 3:
                    weight[-1] /= 2
    with quietly():
        model.bfloat16().save_pretrained(folder, save_original_format=not fused)
    return folder


def write_tokenizer(folder):
    """The word "w7" is token 7, and token 1 starts every input."""
    words = tokenizers.models.WordLevel({f"w{n}": n for n in range(SMALL["vocab_size"])}, "w0")
    tokenizer = tokenizers.Tokenizer(words)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing("w1 $A", None, [("w1", 1)])
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    return folder


@contextlib.contextmanager
def quietly():
    with contextlib.redirect_stderr(io.StringIO()):
        yield


def load(folder, class_name):
    """The model, and the names of the weights that it missed or did not expect."""
    with quietly():
        kind = getattr(transformers, class_name)
        torch.manual_seed(0)
        model, found = kind.from_pretrained(folder, output_loading_info=True)
    return model, sorted({*found["missing_keys"], *found["unexpected_keys"]})


def logits(folder, class_name):
    """Raises where the model does not load whole."""
    model, strays = load(folder, class_name)
    if strays:
        raise KeyError(strays[0])
    return logits_of(model)


def logits_of(model):
    config, noise = model.config, torch.Generator().manual_seed(0)
    inputs = {"decoder_input_ids": TOKENS} if config.is_encoder_decoder else {}
    if model.main_input_name == "input_features":
        shape = (1, config.num_mel_bins, 2 * config.max_source_positions)
        inputs["input_features"] = torch.randn(shape, generator=noise).to(model.dtype)
    elif model.main_input_name == "pixel_values":
        inputs["pixel_values"] = torch.randn((1, 3, 32, 32), generator=noise).to(model.dtype)
    else:
        inputs["input_ids"] = TOKENS
    inputs = {name: x.to(model.device) for name, x in inputs.items()}
    if "use_cache" in inspect.signature(model.forward).parameters:
        inputs["use_cache"] = False
    with quietly(), torch.no_grad():
        return model(**inputs)[0].float().cpu().numpy()


def distance(got, wanted):
    return np.linalg.norm(got - wanted) / np.linalg.norm(wanted)
