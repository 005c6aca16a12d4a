"""A mask means what transformers' own does, whether it is described or dense."""

import copy
import operator

import pytest
import torch
from transformers import masking_utils as masks

from gemsattn.integrations.transformers.lazy_mask import LazyMask
from gemsattn.integrations.transformers.mask_maker import make_mask
from gemsattn.integrations.transformers.patterns import recognise
from tests.helpers import DEVICE
from tests.integrations.tiny_models import (
    LENGTH,
    WIDTH,
    assert_all_agree,
    assert_ran,
    make_batch,
    make_pair,
    random_tokens,
    run,
)

SEGMENTS = torch.tensor([[0, 0, 0, 1, 1, 2], [0, 1, 1, 1, 1, 1]], device=DEVICE)
POSITIONS = torch.tensor([[0, 1, 2, 0, 1, 0], [0, 0, 1, 2, 3, 4]], device=DEVICE)
REAL = torch.tensor([[0, 0, 1, 1, 0, 1, 1, 1], [1, 1, 1, 1, 1, 1, 1, 0]], device=DEVICE).bool()

CAUSAL, PACKED = masks.causal_mask_function, masks.packed_sequence_mask_function(SEGMENTS)
BANDS = {
    "causal": CAUSAL,
    "full": masks.bidirectional_mask_function,
    "window": masks.sliding_window_causal_mask_function(3),
    "two windows": masks.and_masks(masks.sliding_window_causal_mask_function(2), masks.sliding_window_overlay(4)),
    "both ways": masks.sliding_window_bidirectional_mask_function(2),
    "open to the right": masks.sliding_window_overlay(2),
}
OTHERS = {
    "chunks": masks.chunked_causal_mask_function(2, torch.tensor([0, 1], device=DEVICE)),
    "image blocks": masks.or_masks(CAUSAL, masks.blockwise_overlay(SEGMENTS - 1)),
    "two packings": masks.and_masks(PACKED, masks.packed_sequence_mask_function(POSITIONS)),
    "hidden keys": masks.and_masks(CAUSAL, masks.padding_mask_function(REAL)),
    "only hidden keys": masks.padding_mask_function(REAL),
    "the future": lambda b, h, q, k: q <= k,
    "the strict past": lambda b, h, q, k: k <= q - 1,
    "the diagonal": lambda b, h, q, k: q == k,
    "all but the diagonal": lambda b, h, q, k: q != k,
    "late queries": lambda b, h, q, k: q >= 2,
    "one sample": lambda b, h, q, k: (k <= q) & (b == 0),
    "by position ids": lambda b, h, q, k: POSITIONS[b, k] <= POSITIONS[b, q],
    "the first sample's packing": lambda b, h, q, k: SEGMENTS[0, q] == SEGMENTS[0, k],
}


def checked_mask(function, len_q=6, len_k=6, **options):
    """Returns ours, and whether it was dense from the start."""
    options |= {"batch_size": 2, "q_length": len_q, "kv_length": len_k, "mask_function": function, "device": DEVICE}
    ours = make_mask(**options)
    assert torch.equal(copy.copy(ours).tensor(), masks.eager_mask(**options))
    return ours, ours.visibility.mask is not None and ours.visibility.mask.shape[2] > 1


@pytest.mark.parametrize("padding", [None, REAL])
@pytest.mark.parametrize(
    ("len_q", "len_k", "q_offset", "kv_offset", "ends_with_the_keys"),
    [
        (8, 8, 0, 0, True),
        (3, 8, 5, 0, True),
        (2, 4, 6, 4, True),
        (4, 10, 0, 0, False),
        (2, 10, 6, 0, False),
        (2, 10, torch.tensor(6, device=DEVICE), 0, False),
    ],
)
@pytest.mark.parametrize("band", BANDS)
def test_bands_are_described(band, len_q, len_k, q_offset, kv_offset, ends_with_the_keys, padding):
    _, is_dense = checked_mask(
        BANDS[band], len_q, len_k, q_offset=q_offset, kv_offset=kv_offset, attention_mask=padding
    )
    assert is_dense == (band in ("both ways", "open to the right") and not ends_with_the_keys)


@pytest.mark.parametrize("band", BANDS)
def test_packing_is_described(band):
    def by_position_ids(b, h, q, k):
        return BANDS[band](b, h, POSITIONS[b, q], POSITIONS[b, k])

    assert not checked_mask(masks.and_masks(BANDS[band], PACKED))[1]
    assert not checked_mask(masks.and_masks(by_position_ids, PACKED))[1]


@pytest.mark.parametrize("name", OTHERS)
def test_other_patterns_are_dense(name):
    assert recognise(OTHERS[name]) is None
    assert checked_mask(OTHERS[name])[1]


@pytest.mark.parametrize("function", [lambda b, h, q, k: k <= q if h else q >= 0, lambda b, h, q, k: q is not k])
def test_a_function_that_decides_in_python_is_not_recognised(function):
    assert recognise(function) is None


@pytest.mark.parametrize(
    ("function", "options"),
    [
        (CAUSAL, {"len_q": 4, "q_offset": 3}),
        (CAUSAL, {"use_vmap": True}),
        (CAUSAL, {"attention_mask": torch.cat([REAL, REAL])}),
        (PACKED, {"attention_mask": REAL}),
        (PACKED, {"len_q": 2, "q_offset": 4}),
    ],
)
def test_odd_uses_of_known_patterns_are_dense(function, options):
    assert checked_mask(function, **options)[1]


@pytest.mark.parametrize("name", ["chunks", "image blocks"])
def test_the_dense_way_compiles(name):
    def dense():
        return make_mask(2, 6, 6, mask_function=OTHERS[name], device=DEVICE).visibility.mask

    torch.compiler.reset()
    assert torch.equal(torch.compile(dense, fullgraph=True, backend="eager")(), dense())


def test_the_length_of_a_static_cache_is_taken_before_it_grows():
    filled = torch.tensor(3, dtype=torch.int32, device=DEVICE)
    mask = make_mask(1, 1, 8, q_offset=filled, device=DEVICE)
    filled += 1
    assert mask.visibility.seqused_k.tolist() == [4]


def test_it_travels_without_becoming_a_matrix():
    mask, _ = checked_mask(CAUSAL, attention_mask=REAL)
    assert mask.contiguous() is mask.to(DEVICE, non_blocking=True) is make_mask(2, 6, 6, attention_mask=mask) is mask
    assert (mask.dim(), mask.size(), mask.size(-1)) == (4, (2, 1, 6, 6), 6)
    assert not hasattr(mask, "items")
    assert "['causal', 'mask']" in repr(mask)
    moved = mask.to("meta", torch.bfloat16)
    assert (moved.visibility.mask.device.type, moved.dtype, moved.visibility.causal) == ("meta", torch.bfloat16, True)
    assert mask.materialized is moved.materialized is None


@pytest.mark.parametrize(
    "use",
    [
        lambda mask: mask[:, :, 1:, :4],
        lambda mask: mask.to(torch.bool),
        lambda mask: mask.squeeze(1),
        lambda mask: torch.ones(6, device=DEVICE) + mask,
        lambda mask: torch.cat([mask, mask], dim=-1),
        lambda mask: torch.add(torch.ones(6, device=DEVICE), other=mask),
        lambda mask: 1 - mask,
        *(lambda mask, name=name: getattr(operator, name)(mask, 0) for name in ("eq", "ne", "lt", "ge", "add", "mul")),
    ],
)
def test_model_code_computes_with_the_eager_mask(use):
    options = {"batch_size": 2, "q_length": 6, "kv_length": 6, "attention_mask": REAL, "device": DEVICE}
    assert torch.equal(use(make_mask(**options)), use(masks.eager_mask(**options)))


def test_a_model_with_attention_of_its_own_stays_right():
    (eager, ours), (batch, real) = make_pair("bloom"), make_batch("bloom", "left")
    assert_all_agree(run(ours, batch, real), run(eager, batch, real))
    assert_ran(0)


def test_chunked_attention(calls):
    (eager, ours), (batch, real) = make_pair("llama4_text"), make_batch("llama4_text", "left")
    assert_all_agree(run(ours, batch, real), run(eager, batch, real))
    assert calls[0]["mask"].shape == (2, 1, LENGTH, LENGTH)
    assert_ran(1, 1)


def causal_mask(model, **overlays):
    return masks.create_causal_mask(model.config, torch.empty(2, LENGTH, WIDTH, device=DEVICE), None, None, **overlays)


def written_to(model):
    mask = causal_mask(model)
    mask[..., :3] = 0
    assert not isinstance(mask.to(DEVICE), LazyMask)
    return mask


@pytest.mark.parametrize(
    "make",
    [
        lambda model: causal_mask(model, or_mask_function=lambda b, h, q, k: k < 3),
        lambda model: causal_mask(model, and_mask_function=lambda b, h, q, k: k % 2 == 0),
        lambda model: causal_mask(model, block_sequence_ids=torch.arange(LENGTH, device=DEVICE).expand(2, -1) // 4),
        written_to,
    ],
    ids=["or", "and", "image tokens", "written to"],
)
def test_an_overlay_reaches_the_kernels(make):
    (eager, ours), tokens = make_pair("llama"), random_tokens()
    assert_all_agree(*(run(model, {"input_ids": tokens, "attention_mask": make(model)}) for model in (ours, eager)))
    assert_ran(1, 1)


@pytest.mark.parametrize("name", ["llama", "t5"])
@pytest.mark.parametrize("form", ["bool", "additive"])
def test_a_mask_of_the_users_replaces_causality(name, form):
    (eager, ours), (batch, _) = make_pair(name), make_batch(name, None)
    key, length = ("decoder_attention_mask", LENGTH - 2) if name == "t5" else ("attention_mask", LENGTH)
    visible = (torch.rand(2, 1, length, length, device=DEVICE) < 0.5) | torch.eye(length, device=DEVICE).bool()
    additive = torch.where(visible, 0.0, torch.finfo(torch.float32).min)
    got = run(ours, batch | {key: visible if form == "bool" else additive})
    assert_all_agree(got, run(eager, batch | {key: additive}))
    assert_ran(*[3 if name == "t5" else 1] * 2)


@pytest.mark.parametrize(
    ("function", "options"),
    [
        (BANDS["window"], {"attention_mask": REAL}),
        (BANDS["window"], {"len_k": 10}),
        (BANDS["window"], {"len_k": 10, "q_offset": torch.tensor(2, device=DEVICE)}),
        (BANDS["both ways"], {}),
        (masks.and_masks(CAUSAL, PACKED), {}),
        (OTHERS["chunks"], {}),
    ],
)
@pytest.mark.parametrize("rows", [slice(-1, None), slice(2, 6), slice(-9, None), slice(0, None)])
def test_its_last_rows_stay_lazy(function, options, rows):
    mask, _ = checked_mask(function, **options)
    part = mask[..., rows, :10]
    assert mask.materialized is None
    described = part.visibility.dense(*part.shape[2:], DEVICE).expand(part.shape)
    assert torch.equal(described, mask.tensor()[:, :, rows] == 0)


@pytest.mark.parametrize("index", [0, slice(1, None), (..., slice(None, None, 2)), (..., slice(3), slice(None))])
def test_other_indices_give_a_tensor(index):
    mask, _ = checked_mask(CAUSAL)
    assert torch.equal(mask[index], masks.eager_mask(2, 6, 6, device=DEVICE)[index])


def test_a_lazy_slice_is_a_view():
    mask, _ = checked_mask(CAUSAL)
    part = mask[:, :, -2:]
    part[..., 0] = -1
    assert mask.tensor()[0, 0, :, 0].tolist() == [0, 0, 0, 0, -1, -1]
    assert not part.fits(2, 6)


def test_the_last_rows_are_separated_like_the_whole():
    part = make_mask(2, 6, 6, device=DEVICE)[:, :, -2:].to(torch.float16).separated_at(POSITIONS)
    expected = masks.eager_mask(2, 6, 6, mask_function=masks.and_masks(CAUSAL, PACKED), device=DEVICE)
    assert torch.equal(part.tensor() == 0, expected[:, :, -2:] == 0)
