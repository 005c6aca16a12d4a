"""Counting calls by name, at the cost of one addition."""

from collections.abc import Callable
from typing import Any

Watcher = Callable[[str], None]  # takes the name of a counter that was raised by one


class Counter:
    """Holds one count, which is only ever raised by one or set to zero.

    Python changes threads only at calls and jumps, so `count += 1` needs no lock.
    """

    __slots__ = ("_watcher", "count", "name")
    _watcher: Watcher

    def __init__(self, name: str) -> None:
        self.name, self.count = name, 0

    def watch(self, watcher: Watcher) -> None:
        """Has the watcher called at each count from now on, in place of any earlier one."""
        self._watcher = watcher
        # Hot paths hold on to their counters, so this one changes its class. The others keep a plain slot's speed.
        self.__class__ = _WatchedCounter


class _WatchedCounter(Counter):
    __slots__ = ()

    def __setattr__(self, attribute: str, value: Any) -> None:
        if attribute == "count" and value:
            super().__setattr__("count", self.count + 1)  # another thread may have counted since `value` was computed
            self._watcher(self.name)
        else:
            super().__setattr__(attribute, value)


class Counters:
    """Holds counters by name. A hot path may keep its `Counter`, which stays valid after `reset` and `watch`."""

    def __init__(self) -> None:
        self._by_name: dict[str, Counter] = {}
        self._watcher: Watcher | None = None

    def of(self, name: str) -> Counter:
        return self._by_name.get(name) or self._add(name)

    def _add(self, name: str) -> Counter:
        counter = Counter(name)
        if self._watcher is not None:
            counter.watch(self._watcher)
        return self._by_name.setdefault(name, counter)

    def watch(self, watcher: Watcher) -> None:
        """Has the watcher called at each count of these counters, and of those that are added later."""
        self._watcher = watcher
        for counter in self._by_name.copy().values():
            counter.watch(watcher)

    def counts(self) -> dict[str, int]:
        return {name: counter.count for name, counter in self._by_name.copy().items() if counter.count}

    def reset(self) -> None:
        for counter in self._by_name.copy().values():
            counter.count = 0


handled = Counter("handled")  # the forward calls that came through a hook and ran on our kernels
