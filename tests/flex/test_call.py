"""`gemsattn.flex_attention` as a call: its arguments, its results, and what it captures."""

import functools
import inspect
import math

import pytest
import torch
from torch.nn.attention import flex_attention as stock
from torch.nn.attention.flex_attention import AuxOutput, AuxRequest
from torch.utils.checkpoint import checkpoint

import gemsattn
from gemsattn.runtime.launch import FlatLaunch
from tests import watching
from tests.flex.oracles import assert_agrees, by_broadcasting, by_gemsattn, modified_scores
from tests.helpers import DEVICE, assert_counts, compile_whole, make_qkv, randn, size

FLOAT = torch.float32
LENGTH = size(24, 333)


def causal(b, h, q_idx, kv_idx):
    return q_idx >= kv_idx


def masked(mask_mod=causal, length=LENGTH):
    return stock.create_block_mask(mask_mod, None, None, length, length, DEVICE, 16)


def learned_bias(table, gain):
    return lambda score, b, h, q_idx, kv_idx: gain * score + table[h, abs(q_idx - kv_idx) // 2 % 5]


def learned_tensors():
    return [randn(2, 5, dtype=FLOAT), torch.tensor(0.75, device=DEVICE)]


def test_the_signatures_are_pytorchs():
    def defaults(function):
        return [(each.name, each.kind, each.default) for each in inspect.signature(function).parameters.values()]

    assert defaults(gemsattn.flex_attention) == defaults(stock.flex_attention)
    assert defaults(gemsattn.create_block_mask)[:8] == defaults(stock.create_block_mask)[:8]


def test_without_functions_it_is_plain_attention(backend):
    q, k, v = make_qkv(heads=4, key_heads=2, grad=False)
    out = gemsattn.flex_attention(q, k, v, scale=0.3, enable_gqa=True, kernel_options={"BLOCK_M": 64})
    assert torch.equal(out, gemsattn.scaled_dot_product_attention(q, k, v, scale=0.3, enable_gqa=True))
    assert out.stride() == q.stride()
    assert_counts(backend, forward=2)
    with pytest.raises(ValueError, match="query has 4 heads and key has 2, which needs enable_gqa"):
        gemsattn.flex_attention(q, k, v)
    with pytest.raises(ValueError, match="return_lse and return_aux cannot both be given"):
        gemsattn.flex_attention(q, q, q, return_lse=True, return_aux=AuxRequest())


@pytest.mark.parametrize("score_mod", [None, lambda score, b, h, q_idx, kv_idx: score * 2 - 0.1 * kv_idx])
def test_aux_outputs(backend, score_mod):
    q, k, v = make_qkv(LENGTH)
    mask = masked(lambda b, h, q_idx, kv_idx: q_idx > kv_idx)  # the first query sees nothing
    scores = modified_scores(q.double(), k.double(), score_mod, mask).float()
    out, aux = gemsattn.flex_attention(q, k, v, score_mod, mask, return_aux=AuxRequest(lse=True, max_scores=True))
    torch.testing.assert_close(aux, AuxOutput(scores.logsumexp(3), scores.amax(3)), rtol=1e-5, atol=1e-5)
    assert (aux.lse.requires_grad, aux.max_scores.requires_grad) == (True, False)
    again, nothing = gemsattn.flex_attention(q, k, v, score_mod, mask, return_aux=AuxRequest())
    assert (torch.equal(again, out), nothing) == (True, AuxOutput(None, None))
    assert_counts(backend, forward=3)


def test_new_numbers_tensors_and_lengths_are_seen_and_compile_nothing(backend):
    now = {}

    def score_mod(score, b, h, q_idx, kv_idx):
        return score * now["gain"] + now["bias"][kv_idx // now["divisor"]]

    def mask_mod(b, h, q_idx, kv_idx):
        return q_idx + now["offset"] >= kv_idx

    binaries = []
    for step, length in enumerate(size((20, 20, 20, 29), (1100, 1100, 1100, 1234))):
        now |= {"gain": 1 + step / 4, "divisor": 1 + step, "bias": randn(length + step // 2, dtype=FLOAT)}
        now["offset"] = torch.tensor(step, device=DEVICE)
        with watching.launched() as launches:
            assert_agrees(backend, make_qkv(length), lambda: score_mod, block_mask=masked(mask_mod, length))
        binaries.append({FlatLaunch(launch).key for launch in launches})
    assert all(each == binaries[0] for each in binaries)


def test_a_repeated_call_sees_what_has_changed(portable):
    q, k, v = make_qkv(LENGTH, grad=False, dtype=FLOAT)
    bias, gain = randn(LENGTH, dtype=FLOAT), torch.tensor(1.0)  # a scalar may stay on the CPU

    def score_mod(score, b, h, q_idx, kv_idx):
        return score * gain + bias[kv_idx] * weight

    for weight in (1.0, 1.0, 2.0, 2):  # noqa: B007  the function reads it
        expected = by_broadcasting(q, k, v, score_mod, None)[0]
        torch.testing.assert_close(gemsattn.flex_attention(q, k, v, score_mod), expected)
        bias, gain = bias.flip(0), gain.mul_(0.5)


@pytest.mark.memcheck
@pytest.mark.parametrize("dtype", [FLOAT, torch.bfloat16, torch.float64])
def test_captured_tensors_of_any_form_get_gradients(backend, dtype):
    """One is read twice and through a view, one is computed with first, and one is not differentiable."""

    def make_score_mod(pairs, of_queries, limits):
        def score_mod(score, b, h, q_idx, kv_idx):
            score = score * of_queries.sigmoid()[b, q_idx] + pairs[q_idx, kv_idx] - pairs.T[q_idx, kv_idx] / 2
            return torch.where(limits[-1 - h] > 0, score, -score) + pairs[0, kv_idx]

        return score_mod

    learned = [randn(*shape, dtype=dtype) for shape in ((LENGTH, LENGTH), (2, LENGTH), (2,))]
    assert_agrees(backend, make_qkv(LENGTH, batch=2), make_score_mod, learned, masked())


def test_what_a_row_shares_cancels_in_its_gradient(backend):
    def make_score_mod(shifts, slopes):
        return lambda score, b, h, q_idx, kv_idx: score + shifts[h] + slopes[h] * (kv_idx + 1000) / LENGTH

    assert_agrees(backend, make_qkv(LENGTH, heads=8), make_score_mod, [randn(8, dtype=FLOAT) for _ in range(2)])


def test_a_captured_tensor_alone_may_need_a_gradient(portable):
    qkv, (table, gain) = make_qkv(LENGTH, grad=False, dtype=FLOAT), learned_tensors()
    score_mod = learned_bias(table.requires_grad_(), gain)
    got, expected = (attend(*qkv, score_mod, None)[0].square().sum() for attend in (by_gemsattn, by_broadcasting))
    torch.testing.assert_close(*(torch.autograd.grad(loss, table) for loss in (got, expected)), rtol=1e-4, atol=1e-4)
    assert_counts("portable", forward=1, bias_gradient=1)


def test_such_a_gradient_is_refused_where_it_must_be_deterministic(portable):
    table, gain = learned_tensors()
    out = gemsattn.attention(*make_qkv(2), score_mod=learned_bias(table, gain.requires_grad_()), deterministic=True)
    with pytest.raises(NotImplementedError, match="summed by atomics, so they cannot be deterministic"):
        out.sum().backward()


@pytest.mark.memcheck
def test_what_a_function_gives_for_hidden_scores_does_not_matter(backend):
    """Above the diagonal and beyond the last query, it has no value, no derivative, and no element to read."""

    def make_score_mod(table):
        def score_mod(score, b, h, q_idx, kv_idx):
            distance = q_idx - kv_idx
            return score * (distance + 1).rsqrt() + table[distance] * (LENGTH - q_idx).log() * (distance + 1).log()

        return score_mod

    def oracle(q, k, v, score_mod, block_mask):
        def safe(score, b, h, q_idx, kv_idx):
            return score_mod(score, b, h, q_idx, kv_idx.minimum(q_idx))

        return by_broadcasting(q, k, v, safe, block_mask)

    assert_agrees(backend, make_qkv(LENGTH), make_score_mod, [randn(LENGTH, dtype=FLOAT) / 9], masked(), oracle)


@pytest.mark.parametrize("fill", [-math.inf, torch.finfo(FLOAT).min])
def test_a_score_mod_may_hide_scores_and_whole_rows(backend, fill):
    def hiding(fill):
        return lambda score, b, h, q_idx, kv_idx: torch.where(q_idx > kv_idx, score, fill)

    def oracle(q, k, v, _score_mod, block_mask):
        return by_broadcasting(q, k, v, hiding(-math.inf), block_mask)

    assert_agrees(backend, make_qkv(LENGTH), functools.partial(hiding, fill), oracle=oracle)


@pytest.mark.memcheck
@pytest.mark.parametrize("name", ["score_mod", "mask_mod"])
@pytest.mark.parametrize("bad_index", [3, -4, 2**40])
def test_an_index_out_of_range_gives_nan_in_its_row(backend, name, bad_index):
    indices, values = torch.full((LENGTH,), -3, device=DEVICE), torch.ones(3, device=DEVICE)
    indices[5] = bad_index
    mods = {
        "score_mod": lambda score, b, h, q_idx, kv_idx: torch.where(values[indices[q_idx]] > 0, score, 0),
        "mask_mod": lambda b, h, q_idx, kv_idx: values[indices[q_idx]] > 0,
    }
    q, k, v = (tensor.transpose(1, 2) for tensor in make_qkv(LENGTH, grad=False))
    expected = gemsattn.attention(q, k, v)
    expected[:, 5] = math.nan
    got = gemsattn.attention(q, k, v, **{name: mods[name]})
    torch.testing.assert_close(got, expected, equal_nan=True, atol=1e-2, rtol=1e-2)


def test_an_index_out_of_range_is_harmless_where_another_operand_decides(portable):
    flags, values = torch.ones(5, device=DEVICE, dtype=torch.bool), torch.zeros(5, device=DEVICE)
    q, k, v = (tensor.transpose(1, 2) for tensor in make_qkv(LENGTH, grad=False, dtype=FLOAT))
    for mods, keys in (
        ({"mask_mod": lambda b, h, i, j: (j < 5) & flags[j]}, 5),
        ({"mask_mod": lambda b, h, i, j: flags[j] | (j >= 5)}, LENGTH),
        ({"score_mod": lambda s, b, h, i, j: torch.where(j >= 5, s, s + values[j])}, LENGTH),
        ({"score_mod": lambda s, b, h, i, j: torch.where(j < 5, s + values[j], s)}, LENGTH),
    ):
        torch.testing.assert_close(gemsattn.attention(q, k, v, **mods), gemsattn.attention(q, k[:, :keys], v[:, :keys]))
    assert gemsattn.attention(q, k, v, mask_mod=lambda b, h, i, j: flags[j] & ~flags[j]).isnan().all()


def test_keys_count_from_the_first_also_behind_a_window(backend):
    q, k, v = (tensor.transpose(1, 2) for tensor in make_qkv(40, 300, batch=1, grad=False))
    bias, lengths = randn(300, dtype=FLOAT), torch.tensor([300], device=DEVICE).int()
    attend = functools.partial(gemsattn.attention, q, k, v, causal=True, window=(50, 0))
    got = attend(seqused_k=lengths, score_mod=lambda score, b, h, q_idx, kv_idx: score + bias[kv_idx])
    torch.testing.assert_close(got, attend(bias=bias), atol=2e-2, rtol=2e-2)
    assert_counts(backend, forward=2)


def test_second_derivatives(portable):
    inputs = [*make_qkv(LENGTH, dtype=FLOAT, dim=16), *(each.requires_grad_() for each in learned_tensors())]
    mask, found = masked(), []
    for attend in (by_gemsattn, by_broadcasting):
        out = attend(*inputs[:3], learned_bias(*inputs[3:]), mask)[0]
        grads = torch.autograd.grad(out.square().sum(), inputs, create_graph=True)
        found.append(torch.autograd.grad(sum(grad.square().mean() for grad in grads), inputs))
    for got, expected in zip(*found, strict=True):
        torch.testing.assert_close(got, expected, rtol=1e-3, atol=1e-4 * expected.abs().max().item())


def test_it_runs_in_a_checkpoint(portable):
    def checkpointed(*args):
        return checkpoint(by_gemsattn, *args, use_reentrant=False)

    assert_agrees(None, make_qkv(LENGTH), learned_bias, learned_tensors(), masked(), ours=checkpointed)
    assert_counts("portable", forward=2, backward=1, bias_gradient=1)


def test_it_is_right_under_torch_compile_as_lengths_and_numbers_change(portable):
    compiled = compile_whole(by_gemsattn)
    for window, length in ((3, LENGTH), (5, LENGTH + 3), (7, LENGTH + 20)):
        ids = torch.arange(length, device=DEVICE) // 9

        def mask_mod(b, h, q_idx, kv_idx, ids=ids, window=window):
            return ~(ids[q_idx] != ids[kv_idx]) | (window - abs(kv_idx - q_idx) >= 0)

        mask = masked(mask_mod, length)
        assert_agrees("portable", make_qkv(length), learned_bias, learned_tensors(), mask, ours=compiled)


def test_attention_takes_functions_under_torch_compile(portable):
    offsets, table = torch.tensor([0, 5, 20], device=DEVICE).int(), randn(2, 5, dtype=FLOAT)

    def attend(q, gain):
        mods = {"score_mod": lambda s, b, h, i, j: (table[h, j % 5] - s) / (gain + b), "mask_mod": causal}
        return gemsattn.attention(q, q, q, cu_seqlens_q=offsets, cu_seqlens_k=offsets, **mods)

    q, compiled = randn(20, 2, 16), torch.compile(attend, fullgraph=True, backend="aot_eager")
    for gain in (1.5, 2.5, 3.5):
        assert torch.equal(compiled(q, gain), attend(q, gain))
    assert_counts("portable", forward=6)


@pytest.mark.gpu
def test_a_cuda_graph_sees_new_values_of_captured_tensors():
    q, k, v = make_qkv(1, 2000, grad=False)
    offset, slopes = torch.tensor(5, device=DEVICE), randn(2, dtype=FLOAT) / 99

    def attend():
        mask = gemsattn.create_block_mask(lambda b, h, i, j: j <= i + offset, None, None, 1, 2000)
        return gemsattn.flex_attention(q, k, v, lambda s, b, h, i, j: s + slopes[h] * (j - offset), mask)

    attend()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = attend()
    offset.fill_(1500)
    graph.replay()
    assert torch.equal(out, attend())


def test_function_transforms(portable):
    qkv, (table, gain), mask = make_qkv(LENGTH, dim=16, dtype=FLOAT, grad=False), learned_tensors(), masked()
    found = []
    for attend in (by_gemsattn, by_broadcasting):

        def loss(q, table, attend=attend):
            return attend(q, *qkv[1:], learned_bias(table, gain), mask)[0].square().mean()

        per_table = torch.func.vmap(torch.func.grad(loss, 1), (None, 0))(qkv[0], torch.stack([table, -table]))
        found.append((per_table, torch.func.jvp(functools.partial(loss, table=table), (qkv[0],), (qkv[1],))))
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-5)
    assert gemsattn.stats().kernels.keys() >= {"portable tangent", "portable bias gradient"}
