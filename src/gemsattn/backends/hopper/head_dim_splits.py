"""Head dims that are no power of two, as the sides of all tiles and buffers must be.

A pipeline's stage holds a block of rows in equal TMA boxes, side by side. Products take it in head-dim splits: slices
of a box that are powers of two and add up to DIM, as 96 = 64 + 32. A result is a tuple of such splits. DIM is a
multiple of 16, the depth of one product.
"""

from dataclasses import dataclass

from .gluon_compat import (
    Descriptor,
    Shared,
    fence_async_shared,
    gl,
    gluon,
    mbarrier,
    partition_barrier,
    tma_load,
    tma_store,
    tma_store_wait,
    warpgroup_mma,
)
from .pipeline import (
    Barriers,
    Pipeline,
    await_phase,
    empty_accumulator,
    issue_gemm,
    make_buffers,
    matrix,
    operand_layout,
    producer_acquire,
    stage_of,
)


@dataclass(frozen=True)
class Dims:
    """Holds the head dims that products take. It is a constant: in a tuple Triton would make tensors of them."""

    keys: int
    values: int


@gluon.constexpr_function
def _box_count(dim: int, box: int) -> int:
    return -(-dim // box)


@gluon.constexpr_function
def _split_count(dim: int, box: int) -> int:
    return dim // box + (dim % box).bit_count()


@gluon.constexpr_function
def _start(index: int, dim: int, box: int) -> int:
    """Returns a split's first column. The widest come first, so each starts on a multiple of its width."""
    start = 0
    for _ in range(index):
        start += min(box, 1 << (dim - start).bit_length() - 1)
    return start


@gluon.constexpr_function
def _width(index: int, dim: int, box: int) -> int:
    return _start(index + 1, dim, box) - _start(index, dim, box)


@gluon.jit
def make_box_pipeline(barriers: Barriers, desc: Descriptor, DIM: gl.constexpr) -> Pipeline:
    return Pipeline(barriers, make_buffers(desc, barriers.full.shape[0] * _box_count(DIM, desc.block_shape[-1])))


@gluon.jit
def _at_column(coords: gl.tuple, COLUMN: gl.constexpr) -> gl.tuple:
    return coords[:-1] + [coords[-1] + COLUMN]


@gluon.jit
def load_boxes(pipeline: Pipeline, count: gl.tensor, desc: Descriptor, coords: gl.tuple, full: Shared) -> None:
    BOXES: gl.constexpr = pipeline.buffers.shape[0] // pipeline.barriers.full.shape[0]
    first = stage_of(pipeline.barriers.full, count) * BOXES
    for i in gl.static_range(BOXES):
        tma_load(desc, _at_column(coords, i * desc.block_shape[-1]), full, pipeline.buffers.index(first + i))


@gluon.jit
def produce_boxes(pipeline: Pipeline, count: gl.tensor, desc: Descriptor, coords: gl.tuple) -> None:
    full = producer_acquire(pipeline.barriers, count)
    mbarrier.expect(full, pipeline.buffers.shape[0] // pipeline.barriers.full.shape[0] * desc.block_type.nbytes)
    load_boxes(pipeline, count, desc, coords, full)


@gluon.jit
def _split(box: Shared, INDEX: gl.constexpr, DIM: gl.constexpr) -> Shared:
    BOX: gl.constexpr = box.shape[1]
    WIDTH: gl.constexpr = _width(INDEX, DIM, BOX)
    return box if WIDTH == BOX else box.slice(_start(INDEX, DIM, BOX) % BOX, WIDTH, 1)


@gluon.jit
def splits_at(buffers: Shared, stage: gl.tensor, DIM: gl.constexpr) -> gl.tuple:
    BOX: gl.constexpr = buffers.shape[-1]
    splits = []
    for i in gl.static_range(_split_count(DIM, BOX)):
        box = buffers.index(stage * _box_count(DIM, BOX) + _start(i, DIM, BOX) // BOX)
        splits += [_split(matrix(box), i, DIM)]
    return splits


@gluon.jit
def splits_of(pipeline: Pipeline, count: gl.tensor, DIM: gl.constexpr) -> gl.tuple:
    return splits_at(pipeline.buffers, stage_of(pipeline.barriers.full, count), DIM)


@gluon.jit
def wait_splits(pipeline: Pipeline, count: gl.tensor, DIM: gl.constexpr, pred: gl.tensor = True) -> gl.tuple:
    await_phase(pipeline.barriers.full, count, pred)
    return splits_of(pipeline, count, DIM)


@gluon.jit
def zero_splits(DIM: gl.constexpr, BOX: gl.constexpr, BITS: gl.constexpr = 16) -> gl.tuple:
    splits = []
    for i in gl.static_range(_split_count(DIM, BOX)):
        splits += [empty_accumulator(_width(i, DIM, BOX), BITS)]
    return splits


@gluon.jit
def issue_qk(a: gl.tuple, b: gl.tuple) -> gl.tensor:
    """Issues `a @ b.T`. A wait counts it as one product for each split."""
    scores = issue_gemm(a[0], b[0].permute([1, 0]))
    for i in gl.static_range(1, len(a)):
        scores = warpgroup_mma(a[i], b[i].permute([1, 0]), scores, is_async=True)
    return scores


@gluon.jit
def issue_accumulate(left: gl.tensor, right: gl.tuple, sums: gl.tuple) -> gl.tuple:
    """Issues `sums + left @ right`, with `left` laid out for the first split. A wait counts one product a split."""
    started = [warpgroup_mma(left, right[0], sums[0], is_async=True)]
    for i in gl.static_range(1, len(sums)):
        operand = gl.convert_layout(left, operand_layout(sums[i].shape[1]), assert_trivial=True)
        started += [warpgroup_mma(operand, right[i], sums[i], is_async=True)]
    return started


@gluon.jit
def store_splits(splits: gl.tuple, DIM: gl.constexpr, buffer: Shared, desc: Descriptor, coords: gl.tuple) -> None:
    """Stores box by box, through a buffer that the last copy may still be reading. TMA drops columns beyond DIM."""
    BOX: gl.constexpr = buffer.shape[-1]
    rows = matrix(buffer)
    rounded = [split.to(desc.dtype) for split in splits]
    for box in gl.static_range(_box_count(DIM, BOX)):
        tma_store_wait(0)
        partition_barrier()
        for i in gl.static_range(len(splits)):
            if _start(i, DIM, BOX) // BOX == box:
                _split(rows, i, DIM).store(rounded[i])
        fence_async_shared()
        partition_barrier()
        tma_store(desc, _at_column(coords, box * BOX), buffer)
