"""Where TMA finds the rows of a tile.

A descriptor of rank 4 is `(batch, head, row, column)`. A packed tensor's is `(back, end, head, row, column)`, with
VIRTUAL_ROWS rows, of which a sequence takes the last: beyond them the hardware reads zeros and writes nothing. `end`
has the rows' stride and moves them to the sequence's end. `back`, whose stride wraps round in 64 bits, takes off the
VIRTUAL_ROWS again. A base address that lay so much lower would fault. The idea is that of `triton.tools.ragged_tma`.
"""

from ..common.seqlen_info import Sequence
from .gluon_compat import Descriptor, gl, gluon

VIRTUAL_ROWS = gl.constexpr(2**30)


@gluon.jit
def _coords(
    desc: Descriptor, batch: gl.tensor, start: gl.tensor, length: gl.tensor, head: gl.tensor, row: gl.tensor
) -> gl.tuple:
    if len(desc.block_shape) == 4:
        coords = [batch, head, row, row * 0]
    else:
        coords = [row * 0 + VIRTUAL_ROWS, start + length, head, VIRTUAL_ROWS - length + row, row * 0]
    return coords


@gluon.jit
def query_coords(desc: Descriptor, seq: Sequence, head: gl.tensor, row: gl.tensor) -> gl.tuple:
    return _coords(desc, seq.batch, seq.q_start, seq.len_q, head, row)


@gluon.jit
def key_coords(desc: Descriptor, seq: Sequence, head: gl.tensor, col: gl.tensor) -> gl.tuple:
    return _coords(desc, seq.k_batch, seq.k_start, seq.len_k, head, col)
