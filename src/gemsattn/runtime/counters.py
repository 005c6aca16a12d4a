"""Counting calls by name, at the cost of one addition."""


class Tally:
    """Python changes threads only at calls and jumps, so `count += 1` needs no lock."""

    __slots__ = ("count",)

    def __init__(self) -> None:
        self.count = 0


class Tallies:
    """Whoever counts often keeps its tally, which outlives `reset`."""

    def __init__(self) -> None:
        self._by_name: dict[str, Tally] = {}

    def of(self, name: str) -> Tally:
        return self._by_name.get(name) or self._by_name.setdefault(name, Tally())

    def counts(self) -> dict[str, int]:
        return {name: tally.count for name, tally in self._by_name.copy().items() if tally.count}

    def reset(self) -> None:
        for tally in self._by_name.copy().values():
            tally.count = 0
