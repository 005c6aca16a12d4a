"""Logits and gradients agree with eager attention."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from gemsattn.integrations.transformers import layer
from tests.helpers import DEVICE, HALF
from tests.integrations.tiny_models import (
    CALLS,
    DIM,
    HEADS,
    KEY_HEADS,
    LENGTH,
    agrees,
    assert_all_agree,
    assert_linear,
    assert_ran,
    make_batch,
    make_pair,
    random_tokens,
    run,
    with_gradients,
)

PIECES = [2, LENGTH - 5, 3]  # the middle one is longer than the window


@pytest.mark.parametrize("side", [None, "left", "right"])
@pytest.mark.parametrize("name", ["llama", "mistral", "gemma2", "gpt_oss", "t5", "bert"])
def test_it_agrees_with_eager(name, side, calls):
    (eager, ours), (batch, real) = make_pair(name), make_batch(name, side)
    assert_all_agree(run(ours, batch, real), run(eager, batch, real))
    assert_ran(CALLS.get(name, 1), CALLS.get(name, 1))
    assert_linear(calls)


@pytest.mark.parametrize(
    ("name", "dropped"),
    [
        ("llama", ["mask"]),
        ("mistral", ["window"]),
        ("gemma2", ["softcap"]),
        ("gemma2", ["scale"]),
        ("gpt_oss", ["sinks"]),
        ("t5", ["bias"]),
        ("t5", ["q_segment_ids", "kv_segment_ids"]),
    ],
)
@pytest.mark.no_gpu
@torch.no_grad()
def test_the_models_notice_a_dropped_feature(name, dropped, monkeypatch):
    def without(*qkv, **arguments):
        return attention(*qkv, **{key: value for key, value in arguments.items() if key not in dropped})

    attention = layer.attention
    monkeypatch.setattr(layer, "attention", without)
    (eager, ours), (batch, real) = make_pair(name), make_batch(name, "left")
    expected = eager(**batch).logits * real
    assert (ours(**batch).logits * real - expected).norm() > 1e-2 * expected.norm()


class Shapes(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function is torch.ops.aten._local_scalar_dense.default:
            self.seen.add("host read")
        result = function(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            self.seen.add(tuple(result.shape))
        return result


@pytest.mark.parametrize("kind", ["padded", "packed"])
@torch.no_grad()
def test_no_square_is_made_and_no_key_head_copied(kind, calls):
    def squares_and_copies(model):
        with Shapes() as shapes:
            model(**batch, use_cache=False)
        # transformers itself reads whether position ids restart.
        assert kind == "packed" or model is eager or "host read" not in shapes.seen
        squares = any(shape[-2:] == (LENGTH, LENGTH) for shape in shapes.seen)
        return squares, (2, KEY_HEADS, HEADS // KEY_HEADS, LENGTH, DIM) in shapes.seen

    eager, ours = make_pair("gemma2")
    batch = make_batch("gemma2", "left")[0] if kind == "padded" else packed_batch(2)
    assert squares_and_copies(eager) == (True, True)
    assert squares_and_copies(ours) == (False, False)
    assert {call[name].shape[2] for call in calls for name in "kv"} == {KEY_HEADS}
    assert_ran(2)


def packed_batch(rows):
    positions = torch.cat([torch.arange(length) for length in PIECES]).to(DEVICE)
    return {"input_ids": random_tokens(rows), "position_ids": positions.expand(rows, -1)}


def boundaries(rows):
    starts = torch.tensor([0, *PIECES * rows], device=DEVICE).cumsum(0)
    return {"cu_seq_lens_q": starts, "cu_seq_lens_k": starts}


def run_apart(model, tokens):
    return with_gradients(model, torch.cat([model(piece).logits for piece in tokens.split(PIECES, 1)], 1))


@pytest.mark.parametrize("name", ["llama", "gemma2"])
def test_position_ids_that_restart_separate_the_sequences(name, calls):
    (eager, ours), batch = make_pair(name), packed_batch(2)
    assert_all_agree(run(ours, batch | {"use_cache": False}), run_apart(eager, batch["input_ids"]))
    assert_ran(CALLS.get(name, 1), CALLS.get(name, 1))
    assert_linear(calls)


@pytest.mark.parametrize(
    ("rows", "extras"),
    [
        (1, {"max_length_q": max(PIECES), "max_length_k": max(PIECES), "use_cache": False}),
        (2, {"max_length_q": torch.tensor(max(PIECES))}),
    ],
)
def test_cu_seq_lens_make_a_packed_call(rows, extras, calls):
    (eager, ours), batch = make_pair("gpt_oss"), packed_batch(rows)
    assert_all_agree(run(ours, batch | boundaries(rows) | extras), run_apart(eager, batch["input_ids"]))
    assert_ran(2, 2)
    assert all("cu_seqlens_q" in call for call in calls)


@pytest.mark.parametrize("counts_padding", [True, False])
def test_cu_seq_lens_combine_with_padding(counts_padding, calls):
    (eager, ours), batch = make_pair("mistral"), packed_batch(2)
    real = torch.ones_like(batch["input_ids"])
    real[0, 3] = 0
    pieces = zip(batch["input_ids"].split(PIECES, 1), real.split(PIECES, 1), strict=True)
    expected = torch.cat([eager(tokens, attention_mask=mask).logits for tokens, mask in pieces], 1) * real[..., None]
    starts = {name: each if counts_padding else each - (each > 3).int() for name, each in boundaries(2).items()}
    got = run(ours, batch | starts | {"attention_mask": real}, real[..., None])
    assert_all_agree(got, with_gradients(eager, expected))
    assert_ran(1, 1)
    assert_linear(calls)


def test_dropout_acts_in_training_only(calls):
    def logits(seed):
        torch.manual_seed(seed)
        return run(ours, batch, real)["logits"]

    (eager, ours), (batch, real) = make_pair("llama", attention_dropout=0.5), make_batch("llama", "left")
    assert agrees(logits(0), run(eager, batch, real)["logits"])
    ours.train()
    first = logits(0)
    assert torch.equal(logits(0), first)
    assert not agrees(logits(1), first)
    assert [call.get("dropout_p") for call in calls] == [None, 0.5, 0.5, 0.5]
    assert_ran(4, 4)


@pytest.mark.parametrize("name", ["gpt_oss", "t5"])
def test_autocast_over_float32_weights_is_as_close_as_eager(name, backend):
    def under_autocast(model):
        with torch.autocast(DEVICE.type, HALF):
            logits = model(**batch).logits.float() * real
        return with_gradients(model, logits)

    def error(results, names):
        return torch.cat([(results[name] - exact[name]).flatten() for name in names]).norm()

    (eager, ours), (batch, real) = make_pair(name), make_batch(name, "left")
    exact, plain, got = run(eager, batch, real), under_autocast(eager), under_autocast(ours)
    for names in (["logits"], exact.keys() - {"logits"}):
        assert error(got, names) <= 2 * error(plain, names)
    assert_ran(CALLS[name], CALLS[name])


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(reentrant):
    (eager, ours), (batch, real) = make_pair("t5", use_cache=False), make_batch("t5", "right")
    ours.train().gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_all_agree(run(ours, batch, real), run(eager, batch, real))
    assert_ran(6, 3)


@pytest.mark.parametrize("kind", ["padded", "packed"])
def test_a_model_compiles_whole_and_makes_no_square(kind):
    def backend(graph, inputs):
        values = [node.meta.get("example_value") for node in graph.graph.nodes]
        shapes.extend(value.shape[-2:] for value in values if isinstance(value, torch.Tensor))
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    torch.compiler.reset()
    shapes, (eager, ours) = [], make_pair("mistral", use_cache=False)
    batch, real = make_batch("mistral", "left") if kind == "padded" else (packed_batch(2), 1)
    got = run(torch.compile(ours, fullgraph=True, backend=backend), batch, real)
    assert_all_agree({name.removeprefix("_orig_mod."): value for name, value in got.items()}, run(eager, batch, real))
    assert shapes
    assert (LENGTH, LENGTH) not in shapes
    assert_ran(1, 1)
