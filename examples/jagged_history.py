"""A recommendation model's pooling: a few learned queries summarise each user's history, whatever its length."""

import itertools
import os
import sys

import torch

import gemsattn

HISTORY_LENGTHS, MAX_LENGTH = [12, 0, 45, 3], 40  # the second user is new, and the third's history is cut
SUMMARIES, DIM = 4, 64
STEPS = 3


def main() -> None:
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cpu":
        os.environ["TRITON_INTERPRET"] = "1"  # before the first call imports Triton

    users = len(HISTORY_LENGTHS)
    offsets = torch.tensor([0, *itertools.accumulate(HISTORY_LENGTHS)], device=device)
    items = torch.randn(sum(HISTORY_LENGTHS), DIM, device=device)
    targets = torch.randn(users, SUMMARIES, DIM, device=device)
    probes = torch.zeros(DIM, SUMMARIES, device=device, requires_grad=True)
    position_bias = torch.zeros(MAX_LENGTH, SUMMARIES, device=device, requires_grad=True)
    optimizer = torch.optim.SGD([probes, position_bias], lr=1.0)

    losses = []
    for _ in range(STEPS):
        with torch.autocast(device, torch.bfloat16):
            summaries = gemsattn.jagged_dense_flash_attention(
                items, probes.expand(users, -1, -1), items, position_bias.expand(users, -1, -1), offsets, MAX_LENGTH
            )
        loss = torch.nn.functional.mse_loss(summaries.float(), targets)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(round(loss.item(), 4))

    print(f"The summaries have shape {tuple(summaries.shape)}, and the losses were {losses}.")
    if not losses[-1] < losses[0]:
        sys.exit("The loss did not fall.")
    kernels = gemsattn.stats().kernels
    forward, backward = (sum(n for name, n in kernels.items() if end in name) for end in ("forward", "backward"))
    print(f"{forward} forward and {backward} backward passes ran on gemsattn.")


if __name__ == "__main__":
    main()
