"""Shrinks the default config of any family, so that a random model of it builds and runs in a moment."""

import transformers

from tests.helpers import size

VOCABULARY, WIDTH, DIM = 60, 2 * size(16, 64), size(16, 64)
MARKER = VOCABULARY - 1  # stands in the text for a patch or a sound

# Each family has its own words for its sizes. A setting is changed only where the family has it.
SIZES = {
    WIDTH: "hidden_size d_model n_embd embed_dim dim embedding_size word_embed_proj_dim out_hidden_size lru_width "
    "emb_dim embedding_dim d_latents entity_emb_size hidden_size_global text_hidden_size audio_hidden_size "
    "encoder_hidden_size adapter_in_dim adapter_out_dim codebook_dim projection_dim output_hidden_size "
    "adapter_input_size",
    24: "intermediate_size d_ff ffn_dim n_inner encoder_ffn_dim decoder_ffn_dim moe_intermediate_size hidden_dim "
    "shared_expert_intermediate_size shared_intermediate_size intermediate_size_mlp ffn_hidden_size mamba_d_ssm "
    "expert_ffn_hidden_size shared_experts_intermediate_size",
    DIM: "head_dim d_kv global_head_dim v_head_dim qk_head_dim kv_lora_rank q_lora_rank o_lora_rank index_head_dim "
    "linear_key_head_dim linear_value_head_dim hidden_size_per_layer_input mamba_d_state mamba_chunk_size "
    "linear_head_dim",
    DIM // 2: "qk_rope_head_dim qk_nope_head_dim rotary_dim",
    VOCABULARY: "vocab_size vocab_size_per_layer_input decoder_vocab_size entity_vocab_size "
    "encoder_hash_byte_group_vocab",
    5: "sliding_window attention_chunk_size attention_window_size",
    4: "num_experts num_local_experts n_routed_experts moe_num_experts local_attention zero_expert_num num_filters",
    2: "num_attention_heads num_key_value_heads n_head n_heads num_heads attention_heads encoder_attention_heads "
    "decoder_attention_heads num_experts_per_tok moe_k moe_topk linear_num_key_heads linear_num_value_heads "
    "mamba_n_heads index_n_heads o_groups num_hidden_layers n_layer n_layers num_layers encoder_layers decoder_layers "
    "num_decoder_layers depth num_experts_per_token linear_num_heads num_self_attends_per_block "
    "encoder_num_hidden_layers decoder_num_hidden_layers encoder_num_attention_heads decoder_num_attention_heads "
    "encoder_num_key_value_heads decoder_num_key_value_heads speech_encoder_layers speech_encoder_attention_heads",
    1: "n_group topk_group first_k_dense_replace bos_token_id decoder_start_token_id num_expert_group",
    0: "pad_token_id num_kv_shared_layers",
}
# Weights this large give scores of several units, so that a stray key shows.
SETTINGS = {name: value for value, names in SIZES.items() for name in names.split()} | {"initializer_range": 0.2}
MULTI_AXIS = "qwen2_vl_text", "qwen2_5_vl_text", "qwen2_5_omni_text", "paddleocr_vl_text", "glm4v_text", "glm_ocr_text"
OFTEN_UNSET = "num_key_value_heads", "pad_token_id", "head_dim", "vocab_size", "num_experts_per_tok"


def rotary(*sections, **settings):
    """The sections are in sixteenths of a head."""
    sections = [section * DIM // 16 for section in sections]
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": sections, **settings}}


MAMBA = {"mamba_d_head": WIDTH}
HYBRID = ["linear_attention", "hybrid"]
SMALL_IMAGE = {"image_size": 8, "patch_size": 4}
SWIN = {"image_size": 16, "patch_size": 2, "window_size": 4, "depths": [2], "num_heads": [2]}
QUERIES = {"num_query_tokens": 2, "image_token_index": MARKER}
INDEXER = {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": DIM, "indexer_budget": 8}
FEW_FEATURES = {"adapter_config": {"vision_feature_layer": [1, 0]}}
# What a config needs beyond that, by its model type: settings that depend on each other, or that have no default.
EXCEPTIONS = {
    "bamba": MAMBA | {"attn_layer_indices": [1]},
    "blip_2_vision_model": SMALL_IMAGE,
    "blip_vision_model": SMALL_IMAGE,
    "blip-2": QUERIES,
    "blt": {"num_hidden_layers": 2},
    "beit": SMALL_IMAGE,
    "chameleon": {"vocabulary_map": {"<image>": MARKER}},
    "chameleon_vqgan": {"base_channels": 32},
    "cohere_compass_text": {"rope_parameters": {"full_attention": rotary(2, 2, 4)["rope_parameters"]}},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}},
    "deepseek_ocr2_text": {"mlp_layer_types": ["dense", "sparse"]},
    "deit": {"architectures": ["DeiTForImageClassification"]},
    "diffusion_gemma_text": {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 24},
    "donut-swin": SWIN,
    "dory": {"n_input_layers": 0, "n_recurrent_layers": 2, "n_output_layers": 0},
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1},
    "emu3": {"vocabulary_map": {"<image>": MARKER, "<|extra_200|>": MARKER - 1}},
    "emu3_vqgan": {"base_channels": 32, "channel_multiplier": [1, 1]},
    "ernie4_5_vl_moe_text": rotary(3, 3, 2) | {"moe_intermediate_size": [24, 24]},
    "florence_vision": {"embed_dim": [WIDTH] * 4, "depths": [1] * 4},
    "fun_asr_nano": {"adaptor_config": {"intermediate_size": WIDTH // 4}},
    "glm4v_moe_text": rotary(1, 1, 2, partial_rotary_factor=0.5),
    "glm5_next_text": {"qk_rope_head_dim": 0},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "granite4_vision": {"deepstack_layer_map": [[-1, 0]], "downsample_rate": "1/2", "spatial_target_layers": [1]}
    | {"vision_config": {"hidden_size": 64}},
    "granitemoehybrid": MAMBA | {"layer_types": ["linear_attention", "full_attention"]},
    "hunyuan_vl_text": rotary(2, 2, 2, 2),
    "hy_v4_vl_text": rotary(1, 1, 2),
    "idefics_vision": SMALL_IMAGE,
    "instructblip": QUERIES,
    "instructblip_vision_model": SMALL_IMAGE,
    "instructblipvideo": {"num_query_tokens": 2, "video_token_index": MARKER},
    "instructblipvideo_vision_model": SMALL_IMAGE,
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "janus_vqgan": {"base_channels": 32, "channel_multiplier": [1, 1], "image_token_embed_dim": WIDTH},
    "kolibri1_1": {"index_num_heads": 1, "index_layers": [1]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "longcat_flash": {"head_dim": DIM // 2, "num_layers": 1},
    "mamba2": {"num_heads": 4, "n_groups": 1},
    "mimo_v2_flash": {"num_key_value_heads": 1},
    "molmo2": FEW_FEATURES,
    "molmo3": FEW_FEATURES,
    "moonshine_streaming": {"num_key_value_heads": 2},
    "muse_spark": {"audio_config": {"num_hidden_layers": 4, "hidden_sizes": [WIDTH] * 4}},
    "nemotron_h_omni": {"vision_config": {"video_temporal_patch_size": 2}},
    "qwen2_5_omni_thinker": {"vision_start_token_id": MARKER},
    "qwen3_omni_moe_thinker": {"vision_start_token_id": MARKER},
    "qwen4_exp_text": INDEXER | {"indexer_compress_ratio": 2},
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local"]},
    "step3p7": {"text_config": {"sliding_window": 5}},
    "swin": SWIN,
    "swinv2": SWIN,
    "whisper": {"max_source_positions": 12, "begin_suppress_tokens": None},
    "xlstm": {"qk_dim_factor": 1.0, "hidden_size": 128, "embedding_dim": 128},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"num_hidden_layers": 4, "layers_block_type": HYBRID * 2},
    "zamba2": {"layers_block_type": HYBRID},
    "zaya": {"num_experts_per_tok": 1},
}


def shrunk(config, changes):
    """Returns the settings of a tiny model like this one. A tower's changes are a dict under its name."""
    given, changes = config.to_dict(), EXCEPTIONS.get(config.model_type, {}) | changes
    depth = given.get("num_hidden_layers")
    settings = {name: value for name, value in SETTINGS.items() if isinstance(given.get(name), int | float)}
    settings |= {name: SETTINGS[name] for name in OFTEN_UNSET if name in given}
    if "qk_rope_head_dim" in given:  # latent attention works out its own head dims
        settings = {name: value for name, value in settings.items() if name not in ("head_dim", "qk_head_dim")}
    for name, value in given.items():
        if name in config.sub_configs and value is not None:
            part = getattr(config, name)
            settings[name] = type(part)(**shrunk(part, changes.get(name, {})))
        elif name.endswith("types") and isinstance(value, list) and len(value) == depth:
            settings[name] = [value[0], next((kind for kind in value if kind != value[0]), value[0])]
        elif name == "rope_parameters" and ("mrope_section" in (value or ()) or config.model_type in MULTI_AXIS):
            settings[name] = value | {"mrope_section": [DIM // 8, DIM // 8, DIM // 4]}
    return settings | {name: value for name, value in changes.items() if name not in config.sub_configs}


def tiny_config(family, **changes):
    default = transformers.AutoConfig.for_model(family)
    return type(default)(**shrunk(default, changes))
