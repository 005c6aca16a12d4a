"""Runs one scenario in two gloo processes, and holds each rank's results to those of one process on stock PyTorch.

PyTorch shards attention only through its GPU ops. The interpreter has ours on the CPU, where they are called directly.
"""

import copy
import functools
import sys
from unittest import mock

import pytest
import torch
from torch import distributed, multiprocessing
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor
from torch.distributed.tensor.experimental import context_parallel, register_sharding
from torch.distributed.tensor.experimental._attention import _cp_options, context_parallel_unshard, set_rotate_method
from torch.nn.parallel import DistributedDataParallel

import gemsattn
from gemsattn.tools.transformer import Transformer, counting_tokens
from tests import quick_interpreter
from tests.distributed.gloo import join_group
from tests.helpers import DEVICE, assert_counts, make_qkv, sdpa

RANKS, HEADS, ROWS = 2, 1, 2  # the last two are axes
aten = torch.ops.aten
assert_close = functools.partial(torch.testing.assert_close, atol=1e-5, rtol=1e-5)


def flash(q, k, v, is_causal):
    return aten._scaled_dot_product_flash_attention(q, k, v, 0.0, is_causal)[0]


def efficient(q, k, v, is_causal):
    return aten._scaled_dot_product_efficient_attention(q, k, v, None, True, 0.0, is_causal)[0]


def cudnn(q, k, v, is_causal):
    return aten._scaled_dot_product_cudnn_attention(q, k, v, None, True, 0.0, is_causal)[0]


def passes(attend, tensors, is_causal):
    """The output and the gradients, from q, k, v and the output's gradient."""
    qkv = [tensor.detach().requires_grad_() for tensor in tensors[:3]]
    out = attend(*qkv, is_causal=is_causal)
    return [out.detach(), *torch.autograd.grad(out, qkv, tensors[3])]


def whole_call(length, is_causal, heads, key_heads):
    qkv = make_qkv(length, heads=heads, key_heads=key_heads, dim=16, dtype=torch.float32, grad=False)
    tensors = [tensor.contiguous() for tensor in (*qkv, torch.randn_like(qkv[0]))]
    return tensors, passes(functools.partial(sdpa, enable_gqa=True), tensors, is_causal)


def data_parallel(mesh):
    whole, tokens = Transformer(16, 12, 32, 2, 1), counting_tokens(2 * RANKS, 12, 16, DEVICE)
    replicated, sharded = DistributedDataParallel(copy.deepcopy(whole)), copy.deepcopy(whole)
    for module in (*sharded.blocks, sharded):
        fully_shard(module, mesh=mesh)
    own_tokens = tokens.chunk(RANKS)[mesh.get_rank()]
    whole(tokens).backward()
    for model, gather in ((replicated, torch.clone), (sharded, lambda grad: grad.full_tensor())):
        with gemsattn.enable(strict=True):
            loss = model(own_tokens)
        loss.backward()
        assert_counts("portable", forward=1, backward=1, handled=1)
        assert_close(loss, whole(own_tokens))
        assert_close([gather(each.grad) for each in model.parameters()], [each.grad for each in whole.parameters()])


def _shard_the_cpu_op_by_heads():
    """As PyTorch does its GPU ops, so that a plain SDPA call can take DTensors past the SDPA override."""

    def rule(results):
        return lambda *args, **_: [([Shard(HEADS)] * results, [Shard(HEADS) if is_tensor(a) else None for a in args])]

    def is_tensor(argument):
        return hasattr(argument, "placements")

    register_sharding(aten._scaled_dot_product_flash_attention_for_cpu.default)(rule(2))
    register_sharding(aten._scaled_dot_product_flash_attention_for_cpu_backward.default)(rule(3))


def sharded_heads(mesh):
    _shard_the_cpu_op_by_heads()
    for attend, key_heads in ((sdpa, 4), (flash, 2), (efficient, 4), (cudnn, 2)):
        tensors, expected = whole_call(20, True, 4, key_heads)
        with gemsattn.enable(strict=True):
            got = passes(attend, [distribute_tensor(tensor, mesh, [Shard(HEADS)]) for tensor in tensors], True)
        assert_counts("portable", forward=1, backward=1, handled=1)
        assert {tensor.placements for tensor in got} == {(Shard(HEADS),)}
        assert_close([tensor.full_tensor() for tensor in got], expected)


def _check_ring(mesh, leaf, length, is_causal, is_balanced, key_heads=1):
    def scaled_dot_product_attention(*args, **kwargs):  # `context_parallel` wraps it by this name
        with gemsattn.enable(strict=True):  # the backward follows, out of the block
            return leaf(*args, **kwargs)

    tensors, expected = whole_call(length, is_causal, 2, key_heads)
    _cp_options.enable_load_balance = is_balanced
    with (
        mock.patch("torch.nn.functional.scaled_dot_product_attention", scaled_dot_product_attention),
        context_parallel(mesh, buffers=tensors, buffer_seq_dims=[ROWS] * 4),
    ):
        got = passes(sdpa, tensors, is_causal)
    blocks = mesh.get_rank() + 1 if is_causal and not is_balanced else RANKS
    assert_counts("portable", forward=blocks, backward=blocks, handled=blocks)
    assert_close(context_parallel_unshard(mesh, got, [ROWS] * 4), expected)


def ring(mesh):
    for leaf in (flash, cudnn):
        for is_causal, is_balanced in ((False, False), (True, False), (True, True)):
            _check_ring(mesh, leaf, 28, is_causal, is_balanced)
    _check_ring(mesh, efficient, 128, True, True, key_heads=2)  # its log-sum-exp is padded to 32 rows
    _check_ring(mesh, flash, 2 * RANKS, True, True)  # a block of one key, whose weight is not 1
    tensors = whole_call(28, False, 2, 2)[0][:3]
    with (
        gemsattn.enable(),
        context_parallel(mesh, buffers=tensors, buffer_seq_dims=[ROWS] * 3),
        pytest.raises(NotImplementedError, match="dropout_p must be 0 in ring attention"),
    ):
        torch.nn.functional.scaled_dot_product_attention(
            *[each.detach().requires_grad_() for each in tensors], dropout_p=0.1
        )
    set_rotate_method("alltoall")
    _check_ring(mesh, flash, 28, True, True)


def on_rank(rank, scenario, meeting_file):
    quick_interpreter.install()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    join_group(meeting_file, RANKS, rank)
    globals()[scenario](init_device_mesh("cpu", (RANKS,)))
    distributed.barrier()
    distributed.destroy_process_group()
    print(f"rank {rank} agrees", flush=True)


if __name__ == "__main__":
    multiprocessing.spawn(on_rank, tuple(sys.argv[1:]), RANKS)
