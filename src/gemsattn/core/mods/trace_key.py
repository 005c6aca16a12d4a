"""The key under which a function's trace is cached: its code, and all that it captures except the data of tensors.

Numbers count by value, so Python may compute with them and branch on them. Tensors count by rank, dtype and device.
"""

import math
from types import FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor

from .bytecode import OP_ATTRIBUTES, reads_of
from .composites import RULES

_CONSTANT_TYPES = frozenset((int, bool, str, type(None), torch.dtype, torch.device))
_MATH_FUNCTIONS = [value for name, value in vars(math).items() if not name.startswith("_")]
_TORCH_OPS = [
    vars(module).get(name) for module in (torch, torch.special, torch.nn.functional) for name in (*RULES, "logsigmoid")
]
_PURE_FUNCTIONS = {
    id(function): function
    for function in (abs, min, max, int, float, bool, len, range, *_MATH_FUNCTIONS, *_TORCH_OPS)
    if callable(function)
}


def extend_key(function: Any, key: list[Any], objects: list[Any]) -> bool:
    """Extends a key by a function, and `objects` by the tensors and functions that it captures.

    Returns false if its result may depend on something that no key can hold, such as an object's attribute.
    """
    reads = reads_of(function.__code__) if type(function) is FunctionType else None
    if reads is None:
        return False
    key.append(reads)
    for variable, attributes in reads.variables:
        try:
            if type(variable) is int:
                value = function.__closure__[variable].cell_contents
            else:
                scope = function.__globals__
                value = scope[variable] if variable in scope else function.__builtins__[variable]
            for name in attributes:
                if type(value) is ModuleType:
                    value = value.__dict__[name]
                elif name not in OP_ATTRIBUTES:
                    return False
        except (KeyError, ValueError):  # it is unbound, which matters only if the function gets there
            return False
        if not _add_value(value, key, objects):
            return False
    if function.__defaults__ is None and function.__kwdefaults__ is None:
        key.append(None)
        return True
    return _add_value((function.__defaults__, *(function.__kwdefaults__ or {}).items()), key, objects)


def _add_value(value: Any, key: list[Any], objects: list[Any]) -> bool:
    kind = type(value)
    if kind is Tensor or kind is torch.nn.Parameter:
        key += Tensor, value.ndim, value.dtype, value.device
    elif kind in _CONSTANT_TYPES:
        key += kind, value
        return True
    elif kind is float:
        key += kind, value.hex()  # 0.0 equals -0.0, and NaN equals nothing
        return True
    elif kind is tuple:
        key += kind, len(value)
        return all(_add_value(each, key, objects) for each in value)
    elif id(value) in _PURE_FUNCTIONS:
        key += callable, value
        return True
    elif kind is not FunctionType:
        return False
    for place, known in enumerate(objects):
        if known is value:  # a graph reads such a tensor from one place, and such a function may be calling itself
            key.append(place)
            return True
    objects.append(value)
    if (own := value.__dict__) and not OP_ATTRIBUTES.isdisjoint(own):
        return False
    return kind is not FunctionType or extend_key(value, key, objects)
