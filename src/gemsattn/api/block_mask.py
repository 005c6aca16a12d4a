"""PyTorch's `create_block_mask`, without a tensor of all scores."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch

from ..core.flex_compat import flex_module
from ..core.mods.graph import BATCH, INPUTS, KEY, typed_nodes
from ..core.mods.tracing import trace_mask_mod
from ..core.params import MAX_LENGTH, Mod
from ..core.support import UnsupportedReason, invalid, mod_reasons, refuse
from ..ops.block_lists import block_lists
from ..ops.devices import device_reasons
from . import checks
from .mods import MaskFunction, block_sides

if TYPE_CHECKING:
    from torch.nn.attention.flex_attention import BlockMask


def _size(name: str, given: int | None) -> int:
    size = 1 if given is None and name in ("B", "H") else checks.integer(name, given)
    if not 1 <= size <= MAX_LENGTH:
        raise ValueError(f"{name} must be from 1 to {MAX_LENGTH}, got {size}")
    return size


def _short_tensors(mod: Mod, sizes: Sequence[int]) -> Iterator[UnsupportedReason]:
    """Finds the tensors that a position indexes beyond their end. Any other bad index shows as NaN in attention."""
    for node in typed_nodes(mod.graph, [tensor.dtype for tensor in mod.tensors]):
        for axis, index in enumerate(node.operands if node.op == "load" else ()):
            if BATCH <= index <= KEY and (size := mod.tensors[node.place].shape[axis]) < sizes[index - BATCH]:
                found = f"{INPUTS[index]} goes up to {sizes[index - BATCH] - 1}"
                yield invalid(f"mask_mod indexes a dimension of size {size}, but {found}", IndexError)


def create_block_mask(
    mask_mod: MaskFunction,
    B: int | None,
    H: int | None,
    Q_LEN: int,
    KV_LEN: int,
    device: torch.device | str | int | None = None,
    BLOCK_SIZE: int | tuple[int, int] = 128,
    _compile: bool = False,
    separate_full_blocks: bool = True,
) -> "BlockMask":
    """Returns the `BlockMask` that PyTorch's function of this name would, and needs little memory beyond it.

    `_compile` asks PyTorch for speed and changes no result, so it is not read.
    """
    sizes = [_size("B", B), _size("H", H), _size("Q_LEN", Q_LEN), _size("KV_LEN", KV_LEN)]
    height, width = block_sides("BLOCK_SIZE", BLOCK_SIZE)
    if device is None:
        device = torch.accelerator.current_accelerator(check_available=True) or "cpu"
    where = torch.empty(0, device=device).device  # with its index
    mod = trace_mask_mod(mask_mod, where)
    for tensor in mod.tensors:
        checks.matrix("a tensor of mask_mod", tensor)
    refuse([*mod_reasons("mask_mod", mod, where), *_short_tensors(mod, sizes), *device_reasons("the mask", where)])
    sides = min(height, MAX_LENGTH), min(width, MAX_LENGTH)
    lists: list[Any] = block_lists(mod, where, sizes, sides, checks.flag("separate_full_blocks", separate_full_blocks))
    if not separate_full_blocks:
        lists = [*lists[:2], None, None, *lists[2:], None, None]
    return flex_module().BlockMask((sizes[2], sizes[3]), *lists, BLOCK_SIZE=(height, width), mask_mod=mask_mod)
