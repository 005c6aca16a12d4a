"""PyTorch's own attention layers in evaluation mode, where they take a native fast path."""

import pytest
import torch
from torch import nn

import gemsattn
from tests.helpers import DEVICE, assert_counts, randn

BATCH, LENGTH, WIDTH, HEADS = 2, 20, 32, 2


@pytest.fixture(autouse=True)
def _without_gradients():
    with torch.no_grad():
        yield


def rows():
    return randn(BATCH, LENGTH, WIDTH, dtype=torch.float32)


def masks(kind):
    """Returns the mask of pairs and the mask of padding, where True hides a key."""
    keys = torch.arange(LENGTH, device=DEVICE)
    causal, padding = keys > keys[:, None], keys >= torch.tensor([[LENGTH], [7]], device=DEVICE)
    return causal if kind in ("causal", "both") else None, padding if kind in ("padding", "both") else None


def multi_head():
    layer = nn.MultiheadAttention(WIDTH, HEADS, batch_first=True, device=DEVICE).eval()
    layer.in_proj_bias.normal_()
    layer.out_proj.bias.normal_()
    return layer


def assert_as_stock(run):
    expected = run()
    with gemsattn.enable(strict=True):
        torch.testing.assert_close(run(), expected, atol=1e-4, rtol=1e-4)
    assert_counts("portable", forward=1, handled=1)


@pytest.mark.parametrize("kind", [None, "causal", "padding", "both"])
def test_both_layers_run_on_our_kernels(portable, kind):
    attention, x, (pairs, padding) = multi_head(), rows(), masks(kind)
    encoder = nn.TransformerEncoderLayer(WIDTH, HEADS, 64, batch_first=True, device=DEVICE).eval()
    assert_as_stock(lambda: attention(x, x, x, padding, False, pairs))
    assert_as_stock(lambda: encoder(x, pairs, padding))


def test_the_op_on_three_inputs(portable):
    layer, inputs = multi_head(), (rows(), rows(), rows())
    arguments = (*inputs, WIDTH, HEADS, *layer.parameters(), masks("padding")[1], False, True, 1)
    assert_as_stock(lambda: torch._native_multi_head_attention(*arguments))


def test_asking_for_the_weights_is_a_counted_fallback():
    layer, x = multi_head(), rows()
    expected = layer(x, x, x)
    with gemsattn.enable():
        torch.testing.assert_close(layer(x, x, x), expected, atol=0, rtol=0)
    assert_counts(None, reasons={"need_weights": 1})


def test_invalid_input_gets_pytorchs_own_error():
    x = rows()
    with gemsattn.enable(), pytest.raises(RuntimeError, match="embed_dim"):
        torch._native_multi_head_attention(x, x, x, WIDTH + 2, HEADS, *multi_head().parameters(), None, False)
