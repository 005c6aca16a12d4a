"""One pass of one call, described by what the host knows of it, and random tensors that fit the description."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ...core.params import DECODING, FLOAT8, Dropout, FwdParams, FwdRefs, Masking, Scoring, Sequences
from ...runtime.device import Device
from ...runtime.tables.key import ConfigKey, config_key_of
from ..bench.rows import unpadded_lengths

MASK_AXES = ("batch", "heads", "queries")
META = torch.device("meta")
_CUDNN_FALSE = -65536.0
_SIZES = ("batch", "heads", "key_heads", "queries", "keys", "left", "right", "query_rows", "key_rows", "page_size")


@dataclass(frozen=True)
class Case:
    """Describes one pass of one call. Workload files store these fields, and docs/tuning.md lists them."""

    direction: str
    dtype: str
    batch: int
    heads: int
    key_heads: int
    queries: int
    keys: int
    head_dim: int
    value_dim: int
    features: tuple[str, ...] = ()
    left: int = 0  # of the window
    right: int = 0  # keys beyond a causal diagonal
    top_left: bool = False
    mask_axes: tuple[str, ...] = ()  # along which a mask or a bias varies, besides the keys
    float32_bias: bool = False
    query_rows: int = 0  # of all packed sequences
    key_rows: int = 0  # of all packed sequences, or of all pages
    page_size: int = 0
    num_splits: int = 0
    # No rule asks for the rest, but each changes a binary.
    cudnn_mask: bool = False  # the bias is a bool mask, in the form that PyTorch gives it for cuDNN
    sinks: str = ""  # their dtype
    segment_ids: str = ""  # likewise
    only_segment_ids: bool = False  # the feature "mask" stands for them alone
    seqused: bool = False  # packed keys have used lengths too
    whole_cache: bool = False  # a cache has none
    leftpad: bool = False
    batch_index: bool = False
    appends: bool = False
    without_descales: tuple[str, ...] = ()

    @property
    def is_decoding(self) -> bool:
        return self.direction == "forward" and self.queries <= DECODING

    @property
    def is_deterministic(self) -> bool:
        return "deterministic" in self.features

    @property
    def scores(self) -> int:
        return self.heads * (self.query_rows or self.batch * self.queries) * self.keys

    def resized(self, batch: int, heads: int, queries: int, keys: int) -> "Case":
        """Returns a case of other sizes that the same binaries run, with about `heads` query heads in whole groups."""
        group = self.heads // self.key_heads
        key_heads = max(1, heads // group)
        return replace(
            self,
            batch=batch,
            heads=key_heads * group,
            key_heads=key_heads,
            queries=queries,
            keys=keys,
            left=min(self.left, keys // 3),
            right=min(self.right, keys // 5),
            query_rows=self.query_rows and queries + (batch - 1) * -(-queries // 2),
            key_rows=self.key_rows and batch * (keys + self.page_size),
        )

    def without_sizes(self) -> "Case":
        """Returns what is equal for the passes that the same binaries can run."""
        return replace(self, **dict.fromkeys(_SIZES, 0), mask_axes=(), num_splits=0)  # type: ignore[arg-type]

    def config_key(self, device: Device) -> ConfigKey:
        return config_key_of(build(self, META), self.direction, self.is_deterministic, device)


def _dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _with_details(case: Case, params: FwdRefs) -> Case:
    scoring, masking, keys = params.scoring, params.masking, params.key_sequences or Sequences()
    usual_descales = "qkv" if case.dtype == "float8" else "kv"
    descales = dict(zip("qkv", scoring.descales or (), strict=False))
    return replace(
        case,
        cudnn_mask=scoring.bias is not None and masking.false_value is not None,
        sinks="" if scoring.sinks is None else _dtype_name(scoring.sinks.dtype),
        segment_ids="" if masking.segment_ids is None else _dtype_name(masking.segment_ids[0].dtype),
        only_segment_ids=masking.segment_ids is not None and masking.mask is None,
        seqused=keys.used is not None and not params.has_cache,
        whole_cache=keys.used is None and params.has_cache,
        leftpad=keys.leftpad is not None,
        batch_index=keys.batch_index is not None,
        appends=keys.appended > 0,
        without_descales=tuple(name for name, given in descales.items() if given is None and name in usual_descales),
    )


def case_of(params: FwdRefs, config_key: ConfigKey) -> Case:
    spec = config_key.spec
    (_, heads, query_rows, dim), (entries, key_heads, key_rows, _) = params.q.shape, params.k.shape
    mask, bias, axes = params.dense_mask, params.scoring.bias, []
    if mask is not None:
        axes = [
            axis for axis, size, step in zip(MASK_AXES, mask.shape, mask.strides, strict=False) if size > 1 and step
        ]
    has_packed_keys = params.has_sequences and not params.has_cache
    case = Case(
        *(spec.direction, spec.dtype, params.batch, heads, key_heads),
        *(max(config_key.queries, 1), max(config_key.keys, 1), dim, params.v.shape[3], spec.features),
        left=min(params.masking.left or 0, config_key.keys),
        right=min(params.masking.right or 0, config_key.keys),
        top_left=params.masking.top_left and not {"causal", "window"}.isdisjoint(spec.features),
        mask_axes=tuple(axes),
        float32_bias=bias is not None and bias.dtype != params.q.dtype,
        query_rows=query_rows * ("packed" in spec.features),
        key_rows=entries * key_rows * (params.is_paged or has_packed_keys),
        page_size=key_rows * params.is_paged,
        num_splits=params.num_splits if spec.direction != "backward" else 0,
    )
    return _with_details(case, params)


def _ints(values: Sequence[int], where: torch.device) -> Tensor:
    return torch.tensor(values, dtype=torch.int32, device=where)


def _packed(rows: int, batch: int, longest: int, where: torch.device) -> tuple[Sequences, int]:
    """Returns packed sequences and their total rows. Offsets are not recorded, so all but the longest are equal."""
    others = min(longest, max(rows - longest, 0) // max(batch - 1, 1))
    offsets = [0, *itertools.accumulate([longest, *[others] * (batch - 1)])]
    return Sequences(_ints(offsets, where), longest), offsets[-1]


def _key_layout(case: Case, where: torch.device) -> tuple[Sequences | None, int, int]:
    """Returns the keys' sequences, the batch entries or pages of k, and the rows of each. A cache is full."""
    if "cache" not in case.features:
        if "packed" not in case.features:
            return None, case.batch, case.keys
        sequences, rows = _packed(case.key_rows, case.batch, case.keys, where)
        return sequences, 1, rows
    used = _ints([case.keys] * case.batch, where)
    if not case.page_size:
        return Sequences(used=used), case.batch, case.keys
    width = -(-case.keys // case.page_size)
    pages = max(1, min(case.batch * width, case.key_rows // case.page_size))
    table = torch.empty((case.batch, width), dtype=torch.int32, device=where)
    if where != META:
        table.copy_(torch.randperm(table.numel()).view_as(table) % pages)
    return Sequences(max_length=case.keys, used=used, block_table=table), pages, case.page_size


def _with_key_details(case: Case, keys: Sequences, where: torch.device) -> Sequences:
    if case.seqused and keys.offsets is not None:
        keys = keys._replace(used=keys.offsets.diff())
    if case.whole_cache:
        has_offsets = case.page_size and "packed" in case.features
        offsets = _ints(range(0, case.keys * case.batch + 1, case.keys), where) if has_offsets else None
        keys = keys._replace(used=None, offsets=offsets)
    leftpad = _ints([0] * case.batch, where) if case.leftpad else None
    return keys._replace(leftpad=leftpad, batch_index=_ints(range(case.batch), where) if case.batch_index else None)


def _segment_ids(case: Case, params: FwdParams, where: torch.device) -> tuple[Tensor, Tensor]:
    """Returns the ids of four documents of equal length, for the queries and for the keys."""
    rows = params.q.shape[2], params.key_capacity
    of_queries, of_keys = (torch.arange(n, device=where)[None] * 4 // n for n in rows)
    return of_queries.to(getattr(torch, case.segment_ids)), of_keys.to(getattr(torch, case.segment_ids))


def _random(shape: Sequence[int], dtype: torch.dtype, where: torch.device) -> Tensor:
    if where == META:
        return torch.empty(shape, dtype=dtype, device=where)
    return torch.randn(shape, dtype=torch.float16 if dtype == FLOAT8 else dtype, device=where).to(dtype)


def _dense_mask(case: Case, is_bias: bool, dtype: torch.dtype, where: torch.device, with_holes: bool) -> Tensor:
    """Returns a mask or a bias with right padding, and a causal triangle if it varies with the queries.

    A bias that all heads share is most often such a mask in additive form. Any other is dense, unless `with_holes`.
    """
    batch, heads, rows = (getattr(case, axis) if axis in case.mask_axes else 1 for axis in MASK_AXES)
    shape = batch, heads, rows, case.keys
    dtype = (torch.float32 if case.float32_bias else dtype) if is_bias else torch.bool
    if where == META or (is_bias and "heads" in case.mask_axes and not with_holes):
        return _random(shape, dtype, where)
    keys, ends = torch.arange(case.keys, device=where), torch.arange(case.keys - rows, case.keys, device=where)
    used = unpadded_lengths(batch + 1, case.keys, where)[1:] if batch > 1 else keys.new_full((1,), case.keys * 7 // 8)
    visible = ((keys < used.clamp(min=1)[:, None, None, None]) & (keys <= ends[:, None])).expand(shape)
    if not is_bias:
        return visible.contiguous()
    values = _random(shape, dtype, where) if with_holes else torch.zeros(shape, dtype=dtype, device=where)
    return values.masked_fill(~visible, -math.inf)


def _scoring(case: Case, where: torch.device) -> Scoring:
    def factors(*shape: int) -> Tensor:
        return torch.full(shape, 0.75, device=where)

    features, descales = case.features, None
    if "float8_keys" in features:
        descale = factors(case.batch, case.key_heads)
        absent = (*case.without_descales, *"q" * (case.dtype != "float8"))
        descales = tuple(None if name in absent else descale for name in "qkv")
    return Scoring(
        case.head_dim**-0.5 * (-1 if "nonpositive_scale" in features else 1),
        descales,
        softcap=30.0 if "softcap" in features else None,
        alibi_slopes=factors(case.heads) / 64 if "alibi" in features else None,
        sinks=factors(case.heads).to(getattr(torch, case.sinks)) if case.sinks else None,
    )


def build(case: Case, where: torch.device, with_holes: bool = False) -> FwdParams:
    """Makes random inputs for a case. They are views of `(B, L, H, D)` tensors, as a model makes them."""
    features, dtype = case.features, FLOAT8 if case.dtype == "float8" else getattr(torch, case.dtype)
    queries, rows = _packed(case.query_rows, case.batch, case.queries, where) if "packed" in features else (None, 0)
    keys, *kv_shape = _key_layout(case, where)
    q = _random((*((1, rows) if rows else (case.batch, case.queries)), case.heads, case.head_dim), dtype, where)
    k, v = (
        _random((*kv_shape, case.key_heads, dim), FLOAT8 if "float8_keys" in features else dtype, where)
        for dim in (case.head_dim, case.value_dim)
    )
    if "latent" in features:
        v = k[..., : case.value_dim]
    left, right = (side if name in features else None for name, side in (("window", case.left), ("causal", case.right)))
    params = FwdParams(
        *(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)),
        _scoring(case, where),
        Masking(left, right, case.top_left, false_value=_CUDNN_FALSE if case.cudnn_mask else None),
        Dropout(0.1, torch.tensor(0x0123_4567_89AB_CDEF, device=where)) if "dropout" in features else None,
        queries,
        keys and _with_key_details(case, keys, where),
        num_splits=case.num_splits,
        is_latent="latent" in features,
    )
    if case.segment_ids:
        params = params._replace(masking=params.masking._replace(segment_ids=_segment_ids(case, params, where)))
    for kind in ("bias",) if case.only_segment_ids else ("mask", "bias"):
        if kind in features:
            params = params.with_dense_mask(_dense_mask(case, kind == "bias", dtype, where, with_holes))
    return params
