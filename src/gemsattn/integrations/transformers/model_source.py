"""Finds the families whose code asks whether its mask is a tensor, and so must get one."""

import functools
import inspect
import re
import sys

import torch

# A test that goes on to ask for fewer than four dimensions is about the padding mask that the user passed.
_TENSOR_TEST = re.compile(
    r"(?:isinstance\(\w*mask\w*, \(?(?:torch\.)?Tensor\b[^)]*\)|is_tensor\(\w*mask\w*\))(?! and \w+\.ndim (?:< 4|== 2))"
)


def needs_tensor_mask(config: object) -> bool:
    """Tells whether the model would take a mask that is no tensor for FlexAttention's, and skip its work on it."""
    return config is not None and _tests_for_tensor(type(config).__module__)


@torch.compiler.assume_constant_result
def _tests_for_tensor(config_module: str) -> bool:
    return _search_family(config_module)


@functools.cache
def _search_family(config_module: str) -> bool:
    """Searches the config's own module and the `modeling_*` modules beside it."""
    siblings = config_module.rpartition(".")[0] + ".modeling_"
    names = [name for name in list(sys.modules) if name == config_module or name.startswith(siblings)]
    return any(_TENSOR_TEST.search(_source(name)) for name in names)


def _source(name: str) -> str:
    try:
        return inspect.getsource(sys.modules[name])
    except (OSError, TypeError):  # a notebook, or a frozen program
        return ""
