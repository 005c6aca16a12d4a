"""Causal documents with a learned table of relative positions, as FlexAttention's functions: directly, then hooked."""

import os
import sys

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import flex_attention

import gemsattn

HEADS, DIM, REACH = 2, 64, 4
DOCUMENTS = [0] * 20 + [1] * 28
TOLERANCE = 0.03  # of bfloat16


def main() -> None:
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cpu":
        os.environ["TRITON_INTERPRET"] = "1"  # before the first call imports Triton

    ids, length = torch.tensor(DOCUMENTS, device=device), len(DOCUMENTS)
    q, k, v = (torch.randn(1, HEADS, length, DIM, dtype=torch.bfloat16, device=device) for _ in range(3))
    table = torch.randn(HEADS, REACH + 1, device=device, requires_grad=True)

    def same_document(b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
        return (q_idx >= kv_idx) & (ids[q_idx] == ids[kv_idx])

    def relative(score: Tensor, b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
        return score + table[h, (q_idx - kv_idx).clamp(0, REACH)]

    block_mask = gemsattn.create_block_mask(same_document, None, None, length, length, device, BLOCK_SIZE=16)
    out = gemsattn.flex_attention(q, k, v, relative, block_mask)
    out.float().square().mean().backward()
    print(f"The mask hides {block_mask.sparsity():.0f}% of the blocks. The table's gradient is\n{table.grad}")

    with gemsattn.enable():
        hooked = flex_attention(q, k, v, relative, block_mask)
    print(f"{gemsattn.stats().handled} call of PyTorch's flex_attention ran on gemsattn.")

    positions = torch.arange(length, device=device)
    position = None, torch.arange(HEADS, device=device)[:, None, None], positions[:, None], positions
    scores = relative(q.float() @ k.float().mT / DIM**0.5, *position).masked_fill(~same_document(*position), -torch.inf)
    error = (torch.stack([out, hooked]) - scores.softmax(-1) @ v.float()).abs().max().item()
    print(f"Both differ from unfused attention by at most {error:.4f}.")
    if not error <= TOLERANCE:
        sys.exit(f"That is more than {TOLERANCE}.")


if __name__ == "__main__":
    main()
