"""A program written for xformers, with one import changed: a packed prefill, then a decoding step on a padded cache."""

import os
import sys

import torch
from torch import Tensor

import gemsattn
from gemsattn import fmha  # was: from xformers.ops import fmha

PROMPT_LENGTHS, CAPACITY = [5, 23, 12], 32
GROUPS, HEADS, DIM = 2, 4, 64  # each group of 4 query heads shares a key head
TOLERANCE = 0.03  # bfloat16 against float32


def attend(q: Tensor, k: Tensor, v: Tensor, mask: fmha.AttentionBias) -> Tensor:
    """Attends on `(1, rows, G, H, K)`, and checks the result against attention under the mask's matrix."""
    k, v = (x.expand(-1, -1, -1, HEADS, -1) for x in (k, v))  # not copied
    out = fmha.memory_efficient_attention(q, k, v, attn_bias=mask)

    bias = mask.materialize((q.shape[1], k.shape[1]), device=q.device)
    weights = (torch.einsum("bmghk,bnghk->bghmn", q.float(), k.float()) * DIM**-0.5 + bias).softmax(-1)
    error = (out - torch.einsum("bghmn,bnghk->bmghk", weights, v.float())).abs().max().item()
    print(f"{type(mask).__name__}: the largest difference from plain attention is {error:.4f}.")
    if not error <= TOLERANCE:
        sys.exit(f"That is more than {TOLERANCE}.")
    return out


def main() -> None:
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cpu":
        os.environ["TRITON_INTERPRET"] = "1"  # before the first call imports Triton

    def random(rows: int, heads: int) -> Tensor:
        return torch.randn(1, rows, GROUPS, heads, DIM, dtype=torch.bfloat16, device=device)

    # The prompts are joined without padding, and each attends causally to itself.
    mask, q = fmha.BlockDiagonalMask.from_tensor_list([random(length, HEADS) for length in PROMPT_LENGTHS])
    k, v = random(q.shape[1], 1), random(q.shape[1], 1)
    outputs = mask.split(attend(q, k, v, mask.make_causal()))
    print(f"The outputs have {[output.shape[1] for output in outputs]} rows.")

    # Each sequence has ROOM rows of the cache: its prompt, the new token, and rows that nothing reads.
    batch = len(PROMPT_LENGTHS)
    k_cache, v_cache = random(batch * CAPACITY, 1), random(batch * CAPACITY, 1)
    for cache, prompts in ((k_cache, k), (v_cache, v)):
        for slot, prompt in zip(cache.split(CAPACITY, 1), mask.split(prompts), strict=True):
            slot[:, : prompt.shape[1]] = prompt
    step = fmha.attn_bias.BlockDiagonalCausalWithOffsetPaddedKeysMask.from_seqlens(
        q_seqlen=[1] * batch, kv_padding=CAPACITY, kv_seqlen=[length + 1 for length in PROMPT_LENGTHS]
    )
    attend(random(batch, HEADS), k_cache, v_cache, step)
    print(f"{sum(gemsattn.stats().kernels.values())} forward passes ran on gemsattn.")


if __name__ == "__main__":
    main()
