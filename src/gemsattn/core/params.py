"""The one description of a call: the counterpart of FlashAttention's `Flash_fwd_params` and `Flash_bwd_params`.

Tensors are `(B, H, L, D)` views, which carry their own strides; a mask or a bias broadcasts to `(B, H, Lq, Lk)`,
where the lengths are the longest, and rows and columns count from the start of each sequence.
`None` switches a feature off. A field says what the caller asked for; `support` says whether the kernels can do it.

Entry points fill these structs with tensors. Backends get the same structs with a `TensorRef` in place of each tensor.
"""

import math
from typing import Generic

import torch
from torch import Tensor
from typing_extensions import NamedTuple, TypeVar

from .layout import TensorRef

FLOAT8 = torch.float8_e4m3fn
MAX_LENGTH = 2**29  # a position plus a diagonal plus a tile stays within 32 bits
DECODING = 16  # the most queries of a sequence that count as decoding

T = TypeVar("T", bound=Tensor | TensorRef, default=Tensor)


class Sequences(NamedTuple, Generic[T]):
    """Says where the rows of each sequence lie, for queries or keys that are not a dense batch. Tensors are int32.

    Sequence b is stored in one of three places, and consists of the rows `[leftpad[b], used[b] + appended)` there:

    - packed `(1, H, total, D)`: the rows from `offsets[b]` to `offsets[b + 1]`
    - a cache `(entries, H, L, D)`: entry `batch_index[b]`, or b
    - pages `(pages, H, page size, D)`: those in row `batch_index[b]`, or b, of `block_table`. Offsets then give
      only the lengths

    Queries can only be packed.
    """

    offsets: T | None = None  # (B + 1,)
    max_length: int | None = None  # comes with offsets
    used: T | None = None  # (B,); without it, the whole capacity
    leftpad: T | None = None  # (B,)
    block_table: T | None = None
    batch_index: T | None = None  # (B,)
    appended: int = 0  # rows just written behind `used`
    min_length: int = 0  # a forward leaves out the packed queries of shorter sequences
    leaves_longer: bool = False  # a second forward takes those beyond `max_length`, so they are not malformed


class NewTokens(NamedTuple, Generic[T]):
    """Holds keys and values `(B, Hk, n, D)` to append to a cache, at the rows from `used`.

    With `cos` and `sin`, RoPE is applied to the keys and to q.
    """

    k: T
    v: T
    cos: T | None = None  # (positions, half of the rotated dims)
    sin: T | None = None
    interleaved: bool = True  # dims 2i and 2i + 1 form a pair; otherwise i and i + half


class Mod(NamedTuple, Generic[T]):
    """Holds a traced `score_mod` or `mask_mod` of FlexAttention, and what it has captured."""

    graph: str  # as `core.mods.graph` describes it
    tensors: tuple[T, ...] = ()
    numbers: tuple[float, ...] = ()


class BlockLists(NamedTuple, Generic[T]):
    """Holds the lists of a `BlockMask` of PyTorch's: for each row of blocks, a count and that many columns.

    Unlisted blocks are hidden, and full ones visible. In the others the `mask_mod` decides.
    """

    block_size: tuple[int, int]  # queries and keys
    tensors: tuple[T, ...]  # int32 counts (B, H, rows) and columns (B, H, rows, n); then the same for any full blocks


class BlockClasses(NamedTuple, Generic[T]):
    """Says of each block whether a `mask_mod`, or `BlockLists`, leave it empty, partial or full."""

    block_size: tuple[int, int]
    classes: T  # int8 (B or 1, H or 1, rows, columns)


class Masking(NamedTuple, Generic[T]):
    """Says which keys a query sees.

    Its band has `left` keys before its diagonal, the key on it, and `right` keys after: causal is `right=0`.
    """

    left: int | None = None
    right: int | None = None
    top_left: bool = False  # the diagonal starts in that corner; otherwise it ends bottom right
    mask: T | None = None  # bool, True attends; or its bits, once they are packed
    segment_ids: tuple[T, T] | None = None  # (B or 1, rows) each: of q, and of k or a sequence's pages
    false_value: float | None = None  # a bias that stands for False
    mask_mod: Mod[T] | None = None
    block_lists: BlockLists[T] | None = None  # they come with a `mask_mod`
    listed_blocks: BlockClasses[T] | None = None  # what a pass makes of them


class Scoring(NamedTuple, Generic[T]):
    """Holds the transforms of the scores: descales and scale, softcap, ALiBi, `score_mod` and bias, in that order."""

    scale: float
    descales: tuple[T | None, ...] | None = None  # of q, k and v in fp8: float32 (B, Hk) each
    softcap: float | None = None
    bias: T | None = None
    alibi_slopes: T | None = None  # float32 (H,) or (B, H), times the distance from the diagonal
    sinks: T | None = None  # (H,): a logit that joins each row's sum as it is, and has no value
    score_mod: Mod[T] | None = None

    @property
    def has_tensors(self) -> bool:
        return not (self.descales is None and self.bias is None and self.alibi_slopes is None and self.sinks is None)


class Dropout(NamedTuple, Generic[T]):
    probability: float
    seed: T | None = None  # one int64 on the device, once it has been drawn


class FwdParams(NamedTuple, Generic[T]):
    q: T
    k: T
    v: T
    scoring: Scoring[T]
    masking: Masking[T] = Masking()
    dropout: Dropout[T] | None = None
    query_sequences: Sequences[T] | None = None
    key_sequences: Sequences[T] | None = None
    empty_lse: float = math.inf  # the log-sum-exp reported for a row that sees no key
    num_splits: int = 0  # for split-KV, in the forward; 0 leaves it to the tables
    # The planner sets these two for a forward.
    is_latent: bool = False  # v is a view of k's first columns, as in multi-head latent attention
    is_invariant: bool = False  # a row's bits must not depend on the other rows, nor on where its keys lie

    @property
    def qkv(self) -> tuple[T, T, T]:
        return self.q, self.k, self.v

    @property
    def has_sequences(self) -> bool:
        return self.key_sequences is not None or self.query_sequences is not None

    @property
    def is_paged(self) -> bool:
        return self.key_sequences is not None and self.key_sequences.block_table is not None

    @property
    def has_cache(self) -> bool:
        """Says whether the keys lie in a KV cache, paged or not."""
        return self.has_sequences and (self.key_offsets is None or self.is_paged)

    @property
    def query_offsets(self) -> T | None:
        return None if self.query_sequences is None else self.query_sequences.offsets

    @property
    def key_offsets(self) -> T | None:
        return None if self.key_sequences is None else self.key_sequences.offsets

    @property
    def batch(self) -> int:
        """Returns the number of sequences."""
        return self.q.shape[0] if (offsets := self.query_offsets) is None else offsets.shape[0] - 1

    @property
    def key_capacity(self) -> int:
        """Returns the row of the keys beyond which no sequence can reach."""
        keys = self.key_sequences
        return self.k.shape[2] * (1 if keys is None or keys.block_table is None else keys.block_table.shape[1])

    @property
    def longest(self) -> tuple[int, int]:
        """Returns the most queries and keys in a sequence, as far as the host knows."""
        queries, keys, len_q, len_k = self.query_sequences, self.key_sequences, self.q.shape[2], self.key_capacity
        return (
            len_q if queries is None or queries.max_length is None else min(queries.max_length, len_q),
            len_k if keys is None or keys.max_length is None else min(keys.max_length, len_k),
        )

    @property
    def is_empty(self) -> bool:
        """Says whether no score exists, so that no attention kernel runs."""
        if 0 in self.q.shape or 0 in self.k.shape or self.batch == 0 or self.key_capacity == 0:
            return True
        return self.has_sequences and self.has_tensor_mask and 0 in self.longest

    @property
    def has_tensor_mask(self) -> bool:
        """Says whether more than a band masks the scores: a mask, a bias, segment ids or a `mask_mod`.

        A pre-pass then builds a block mask, unless the rule turns `survey` off.
        """
        return self.dense_mask is not None or self.masking.segment_ids is not None or self.masking.mask_mod is not None

    @property
    def has_mods(self) -> bool:
        return self.scoring.score_mod is not None or self.masking.mask_mod is not None

    @property
    def band_holds_first_key(self) -> bool:
        """Says whether the host knows that every query's band includes key 0."""
        right, top_left = self.masking.right, self.masking.top_left
        if self.masking.left is not None or self.has_sequences:
            return False
        return right is None or right + (0 if top_left else self.k.shape[2] - self.q.shape[2]) >= 0

    @property
    def dense_mask(self) -> T | None:
        """Returns the bias if there is one, and otherwise the mask."""
        return self.masking.mask if self.scoring.bias is None else self.scoring.bias

    def with_dense_mask(self, mask: T | None) -> "FwdParams[T]":
        """Returns the call with this mask, or with this bias if it is floating-point."""
        if mask is not None and mask.dtype.is_floating_point:
            return self._replace(scoring=self.scoring._replace(bias=mask))
        return self._replace(masking=self.masking._replace(mask=mask))


class Outputs(NamedTuple, Generic[T]):
    out: T
    lse: T  # float32 (B, H, Lq): natural logarithm, scale included


class Gradients(NamedTuple, Generic[T]):
    dq: T
    dk: T
    dv: T


class BwdParams(NamedTuple, Generic[T]):
    forward: FwdParams[T]
    outputs: Outputs[T]
    dout: T
    deterministic: bool = False
    has_all_keys: bool = True  # False if the outputs may also cover keys that lie elsewhere, as in ring attention
    dlse: T | None = None

    @property
    def ignores_shared_scores(self) -> bool:
        """Says whether nothing changes if all the scores of a row rise together."""
        return self.has_all_keys and self.dlse is None and self.forward.scoring.sinks is None


FwdRefs = FwdParams[TensorRef]
BwdRefs = BwdParams[TensorRef]


def needs_gradient(params: FwdParams) -> bool:
    scoring = params.scoring
    learned = (*params.qkv, scoring.bias, scoring.sinks, *(scoring.score_mod.tensors if scoring.score_mod else ()))
    return torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in learned)


def learned_places(params: FwdParams) -> list[int]:
    """Returns the places of the tensors that require a gradient, among those that the `score_mod` captures."""
    mod = params.scoring.score_mod
    return [] if mod is None else [place for place, tensor in enumerate(mod.tensors) if tensor.requires_grad]


def output_dtype(q: Tensor | TensorRef) -> torch.dtype:
    return torch.bfloat16 if q.dtype == FLOAT8 else q.dtype


def scale_or_default(scale: float | None, q: Tensor) -> float:
    """Returns the scale, or else `1 / sqrt(D)`. A q without a head dim is for `support` to refuse."""
    if scale is not None:
        return scale
    return 1 / math.sqrt(q.shape[-1]) if q.dim() and q.shape[-1] else 1.0
