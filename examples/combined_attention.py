"""One call with a window, a softcap, a learned bias, sinks and packed documents; then the same in two parts."""

import os
import sys

import torch

import gemsattn

HEADS, KEY_HEADS, DIM = 4, 2, 64
DOCUMENTS = [0] * 20 + [1] * 22 + [-1] * 6  # a negative id is padding
WINDOW, SPLIT = 16, 30
TOLERANCE = 0.03  # of bfloat16


def main() -> None:
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cpu":
        os.environ["TRITON_INTERPRET"] = "1"  # before the first call imports Triton

    def learned(*shape: int) -> torch.Tensor:
        return torch.randn(shape, dtype=torch.bfloat16, device=device, requires_grad=True)

    ids, length = torch.tensor(DOCUMENTS, device=device), len(DOCUMENTS)
    q, k, v = (learned(1, length, heads, DIM) for heads in (HEADS, KEY_HEADS, KEY_HEADS))
    bias, sinks = learned(HEADS, length, length), learned(HEADS)
    shared = {"softcap": 30.0, "q_segment_ids": ids}

    out = gemsattn.attention(
        q, k, v, causal=True, window=(WINDOW - 1, 0), bias=bias, sinks=sinks, kv_segment_ids=ids, **shared
    )
    out.float().square().sum().backward()
    print(f"The sinks' gradient is {sinks.grad.tolist()}, and the bias's has shape {tuple(bias.grad.shape)}.")

    # A diagonal belongs to the keys of one call, so the parts take the band as a mask. One of them takes the sinks.
    band = torch.ones(length, length, dtype=torch.bool, device=device).tril().triu(1 - WINDOW)
    outs, lses = [], []
    for keys, own_sinks in ((slice(SPLIT), sinks), (slice(SPLIT, None), None)):
        own = {"mask": band[:, keys], "bias": bias[..., keys], "kv_segment_ids": ids[keys], "sinks": own_sinks}
        part, lse = gemsattn.attention(q, k[:, keys], v[:, keys], return_lse=True, **own, **shared)
        outs.append(part)
        lses.append(lse)
    merged, _ = gemsattn.merge_attentions(outs, lses)

    error = (merged - out).abs().max().item()
    print(f"The merged parts differ from the whole by at most {error:.4f}.")
    if not error <= TOLERANCE:
        sys.exit(f"That is more than {TOLERANCE}.")
    kernels = gemsattn.stats().kernels
    forward, backward = (sum(n for name, n in kernels.items() if end in name) for end in ("forward", "backward"))
    print(f"{forward} forward and {backward} backward passes ran on gemsattn.")


if __name__ == "__main__":
    main()
