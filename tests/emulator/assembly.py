"""What each piece of inline PTX in the Gluon kernels does to whole tiles."""

import ctypes

import numpy as np
import triton.language as tl

from .memory import tma_store_wait
from .scheduler import current, pair_barrier, pause
from .values import bits, from_bits, plain, rounded, scalar, to_floats


def _floats(tile):
    return to_floats(bits(tile), tile.dtype)


def _words(tiles, dtype, limit=float("inf")):
    parts = [rounded(_floats(tile).clamp(-limit, limit), dtype) for tile in tiles]
    return from_bits(np.stack(parts, -1).view("i4")[..., 0], tl.int32)


def _halves(words):
    halves = bits(words).view("i2")
    return from_bits(halves[:, 0::2], tl.int16), from_bits(halves[:, 1::2], tl.int16)


def _counter(address):
    return ctypes.c_int32.from_address(plain(address))


def _await_count(address, wanted, seen):
    """Programs run one after another, so only this one can still count."""
    pause(lambda: max(_counter(address).value, plain(seen)) >= plain(wanted))
    return seen


def _publish_count(address, count):
    tma_store_wait(0)
    _counter(address).value = plain(count)


def _note_any(flags):
    current().any_flag = bool(bits(flags).any())


_MEANINGS = {
    ".reg .pred ANY": _note_any,
    "vote.sync.any.pred ANY": lambda lanes: scalar(int(current().any_flag), tl.int32),
    "ld.acquire": _await_count,
    "st.release": _publish_count,
    "bar.sync": lambda index, threads: pair_barrier(plain(index), waits=True),
    "bar.arrive": lambda index, threads: pair_barrier(plain(index), waits=False),
    "launch_dependents": lambda unused: None,
    "shfl.sync.idx": lambda value: value,
    "tanh.approx": lambda tile: from_bits(rounded(_floats(tile).tanh(), tl.float32), tl.float32),
    "satfinite.e4m3x2": lambda *tiles: _words(tiles, tl.float8e4nv, 448.0),
    "cvt.rn.bf16x2": lambda *tiles: _words(tiles, tl.bfloat16),
    "cvt.rn.f16x2": lambda *tiles: _words(tiles, tl.float16),
    "mov.b32 $0, $1;": lambda copies: from_bits(bits(copies)[:, ::4].copy().view("i1"), tl.int8),
    "mov.b32 {$0, $1}, $2;": _halves,
    "NEVER": lambda sums: None,
    "UNCHANGED": lambda tile, factors: tile * factors,
}


def inline_asm_elementwise(code, constraints, args, dtype, is_pure, pack):
    (meaning,) = (meaning for mark, meaning in _MEANINGS.items() if mark in plain(code))
    return meaning(*args)
