"""Iterating over a block mask in uniform registers, and loading the dense mask of a partial block."""

from ..common.block_mask import BlockEntry, BlockIterator, block_at, make_block_iterator
from ..common.block_range import BlockRange
from ..common.call import Call
from ..common.masking import WORD
from ..common.seqlen_info import TileOffset
from .gluon_compat import Descriptor, gl, gluon
from .head_dim_splits import produce_boxes
from .pipeline import Pipeline
from .ptx import warp_uniform


@gluon.jit
def uniform_block_iterator(
    block_range: BlockRange, call: Call, batch: gl.tensor, head: gl.tensor, tile: gl.tensor
) -> BlockIterator:
    iterator = make_block_iterator(block_range, call.block_mask, batch, head, tile)
    if call.block_mask is not None:
        block_range = iterator.block_range
        iterator = BlockIterator(
            BlockRange(
                block_range.first, warp_uniform(block_range.stop), block_range.full_first, block_range.full_stop
            ),
            iterator.entries,
        )
    return iterator


@gluon.jit
def uniform_block_at(step: gl.tensor, iterator: BlockIterator, call: Call) -> BlockEntry:
    entry = block_at(step, iterator, call.block_mask, call.reads_whole_mask)
    if call.block_mask is not None:
        code = warp_uniform(2 * entry.block + entry.partial.to(gl.int32))
        entry = BlockEntry(code >> 1, code & 1 != 0)
    return entry


@gluon.jit
def produce_mask(pipeline: Pipeline, count: gl.tensor, desc: Descriptor, offset: TileOffset) -> None:
    col = offset.col // WORD if desc.dtype == gl.int32 else offset.col
    produce_boxes(pipeline, count, desc, [offset.seq.batch, offset.head, offset.row, col])
