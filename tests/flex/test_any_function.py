"""Random expressions of the supported ops. On a GPU the oracle is PyTorch's own, which takes a second a function."""

import functools

import hypothesis.strategies as st
import pytest
import torch
import torch.nn.functional as F

import gemsattn
from tests.drawing import for_each_draw
from tests.flex.oracles import assert_agrees, by_broadcasting, by_pytorch
from tests.helpers import DEVICE, ON_GPU, make_qkv, randn, size

BATCH, HEADS, TABLE = 2, 2, 11


def _filled(forms, **kinds):
    """Draws one of the forms, and an expression of the right kind for each of its fields."""

    def fill(form):
        fields = {name: kind for name, kind in kinds.items() if f"{{{name}}}" in form}
        return st.fixed_dictionaries(fields).map(lambda parts: f"({form.format(**parts)})")

    return st.sampled_from(forms).flatmap(fill)


# No condition reads a score, since rounding would then flip it. Floats stay moderate, and away from poles.
_INTEGER_FORMS = ["{i} + {j}", "{i} - {j}", "{i} * {n}", "{n} - {i}", "-{i}", "{i}.abs()", "{i} // {n}", "{i} % {n}"]
_INTEGER_FORMS += [
    "{i} // -{n}",
    "{i} & {j}",
    "{i} | {n}",
    "{i} ^ {j}",
    "~{i}",
    "{i} >> 1",
    "{i} << 2",
    "{i}.fmod({n})",
]
_INTEGER_FORMS += ["torch.minimum({i}, {j})", "{i}.clamp(-{n}, 9)", "torch.where({i} > {n}, {j}, {i})", "{i}.int()"]
_INTEGER_FORMS += [f"codes[{{i}} % {TABLE}]", f"codes[{{i}}.clamp(-{TABLE}, 3)]", "{i} % ({j}.abs() + 1)"]
_POSITIONS = st.sampled_from(["q_idx", "kv_idx", "(q_idx - kv_idx)", "b", "h", "of_keys[b, kv_idx]"])
INTEGERS = st.recursive(_POSITIONS, lambda i: _filled(_INTEGER_FORMS, i=i, j=i, n=st.integers(1, 9)), max_leaves=4)
_COMPARISONS = _filled(["{i} < {j}", "{i} >= {j}", "{i} != {j}", "{i} % 3 == 0", "{i} <= 5"], i=INTEGERS, j=INTEGERS)
_LOGIC = ["{p} & {q}", "{p} | {q}", "{p} ^ {q}", "~{p}", "torch.where({p}, {q}, True)"]
BOOLS = st.recursive(_COMPARISONS, lambda p: _filled(_LOGIC, p=p, q=p), max_leaves=3)
_LEAVES = [
    "score",
    "gain[0]",
    "slopes[h]",
    f"table[h, {{i}} % {TABLE}]",
    "{i} % 5 / 4",
    "by_key[kv_idx]",
    "{p}.float()",
]
_FLOAT_FORMS = [
    "{x} + {y}",
    "{x} - {y}",
    "{x}.tanh() * {y}",
    "{x} / ({y} * {y} + 1)",
    "-{x}",
    "{x}.sigmoid()",
    "{x} * {c}",
]
_FLOAT_FORMS += [
    "torch.exp({x}.sin())",
    "torch.exp2(-{x}.square())",
    "torch.log({x} ** 2 + 1)",
    "({x} ** 2 + 1).sqrt()",
]
_FLOAT_FORMS += ["torch.rsqrt({x} ** 2 + 1)", "{x}.cos()", "{x}.erf()", "F.softplus({x})", "F.silu({x})", "{c} - {x}"]
_FLOAT_FORMS += ["torch.where({p}, {x}, {y})", "{x}.masked_fill({p}, {c})", "({x}.sigmoid() + 1) ** {c}"]
FLOATS = st.recursive(
    _filled(_LEAVES, i=INTEGERS, p=BOOLS),
    lambda x: _filled(_FLOAT_FORMS, x=x, y=x, p=BOOLS, c=st.sampled_from([-1.5, 0.25, 2])),
    max_leaves=4,
)
SCORES = _filled(["score + {x}", "score * {x}.cos()", "(score + {x}).tanh() * 3 + {y}"], x=FLOATS, y=FLOATS)
LENGTHS = st.integers(2, size(70, 600))


def check(backend, draw):
    score, mask, len_q, len_k = draw(SCORES), draw(BOOLS | st.none()), draw(LENGTHS), draw(LENGTHS)
    block, key_heads = draw(st.sampled_from([16, 64, 128, (48, 24)])), draw(st.sampled_from([1, 2]))
    names = {"torch": torch, "F": F, "codes": torch.randint(-9, 9, (TABLE,), device=DEVICE, dtype=torch.int32)}
    names["of_keys"] = torch.randint(0, 4, (BATCH, len_k), device=DEVICE)
    shapes = {"gain": (1,), "slopes": (HEADS,), "table": (HEADS, TABLE), "by_key": (len_k,)}
    learned = {name: randn(shape, dtype=torch.float32) for name, shape in shapes.items() if name in score}

    def make_score_mod(*tensors):
        return eval(f"lambda score, b, h, q_idx, kv_idx: {score}", names | dict(zip(learned, tensors, strict=True)))

    block_mask = None
    if mask is not None:
        mask_mod = eval(f"lambda b, h, q_idx, kv_idx: {mask}", names)
        block_mask = gemsattn.create_block_mask(mask_mod, BATCH, HEADS, len_q, len_k, DEVICE, block)
    qkv = make_qkv(len_q, len_k, batch=BATCH, heads=HEADS, key_heads=key_heads)
    oracle = by_pytorch if ON_GPU else by_broadcasting
    assert_agrees(backend, qkv, make_score_mod, [*learned.values()], block_mask, oracle)


@pytest.mark.parametrize("round_", range(size(1, 4)))
def test_outputs_and_all_gradients_agree_with_unfused_attention(backend, round_):
    for_each_draw(functools.partial(check, backend), size(8, 6), f"{backend} {round_}")
