"""The pipelines by which the producer feeds the consumer warpgroups, and the layouts of wgmma.

Both sides count the items that have gone through a pipeline. That `count` gives the stage and the barrier's phase, as
CUTLASS's PipelineState does. The kernels name theirs `tile_count`, `q_count`, `kv_count` and `mask_count`.
"""

from typing import NamedTuple

from .gluon_compat import Descriptor, Shared, gl, gluon, mbarrier, partition_barrier, warpgroup_mma

ROWS = gl.constexpr(64)  # of one warpgroup's matrix product


class Barriers(NamedTuple):
    full: Shared
    empty: Shared


class Pipeline(NamedTuple):
    """Holds one buffer a stage, or several TMA boxes: see `head_dim_splits`."""

    barriers: Barriers
    buffers: Shared


@gluon.constexpr_function
def accumulator_layout(width: int, bits: int = 16) -> gl.NVMMADistributedLayout:
    """Returns the layout of wgmma's accumulator, for operands of so many `bits`."""
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, width, 256 // bits])


@gluon.constexpr_function
def operand_layout(result_width: int, bits: int = 16) -> gl.DotOperandLayout:
    """Returns the layout of a left operand in registers."""
    return gl.DotOperandLayout(0, accumulator_layout(result_width, bits), 32 // bits)


@gluon.jit
def empty_accumulator(WIDTH: gl.constexpr, BITS: gl.constexpr = 16) -> gl.tensor:
    return gl.full([ROWS, WIDTH], 0.0, gl.float32, accumulator_layout(WIDTH, BITS))


@gluon.jit
def issue_gemm(a: Shared, b: Shared) -> gl.tensor:
    return warpgroup_mma(a, b, empty_accumulator(b.shape[1], b.dtype.primitive_bitwidth), use_acc=False, is_async=True)


@gluon.jit
def make_barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr) -> Shared:
    barriers = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for i in gl.static_range(COUNT):
        mbarrier.init(barriers.index(i), ARRIVALS)
    return barriers


@gluon.jit
def make_pipeline_barriers(STAGES: gl.constexpr, READERS: gl.constexpr, WRITERS: gl.constexpr = 1) -> Barriers:
    return Barriers(make_barriers(STAGES, WRITERS), make_barriers(STAGES, READERS))


@gluon.jit
def make_buffers(desc: Descriptor, COUNT: gl.constexpr) -> Shared:
    return gl.allocate_shared_memory(desc.dtype, [COUNT] + desc.block_shape, desc.layout)


@gluon.jit
def make_pipeline(desc: Descriptor, STAGES: gl.constexpr, READERS: gl.constexpr) -> Pipeline:
    return Pipeline(make_pipeline_barriers(STAGES, READERS), make_buffers(desc, STAGES))


@gluon.jit
def stage_of(array: Shared, count: gl.tensor) -> gl.tensor:
    return (count.to(gl.uint32) % array.shape[0]).to(gl.int32)


@gluon.jit
def at_stage(array: Shared, count: gl.tensor) -> Shared:
    """Returns the buffer or barrier of the stage that item `count` uses."""
    return array.index(stage_of(array, count))


@gluon.jit
def matrix(buffer: Shared) -> Shared:
    """Views a `(1, ..., rows, dim)` block as a matrix."""
    return buffer.reshape([buffer.shape[-2], buffer.shape[-1]])


@gluon.jit
def await_phase(barriers: Shared, count: gl.tensor, pred: gl.tensor = True) -> None:
    """Waits, if `pred`, until the barrier of item `count` has completed its phase."""
    phase = (count.to(gl.uint32) // barriers.shape[0] & 1).to(gl.int32)
    mbarrier.wait(at_stage(barriers, count), phase, pred)


@gluon.jit
def producer_acquire(barriers: Barriers, count: gl.tensor) -> Shared:
    """Waits until a stage may be overwritten, and returns the barrier that announces its new content."""
    await_phase(barriers.empty, count + barriers.empty.shape[0])
    return at_stage(barriers.full, count)


@gluon.jit
def consumer_release(barriers: Barriers, count: gl.tensor) -> None:
    partition_barrier()  # one thread arrives for all four warps
    mbarrier.arrive(at_stage(barriers.empty, count))


@gluon.jit
def consumer_wait(pipeline: Pipeline, count: gl.tensor, pred: gl.tensor = True) -> Shared:
    await_phase(pipeline.barriers.full, count, pred)
    return matrix(at_stage(pipeline.buffers, count))
