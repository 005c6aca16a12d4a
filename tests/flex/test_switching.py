"""Inductor compiles PyTorch's FlexAttention here, which takes long, so this runs with the compile tests."""

import sys

import torch
from torch._dynamo.utils import counters
from torch.nn.attention.flex_attention import flex_attention

import gemsattn
from tests.helpers import DEVICE, ON_GPU, run_python


def doubled(score, b, h, q_idx, kv_idx):
    return score * 2


def main(states):
    """Prints how many calls our kernels take in each state. The first graphs are made before there are any hooks."""
    q, k, v = (torch.randn(1, 1, 16, 16, device=DEVICE) for _ in range(3))
    inlined = torch.compile(lambda *qkv: flex_attention(*qkv, doubled), fullgraph=True)
    itself = torch.compile(flex_attention)
    for state in states:
        if state == "forget":  # all but the cache on disk
            torch.compiler.reset()
            counters.clear()
            continue
        (gemsattn.enable if state == "on" else gemsattn.disable)()
        gemsattn.reset_stats()
        for out in (inlined(q, k, v), itself(q, k, v, doubled)):
            torch.testing.assert_close(out, (q @ k.mT / 2).softmax(3) @ v, rtol=1e-2, atol=1e-2)
        assert gemsattn.stats().handled == sum(gemsattn.stats().kernels.values())
        print(gemsattn.stats().handled)
    assert counters["inductor"]["fxgraph_cache_hit"] > 0


def test_no_graph_and_no_cache_serves_the_other_state():
    states = "off", "on", "off", "on", "forget", "off", "on", "forget", "on", "off"
    output = run_python("-m", "tests.flex.test_switching", *states, TRITON_INTERPRET=str(int(not ON_GPU)))
    assert output.split() == [str(2 * (state == "on")) for state in states if state != "forget"]


if __name__ == "__main__":
    main(sys.argv[1:])
