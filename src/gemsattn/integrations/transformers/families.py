"""What a layer's config says of the model around it: its family, and whose tokens it reads."""

import warnings
from typing import Any

import torch

# Towers for sound and images, and the query transformers behind them, may have a vocabulary too, but read no text.
_MEDIA_SETTINGS = ("num_mel_bins", "conv_dim", "feature_projection_input_dim", "encoder_hidden_size")
_MEDIA_CONFIGS = ("VisionConfig", "VisionEncoderConfig", "DepthConfig", "DepthDecoderConfig", "CodePredictorConfig")
# Words in the types of layers that mix tokens where no mask reaches.
_STATEFUL_LAYERS = ("linear_attention", "mamba", "recurrent", "conv", "hybrid", "compressed")


def family_of(module: torch.nn.Module) -> str:
    """Returns the name by which a message calls the model."""
    return getattr(_config(module), "model_type", None) or type(module).__name__


def is_built_in(module: torch.nn.Module) -> bool:
    """Tells transformers' own families from a user's or the Hub's, of whose habits nothing is known."""
    return type(_config(module)).__module__.startswith("transformers.models.")


def reads_text(module: torch.nn.Module) -> bool:
    """Tells whether the keywords that describe the packed text are about this layer's tokens.

    Models hand their keywords to all their towers. Lengths cannot settle it: an image may have as many patches as the
    text has tokens. transformers' own towers state boundaries of their own to FlashAttention alone.
    """
    if not is_built_in(module):
        return True
    config = _config(module)
    if not hasattr(config, "vocab_size") or type(config).__name__.endswith(_MEDIA_CONFIGS):
        return False
    if getattr(module, "is_causal", False) and hasattr(config, "decoder_start_token_id"):
        return True  # Whisper's decoder shares its config with the encoder of sound
    return not any(hasattr(config, name) for name in _MEDIA_SETTINGS)


def may_be_cross_attention(module: torch.nn.Module) -> bool:
    """Tells whether the keys may be other tokens than the queries, even if they are as many."""
    if getattr(module, "is_causal", False):
        return False
    config = _config(module)
    has_source = getattr(config, "is_encoder_decoder", False) or getattr(config, "add_cross_attention", False)
    return bool(has_source or getattr(module, "is_decoder", False)) or "Cross" in type(module).__name__


def warn_if_state_crosses_documents(config: Any) -> None:
    """Warns, for a packed batch, if the model also mixes tokens by a recurrence, a convolution or a compression."""
    if torch.compiler.is_compiling():  # a warning would break the graph
        return
    kinds = [kind for name in ("layer_types", "layers_block_type") for kind in getattr(config, name, None) or ()]
    if any(word in kind for kind in kinds for word in _STATEFUL_LAYERS):
        warnings.warn(
            "gemsattn parts packed documents in attention only. The recurrent, convolutional or compressing layers of "
            f"{config.model_type} may carry state from one to the next: give each document a row of its own",
            stacklevel=1,  # once, wherever packing is noticed
        )


def _config(module: torch.nn.Module) -> Any:
    return getattr(module, "config", None)
