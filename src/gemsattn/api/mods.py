"""The `score_mod`, `mask_mod` and `block_mask` arguments of the calls that take them."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from ..core.flex_compat import flex_module
from ..core.mods.graph import with_factor
from ..core.mods.tracing import trace_mask_mod, trace_score_mod
from ..core.params import MAX_LENGTH, FwdParams
from ..core.support import UnsupportedReason, invalid
from ..ops.flat_mods import FlatMods, with_mods
from . import checks

if TYPE_CHECKING:
    from torch.nn.attention.flex_attention import BlockMask

ScoreFunction = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], Tensor]
MaskFunction = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]


class TracedMods(NamedTuple):
    """Holds a call's functions as tensors and plain options, which is what an `EntryPoint` takes."""

    tensors: tuple[Tensor, ...] = ()
    options: tuple[Any, ...] | None = None  # the lengths of any `BlockMask`, and the rest of the `FlatMods`

    def added_to(self, params: FwdParams) -> FwdParams:
        if self.options is None:
            return params
        for tensor in self.tensors:
            checks.matrix("a tensor of score_mod, mask_mod or block_mask", tensor)
        return with_mods(params, FlatMods(self.tensors, *self.options[1:]))

    def times(self, factor: float) -> "TracedMods":
        """Returns the same mods, but with each new score multiplied by a factor."""
        lengths, numbers, score_graph, *of_mask = self.options or (None, (), "", "", ())
        graph, place = with_factor(score_graph)
        return TracedMods(self.tensors, (lengths, (*numbers[:place], factor, *numbers[place:]), graph, *of_mask))

    def length_reasons(self, params: FwdParams) -> list[UnsupportedReason]:
        """Checks that a `BlockMask` was made for a dense batch's lengths, or covers the longest sequence."""
        if self.options is None or (made_for := self.options[0]) is None:
            return []
        len_q, len_k = params.longest
        if params.has_sequences:
            fits, holder = made_for[0] >= len_q and made_for[1] >= len_k, "max_seqlen_q and max_seqlen_k allow"
        else:
            fits, holder = made_for[0] == len_q and made_for[1] == len_k, "the call has"
        if fits:
            return []
        stated = f"block_mask was made for {made_for[0]} queries and {made_for[1]} keys"
        return [invalid(f"{stated}, but {holder} {len_q} and {len_k}")]


NO_MODS = TracedMods()
_USUAL_BLOCK_SIZE = 128, 128
_NO_FUNCTION, _NO_LISTS = ("", (), ()), ((), ())


def block_sides(name: str, size: int | Sequence[int]) -> tuple[int, int]:
    sides = checks.pair(name, size) if isinstance(size, (tuple, list)) else (size, size)
    height, width = checks.integer(name, sides[0]), checks.integer(name, sides[1])
    if height < 1 or width < 1:
        raise ValueError(f"{name} must be positive, got {size}")
    return int(height), int(width)  # under `torch.compile` they may be symbols


def _lists_of(block_mask: "BlockMask") -> tuple[tuple[int, ...], tuple[Tensor, ...]] | None:
    """Returns the fields of `BlockLists`, or `None` for the single huge block that is PyTorch's absent mask."""
    sides = block_mask.BLOCK_SIZE
    if torch.compiler.is_compiling() or sides != _USUAL_BLOCK_SIZE:  # the checks take a microsecond
        height, width = block_sides("block_mask.BLOCK_SIZE", sides)
        if height > MAX_LENGTH and width > MAX_LENGTH:
            return None
        sides = min(height, MAX_LENGTH), min(width, MAX_LENGTH)
    tensors: tuple[Any, ...] = block_mask.kv_num_blocks, block_mask.kv_indices
    if block_mask.full_kv_num_blocks is not None:
        tensors += block_mask.full_kv_num_blocks, block_mask.full_kv_indices
    if (missing := 4 - tensors[1].dim()) > 0:
        tensors = tuple([tensor[(None,) * missing] for tensor in tensors])
    return sides, tensors


def trace_mods(
    q: Tensor,
    score_mod: ScoreFunction | None,
    mask_mod: MaskFunction | None,
    block_mask: "BlockMask | None",
    follows_lists: bool = True,
) -> TracedMods:
    """Traces the functions of a call. Raises `UntranslatableError` for an op that the kernels lack.

    Unless it `follows_lists`, a block mask stands for its function alone.
    """
    lists = lengths = None
    if block_mask is not None:
        if not isinstance(block_mask, (flex := flex_module()).BlockMask):
            raise TypeError(f"block_mask must be a BlockMask, got {type(block_mask).__name__}")
        if mask_mod is not None:
            raise ValueError("a block_mask brings its own mask_mod, so mask_mod must be None; and_masks joins two")
        mask_mod, lists = block_mask.mask_mod, _lists_of(block_mask)
        if lists is not None:
            lengths = tuple(block_mask.seq_lengths)
        if not follows_lists:
            lists = None
        if lists is None and mask_mod is flex.noop_mask:
            mask_mod = None
    device = q.device if isinstance(q, Tensor) else torch.device("cpu")  # anything else is refused later
    score_graph, of_score, score_numbers = _NO_FUNCTION if score_mod is None else trace_score_mod(score_mod, device)
    mask_graph, of_mask, mask_numbers = _NO_FUNCTION if mask_mod is None else trace_mask_mod(mask_mod, device)
    block_size, listed = lists or _NO_LISTS
    options = lengths, score_numbers + mask_numbers, score_graph, mask_graph, block_size
    return TracedMods(of_score + of_mask + listed, options)
