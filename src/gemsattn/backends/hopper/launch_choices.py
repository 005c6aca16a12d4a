"""What the Hopper launches share: TMA boxes, the multiplied head dims, the persistent grid and the kind of softmax."""

from typing import Any

from ...core.layout import TensorRef
from ...core.mods.graph import KEY, nodes_of
from ...core.params import FLOAT8, FwdRefs
from ...runtime.launch import Launch
from ...runtime.passes import PassBuilder
from ..common.tile_scheduler import TileScheduler
from .head_dim_splits import Dims

_REGISTER_FILE = 65536


def box_width(params: FwdRefs, is_forward: bool) -> int:
    """Returns the columns of a TMA box.

    Wider boxes make wider products, which are faster. But TMA is slow on a half that lies outside the tensor, and
    beyond head dim 128 only the forward has the shared memory for them.
    """
    narrower, wider = sorted((params.q.shape[3], params.v.shape[3]))
    return 128 if 64 < wider <= 128 or (is_forward and narrower > 192 and wider <= 256) else 64


def multiplied_dims(q: TensorRef, v: TensorRef, box: int) -> Dims:
    """Rounds the head dims up to 16, or further: a last split of 16 beside one of 32 costs as much as it saves."""
    if q.dtype == FLOAT8:
        return Dims(box, box)
    dim, dim_v = (-(-tensor.shape[3] // 16) * 16 for tensor in (q, v))
    return Dims(dim + 16 * (dim % 64 == 48), dim_v + 16 * (dim_v % 64 == 48))


def add_persistent(
    builder: PassBuilder,
    kernel: Any,
    scheduler: TileScheduler,
    args: tuple[Any, ...],
    constants: tuple[Any, ...],
    warpgroups: int = 2,
    options: tuple[tuple[str, int], ...] = (),
) -> None:
    """Adds a persistent kernel's launch. All warpgroups start with equal registers, which the kernel redistributes."""
    programs = min(scheduler.tiles, builder.device.multiprocessors)
    registers = _REGISTER_FILE // (128 * (warpgroups + 1))
    builder.add(
        Launch(kernel, programs, args, constants, (("num_warps", 4), ("maxnreg", registers // 8 * 8), *options))
    )


def has_uniform_tiles(params: FwdRefs) -> bool:
    """Says whether all tiles take the same time."""
    masking = params.masking
    return masking.left is None and masking.right is None and not (params.has_sequences or params.has_tensor_mask)


def without_swizzle(scheduler: TileScheduler) -> TileScheduler:
    """Runs head by head. The swizzle balances uneven tiles; with even ones it only crowds L2, which costs 2 to 7%."""
    return TileScheduler(scheduler.tiles, scheduler.tiles_per_head, scheduler.heads, 1, 0)


def speculates(params: FwdRefs) -> bool:
    """Says whether a forward gets the speculative softmax.

    ALiBi raises `row_max` in every block, and so may any function of the key's position. A bias scales its blocks
    differently, and dropout has no registers left.
    """
    scoring, mod = params.scoring, params.scoring.score_mod
    may_rise = scoring.alibi_slopes is not None or (mod is not None and nodes_of(mod)[-1].reads(KEY))
    return not may_rise and scoring.bias is None and params.dropout is None
