"""The products of tiles on `mma.sync`. Operands come from shared memory by `ldmatrix`, a few columns at a time."""

from .gluon_compat import Shared, gl, gluon, mma_v2

STEP = gl.constexpr(16)  # along a product's sum, as in one instruction. Longer steps make ptxas spill


@gluon.constexpr_function
def accumulator_layout(row_warps: int, column_warps: int) -> gl.constexpr:
    return gl.NVMMADistributedLayout([2, 0], [row_warps, column_warps], [16, 8])


@gluon.jit
def zero_slices(like: gl.tuple, ROWS: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tuple:
    """Returns an accumulator with the columns of a tile."""
    return [gl.full([ROWS, each.shape[1]], 0.0, gl.float32, LAYOUT) for each in like]


@gluon.jit
def rows_and_columns(acc: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    """Numbers an accumulator's rows and columns, in layouts that broadcast to its own."""
    down = gl.arange(0, acc.shape[0], gl.SliceLayout(1, acc.type.layout))
    return down, gl.arange(0, acc.shape[1], gl.SliceLayout(0, acc.type.layout))


@gluon.jit
def _add_product(acc: gl.tensor, left: gl.tensor, right: Shared) -> gl.tensor:
    return mma_v2(left, right.load(gl.DotOperandLayout(1, acc.type.layout, 2)), acc)


@gluon.jit
def row_products(a: gl.tuple, b: gl.tuple, LAYOUT: gl.constexpr) -> gl.tensor:
    """Returns `a @ b.T`."""
    WIDTH: gl.constexpr = a[0].shape[1]
    acc = gl.full([a[0].shape[0], b[0].shape[0]], 0.0, gl.float32, LAYOUT)
    for number in gl.static_range(len(a)):
        for at in gl.static_range(0, WIDTH, STEP):
            left = a[number].slice(at, STEP, 1).load(gl.DotOperandLayout(0, LAYOUT, 2))
            acc = _add_product(acc, left, b[number].slice(at, STEP, 1).permute([1, 0]))
    return acc


@gluon.jit
def _add_step(acc: gl.tuple, left: gl.tensor, right: gl.tuple, AT: gl.constexpr) -> gl.tuple:
    """Adds the product with the rows of `right` from AT on."""
    sums = []
    for number in gl.static_range(len(acc)):
        sums += [_add_product(acc[number], left, right[number].slice(AT, STEP))]
    return sums


@gluon.jit
def add_from_registers(acc: gl.tuple, left: gl.tensor, right: gl.tuple, AT: gl.constexpr) -> gl.tuple:
    """Returns `acc + left @ right[AT:]`. Each warp must have whole rows of `left`, which then need not move."""
    if left.shape[1] > STEP:
        HALF: gl.constexpr = left.shape[1] // 2
        low, high = gl.split(left.reshape([left.shape[0], 2, HALF]).permute([0, 2, 1]))
        acc = add_from_registers(add_from_registers(acc, low, right, AT), high, right, AT + HALF)
    else:
        LEFT: gl.constexpr = gl.DotOperandLayout(0, acc[0].type.layout, 2)
        acc = _add_step(acc, gl.convert_layout(left.to(right[0].dtype), LEFT, assert_trivial=True), right, AT)
    return acc


@gluon.jit
def add_from_shared(acc: gl.tuple, left: Shared, right: gl.tuple) -> gl.tuple:
    """Returns `acc + left @ right`."""
    DEPTH: gl.constexpr = left.shape[1]
    for at in gl.static_range(0, DEPTH, STEP):
        acc = _add_step(acc, left.slice(at, STEP, 1).load(gl.DotOperandLayout(0, acc[0].type.layout, 2)), right, at)
    return acc
