"""What a layer's config says of the model around it: its family, and whose tokens it reads."""

from typing import Any

import torch

# Towers for sound and images, and the query transformers behind them, may have a vocabulary too, but read no text.
_MEDIA_SETTINGS = ("num_mel_bins", "conv_dim", "feature_projection_input_dim", "encoder_hidden_size")
_MEDIA_CONFIGS = ("VisionConfig", "VisionEncoderConfig", "DepthConfig", "DepthDecoderConfig", "CodePredictorConfig")


def family_of(module: torch.nn.Module) -> str:
    """Returns the name by which a message calls the model."""
    return getattr(config_of(module), "model_type", None) or type(module).__name__


def is_built_in(config: object) -> bool:
    """Says whether the family is transformers' own. Nothing is known of how a user's or the Hub's uses its masks."""
    return type(config).__module__.startswith("transformers.models.")


def reads_text(module: torch.nn.Module) -> bool:
    """Says whether the keywords that describe the packed text are about this layer's tokens.

    Models hand their keywords to all their towers. Lengths cannot settle it: an image may have as many patches as the
    text has tokens. transformers' own towers pass boundaries of their own to FlashAttention alone.
    """
    config = config_of(module)
    return not is_built_in(config) or config_reads_text(config, getattr(module, "is_causal", False))


def config_reads_text(config: object, is_causal: bool) -> bool:
    """Says whether a layer or a mask of one of transformers' own towers is over text."""
    if not hasattr(config, "vocab_size") or type(config).__name__.endswith(_MEDIA_CONFIGS):
        return False
    if is_causal and hasattr(config, "decoder_start_token_id"):
        return True  # Whisper's decoder shares its config with the encoder of sound
    return not any(hasattr(config, name) for name in _MEDIA_SETTINGS)


def may_be_cross_attention(module: torch.nn.Module) -> bool:
    """Says whether the keys may be other tokens than the queries, even if they are as many."""
    if getattr(module, "is_causal", False):
        return False
    config = config_of(module)
    has_source = getattr(config, "is_encoder_decoder", False) or getattr(config, "add_cross_attention", False)
    return bool(has_source or getattr(module, "is_decoder", False)) or "Cross" in type(module).__name__


def config_of(module: torch.nn.Module) -> Any:
    """Returns the layer's config, or None if it keeps none."""
    return getattr(module, "config", None)
