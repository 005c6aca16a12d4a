"""The documents that a model's caller declares are separated, or the family is named, whatever its code hands on."""

import pytest
import torch
import transformers

from tests.helpers import DEVICE
from tests.integrations import screen
from tests.integrations.screen import LENGTH, PIECES, bounded, masked, packed
from tests.integrations.tiny_models import agrees, assert_all_agree, since_5_27, with_gradients

COUNTING = torch.arange(LENGTH, device=DEVICE)[None]


def compiled(model):
    torch.compiler.reset()
    return torch.compile(model, fullgraph=True, backend="eager")


@pytest.mark.parametrize(
    ("kind", "family", "case", "reason"),
    [
        ("decoder", "bloom", packed, "attention code of its own"),
        ("decoder", "bloom", masked, "attention code of its own"),
        ("decoder", "bloom", bounded, "attention code of its own"),
        ("encoder", "fnet", packed, "no attention"),
        ("encoder", "deberta-v2", packed, "attention code of its own"),
        ("encoder", "layoutlm", packed, "of its own making"),
        pytest.param("decoder", "kolibri1_1", packed, "of its own making", marks=since_5_27),  # only its sparse layers
        ("decoder", "bart", packed, "takes no position_ids"),
        ("seq2seq", "t5gemma", packed, "its decoder would attend to all"),
    ],
)
@torch.no_grad()
def test_what_cannot_be_separated_is_refused_by_name(kind, family, case, reason):
    with pytest.raises(NotImplementedError, match=f"documents of {family} by .*{reason}.* a row of its own"):
        case(screen.make_pair(kind, family)[1], False)


@pytest.mark.parametrize(
    "keywords",
    [
        {"position_ids": COUNTING},
        {"position_ids": COUNTING.sub(3).clamp(min=0), "attention_mask": (COUNTING >= 3).long()},
        {"cu_seq_lens_q": torch.tensor([0, LENGTH]), "cu_seq_lens_k": torch.tensor([0, LENGTH])},
    ],
    ids=["ids", "padding", "boundaries"],
)
@torch.no_grad()
def test_one_document_to_a_row_is_not_refused(keywords):
    eager, ours = screen.make_pair("decoder", "bloom")
    assert agrees(ours(screen.tokens(1), **keywords).logits, eager(screen.tokens(1), **keywords).logits)


@since_5_27
def test_attention_code_that_asks_for_a_separated_mask_is_not_refused():
    assert screen.verdict(packed, *screen.make_pair("decoder", "xglm")) == "agrees-unused"


@torch.no_grad()
def test_a_compiled_model_asserts_it():
    model = compiled(screen.make_pair("encoder", "mpnet", num_hidden_layers=1)[1].cpu())  # a GPU would not recover
    model(screen.tokens(1).cpu(), position_ids=COUNTING.cpu())
    with pytest.raises(RuntimeError, match="documents of mpnet"):
        model(screen.tokens(1).cpu(), position_ids=screen.restarting_positions().cpu())


@torch.no_grad()
def test_a_compiled_model_warns_of_state():
    model = screen.make_pair("encoder", "mobilebert", num_hidden_layers=1)[1]
    with pytest.warns(UserWarning, match="layers of mobilebert may carry state"):
        compiled(model)(screen.tokens(1), position_ids=screen.restarting_positions())


@torch.no_grad()
def test_boundaries_separate_a_model_that_counts_positions_itself_with_a_warning():
    with pytest.warns(UserWarning, match="bart counts positions through the row: it takes no position_ids"):
        bounded(screen.make_pair("decoder", "bart", decoder_layers=1)[1], False)


@torch.no_grad()
def test_absolute_positions_want_ids_beside_the_boundaries():
    with pytest.warns(UserWarning, match="gpt2 counts positions through the row: pass position_ids"):
        screen.make_pair("decoder", "gpt2", n_layer=1)[1](screen.tokens(1), **screen.boundaries())


@torch.no_grad()
def test_boundaries_separate_a_source_and_a_target_that_are_as_long():
    (eager, ours), ids = screen.make_pair("seq2seq", "t5", num_layers=1, num_decoder_layers=1), screen.tokens(1)
    expected = torch.cat([eager(piece, decoder_input_ids=piece).logits for piece in ids.split(PIECES, 1)], 1)
    assert agrees(ours(ids, decoder_input_ids=ids, **screen.boundaries()).logits, expected)


@torch.no_grad()
def test_a_ready_made_mask_has_the_last_word():
    eager, ours = screen.make_pair("encoder", "mpnet", num_hidden_layers=1)
    visible = torch.block_diag(*(torch.ones(length, length, device=DEVICE) for length in PIECES))
    batch = {"attention_mask": visible.log()[None, None], "position_ids": screen.restarting_positions()}
    assert agrees(ours(screen.tokens(1), **batch, **screen.boundaries()).logits, packed(eager, True))


class OutsideConfig(transformers.LlamaConfig):
    """Belongs to a model from outside transformers."""


@torch.no_grad()
def test_a_model_from_elsewhere_is_separated_by_its_layers():
    eager, ours = screen.make_pair("decoder", "llama", num_hidden_layers=1)
    ours.config.__class__ = OutsideConfig
    assert agrees(masked(ours, False), packed(eager, True))


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_recomputes_with_the_same_documents(reentrant):
    eager, ours = screen.make_pair("encoder", "modernbert", num_hidden_layers=1, layer_types=["full_attention"])
    ours.train().gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_all_agree(with_gradients(ours, packed(ours, False)), with_gradients(eager, packed(eager, True)))


@torch.no_grad()
def test_one_row_of_ids_serves_a_padded_batch_also_when_forward_is_called_directly():
    eager, ours = screen.make_pair("encoder", "distilbert", n_layers=1)
    ids, real = screen.tokens(2), torch.ones(2, LENGTH, device=DEVICE)
    got = ours.forward(ids, real, position_ids=screen.restarting_positions()).logits
    assert agrees(got, packed(eager, True, ids))


@pytest.mark.parametrize("beside", ["padding", "static cache", "no ids"])
@torch.no_grad()
def test_chunks_count_from_each_documents_start(beside):
    eager, ours = screen.make_pair("decoder", "llama4_text", num_hidden_layers=1, layer_types=["chunked_attention"])
    batch = {"input_ids": screen.tokens(1), "position_ids": screen.restarting_positions()}
    if beside == "padding":
        batch["attention_mask"] = torch.ones_like(batch["input_ids"])
        batch = {name: torch.nn.functional.pad(tensor, (2, 0)) for name, tensor in batch.items()}
    elif beside == "static cache":
        batch["past_key_values"] = transformers.StaticCache(config=ours.config, max_cache_len=LENGTH + 3)
    else:
        batch = {"input_ids": batch["input_ids"], **screen.boundaries()}
    assert agrees(ours(**batch).logits[:, -LENGTH:], packed(eager, True))


@torch.no_grad()
def test_cross_attention_to_as_many_tokens_is_not_separated():
    changes = {"num_hidden_layers": 1, "is_decoder": True, "add_cross_attention": True}
    eager, ours = screen.make_pair("decoder", "bert", **changes)
    source = {"encoder_hidden_states": screen.noise(1, LENGTH, eager.config.hidden_size)}
    source["encoder_attention_mask"] = torch.ones(1, LENGTH, device=DEVICE)
    expected = torch.cat([eager(piece, **source).logits for piece in screen.tokens(1).split(PIECES, 1)], 1)
    assert agrees(packed(ours, False, **source), expected)


@torch.no_grad()
def test_a_call_that_fails_leaves_no_documents_behind():
    eager, ours = screen.make_pair("encoder", "distilbert", n_layers=1)
    with pytest.raises(ValueError, match="exactly one"):
        packed(ours, False, inputs_embeds=screen.noise(1, LENGTH, eager.config.dim))
    assert agrees(ours(screen.tokens(1)).logits, eager(screen.tokens(1)).logits)
