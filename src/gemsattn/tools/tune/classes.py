"""Classes of call: the `when` of a rule, with its probes, the calls that are timed for it."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace

from ...core.params import DECODING
from ...core.spec import FEATURES
from ...core.support import MAX_VALUE_DIM
from ...runtime.device import Device
from ...runtime.tables.schema import PASSES, Rule
from .cases import Case
from .standard import OCTAVES, SIMULATED_TEMPLATES, TEMPLATES, ClassTemplate, DimRange

_ROTARY_DIM = 64  # the columns of a latent key that are not its value
_GROUP = 4
_MOST_PROBES = 4


@dataclass(frozen=True, eq=False)
class CallClass:
    name: str  # "decoding in pages"
    region: Rule  # the `when`, without a config
    probes: tuple[Case, ...]  # in order of rising work
    is_recorded: bool = False  # it overlaps no other class, and may be cut into several rules
    is_portable: bool = False  # only the portable backend is tried

    @property
    def direction(self) -> str:
        return self.probes[0].direction

    @property
    def axis(self) -> str:
        """Names the length in which the probes differ."""
        return "keys" if self.probes[0].is_decoding else "queries"

    def __str__(self) -> str:
        least, most = self.region.ranges["head_dim"]
        dims, dim_v = f"{most}" if least == most else f"{least}-{most}", self.probes[0].value_dim
        dims += f"/{dim_v}" * (self.is_recorded and dim_v != most)
        return f"{self.direction} {'/'.join(self.region.dtypes)} dim {dims} {self.name}".replace("_", " ")


def _by_work(probes: Sequence[Case]) -> tuple[Case, ...]:
    return tuple(sorted(probes, key=lambda case: case.scores))


def _dim_ranges(dims: Sequence[int]) -> list[DimRange]:
    """Returns the range that each head dim stands for: those padded to its width, down to the next one in `dims`."""
    spans = []
    for dim in sorted(set(dims)):
        narrower = [0 if dim <= 64 else 1 << (dim - 1).bit_length() - 1, *(other for other in dims if other < dim)]
        spans.append((max(narrower) + 1, dim))
    return spans


def _within(outer: DimRange, spans: Sequence[DimRange]) -> list[DimRange]:
    clipped = [(max(least, outer[0]), min(most, outer[1])) for least, most in spans]
    return [(least, most) for least, most in clipped if least <= most]


def _sized_for(device: Device, case: Case) -> Case:
    """Fits a probe to the device.

    One without heads gets 2,048 features a token, or fewer on a small GPU. The interpreter gets little work.
    """
    width = max(512, min(2048, 16 << round(math.log2(device.multiprocessors))))
    if not case.heads and "grouped" in case.features:
        # Just over one wave of 128-key tiles, the worst case, shows how far groups should be split.
        key_heads = device.multiprocessors // (case.keys // 128) + 1
        case = replace(case, heads=key_heads * _GROUP, key_heads=key_heads)
    elif not case.heads:
        heads = max(1, width // max(case.head_dim, 64))
        case = replace(case, heads=heads, key_heads=heads)
    if device.target is not None:
        return case
    length = 65 + case.keys // 512
    return case.resized(1, 1, 1 if case.is_decoding else length, length)


def _probes(template: ClassTemplate, region: Rule, dims: Collection[int], device: Device) -> Iterator[Case]:
    """Yields a template's calls at each head dim.

    The dtypes take turns, so that each is checked. Calls with the same features share one, and so a binary.
    """
    (direction,), dtypes = region.directions, list(region.dtypes)
    variants = list(dict.fromkeys(case.features for case in template.calls))
    for shift, dim in enumerate(sorted(dims)):
        widest_value = dim - _ROTARY_DIM if "latent" in region.required else MAX_VALUE_DIM
        dim_v = int(min(dim, widest_value, region.bounds("value_dim").most))
        for number, call in enumerate(template.calls):
            turn = variants.index(call.features) if len(variants) >= len(dtypes) else number
            dtype = dtypes[(turn + shift) % len(dtypes)]
            present = (*call.features, *["float8_keys"] * (dtype == "float8"))
            features = tuple(name for name in FEATURES if name in present)
            case = replace(call, direction=direction, dtype=dtype, head_dim=dim, value_dim=dim_v, features=features)
            yield _sized_for(device, case)


def _regions(
    template: ClassTemplate, direction: str, dtypes: Collection[str], spans: Sequence[DimRange]
) -> Iterator[tuple[Rule, set[int]]]:
    """Yields each `when` of a template that has some of these dtypes and head dims, with the dims to time."""
    if not (own_dtypes := tuple(dtype for dtype in template.dtypes if dtype in dtypes)):
        return
    for whole in template.head_dims:
        pieces = _within(whole, spans)
        for group in [pieces] if pieces == _within(whole, OCTAVES) else [[piece] for piece in pieces]:
            ranges = {"head_dim": (group[0][0], group[-1][1]), **template.ranges}
            region = Rule("tuned", None, (direction,), own_dtypes, template.required, template.excluded, ranges)
            yield region, {most for _, most in group if most <= template.widest} or {group[0][1]}


def standard(
    directions: Collection[str], dtypes: Collection[str], dims: Sequence[int], device: Device, backends: Sequence[str]
) -> list[CallClass]:
    """Returns the classes that cover every call of these passes, dtypes and head dims, in the order of their rules.

    A simulated device has only a few wide ones, for the calls of the Ampere kernels.
    """
    found: list[CallClass] = []
    templates = SIMULATED_TEMPLATES if device.is_simulated else TEMPLATES
    for direction in (direction for direction in PASSES if direction in directions):
        for template in templates.get(direction, ()):
            for region, timed_dims in _regions(template, direction, dtypes, _dim_ranges(dims)):
                # Up to head dim 128 the first choices cover every call, unless they are Gluon kernels.
                if template.is_second_choice and len(backends) == 1 and max(timed_dims) <= 128:
                    continue
                earlier = [] if template.is_second_choice else [calls.region for calls in found]
                keys = {case: case.config_key(device) for case in _probes(template, region, timed_dims, device)}
                if probes := [
                    case
                    for case, key in keys.items()
                    if region.matches(key) and not any(other.matches(key) for other in earlier)
                ]:
                    found.append(CallClass(template.name, region, _by_work(probes), is_portable=template.is_portable))
    return found


def _octaves(lengths: Sequence[int]) -> tuple[int, int]:
    """Widens the recorded lengths to the range between powers of two that they stand for."""
    return 1 << min(lengths).bit_length() - 1, (1 << max(lengths).bit_length()) - 1


def _spread(cases: Sequence[Case]) -> list[Case]:
    """Picks the cases with the least work, the most, and some between."""
    ranked = sorted(cases, key=lambda case: case.scores)
    return list(dict.fromkeys(ranked[i * (len(ranked) - 1) // (_MOST_PROBES - 1)] for i in range(_MOST_PROBES)))


def of_workload(cases: Sequence[Case]) -> list[CallClass]:
    """Returns a class for each pass, dtype, pair of dims and set of features, the one with the most work first."""
    groups = defaultdict(list)
    for case in cases:
        dim = max(case.head_dim, case.value_dim)
        groups[case.direction, case.dtype, dim, case.value_dim, case.features, case.is_decoding].append(case)
    found = []
    for (direction, dtype, dim, dim_v, features, is_decoding), members in groups.items():
        (low, high), keys = _octaves([case.queries for case in members]), _octaves([case.keys for case in members])
        if direction == "forward":
            low, high = (low, min(high, DECODING)) if is_decoding else (max(low, DECODING + 1), high)
        name = " ".join([*["decoding"] * is_decoding, *features]) or "plain"
        ranges = {"head_dim": (dim, dim), "value_dim": (dim_v, dim_v), "queries": (low, high), "keys": keys}
        excluded = tuple(feature for feature in FEATURES if feature not in features)
        region = Rule("tuned", None, (direction,), (dtype,), features, excluded, ranges)
        found.append(CallClass(name, region, _by_work(_spread(members)), is_recorded=True))
    return sorted(found, key=lambda found: -found.probes[-1].scores)
