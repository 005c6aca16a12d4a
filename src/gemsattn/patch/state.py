"""The process-wide switch. It is one immutable value, so that a call in any thread reads it whole."""

from typing import NamedTuple


class State(NamedTuple):
    enabled: bool = False
    strict: bool = False
    invariant: bool = False  # `batch_invariant` is on, which also makes the hooks strict


current = State()
