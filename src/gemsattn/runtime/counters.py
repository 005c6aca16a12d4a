"""Counting calls by name, at the cost of one addition."""


class Counter:
    """Holds one count. Python changes threads only at calls and jumps, so `count += 1` needs no lock."""

    __slots__ = ("count",)

    def __init__(self) -> None:
        self.count = 0


class Counters:
    """Holds counters by name. A hot path may keep its `Counter`, which stays valid after `reset`."""

    def __init__(self) -> None:
        self._by_name: dict[str, Counter] = {}

    def of(self, name: str) -> Counter:
        return self._by_name.get(name) or self._by_name.setdefault(name, Counter())

    def counts(self) -> dict[str, int]:
        return {name: counter.count for name, counter in self._by_name.copy().items() if counter.count}

    def reset(self) -> None:
        for counter in self._by_name.copy().values():
            counter.count = 0
