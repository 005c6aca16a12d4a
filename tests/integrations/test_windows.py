"""Vision towers that attend within windows or images."""

import copy
import importlib

import pytest
import torch

from tests.helpers import DEVICE
from tests.integrations import screen
from tests.integrations.tiny_configs import tiny_config
from tests.integrations.tiny_models import agrees, assert_all_agree, assert_ran, since_5_27, with_gradients

GRIDS = [[1, 6, 4], [1, 2, 2], [1, 2, 2]]
PATCHES = [0, 24, 28, 32]
# For each family: the tower's settings, the numbers in a patch, and the tower's class.
TOWERS = {
    "qwen2_5_vl": ({"window_size": 8, "fullatt_block_indexes": [1]}, 24, "Qwen2_5_VisionTransformerPretrainedModel"),
    "glm4v": ({"image_size": 8}, 24, "Glm4vVisionModel"),
    "video_llama_3": ({}, 12, "VideoLlama3VisionModel"),
}


@pytest.fixture(autouse=True)
def _exact_convolutions(monkeypatch):
    """cuDNN would round the gradient of the patch embedding to TF32."""
    monkeypatch.setattr(torch.backends.cudnn, "enabled", False)


def make_towers(family):
    config = tiny_config(family, vision_config={"patch_size": 2, **TOWERS[family][0]}).vision_config
    tower = getattr(importlib.import_module(f"transformers.models.{family}.modeling_{family}"), TOWERS[family][2])
    eager, ours = (
        tower._from_config(copy.deepcopy(config), attn_implementation=name) for name in ("eager", "gemsattn")
    )
    ours.load_state_dict(eager.state_dict())
    return eager.to(DEVICE), ours.to(DEVICE)


def encode(tower, family, **keywords):
    merging = [torch.tensor([2, 2, 2], device=DEVICE)] if family == "video_llama_3" else []
    pixels = screen.noise(PATCHES[-1], TOWERS[family][1])
    return tower(pixels, torch.tensor(GRIDS, device=DEVICE), *merging, **keywords).last_hidden_state


def results(tower, family):
    return with_gradients(tower, encode(tower, family))


@pytest.mark.parametrize("family", TOWERS)
def test_a_layer_makes_one_packed_call(calls, family):
    eager, ours = make_towers(family)
    assert_all_agree(results(ours, family), results(eager, family))
    assert_ran(2, 2)
    first = [0, 16, 24, 28, 32] if family == "qwen2_5_vl" else PATCHES
    assert [call["cu_seqlens_q"].tolist() for call in calls] == [first, PATCHES]
    assert [call["max_seqlen_q"] for call in calls] == [first[1], PATCHES[1]]


@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated")
def test_a_checkpoint_packs_them_again():
    eager, ours = make_towers("qwen2_5_vl")
    ours.gradient_checkpointing_enable()
    assert_all_agree(results(ours.train(), "qwen2_5_vl"), results(eager, "qwen2_5_vl"))
    assert_ran(4, 2)


@since_5_27
@torch.inference_mode()
def test_boundaries_may_be_refilled_between_passes(calls):
    eager, ours = make_towers("glm4v")
    starts = torch.tensor([0, 12, 24, 32], dtype=torch.int32, device=DEVICE)
    encode(ours, "glm4v", cu_seqlens=starts)
    starts.copy_(torch.tensor(PATCHES))
    assert agrees(encode(ours, "glm4v", cu_seqlens=starts), encode(eager, "glm4v"))
    assert [call["max_seqlen_q"] for call in calls] == [12, 12, 24, 24]
    assert_ran(4)


@torch.no_grad()
def test_a_tower_follows_a_switch_of_attention():
    tower, _ = make_towers("qwen2_5_vl")
    expected = encode(tower, "qwen2_5_vl")
    assert_ran(0)
    tower.set_attn_implementation("gemsattn")
    assert agrees(encode(tower, "qwen2_5_vl", **screen.boundaries()), expected)  # the text's are not the tower's
    assert_ran(2)
