"""Under `batch_invariant`, restates a mask so that each text starts at the first key of its sequence.

The kernels sum keys in blocks that count from there. Behind left padding that is merely masked, or behind another
document, a token's keys would fall into other blocks and round differently.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.utils.import_utils import is_tracing

from ...core import invariance
from .visibility import Visibility

SHIFTED_DOCUMENTS = (
    "packed documents cannot keep their positions in this call: give them to an uncompiled model, or with "
    "cu_seq_lens_q and cu_seq_lens_k, and without an attention_mask or a static cache"
)


class Aligned(NamedTuple):
    arguments: dict[str, Any]  # of `attention`
    boundaries: dict[str, Any] | None = None  # the keywords of `attend_packed`, if the rows hold several documents


def refuse_where(is_wrong: Tensor, reason: str) -> None:
    """Raises if any element is true. In a traced model, the device asserts it."""
    if is_tracing(is_wrong):
        torch._assert_async(~is_wrong.any(), f"gemsattn.batch_invariant is on, and {reason}")
    elif is_wrong.any():
        invariance.refuse(reason)


def _boundaries(is_next_document: Tensor) -> dict[str, Any]:
    is_first = torch.nn.functional.pad(is_next_document, (1, 0), value=True).flatten()
    starts = torch.nn.functional.pad(is_first, (0, 1), value=True).nonzero()[:, 0].int()
    longest = int(starts.diff().max())
    return {"cu_seq_lens_q": starts, "cu_seq_lens_k": starts, "max_length_q": longest, "max_length_k": longest}


def _without_left_padding(visibility: Visibility, shape: tuple[int, ...], mask: Tensor) -> dict[str, Any]:
    batch, _, len_q, len_k = shape
    real = mask[:, 0, 0].expand(batch, -1)
    leftpad, used = real.int().argmax(1).int(), visibility.seqused_k
    if not is_tracing(real) and not leftpad.any():
        return visibility.arguments()
    if visibility.causal == "top_left":  # the diagonal no longer starts at the first key, but still ends where it did
        used = torch.full_like(leftpad, len_q)
        visibility = visibility._replace(causal=True, seqused_k=used)
    if used is not None:
        leftpad = leftpad.minimum(used)
    if not is_tracing(real):  # one read spares every layer the shifting of the mask
        keys = torch.arange(len_k, device=real.device)
        if (real | (keys < leftpad[:, None]) | (keys >= (len_k if used is None else used[:, None]))).all():
            visibility = visibility._replace(mask=None)
    return visibility.arguments() | {"leftpad_k": leftpad}


def aligned(visibility: Visibility, shape: tuple[int, ...]) -> Aligned:
    """Turns left padding into `leftpad_k`, and documents into packed sequences. Raises if it cannot."""
    mask, documents = visibility.mask, visibility.kv_segment_ids
    visibility = visibility._replace(q_segment_ids=None, kv_segment_ids=None)
    if documents is not None:
        is_next_document = documents.diff() > 0
        can_pack = shape[2] == shape[3] and visibility.seqused_k is None and not is_tracing(documents)
        if can_pack and is_next_document.any() and (mask is None or mask.all()):
            return Aligned(visibility._replace(mask=None).arguments(), _boundaries(is_next_document))
        refuse_where(is_next_document, SHIFTED_DOCUMENTS)
    if mask is None or mask.shape[1:3] != (1, 1) or 0 in shape:
        return Aligned(visibility.arguments())
    return Aligned(_without_left_padding(visibility, shape, mask))
