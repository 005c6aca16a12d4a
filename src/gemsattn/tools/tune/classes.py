"""Classes of call: the `when` of a rule, with the calls that are timed in its name."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from ...core.params import DECODING
from ...core.spec import FEATURES
from ...runtime.device import Device
from ...runtime.rules import PASSES, Rule
from .cases import Case

# These change the work so much that tiles found without them say little.
_DISTINCT = ("mask", "bias", "dropout", "packed", "cache", "float8_keys", "split", "deterministic")
_TOKENS = 16384
_LENGTHS = {"plain": (1024, 4096, 16384), "causal": (1024, 4096, 16384), "mask": (1024, 4096), "bias": (512, 2048)}
_MASK_AXES = {"mask": ("batch", "queries"), "bias": ("heads", "queries")}
# Batch and keys. The first two are bound by latency. Powers of two alone would fill most GPUs evenly, however split.
_DECODING_SHAPES = ((1, 2048), (8, 512), (1, 32768), (5, 4096), (20, 4096), (40, 2048), (64, 1024))
_GROUP = 4
_MOST_PROBES = 4


@dataclass(frozen=True, eq=False)
class CallClass:
    kind: str  # "causal"
    region: Rule  # without tiles
    probes: tuple[Case, ...]  # from the least work

    @property
    def direction(self) -> str:
        return self.probes[0].direction

    @property
    def axis(self) -> str:
        """The range along which the class may be cut into several rules. Recorded decoding differs in its keys."""
        if not self.probes[0].is_decoding:
            return "queries"
        return "keys" if "keys" in self.region.ranges else "tiles_per_sm"

    def __str__(self) -> str:
        first = self.probes[0]
        dims = f"{first.head_dim}" + f"/{first.value_dim}" * (first.value_dim != first.head_dim)
        return f"{first.direction} {first.dtype} dim {dims} {self.kind}".replace("_", " ")


def _call_class(
    kind: str, probes: Sequence[Case], required: Sequence[str], decided: Sequence[str], **ranges: tuple[int, int | None]
) -> CallClass:
    """Those of the `decided` features that are not required are excluded."""
    excluded = tuple(name for name in FEATURES if name in decided and name not in required)
    region = Rule("tuned", None, (probes[0].direction,), (probes[0].dtype,), tuple(required), excluded, ranges)
    return CallClass(kind, region, tuple(sorted(probes, key=lambda case: case.scores)))


def _sized_for(device: Device, case: Case) -> Case:
    """The interpreter gets the least work that still falls into the class."""
    if device.target is not None:
        return case
    length = 65 + case.keys // 512
    return case.resized(1, 1, 1 if case.is_decoding else length, length)


def _variations(kind: str, case: Case, device: Device) -> Iterator[Case]:
    """Calls of the same class that want other tiles."""
    if (kind, case.direction, case.keys) == ("causal", "backward", 4096):
        # Just over one wave of 128-key tiles, the worst case, shows how far groups should be split.
        heads = device.multiprocessors // (case.keys // 128) + 1
        yield replace(case, batch=1, heads=heads * _GROUP, key_heads=heads, features=("causal", "grouped"))
    if (kind, case.keys) == ("mask", 4096):
        yield replace(case, mask_axes=("batch",))  # padding alone leaves most tiles full
    if (kind, case.keys) == ("bias", 2048) and case.direction != "bias_gradient":
        yield replace(case, mask_axes=_MASK_AXES["mask"])  # a mask, as `torch.compile` passes it


def _long_probes(kind: str, model: Case, device: Device) -> Iterator[Case]:
    model = replace(model, features=() if kind == "plain" else (kind,), mask_axes=_MASK_AXES.get(kind, ()))
    for length in _LENGTHS[kind]:
        if length < _TOKENS or model.dtype != "float32":
            yield (case := replace(model, batch=_TOKENS // length, queries=length, keys=length))
            yield from _variations(kind, case, device)


def _classes_for(model: Case, dims: tuple[int, int], device: Device) -> Iterator[CallClass]:
    for kind in ("bias",) if model.direction == "bias_gradient" else _LENGTHS:
        probes = [_sized_for(device, case) for case in _long_probes(kind, model, device)]
        probes = [case for case in probes if case.query(device).tiles_per_sm]
        decided = _DISTINCT if kind in _DISTINCT else ("causal", *_DISTINCT)
        # Calls that cannot fill the device, or are far shorter than any that is timed, are left to other rules.
        shortest = min(case.queries for case in probes) // 2
        ranges = {"head_dim": dims, "queries": (shortest, None), "tiles_per_sm": (1, None)}
        yield _call_class(kind, probes, () if kind == "plain" else (kind,), decided, **ranges)
    if model.direction == "forward":
        key_heads = max(1, model.heads // 2)
        grouped = replace(model, heads=key_heads * _GROUP, key_heads=key_heads, queries=1, features=("grouped",))
        probes = [_sized_for(device, replace(grouped, batch=batch, keys=keys)) for batch, keys in _DECODING_SHAPES]
        few = (1, DECODING)
        yield _call_class("decoding", probes, (), _DISTINCT, head_dim=dims, queries=few, group_rows=few)


def standard(directions: Sequence[str], dtypes: Sequence[str], dims: Sequence[int], device: Device) -> list[CallClass]:
    """A head dim stands for the smaller ones that are padded to the same width, down to the next one in `dims`."""
    # The benchmark's 2,048 features a token, or fewer on a smaller GPU.
    width = max(512, min(2048, 16 << round(math.log2(device.multiprocessors))))
    found: list[CallClass] = []
    for dtype in dtypes:
        for dim in sorted(set(dims)):
            narrower = [0 if dim <= 64 else 1 << (dim - 1).bit_length() - 1, *(other for other in dims if other < dim)]
            heads = max(1, width // max(dim, 64))
            for direction in (direction for direction in PASSES if direction in directions):
                model = Case(direction, dtype, 1, heads, heads, 1, 1, dim, dim)
                found += _classes_for(model, (max(narrower) + 1, dim), device)
    return found


def _octaves(lengths: Sequence[int]) -> tuple[int, int]:
    """All that a recorded length stands for."""
    return 1 << min(lengths).bit_length() - 1, (1 << max(lengths).bit_length()) - 1


def _spread(cases: Sequence[Case]) -> list[Case]:
    """The least work, the most, and some between."""
    ranked = sorted(cases, key=lambda case: case.scores)
    return list(dict.fromkeys(ranked[i * (len(ranked) - 1) // (_MOST_PROBES - 1)] for i in range(_MOST_PROBES)))


def of_workload(cases: Sequence[Case]) -> list[CallClass]:
    """One for each pass, dtype, pair of dims and set of features, over the lengths seen. The most work first."""
    groups = defaultdict(list)
    for case in cases:
        dim = max(case.head_dim, case.value_dim)
        groups[case.direction, case.dtype, dim, case.value_dim, case.features, case.is_decoding].append(case)
    found = []
    for (direction, _, dim, dim_v, features, is_decoding), members in groups.items():
        (low, high), keys = _octaves([case.queries for case in members]), _octaves([case.keys for case in members])
        if direction == "forward":
            low, high = (low, min(high, DECODING)) if is_decoding else (max(low, DECODING + 1), high)
        kind = " ".join([*["decoding"] * is_decoding, *features]) or "plain"
        ranges = {"head_dim": (dim, dim), "value_dim": (dim_v, dim_v), "queries": (low, high), "keys": keys}
        found.append(_call_class(kind, _spread(members), features, FEATURES, **ranges))
    return sorted(found, key=lambda found: -found.probes[-1].scores)
