"""What happens when a model asks for our attention."""

import copy
import inspect

import pytest
import torch
import transformers
from accelerate import hooks

import gemsattn
from tests.integrations import screen
from tests.integrations.tiny_configs import tiny_config
from tests.integrations.tiny_models import agrees


@pytest.mark.parametrize(
    ("family", "instead"), [("git", "eager"), ("gpt_neo", "eager"), ("bark", "eager"), ("sam", "sdpa")]
)
def test_a_family_with_a_table_of_attention_classes_is_refused_by_name(family, instead):
    config = transformers.AutoConfig.for_model(family)
    with torch.device("meta"), pytest.raises(ValueError, match=f'cannot run {family}, .*implementation="{instead}"'):
        transformers.AutoModel.from_config(config, attn_implementation="gemsattn")


def test_such_a_tower_can_be_left_on_sdpa():
    choices = {"text_config": "gemsattn", "vision_config": "sdpa"}
    with torch.device("meta"):
        model = transformers.AutoModel.from_config(tiny_config("deepseek_ocr2"), attn_implementation=choices)
    assert model.config.text_config._attn_implementation == "gemsattn"


def test_methods_are_wrapped_once_and_keep_their_signature():
    model = type(screen.make_pair("decoder", "llama")[1])
    wrapped = model.forward, transformers.PreTrainedModel.get_correct_attn_implementation
    gemsattn.integrations.transformers.register()
    screen.make_pair("decoder", "llama")
    assert (model.forward, transformers.PreTrainedModel.get_correct_attn_implementation) == wrapped
    assert "labels" in inspect.signature(model.forward).parameters  # the Trainer picks its columns by it


@torch.no_grad()
def test_a_model_under_a_device_map_can_be_switched(monkeypatch):
    eager, _ = screen.make_pair("encoder", "distilbert", n_layers=1)
    monkeypatch.setattr(type(eager), "forward", inspect.unwrap(type(eager).forward))
    ours = hooks.add_hook_to_module(copy.deepcopy(eager), hooks.ModelHook())
    ours.set_attn_implementation("gemsattn")
    assert "labels" in inspect.signature(ours.forward).parameters
    assert agrees(screen.packed(ours, False), screen.packed(eager, True))
