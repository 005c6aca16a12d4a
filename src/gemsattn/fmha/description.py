"""The base of all mask classes, and the one description of a mask that both `materialize` and the kernels use."""

import copy
import math
from collections.abc import Sequence
from typing import Any, ClassVar, Literal, NamedTuple, TypeVar

import torch
from torch import Tensor

from ..api import checks
from .seqinfo import CachedRows, Device, PackedRows, at_least

Layout = Literal["dense", "packed", "padded", "gappy", "truncated"]  # truncated: padded, with the last padding cut off
Causal = bool | Literal["top_left"]
Mask = TypeVar("Mask", bound="AttentionBias")


class Description(NamedTuple):
    """Describes a mask of any class. In each sequence, `causal` and `window` mean what they do in `attention`."""

    causal: Causal = False
    window: tuple[int, int] | None = None
    bias: Tensor | None = None
    layout: Layout = "dense"  # of the keys; the queries are packed unless it is dense
    queries: Any = None  # `PackedRows`, or xformers' counterpart
    keys: Any = None  # likewise, or `CachedRows`
    block_table: Tensor | None = None
    page_size: int = 0


class AttentionBias:
    """Describes a mask that the kernels compute instead of reading it. A subclass sets the five attributes below."""

    _layout: ClassVar[Layout] = "dense"
    _is_paged: ClassVar[bool] = False
    _causal: ClassVar[Causal] = False
    _window: ClassVar[Literal["size", "sides"] | None] = None  # by `_window_size`, or by `window_left` and `_right`
    _has_bias: ClassVar[bool] = False

    def __post_init__(self) -> None:
        self._describe(self)  # so that bad arguments raise where the mask is made

    @classmethod
    def _describe(cls, mask: Any) -> Description:
        """Returns the description of `mask`.

        It may be of xformers' class of this name, which has the same attributes.
        """
        window = None
        if cls._window == "size":
            window = at_least("window_size", mask._window_size, 1) - 1, 0
        elif cls._window == "sides":
            window = at_least("window_left", mask.window_left, 0), at_least("window_right", mask.window_right, 0)
        if cls._layout == "dense":
            return Description(cls._causal, window, _tensor_bias(mask) if cls._has_bias else None)
        found = Description(cls._causal, window, None, cls._layout, mask.q_seqinfo, mask.k_seqinfo)
        if not cls._is_paged:
            return found
        paged_capacity(mask.block_tables, mask.page_size, found.queries.seqstart.shape[0] - 1)
        return found._replace(block_table=mask.block_tables, page_size=mask.page_size)

    def to(self: Mask, device: Device) -> Mask:
        """Returns the same mask, with its tensors on `device`."""
        moved = copy.copy(self)
        for name, value in vars(self).items():
            if isinstance(value, (Tensor, PackedRows, CachedRows)):
                setattr(moved, name, value.to(device))
        return moved

    def materialize(self, shape: Sequence[int], dtype: torch.dtype = torch.float32, device: Device = "cpu") -> Tensor:
        """Returns the bias `(..., queries, keys)`, for tests: 0 where a query sees a key and -inf elsewhere.

        For a paged mask, `shape` counts the capacity of all sequences. The result's columns are then the rows of the
        pool, up to the last page in the table.
        """
        if len(shape) < 2:
            raise ValueError(f"shape must be (..., queries, keys), got {tuple(shape)}")
        mask, (*leading, rows, columns) = self._describe(self), shape
        visible = _band(mask, rows, columns) if mask.layout == "dense" else _blocks(mask, rows, columns)
        matrix = torch.where(visible, 0.0, -math.inf).to(device, dtype).repeat(*leading, 1, 1)
        return matrix if mask.bias is None else matrix + mask.bias.to(device)


def _tensor_bias(mask: Any) -> Tensor:
    return mask._subtensor if isinstance(mask, Tensor) else mask._bias  # type: ignore[attr-defined]  # an older xformers


def paged_capacity(block_tables: Tensor, page_size: int, sequences: int | None = None) -> int:
    """Checks the block table, and returns how many keys each sequence can hold."""
    checks.dense(block_tables=block_tables)
    if block_tables.dim() != 2 or (sequences is not None and block_tables.shape[0] != sequences):
        raise ValueError(f"block_tables has shape {tuple(block_tables.shape)}; it must be (sequences, pages)")
    return block_tables.shape[1] * at_least("page_size", page_size, 1)


def key_ranges(mask: Description) -> tuple[Tensor, Tensor]:
    """Returns where each sequence's keys start and end: in all the keys, or in its own pages."""
    keys = mask.keys
    if mask.layout == "packed":
        return keys.seqstart[:-1], keys.seqstart[1:]
    starts = keys.seqstart[: keys.seqlen.shape[0]]
    # An older xformers has no extra start, and stores lengths in pages too.
    if mask.block_table is None or keys.seqstart.shape == keys.seqlen.shape:
        return starts, starts + keys.seqlen
    return starts if mask.layout == "gappy" else torch.zeros_like(starts), keys.seqlen


def _band(mask: Description, len_q: int, len_k: int) -> Tensor:
    """Returns the bool matrix of the keys that causality and the window let each query of one sequence see."""
    diagonal = 0 if mask.causal == "top_left" else len_k - len_q
    left, right = mask.window or (math.inf, math.inf)
    ahead = torch.arange(len_k, device="cpu") - torch.arange(len_q, device="cpu")[:, None] - diagonal
    return (ahead >= -left) & (ahead <= (0 if mask.causal else right))


def _blocks(mask: Description, rows: int, columns: int) -> Tensor:
    """Returns the bool matrix of a block-diagonal mask, which has one band for each sequence."""
    offsets, table = mask.queries.seqstart.tolist(), None if mask.block_table is None else mask.block_table.cpu()
    expected = offsets[-1], mask.keys.seqstart_py[-1] if table is None else table.numel() * mask.page_size
    if (rows, columns) != expected:
        raise ValueError(f"shape ends in {(rows, columns)}, but the mask has {expected} queries and keys")
    if table is not None:
        columns = (int(table.max()) + 1) * mask.page_size
    visible = torch.zeros(rows, columns, dtype=torch.bool, device="cpu")
    for b, (start, end) in enumerate(zip(*(bounds.tolist() for bounds in key_ranges(mask)), strict=True)):
        keys = torch.arange(start, end, device="cpu")
        if table is not None:
            keys = table[b, keys // mask.page_size] * mask.page_size + keys % mask.page_size
        visible[offsets[b] : offsets[b + 1], keys] = _band(mask, offsets[b + 1] - offsets[b], end - start)
    return visible
