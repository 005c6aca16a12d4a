"""Peak memory of a training call, inputs included, beside stock PyTorch's fused kernels. `-rP` prints the figures."""

import gc

import pytest
import torch

import gemsattn
from tests.helpers import DEVICE, additive, assert_counts, make_qkv, randn, sdpa

pytestmark = pytest.mark.gpu

SHORT, LONG = 8192, 81920
OPTIONS = {
    "causal": lambda length: {"is_causal": True},
    "dropout": lambda length: {"is_causal": True, "dropout_p": 0.1},
    "padding": lambda length: {"attn_mask": torch.arange(length, device=DEVICE)[None, None, None] < length // 2},
    "bias": lambda length: {"attn_mask": additive(torch.arange(length, device=DEVICE)[None, None, None] < length // 2)},
}


def peak_bytes(length, options):
    gc.collect()
    before = torch.cuda.memory_allocated()
    qkv, dout = make_qkv(length, batch=1, heads=4, dim=128), randn(1, length, 4, 128).transpose(1, 2)
    arguments = options(length)
    torch.cuda.reset_peak_memory_stats()
    with torch.autograd.set_multithreading_enabled(False):  # its thread would hold these inputs into the next call
        torch.autograd.grad(sdpa(*qkv, **arguments), qkv, dout)
    return torch.cuda.max_memory_allocated() - before


def stock_and_ours(length, options):
    stock = peak_bytes(length, options)
    with gemsattn.enable(strict=True):
        ours = peak_bytes(length, options)
    print(f"{length} tokens: stock {stock / 2**20:.0f} MiB, ours {ours / 2**20:.0f} MiB")
    return stock, ours


@pytest.mark.parametrize("kind", OPTIONS)
def test_it_is_near_stocks_and_linear(backend, kind):
    short, long = (stock_and_ours(length, OPTIONS[kind]) for length in (SHORT, LONG))
    assert all(ours <= 1.25 * stock for stock, ours in (short, long))
    assert long[1] <= 1.02 * short[1] * LONG / SHORT
    assert_counts(backend, forward=2, backward=2, handled=2)


def test_a_dense_mask_costs_an_eighth_of_its_size(backend):
    def window(length):
        return {"attn_mask": torch.ones(length, length, dtype=torch.bool, device=DEVICE).tril_().triu_(-1024)}

    (stock, ours), (_, unmasked) = stock_and_ours(SHORT, window), stock_and_ours(SHORT, OPTIONS["causal"])
    assert ours <= 1.25 * stock
    assert ours - unmasked <= SHORT**2 * (1 + 1 / 8) * 1.01
    assert_counts(backend, forward=2, backward=2, handled=2)
