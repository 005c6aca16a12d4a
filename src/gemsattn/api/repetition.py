"""The short way for a direct call that has been made before, on tensors of the same layouts."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from ..core.torch_compat import hide_from_dynamo, in_forward_ad, is_autocasting, is_observed
from ..ops.validation import is_checking
from ..runtime.replay import repeat

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")
_repeat = hide_from_dynamo(repeat)


def repeatable(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    @functools.wraps(function)
    def door(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        if is_observed() or in_forward_ad() or is_autocasting() or is_checking():
            return function(*args, **kwargs)
        return _repeat(function, *args, **kwargs)

    return door
