"""A call's `score_mod`, `mask_mod` and `BlockMask` as arguments of a `torch.library` op."""

from typing import Any, NamedTuple

from ..core.mods.graph import captured_counts
from ..core.params import BlockLists, FwdParams, Mod, T

MOD = "mod_"  # with which the names of their tensors start
MODS_SCHEMA = "Tensor[] mod_tensors, Scalar[] mod_numbers, str score_graph, str mask_graph, int[] block_size"
_ABSENT: Mod[Any] = Mod("")


def mod_names(count: int) -> tuple[str, ...]:
    return tuple([f"{MOD}{place}" for place in range(count)])


class FlatMods(NamedTuple):
    tensors: tuple[Any, ...]  # those of the `score_mod`, of the `mask_mod`, and of the block lists
    numbers: tuple[float, ...]  # likewise
    score_graph: str  # empty if there is none
    mask_graph: str
    block_size: tuple[int, ...]  # likewise

    @property
    def score_names(self) -> tuple[str, ...]:
        """Names the tensors of the `score_mod`, which alone get gradients."""
        return mod_names(captured_counts(self.score_graph)[0])


def flatten_mods(params: FwdParams[T]) -> FlatMods | None:
    if not params.has_mods:
        return None
    score, mask = params.scoring.score_mod or _ABSENT, params.masking.mask_mod or _ABSENT
    block_size, listed = params.masking.block_lists or ((), ())
    tensors = (*score.tensors, *mask.tensors, *listed)
    return FlatMods(tensors, (*score.numbers, *mask.numbers), score.graph, mask.graph, block_size)


def with_mods(params: FwdParams[T], mods: FlatMods) -> FwdParams[T]:
    """Returns the call with these mods."""
    (first, numbers), (second, _) = captured_counts(mods.score_graph), captured_counts(mods.mask_graph)
    score: Mod[T] = Mod(mods.score_graph, mods.tensors[:first], mods.numbers[:numbers])
    mask: Mod[T] = Mod(mods.mask_graph, mods.tensors[first : first + second], mods.numbers[numbers:])
    sizes = mods.block_size
    lists: BlockLists[T] | None = BlockLists((sizes[0], sizes[1]), mods.tensors[first + second :]) if sizes else None
    return params._replace(
        scoring=params.scoring._replace(score_mod=score if score.graph else None),
        masking=params.masking._replace(mask_mod=mask if mask.graph else None, block_lists=lists),
    )
