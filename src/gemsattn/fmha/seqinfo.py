"""Where a mask's sequences lie along a tensor's rows. The attributes have xformers' names, as programs read them."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..api import checks

Device = torch.device | str


def at_least(name: str, value: object, minimum: int) -> int:
    number = checks.integer(name, value)
    if number < minimum:
        raise ValueError(f"{name} must be {minimum} or more, got {number}")
    return number


def checked_lengths(
    name: str, values: Iterable[int], count: int | None = None, capacity: int | None = None
) -> list[int]:
    """Returns the values as a list, after checking that there are `count` of them, each from 0 to `capacity`."""
    if isinstance(values, Tensor) or not isinstance(values, Iterable):  # a tensor would have to be read on the host
        raise TypeError(f"{name} must be a list of integers, got {type(values).__name__}")
    lengths = [at_least(f"each entry of {name}", value, 0) for value in values]
    if count is not None and len(lengths) != count:
        raise ValueError(f"{name} has {len(lengths)} entries; it must have {count}")
    if capacity is not None and _extremes(lengths)[0] > capacity:
        raise ValueError(f"{name} has the entry {max(lengths)}, but there is room for {capacity}")
    return lengths


def _on_device(values: list[int], device: Device | None) -> Tensor:
    if device is None:
        device = (torch.accelerator.is_available() and torch.accelerator.current_accelerator()) or "cpu"
    return torch.tensor(values, dtype=torch.int32, device="cpu").to(device, non_blocking=True)


@dataclass(eq=False)
class PackedRows:
    """Sequence b has the rows from `seqstart[b]` to `seqstart[b + 1]`. A name that ends in `_py` is a host copy."""

    seqstart: Tensor
    max_seqlen: int
    min_seqlen: int
    seqstart_py: list[int]

    @property
    def count(self) -> int:
        return len(self.seqstart_py) - 1

    def to(self, device: Device) -> "PackedRows":
        return replace(self, seqstart=self.seqstart.to(device))

    def intervals(self) -> Iterator[tuple[int, int]]:
        return itertools.pairwise(self.seqstart_py)

    def from_seqlens_inplace(self, seqlens: Iterable[int]) -> None:
        """Writes new lengths in place for a captured CUDA graph, which has fixed their number and their maximum."""
        new = packed_rows("seqlens", checked_lengths("seqlens", seqlens, self.count, self.max_seqlen), "cpu")
        self.seqstart_py[:], self.min_seqlen = new.seqstart_py, new.min_seqlen
        self.seqstart.copy_(new.seqstart, non_blocking=True)

    def split(self, x: Tensor, batch_sizes: Sequence[int] | None = None) -> list[Tensor]:
        """Splits `(1, total, ...)` into batches of `batch_sizes` equally long sequences each, by default of one."""
        starts = self.seqstart_py
        if x.shape[:2] != (1, starts[-1]):
            raise ValueError(f"the tensor to split has shape {tuple(x.shape)}; it must be (1, {starts[-1]}, ...)")
        firsts = [0, *itertools.accumulate([1] * self.count if batch_sizes is None else batch_sizes)]
        bounds = list(itertools.pairwise(firsts))
        parts = x[0].split([starts[stop] - starts[first] for first, stop in bounds])
        return [
            part.unflatten(0, (stop - first, len(part) // max(stop - first, 1)))
            for part, (first, stop) in zip(parts, bounds, strict=True)
        ]


@dataclass(eq=False)
class CachedRows:
    """Sequence b has `seqlen[b]` rows from `seqstart[b]`. Gappy keys in pages differ: there `seqlen[b]` is the end."""

    seqstart: Tensor
    max_seqlen: int
    min_seqlen: int
    seqstart_py: list[int]
    seqlen: Tensor
    seqlen_py: list[int]
    padding: int | None = None  # the capacity of each sequence, unless the keys are gappy

    def to(self, device: Device) -> "CachedRows":
        return replace(self, seqstart=self.seqstart.to(device), seqlen=self.seqlen.to(device))

    def intervals(self) -> Iterator[tuple[int, int]]:
        return ((start, start + length) for start, length in zip(self.seqstart_py, self.seqlen_py, strict=False))

    def from_seqlens_padded_inplace(self, seqlens: Iterable[int]) -> None:
        """Writes new lengths in place for a captured CUDA graph, which has fixed their number and the padding."""
        lengths = checked_lengths("seqlens", seqlens, len(self.seqlen_py), self.padding)
        self.seqlen_py[:] = lengths
        self.max_seqlen, self.min_seqlen = _extremes(lengths)
        self.seqlen.copy_(_on_device(lengths, "cpu"), non_blocking=True)


def _extremes(lengths: list[int]) -> tuple[int, int]:
    # Dynamo cannot trace a `default` beside symbolic lengths.
    return (max(lengths), min(lengths)) if lengths else (0, 0)


def packed_rows(name: str, seqlens: Iterable[int], device: Device | None, count: int | None = None) -> PackedRows:
    lengths = checked_lengths(name, seqlens, count)
    starts = [0, *itertools.accumulate(lengths)]
    return PackedRows(_on_device(starts, device), *_extremes(lengths), starts)


def _cached_rows(starts: list[int], lengths: list[int], queries: PackedRows, padding: int | None = None) -> CachedRows:
    seqstart, seqlen = (_on_device(values, queries.seqstart.device) for values in (starts, lengths))
    return CachedRows(seqstart, *_extremes(lengths), starts, seqlen, lengths, padding)


def padded_rows(
    q_seqlen: Iterable[int], kv_padding: int, kv_seqlen: Iterable[int], device: Device | None
) -> tuple[PackedRows, CachedRows]:
    """Returns the rows of packed queries, and of keys that are padded to `kv_padding` in each sequence."""
    queries, padding = packed_rows("q_seqlen", q_seqlen, device), at_least("kv_padding", kv_padding, 0)
    lengths = checked_lengths("kv_seqlen", kv_seqlen, queries.count, padding)
    return queries, _cached_rows([b * padding for b in range(queries.count + 1)], lengths, queries, padding)


def gappy_rows(
    q_seqlen: Iterable[int], kv_seqstarts: Iterable[int], kv_seqlen: Iterable[int], device: Device | None
) -> tuple[PackedRows, CachedRows]:
    """Returns the rows of packed queries and of gappy keys. The starts have one more entry: the number of all keys."""
    queries = packed_rows("q_seqlen", q_seqlen, device)
    starts = checked_lengths("kv_seqstarts", kv_seqstarts, queries.count + 1)
    keys = _cached_rows(starts, checked_lengths("kv_seqlen", kv_seqlen, queries.count), queries)
    checked_lengths("kv_seqstarts + kv_seqlen", [end for _, end in keys.intervals()], capacity=starts[-1])
    return queries, keys


def relative_to_pages(keys: CachedRows, capacity: int, spacing: int = 0) -> CachedRows:
    """Returns gappy keys counted from the first page of their own sequence, which began at row `b * spacing`."""
    starts = [start - b * spacing for b, (start, _) in enumerate(keys.intervals())]
    starts = checked_lengths("the keys' starts in their pages", starts)
    ends = [start + length for start, length in zip(starts, keys.seqlen_py, strict=True)]
    ends = checked_lengths("the keys' ends in their pages", ends, capacity=capacity)
    # From the tensors and not from the host's copies, which a program may have left out of date.
    seqstart = keys.seqstart - spacing * torch.arange(len(starts) + 1, dtype=torch.int32, device=keys.seqstart.device)
    seqlen = seqstart[:-1] + keys.seqlen
    return replace(keys, seqstart=seqstart, seqstart_py=[*starts, -1], seqlen=seqlen, seqlen_py=ends)
