"""Prepares a model for our attention at the moment that it asks for it, when it is built or switched."""

import functools
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any, NoReturn

from transformers import PreTrainedModel

from .model_call import check_calls_of
from .model_source import note_source_of
from .windows import pack_windows_in


def prepare_models_for(implementation: str) -> None:
    """Wraps the method by which every model checks its choice of attention, once."""
    choose = PreTrainedModel.get_correct_attn_implementation
    if not hasattr(choose, "readies_for_gemsattn"):
        PreTrainedModel.get_correct_attn_implementation = _preparing(choose, implementation)


def _preparing(choose: Callable[..., str], implementation: str) -> Callable[..., str]:
    @functools.wraps(choose)
    def choose_and_prepare(model: Any, *args: Any, **kwargs: Any) -> str:
        chosen = choose(model, *args, **kwargs)
        if chosen == implementation:
            note_source_of(model)
            for module in _modules_of(type(model)):
                _refuse_in_class_tables(module, implementation)
                pack_windows_in(module, implementation)
            check_calls_of(model, implementation)
        return chosen

    vars(choose_and_prepare)["readies_for_gemsattn"] = True
    return choose_and_prepare


def _modules_of(model_class: type) -> list[ModuleType]:
    """Returns the modules of transformers' families that define the class or its bases."""
    names = {base.__module__ for base in model_class.__mro__}
    return [sys.modules[name] for name in names if name.startswith("transformers.models.")]


def _refuse_in_class_tables(module: ModuleType, implementation: str) -> None:
    """Gives a reason in place of a KeyError where a family looks its attention class up by the implementation's name.

    The entry raises only when it is used, since the same file may hold other towers that do run on our attention.
    """
    family = module.__name__.split(".")[2]
    for name, table in vars(module).items():
        if name.endswith("_ATTENTION_CLASSES"):
            table.setdefault(implementation, functools.partial(_refuse, family, tuple(table)))


def _refuse(family: str, choices: tuple[str, ...], config: Any, *args: Any, **kwargs: Any) -> NoReturn:
    choice = "sdpa" if "sdpa" in choices else "eager"
    raise ValueError(
        f"gemsattn cannot run {family}, as {type(config).__name__} picks from attention classes of its own: "
        f'use attn_implementation="{choice}". Where it is one tower of a model, choose for each, as in '
        f'attn_implementation={{"text_config": "gemsattn", "vision_config": "{choice}"}}'
    )
