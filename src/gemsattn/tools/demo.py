"""Train a small transformer for a few steps, with and without enable()."""

import argparse
import statistics
import time
from typing import NamedTuple

import torch

from ..patch.counters import reset_stats, stats
from ..patch.switch import disable, enable
from .environment import gpu_or_interpreter
from .transformer import Transformer, counting_tokens

VOCABULARY = 64
LOSS_TOLERANCE = 0.05


class Setup(NamedTuple):
    batch: int
    length: int
    width: int
    heads: int
    layers: int
    steps: int
    learning_rate: float


# Long sequences and few layers, so that the time is the GPU's and not the host's.
ON_GPU = Setup(batch=2, length=16384, width=1024, heads=8, layers=2, steps=10, learning_rate=1e-4)
ON_CPU = Setup(batch=2, length=48, width=64, heads=2, layers=2, steps=5, learning_rate=3e-3)


def _train(setup: Setup, device: torch.device) -> tuple[list[float], float]:
    """Returns the losses and the median seconds of a step. The median leaves out the first steps' compiling."""
    torch.manual_seed(0)
    model = Transformer(VOCABULARY, setup.length, setup.width, setup.heads, setup.layers).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), setup.learning_rate)
    tokens = counting_tokens(setup.batch, setup.length, VOCABULARY, device)
    losses, seconds = [], []
    for _ in range(setup.steps):
        began = time.perf_counter()
        with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
            loss = model(tokens)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
        seconds.append(time.perf_counter() - began)
    return losses, statistics.median(seconds)


def run(_arguments: argparse.Namespace) -> int:
    device = gpu_or_interpreter()
    on_gpu = device.type == "cuda"
    setup = ON_GPU if on_gpu else ON_CPU
    if on_gpu:
        print(f"Running on {torch.cuda.get_device_name(device)} in bfloat16. The first steps compile the kernels.")
    else:
        print("No GPU in use: the kernels run in Triton's interpreter, which shows results but not speed.")
    shape = f"{setup.layers} layers with {setup.heads} heads of {setup.width // setup.heads}"
    print(f"Training {shape} on {setup.batch} x {setup.length} tokens.\n", flush=True)

    with disable():
        stock_losses, stock_seconds = _train(setup, device)
    reset_stats()
    with enable(strict=True):
        our_losses, our_seconds = _train(setup, device)

    print("step  PyTorch loss  gemsattn loss")
    for step, (stock, ours) in enumerate(zip(stock_losses, our_losses, strict=True), 1):
        print(f"{step:4}  {stock:12.4f}  {ours:13.4f}")
    counts = stats()
    print(f"\nAttention calls: {counts.handled} handled, {counts.fallbacks} fallbacks")
    print("Kernels used: " + ", ".join(f"{name} x {runs}" for name, runs in counts.kernels.items()))
    if on_gpu:
        print(f"Time a step: PyTorch {1e3 * stock_seconds:.1f} ms, gemsattn {1e3 * our_seconds:.1f} ms")
    if all(abs(stock - ours) <= LOSS_TOLERANCE for stock, ours in zip(stock_losses, our_losses, strict=True)):
        return 0
    print(f"The losses differ by more than {LOSS_TOLERANCE}: please report this, with `gemsattn info`.")
    return 1
