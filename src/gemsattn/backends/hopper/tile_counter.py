"""Zeroing the dynamic scheduler's tile counter, for a forward that has no other launch before it to do so."""

import triton
import triton.language as tl


@triton.jit
def zero_counter(counter: tl.tensor) -> None:
    tl.store(counter, 0)
