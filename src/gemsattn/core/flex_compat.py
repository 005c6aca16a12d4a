"""What we take from PyTorch for FlexAttention, private names included. Each is looked up when it is used."""

import types
from collections.abc import Callable
from pkgutil import resolve_name
from typing import Any, TypeVar

import torch

_Function = TypeVar("_Function", bound=Callable[..., Any])


def flex_module() -> Any:
    """Returns PyTorch's module, whose import takes half a second. Dynamo traces a statement, but not `importlib`."""
    import torch.nn.attention.flex_attention as module

    return module


def run_while_tracing(function: _Function) -> _Function:
    """Does what `torch.compiler.assume_constant_result` does, without importing Dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@run_while_tracing
def dynamo_inverts_objects() -> bool:
    """Says whether Dynamo can trace `~` on an object of a user's class, as that of torch 2.11 cannot."""
    return hasattr(resolve_name("torch._dynamo.variables:UserDefinedObjectVariable"), "nb_invert_impl")


def with_side_effects(function: Callable[..., Any], *args: Any) -> Any:
    """Calls a function under Dynamo, and lets it enter a mode even inside a checkpoint or `torch.cond`."""
    return torch._dynamo.utils._disable_side_effect_safety_checks_for_current_subtracer(function, *args)


def in_compiled_function() -> bool:
    """Says whether Dynamo is tracing this code, or has left it to Python at a graph break."""
    return torch.compiler.is_dynamo_compiling() or torch._C._dynamo.eval_frame.get_eval_frame_callback() is not None


def copy_of(function: Any) -> Any:
    """Returns a function that does the same, whatever becomes of the original's code."""
    copy = types.FunctionType(
        function.__code__, function.__globals__, None, function.__defaults__, function.__closure__
    )
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy
