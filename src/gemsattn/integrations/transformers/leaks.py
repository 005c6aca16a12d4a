"""Warns of what passes from one packed document to the next outside attention, where no mask reaches."""

import warnings
from typing import Any

import torch

from .families import config_reads_text

# Words in the types of layers that mix tokens.
_STATEFUL_LAYERS = ("linear_attention", "mamba", "recurrent", "conv", "hybrid", "compressed")
# These switch on embeddings that read a token's neighbours.
_NGRAM_SETTINGS = ("trigram_input", "encoder_hash_byte_group_size")


def carries_state(config: Any) -> bool:
    """Says whether the model also mixes its text by a recurrence, a convolution or a compression."""
    towers = [getattr(config, name, None) for name in config.sub_configs]
    if any(carries_state(tower) for tower in towers if tower is not None and config_reads_text(tower, is_causal=True)):
        return True
    kinds = [kind for name in ("layer_types", "layers_block_type") for kind in getattr(config, name, None) or ()]
    has_such_layers = any(word in kind for kind in kinds for word in _STATEFUL_LAYERS)
    return has_such_layers or any(getattr(config, name, None) for name in _NGRAM_SETTINGS)


# Marked as constant, these warn while a model is traced, where a plain warning would break the graph.
@torch.compiler.assume_constant_result
def warn_of_state(family: str) -> None:
    warnings.warn(
        "gemsattn parts packed documents in attention only. The recurrent, convolutional or compressing layers of "
        f"{family} may carry state from one to the next: give each document a row of its own",
        stacklevel=1,  # once, whoever calls the model
    )


@torch.compiler.assume_constant_result
def warn_of_positions(family: str, takes_ids: bool) -> None:
    instead = "pass position_ids that restart" if takes_ids else "it takes no position_ids, so give each document a row"
    warnings.warn(
        f"gemsattn parts packed documents in attention only. {family} counts positions through the row: {instead}",
        stacklevel=1,
    )
