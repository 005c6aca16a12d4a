"""Building the kernel arguments that all backends take, above all the `Call`, from a call's `FwdRefs`."""

import functools
import math
from collections.abc import Sequence

from ...core.dropout import keep_scale, threshold
from ...core.layout import TensorRef, leading_strides
from ...core.params import MAX_LENGTH, FwdRefs, Sequences
from ...core.spec import is_positive
from ...runtime.device import Device
from ...runtime.tables.config import KernelConfig
from ..common.band import Band
from ..common.block_mask import BlockMask
from ..common.call import Call
from ..common.dropout import Dropout
from ..common.masking import MaskBits
from ..common.per_head import Descales, PerHead
from ..common.score_mod import Alibi
from ..common.segments import Segments
from ..common.seqlen_info import Pages, SeqlenInfo, Sizes
from ..common.softmax import Scaling
from ..common.tile_scheduler import PackGQA, TileScheduler
from .mods.arguments import class_grid, mask_mod_of, score_mod_of
from .tiles import Rows

_DENSE, _NO_BAND, _NO_DESCALES = SeqlenInfo(), Band(None, None, None), Descales()
_ALL_ROWS: Sequences[TensorRef] = Sequences()


def rows(tensor: TensorRef) -> Rows:
    return Rows(tensor, *leading_strides(tensor))


def mask_rows(params: FwdRefs) -> Rows | None:
    return None if (mask := params.dense_mask) is None else rows(mask)


def value_slices(tensor: TensorRef, config: KernelConfig) -> Sequence[TensorRef]:
    """Cuts a tensor's columns into equal slices, which are as well aligned as dense rows of their own width."""
    if config.value_slices == 1:
        return (tensor,)
    width = tensor.shape[3] // config.value_slices
    return [tensor.narrow(3, start, width) for start in range(0, tensor.shape[3], width)]


def sizes(params: FwdRefs) -> Sizes:
    _, heads, len_q, _ = params.q.shape
    return Sizes(heads, heads // params.k.shape[1], len_q, min(params.key_capacity, MAX_LENGTH))


def describe_pages(table: TensorRef, pool: TensorRef) -> Pages:
    """Describes a paged cache. The reciprocal fits an int32, and is exact for positions below 2 ** 30."""
    count, size = pool.shape[0], max(pool.shape[2], 1)
    shift = 30 + (size - 1).bit_length()
    return Pages(table, table.strides[0], count, size, -(-(2**shift) // size), shift)


def seqlens(params: FwdRefs, caps_len_q: bool = False) -> SeqlenInfo:
    """Describes the sequences. With `caps_len_q` the launch leaves out those longer than the stated maximum."""
    if not params.has_sequences:
        return _DENSE
    queries, keys = params.query_sequences or _ALL_ROWS, params.key_sequences or _ALL_ROWS
    table = keys.block_table
    return SeqlenInfo(
        params.batch,
        queries.offsets,
        keys.offsets if table is None or keys.used is None else None,
        keys.used,
        keys.appended,
        keys.leftpad,
        keys.batch_index,
        (params.k if table is None else table).shape[0] - 1,
        None if table is None else describe_pages(table, params.k),
        queries.min_length,
        params.longest[0] if caps_len_q else MAX_LENGTH,
        *(params.longest if params.has_tensor_mask else ()),
    )


def band(params: FwdRefs) -> Band:
    """Returns the band, clamped to the lengths so that a huge window cannot wrap."""
    left, right, top_left = params.masking.left, params.masking.right, params.masking.top_left
    if params.has_sequences:
        lowest, highest = (None if width is None else min(width, MAX_LENGTH) for width in (left, right))
        return Band(lowest and -lowest, highest, int(not top_left))
    if left is None and right is None:
        return _NO_BAND
    len_q, len_k = params.q.shape[2], params.k.shape[2]
    diagonal = 0 if top_left else len_k - len_q
    return Band(
        None if left is None else max(diagonal - left, -len_q),
        None if right is None else min(diagonal + right, len_k),
        None,
    )


def _trims_window(params: FwdRefs) -> bool:
    """Says whether a forward may drop the keys behind a window. Some calls count keys or blocks from 0."""
    counts_from_0 = params.dropout is not None or params.has_mods or params.has_tensor_mask or params.is_invariant
    return params.has_sequences and params.masking.left is not None and not counts_from_0


@functools.lru_cache(maxsize=64)
def _scaling(scale: float, cap: float | None, is_transformed: bool, has_bias: bool) -> Scaling:
    scale, cap = float(scale), cap and float(cap)
    is_deferred = is_positive(scale) and cap is None and not is_transformed
    prescale, pre_bias_scale = (None, scale) if is_deferred else (scale / (cap or 1.0), 1.0)
    scale_log2 = pre_bias_scale / math.log(2)
    return Scaling(
        scale, prescale, cap, scale_log2, 2.0 ** math.ceil(math.log2(scale_log2)), pre_bias_scale if has_bias else None
    )


def _per_head(values: TensorRef | None) -> PerHead | None:
    if values is None:
        return None
    return PerHead(
        values, values.strides[0] if len(values.shape) == 2 and values.shape[0] > 1 else 0, values.strides[-1]
    )


def descales(params: FwdRefs) -> Descales:
    given = params.scoring.descales
    return _NO_DESCALES if given is None else Descales(*map(_per_head, given))


def segments(params: FwdRefs) -> Segments | None:
    if (ids := params.masking.segment_ids) is None:
        return None
    return Segments(*ids, *(each.strides[0] * (each.shape[0] > 1) for each in ids))


def make_scheduler(batch: int, heads: int, tiles_per_head: int, config: KernelConfig, device: Device) -> TileScheduler:
    swizzle_heads = max(1, config.section_waves * device.multiprocessors // tiles_per_head)
    all_heads = batch * heads
    return TileScheduler(all_heads * tiles_per_head, tiles_per_head, heads, swizzle_heads, all_heads % swizzle_heads)


def _scheduler_for(
    params: FwdRefs, heads: int, length: int, packed: bool, block: int, config: KernelConfig, device: Device
) -> TileScheduler:
    if packed:
        return make_scheduler(1, heads, length // block + params.batch, config, device)
    return make_scheduler(params.batch, heads, -(-length // block), config, device)


def query_scheduler(params: FwdRefs, block: int, config: KernelConfig, device: Device) -> TileScheduler:
    _, heads, len_q, _ = params.q.shape
    return _scheduler_for(params, heads, len_q, params.query_offsets is not None, block, config, device)


def key_scheduler(params: FwdRefs, dk: TensorRef, block: int, config: KernelConfig, device: Device) -> TileScheduler:
    _, heads, len_k, _ = dk.shape
    return _scheduler_for(params, heads, len_k, params.key_offsets is not None, block, config, device)


def describe_call(
    params: FwdRefs,
    scheduler: TileScheduler,
    block_mask: BlockMask | None = None,
    pack_gqa: PackGQA | None = None,
    caps_len_q: bool = False,
) -> Call:
    scoring, dropout, blocks = params.scoring, params.dropout, params.masking.listed_blocks
    has_bias, slopes, bits = scoring.bias is not None, _per_head(scoring.alibi_slopes), params.masking.mask
    return Call(
        sizes(params),
        seqlens(params, caps_len_q),
        scheduler,
        pack_gqa,
        band(params),
        1 if _trims_window(params) else None,
        _scaling(scoring.scale, scoring.softcap, slopes is not None or scoring.score_mod is not None, has_bias),
        slopes and Alibi(slopes, int(not params.masking.top_left)),
        _per_head(scoring.sinks),
        descales(params),
        block_mask,
        1 if block_mask is None and params.has_tensor_mask else None,
        segments(params),
        MaskBits(*rows(bits)) if has_bias and bits is not None else None,
        params.masking.false_value if has_bias else None,
        dropout and Dropout(dropout.seed, threshold(dropout.probability), keep_scale(dropout.probability)),
        score_mod_of(params),
        mask_mod_of(params),
        blocks and class_grid(blocks),
    )


def invariant_options(params: FwdRefs) -> tuple[tuple[str, int], ...]:
    """Returns the compiler's options for a batch-invariant call. Two binaries might fuse different multiply-adds."""
    return (("enable_fp_fusion", False),) if params.is_invariant else ()


def precision(params: FwdRefs, config: KernelConfig, device: Device) -> str:
    """Returns the `input_precision` of products. The interpreter knows only one, and so do 16-bit products."""
    return config.precision if params.q.dtype.itemsize == 4 and device.target is not None else "ieee"
