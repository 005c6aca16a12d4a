"""Compares a tiny random model of any family with eager attention: padded, packed and generating.

`python -m tests.integrations.screen [family ...]` screens the given families, or all that transformers has.
"""

import collections
import copy
import inspect
import sys
import warnings

import torch
import transformers
from transformers.models.auto import modeling_auto

import gemsattn
from tests import quick_interpreter
from tests.helpers import DEVICE, ON_GPU
from tests.integrations.tiny_configs import VOCABULARY, WIDTH, tiny_config

PIECES = [7, 5]
LENGTH = sum(PIECES)
MOST_PARAMETERS = 100_000_000

KINDS = {
    "decoder": (modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, transformers.AutoModelForCausalLM),
    "encoder": (modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES, transformers.AutoModelForMaskedLM),
    "seq2seq": (modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES, transformers.AutoModelForSeq2SeqLM),
    "vision": (modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES, transformers.AutoModelForImageTextToText),
    "speech": (modeling_auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES, transformers.AutoModelForSpeechSeq2Seq),
    "sound": (modeling_auto.MODEL_FOR_CTC_MAPPING_NAMES, transformers.AutoModelForCTC),
    "image": (modeling_auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES, transformers.AutoModelForImageClassification),
}


def make_pair(kind, family, **changes):
    """Returns the same tiny model on eager attention and on ours."""
    config, auto = tiny_config(family, **changes), KINDS[kind][1]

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


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(DEVICE)


def media(model, rows, length):
    """Returns the images or sounds without which the model does not run."""
    parameters, config = inspect.signature(model.forward).parameters, model.config
    if "pixel_values" in parameters and parameters["pixel_values"].default is inspect.Parameter.empty:
        side = config.vision_config.image_size
        question = {"qformer_input_ids": tokens(rows)} if "qformer_input_ids" in parameters else {}
        frames = (4,) if config.model_type.endswith("video") else ()
        return {"pixel_values": noise(rows, *frames, 3, side, side), **question}
    if config.model_type == "idefics":
        side, sees = config.vision_config.image_size, torch.ones(rows, length, 1, dtype=torch.bool, device=DEVICE)
        return {"pixel_values": noise(rows, 1, 3, side, side), "image_attention_mask": sees}
    if "image_embeds_position_mask" in parameters and hasattr(config, "latent_query_num"):
        nowhere = torch.zeros(rows, length, dtype=torch.long, device=DEVICE)
        return {"image_embeds": noise(rows, 0, WIDTH), "image_embeds_position_mask": nowhere}
    if model.main_input_name == "flattened_patches":
        return {"flattened_patches": noise(rows, LENGTH, 2 + config.vision_config.patch_embed_hidden_size).abs()}
    if "bbox" in parameters and config.is_encoder_decoder:
        return {"bbox": noise(rows, length, 4).abs()}
    if model.main_input_name == "input_values":
        return {"input_values": noise(rows, 400 * LENGTH)}
    if model.main_input_name != "input_features":
        return {}
    if hasattr(config, "num_mel_bins") and hasattr(config, "max_source_positions"):
        return {"input_features": noise(rows, config.num_mel_bins, 2 * config.max_source_positions)}
    names = "num_mel_bins", "feature_projection_input_dim", "input_feat_per_channel", "input_dim"
    tower = getattr(config, "encoder_config", config)
    return {"input_features": noise(rows, 8 * LENGTH, next(getattr(tower, n) for n in names if hasattr(tower, n)))}


def inputs(model, ids, real=None):
    """Sounds or patches may take the place of the text. Its mask is then stretched over them."""
    given = media(model, *ids.shape)
    source = given.get(model.main_input_name)
    if source is None or model.main_input_name == "pixel_values":
        return {"input_ids": ids, **given} | ({} if real is None else {"attention_mask": real})
    return given | {"attention_mask": real.sort(descending=True).values.repeat_interleave(source.shape[1] // LENGTH, 1)}


def logits(model, ids, real=None, **keywords):
    target = {"decoder_input_ids": ids[:, 1:]} if model.config.is_encoder_decoder else {}
    return model(**inputs(model, ids, real), **target, **keywords).logits


def padded(model, is_eager):
    real = padding("right")
    got = logits(model, tokens(2), real)
    if model.config.is_encoder_decoder:
        return got
    return got[real.bool()] if got.shape[1] == LENGTH else got[:, : got.shape[1] // 2]


def packed(model, is_eager, ids=None, real=None, **keywords):
    """Runs eager attention on each document alone."""
    ids, positions = tokens(1) if ids is None else ids, restarting_positions()
    if not is_eager:
        return logits(model, ids, real, position_ids=positions, **keywords)
    pieces = zip(ids.split(PIECES, 1), positions.split(PIECES, 1), strict=True)
    return torch.cat([logits(model, piece, position_ids=at) for piece, at in pieces], 1)


def masked(model, is_eager, ids=None):
    """Beside a mask, transformers does not look for documents itself."""
    return packed(model, is_eager, ids, torch.ones_like(tokens(1)))


def bounded(model, is_eager, ids=None):
    return packed(model, is_eager, ids, **boundaries())


def generating(model, is_eager):
    options = {"max_new_tokens": 2, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    if model.config.is_encoder_decoder:
        options["decoder_start_token_id"] = 1
    return torch.stack(model.generate(**inputs(model, tokens(2), padding("left")), **options).logits)


def classifying(model, is_eager):
    if "spatial_shapes" in inspect.signature(model.forward).parameters:  # it takes padded patches
        shapes = torch.tensor([[3, 3], [3, 4]], device=DEVICE)
        patches = noise(2, LENGTH, 3 * model.config.vision_config.patch_size**2)
        return model(patches, padding("right"), shapes).logits
    side = getattr(getattr(model.config, "vision_config", model.config), "image_size", 32)
    return model(noise(1, 3, side, side)).logits


CASES = {
    "decoder": [padded, packed, masked, bounded, generating],
    "encoder": [padded, packed, masked, bounded],
    "seq2seq": [padded, generating],
    "vision": [padded, packed, masked, bounded, generating],
    "speech": [padded, generating],
    "sound": [padded],
    "image": [classifying],
}


@torch.no_grad()
def error_of(case, ours, expected):
    """Returns the relative error, and how many passes ran on our kernels."""
    gemsattn.reset_stats()
    torch.manual_seed(0)
    got = case(ours, False)
    return float((got - expected).norm() / expected.norm()), sum(gemsattn.stats().kernels.values())


def names_family(message, model):
    return str(message).startswith("gemsattn") and any(
        config.model_type in str(message) for config in (model.config, model.config.get_text_config())
    )


def verdict(case, eager, ours):
    """Returns a word, in capitals for a fault."""
    try:
        with torch.no_grad():
            torch.manual_seed(0)
            expected = case(eager, True)
    except Exception:  # the family takes other inputs, or the tiny config does not suit it
        return "untried"
    if not expected.norm() > 0:  # all zeros, or NaN
        return "untried"
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            error, passes = error_of(case, ours, expected)
        except Exception as failure:
            is_warned = any(names_family(warning.message, ours) for warning in caught)
            return "refused" if is_warned or names_family(failure, ours) else f"RAISES({failure!r:.120})"
    if error <= 1e-4:
        return "agrees" if passes else "agrees-unused"
    if any(names_family(warning.message, ours) for warning in caught):
        return "warned"
    return "agrees-sdpa" if agrees_with_sdpa(case, eager, ours) else f"DIFFERS({error:.0e})"


@torch.no_grad()
def agrees_with_sdpa(case, eager, ours):
    """Eager attention is the odd one out where a model reads the rows of padding, or hands it a bool mask."""
    if not eager._supports_sdpa:
        return False
    sdpa = copy.deepcopy(eager)
    sdpa.set_attn_implementation("sdpa")
    torch.manual_seed(0)
    return error_of(case, ours, case(sdpa, True))[0] <= 1e-4


def verdicts(kind, family):
    try:
        pair = make_pair(kind, family)
    except Exception as failure:
        return {"loading": "refused" if str(failure).startswith("gemsattn") else f"unbuilt({failure!r:.100})"}
    cases = [
        case for case in CASES[kind] if case not in (packed, masked, bounded) or not pair[0].config.is_encoder_decoder
    ]
    return {case.__name__: verdict(case, *pair) for case in cases}


def main(families):
    if not ON_GPU:
        quick_interpreter.install()
    gemsattn.integrations.transformers.register()
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    counts = collections.Counter()
    for kind, (known, _) in KINDS.items():
        for family in (name for name in known if not families or name in families):
            found = verdicts(kind, family)
            print(kind, family, *(f"{case}:{word}" for case, word in found.items()), flush=True)
            counts.update(word.partition("(")[0] for word in found.values())
    print(*(f"{count} {word}" for word, count in counts.most_common()), sep=", ")
    return any(word.isupper() for word in counts)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
