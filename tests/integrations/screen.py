"""Compares a tiny random model of any family with eager attention: padded, packed and generating.

`python -m tests.integrations.screen [family ...]` screens the given families, or all that transformers has.
"""

import copy
import sys
import warnings

import torch
import transformers
from transformers.models.auto import modeling_auto

import gemsattn
from tests.helpers import DEVICE, size

PIECES, VOCABULARY, WIDTH, DIM = [7, 5], 60, 2 * size(16, 64), size(16, 64)
LENGTH = sum(PIECES)
MOST_PARAMETERS = 20_000_000

KINDS = {
    "decoder": (modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, transformers.AutoModelForCausalLM),
    "encoder": (modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES, transformers.AutoModelForMaskedLM),
    "seq2seq": (modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES, transformers.AutoModelForSeq2SeqLM),
    "vision": (modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES, transformers.AutoModelForImageTextToText),
}

# Each family has its own words for its sizes. A setting is changed only where the family has it.
SIZES = {
    WIDTH: "hidden_size d_model n_embd embed_dim dim embedding_size word_embed_proj_dim out_hidden_size lru_width",
    24: "intermediate_size d_ff ffn_dim n_inner encoder_ffn_dim decoder_ffn_dim moe_intermediate_size hidden_dim "
    "shared_expert_intermediate_size shared_intermediate_size intermediate_size_mlp ffn_hidden_size mamba_d_ssm",
    DIM: "head_dim d_kv global_head_dim v_head_dim qk_head_dim kv_lora_rank q_lora_rank o_lora_rank index_head_dim "
    "linear_key_head_dim linear_value_head_dim hidden_size_per_layer_input mamba_d_state mamba_chunk_size",
    DIM // 2: "qk_rope_head_dim qk_nope_head_dim rotary_dim",
    VOCABULARY: "vocab_size vocab_size_per_layer_input decoder_vocab_size",
    5: "sliding_window attention_chunk_size attention_window_size",
    4: "num_experts num_local_experts n_routed_experts moe_num_experts local_attention",
    2: "num_attention_heads num_key_value_heads n_head n_heads num_heads attention_heads encoder_attention_heads "
    "decoder_attention_heads num_experts_per_tok moe_k moe_topk linear_num_key_heads linear_num_value_heads "
    "mamba_n_heads index_n_heads o_groups num_hidden_layers n_layer n_layers num_layers encoder_layers decoder_layers "
    "num_decoder_layers depth",
    1: "n_group topk_group first_k_dense_replace bos_token_id decoder_start_token_id",
    0: "pad_token_id num_kv_shared_layers",
}
# Weights this large give scores of several units, so that a stray key shows.
SETTINGS = {name: value for value, names in SIZES.items() for name in names.split()} | {"initializer_range": 0.2}
MULTI_AXIS = "qwen2_vl_text", "qwen2_5_vl_text", "qwen2_5_omni_text", "paddleocr_vl_text"
OFTEN_UNSET = "num_key_value_heads", "pad_token_id", "head_dim", "vocab_size"


def shrunk(config, changes):
    """Returns the settings of a tiny model like this one. A tower's changes are a dict under its name."""
    given = config.to_dict()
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


def make_pair(kind, family, **changes):
    """Returns the same tiny model on eager attention and on ours."""
    default, auto = transformers.AutoConfig.for_model(family), KINDS[kind][1]
    config = type(default)(**shrunk(default, changes))

    def build(implementation):
        torch.manual_seed(0)
        options = {"attn_implementation": implementation, "experts_implementation": "eager", "dtype": torch.float32}
        return auto.from_config(copy.deepcopy(config), **options).eval()

    with torch.device("meta"):
        if sum(parameter.numel() for parameter in build("eager").parameters()) > MOST_PARAMETERS:
            raise MemoryError(f"{family} did not shrink")
    return build("eager").to(DEVICE), build("gemsattn").to(DEVICE)


def tokens(rows):
    return torch.randint(3, VOCABULARY // 2, (rows, LENGTH), generator=torch.Generator().manual_seed(0)).to(DEVICE)


def padding(side):
    real = torch.ones(2, LENGTH, dtype=torch.long, device=DEVICE)
    real[0, slice(3) if side == "left" else slice(-3, None)] = 0
    return real


def restarting_positions():
    return torch.cat([torch.arange(length, device=DEVICE) for length in PIECES])[None]


def boundaries():
    starts = torch.tensor([0, *PIECES], device=DEVICE).cumsum(0, dtype=torch.int32)
    return {"cu_seq_lens_q": starts, "cu_seq_lens_k": starts, "max_length_q": max(PIECES), "max_length_k": max(PIECES)}


def with_target(model, ids):
    return {"input_ids": ids} | ({"decoder_input_ids": ids[:, 1:]} if model.config.is_encoder_decoder else {})


def padded(model, is_eager):
    real = padding("right")
    logits = model(**with_target(model, tokens(2)), attention_mask=real).logits
    return logits if model.config.is_encoder_decoder else logits[real.bool()]


def packed(model, is_eager, ids=None, **keywords):
    """Runs eager attention on each document alone."""
    ids, positions = tokens(1) if ids is None else ids, restarting_positions()
    if not is_eager:
        return model(**with_target(model, ids), position_ids=positions, **keywords).logits
    pieces = zip(ids.split(PIECES, 1), positions.split(PIECES, 1), strict=True)
    return torch.cat([model(**with_target(model, piece), position_ids=at).logits for piece, at in pieces], 1)


def bounded(model, is_eager, ids=None):
    return packed(model, is_eager, ids, **boundaries())


@torch.no_grad()
def leaks(case, model):
    """Tells whether the second document changes with the first."""
    changed = tokens(1)
    changed[:, : PIECES[0]] += 1
    before, after = (case(model, False, ids)[:, PIECES[0] :] for ids in (tokens(1), changed))
    return bool((before - after).norm() > 1e-4 * before.norm())


def generating(model, is_eager):
    options = {"max_new_tokens": 2, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    if model.config.is_encoder_decoder:
        options["decoder_start_token_id"] = 1
    return torch.stack(model.generate(input_ids=tokens(2), attention_mask=padding("left"), **options).logits)


CASES = {
    "decoder": [padded, packed, bounded, generating],
    "encoder": [padded, packed, bounded],
    "seq2seq": [padded, generating],
    "vision": [padded, packed, bounded, generating],
}


@torch.no_grad()
def error_of(case, ours, expected):
    """Returns the relative error, and how many passes ran on our kernels."""
    gemsattn.reset_stats()
    torch.manual_seed(0)
    got = case(ours, False)
    return float((got - expected).norm() / expected.norm()), sum(gemsattn.stats().kernels.values())


def verdict(case, eager, ours):
    try:
        with torch.no_grad():
            torch.manual_seed(0)
            expected = case(eager, True)
    except Exception:  # the family takes other inputs, or the tiny config does not suit it
        return "untried"
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            error, passes = error_of(case, ours, expected)
        except Exception as failure:
            return "refused" if str(failure).startswith("gemsattn") else f"RAISES({failure!r:.120})"
    if error <= 1e-4:
        return "agrees" if passes else "agrees-unused"
    if case in (packed, bounded) and not leaks(case, ours):
        return "parted"  # the model counts positions by itself, through the whole row
    if any(str(warning.message).startswith("gemsattn") for warning in caught):
        return "warned"
    return f"DIFFERS({error:.0e})" if passes else "differs-unused"


def main(families):
    gemsattn.integrations.transformers.register()
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    for kind, (known, _) in KINDS.items():
        for family in (name for name in known if not families or name in families):
            try:
                pair = make_pair(kind, family)
            except Exception as failure:
                print(kind, family, f"unbuilt({failure!r:.100})", flush=True)
                continue
            cases = [case for case in CASES[kind] if case in CASES["seq2seq"] or not pair[0].config.is_encoder_decoder]
            print(kind, family, *(f"{case.__name__}:{verdict(case, *pair)}" for case in cases), flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
