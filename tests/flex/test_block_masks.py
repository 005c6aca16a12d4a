import math

import pytest
import torch
from torch.nn.attention import flex_attention as stock
from torch.nn.attention.flex_attention import BlockMask

import gemsattn
from tests import watching
from tests.flex.oracles import assert_agrees
from tests.helpers import (
    DEVICE,
    TESTED_BACKENDS,
    assert_counts,
    assert_right,
    compile_whole,
    make_qkv,
    size,
    use_of,
    with_rules,
)

LISTS = [f"{kind}{side}_{part}" for side in ("kv", "q") for kind in ("", "full_") for part in ("num_blocks", "indices")]
DOCUMENTS = torch.arange(2, device=DEVICE)[:, None] + torch.arange(4096, device=DEVICE) // size(45, 700)


def documents(b, h, q_idx, kv_idx):
    return (q_idx + 9 * h >= kv_idx) & (DOCUMENTS[b, q_idx] == DOCUMENTS[b, kv_idx])


def assert_same(ours, theirs):
    assert type(ours) is BlockMask
    assert (ours.seq_lengths, ours.BLOCK_SIZE, ours.mask_mod) == (
        theirs.seq_lengths,
        theirs.BLOCK_SIZE,
        theirs.mask_mod,
    )
    for name in LISTS:
        torch.testing.assert_close(getattr(ours, name), getattr(theirs, name), rtol=0, atol=0)


@pytest.mark.memcheck
@pytest.mark.parametrize(
    ("batch", "heads", "len_q", "len_k", "block"),
    [
        (2, 2, size(64, 2048), size(64, 2048), 16),
        (None, None, size(130, 1300), size(300, 3001), 128),
        (2, None, 1, size(100, 4000), (128, 32)),
        (None, 2, size(50, 500), size(90, 900), (24, 80)),
        (None, None, 1, 530, 1),
    ],
)
@pytest.mark.parametrize("mask_mod", [documents, stock.noop_mask])
def test_create_block_mask_makes_pytorchs_object(mask_mod, batch, heads, len_q, len_k, block):
    args = mask_mod, batch, heads, len_q, len_k, DEVICE, block
    assert_same(gemsattn.create_block_mask(*args), stock.create_block_mask(*args))
    assert gemsattn.stats().kernels == {"block mask": 1}


def test_create_block_mask_can_be_compiled():
    compiled = compile_whole(lambda length: gemsattn.create_block_mask(documents, 2, 1, length, length, BLOCK_SIZE=32))
    for length in (50, 70, 90):
        assert_same(compiled(length), stock.create_block_mask(documents, 2, 1, length, length, DEVICE, 32))
    assert gemsattn.stats().kernels == {"block mask": 3}


def test_full_blocks_may_be_listed_with_the_others():
    args = documents, 2, 1, 100, 100, DEVICE, 16
    joined, separate = gemsattn.create_block_mask(*args, separate_full_blocks=False), stock.create_block_mask(*args)
    assert (joined.full_kv_indices, joined.full_q_indices) == (None, None)
    assert torch.equal(joined.to_dense(), separate.to_dense())
    assert torch.equal(joined.q_num_blocks, separate.q_num_blocks + separate.full_q_num_blocks)


@pytest.mark.gpu
def test_a_million_tokens_take_less_than_2_gb():
    torch.cuda.reset_peak_memory_stats()
    before, length = torch.cuda.memory_allocated(), 2**20
    mask = gemsattn.create_block_mask(lambda b, h, q_idx, kv_idx: q_idx >= kv_idx, None, None, length, length)
    assert torch.cuda.max_memory_allocated() - before < 2e9
    assert torch.equal(mask.full_kv_num_blocks.flatten(), torch.arange(length // 128, device=DEVICE).int())
    assert torch.equal(mask.q_indices[0, 0, :, 0], torch.arange(length // 128, device=DEVICE).int())


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"KV_LEN": 5000}, IndexError, "indexes a dimension of size 4096, but kv_idx goes up to 4999"),
        ({"Q_LEN": 0}, ValueError, "Q_LEN must be from 1"),
        ({"Q_LEN": None}, TypeError, "Q_LEN must be an integer"),
        ({"BLOCK_SIZE": (16, 0)}, ValueError, "BLOCK_SIZE must be positive"),
        ({"mask_mod": lambda b, h, q, k: q.gcd(k) == 1}, NotImplementedError, "mask_mod uses gcd"),
        ({"mask_mod": stock.noop_mask, "device": "meta"}, ValueError, "the mask is on device meta"),
    ],
)
def test_create_block_mask_refuses_bad_arguments(changes, error, message):
    with pytest.raises(error, match=message):
        gemsattn.create_block_mask(**{"mask_mod": documents, "B": 1, "H": 1, "Q_LEN": 8, "KV_LEN": 8} | changes)


def sparse_lists(batch, heads, len_q, len_k, block):
    """Unsorted lists of random lengths, of partial blocks and of others that are full. The first row has none."""
    shape = batch, heads, -(-len_q // block[0]), -(-len_k // block[1])
    order = torch.rand(shape, device=DEVICE).argsort().int()
    counts = torch.randint(0, shape[3] // 2 + 1, (2, *shape[:3]), device=DEVICE, dtype=torch.int32)
    counts[..., 0] *= shape[2] == 1
    return counts[0], order, counts[1], order.flip(3)


@pytest.mark.memcheck
@pytest.mark.parametrize(
    ("block", "len_q"), [((64, 64), 150), ((128, 256), 260), ((16, size(2, 8)), 40), ((24, 40), 70), ((128, 32), 3)]
)
def test_lists_are_followed_at_their_own_block_size(backend, block, len_q):
    """Unlisted blocks are hidden, and full ones visible, whatever the function says."""
    len_q, len_k = len_q * size(1, 1 if len_q < 16 else 5), size(2, 9) * max(block[1], 64) + 5
    lists = sparse_lists(1, 2, len_q, len_k, block)
    mask = BlockMask.from_kv_blocks(*lists, block, lambda b, h, q, k: (q + k) % 3 != 0, (len_q, len_k))
    assert_agrees(backend, make_qkv(len_q, len_k, key_heads=1), block_mask=mask)


def test_lists_may_be_narrow_and_lack_dimensions_and_a_function(backend):
    counts, columns = torch.tensor([1, 2], device=DEVICE), torch.tensor([[2, 0], [3, 0]], device=DEVICE)
    mask = BlockMask.from_kv_blocks(counts, columns, BLOCK_SIZE=16, seq_lengths=(32, 64), compute_q_blocks=False)
    assert_agrees(backend, make_qkv(32, 64), block_mask=mask)


def test_hidden_blocks_are_never_read(backend):
    q, k, v = make_qkv(20, 384, grad=False)
    visible = [q, k[:, :, 128:256], v[:, :, 128:256]]
    for tensor in (k, v):
        tensor[:, :, :128] = tensor[:, :, 256:] = math.nan

    def middle(b, h, q_idx, kv_idx):
        return kv_idx // 128 == 1

    mask = stock.create_block_mask(middle, None, None, 20, 384, DEVICE)
    assert_right(gemsattn.flex_attention(q, k, v, block_mask=mask), visible)
    by_function = gemsattn.attention(*(tensor.transpose(1, 2) for tensor in (q, k, v)), mask_mod=middle)
    assert_right(by_function.transpose(1, 2), visible)
    assert_counts(backend, forward=2)


@pytest.mark.memcheck
@pytest.mark.parametrize(
    ("count", "column", "spare"), [(3, 0, 0), (-1, 0, 0), (1, -1, 0), (2**31 - 1, 0, 0), (66, 0, 63), (1, -1, 63)]
)
def test_a_malformed_list_gives_nan_in_its_rows_alone(backend, count, column, spare):
    """With `spare` entries the lists are long enough for a launch of their own."""
    counts, columns = (
        torch.tensor([[[1, count]]], device=DEVICE),
        torch.tensor([[[[0, 0], [column, 1]]]], device=DEVICE),
    )
    columns = torch.nn.functional.pad(columns.int(), (0, spare))
    mask = BlockMask.from_kv_blocks(counts.int(), columns, BLOCK_SIZE=16, seq_lengths=(32, 32), compute_q_blocks=False)
    q, k, v = make_qkv(32, grad=False)
    with watching.separate_scratch():
        out = gemsattn.flex_attention(q, k, v, block_mask=mask)
    assert out[:, :, 16:].isnan().all()
    torch.testing.assert_close(out[:, :, :16], gemsattn.flex_attention(q[:, :, :16], k[:, :, :16], v[:, :, :16]))


def test_a_block_mask_that_does_not_fit_is_refused():
    q, k, v = make_qkv(32, batch=2, heads=4)

    def made(batch=1, heads=1, len_q=32, device=DEVICE):
        return stock.create_block_mask(stock.noop_mask, batch, heads, len_q, 32, device, 16)

    floats, short = made(), made()
    floats.kv_indices, short.kv_num_blocks = floats.kv_indices.float(), short.kv_num_blocks[:, :, :1]
    for mask, error, message in (
        (made(len_q=40), ValueError, "made for 40 queries and 32 keys, but the call has 32 and 32"),
        (made(heads=2), ValueError, "batch and heads must each be 1 or those of the queries"),
        (made().to("meta"), ValueError, "block_mask is on device meta"),
        (floats, TypeError, "must be int32 or int64"),
        (short, ValueError, "with at least 2 rows"),
        (made()[:, :, :], RuntimeError, "sliced BlockMask"),
        (torch.ones(32, 32), TypeError, "block_mask must be a BlockMask, got Tensor"),
    ):
        with pytest.raises(error, match=message):
            gemsattn.flex_attention(q, k, v, block_mask=mask)
    offsets, packed = torch.tensor([0, 30, 64], device=DEVICE).int(), q.transpose(1, 2).flatten(0, 1)
    with pytest.raises(ValueError, match="max_seqlen_q and max_seqlen_k allow 64 and 64"):
        gemsattn.attention(packed, packed, packed, block_mask=made(), cu_seqlens_q=offsets, cu_seqlens_k=offsets)
    with pytest.raises(ValueError, match="brings its own mask_mod"):
        gemsattn.attention(q, k, v, block_mask=made(), mask_mod=stock.noop_mask)
    assert_counts("portable")


@pytest.mark.parametrize("family", TESTED_BACKENDS)
def test_a_short_call_with_a_bare_function_may_take_one_launch(family):
    def by_function(q, k, v, score_mod, block_mask):
        rows = (tensor.transpose(1, 2) for tensor in (q, k, v))
        with watching.launched() as launches:
            out, lse = gemsattn.attention(*rows, mask_mod=block_mask.mask_mod, return_lse=True)
        assert watching.names(launches) == [f"{family}_forward"]
        return out.transpose(1, 2), lse

    rules = (
        f"{{when: {{pass: {way}}}, use: {{{use_of(family, m, 128)}, survey: false}}}}"
        for way, m in (("forward", 128), ("backward", 64))
    )
    mask = stock.create_block_mask(documents, 1, 2, 150, 150, DEVICE)
    with with_rules(*rules):
        assert_agrees(family, make_qkv(150, batch=1), block_mask=mask, ours=by_function)
