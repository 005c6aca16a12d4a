"""A sample of the screen across families, and models with several towers or with designs on the mask."""

import types

import pytest
import torch
import transformers

from gemsattn.integrations.transformers.families import reads_text
from gemsattn.integrations.transformers.mask_maker import make_mask
from gemsattn.integrations.transformers.model_source import needs_tensor_mask
from tests.helpers import DEVICE
from tests.integrations import screen
from tests.integrations.screen import LENGTH, PIECES, bounded, generating, masked, packed, padded
from tests.integrations.test_training import Shapes
from tests.integrations.tiny_configs import MARKER, WIDTH
from tests.integrations.tiny_models import agrees, assert_ran, since_5_27


@pytest.mark.parametrize(
    ("kind", "family", "case"),
    [
        ("decoder", "opt", packed),
        ("decoder", "gpt_bigcode", packed),  # its layers never see the position ids
        ("decoder", "llama4_text", packed),  # its chunks count from each document's start
        ("decoder", "deepseek_v4", padded),  # it widens its mask
        ("encoder", "bert", packed),
        ("encoder", "modernbert", bounded),
        ("encoder", "modernbert", masked),  # the ids reach neither its masks nor its layers
        ("encoder", "layoutlm", bounded),  # it makes its own mask
        pytest.param("decoder", "exaone", masked, marks=since_5_27),  # it is only a config, on Llama's code
        ("decoder", "doge", masked),  # it computes with its mask
        ("decoder", "llama4_text", masked),
        ("vision", "qwen2_vl", packed),  # it spreads the ids over three axes
        ("vision", "blip-2", packed),  # its signature has a decoder's tokens
        ("seq2seq", "bart", generating),
        ("speech", "whisper", padded),
    ],
)
def test_a_family_agrees_with_eager(kind, family, case):
    assert screen.verdict(case, *screen.make_pair(kind, family)) == "agrees"


@pytest.mark.parametrize(
    ("kind", "family", "case"),
    [
        ("decoder", "minimax", packed),
        ("decoder", "minimax", masked),
        ("decoder", "minimax", bounded),
        ("decoder", "deepseek_v4", packed),
        ("encoder", "mobilebert", packed),  # its embeddings read a token's neighbours
        pytest.param("vision", "lfm3_vl", packed, marks=since_5_27),
    ],
)
@torch.no_grad()
def test_state_that_crosses_documents_is_named(kind, family, case):
    with pytest.warns(UserWarning, match=f"layers of {family} may carry state"):
        case(screen.make_pair(kind, family)[1], False)


@torch.no_grad()
def test_boundaries_in_cross_attention_are_refused_by_name():
    with pytest.raises(NotImplementedError, match=r"documents of t5 .* a row of its own"):
        screen.make_pair("seq2seq", "t5", num_layers=1)[1](
            screen.tokens(1), decoder_input_ids=screen.tokens(1)[:, :5], **screen.boundaries()
        )


def assert_samples_agree(pair, ids, media, position_ids, **keywords):
    """The media belong to the first of the two samples."""
    (eager, ours), (first, second) = pair, ids.split(PIECES, 1)
    at_first, at_second = position_ids.split(PIECES, -1)
    expected = eager(first, position_ids=at_first, **media).logits, eager(second, position_ids=at_second).logits
    got = ours(ids, position_ids=position_ids, **media, **keywords).logits
    assert agrees(got, torch.cat(expected, 1))


def qwen_with_image(columns):
    vision = {"depth": 1, "patch_size": 2, "fullatt_block_indexes": [0]}
    text = {"num_hidden_layers": 1, "layer_types": ["full_attention"]}
    pair = screen.make_pair("vision", "qwen2_5_vl", image_token_id=MARKER, vision_config=vision, text_config=text)
    ids, grid = screen.tokens(1), torch.tensor([[1, 2, columns]], device=DEVICE)
    ids[:, 1 : 1 + columns // 2] = MARKER
    return pair, ids, {"pixel_values": torch.randn(2 * columns, 24, device=DEVICE), "image_grid_thw": grid}


@pytest.mark.parametrize("patches", [16, LENGTH])
@torch.no_grad()
def test_the_texts_boundaries_do_not_cut_an_image(patches):
    pair, ids, image = qwen_with_image(patches // 2)
    assert_samples_agree(pair, ids, image, screen.restarting_positions().expand(3, 1, -1), **screen.boundaries())
    assert_ran(2)


@torch.no_grad()
def test_a_fourth_row_of_position_ids_separates_the_text_alone():
    pair, ids, image = qwen_with_image(LENGTH // 2)
    assert_samples_agree(pair, ids, image, screen.restarting_positions().expand(4, 1, -1))
    assert_ran(2)


@torch.no_grad()
def test_all_three_axes_restart_with_a_document():
    pair, ids, image = qwen_with_image(LENGTH // 2)
    positions = screen.restarting_positions().repeat(3, 1, 1)
    positions[0, 0, 2] = 0
    assert_samples_agree(pair, ids, image, positions)
    assert_ran(2)


@torch.no_grad()
def test_the_axes_of_an_image_start_no_document():
    (eager, ours), ids, image = qwen_with_image(8)
    ids = ids.roll(-1)  # at the very start, all its patches have the lowest position in time
    image["mm_token_type_ids"] = (ids == MARKER).int()
    assert agrees(ours(ids, **image).logits, eager(ids, **image).logits)
    assert_ran(2)


@torch.no_grad()
def test_the_texts_boundaries_do_not_cut_a_sound():
    audio = {"num_mel_bins": 4, "max_source_positions": LENGTH, "intermediate_size": 4 * WIDTH, "num_hidden_layers": 1}
    changes = {"audio_token_id": MARKER, "audio_config": audio, "text_config": {"num_hidden_layers": 1}}
    pair, ids = screen.make_pair("seq2seq", "voxtral", **changes), screen.tokens(1)
    ids[:, 1 : 1 + LENGTH // 4] = MARKER
    sound = {"input_features": torch.randn(1, 4, 2 * LENGTH, device=DEVICE)}
    assert_samples_agree(pair, ids, sound, screen.restarting_positions(), **screen.boundaries())
    assert_ran(2)


@torch.no_grad()
def test_gemma4_slices_its_mask_without_making_a_matrix(calls):
    layers = {"num_hidden_layers": 2, "num_kv_shared_layers": 1, "layer_types": ["full_attention"] * 2}
    eager, ours = screen.make_pair("decoder", "gemma4_text", **layers)
    with Shapes() as shapes:
        got = generating(ours, False)
    assert agrees(got, generating(eager, True))
    assert not any(shape[-2:] == (LENGTH, LENGTH) for shape in shapes.seen)
    assert_ran(4)
    assert all(call["mask"].shape[2] == 1 and "bias" not in call for call in calls)


class InspectingConfig(transformers.PreTrainedConfig):
    """Belongs to a model whose code, in this module, is `widened`."""


def widened(attention_mask):
    return torch.nn.functional.pad(attention_mask, (0, 1)) if isinstance(attention_mask, torch.Tensor) else None


def test_a_model_that_asks_for_a_tensor_gets_one():
    def mask():
        return widened(make_mask(1, 3, 3, device=DEVICE, config=config))

    config = InspectingConfig()
    expected = widened(transformers.masking_utils.eager_mask(1, 3, 3, device=DEVICE))
    torch.compiler.reset()
    assert torch.equal(mask(), expected)
    assert torch.equal(torch.compile(mask, fullgraph=True, backend="eager")(), expected)


def test_other_models_get_a_lazy_mask():
    assert not needs_tensor_mask(transformers.CTRLModel.config_class())  # it asks only of the padding mask
    assert not needs_tensor_mask(object())  # it has no source


@pytest.mark.parametrize(
    ("config", "is_causal", "expected"),
    [
        (transformers.WhisperConfig, True, True),
        (transformers.WhisperConfig, False, False),
        (transformers.VoxtralRealtimeEncoderConfig, True, False),
        (transformers.Blip2QFormerConfig, False, False),
        (transformers.CsmDepthDecoderConfig, True, False),
        (InspectingConfig, False, True),
    ],
)
def test_a_vocabulary_alone_does_not_make_a_tower_read_text(config, is_causal, expected):
    assert reads_text(types.SimpleNamespace(config=config(), is_causal=is_causal)) == expected
