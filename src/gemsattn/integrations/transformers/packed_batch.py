"""What a model's caller has said of the documents in its rows, and whether the model has kept them apart."""

from typing import Any

import torch
from torch import Tensor
from transformers.utils.import_utils import is_tracing

from .documents import Prompt, find_documents, number_by_boundaries
from .families import config_reads_text
from .leaks import warn_of_positions
from .model_source import calls_attention_function, embeds_positions
from .patterns import Pattern

_INSTEAD = "Give each document a row of its own, with an attention_mask"


class PackedBatch:
    """Describes a batch of prompts that comes with position ids or boundaries.

    Its rows may still hold one document each.
    """

    def __init__(self, config: Any, tokens: Tensor, arguments: dict[str, Any]) -> None:
        self.config, self.rows, self.length, self.device = config, tokens.shape[0], tokens.shape[1], tokens.device
        padding = arguments.get("attention_mask")
        self.padding = padding if isinstance(padding, Tensor) and padding.ndim == 2 else None
        self.has_own_mask = padding is not self.padding
        self.has_source = arguments.get("encoder_hidden_states") is not None
        self.has_ids = arguments.get("position_ids") is not None
        self.boundaries = _boundaries(arguments, self.rows)
        # Ids that restart start no document beside boundaries or a ready-made mask.
        is_overruled = self.has_own_mask or arguments.get("cu_seq_lens_q") is not None
        self.position_ids = None if is_overruled else _text_positions(arguments, self.rows, self.length)
        # The model's masks, layers and towers report here.
        self.is_separated = self.has_tensor_mask = self.takes_ids = False
        self.text_config = config

    def takes_mask(self, config: Any, shape: tuple[int, int, int, int], pattern: Pattern | None) -> bool:
        """Notes a mask that will separate the documents. Says whether they are still to be added to it."""
        has_segments = pattern is not None and pattern.segments is not None  # the model has asked for them itself
        is_over_tokens = self._is_over_tokens(config, shape, is_causal=pattern is None or pattern.right == 0)
        self.is_separated = self.is_separated or has_segments or is_over_tokens
        if is_over_tokens:
            self.text_config = config
        return is_over_tokens and (self.boundaries is not None or not has_segments)

    def _is_over_tokens(self, config: Any, shape: tuple[int, int, int, int], is_causal: bool) -> bool:
        """Says whether a mask is one of these tokens over themselves, and is bound for our attention function."""
        if not (config_reads_text(config, is_causal) and calls_attention_function(config)):
            return False
        rows, _, len_q, len_k = shape
        if self.boundaries is not None and len_q != len_k:
            self.refuse(f"a layer has {len_q} queries and {len_k} keys, as on a cache or in cross-attention")
        may_be_cross_attention = self.has_source and not is_causal and self.boundaries is None
        return (rows, len_q) == (self.rows, self.length) and not may_be_cross_attention

    def documents(self, prompt: Prompt, device: torch.device) -> Tensor | None:
        """Numbers each token's document, as int32 `(B, L)`. Returns None where each row is known to hold one."""
        if self.boundaries is None:
            return find_documents(self.position_ids, prompt, self.rows, device)
        return number_by_boundaries(self.boundaries.to(device, torch.int32), (self.rows, self.length), prompt.real)

    def is_packed(self) -> bool | Tensor:
        """Reads from the device whether the ids restart. Where a trace forbids that, the answer stays a tensor."""
        if self.boundaries is not None:
            return True
        real = None if self.padding is None else self.padding[:, -self.length :].to(self.device, torch.bool)
        fits = real is None or real.shape == (self.rows, self.length)
        documents = self.documents(Prompt(self.length, real if fits else None), self.device)
        if documents is None:
            return False
        return documents.any() if is_tracing(documents) else bool(documents.any())

    def refuse(self, reason: str) -> None:
        """Raises if any row holds several documents. In a traced model, the device asserts it."""
        given = "position_ids that restart" if self.boundaries is None else "cu_seq_lens_q and cu_seq_lens_k"
        message = f"gemsattn cannot part the documents of {self.config.model_type} by {given}: {reason}. {_INSTEAD}"
        is_packed = self.is_packed()
        if isinstance(is_packed, Tensor):
            torch._assert_async(~is_packed, message)
        elif is_packed:
            raise NotImplementedError(message)

    def check_separated(self) -> None:
        """Raises after the forward pass if nothing has separated the documents, or if their positions were lost."""
        if not self.is_separated:
            self.refuse("it has attention code of its own, makes its own masks, or has no attention")
        elif not (self.has_ids and self.takes_ids) and embeds_positions(self.text_config):
            if self.boundaries is None:
                self.refuse("it takes no position_ids, and counts positions through the whole row")
            else:
                warn_of_positions(self.config.model_type, self.takes_ids)


def read_packed_batch(config: Any, arguments: dict[str, Any]) -> PackedBatch | None:
    """Returns the batch in a model's arguments, or None for a call that cannot be packed, such as a decoding step."""
    tokens = arguments.get("input_ids")
    tokens = arguments.get("inputs_embeds") if tokens is None else tokens
    if not isinstance(tokens, Tensor) or tokens.ndim < 2 or tokens.shape[1] < 2:
        return None
    batch = PackedBatch(config, tokens, arguments)
    return None if batch.boundaries is None and batch.position_ids is None else batch


def _boundaries(arguments: dict[str, Any], rows: int) -> Tensor | None:
    """Returns `cu_seq_lens_q`, or None if it is absent or counts no more documents than there are rows."""
    starts = arguments.get("cu_seq_lens_q")
    return starts if isinstance(starts, Tensor) and starts.numel() > rows + 1 else None


def _text_positions(arguments: dict[str, Any], rows: int, length: int) -> Tensor | None:
    """Returns `(B, L)` ids that are at their lowest where a document starts."""
    positions = arguments.get("position_ids")
    if not isinstance(positions, Tensor):
        return None
    if positions.ndim == 3:  # single axes restart within an image, but all at once only with a document
        positions = positions.amax(0)
    return positions.expand(rows, length) if positions.shape in ((length,), (1, length), (rows, length)) else None
