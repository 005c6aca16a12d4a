"""The classes of a whole table, in the order of its rules: a call belongs to the first class that matches it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ...core.params import DECODING
from .cases import Case

DimRange = tuple[int, int]

HALF = ("bfloat16", "float16")
_NARROW, _FLOAT32 = (*HALF, "float8"), ("float32",)
_TO_64, _TO_128, _TO_256, _TO_512, _ = OCTAVES = ((1, 64), (65, 128), (129, 256), (257, 512), (513, 576))
_WIDE = (257, 576)
_BOTH, _JOINED = (_TO_64, _TO_128), ((1, 128),)
_DECODING = {"queries": (1, DECODING)}
_PAGE_SIZE = 16


@dataclass(frozen=True)
class ClassTemplate:
    """Gives a class for each of its ranges of head dims: the rest of its `when`, and the calls that are timed."""

    name: str
    head_dims: Sequence[DimRange]
    calls: Sequence[Case]  # their pass, dtype and head dim are filled in later, and their heads if they have none
    ranges: Mapping[str, tuple[int, int | None]] = field(default_factory=dict)
    required: tuple[str, ...] = ()
    excluded: tuple[str, ...] = ()
    dtypes: Sequence[str] = HALF
    widest: int = 512  # the largest head dim that is timed
    # It serves the calls that an earlier rule's Gluon kernel refuses, or lacks the shared memory for.
    is_second_choice: bool = False
    is_portable: bool = False  # the Gluon kernels are not tried


def _call(batch: int, queries: int, *features: str, keys: int = 0, **fields: Any) -> Case:
    case = Case("", "", batch, 0, 0, queries, keys or queries, 0, 0, features)
    if "mask" in features or "bias" in features:
        case = replace(case, mask_axes=("batch" if "mask" in features else "heads", "queries"))
    if "packed" in features:
        case = replace(case, query_rows=batch * queries // 2, key_rows=batch * queries // 2)
    if "paged" in features:
        case = replace(case, page_size=_PAGE_SIZE, key_rows=batch * case.keys)
    return replace(case, **fields)


def _grouped(batch: int, keys: int, *features: str, queries: int = 1, group: int = 4) -> Case:
    return _call(batch, queries, "grouped", *features, keys=keys, heads=8 * group, key_heads=8)


def _padded(batch: int, length: int, *features: str) -> Case:
    """Returns a call with a padding mask. That leaves most blocks full, where a triangle empties half of them."""
    return _call(batch, length, "mask", *features, mask_axes=("batch",))


def _compiled_mask(batch: int, length: int) -> Case:
    """Returns a call whose mask is a bias, as `torch.compile` passes it."""
    return _call(batch, length, "bias", mask_axes=("batch", "queries"))


_DENSE = (_call(16, 1024), _call(4, 4096, "causal"), _call(16, 1024, "causal"), _call(4, 4096))
_DENSE_FLOAT32 = (_call(8, 1024), _call(4, 2048, "causal"))
_MASKED = (_padded(24, 640), _call(8, 2048, "mask"), _padded(4, 4096))
_BIASED = (_call(32, 512, "bias"), _call(8, 2048, "bias"), _compiled_mask(8, 2048))
_FLOAT32_BIAS = tuple(replace(case, float32_bias=True) for case in _BIASED[1:])
_LITTLE_MASKED = (_padded(2, 512), _padded(12, 100), _call(4, 400, "mask"))
_LITTLE_BIASED = (_call(4, 200, "bias"), _call(8, 512, "bias"), _call(2, 1024, "bias"), _compiled_mask(4, 700))
_MANY_SHORT = (_call(400, 49), _call(200, 64, "causal"), _call(600, 25))
_FEW_TILES = (_call(1, 128, keys=32768, heads=4, key_heads=4), _call(2, 256, keys=8192, heads=8, key_heads=8))
_FEW_QUERIES = (_call(24, 40, keys=1500), _call(48, 64, keys=600))
# Powers of two alone would fill most GPUs evenly, however the keys are split.
_DECODINGS = (_grouped(1, 2048), _grouped(1, 32768), _grouped(5, 4096), _grouped(12, 3000), _grouped(24, 4096))
_PAGED_BATCHES = ((5, 8192), (24, 1024), (60, 4096))  # sequences, and the keys of each
_NARROW_VALUE = {"value_dim": (1, 128)}
_PORTABLE_DECODING = ("mask", "bias", "float8_keys")  # which Hopper's decoding refuses
_NOT_PLAIN = ("mask", "bias", "dropout", "packed", "cache")

_DECODING_TEMPLATES = (
    # All heads share one key, which also holds the value. So a prefill packs them too.
    ClassTemplate(
        "latent attention",
        (_WIDE,),
        [
            _call(batch, 1, "grouped", "cache", "paged", "latent", keys=keys, heads=heads, key_heads=1, page_size=64)
            for batch, keys, heads in ((5, 16384, 128), (100, 2048, 16), (60, 4096, 64))
        ],
        required=("latent",),
        widest=576,
    ),
    ClassTemplate(
        "decoding of groups",
        _JOINED,
        (_grouped(20, 4096, queries=4, group=8), _grouped(3, 16384, queries=8, group=16), _grouped(8, 600, queries=8)),
        {**_DECODING, "group_rows": (17, None)},
        excluded=_PORTABLE_DECODING,
    ),
    ClassTemplate(
        "other decoding of large groups",
        _JOINED,
        (_grouped(16, 4096, "mask", queries=16, group=8), _grouped(3, 16384, "mask", queries=8, group=16)),
        {**_DECODING, "group_rows": (65, None)},
        excluded=("bias",),
        dtypes=_NARROW,
    ),
    ClassTemplate(
        "other decoding of groups",
        _JOINED,
        [_grouped(batch, keys, "mask", queries=8) for batch, keys in ((20, 4096), (3, 16384), (8, 600))],
        {**_DECODING, "group_rows": (17, None)},
        dtypes=_NARROW,
    ),
    # Combining split-KV's results, or building a block mask, costs as much as several hundred keys.
    ClassTemplate(
        "short decoding",
        ((1, 256),),
        (_grouped(1, 600), _grouped(8, 300, "mask"), _grouped(14, 700, "mask")),
        {**_DECODING, "keys": (1, 768), "fill": (0, 400)},
    ),
    # Looking up pages takes a stage of the pipeline.
    ClassTemplate(
        "decoding in pages",
        (_TO_64,),
        [_grouped(batch, keys, "cache", "paged") for batch, keys in _PAGED_BATCHES],
        _DECODING,
        ("paged",),
        dtypes=_NARROW,
    ),
    ClassTemplate(
        "decoding on float8 keys in pages",
        (_TO_128,),
        [_grouped(batch, keys, "cache", "paged", "float8_keys") for batch, keys in _PAGED_BATCHES],
        _DECODING,
        ("paged", "float8_keys"),
        dtypes=_NARROW,
    ),
    ClassTemplate(
        "decoding on float8 keys",
        _JOINED,
        (_grouped(5, 8192, "cache", "float8_keys"), _grouped(60, 4096, "cache", "float8_keys")),
        _DECODING,
        ("float8_keys",),
        dtypes=_NARROW,
    ),
    ClassTemplate(
        "decoding on a cache",
        ((1, 256),),
        (_grouped(5, 8192, "cache", "paged"), _grouped(24, 1024, "cache"), _grouped(60, 4096, "cache", "paged")),
        _DECODING,
        ("cache",),
        _PORTABLE_DECODING,
    ),
    ClassTemplate(
        "decoding of many sequences",
        _BOTH,
        (_grouped(40, 2048), _grouped(60, 4096), _grouped(200, 1024)),
        {**_DECODING, "fill": (201, None)},
        excluded=("mask", "bias"),
    ),
    ClassTemplate("decoding", _BOTH, _DECODINGS, _DECODING),
    ClassTemplate("decoding", (_TO_256, _WIDE), _DECODINGS, _DECODING, dtypes=_NARROW),
    ClassTemplate("decoding", ((1, 256),), _DECODINGS[1:4], _DECODING, dtypes=_FLOAT32, widest=128),
)

_FORWARD_TEMPLATES = (
    # A few more queries still fill a tile only together with their group.
    ClassTemplate(
        "few queries in groups",
        _JOINED,
        (_grouped(8, 8192, "causal", queries=32), _grouped(20, 4096, "causal", queries=48)),
        {"queries": (DECODING + 1, 64), "keys": (2048, None)},
        ("grouped",),
        ("bias", "packed"),
    ),
    ClassTemplate("any", _BOTH, _DENSE, dtypes=("float8",)),
    ClassTemplate(
        "float8 keys",
        _JOINED,
        (_call(4, 2048, "causal", "cache", "float8_keys"), _call(2, 512, "causal", "cache", "float8_keys", keys=8192)),
        required=("float8_keys",),
        dtypes=_NARROW,
        is_second_choice=True,
        is_portable=True,
    ),
    ClassTemplate(
        "few tiles on many keys",
        _JOINED,
        _FEW_TILES,
        {"band": (4096, None), "fill": (0, 33)},
        excluded=("packed", "cache"),
    ),
    # These take under 100 µs, so that launches count for more than a mask's empty blocks.
    ClassTemplate(
        "little work with a mask",
        ((1, 256),),
        _LITTLE_MASKED,
        {"keys": (1, 512), "tiles_per_sm": (0, 3)},
        ("mask",),
    ),
    ClassTemplate(
        "many short sequences",
        ((1, 256),),
        _MANY_SHORT,
        {"queries": (1, 64), "keys": (1, 128), "tiles_per_sm": (4, None)},
        widest=128,
    ),
    ClassTemplate(
        "few queries", (_TO_64,), _FEW_QUERIES, {"queries": (1, 64), "tiles_per_sm": (4, None)}, (), _NOT_PLAIN
    ),
    ClassTemplate("short with a mask", (_TO_64,), (_padded(96, 128), _padded(48, 280)), {"keys": (1, 320)}, ("mask",)),
    ClassTemplate("short with a bias", (_TO_64,), _LITTLE_BIASED, {"keys": (1, 1024), "fill": (0, 1000)}, ("bias",)),
    ClassTemplate(
        "little work with a bias", (_TO_128,), _LITTLE_BIASED, {"keys": (1, 1024), "tiles_per_sm": (0, 3)}, ("bias",)
    ),
    # Cross attention to a prompt wastes least in small blocks of keys.
    *(
        ClassTemplate(
            f"up to {most} keys",
            (_TO_64,),
            (_call(4, 4096, keys=usual), _call(1, 9216, keys=usual)),
            {"queries": (1024, None), "keys": (1, most)},
            excluded=_NOT_PLAIN,
        )
        for most, usual in ((64, 56), (96, 77))
    ),
    ClassTemplate("a narrower value", ((129, 192),), _DENSE, _NARROW_VALUE, excluded=("bias", "cache")),
    ClassTemplate("dense", (_TO_256,), _DENSE, excluded=("mask", "bias", "cache")),
    ClassTemplate(
        "dense",
        (_TO_512,),
        _DENSE[1::2],
        {"value_dim": (257, 512), "fill": (51, None)},
        excluded=("mask", "bias", "cache"),
    ),
    # Copying a cache's rows takes the shared memory that a mask's bits would need.
    ClassTemplate(
        "a cache with a mask",
        (_TO_128,),
        (_call(8, 2048, "mask", "cache"), _call(4, 1024, "mask", "cache", keys=4096)),
        required=("mask", "cache"),
    ),
    # More heads in an L2 section share more of a mask's loads, and long sequences need more waves for that.
    ClassTemplate(
        "long with a mask", (_TO_128,), (_call(2, 8192, "mask"), _padded(2, 8192)), {"queries": (6144, None)}, ("mask",)
    ),
    ClassTemplate(
        "long with a bias",
        (_TO_128,),
        (_compiled_mask(2, 6144), _compiled_mask(2, 8192)),
        {"queries": (6144, None)},
        ("bias",),
    ),
    ClassTemplate("bias", _BOTH, _BIASED, required=("bias",)),
    ClassTemplate("float32 bias", _JOINED, _FLOAT32_BIAS, required=("bias",), is_second_choice=True),
    # A tile visits its own height in keys beyond the window, and whole blocks, so narrow windows want small ones.
    ClassTemplate(
        "narrow window",
        _JOINED,
        (_call(2, 8192, "causal", "window", left=127), _call(8, 2048, "causal", "window", left=64, right=64)),
        {"band": (1, 192)},
        ("window",),
    ),
    # At head dim 64 the softmax is the limit, which taller tiles hide. Dropout needs their registers.
    ClassTemplate(
        "long",
        (_TO_64,),
        (_call(8, 2048, "causal"), _call(4, 4096), _call(2, 8192, "causal"), _padded(4, 4096)),
        {"queries": (1536, None), "band": (1536, None), "tiles_per_sm": (2, None)},
        excluded=("dropout",),
    ),
    # Very long sequences are limited by power, and taller tiles load less.
    ClassTemplate(
        "very long",
        (_TO_128,),
        (_call(1, 16384), _call(1, 16384, "causal")),
        {"queries": (12288, None), "tiles_per_sm": (12, None)},
        excluded=("window", "mask", "dropout", "softcap", "alibi", "packed"),
    ),
    ClassTemplate("mask", _JOINED, (*_MASKED, _call(16, 1024, "mask")), required=("mask",)),
    ClassTemplate("any", _BOTH, (*_DENSE, _call(64, 256))),
    ClassTemplate("portable", ((1, 128), _TO_256, _TO_512), _DENSE[:2], is_second_choice=True, is_portable=True),
    ClassTemplate(
        "few tiles on many keys", _JOINED, _FEW_TILES, {"band": (1025, None), "fill": (0, 50)}, dtypes=_FLOAT32
    ),
    ClassTemplate(
        "little work",
        _JOINED,
        (_padded(4, 100), _call(1, 512, "bias"), _call(2, 200)),
        {"keys": (1, 1024), "tiles_per_sm": (0, 3)},
        dtypes=_FLOAT32,
    ),
    ClassTemplate("any", OCTAVES[:4], _DENSE_FLOAT32, dtypes=_FLOAT32),
)

_DETERMINISTIC = [replace(case, features=(*case.features, "deterministic")) for case in _DENSE]
_BACKWARD_TEMPLATES = (
    # The Hopper backward's float32 dq has 128 rows a head at least, which would dwarf these.
    ClassTemplate(
        "many short sequences", _JOINED, _MANY_SHORT, {"queries": (1, 64), "keys": (1, 511), "tiles_per_sm": (4, None)}
    ),
    ClassTemplate(
        "deterministic and packed",
        (_TO_128,),
        (_call(16, 2000, "causal", "packed", "deterministic"), _call(48, 700, "causal", "packed", "deterministic")),
        required=("packed", "deterministic"),
        excluded=("mask", "bias"),
    ),
    # A deterministic tile waits for the one before it, so tiles of few blocks need more heads in an L2 section.
    ClassTemplate(
        "deterministic", _BOTH, _DETERMINISTIC, required=("deterministic",), excluded=("window", "mask", "bias")
    ),
    ClassTemplate(
        "deterministic and sparse",
        _JOINED,
        (_call(8, 2048, "mask", "deterministic"), _call(2, 8192, "causal", "window", "deterministic", left=1023)),
        required=("deterministic",),
        excluded=("bias",),
    ),
    # Not zeroing dq gains most on few keys. But tiles of few queries would spend their time waiting for the first.
    ClassTemplate(
        "few queries",
        _JOINED,
        _FEW_QUERIES,
        {"queries": (1, 128), "keys": (512, None)},
        excluded=("mask", "bias", "deterministic"),
    ),
    *(
        ClassTemplate(
            "short",
            (head_dims,),
            (_call(64, 256), _call(16, 1024), _call(16, 1024, "causal"), _call(16384 // most, most, "causal")),
            {"keys": (1, most)},
            excluded=("window", "mask", "bias", "packed", "deterministic"),
        )
        for head_dims, most in ((_TO_64, 2048), (_TO_128, 4096))
    ),
    ClassTemplate(
        "short with a bias",
        (_TO_64,),
        (_call(64, 144, "bias"), _call(8, 200, "bias")),
        {"keys": (1, 256)},
        ("bias",),
        ("deterministic",),
    ),
    ClassTemplate("bias", _BOTH, _BIASED, required=("bias",), excluded=("deterministic",)),
    ClassTemplate("float32 bias", (_TO_128,), _FLOAT32_BIAS, {}, ("bias",), ("deterministic",), is_second_choice=True),
    ClassTemplate(
        "packed",
        (_TO_128,),
        (_call(16, 4000, "causal", "packed"), _call(64, 700, "causal", "packed")),
        required=("packed",),
        excluded=("deterministic",),
    ),
    ClassTemplate(
        "any",
        _BOTH,
        (*_MASKED[:2], _call(2, 8192), _call(2, 8192, "causal"), _call(1, 4608, "causal", "grouped")),
        excluded=("deterministic",),
    ),
    ClassTemplate("a narrower value", ((129, 192),), _DENSE, _NARROW_VALUE, excluded=("mask", "bias")),
    ClassTemplate("dense", (_TO_256,), _DENSE, excluded=("mask", "bias")),
    ClassTemplate("portable", _BOTH, _DENSE[:2], is_second_choice=True, is_portable=True),
    ClassTemplate("any", (_TO_256,), _MASKED[:2]),
    ClassTemplate("any", (_TO_512,), _DENSE[:2]),
    ClassTemplate("any", _BOTH, _DENSE_FLOAT32, dtypes=_FLOAT32),
)

TEMPLATES = {
    "forward": (*_DECODING_TEMPLATES, *_FORWARD_TEMPLATES),
    "backward": _BACKWARD_TEMPLATES,
    "bias_gradient": (
        ClassTemplate("any", _JOINED, _BIASED[:2]),
        ClassTemplate("any", _JOINED, _BIASED[:1], dtypes=_FLOAT32),
    ),
}

_UP_TO_256 = OCTAVES[:3]
_PREFILL = {"queries": (DECODING + 1, None)}
_NO_ROOM = ("mask", "bias", "dropout", "score_mod")  # each takes registers, which the largest tiles need
_DROPOUT = (_call(8, 2048, "dropout"), _call(4, 4096, "causal", "dropout"))

# A simulation keeps Hopper's memory and multiprocessors, so narrower classes would be fitted to those. The two passes
# share their calls, so that a forward can be judged together with its backward.
SIMULATED_TEMPLATES = {
    "forward": (
        # PyTorch splits the keys of these, which the Ampere forward cannot.
        ClassTemplate(
            "few tiles on many keys",
            ((1, 256),),
            _FEW_TILES[1:],
            {**_PREFILL, "band": (1025, None), "fill": (0, 75)},
            excluded=(*_NO_ROOM, "packed", "cache"),
        ),
        ClassTemplate("plain", _UP_TO_256, _DENSE, _PREFILL, excluded=_NO_ROOM),
        ClassTemplate("dropout", _UP_TO_256, _DROPOUT, _PREFILL, ("dropout",), ("mask", "bias")),
        ClassTemplate("any", _UP_TO_256, (_MASKED[1], _BIASED[1]), _PREFILL),
    ),
    "backward": (
        ClassTemplate("dropout", _UP_TO_256, _DROPOUT, {}, ("dropout",), ("mask", "bias")),
        ClassTemplate("any", _UP_TO_256, (*_DENSE, _MASKED[1])),
    ),
}
