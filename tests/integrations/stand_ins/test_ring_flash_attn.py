"""ring-flash-attn on two gloo processes. Run as a program, this file starts both, and each checks its own shard."""

import importlib.util
import multiprocessing
import sys
from types import SimpleNamespace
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


def through_the_host(ops):
    """Takes the place of `batch_isend_irecv`. gloo sends no tensor of a GPU, and NCCL needs a GPU for each rank."""
    staged = [op.tensor.to("cpu", copy=True) for op in ops]
    requests = [op.op(tensor, op.peer, op.group) for op, tensor in zip(ops, staged, strict=True)]

    def wait():
        for op, tensor, request in zip(ops, staged, requests, strict=True):
            request.wait()
            if op.op is distributed.irecv:
                op.tensor.copy_(tensor)

    return [SimpleNamespace(wait=wait)]


def check(function, device, rows, *sequences, documents=(LENGTH,)):
    """Holds this rank's rows of the output and the gradients to the promised accuracy, against whole documents."""
    torch.manual_seed(0)
    *qkv, dout = (torch.randn(LENGTH, 2, 16).bfloat16() for _ in range(4))
    visible = torch.block_diag(*(torch.ones(length, length) for length in documents)).tril().bool()
    wide = [tensor.double().requires_grad_() for tensor in qkv]
    exact, rounded = (unfused(wide, dout, visible, dtype) for dtype in (torch.float64, torch.bfloat16))

    shards = [tensor[rows].to(device).requires_grad_() for tensor in qkv]
    gemsattn.reset_stats()
    out = function(*(shard if sequences else shard[None] for shard in shards), *sequences, causal=True)
    out = out.reshape(shards[0].shape)
    got = [out, *torch.autograd.grad(out, shards, dout[rows].to(device))]
    assert {name.split()[-1] for name in gemsattn.stats().kernels} == {"forward", "backward"}
    for ours, truth, theirs, factor in zip(got, exact, rounded, (2, 3, 3, 3), strict=True):
        assert (ours.cpu() - truth[rows]).abs().max() <= factor * (theirs - truth).abs().max()


def import_ring():
    gemsattn.stand_in("flash_attn")
    # Its adapter for transformers, which is not used here, imports a name that transformers 5 has dropped.
    sys.modules["ring_flash_attn.adapters"] = mock.Mock()
    return importlib.import_module("ring_flash_attn")


def run_rank(rank, meeting_file, device):
    ring = import_ring()
    distributed.batch_isend_irecv = through_the_host
    join_group(meeting_file, RANKS, rank)
    rows, offsets = torch.arange(LENGTH), torch.tensor([0, 2, 8], dtype=torch.int32, device=device)
    zigzag = rows.view(4, -1)[[rank, 3 - rank]].flatten()
    halves = torch.cat([document.chunk(2)[rank] for document in rows.split([4, 12])])
    check(ring.ring_flash_attn_func, device, rows.chunk(2)[rank])
    check(ring.zigzag_ring_flash_attn_func, device, zigzag)
    check(ring.ring_flash_attn_varlen_func, device, halves, offsets, 6, documents=(4, 12))
    distributed.destroy_process_group()
    print("right", flush=True)


@pytest.mark.skipif(importlib.util.find_spec("ring_flash_attn") is None, reason="needs ring-flash-attn")
def test_ring_attention_equals_attention_on_one_process(tmp_path):
    from tests.helpers import DEVICE, ON_GPU, run_python

    command = "-m", "tests.integrations.stand_ins.test_ring_flash_attn", tmp_path / "meeting", DEVICE
    assert run_python(*command, **{} if ON_GPU else {"TRITON_INTERPRET": "1"}).count("right") == RANKS


if __name__ == "__main__":
    import_ring()  # once for both ranks, where they can be forked
    context = multiprocessing.get_context("fork" if sys.argv[2] == "cpu" else "spawn")
    ranks = [context.Process(target=run_rank, args=(rank, *sys.argv[1:])) for rank in range(RANKS)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join()
    sys.exit(any(process.exitcode for process in ranks))
