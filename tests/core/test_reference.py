"""The oracle agrees with PyTorch's math path and with a plain loop, and its yardstick catches wrong results."""

import math

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from gemsattn.api.sdpa import translate
from gemsattn.core import reference
from gemsattn.core.params import FLOAT8, Dropout, Masking
from tests.helpers import CAUSAL, DEVICE, FULL, HALF, TOP_LEFT, describe_call, make_qkv, randn, sdpa
from tests.sequences import descales, ints, laid_out, make_rows, packed, scored, slopes, with_keys

LENS_Q, LENS_K = (3, 0, 1, 4, 2), (7, 2, 0, 3, 12)
LEFTPAD, BATCH_INDEX = [2, 0, 1, 6, 0], [4, 0, 6, 1, 2]
LAYOUTS = [
    ("packed", {}),
    ("packed", {"leftpad": LEFTPAD, "spare": 2}),
    ("cached", {"leftpad": LEFTPAD, "batch_index": BATCH_INDEX}),
    ("paged", {"page_size": 1}),
    ("paged", {"page_size": 5, "leftpad": LEFTPAD, "batch_index": BATCH_INDEX}),
]


def one_query(params, b, head, i, q, k, v):
    """The output and log-sum-exp of query i of sequence b, whose rows q, k and v are."""
    masking, scoring, key_head = params.masking, params.scoring, head // (q.shape[1] // k.shape[1])
    diagonal = i if masking.top_left else i + len(k) - len(q)
    first = 0 if masking.left is None else max(0, diagonal - masking.left)
    seen = range(first, len(k) if masking.right is None else min(len(k), diagonal + masking.right + 1))
    if not seen:
        return v.new_zeros(v.shape[2]), v.new_tensor(params.empty_lse)
    of_q, of_k, of_v = (1 if each is None else each[b, key_head].item() for each in scoring.descales or [None] * 3)
    scores = torch.stack([(q[i, head] * of_q) @ (k[j, key_head] * of_k) * scoring.scale for j in seen])
    if scoring.softcap is not None:
        scores = scoring.softcap * torch.tanh(scores / scoring.softcap)
    if scoring.alibi_slopes is not None:
        slope = scoring.alibi_slopes.expand(params.batch, -1)[b, head].item()
        scores = scores - scores.new_tensor([slope * abs(diagonal - j) for j in seen])
    return scores.softmax(0) @ v[seen.start : seen.stop, key_head] * of_v, scores.logsumexp(0)


def looped(params, rows):
    """The outputs `(total, H, D)` and the log-sum-exps `(total, H)`."""
    heads = params.q.shape[1]
    each = [
        one_query(params, b, head, i, q.double(), k.double(), v.double())
        for b, (q, k, v) in enumerate(zip(*rows, strict=True))
        for i in range(len(q))
        for head in range(heads)
    ]
    return [torch.stack(part).unflatten(0, (-1, heads)) for part in zip(*each, strict=True)]


def by_row(tensor):
    return tensor.transpose(1, 2).flatten(0, 1)


@pytest.mark.parametrize("kind", ["causal", "bool", "additive"])
def test_it_means_what_pytorch_means(kind):
    qkv = make_qkv(5, 9, heads=4, key_heads=2, dtype=torch.float64)
    mask = {"causal": None, "bool": randn(5, 9) > 0, "additive": randn(5, 9, dtype=torch.float64)}[kind]
    if mask is not None:
        mask[1] = False if kind == "bool" else -math.inf
    with sdpa_kernel(SDPBackend.MATH):
        out = sdpa(*qkv, mask, is_causal=mask is None, scale=-0.2, enable_gqa=True)
    dout = torch.randn_like(out)
    params = translate(*qkv, mask, 0.0, mask is None, -0.2, True).params
    expected = [out, *torch.autograd.grad(out, qkv, dout)]
    torch.testing.assert_close(reference.results(params, dout, torch.float64), expected)


def test_windows_count_both_ends_from_the_bottom_right():
    visible = reference.visibility(describe_call(make_qkv(3, 5), Masking(left=1, right=1)))
    assert visible.int().tolist() == [[0, 1, 1, 1, 0], [0, 0, 1, 1, 1], [0, 0, 0, 1, 1]]


def test_faults_are_found():
    params = describe_call(make_qkv(), CAUSAL)
    dout = randn(*params.q.shape)
    out, dq, dk, dv = (tensor.to(dout.dtype) for tensor in reference.results(params, dout, torch.float64))
    assert reference.faults([out, dq, dk, dv], params, dout) == []
    dq[0, 0, 0, 0] = math.nan
    found = reference.faults([out * 1.03, dq, dk.float(), dv], params, dout)
    assert [fault.split()[0] for fault in found] == ["out", "dq", "dk"]


@pytest.mark.parametrize("masking", [FULL, CAUSAL, TOP_LEFT, Masking(left=2, right=1)])
@pytest.mark.parametrize(("keys", "options"), LAYOUTS)
def test_sequences_agree_with_a_loop(keys, options, masking):
    rows = make_rows(LENS_Q, LENS_K, heads=4, key_heads=2, dim=8, dim_v=6, dtype=torch.float64)
    params = laid_out(rows, keys, masking, margins=(2, 3), **options)._replace(empty_lse=-7.0)
    params = scored(params, softcap=1.5, alibi_slopes=slopes(4) if masking == FULL else slopes(5, 4))
    leaves = [each.requires_grad_() for part in rows for each in part]
    out, lse = looped(params, rows)
    dout = torch.randn_like(out)
    grads = torch.autograd.grad(out, leaves, dout, materialize_grads=True)
    expected = laid_out([grads[:5], grads[5:10], grads[10:]], keys, margins=(2, 3), **options)[:3]
    torch.testing.assert_close(
        reference.results(params, packed([dout], 2, 3)[0], torch.float64),
        [tensor.nan_to_num(0) for tensor in (packed([out], 2, 3)[0], *expected)],
    )
    torch.testing.assert_close(reference.attention(params).lse, packed([lse], 2, 3)[0].nan_to_num(-7, math.inf))


@pytest.mark.parametrize("dtype", [FLOAT8, HALF])
@pytest.mark.parametrize("keys", ["dense", "cached", "paged"])
def test_descales_agree_with_a_loop(keys, dtype):
    rows = make_rows((2, 2), (9, 9), heads=4, key_heads=2, dim=8, dtype=dtype, key_dtype=FLOAT8)
    params = laid_out(rows, keys, CAUSAL)
    params = scored(params, descales=descales(params), softcap=3.0, alibi_slopes=slopes(4))
    torch.testing.assert_close(list(map(by_row, reference.attention(params))), looped(params, rows))


def test_lengths_from_offsets_and_from_appended_rows():
    rows = make_rows(LENS_Q, LENS_K, dim=8)
    params = laid_out(rows, "paged", CAUSAL, page_size=5)
    for changed in (
        with_keys(params, used=None, offsets=ints([0, *LENS_K]).cumsum(0).int(), max_length=12),
        with_keys(params, used=ints(LENS_K) - 2, appended=2),
    ):
        torch.testing.assert_close(list(map(by_row, reference.attention(changed))), looped(params, rows))


def test_garbage_stays_in_its_sequence_and_behind_the_window():
    rows = make_rows((2, 3), (9, 4), heads=2, dim=8)
    dout = randn(1, 2, 5, 8)
    clean = reference.results(laid_out(rows, masking=Masking(left=3)), dout, torch.float64)
    for part in rows:
        part[1].fill_(math.nan)
    rows[1][0][:4] = rows[2][0][:4] = dout[:, :, 2:] = math.nan
    dirty = reference.results(laid_out(rows, masking=Masking(left=3)), dout, torch.float64)
    for got, expected, length in zip(dirty, clean, (2, 2, 9, 9), strict=True):
        torch.testing.assert_close(got[:, :, :length], expected[:, :, :length])


@pytest.mark.parametrize(("lens_q", "lens_k"), [((0, 0), (2, 1)), ((1, 2), (0, 0)), ((0, 1), (2, 0))])
def test_empty_sequences_give_zeros(lens_q, lens_k):
    params = laid_out(make_rows(lens_q, lens_k), margins=(1, 0))
    assert not any(tensor.any() for tensor in reference.results(params, randn(*params.q.shape), torch.float64))
    assert (reference.attention(params).lse == math.inf).all()


def test_a_packed_sequence_drops_as_its_rows_of_a_dense_call():
    dropout = Dropout(0.5, torch.tensor(2**40 + 5, device=DEVICE))
    pattern = reference.kept(laid_out(make_rows((16, 20), (30, 9), heads=2)), dropout)
    whole = reference.kept(describe_call(make_qkv(36, 30, batch=1)), dropout)[0]
    assert torch.equal(pattern[0], whole[:, :20])
    assert torch.equal(pattern[1], whole[:, 16:])


def test_signed_probabilities_give_the_output():
    rows = make_rows((5, 3), (4, 9), heads=2, dim=8, dtype=torch.float32)
    params = laid_out(rows, masking=CAUSAL)._replace(dropout=Dropout(0.25, torch.tensor(3, device=DEVICE)))
    signed = reference.signed_probabilities(params)
    assert (signed.shape, signed.dtype) == ((2, 2, 5, 9), torch.float32)
    assert torch.equal(signed != 0, reference.visibility(params).expand_as(signed))
    parts = [signed[b, :, : len(q), : len(v)].relu() @ v[:, 0] for b, (q, _, v) in enumerate(zip(*rows, strict=True))]
    torch.testing.assert_close(torch.cat(parts, 1)[None] / 0.75, reference.attention(params).out.float())


def test_only_all_fp8_calls_may_round_their_weights():
    params = describe_call(make_qkv(32, 32, dtype=FLOAT8, grad=False))
    rounded = reference.attention(params, HALF).out
    assert reference.faults([rounded], params) == []
    assert reference.faults([rounded * 1.2], params) != []
    assert reference.faults([rounded], params._replace(q=params.q.to(HALF))) != []
