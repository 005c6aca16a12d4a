"""Calls of `attention` with the features that hypothesis draws, and with all at once."""

import random

import pytest
import torch
from hypothesis import strategies as st

import gemsattn
from gemsattn.core.params import FLOAT8
from tests.api.combinations import LAYOUTS, arguments, check_attention, id_shapes, runs, score_shape
from tests.drawing import for_each_draw
from tests.helpers import DEVICE, HALF, ON_GPU, randn, size

FEATURES = ("causal", "window", "mask", "bias", "alibi", "softcap", "sinks", "segments", "dropout", "leftpad", "float8")
LENGTHS = st.one_of(st.integers(0, 17), st.integers(0, size(40, 500)), st.sampled_from(size([16, 65], [64, 128, 256])))


def draw_matrix(draw, args):
    """Random numbers in a shape that broadcasts to the scores."""
    return randn(*(n if draw(st.integers(0, 3)) < 3 else 1 for n in score_shape(args)), dtype=torch.float32)


def draw_operands(draw, layout, features, dtype, dim):
    batch = draw(st.integers(1, size(2, 4)))
    lens_q, lens_k, pads = (draw(st.lists(LENGTHS, min_size=batch, max_size=batch)) for _ in range(3))
    for lengths in (lens_q, lens_k):
        lengths[0] += 20  # if every softmax is nearly one-hot, unfused gradients are nearly exact
    key_heads, group = draw(st.integers(1, size(1, 2))), draw(st.integers(1, size(2, 4)))
    options = {"heads": key_heads * group, "key_heads": key_heads, "dtype": dtype, "dim": dim}
    options["margins"] = draw(st.tuples(st.integers(0, 3), st.integers(0, 3)))
    if "leftpad" in features and layout != "dense":
        options |= {"leftpad": pads, "spare": draw(st.integers(1, 9))}
    if "page" in layout:
        options["page_size"] = draw(st.sampled_from([1, 3, 16, 64]))
    if "float8" not in features:
        return arguments(layout, lens_q, lens_k, **options)
    descales = {f"{name}_descale": torch.rand(batch, key_heads, device=DEVICE) + 0.5 for name in "kv"}
    return arguments(layout, lens_q, lens_k, key_dtype=FLOAT8, **options) | descales


def draw_arguments(draw, layout, features, dtype=HALF, dim=64):
    args = draw_operands(draw, layout, features, dtype, dim)
    heads = args["q"].shape[-2]
    if "causal" in features:
        args["causal"] = draw(st.sampled_from([True, "top_left"]))
    if "window" in features:
        args["window"] = draw(LENGTHS) + 9, draw(LENGTHS)
    if "mask" in features:
        args["mask"] = draw_matrix(draw, args) > draw(st.sampled_from([-1, -9, 0]))
    if "bias" in features:
        args["bias"] = draw_matrix(draw, args).to(dtype)
    if "alibi" in features:
        args["alibi_slopes"] = torch.rand(heads, device=DEVICE) / 16
    if "softcap" in features:
        args["softcap"] = draw(st.sampled_from([0.5, 20.0]))
    if "sinks" in features:
        args["sinks"] = 2 * randn(*draw(st.sampled_from([(heads,), (heads, 3), (1, 2)])), dtype=torch.float32)
    if "segments" in features:
        ids, longest = draw(st.sampled_from([(0, 1, -1), (3,), (5, 0, 9, -7, 2)])), draw(LENGTHS) + 12
        args["q_segment_ids"], args["kv_segment_ids"] = (runs(shape, ids, longest) for shape in id_shapes(args))
    if "score_mod" in features:
        args["table"] = randn(heads, 37, dtype=torch.float32)
    if "mask_mod" in features or "block_mask" in features:
        (batch, _, len_q, len_k), reach = score_shape(args), draw(LENGTHS) + 9

        def mask_mod(b, h, q_idx, kv_idx):
            return (kv_idx <= q_idx + reach + b + h) | (kv_idx % 100 == 99)

        if "block_mask" in features:
            args["block_mask"] = gemsattn.create_block_mask(mask_mod, batch, heads, len_q, len_k, DEVICE, size(16, 64))
        else:
            args["mask_mod"] = mask_mod
    if "dropout" in features:
        args["dropout_p"] = 0.25
    return args


@pytest.mark.parametrize("round_", range(size(1, 2)))
@pytest.mark.parametrize("layout", LAYOUTS)
def test_drawn_combinations(backend, layout, round_):
    def check(draw):
        # Hypothesis prefers few features, and starts with none.
        coin = random.Random(f"{layout} {round_} {draw(st.integers())}")
        features = [name for name in FEATURES if coin.random() < (0.2 if name == "float8" else 0.5)]
        takes_float32 = backend == "portable" and "float8" not in features
        dtypes = [HALF] if ON_GPU else [HALF, torch.float16, *[torch.float32] * takes_float32]
        dtype, dim = draw(st.sampled_from(dtypes)), draw(st.sampled_from(size([16, 40], [64, 128])))
        for _ in range(size(1, 5)):  # a combination costs seconds of compiling, and further shapes nothing
            args = draw_arguments(draw, layout, features, dtype, dim)
            check_attention(backend, args, backward=draw(st.integers(0, 3)) < 3, through_lse=draw(st.booleans()))

    for_each_draw(check, size(6, 3), f"{layout} {round_}")


@pytest.mark.parametrize("without", ["mask", "bias", "dropout"])
@pytest.mark.parametrize("layout", ["dense", "packed", "packed on pages"])
def test_nearly_everything_at_once(backend, layout, without):
    """The Hopper kernels take a mask or a bias, and the forward keeps fp8 and its decoding config without dropout."""
    features = [name for name in FEATURES if name != without and (name != "float8" or without == "dropout")]

    def check(draw):
        args = draw_arguments(draw, layout, features)
        for backward in (True, False):
            check_attention(backend, args, backward)

    for_each_draw(check, size(2, 8), f"{layout} {without}")


@pytest.mark.memcheck
@pytest.mark.parametrize("layout", LAYOUTS)
def test_functions_combine_with_the_rest(backend, layout):
    def check(draw):
        coin = random.Random(f"{backend} {layout} {draw(st.integers())}")
        features = [name for name in FEATURES if coin.random() < (0.15 if name == "float8" else 0.4)]
        features += coin.choice([["score_mod"], ["score_mod", "mask_mod"], ["score_mod", "block_mask"], ["mask_mod"]])
        check_attention(backend, draw_arguments(draw, layout, features), backward=coin.random() < 0.7)

    for_each_draw(check, 3, f"functions {layout}")
