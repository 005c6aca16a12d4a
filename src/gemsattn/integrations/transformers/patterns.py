"""Finds out what one of transformers' mask functions means, by calling it on symbols in place of indices.

The symbols know only the arithmetic of bands and of packing. Any other operation raises, so a pattern that comes out
holds for all indices. Unlike a look into the function's closure, this can be traced by `torch.compile`.
"""

from collections.abc import Callable
from typing import Any, NoReturn

from torch import Tensor
from torch.overrides import TorchFunctionMode


class _Symbol:
    """Refuses what every Python object would answer, since those answers say nothing about an index."""

    def __bool__(self) -> NoReturn:
        raise TypeError("a symbol has no truth value")

    def __eq__(self, other: object) -> Any:
        raise TypeError("these symbols cannot be compared")


class _Batch(_Symbol):
    pass


class Pattern(_Symbol):
    """A query sees the keys of its own segment from `left` before it to `right` after it. None sets no limit."""

    device = None

    def __init__(
        self,
        left: int | None = None,
        right: int | None = None,
        segments: Tensor | None = None,
        counts_position_ids: bool = False,
    ) -> None:
        self.left, self.right, self.segments, self.counts_position_ids = left, right, segments, counts_position_ids

    def to(self, device: None) -> "Pattern":
        return self

    def __and__(self, other: object) -> "Pattern":
        if not isinstance(other, Pattern) or (self.segments is not None and other.segments is not None):
            raise TypeError("these patterns cannot be joined")
        return Pattern(
            _tighter(self.left, other.left),
            _tighter(self.right, other.right),
            other.segments if self.segments is None else self.segments,
            self.counts_position_ids or other.counts_position_ids,
        )


class _Position(_Symbol):
    """Stands for the index of the query or of the key, or for its entry in a `(B, L)` table, minus `back`."""

    def __init__(self, of_query: bool, table: Tensor | None = None, back: int = 0) -> None:
        self.of_query, self.table, self.back = of_query, table, back

    def is_index(self) -> bool:
        return self.table is None and self.back == 0

    def new_ones(self, size: Any, dtype: Any) -> Pattern:
        return Pattern()

    def __sub__(self, other: Any) -> "_Position | _Difference":
        if isinstance(other, int):
            return _Position(self.of_query, self.table, self.back + other)
        _require(_is_key_and_query(other, self) and self.back == other.back)
        return _Difference(self.table is not None, is_absolute=False)

    def __le__(self, query: Any) -> Pattern:
        _require(_is_key_and_query(self, query) and self.back >= query.back)
        return Pattern(right=self.back - query.back, counts_position_ids=self.table is not None)

    def __gt__(self, query: Any) -> Pattern:
        _require(_is_key_and_query(self, query) and query.back > self.back)
        return Pattern(left=query.back - self.back - 1, counts_position_ids=self.table is not None)

    def __ge__(self, bound: Any) -> Pattern:
        _require(isinstance(bound, int) and bound + self.back <= 0)
        return Pattern(counts_position_ids=self.table is not None)

    def __eq__(self, key: Any) -> Any:
        _require(_is_key_and_query(key, self) and self.back == key.back and self.table is not None)
        return Pattern(segments=self.table)


class _Difference(_Symbol):
    """Stands for the query's position minus the key's."""

    def __init__(self, counts_position_ids: bool, is_absolute: bool) -> None:
        self.counts_position_ids, self.is_absolute = counts_position_ids, is_absolute

    def __abs__(self) -> "_Difference":
        return _Difference(self.counts_position_ids, is_absolute=True)

    def __le__(self, reach: Any) -> Pattern:
        _require(isinstance(reach, int) and reach >= 0)
        return Pattern(reach, reach if self.is_absolute else None, counts_position_ids=self.counts_position_ids)


class _TableLookups(TorchFunctionMode):
    """Lets symbols index a tensor. It takes a mode, since Dynamo does not look for overrides inside an index."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> _Position:
        _require(function is Tensor.__getitem__ and isinstance(args[1], tuple) and len(args[1]) == 2)
        table, (batch, token) = args
        _require(isinstance(batch, _Batch) and isinstance(token, _Position) and token.is_index())
        return _Position(token.of_query, table)


def recognise(mask_function: Callable[..., Any]) -> Pattern | None:
    """Returns the function's pattern, or None if it is anything but a band within segments."""
    try:
        with _TableLookups():
            pattern = mask_function(_Batch(), _Symbol(), _Position(of_query=True), _Position(of_query=False))
    except Exception:  # whatever stops it on symbols: a fault of its own shows again on real indices
        return None
    if not isinstance(pattern, Pattern):
        return None
    # transformers starts a segment wherever position ids do not rise by one. Only within one do they count as indices.
    return None if pattern.counts_position_ids and pattern.segments is None else pattern


def _is_key_and_query(key: object, query: object) -> bool:
    if not (isinstance(key, _Position) and isinstance(query, _Position)):
        return False
    return query.of_query and not key.of_query and key.table is query.table


def _require(is_known: bool) -> None:
    if not is_known:
        raise TypeError("neither a band nor packing")


def _tighter(first: int | None, second: int | None) -> int | None:
    if first is None or second is None:
        return second if first is None else first
    return min(first, second)
