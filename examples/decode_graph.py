"""A decoding step, captured once in a CUDA graph and replayed while the sequences grow.

The step appends a token to a paged cache, applies RoPE to it, attends, and advances the lengths. They live on the
GPU and no call reads them on the host, so each replay sees the current ones.
"""

import os
import sys

import torch
from torch import Tensor

import gemsattn

HEADS, KEY_HEADS, DIM, PAGE_SIZE = 8, 2, 128, 16
TOLERANCE = 0.03  # bfloat16 against float32


def apply_rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Applies the rotary embedding to `(H, D)`, which pairs dim i with dim i + D / 2."""
    first, second = x.float().chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


def plain_attention(q: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """Returns the attention of one query `(H, D)` on `(L, Hk, D)`."""
    keys, values = (x.float().repeat_interleave(HEADS // KEY_HEADS, 1) for x in (keys, values))
    weights = (torch.einsum("hd,lhd->hl", q, keys) * DIM**-0.5).softmax(-1)
    return torch.einsum("hl,lhd->hd", weights, values)


def decode(prompt_lengths: list[int], steps: int, device: str) -> float:
    """Returns the largest difference from plain attention."""
    batch, width = len(prompt_lengths), -(-(max(prompt_lengths) + steps) // PAGE_SIZE)

    def random(*shape: int) -> Tensor:
        return torch.randn(shape, dtype=torch.bfloat16, device=device)

    # Random numbers stand in for the prompts' keys and values.
    k_pages, v_pages = (random(batch * width, PAGE_SIZE, KEY_HEADS, DIM) for _ in range(2))
    block_table = torch.randperm(batch * width, dtype=torch.int32, device=device).view(batch, width)
    lengths = torch.tensor(prompt_lengths, dtype=torch.int32, device=device)
    frequencies = 10000 ** (-torch.arange(0, DIM, 2, device=device) / DIM)
    angles = torch.outer(torch.arange(width * PAGE_SIZE, device=device), frequencies)
    cos, sin = angles.cos(), angles.sin()
    # A graph reads the same tensors at each replay: a model would write its projections into these.
    q, k, v = random(batch, 1, HEADS, DIM), random(batch, 1, KEY_HEADS, DIM), random(batch, 1, KEY_HEADS, DIM)
    keys, values = (pages[block_table].flatten(1, 2) for pages in (k_pages, v_pages))  # a dense copy, for the check

    def step() -> Tensor:
        out = gemsattn.flash_attn_with_kvcache(
            q, k_pages, v_pages, k, v, cos, sin, lengths, block_table=block_table, rotary_interleaved=False
        )
        lengths.add_(1)
        return out

    if device == "cuda":
        step()  # compiles the kernels, before the capture
        lengths.sub_(1)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            out = step()

    errors = []
    for done in range(steps):
        for projection in (q, k, v):
            projection.normal_()
        if device == "cuda":
            graph.replay()
        else:
            out = step()

        for b, prompt_length in enumerate(prompt_lengths):
            at = prompt_length + done
            keys[b, at], values[b, at] = apply_rope(k[b, 0], cos[at], sin[at]), v[b, 0]
            expected = plain_attention(apply_rope(q[b, 0], cos[at], sin[at]), keys[b, : at + 1], values[b, : at + 1])
            errors.append((out[b, 0] - expected).abs().max())
    print(f"The lengths grew from {prompt_lengths} to {lengths.tolist()}.")
    return torch.stack(errors).max().item()


def main() -> None:
    torch.manual_seed(0)
    if torch.cuda.is_available():
        print("Replaying one CUDA graph for 100 steps.")
        error = decode([5, 120, 1000, 4000], 100, "cuda")
    else:
        print("There is no GPU, so no graph: 4 steps run one by one in Triton's interpreter.")
        os.environ["TRITON_INTERPRET"] = "1"  # before the first call imports Triton
        error = decode([5, 30], 4, "cpu")
    print(f"The largest difference from plain attention is {error:.4f}.")
    if not error <= TOLERANCE:
        sys.exit(f"That is more than {TOLERANCE}.")


if __name__ == "__main__":
    main()
