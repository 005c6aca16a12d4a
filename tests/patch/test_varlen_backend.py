"""`varlen_attn`'s ops with pages and `out`: as torch 2.15 has them, with a backend, and as 2.14 has, without.

Under another PyTorch, ops with the same arguments stand in for them.
"""

import pytest
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

import gemsattn
from gemsattn.core import reference
from gemsattn.core.params import Masking
from gemsattn.core.torch_compat import schema_defaults, varlen_op
from gemsattn.ops.forward import forward as run_forward
from gemsattn.patch.adapters.varlen import FLASH as FLASH_ADAPTER
from gemsattn.patch.aten_passes import aten_reasons
from gemsattn.patch.varlen_backend import hook_backend_choice
from tests.helpers import CAUSAL, DEVICE, FULL, assert_counts, randn, with_rules
from tests.patch.test_varlen import HAND_BACK, LENS_K, described, head_major, inputs
from tests.sequences import ints

aten = torch.ops.aten
FLASH, CUDNN = SDPBackend.FLASH_ATTENTION.value, SDPBackend.CUDNN_ATTENTION.value
INPUTS = "Tensor query, Tensor key, Tensor value"
OPTIONS = """Tensor cu_seq_q, Tensor? cu_seq_k, int max_q, int max_k, bool is_causal=False, float? scale=None,
    int[]? window_size=None, bool enable_gqa=False, Tensor? seqused_k=None, Tensor? block_table=None,
    int? num_splits=None, int backend=1"""
BACKWARD = f"""(Tensor grad_out, {INPUTS}, Tensor out, Tensor lse, Tensor cu_seq_q, Tensor cu_seq_k, int max_q,
    int max_k, bool is_causal, Tensor rng_state, float? scale=None, int[]? window_size=None, int backend=1)"""
HAS_BACKENDS = "backend" in schema_defaults(varlen_op())


def forward(*args):
    if args[14:] == (CUDNN,):
        return torch.zeros_like(args[0]), args[0].new_zeros(args[0].shape[1::-1]), args[0].new_zeros(2)
    return aten._flash_attention_forward(*args[:7], 0.0, any(args[7:8]), False)[:3]


def backward(*args):
    assert args[14:] != (CUDNN,)
    return aten._flash_attention_backward(*args[:10], 0.0, args[10], args[11], args[11])


def on_cudnn(kernel, has_out):
    return lambda *args: kernel(*args, *[None] * (14 + has_out - len(args)), CUDNN)


def stand_ins(namespace, has_backends):
    """Without a backend they always choose cuDNN."""
    library = torch.library.Library(namespace, "DEF")
    for name, schema, kernel in (
        ("_varlen_attn", f"({INPUTS}, {OPTIONS}) -> (Tensor, Tensor, Tensor)", forward),
        ("_varlen_attn_out", f"(Tensor(a!) out, {INPUTS}, {OPTIONS}) -> Tensor", lambda _, *args: forward(*args)[1]),
        ("_varlen_attn_backward", f"{BACKWARD} -> (Tensor, Tensor, Tensor)", backward),
    ):
        if not has_backends:
            schema, kernel = schema.replace(", int backend=1", ""), on_cudnn(kernel, name.endswith("_out"))
        library.impl(library.define(name + schema), kernel, "CompositeExplicitAutograd")
    hook_backend_choice(library, DEVICE.type.upper())
    return library


LIBRARIES = stand_ins("later_torch_attn", True), stand_ins("choosing_torch_attn", False)
ops = torch.ops.torch_attn if HAS_BACKENDS else torch.ops.later_torch_attn


def without_gradients(args):
    return [each.detach() if isinstance(each, Tensor) else each for each in args]


def test_a_call_meant_for_cudnn_runs_on_our_kernels(backend):
    args = without_gradients(inputs())
    with gemsattn.enable(strict=True), torch._C._AutoDispatchBelowAutograd():  # as in a compiled graph
        out, lse, rng = ops._varlen_attn(*args, True, None, [-1, 0], True, backend=CUDNN)
    dout = torch.randn_like(out)
    grads = ops._varlen_attn_backward(dout, *args[:3], out, lse, *args[3:], True, rng, None, [-1, 0], CUDNN)
    assert reference.faults([*map(head_major, (out, *grads))], described(args, CAUSAL), head_major(dout)) == []
    assert_counts(backend, forward=1, backward=1, handled=1)


@pytest.mark.parametrize(("window", "masking"), [(None, FULL), ([-1, 0], CAUSAL), ([5, 3], Masking(5, 3))])
def test_ops_that_choose_cudnn_themselves_run_on_our_kernels(portable, window, masking):
    choosing, args = torch.ops.choosing_torch_attn, without_gradients(inputs())
    given, causal = torch.full_like(args[0], torch.nan), masking == CAUSAL
    with gemsattn.enable(strict=True):
        out, lse, rng = choosing._varlen_attn(*args, causal, 0.2, window)
        assert torch.equal(choosing._varlen_attn_out(given, *args, causal, 0.2, window), lse)
    assert torch.equal(given, out)
    dout = torch.randn_like(out)
    grads = choosing._varlen_attn_backward(dout, *args[:3], out, lse, *args[3:], causal, rng, 0.2, window)
    assert reference.faults([*map(head_major, (out, *grads))], described(args, masking, 0.2), head_major(dout)) == []
    assert_counts(portable, forward=2, backward=1, handled=2)


@pytest.mark.parametrize("sdp_backend", [FLASH, CUDNN])
def test_the_output_may_be_given(backend, sdp_backend):
    args = without_gradients(inputs())
    out = torch.full_like(args[0], torch.nan)
    gemsattn.enable(strict=True)
    lse = ops._varlen_attn_out(out, *args, backend=sdp_backend)
    assert lse.shape == out.shape[1::-1]
    assert reference.faults([head_major(out)], described(args)) == []
    assert_counts(backend, forward=1, handled=1)
    with pytest.raises(ValueError, match="out must have shape"):
        ops._varlen_attn_out(out[None], *args, backend=sdp_backend)


def test_what_we_decline_keeps_its_backend_and_is_counted_once():
    args = without_gradients(inputs())
    assert not torch.ops.later_torch_attn._varlen_attn(*args, backend=CUDNN)[0].any()
    with with_rules(HAND_BACK), gemsattn.enable():
        assert not torch.ops.later_torch_attn._varlen_attn(*args, backend=CUDNN)[0].any()
    assert_counts(None, reasons={"faster in PyTorch": 1})


@pytest.mark.parametrize("has_key_offsets", [False, True])
def test_pages_and_splits(portable, has_key_offsets):
    """The adapter is called directly under a PyTorch whose flash op lacks these arguments."""
    args, page = without_gradients(inputs()), 16
    pages = -(-max(LENS_K) // page)
    table = torch.randperm(len(LENS_K) * pages, device=DEVICE).int().view(-1, pages)
    pools = [randn(table.numel(), page, 1, 64) for _ in "kv"]
    rows = list(zip(table.long(), LENS_K, strict=True))
    args[1:3] = [torch.cat([pool[row].flatten(0, 1)[:length] for row, length in rows]) for pool in pools]
    paged = (args[0], *pools, args[3], args[4] if has_key_offsets else None, *args[5:], 0.0, True, False)
    options = {"seqused_k": ints(LENS_K), "block_table": table, "num_splits": 1}
    if HAS_BACKENDS:
        with gemsattn.enable(strict=True):
            out = head_major(aten._flash_attention_forward(*paged, **options)[0])
    else:
        call = FLASH_ADAPTER.forward(*paged, **options)
        assert aten_reasons(call) == []
        out = run_forward(call.params).out
    assert reference.faults([out], described(args, CAUSAL)) == []
    assert set(gemsattn.stats().kernels) == {"portable forward"}
