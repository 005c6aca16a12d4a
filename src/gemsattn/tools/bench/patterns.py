"""The patterns of the masks. Where there are fewer queries than keys, the queries have the last positions."""

from collections.abc import Callable, Sequence

from torch import Tensor

# Whether a query sees a key, given its sequence's unpadded length and the padded one.
Pattern = Callable[[Tensor, Tensor, Tensor, int], Tensor]


def everything(_query: Tensor, key: Tensor, _used: Tensor, _length: int) -> Tensor:
    return key >= 0


def causal(query: Tensor, key: Tensor, _used: Tensor, _length: int) -> Tensor:
    return key <= query


def left_padded_causal(query: Tensor, key: Tensor, used: Tensor, length: int) -> Tensor:
    return (key <= query) & (key >= length - used)


def right_padded(_query: Tensor, key: Tensor, used: Tensor, _length: int) -> Tensor:
    return key < used


def causal_window(size: int, query: Tensor, key: Tensor, _used: Tensor, _length: int) -> Tensor:
    return (key <= query) & (query - key < size)


def equal_documents(size: int, query: Tensor, key: Tensor, _used: Tensor, _length: int) -> Tensor:
    return (key <= query) & (query // size == key // size)


def documents(starts: Sequence[int], query: Tensor, key: Tensor, _used: Tensor, _length: int) -> Tensor:
    return (key <= query) & (sum(query >= start for start in starts) == sum(key >= start for start in starts))
