"""What a switch said when a non-reentrant checkpoint first ran a call, for the recomputation to follow."""

import weakref
from collections.abc import Hashable, Iterator
from typing import Any, TypeVar

from .torch_compat import checkpoint_run

_Value = TypeVar("_Value")

# By frame, and then by op.
_first_runs: weakref.WeakKeyDictionary[object, dict[Hashable, list[Any]]] = weakref.WeakKeyDictionary()
_recomputations: weakref.WeakKeyDictionary[object, dict[Hashable, Iterator[Any]]] = weakref.WeakKeyDictionary()
_unbound: weakref.WeakSet[object] = weakref.WeakSet()


def leave_running_checkpoint_unbound() -> None:
    """Exempts a checkpoint inside which the hooks are registered. Its earlier calls were not noted, so none can be."""
    if (run := checkpoint_run()) is not None:
        _unbound.add(run[0])


def of_first_run(op: Hashable, current: _Value, unnoted: _Value) -> _Value:
    """Notes the current value for a call in a non-reentrant checkpoint, and returns it when that call is recomputed.

    Each op has its own list, since a selective checkpoint does not repeat them all.
    """
    if (run := checkpoint_run()) is None or run[0] in _unbound:
        return current
    frame, recomputation = run
    values = _first_runs.setdefault(frame, {}).setdefault(op, [])
    if recomputation is None:
        values.append(current)
        return current
    return next(_recomputations.setdefault(recomputation, {}).setdefault(op, iter(values)), unnoted)
