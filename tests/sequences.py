"""Calls on packed, cached and paged sequences, with NaN wherever no sequence lies."""

import math
from itertools import accumulate

import torch

from gemsattn.core.params import FwdParams, Scoring, Sequences
from tests.helpers import DEVICE, FULL, HALF, randn, size

HEADS = size(1, 2)
JUNK_PAGE = 2**31 - 1


def ints(values):
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


def garbage(*shape, dtype=HALF):
    return torch.full(shape, math.nan, device=DEVICE).to(dtype)


def random_rows(lengths, heads, dim, dtype=HALF):
    """One `(L, H, D)` tensor for each sequence."""
    return list(randn(sum(lengths), heads, dim, dtype=dtype).split(list(lengths)))


def _room(rows, before, length):
    room = garbage(length, *rows.shape[1:], dtype=rows.dtype)
    room[before : before + len(rows)] = rows
    return room


def _ends(rows, leftpad):
    pads = leftpad or [0] * len(rows)
    return pads, [pad + len(each) for pad, each in zip(pads, rows, strict=True)]


def _optional_ints(values):
    return None if values is None else ints(values)


def dense(rows):
    return torch.stack(rows).transpose(1, 2), None


def packed(rows, before=0, after=0, leftpad=None, spare=0):
    """With rows `before` the first offset and `after` the last, and `spare` ones behind `used` in each sequence."""
    pads, ends = _ends(rows, leftpad)
    rooms = [_room(each, pad, end + spare) for each, pad, end in zip(rows, pads, ends, strict=True)]
    offsets = list(accumulate(map(len, rooms), initial=before))
    tensor = _room(torch.cat(rooms), before, offsets[-1] + after)[None].transpose(1, 2)
    return tensor, Sequences(ints(offsets), max(ends) + spare, ints(ends) if spare else None, _optional_ints(leftpad))


def _entries(rows, leftpad, batch_index, length):
    pads, ends = _ends(rows, leftpad)
    index = batch_index or range(len(rows))
    cache = garbage(max(index) + 1, length, *rows[0].shape[1:], dtype=rows[0].dtype)
    for entry, each, pad, end in zip(index, rows, pads, ends, strict=True):
        cache[entry, pad:end] = each
    return cache, Sequences(used=ints(ends), leftpad=_optional_ints(leftpad), batch_index=_optional_ints(batch_index))


def cached(rows, leftpad=None, batch_index=None, spare=3):
    cache, sequences = _entries(rows, leftpad, batch_index, max(_ends(rows, leftpad)[1]) + spare)
    return cache.transpose(1, 2), sequences


def paged(rows, page_size=16, leftpad=None, batch_index=None, spare=0):
    """Shuffled pages, in one order for k and v. The table holds junk beyond the `spare` rows behind each sequence."""
    ends = _ends(rows, leftpad)[1]
    width = (max(ends) + spare) // page_size + 2
    cache, sequences = _entries(rows, leftpad, batch_index, width * page_size)
    pages = cache.view(-1, page_size, *cache.shape[2:])
    order = torch.randperm(len(pages), generator=torch.Generator().manual_seed(0)).to(DEVICE)
    table = order.argsort().int().view(-1, width)
    for entry, end in zip(batch_index or range(len(rows)), ends, strict=True):
        table[entry, math.ceil((end + spare) / page_size) :] = JUNK_PAGE
    return pages[order].transpose(1, 2), sequences._replace(block_table=table)


def laid_out(rows, keys="packed", masking=FULL, *, queries=None, margins=(0, 0), **options):
    """A call on the rows of q, k and v. Unless told, queries are dense where a cache and their lengths allow it."""
    q_rows, k_rows, v_rows = rows
    if queries is None:
        queries = "dense" if keys != "packed" and len(set(map(len, q_rows))) == 1 else "packed"
    q, query_sequences = dense(q_rows) if queries == "dense" else packed(q_rows, *margins)
    if keys == "packed":
        options |= {"before": margins[1], "after": margins[0]}
    place = {"dense": dense, "packed": packed, "cached": cached, "paged": paged}[keys]
    (k, key_sequences), (v, _) = place(k_rows, **options), place(v_rows, **options)
    return FwdParams(q, k, v, Scoring(q.shape[3] ** -0.5), masking, None, query_sequences, key_sequences)


def make_rows(lens_q, lens_k, *, heads=HEADS, key_heads=1, dim=64, dim_v=None, dtype=HALF, key_dtype=None):
    return [
        random_rows(lens_q, heads, dim, dtype),
        *(random_rows(lens_k, key_heads, width, key_dtype or dtype) for width in (dim, dim_v or dim)),
    ]


def make_call(lens_q, lens_k, keys="packed", masking=FULL, **options):
    """It takes the options of `make_rows` and of `laid_out`."""
    shape = {name: options.pop(name) for name in make_rows.__kwdefaults__ if name in options}
    return laid_out(make_rows(lens_q, lens_k, **shape), keys, masking, **options)


def scored(params, **fields):
    return params._replace(scoring=params.scoring._replace(**fields))


def with_keys(params, **fields):
    return params._replace(key_sequences=params.key_sequences._replace(**fields))


def slopes(*shape):
    return torch.rand(shape, device=DEVICE) / 2


def descales(params):
    return tuple(torch.rand(3, params.batch, params.k.shape[1], device=DEVICE) + 0.5)
