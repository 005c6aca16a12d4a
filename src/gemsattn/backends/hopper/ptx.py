"""What Gluon cannot say, in inline PTX. Tiles here are a warpgroup's accumulators: a thread holds two rows."""

from .gluon_compat import gl, gluon

FIRST_FREE_BARRIER = gl.constexpr(8)  # Triton numbers its own from 0, one for each partition


@gluon.jit
def pair_barrier(OP: gl.constexpr, INDEX: gl.constexpr, WARPS: gl.constexpr = 8) -> None:
    """Does `sync` or `arrive` on a named barrier for two partitions, which have WARPS between them."""
    operands = [gl.to_tensor(FIRST_FREE_BARRIER + INDEX), gl.to_tensor(32 * WARPS)]
    gl.inline_asm_elementwise("bar." + OP + " $1, $2;", "=r,n,n", operands, gl.int32, False, 1)


@gluon.jit
def warp_uniform(value: gl.tensor) -> gl.tensor:
    """Shows ptxas that a warp agrees on a scalar, so that all that follows from it stays in uniform registers."""
    return gl.inline_asm_elementwise("shfl.sync.idx.b32 $0, $1, 0, 31, -1;", "=r,r", [value], gl.int32, False, 1)


@gluon.jit
def launch_dependents() -> None:
    """Lets a dependent launch start. It still waits for this one's results."""
    gl.inline_asm_elementwise("griddepcontrol.launch_dependents;", "=r,n", [gl.to_tensor(0)], gl.int32, False, 1)


@gluon.jit
def await_count(counter: gl.tensor, target: gl.tensor, seen: gl.tensor) -> gl.tensor:
    """Spins until another program has counted to `target`, unless that was `seen` before. Returns what it saw last."""
    TEST: gl.constexpr = "setp.lt.s32 p, $0, $2; @p ld.acquire.gpu.global.b32 $0, [$1]; @p bra.uni SPIN;"
    CODE: gl.constexpr = "{ .reg .pred p; SPIN: " + TEST + " fence.proxy.async.global; }"
    return gl.inline_asm_elementwise(CODE, "=r,l,r,0", [counter.to(gl.int64), target, seen], gl.int32, False, 1)


@gluon.jit
def publish_count(counter: gl.tensor, count: gl.tensor) -> None:
    """Stores `count` once this warp's stores by TMA have landed. Gluon's wait covers only their reads."""
    WAIT: gl.constexpr = "cp.async.bulk.wait_group 0; fence.proxy.async.global; bar.warp.sync -1;"
    CODE: gl.constexpr = WAIT + " st.release.gpu.global.b32 [$1], $2;"
    gl.inline_asm_elementwise(CODE, "=r,l,r", [counter.to(gl.int64), count], gl.int32, False, 1)


@gluon.jit
def _pairs(tile: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    return gl.split(tile.reshape([tile.shape[0], tile.shape[1] // 2, 2]))


@gluon.jit
def pack(tile: gl.tensor, dtype: gl.constexpr) -> gl.tensor:
    """Rounds to `dtype`, in whole words. Left to itself, LLVM carries them round a loop unpacked, or as float32.

    An fp8 word holds four of the thread's own columns: see `transpose_values` for the order that results.
    """
    low, high = _pairs(tile)
    if dtype.is_fp8():
        SHAPE: gl.constexpr = [tile.shape[0], tile.shape[1] // 16, 2, 4]
        first, third = gl.split(low.reshape(SHAPE).permute([0, 1, 3, 2]))
        second, fourth = gl.split(high.reshape(SHAPE).permute([0, 1, 3, 2]))
        HALVES: gl.constexpr = "cvt.rn.satfinite.e4m3x2.f32 a, $2, $1; cvt.rn.satfinite.e4m3x2.f32 b, $4, $3;"
        QUAD: gl.constexpr = "{ .reg .b16 a, b; " + HALVES + " mov.b32 $0, {a, b}; }"
        words = gl.inline_asm_elementwise(QUAD, "=r,f,f,f,f", [first, second, third, fourth], gl.int32, False, 1)
        words = words.reshape([tile.shape[0], tile.shape[1] // 4])
    else:
        CODE: gl.constexpr = "cvt.rn." + ("bf16x2" if dtype == gl.bfloat16 else "f16x2") + ".f32 $0, $2, $1;"
        words = gl.inline_asm_elementwise(CODE, "=r,f,f", [low, high], gl.int32, False, 1)
    return words


@gluon.jit
def unpack(words: gl.tensor, dtype: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tensor:
    if dtype.is_fp8():
        copies = gl.join(gl.join(words, words), gl.join(words, words)).reshape([words.shape[0], 4 * words.shape[1]])
        copies = gl.convert_layout(copies, LAYOUT, assert_trivial=True)
        tile = gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r,r,r,r", [copies], gl.int8, True, 4)
    else:
        CODE: gl.constexpr = "mov.b32 {$0, $1}, $2;"
        low, high = gl.inline_asm_elementwise(CODE, "=h,=h,r", [words], (gl.int16, gl.int16), True, 1)
        tile = gl.join(low, high).reshape([words.shape[0], 2 * words.shape[1]])
    return gl.convert_layout(tile.to(dtype, bitcast=True), LAYOUT, assert_trivial=True)


@gluon.jit
def compute_here(sums: gl.tensor) -> None:
    """Stops ptxas from putting off the work behind `sums`, by a branch that is taken if one is negative: never."""
    TEST: gl.constexpr = "setp.lt.f32 p, $2, 0.0; setp.lt.or.f32 p, $3, 0.0, p;"
    CODE: gl.constexpr = "{ .reg .pred p; NEVER: " + TEST + " @p nanosleep.u32 1; @p bra.uni NEVER; }"
    gl.inline_asm_elementwise(CODE, "=r,=r,f,f", [sums], gl.int32, False, 2)


@gluon.constexpr_function
def _scaling_code(registers: int) -> str:
    """Returns the PTX of `multiply_unless_one`.

    The operands: the tile out, the same registers in, and a factor for each. 0 and 2 lie in different rows.
    """
    factor = 2 * registers
    products = "".join(f"mul.f32 ${i}, ${i}, ${factor + i};" for i in range(registers))
    return (
        f"{{ .reg .pred p; setp.neu.f32 p, ${factor}, 1.0; setp.neu.or.f32 p, ${factor + 2}, 1.0, p;"
        f"vote.sync.any.pred p, p, -1; @!p bra.uni UNCHANGED; {products} UNCHANGED: }}"
    )


@gluon.constexpr_function
def _scaling_constraints(registers: int) -> str:
    return ",".join(["=f"] * registers + [str(i) for i in range(registers)] + ["f"] * registers)


@gluon.jit
def multiply_unless_one(tile: gl.tensor, row_factors: gl.tensor) -> gl.tensor:
    """Returns `tile * row_factors`. A warp whose factors are all 1 skips the multiplications."""
    REGISTERS: gl.constexpr = tile.shape[1] // 2
    return gl.inline_asm_elementwise(
        _scaling_code(REGISTERS), _scaling_constraints(REGISTERS), [tile, row_factors], gl.float32, False, REGISTERS
    )
