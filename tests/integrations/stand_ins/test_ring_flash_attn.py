"""ring-flash-attn on two gloo processes. Run as a program, this file forks both, and each checks its own shard."""

import importlib.util
import multiprocessing
import sys
from unittest import mock

import pytest
import torch
from torch import distributed

import gemsattn
from tests.distributed.gloo import join_group

RANKS, LENGTH = 2, 16


def unfused(qkv, dout, visible, dtype):
    q, k, v = (tensor.to(dtype).transpose(0, 1) for tensor in qkv)
    out = ((q @ k.mT / 4).masked_fill(~visible, -torch.inf).softmax(-1) @ v).transpose(0, 1)
    return out, *torch.autograd.grad(out, qkv, dout.to(dtype))


def check(function, rows, *sequences, documents=(LENGTH,)):
    """Holds this rank's rows of the output and the gradients to the promised accuracy, against whole documents."""
    torch.manual_seed(0)
    *qkv, dout = (torch.randn(LENGTH, 2, 16).bfloat16() for _ in range(4))
    visible = torch.block_diag(*(torch.ones(length, length) for length in documents)).tril().bool()
    wide = [tensor.double().requires_grad_() for tensor in qkv]
    exact, rounded = (unfused(wide, dout, visible, dtype) for dtype in (torch.float64, torch.bfloat16))

    shards = [tensor[rows].requires_grad_() for tensor in qkv]
    gemsattn.reset_stats()
    out = function(*(shard if sequences else shard[None] for shard in shards), *sequences, causal=True)
    out = out.reshape(shards[0].shape)
    got = [out, *torch.autograd.grad(out, shards, dout[rows])]
    assert set(gemsattn.stats().kernels) == {"portable forward", "portable backward"}
    for ours, truth, theirs, factor in zip(got, exact, rounded, (2, 3, 3, 3), strict=True):
        assert (ours - truth[rows]).abs().max() <= factor * (theirs - truth).abs().max()


def run_rank(rank, meeting_file):
    import ring_flash_attn as ring

    join_group(meeting_file, RANKS, rank)
    rows, offsets = torch.arange(LENGTH), torch.tensor([0, 2, 8], dtype=torch.int32)
    zigzag = rows.view(4, -1)[[rank, 3 - rank]].flatten()
    halves = torch.cat([document.chunk(2)[rank] for document in rows.split([4, 12])])
    check(ring.ring_flash_attn_func, rows.chunk(2)[rank])
    check(ring.zigzag_ring_flash_attn_func, zigzag)
    check(ring.ring_flash_attn_varlen_func, halves, offsets, 6, documents=(4, 12))
    distributed.destroy_process_group()
    print("right", flush=True)


@pytest.mark.skipif(importlib.util.find_spec("ring_flash_attn") is None, reason="needs ring-flash-attn")
def test_ring_attention_equals_attention_on_one_process(tmp_path):
    from tests.helpers import run_python

    command = "-m", "tests.integrations.stand_ins.test_ring_flash_attn", tmp_path / "meeting"
    printed = run_python(*command, TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="")
    assert printed.count("right") == RANKS


if __name__ == "__main__":
    gemsattn.stand_in("flash_attn")
    # Its adapter for transformers, which is not used here, imports a name that transformers 5 has dropped.
    sys.modules["ring_flash_attn.adapters"] = mock.Mock()
    importlib.import_module("ring_flash_attn")  # once for both ranks
    fork = multiprocessing.get_context("fork")
    ranks = [fork.Process(target=run_rank, args=(rank, sys.argv[1])) for rank in range(RANKS)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join()
    sys.exit(any(process.exitcode for process in ranks))
