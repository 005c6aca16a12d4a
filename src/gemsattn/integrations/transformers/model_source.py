"""Reads from a family's source what it does with its mask."""

import functools
import inspect
import re
import sys
from typing import Any

import torch

# A test that goes on to ask for fewer than four dimensions is about the padding mask that the user passed.
_TENSOR_TEST = (
    r"(?:isinstance\(\w*mask\w*, \(?(?:torch\.)?Tensor\b[^)]*\)|is_tensor\(\w*mask\w*\))(?! and \w+\.ndim (?:< 4|== 2))"
)
_POSITION_TABLE = r"self\.(?:embed_positions|position_embeddings?|wpe) = "

# Some families are only a config, and run on the code of another.
_model_modules: dict[str, set[str]] = {}


def note_source_of(model: Any) -> None:
    """Counts the module of the model's class among the source of its config's family."""
    modules = _model_modules.setdefault(type(model.config).__module__, set())
    if type(model).__module__.startswith("transformers.models.") and type(model).__module__ not in modules:
        modules.add(type(model).__module__)
        _search_family.cache_clear()


def needs_tensor_mask(config: object) -> bool:
    """Says whether the model would take a mask that is no tensor for FlexAttention's, and skip its work on it."""
    return config is not None and _family_has(type(config).__module__, _TENSOR_TEST)


def calls_attention_function(config: object) -> bool:
    """Says whether the model's layers call the registered attention. Code of its own may read a mask in any way."""
    return _family_has(type(config).__module__, "ALL_ATTENTION_FUNCTIONS")


def embeds_positions(config: object) -> bool:
    """Says whether the model has absolute positions, so that a document's place in its row matters."""
    # Beside rotary positions, a table belongs to a tower for images or sound.
    return not getattr(config, "rope_parameters", None) and _family_has(type(config).__module__, _POSITION_TABLE)


@torch.compiler.assume_constant_result
def _family_has(config_module: str, pattern: str) -> bool:
    return _search_family(config_module, pattern)


@functools.cache
def _search_family(config_module: str, pattern: str) -> bool:
    """Searches the config's own module, the `modeling_*` modules beside it, and those of its models."""
    siblings = config_module.rpartition(".")[0] + ".modeling_"
    names = [name for name in list(sys.modules) if name == config_module or name.startswith(siblings)]
    return any(re.search(pattern, _source(name)) for name in {*names, *_model_modules.get(config_module, ())})


def _source(name: str) -> str:
    try:
        return inspect.getsource(sys.modules[name])
    except (OSError, TypeError):  # a notebook, or a frozen program
        return ""
