"""How large a call is, and which tile of it a program works on."""

from typing import NamedTuple

import triton
import triton.language as tl


class Sizes(NamedTuple):
    heads: int  # query heads
    group: int  # query heads per key head
    len_q: int
    len_k: int


class Schedule(NamedTuple):
    """The order of the tiles: heads go in sections, and a section runs all its tiles of rank 0 first.

    Rank 0 is the longest causal tile, so the grid ends on short ones, while a section's operands stay in L2.
    The one section that may be incomplete leads, for the same reason.
    """

    tiles: int
    ranks: int  # tiles per head
    heads: int  # per batch entry
    section_heads: int
    leading_heads: int


class Place(NamedTuple):
    batch: tl.tensor
    head: tl.tensor
    rank: tl.tensor


class Corner(NamedTuple):
    """Where a block of scores begins: multiples of 16."""

    batch: tl.tensor
    head: tl.tensor
    row: tl.tensor
    col: tl.tensor


@triton.jit
def locate(index: tl.tensor, schedule: Schedule) -> Place:
    beyond_lead = index - schedule.leading_heads * schedule.ranks
    leading = beyond_lead < 0
    section = beyond_lead // (schedule.section_heads * schedule.ranks)
    first_head = tl.where(leading, 0, schedule.leading_heads + section * schedule.section_heads)
    width = tl.where(leading, schedule.leading_heads, schedule.section_heads)
    within = index - first_head * schedule.ranks
    head = first_head + within % width
    return Place(head // schedule.heads, head % schedule.heads, within // width)
