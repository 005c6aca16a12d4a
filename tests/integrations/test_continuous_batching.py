"""`generate_batch`, compared with eager attention on each request alone."""

import gc

import pytest
import torch

import gemsattn
from gemsattn.integrations.transformers import continuous_batching as admission
from gemsattn.ops.forward import DECODING
from tests.integrations import screen
from tests.integrations.batches import RecordedGraph, assert_generates_as, generate, pad_steps, record_graphs
from tests.integrations.tiny_models import LENGTH, NEW_TOKENS, assert_ran, make_pair, random_tokens, since_5_27


@pytest.fixture(autouse=True)
def _no_collection(monkeypatch):
    """transformers collects garbage after each batch, which takes longer than the batch."""
    monkeypatch.setattr(gc, "collect", lambda *generation: 0)


def assert_only_ours_ran(calls, layers):
    """The model runs once beforehand, without a cache. A long prefill and decoding on pages may get a pass each."""
    passes, mixed = (
        sum(gemsattn.stats().kernels.values()),
        sum(call.get("max_seqlen_q", 1) > DECODING for call in calls),
    )
    assert len(calls) <= passes <= len(calls) + mixed
    assert_ran(passes)
    assert all("cu_seqlens_q" in call and "mask" not in call for call in calls[layers:])
    return calls[layers:]


@since_5_27
@pytest.mark.parametrize("settings", [{}, {"max_blocks_per_request": 0}], ids=["block table", "indices"])
def test_mixed_steps_read_the_pages_in_place(calls, settings):
    eager, ours = make_pair("llama", num_hidden_layers=2)
    assert_generates_as(eager, ours, **settings)
    steps = assert_only_ours_ran(calls, 2)
    assert ours.config._attn_implementation == "gemsattn"
    paged = steps[2:]  # the first step has no cached keys
    assert all("block_table" in call and call["k"].shape[1:3] == (5, 1) for call in paged)
    assert len({call["k"].untyped_storage().data_ptr() for call in paged}) == 1
    assert paged[0]["seqused_k"] is paged[1]["seqused_k"]
    assert any(call["max_seqlen_q"] > 1 and len(call["seqused_k"]) > 1 for call in paged)
    has_own_table = any(call["block_table"]._is_view() for call in paged)
    assert has_own_table == (not settings)


@since_5_27
@pytest.mark.parametrize(("name", "feature"), [("mistral", "window"), ("gemma2", "softcap"), ("gpt_oss", "sinks")])
def test_sliding_layers_decode_in_place(calls, name, feature):
    eager, ours = make_pair(name)
    assert_generates_as(eager, ours)
    steps = assert_only_ours_ran(calls, ours.config.num_hidden_layers)
    assert all(call[feature] is not None for call in steps)
    decoding = [call for call in steps if call["max_seqlen_q"] == 1]
    assert any(call["window"] for call in decoding)
    assert all("block_table" in call for call in decoding)


@since_5_27
@pytest.mark.parametrize("name", ["llama", "gemma2"])
def test_steps_may_be_padded_as_for_cuda_graphs(calls, monkeypatch, name):
    pad_steps(monkeypatch)
    eager, ours = make_pair(name)
    prompts = [random_tokens(1, length)[0].tolist() for length in (7, 2, 2)]
    assert_generates_as(eager, ours, prompts, max_requests_per_batch=4, use_cuda_graph=False)
    steps = assert_only_ours_ran(calls, ours.config.num_hidden_layers)
    assert any(call["max_seqlen_q"] == 1 and not call["seqused_k"].all() for call in steps)


def assert_replays_as_eager(monkeypatch, name, graph_class, **settings):
    """Later requests take the places of earlier ones, so a graph meets other lengths and pages than at its capture."""
    replays, replay = [], graph_class.replay
    monkeypatch.setattr(graph_class, "replay", lambda graph: replays.append(replay(graph)))
    prompts = [random_tokens(1, length)[0].tolist() for length in (LENGTH + 1, 3, 1, 6, 2, LENGTH - 1, 4)]
    assert_generates_as(*make_pair(name), prompts, **settings)
    assert len(replays) >= 2
    assert any(name.endswith("forward") for name in gemsattn.stats().kernels)


@since_5_27
@pytest.mark.no_gpu
@pytest.mark.parametrize("name", ["llama", "mistral"])
def test_a_recorded_step_serves_all_steps_of_its_shape(monkeypatch, name):
    record_graphs(monkeypatch)
    assert_replays_as_eager(monkeypatch, name, RecordedGraph)


@since_5_27
@pytest.mark.gpu
@pytest.mark.parametrize("warmup", [False, True])
@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("name", ["llama", "gemma2"])
def test_cuda_graphs_and_asynchronous_batching(monkeypatch, name, is_async, warmup):
    settings = {"use_cuda_graph": True, "use_async_batching": is_async, "warmup": warmup}
    assert_replays_as_eager(monkeypatch, name, torch.cuda.CUDAGraph, **settings)


@since_5_27
@pytest.mark.gpu
def test_asynchronous_batching_without_graphs(calls):
    assert_generates_as(*make_pair("gemma2"), use_cuda_graph=False, use_async_batching=True)
    assert_only_ours_ran(calls, 2)


@since_5_27
def test_requests_share_the_pages_of_a_prefix(calls):
    prefix = random_tokens(1, 11)[0].tolist()
    assert_generates_as(*make_pair("llama"), [[*prefix, 2], [*prefix, 3]], max_requests_per_batch=1)
    steps = assert_only_ours_ran(calls, 1)
    assert sum(len(call["q"]) for call in steps) == 12 + 2 + 2 * (NEW_TOKENS - 1)


@since_5_27
@pytest.mark.parametrize("family", ["deepseek_v3", "diffllama"])
def test_a_layer_that_computes_with_its_cached_keys_gets_them_gathered(calls, family):
    assert_generates_as(*screen.make_pair("decoder", family, num_hidden_layers=1), [[3, 4, 5], [6, 7]])
    assert_ran(len(calls))
    assert "cu_seqlens_k" in calls[-1]


@since_5_27
def test_other_implementations_are_left_alone():
    eager, _ = make_pair("llama")
    assert_generates_as(eager, eager, auto_switch_to_flash=False)
    assert_ran(0)


@since_5_27
@pytest.mark.parametrize(
    ("family", "reason"),
    [
        ("gpt_neox_japanese", "gpt_neox_japanese: it has attention code of its own"),
        ("doge", "continuous batching with the `attention_mask` of doge"),
    ],
)
def test_what_cannot_run_is_refused_before_it_starts(family, reason):
    with pytest.raises(NotImplementedError, match=reason):
        generate(screen.make_pair("decoder", family)[1], [[3, 4]])


@since_5_27
@pytest.mark.parametrize("name", ["mistral", "gemma2"])
def test_batch_invariant_refuses_sliding_layers_before_it_starts(name):
    with gemsattn.batch_invariant(), pytest.raises(NotImplementedError, match=r"batch_invariant.*keys in a ring"):
        generate(make_pair(name)[1], [[3, 4]])
    assert_ran(0)


@since_5_27
def test_batch_invariant_takes_full_layers():
    with gemsattn.batch_invariant():
        assert_generates_as(*make_pair("llama"), [[3, 4]])


def test_another_version_of_the_cache_is_refused(monkeypatch):
    _, ours = make_pair("llama")
    monkeypatch.setattr(admission.transformers, "__version__", "5.17.0")
    gemsattn.integrations.transformers.register()
    with pytest.raises(NotImplementedError, match=r"that of 5\.17\.0 differs"):
        ours.generate_batch([[3, 4]], max_new_tokens=1)
