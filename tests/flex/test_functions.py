"""The functions that people write, against PyTorch's own FlexAttention."""

import math

import pytest
import torch
from torch.nn.attention.flex_attention import and_masks, create_block_mask, or_masks

from tests.flex.oracles import assert_agrees, by_pytorch
from tests.helpers import DEVICE, make_qkv, randn, size

BATCH, HEADS, LENGTH, BLOCK = 2, 2, size(40, 700), size(16, 128)


def causal(b, h, q_idx, kv_idx):
    return q_idx >= kv_idx


def documents():
    ids = torch.randint(0, 3, (BATCH, LENGTH), device=DEVICE).sort().values
    return {"mask_mod": and_masks(causal, lambda b, h, q_idx, kv_idx: ids[b, q_idx] == ids[b][kv_idx])}


def prefix_lm():
    prefix = torch.tensor([LENGTH // 3, LENGTH // 2], device=DEVICE, dtype=torch.int32)
    return {"mask_mod": or_masks(causal, lambda b, h, q_idx, kv_idx: kv_idx < prefix[b])}


def sliding():
    return {"mask_mod": and_masks(causal, lambda b, h, q_idx, kv_idx: q_idx - kv_idx <= LENGTH // 4)}


def alibi():
    def score_mod(score, b, h, q_idx, kv_idx):
        return score + torch.exp2(-((h + 1) * 8.0 / HEADS)) * (kv_idx - q_idx)

    return {"mask_mod": causal, "make_score_mod": lambda: score_mod}


def softcap():
    return {"make_score_mod": lambda: lambda score, b, h, q_idx, kv_idx: 2.0 * torch.tanh(score / 2.0)}


def relative_table():
    def make_score_mod(table):
        return lambda score, b, h, q_idx, kv_idx: score + table[h, (q_idx - kv_idx).clamp(-4, 4) + 4]

    return {"mask_mod": causal, "make_score_mod": make_score_mod, "learned": [randn(HEADS, 9, dtype=torch.float32)]}


def neighbourhood():
    width = math.isqrt(LENGTH)

    def mask_mod(b, h, q_idx, kv_idx):
        rows, columns = q_idx // width - kv_idx // width, q_idx % width - kv_idx % width
        return (rows.abs() <= 1) & (abs(columns) <= 2)

    return {"mask_mod": mask_mod}


def paged():
    """Both sequences lie in one pool, in pages of 4. A table gives each page's place in its sequence, or -1."""
    pages = torch.randperm(LENGTH // 4, device=DEVICE)
    places = torch.stack([torch.where(pages % 2 == entry, pages // 2, -1) for entry in range(BATCH)])

    def logical(b, kv_idx):
        return places[b, kv_idx // 4] * 4 + kv_idx % 4

    def mask_mod(b, h, q_idx, kv_idx):
        return torch.where(places[b, kv_idx // 4] >= 0, q_idx >= logical(b, kv_idx), False)

    def score_mod(score, b, h, q_idx, kv_idx):
        return score - 0.1 * (q_idx - logical(b, kv_idx))

    return {"mask_mod": mask_mod, "make_score_mod": lambda: score_mod, "key_batch": 1}


@pytest.mark.memcheck
@pytest.mark.parametrize("case", [documents, prefix_lm, sliding, alibi, softcap, relative_table, neighbourhood, paged])
def test_a_common_function_agrees_with_pytorch(backend, case):
    given = case()
    q, k, v = make_qkv(LENGTH, batch=BATCH, heads=HEADS, key_heads=1)
    entries, block_mask = given.pop("key_batch", BATCH), None
    if mask_mod := given.pop("mask_mod", None):
        block_mask = create_block_mask(mask_mod, BATCH, None, LENGTH, LENGTH, DEVICE, BLOCK)
    assert_agrees(backend, (q, k[:entries], v[:entries]), block_mask=block_mask, oracle=by_pytorch, **given)
