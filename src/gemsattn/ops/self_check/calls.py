"""The calls of the self-check. Each compiles its own kernels, so there are few, and each joins several mechanisms."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ...core.params import FLOAT8, Dropout, FwdParams, Masking, Scoring, Sequences

# Enough for the tables to choose three warpgroups, and for each program to cross from one tile into the next.
LENGTH, HEADS = 2101, 16
_CAUSAL = Masking(right=0)
_PAGE = 24


class CheckCall(NamedTuple):
    name: str
    params: FwdParams
    deterministic: bool = False


def _dense(where: torch.device, dtype: torch.dtype, q_shape: tuple[int, ...], k_shape: tuple[int, ...]) -> FwdParams:
    q, k, v = (torch.randn(shape, device=where).to(dtype) for shape in (q_shape, k_shape, k_shape))
    return FwdParams(q, k, v, Scoring(q_shape[3] ** -0.5), _CAUSAL)


def _mixed_mask(where: torch.device, len_q: int, len_k: int) -> Tensor:
    """Returns a mask with full, empty and partial blocks."""
    visible = torch.rand(1, 1, len_q, len_k, device=where) < 0.7
    visible[..., : len_k // 4] = True
    visible[..., len_k // 4 : len_k // 2] = False
    return visible


def _masked(where: torch.device, length: int, heads: int) -> FwdParams:
    params = _dense(where, torch.bfloat16, (2, heads, length, 64), (2, heads // 2, length + 6, 64))
    return params.with_dense_mask(_mixed_mask(where, length, length + 6))


def _biased(where: torch.device, length: int, heads: int) -> FwdParams:
    params = _dense(where, torch.float16, (1, heads, length, 128), (1, heads, length - 6, 128))
    visible = _mixed_mask(where, length, length - 6)
    bias = torch.randn_like(visible, dtype=torch.float16).masked_fill(~visible, -math.inf)
    dropout = Dropout(0.2, torch.tensor(0x1234_5678_9ABC_DEF0, device=where))
    return params.with_dense_mask(bias)._replace(masking=Masking(), dropout=dropout)


def _packed(where: torch.device, length: int, heads: int) -> FwdParams:
    offsets = list(itertools.accumulate((length // 3, 0, 1, length), initial=0))
    sequences = Sequences(torch.tensor(offsets, dtype=torch.int32, device=where), length)
    shape = (1, heads, offsets[-1], 104)  # TMA pads it to 128
    params = _dense(where, torch.bfloat16, shape, shape)
    scoring = params.scoring._replace(softcap=5.0, alibi_slopes=torch.rand(heads, device=where) / length)
    return FwdParams(params.q, params.k, params.v, scoring, Masking(length // 4, 0), None, sequences, sequences)


def _paged(where: torch.device, length: int, heads: int) -> FwdParams:
    pages = -(-length // _PAGE)
    params = _dense(where, torch.bfloat16, (2, heads, length // 2, 64), (2 * pages, heads // 2, _PAGE, 64))
    table = torch.randperm(2 * pages, dtype=torch.int32, device=where).view(2, pages)
    used = torch.tensor([length, length // 3], dtype=torch.int32, device=where)  # some queries see no key
    return params._replace(key_sequences=Sequences(used=used, block_table=table))


def _latent(where: torch.device, length: int, heads: int) -> FwdParams:
    """Returns a skewed decoding. Pages of a block and a half are loaded now by TMA, and now row by row."""
    pages = -(-length // 96)
    q, k, *_ = _dense(where, torch.bfloat16, (3, heads, 3, 576), (3 * pages, 1, 96, 576))
    table = torch.randperm(3 * pages, dtype=torch.int32, device=where).view(3, pages)
    used = torch.tensor([length // 9, length, 2], dtype=torch.int32, device=where)
    keys = Sequences(used=used, block_table=table)
    return FwdParams(q, k, k[..., :512], Scoring(576**-0.5), _CAUSAL, key_sequences=keys)


def _float8(where: torch.device, length: int, heads: int) -> FwdParams:
    params = _dense(where, FLOAT8, (1, heads, length, 128), (1, heads // 2, length, 128))
    descales = tuple(0.5 + torch.rand(1, heads // 2, device=where) / 2 for _ in "qkv")
    return params._replace(scoring=params.scoring._replace(descales=descales))


def check_calls(backend: str, where: torch.device, length: int = LENGTH, heads: int = HEADS) -> Iterator[CheckCall]:
    """Yields the calls on which a Gluon backend is compared with the portable one."""
    is_hopper = backend == "hopper"  # the Ampere kernels take no fp8, and have no deterministic backward
    yield CheckCall("a causal call with a mask", _masked(where, length, heads))
    yield CheckCall("a call with a bias and dropout", _biased(where, length, heads))
    yield CheckCall("a packed call with a window, a soft cap and ALiBi", _packed(where, length, heads))
    yield CheckCall("a paged call", _paged(where, length, heads))
    if is_hopper:
        yield CheckCall("an fp8 call", _float8(where, length, heads))
    wide, trimmed = ((1, heads, length, dim) for dim in (256, 80))
    yield CheckCall("a call with wide heads", _dense(where, torch.bfloat16, wide, wide))
    name = "a deterministic call" if is_hopper else "a call with head dim 80"
    yield CheckCall(name, _dense(where, torch.float16, trimmed, trimmed), deterministic=is_hopper)
    if is_hopper:
        yield CheckCall("a decoding with latent attention", _latent(where, length, heads))
