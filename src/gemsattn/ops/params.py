"""The one description of a call: the counterpart of FlashAttention's `Flash_fwd_params` and `Flash_bwd_params`.

Tensors are `(B, H, L, D)` views, which carry their own strides; a mask or a bias broadcasts to `(B, H, Lq, Lk)`.
`None` switches a feature off. A field says what the caller asked for; `support` says whether the kernels can do it.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor


class Sequences(NamedTuple):
    """Where the rows of each sequence lie, for queries or keys that are not a dense batch."""

    offsets: Tensor | None = None
    max_length: int | None = None
    used: Tensor | None = None
    leftpad: Tensor | None = None
    block_table: Tensor | None = None
    batch_index: Tensor | None = None


class Masking(NamedTuple):
    """A query sees `left` keys before its diagonal, the key on it, and `right` keys after: causal is `right=0`."""

    left: int | None = None
    right: int | None = None
    top_left: bool = False  # the diagonal starts in that corner; otherwise it ends bottom right
    mask: Tensor | None = None  # bool, True attends; or its bits, once they are packed
    segment_ids: tuple[Tensor, Tensor] | None = None
    false_value: float | None = None  # a bias that stands for False


class Scoring(NamedTuple):
    """In the order in which they apply."""

    scale: float
    descales: tuple[Tensor, Tensor, Tensor] | None = None
    softcap: float | None = None
    bias: Tensor | None = None
    alibi_slopes: Tensor | None = None
    sinks: Tensor | None = None


class Dropout(NamedTuple):
    probability: float
    seed: Tensor | None = None  # one int64 on the device, once it has been drawn


class FwdParams(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    scoring: Scoring
    masking: Masking = Masking()
    dropout: Dropout | None = None
    query_sequences: Sequences | None = None
    key_sequences: Sequences | None = None
    empty_lse: float = math.inf  # the log-sum-exp reported for a row that sees no key

    @property
    def is_empty(self) -> bool:
        """No score exists, so no kernel runs."""
        return self.q.numel() == 0 or self.k.numel() == 0

    @property
    def dense_mask(self) -> Tensor | None:
        return self.masking.mask if self.scoring.bias is None else self.scoring.bias

    @property
    def needs_gradient(self) -> bool:
        bias = self.scoring.bias
        wanted = self.q.requires_grad or self.k.requires_grad or self.v.requires_grad
        return (wanted or (bias is not None and bias.requires_grad)) and torch.is_grad_enabled()

    def with_dense_mask(self, mask: Tensor | None) -> "FwdParams":
        """A floating-point one is a bias."""
        if mask is not None and mask.is_floating_point():
            return self._replace(scoring=self.scoring._replace(bias=mask))
        return self._replace(masking=self.masking._replace(mask=mask))


class Outputs(NamedTuple):
    out: Tensor
    lse: Tensor  # float32 (B, H, Lq): natural logarithm, scale included


class Gradients(NamedTuple):
    dq: Tensor
    dk: Tensor
    dv: Tensor


class BwdParams(NamedTuple):
    forward: FwdParams
    outputs: Outputs
    dout: Tensor
    deterministic: bool = False


def scale_or_default(scale: float | None, q: Tensor) -> float:
    """`1 / sqrt(D)` unless given. A q without a head dim is for `support` to refuse."""
    if scale is not None:
        return scale
    return 1 / math.sqrt(q.shape[-1]) if q.dim() and q.shape[-1] else 1.0
