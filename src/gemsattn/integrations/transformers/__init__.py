"""Hugging Face transformers: `register()`, then load a model with `attn_implementation="gemsattn"`."""

__all__ = ["register"]

_NAME = "gemsattn"


def register() -> None:
    """Adds our attention to transformers' implementations. Only models that ask for it by name change."""
    try:
        from transformers import AttentionInterface, AttentionMaskInterface
    except ImportError as error:
        raise ImportError(f"gemsattn's integration needs transformers 5.17 or later: {error}") from error

    from .continuous_batching import admit_to_continuous_batching
    from .empty_cache import separate_on_empty_cache
    from .layer import attend_in_layer
    from .loading import prepare_models_for
    from .mask_maker import make_mask

    AttentionInterface.register(_NAME, attend_in_layer)
    # Without a mask function of the same name, transformers would drop the padding.
    AttentionMaskInterface.register(_NAME, make_mask)
    separate_on_empty_cache(_NAME)
    prepare_models_for(_NAME)
    admit_to_continuous_batching(_NAME)
