"""Makes transformers' masks separate packed documents on an empty cache, as they do without one.

Most layers see the position ids themselves. This reaches those that do not, and masks that count from a document's
start, such as Llama 4's chunks. The mask function is never told the ids, so a private function is wrapped.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from transformers import masking_utils

from .documents import Prompt, find_documents

_PRIVATE_NAME = "_preprocess_mask_arguments"


def separate_on_empty_cache(implementation: str) -> None:
    """Wraps the function that looks for packing, once. Models on other implementations get its results unchanged."""
    prepare = getattr(masking_utils, _PRIVATE_NAME, None)
    if prepare is not None and prepare.__module__ != __name__:
        setattr(masking_utils, _PRIVATE_NAME, _separating(prepare, implementation))


def _separating(prepare: Callable[..., Any], implementation: str) -> Callable[..., Any]:
    def prepare_and_separate(*args: Any, **kwargs: Any) -> Any:
        results = prepare(*args, **kwargs)
        # Where a later transformers has another signature, the layers still separate what they can.
        if len(args) < 5 or len(results) != 7 or getattr(args[0], "_attn_implementation", None) != implementation:
            return results
        _, embeddings, _, cache, position_ids, *_ = args
        is_ready, padding, documents, len_q, len_k, q_offset, kv_offset = results
        if is_ready or cache is None or padding is not None or documents is not None or isinstance(q_offset, Tensor):
            return results
        if q_offset != 0 or kv_offset != 0 or not 1 < len_q == len_k:
            return results
        documents = find_documents(position_ids, Prompt(len_q), embeddings.shape[0], embeddings.device)
        return is_ready, padding, documents, len_q, len_k, q_offset, kv_offset

    return prepare_and_separate
