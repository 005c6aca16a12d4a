"""`GEMSATTN_CHECK=1`: read offsets, lengths and page numbers on the host, and name what would give NaN."""

import itertools
import os
from collections.abc import Iterator

from torch import Tensor

from ..core.params import FwdParams, Sequences
from ..core.support import Names
from ..core.torch_compat import is_capturing
from .flat_call import FlatCall, unflatten


def is_checking() -> bool:
    return os.environ.get("GEMSATTN_CHECK", "0") not in ("", "0")


def validate(params: FwdParams, names: Names, rotary_cos: Tensor | None = None, q_per_token: bool = False) -> None:
    """Raises for malformed offsets, lengths or page numbers, if checking is on.

    It takes a call that `support` has accepted, before anything is appended.
    """
    keys = params.key_sequences
    if keys is not None and is_checking() and not is_capturing(params.q):
        for fault in _faults(params, keys, names, rotary_cos, q_per_token):
            raise ValueError(fault)


def validate_flat(call: FlatCall) -> None:
    if not call.dense_keys and is_checking():
        validate(unflatten(call), call.names)


def _values(tensor: Tensor | None, default: list[int]) -> list[int]:
    return default if tensor is None else tensor.tolist()


def _spans(offsets: Tensor) -> list[int]:
    return [end - start for start, end in itertools.pairwise(offsets.tolist())]


def _offset_faults(name: str, offsets: Tensor, holder: str, rows: int | None) -> Iterator[str]:
    values = offsets.tolist()
    for index, value in enumerate(values):
        if value < 0:
            yield f"{name}[{index}] is {value}; offsets cannot be negative"
        if index and value < values[index - 1]:
            yield f"{name}[{index}] is {value}, less than the {values[index - 1]} before it"
        if rows is not None and value > rows:
            yield f"{name}[{index}] is {value}, beyond the {rows} rows of {holder}"


def _maximum_faults(name: str, maximum: int | None, lengths: list[int]) -> Iterator[str]:
    for index, length in enumerate(lengths):
        if maximum is not None and length > maximum:
            yield f"{name} is {maximum}, but sequence {index} has length {length}"


def _entry_faults(name: str, entries: dict[int, int], count: int, is_written: bool) -> Iterator[str]:
    first_use: dict[int, int] = {}
    for index, entry in entries.items():
        if not 0 <= entry < count:
            yield f"{name}[{index}] is {entry}; it must be from 0 to {count - 1}"
        if is_written and first_use.setdefault(entry, index) != index:
            yield f"{name}[{index}] is {entry}, as is {name}[{first_use[entry]}]; both would append to that entry"


def _page_faults(name: str, table: Tensor, entries: list[int], needed: list[range], pool: Tensor) -> Iterator[str]:
    rows, pages, page_size = table.tolist(), pool.shape[0], pool.shape[2]
    for entry, keys in zip(entries, needed, strict=True):
        for column in range(keys[0] // page_size, keys[-1] // page_size + 1) if keys else ():
            if not 0 <= (page := rows[entry][column]) < pages:
                yield f"{name}[{entry}, {column}] is {page}; it must be from 0 to {pages - 1}"


def _keys_needed(params: FwdParams, start: int, length: int, appended: int, len_q: int) -> range:
    """Returns the rows of a sequence's storage that are read or written."""
    left, right, top_left = params.masking.left, params.masking.right, params.masking.top_left
    end = length + appended
    first = end if len_q == 0 else start if left is None or top_left else max(start, end - len_q - left)
    stop = min(start + len_q + right, end) if top_left and right is not None and not appended else end
    return range(min(first, length), stop)


def _faults(
    params: FwdParams, keys: Sequences, names: Names, rotary_cos: Tensor | None, q_per_token: bool
) -> Iterator[str]:
    """Yields a message for each malformed value. Each step relies on the earlier ones having found nothing."""
    batch, table, queries = params.batch, keys.block_table, params.query_sequences
    appended = keys.appended
    query_lengths = [params.q.shape[2]] * batch
    if queries is not None and queries.offsets is not None:
        yield from _offset_faults(names.query_offsets, queries.offsets, names.q, params.q.shape[2])
        query_lengths = _spans(queries.offsets)
        yield from _maximum_faults(names.max_queries, queries.max_length, query_lengths)

    capacities = spans = [params.key_capacity] * batch
    if keys.offsets is not None and (table is None or keys.used is None):
        yield from _offset_faults(
            names.key_offsets, keys.offsets, names.k, params.key_capacity if table is None else None
        )
        spans = _spans(keys.offsets)
        capacities = spans if table is None else capacities
    used, starts = _values(keys.used, spans), _values(keys.leftpad, [0] * batch)
    for index, (start, length, capacity) in enumerate(zip(starts, used, capacities, strict=True)):
        if keys.used is None and length > capacity:
            given = f"{names.key_offsets}[{index + 1}] gives {length} keys"
            yield f"{given}, but {names.block_table} has room for {capacity}"
        if not 0 <= length <= capacity - appended:
            beside = f", of which {appended} are for the new tokens" if appended else ""
            given = f"{names.used}[{index}] is {length}"
            yield f"{given}; it must be 0 or more, and there is room for {capacity} keys{beside}"
        if length + appended > 0 and not 0 <= start <= length:
            yield f"{names.leftpad}[{index}] is {start}; it must be from 0 to the sequence's end, {length}"
        if rotary_cos is not None:
            last = length + max(appended, query_lengths[index] if q_per_token else 1) - 1
            if last >= (positions := rotary_cos.shape[0]):
                yield f"{names.used}[{index}] is {length}, which needs row {last} of rotary_cos; it has {positions}"
    yield from _maximum_faults(names.max_keys, keys.max_length, [n - m for m, n in zip(starts, used, strict=True)])

    entries = _values(keys.batch_index, list(range(batch)))
    if keys.batch_index is not None:
        busy = {index: entry for index, entry in enumerate(entries) if used[index] + appended > starts[index]}
        yield from _entry_faults(names.batch_index, busy, (params.k if table is None else table).shape[0], appended > 0)
    if table is not None:
        needed = [
            _keys_needed(params, start, length, appended, len_q)
            for start, length, len_q in zip(starts, used, query_lengths, strict=True)
        ]
        yield from _page_faults(names.block_table, table, entries, needed, params.k)
