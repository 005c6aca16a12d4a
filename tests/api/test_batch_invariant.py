"""Under `batch_invariant` a token has the same bits in every call that computes it."""

from itertools import accumulate
from typing import NamedTuple

import pytest
import torch
from hypothesis import strategies as st

import gemsattn
from gemsattn.api.attention import translate
from gemsattn.core import reference
from gemsattn.core.params import FLOAT8
from tests.drawing import for_each_draw
from tests.helpers import DEVICE, HALF, needs_hopper, preferring, randn, sdpa, size
from tests.sequences import cached, ints, paged

LONGEST, KEY_HEADS, EXAMPLES = size(150, 2**15), size(1, 2), size(1, 12)
# Hypothesis starts with the simplest value of each strategy, so those are made to be hard cases.
LENGTHS = st.one_of(st.integers(0, LONGEST - 8).map(lambda less: LONGEST - less), st.integers(8, size(70, 700)))
OTHER_LENGTHS = st.one_of(st.integers(5, size(20, 300)), st.integers(5, size(20, LONGEST)))
PAGE_SIZES = st.sampled_from([3, 16, 1, 64, 256])
SHARP = 16  # scores this large keep raising a row's maximum


class Kind(NamedTuple):
    dtype: torch.dtype = HALF
    dim: int = 64
    group: int = size(1, 2)
    features: tuple[str, ...] = ()


KINDS = {
    "dim 128": Kind(dim=128, group=size(2, 4)),
    "window and sinks": Kind(torch.float16, group=size(3, 7), features=("window", "sinks")),
    "softcap and alibi": Kind(dim=96, features=("softcap", "alibi")),
    "dim 256": Kind(dim=256),
    "float32": Kind(torch.float32),
    "float8 cache": Kind(dim=128, features=("float8",)),
    "latent": Kind(dim=576, group=size(2, 8), features=("latent",)),
}


class Text(NamedTuple):
    """Holds a sequence's `(L, H, D)` rows. Its queries are those of its last keys."""

    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor

    def step(self, start, stop):
        return Text(self.q[start:stop], self.k[:stop], self.v[:stop])


def new_text(kind, length):
    """Every third query is sharp, so that its maximum moves while its neighbours' do not."""
    key_heads = 1 if "latent" in kind.features else KEY_HEADS
    q = randn(length, key_heads * kind.group, kind.dim, dtype=kind.dtype)
    q[::3] *= SHARP
    k, v = randn(2, length, key_heads, kind.dim, dtype=torch.float32)
    k *= torch.linspace(0.5, 1.5, length, device=DEVICE)[:, None, None]
    return Text(q, *(each.to(FLOAT8 if "float8" in kind.features else kind.dtype) for each in (k, v)))


def assert_same_bits(got, expected, what):
    for name, ours, right in zip(("out", "lse"), got, expected, strict=False):
        rows = (ours != right).flatten(1).any(1).nonzero()[:, 0].tolist()
        assert not rows, f"{what}: {name} differs in {len(rows)} of {len(ours)} rows, from {rows[0]}"


def assert_accurate(out, params, first):
    """Takes the rows from `first`, and judges those that are not sharp, where unfused attention is a fair measure."""
    tame = (first + torch.arange(len(out), device=DEVICE)) % 3 != 0
    exact, unfused = (reference.attention(params, dtype).out[0, :, tame] for dtype in (torch.float64, out.dtype))
    assert reference.compare([out.transpose(0, 1)[:, tame]], [exact], [unfused]) == []


class Layer:
    """Attends in each layout. The methods return the output and the log-sum-exp of the text at `place`, by rows."""

    def __init__(self, kind, draw):
        self.kind, self.options = kind, {"causal": True}
        heads = KEY_HEADS * kind.group
        if "window" in kind.features:
            self.options["window"] = size(70, 1000) + draw(st.integers(0, size(20, 4000))), 0
        if "sinks" in kind.features:
            self.options["sinks"] = 2 * randn(heads, dtype=torch.float32)
        if "softcap" in kind.features:
            self.options["softcap"] = 30.0
        if "alibi" in kind.features:
            self.options["alibi_slopes"] = torch.rand(heads, device=DEVICE) / 16
        self.descales = torch.rand(2, 1, KEY_HEADS, device=DEVICE) + 0.5

    def arguments(self, batch, q, k, v, **layout):
        if "float8" in self.kind.features:
            layout["k_descale"], layout["v_descale"] = self.descales.repeat(1, batch, 1)
        return {"q": q, "k": k, "v": k[..., :512] if "latent" in self.kind.features else v, **self.options, **layout}

    def _attend(self, texts, place, q, k, v, **layout):
        out, lse = gemsattn.attention(**self.arguments(len(texts), q, k, v, **layout), return_lse=True)
        lengths = [len(text.q) for text in texts]
        if q.dim() == 3:
            return out.split(lengths)[place], lse.T.split(lengths)[place]
        return out[place, : lengths[place]].detach(), lse[place].T[: lengths[place]].detach()

    def training(self, texts, place):
        """Shorter texts are padded on the right, which causality hides."""
        qkv = [torch.nn.utils.rnn.pad_sequence(rows, batch_first=True) for rows in zip(*texts, strict=True)]
        return self._attend(texts, place, *(each.requires_grad_() for each in qkv))

    def packed(self, texts, place):
        qkv = [torch.cat(rows) for rows in zip(*texts, strict=True)]
        return self._attend(texts, place, *qkv, **boundaries(texts, "q"), **boundaries(texts, "k"))

    def on_cache(self, texts, place, page_size=None, leftpad=None, packs_queries=False):
        queries, *stored = zip(*texts, strict=True)
        (k, keys), (v, _) = (paged(rows, page_size) if page_size else cached(rows, leftpad) for rows in stored)
        layout = {"seqused_k": keys.used, "leftpad_k": keys.leftpad, "block_table": keys.block_table}
        layout |= boundaries(texts, "q") if packs_queries else {}
        q = torch.cat(queries) if packs_queries else torch.stack(queries)
        return self._attend(texts, place, q, k.transpose(1, 2), v.transpose(1, 2), **layout)


def boundaries(texts, side):
    lengths = [len(getattr(text, side)) for text in texts]
    return {f"cu_seqlens_{side}": ints([*accumulate(lengths, initial=0)]), f"max_seqlen_{side}": max(lengths)}


def draw_batch(draw, kind, text, queries=None):
    """Returns the text among others, and its place. They keep as many last queries as `queries` draws."""
    others = [new_text(kind, length) for length in draw(st.lists(OTHER_LENGTHS, min_size=1, max_size=size(1, 5)))]
    if queries is not None:
        others = [other.step(max(len(other.q) - draw(queries), 0), len(other.q)) for other in others]
    place = len(others) - draw(st.integers(0, len(others)))
    return [*others[:place], text, *others[place:]], place


def draw_span(draw, length, counts):
    count = min(draw(counts), length)
    stop = length - draw(st.integers(0, length - count))
    return stop - count, stop


def check_layouts(kind, draw):
    layer, length = Layer(kind, draw), draw(LENGTHS)
    text = new_text(kind, length)
    if "float8" in kind.features:
        whole = layer.on_cache([text], 0, 16, packs_queries=True)
    else:
        whole = layer.training([text], 0)
        prefix = min(length, size(70, length))  # as good a text, which costs the interpreter less
        for attend in (layer.training, layer.packed):
            got = attend(*draw_batch(draw, kind, text.step(0, prefix)))
            assert_same_bits(got, [each[:prefix] for each in whole], attend.__name__)

    first = max(length - 32, 0)
    last_rows = layer.arguments(1, *(rows[None] for rows in text.step(first, length)))
    assert_accurate(whole[0][first:], translate(**last_rows), first)

    start, stop = draw_span(draw, length, st.one_of(st.integers(17, size(30, 4096)), st.integers(1, 16)))
    batch = draw_batch(draw, kind, text.step(start, stop), st.sampled_from([1, 3, 200]))
    got = layer.on_cache(*batch, draw(PAGE_SIZES), packs_queries=True)
    assert_same_bits(got, [each[start:stop] for each in whole], "a chunk of the prompt")

    for is_paged in (True, False):
        start, stop = draw_span(draw, length, st.integers(1, 4))
        texts, place = draw_batch(draw, kind, text.step(start, stop), st.just(stop - start))
        pads = [draw(st.integers(3, 70)) for _ in texts]
        got = layer.on_cache(texts, place, draw(PAGE_SIZES) if is_paged else None, pads)
        assert_same_bits(got, [each[start:stop] for each in whole], f"decoding on {'pages' if is_paged else 'a cache'}")


@pytest.fixture(autouse=True)
def _invariant(_fresh_state, exact_products):
    with gemsattn.batch_invariant():
        yield


@pytest.mark.parametrize("name", KINDS)
def test_every_layout_gives_the_same_bits(name):
    for_each_draw(lambda draw: check_layouts(KINDS[name], draw), EXAMPLES, name)


@needs_hopper
@pytest.mark.no_gpu
def test_so_do_the_hopper_kernels_in_the_emulator():
    def check(draw):
        check_layouts(Kind(), draw)
        assert "hopper forward" in gemsattn.stats().kernels

    with preferring("hopper"):
        for_each_draw(check, 1, "hopper")


def through_sdpa(texts, place):
    """Pads the texts on the right. A bool mask hides the padding, and gives each text its own diagonal."""
    q, k, v = (torch.nn.utils.rnn.pad_sequence(rows, True).transpose(1, 2) for rows in zip(*texts, strict=True))
    len_q, len_k = (ints([len(getattr(text, side)) for text in texts])[:, None, None, None] for side in "qk")
    rows, keys = (torch.arange(each.shape[2], device=DEVICE) for each in (q, k))
    out = sdpa(q, k, v, keys <= (rows[:, None] + len_k - len_q).minimum(len_k - 1), enable_gqa=True)
    return [out[place].transpose(0, 1)[: len(texts[place].q)]]


def test_a_mask_of_right_padding_changes_no_bit_in_sdpa():
    def check(draw):
        kind, length = Kind(), draw(LENGTHS)
        text = new_text(kind, length)
        qkv = [rows[None].transpose(1, 2).requires_grad_() for rows in text]
        whole = sdpa(*qkv, is_causal=True, enable_gqa=True)[0].transpose(0, 1).detach()
        first = max(length - 32, 0)
        assert_accurate(
            whole[first:], translate(*(each[None] for each in text.step(first, length)), causal=True), first
        )
        for most in (size(30, 2048), 4):
            start, stop = draw_span(draw, length, st.integers(0, most - 1).map(lambda less, most=most: most - less))
            got = through_sdpa(*draw_batch(draw, kind, text.step(start, stop), st.integers(1, most)))
            assert_same_bits(got, [whole[start:stop]], f"{stop - start} queries")
        assert gemsattn.stats().handled == 3

    for_each_draw(check, EXAMPLES, "sdpa")


@pytest.mark.parametrize("name", ["bias", "dropout", "num_splits"])
def test_what_cannot_keep_the_promise_raises(name):
    q, k, v = randn(3, 1, 8, 1, 64)
    if name == "num_splits":
        calls = [lambda: gemsattn.flash_attn_with_kvcache(q, k, v, num_splits=2)]
    else:
        bias, dropout_p = (randn(1, 1, 8, 8), 0.0) if name == "bias" else (None, 0.5)
        arguments = *(each.transpose(1, 2) for each in (q, k, v)), bias, dropout_p
        assert not gemsattn.explain(*arguments).handled
        calls = [lambda: sdpa(*arguments), lambda: gemsattn.attention(q, k, v, bias=bias, dropout_p=dropout_p)]
    for call in calls:
        with pytest.raises(NotImplementedError, match="batch_invariant"):
            call()


@pytest.mark.parametrize("has_out", [False, True])
def test_a_refused_call_appends_nothing(has_out):
    (q, k, v), caches = randn(3, 1, 1, 1, 64), torch.zeros(2, 1, 8, 1, 64, dtype=HALF, device=DEVICE)
    out = torch.empty_like(q) if has_out else None
    with pytest.raises(NotImplementedError, match="batch_invariant"):
        gemsattn.mha_fwd_kvcache(q, *caches, k, v, ints([3]), out=out, num_splits=2)
    assert not caches.any()
