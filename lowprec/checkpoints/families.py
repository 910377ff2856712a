"""What is known of models: the names that they give their parts, and each family's exceptions.

A checkpoint does not name its modules' classes, so names decide. The lists follow the sources of
transformers 5.27 and vLLM 0.36.
"""

import re
from typing import Any, Literal, NamedTuple

# Each of these is the end of a module's name, from one of its dots.
HEAD = r"lm_head(\.\w+)?|embed_out|unembed|output|head|score|classifier|predictions\.decoder"
# Those of the heads that a config's `tie_word_embeddings` ties to the embedding.
TIED_HEAD = r"lm_head(\.decoder)?|embed_out|unembed|predictions\.decoder"
ROUTER = r"gate(\.wg|\.linear)?|router(\.\w+)?|shared_expert_gate"
# vLLM has no quantized form of these: the input of a draft layer, and sparse attention's indexer.
SERVED_DENSE = r"eh_proj|indexer\.(wk|weights_proj)"
NORM = r"\w*norm[0-9]*|ln(_\w+|[0-9]*)"
EMBEDDING = (
    r"(?!embed_out|unembed)"
    r"(\w*embed\w*|(\w+_)?embs?|wte|wpe|vte|shared|codebook|relative_attention_bias)(\.[0-9]+)?"
)
# A part of a name, before any layer's number. Loaders rename towers, but only among these.
TOWER = (
    r"\w*(vision|visual|audio|image|video|sound|merger|qformer|resampler|projectors|tokenizer)\w*"
    r"|(speech|protein)_encoder|vit|sam_model|vqmodel|vpm|apm|codec_model|(token|code)2wav"
)

# What servers join into one matrix: its name, and its members in the order of joining.
JOINED = (
    ("qkv_proj", ("q_proj", "k_proj", "v_proj")),
    ("qkv_proj", ("query", "key", "value")),
    ("qkv_proj", ("q", "k", "v")),
    ("wqkv", ("wq", "wk", "wv")),
    ("to_qkv", ("to_q", "to_k", "to_v")),
    ("add_qkv_proj", ("add_q_proj", "add_k_proj", "add_v_proj")),
    ("qkvr", ("wq_du", "wk_dv", "wv_dv", "wr_du")),
    ("fused_qkv_a_proj", ("q_a_proj", "kv_a_proj_with_mqa")),
    ("fused_wqa_wkv", ("wq_a", "wkv", "wgate")),
    ("in_proj_qkvz", ("in_proj_qkv", "in_proj_z")),
    ("in_proj_ba", ("in_proj_b", "in_proj_a")),
    ("gate_up_proj", ("gate_proj", "up_proj")),
    ("gate_up_proj", ("w1", "w3")),
    ("gate_up_proj", ("c_fc_0", "c_fc_1")),
    ("wi", ("wi_0", "wi_1")),
)
# What some of vLLM's models call a module, or the matrix that they join it into, instead.
SERVED_AS = {
    **dict.fromkeys(["q_proj", "query", "q"], ("qkv",)),
    "k_proj": ("kv_proj",),
    "qkv": ("qkv_proj",),
    "w1": ("w13",),
    "fc1": ("mlp.fc1", "fc13"),
    "fc2": ("mlp.fc2",),
}


class FusedExperts(NamedTuple):
    """All of a layer's experts in two 3-D tensors, the first with gate and up side by side."""

    # What becomes of a matrix for each expert, which is the only quantized form that vLLM reads:
    # transformers "merges" them, keeps them "apart" under compressed-tensors, or "ignores" them.
    # With None, neither loader reads them.
    split: Literal["merges", "apart", "ignores"] | None
    is_transposed: bool = False  # [E, in, out] rather than [E, out, in].
    names: tuple[str, str] = ("experts.gate_up_proj", "experts.down_proj")


class Family(NamedTuple):
    name: str
    experts: FusedExperts | None
    towers: str | None  # The first parts of the names of towers that are not named like one.
    conv1d: str | None  # Modules that hold [in, out] matrices.
    regrouped: str | None  # Modules that transformers rearranges as it loads them, if dense.
    unpacked: str | None  # The same, but it first takes them for quantized, even if dense.
    kept_wide: str | None  # Modules that its FP8 loader holds in float32, without their scales.
    is_unloadable: bool  # It splits or ties some weight in a way that fails once any is quantized.
    keeps_scale_names: bool  # Its FP8 loader does not take every `.scale` for a block scale.
    own_target: str | None  # The dialect that the family is published in.
    reads_weights: bool  # transformers' code for it wants a plain `weight` in each Linear.
    renames: bool  # transformers gives modules inside the layers other names than those on disk.
    is_decoder: bool  # A text generator that is only ever entered through its `forward`.


def _each(model_types: str, fact: Any) -> dict[str, Any]:
    return dict.fromkeys(model_types.split(), fact)


_EXPERTS = {
    **_each(
        """afmoe axk1 axk2 bailing_hybrid beam cohere2_moe deepseek_v2 deepseek_v3 deepseek_v32
        dots1 ernie4_5_moe exaone_moe flex_olmo flint glm4_moe glm4_moe_lite glm4v_moe glm5_next
        glm5_next_text glm_moe_dsa hunyuan_v1_moe hy_v3 kimi_k25 kolibri1 kolibri1_1 laguna
        longcat_flash mellum mimo_v2_flash minicpm5_moe olmoe param2moe qwen2_moe qwen3_5_moe
        qwen3_5_moe_text qwen3_moe qwen3_next qwen3_omni_moe qwen4_exp qwen4_exp_text qwen4_moe
        qwen4_moe_text sarvam_mla sarvam_moe solar_open""",
        FusedExperts("merges"),
    ),
    **_each("llama4 llama4_text", FusedExperts("apart", is_transposed=True)),
    **_each("gemma4 gemma4_text qwen3_vl_moe qwen3_vl_moe_text", FusedExperts("ignores")),
    **_each(
        "granitemoe granitemoehybrid granitemoeshared",
        FusedExperts("ignores", names=("input_linear.weight", "output_linear.weight")),
    ),
    "gpt_oss": FusedExperts(None, is_transposed=True),
}
_TOWERS = {
    **_each(
        """canary cohere_asr cohere_asr_v2 moonshine_streaming pix2struct pp_formulanet
        speech-encoder-decoder vision-encoder-decoder""",
        r"encoder",
    ),
    **_each("granite_speech granite_speech_plus", r"encoder|projector"),
    "cosmos3_omni": r"blocks",
    "deepseek_ocr2": r"qwen2_model",
    "fun_asr_nano": r"multi_modal_projector",
    "nemo_speechlm": r"perception|ctc_timestamp|word_timestamp_encoder",
}
_CONV1D = _each(
    "clvp decision_transformer gpt-sw3 gpt2 imagegpt openai-gpt", r"c_attn|q_attn|c_proj|c_fc"
)
_REGROUPED = {
    **_each("gte nemotron_h_omni radio", r"qkv|qkv_proj|up_gate_proj"),
    **_each("jina_embeddings_v3 kimi_k25 nomic_bert", r"wqkv"),
    **_each("param2moe sarvam_moe", r"query_key_value"),
    **_each("inkling2_loop inkling2_loop_text", r"controllers\.\w+\.\w+_weight"),
    **_each("rf_detr tipsv2_text_model", r"in_proj_weight"),
    "lara_mini": r"linear_attn\.in_proj",
    "mistral_large4": r"attention\.w[qk]",
}
_UNPACKED = {
    **_each("bailing_hybrid glm5_next glm5_next_text kimi_linear olmo_hybrid", r"[qkv]_conv1d"),
    **_each("inkling2 inkling2_loop inkling2_text inkling2_loop_text", r"unembed|lm_head"),
    "minimax_m3_vl": r"(mlp|shared_experts)\.(gate|up)_proj",
    "ovis2_5": r"vte",
    "step3p7": r"moe\.(gate|up)_proj",
}
_KEPT_WIDE = {"deepseek_v4": r"compressor\.(indexer\.)?(wkv|wgate|kv_proj|gate_proj)"}
_UNLOADABLE = _each(
    """deimv2 dinov2 dinov2_with_registers ernie4_5_vl_moe gradium_phonon_tts hrm_text
    inkling_mm_model molmo2 molmo2_text molmo3 molmo3_text nemo_speechlm pp_doclayout_v2
    pp_doclayout_v3 pp_doclayout_v4 qianfan_ocr rt_detr rt_detr_v2 sapiens2 tipsv2
    tipsv2_vision_model unlimited_ocr""",
    True,
)
_KEEPS_SCALE_NAMES = "inkling2"  # The start of a model type.
_OWN_TARGETS = {"gpt_oss": "gpt-oss"}
_READS_WEIGHTS = _each(
    """blt bridgetower clap clip clipseg clvp ctrl cvt d_fine deimv2 diffusion_gemma dinov3_vit
    falcon falcon_mamba funnel gpt_bigcode grounding-dino groupvit hiera ibert ijepa kosmos-2 longt5
    lw_detr mamba mamba2 mask2former mgp-str mlcd mm-grounding-dino modernbert modernbert-decoder
    mt5 nanochat neomme oneformer owlv2 owlvit pi05 pix2struct pop2piano pvt pvt_v2 radio
    recurrent_gemma rt_detr rt_detr_v2 rwkv seggpt siglip siglip2 siglip2_vision_model
    siglip_vision_model swiftformer swin2sr switch_transformers t5 timesformer udop umt5 videoprism
    vitdet vjepa2 xclip xlstm""",
    True,
)
_RENAMES = _each(
    """altclip axk2 bailing_hybrid beit cohere_asr cosmos3_edge cosmos3_omni deepseek_v4 deit dory
    ergo exaone glm5_next gte hy_v3 hy_v4 hy_v4_vl inkling2 inkling2_loop inkling2_loop_text
    inkling2_text jina_embeddings_v3 kimi_k25 kimi_linear laguna lara_mini lfm3 lfm3_vl minicpm5_moe
    minimax_m3_vl mistral_large4 mistral_large4_text nomic_bert param2moe pi0 sarvam_moe segformer
    step3p7 swin vit vit_mae vit_msn""",
    True,
)
_DECODERS = ("ForCausalLM", "ForConditionalGeneration", "LMHeadModel")


def family_of(config: dict[str, Any]) -> Family:
    """What is known of a config's model type, and of its parts' types but for most towers."""
    parts = [config]
    towers: list[dict[str, Any]] = []
    for part in parts:
        for key, inner in part.items():
            if isinstance(inner, dict) and "model_type" in inner:
                (towers if re.fullmatch(TOWER, key) else parts).append(inner)

    def fact(table: dict[str, Any], among: list[dict[str, Any]] = parts) -> Any:
        types = (str(part.get("model_type")) for part in among)
        return next((table[name] for name in types if name in table), None)

    classes = config.get("architectures")
    is_other = isinstance(classes, list) and not all(str(c).endswith(_DECODERS) for c in classes)
    return Family(
        name=str(config.get("model_type", "this model")),
        experts=fact(_EXPERTS),
        towers=fact(_TOWERS),
        conv1d=fact(_CONV1D),
        regrouped=fact(_REGROUPED),
        unpacked=fact(_UNPACKED),
        kept_wide=fact(_KEPT_WIDE),
        is_unloadable=bool(fact(_UNLOADABLE, parts + towers)),
        keeps_scale_names=str(config.get("model_type")).startswith(_KEEPS_SCALE_NAMES),
        own_target=fact(_OWN_TARGETS),
        reads_weights=bool(fact(_READS_WEIGHTS)),
        renames=bool(fact(_RENAMES)),
        is_decoder=not (is_other or any(part.get("is_encoder_decoder") for part in parts)),
    )
