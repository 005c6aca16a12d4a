"""Every mask class once, with its matrix written out: a word for each query, and x where it sees the key."""

import math

import torch

from gemsattn.fmha import attn_bias as masks
from tests.helpers import DEVICE

QUERIES, KEYS = [2, 3], [3, 4]
PADDING = 5
STARTS = [5, 2, 9]  # out of order, and the two sequences share a key
PAGE_SIZE, PAGES = 2, [[4, 0, 2], [1, 5, 3]]
STARTS_IN_PAGES = [1, 2]


def table():
    return torch.tensor(PAGES, dtype=torch.int32, device=DEVICE)


def packed():
    return masks.BlockDiagonalMask.from_seqlens(QUERIES, KEYS)


def padded(cls=masks.BlockDiagonalPaddedKeysMask):
    return cls.from_seqlens(QUERIES, PADDING, KEYS)


def gappy(cls=masks.BlockDiagonalGappyKeysMask):
    return cls.from_seqlens(QUERIES, STARTS, KEYS)


def paged(cls=masks.PagedBlockDiagonalPaddedKeysMask):
    return cls.from_seqlens(QUERIES, KEYS, table(), PAGE_SIZE)


def paged_gappy(cls=masks.PagedBlockDiagonalGappyKeysMask):
    return cls.from_seqlens(QUERIES, STARTS_IN_PAGES, KEYS, table(), PAGE_SIZE)


def hiding_a_key(_cls):
    return masks.LowerTriangularMask().add_bias(matrix("xxxxx xxxxx x.xxx"))


# By class name: how to make the mask from its class, and its matrix.
CASES = {
    "LowerTriangularMask": (lambda cls: cls(), "x.... xx... xxx.."),
    "LowerTriangularMaskWithTensorBias": (hiding_a_key, "x.... xx... x.x.."),
    "LowerTriangularFromBottomRightMask": (lambda cls: cls(), "xxx.. xxxx. xxxxx"),
    "LowerTriangularFromBottomRightLocalAttentionMask": (
        lambda _: masks.LowerTriangularFromBottomRightMask().make_local_attention(2),
        ".xx.. ..xx. ...xx",
    ),
    "LocalAttentionFromBottomRightMask": (lambda cls: cls(window_left=2, window_right=1), "xxxx. .xxxx ..xxx"),
    "BlockDiagonalMask": (lambda _: packed(), "xxx.... xxx.... ...xxxx ...xxxx ...xxxx"),
    "BlockDiagonalCausalMask": (lambda _: packed().make_causal(), "x...... xx..... ...x... ...xx.. ...xxx."),
    "BlockDiagonalCausalFromBottomRightMask": (
        lambda _: packed().make_causal_from_bottomright(),
        "xx..... xxx.... ...xx.. ...xxx. ...xxxx",
    ),
    "BlockDiagonalCausalLocalAttentionMask": (
        lambda _: packed().make_local_attention(2),
        "x...... xx..... ...x... ...xx.. ....xx.",
    ),
    "BlockDiagonalCausalLocalAttentionFromBottomRightMask": (
        lambda _: packed().make_local_attention_from_bottomright(2),
        "xx..... .xx.... ...xx.. ....xx. .....xx",
    ),
    "BlockDiagonalPaddedKeysMask": (padded, "xxx....... xxx....... .....xxxx. .....xxxx. .....xxxx."),
    "BlockDiagonalCausalWithOffsetPaddedKeysMask": (padded, "xx........ xxx....... .....xx... .....xxx.. .....xxxx."),
    "BlockDiagonalLocalAttentionPaddedKeysMask": (
        lambda cls: cls.from_seqlens_local(QUERIES, PADDING, KEYS, 0, 1),
        ".xx....... ..x....... ......xx.. .......xx. ........x.",
    ),
    "BlockDiagonalCausalLocalAttentionPaddedKeysMask": (
        lambda cls: cls.from_seqlens_local(QUERIES, PADDING, KEYS, 2),
        "xx........ .xx....... .....xx... ......xx.. .......xx.",
    ),
    "BlockDiagonalGappyKeysMask": (gappy, ".....xxx. .....xxx. ..xxxx... ..xxxx... ..xxxx..."),
    "BlockDiagonalCausalWithOffsetGappyKeysMask": (gappy, ".....xx.. .....xxx. ..xx..... ..xxx.... ..xxxx..."),
    "BlockDiagonalLocalAttentionFromBottomRightGappyKeysMask": (
        lambda cls: cls.from_seqlens_local_gappy(QUERIES, STARTS, KEYS, 0, 1, DEVICE),
        "......xx. .......x. ...xx.... ....xx... .....x...",
    ),
    "PagedBlockDiagonalPaddedKeysMask": (paged, "x.......xx.. x.......xx.. ..xx......xx ..xx......xx ..xx......xx"),
    "PagedBlockDiagonalCausalWithOffsetPaddedKeysMask": (
        paged,
        "........xx.. x.......xx.. ..xx........ ..xx......x. ..xx......xx",
    ),
    "PagedBlockDiagonalCausalLocalPaddedKeysMask": (
        lambda cls: cls.from_seqlens_local(QUERIES, KEYS, table(), PAGE_SIZE, 2),
        "........xx.. x........x.. ..xx........ ...x......x. ..........xx",
    ),
    "PagedBlockDiagonalGappyKeysMask": (
        paged_gappy,
        "xx.......x.. xx.......x.. ......xx..xx ......xx..xx ......xx..xx",
    ),
    "PagedBlockDiagonalCausalWithOffsetGappyKeysMask": (
        paged_gappy,
        "x........x.. xx.......x.. ..........xx ......x...xx ......xx..xx",
    ),
}


def matrix(picture):
    return torch.tensor([[0 if c == "x" else -math.inf for c in row] for row in picture.split()], device=DEVICE)


def case(name):
    make, picture = CASES[name]
    return make(getattr(masks, name)), matrix(picture)
