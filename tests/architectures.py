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
    "vocab_size": 96,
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
    config, noise = model.config, torch.Generator().manual_seed(0)
    inputs = {"decoder_input_ids": TOKENS} if config.is_encoder_decoder else {}
    if model.main_input_name == "input_features":
        shape = (1, config.num_mel_bins, 2 * config.max_source_positions)
        inputs["input_features"] = torch.randn(shape, generator=noise).to(model.dtype)
    elif model.main_input_name == "pixel_values":
        inputs["pixel_values"] = torch.randn((1, 3, 32, 32), generator=noise).to(model.dtype)
    else:
        inputs["input_ids"] = TOKENS
    if "use_cache" in inspect.signature(model.forward).parameters:
        inputs["use_cache"] = False
    with quietly(), torch.no_grad():
        return model(**inputs)[0].float().numpy()


def distance(got, wanted):
    return np.linalg.norm(got - wanted) / np.linalg.norm(wanted)
