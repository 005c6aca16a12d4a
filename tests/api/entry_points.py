"""From the description of a call to the arguments of FlashAttention's functions, and back."""

import itertools

import torch

import gemsattn
from gemsattn.core import reference
from gemsattn.core.support import DESCALES
from gemsattn.ops.plan import Planner
from tests.helpers import CAUSAL, randn, size
from tests.sequences import ints, laid_out, make_rows, with_keys

LENGTHS = size((5, 0, 18), (150, 0, 333)), size((9, 3, 18), (200, 3, 333))


def packed_call(keys="packed", masking=CAUSAL, lengths=LENGTHS, **options):
    return laid_out(make_rows(*lengths, heads=4, key_heads=2), keys, masking, **options)


def paged_call(**options):
    params = packed_call("paged", page_size=5, **options)
    ends = params.key_sequences.used.tolist()
    return with_keys(params, offsets=ints([0, *itertools.accumulate(ends)]), max_length=max(ends))


def with_gradients(params):
    return params._replace(**{name: getattr(params, name).detach().requires_grad_() for name in "qkv"})


def heads_first(tensor):
    return (tensor[None] if tensor.dim() == 3 else tensor).transpose(1, 2)


def tensors(params):
    """q, k and v as a caller holds them."""
    q, k, v = (tensor.transpose(1, 2) for tensor in params.qkv)
    if params.query_sequences is None:
        return {"q": q, "k": k, "v": v}
    is_paged = params.key_sequences.block_table is not None
    return {"q": q[0], "k": k if is_paged else k[0], "v": v if is_paged else v[0]}


def offsets(params):
    queries, keys = params.query_sequences, params.key_sequences
    return {
        "cu_seqlens_q": queries.offsets,
        "cu_seqlens_k": keys.offsets,
        "max_seqlen_q": queries.max_length,
        "max_seqlen_k": keys.max_length,
    }


def descale_arguments(params):
    return dict(zip(DESCALES, params.scoring.descales, strict=True))


def assert_differentiates(out, params):
    """An output in the caller's layout, and the gradients that it gives the tensors of `params`."""
    dout = randn(*out.shape)
    grads = torch.autograd.grad(out, params.qkv, dout)
    faults = reference.faults([heads_first(out), *grads], params, heads_first(dout))
    assert not faults, faults


def assert_ran(*kernels):
    """These and no others, however many passes each took."""
    assert set(gemsattn.stats().kernels) == set(kernels), gemsattn.stats().kernels
    gemsattn.reset_stats()


def watch_forward(monkeypatch):
    """The calls that reach the kernels, for arguments that leave no trace in a result."""
    seen, state = [], Planner.choose

    def watched(planner, params, direction, *args):
        if direction == "forward":
            planner.builder.call(lambda k, v: seen.append(params._replace(k=k, v=v)), params.k, params.v)
        return state(planner, params, direction, *args)

    monkeypatch.setattr(Planner, "choose", watched)
    return seen
