"""A function's trace is reused only while a new one would be the same."""

import functools
import gc
import math
import types
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention.flex_attention import and_masks, or_masks
from torch.overrides import TorchFunctionMode

import gemsattn
from gemsattn.core.mods import tracing
from gemsattn.core.mods.symbols import UntranslatableError
from tests.flex.oracles import by_broadcasting
from tests.helpers import make_qkv, randn

CPU = torch.device("cpu")
WINDOW = 3
settings = types.ModuleType("settings")
trace_anew = tracing._traced


@pytest.fixture(autouse=True)
def runs(monkeypatch):
    """Lists the functions that have been run on symbols."""
    found = []

    def noting(name, function, device):
        found.append(name)
        return trace_anew(name, function, device)

    monkeypatch.setattr(tracing, "_traces", {})
    monkeypatch.setattr(tracing, "_traced", noting)
    return found


def assert_current(function, device=CPU, name="score_mod"):
    """Traces twice, as the first trace may be cached, and compares with a trace that bypasses the cache."""
    expected = trace_anew(name, function, device)
    for _ in range(2):
        got = getattr(tracing, f"trace_{name}")(function, device)
        assert (got.graph, repr(got.numbers)) == (expected.graph, repr(expected.numbers))
        torch.testing.assert_close(got.tensors, expected.tensors, rtol=0, atol=0)


def causal(b, h, q_idx, kv_idx):
    return q_idx >= kv_idx


def in_window(b, h, q_idx, kv_idx):
    return q_idx - kv_idx < WINDOW


SCORE_MODS = {
    "alibi": lambda t: lambda s, b, h, i, j: s + t[h] * (j - i),
    "functions": lambda t: lambda s, b, h, i, j: F.silu(torch.tanh(s / math.sqrt(WINDOW))) + t[abs(i - j).clamp(max=3)],
    "dtypes": lambda t: lambda s, b, h, i, j: torch.where(i > j, t[j].to(s.dtype), -math.inf).to(torch.float32),
    "defaults": lambda t: lambda s, b, h, i, j, first=t, *, second=(t + 1, 2): first[i] + second[0][j] * second[1],
    "scalar": lambda t: (lambda gain: lambda s, b, h, i, j: gain * s + s * gain)(t[0]),
    "parameter": lambda t: (lambda table: lambda s, b, h, i, j: table[h][i])(torch.nn.Parameter(t[None])),
}


@pytest.mark.parametrize("make", SCORE_MODS.values(), ids=SCORE_MODS)
def test_new_functions_of_one_code_run_once_and_bring_their_own_tensors(runs, make):
    for length in (4, 4, 9):
        assert_current(make(torch.randn(length)))
    assert len(runs) == 1


def test_joined_masks_run_once_for_each_way_to_join_them(runs):
    def documents(ids):
        return lambda b, h, q_idx, kv_idx: ids[q_idx] == ids[kv_idx]

    for _ in range(2):
        for outer, inner in ((and_masks, or_masks), (or_masks, and_masks), (and_masks, and_masks)):
            assert_current(outer(causal, inner(in_window, documents(torch.randn(4)))), name="mask_mod")
    assert len(runs) == 3


def test_a_changed_closure_is_seen():
    def score_mod(s, b, h, i, j):
        return s * value

    numbers = [1, 1.0, True, 2, 0.0, -0.0, math.nan]
    for value in (*numbers, torch.tensor(2.0), torch.tensor(3), torch.ones(1), torch.zeros(1)):  # noqa: B007
        assert_current(score_mod)
    value = torch.ones(2)
    with pytest.raises(UntranslatableError, match="without an index"):
        tracing.trace_score_mod(score_mod, CPU)


def test_a_changed_global_is_seen_also_in_a_function_that_is_called(monkeypatch):
    mask_mod = and_masks(causal, lambda b, h, i, j: in_window(b, h, i, j) | (abs(j) < 2))
    for name, value in (("WINDOW", 3), ("WINDOW", 5), ("in_window", causal), ("abs", torch.neg)):
        monkeypatch.setitem(globals(), name, value)
        assert_current(mask_mod, name="mask_mod")


def test_changed_code_and_defaults_are_seen():
    def score_mod(s, b, h, i, j, gain=2, *, shift=1):
        return s * gain + shift

    assert_current(score_mod)
    score_mod.__defaults__ = (3,)
    assert_current(score_mod)
    score_mod.__kwdefaults__["shift"] = 4
    assert_current(score_mod)
    score_mod.__code__ = (lambda s, b, h, i, j, gain=0, *, shift=0: s / gain - shift).__code__
    assert_current(score_mod)


@pytest.mark.parametrize("owner", [settings, types.SimpleNamespace(), torch.nn.Identity(), torch.ones(1), lambda: 0])
def test_a_changed_attribute_is_seen(owner):
    for number in (1, 2):
        owner.gain = owner.max = number  # the second has the name of an op
        assert_current(lambda s, b, h, i, j: s * owner.gain)
        assert_current(lambda s, b, h, i, j: s * owner.max)
        assert_current(lambda s, b, h, i, j: s * (owner if WINDOW else math).gain)
        assert_current(lambda s, b, h, i, j: s * (owner,)[0].max)


def test_changed_containers_and_other_callables_are_seen():
    class Scaled:
        def __call__(self, s, b, h, i, j):
            return s * self.gain

    listed, named, scaled = [0], {}, Scaled()
    functions = [lambda s, b, h, i, j: s * listed[0], lambda s, b, h, i, j: s * named["gain"], scaled, scaled.__call__]
    for number in (1, 2):
        listed[0] = named["gain"] = scaled.gain = number
        for function in (*functions, functools.partial(scaled)):
            assert_current(function)


def test_a_branch_on_a_captured_value_is_followed():
    def score_mod(s, b, h, i, j):
        for _ in range(steps):
            s = s**steps if kind == "power" else s + 1
        return s if steps > 2 else -s

    for steps in (0, 2, 3, 4, 2):  # noqa: B007
        for kind in ("power", None):  # noqa: B007
            assert_current(score_mod)


USES_OF_A_TENSOR = {
    "computed": lambda t: lambda s, b, h, i, j: s + t.exp()[h],
    "element": lambda t: lambda s, b, h, i, j: s + t[0],
    "branch": lambda t: lambda s, b, h, i, j: s if t[0] > 0 else -s,
    "number": lambda t: lambda s, b, h, i, j: s * float(t.max()),
    "length": lambda t: lambda s, b, h, i, j: s / len(t),
    "shape": lambda t: lambda s, b, h, i, j: s / t.shape[0],
    "alpha": lambda t: (lambda x: lambda s, b, h, i, j: torch.add(s, x, alpha=2))(t[0]),
}


@pytest.mark.parametrize("make", USES_OF_A_TENSOR.values(), ids=USES_OF_A_TENSOR)
def test_what_is_computed_from_a_tensor_alone_is_computed_again(make):
    for values in ([1.0, 2.0], [-1.0, 3.0], [4.0, 5.0, 6.0]):
        assert_current(make(torch.tensor(values)))


def test_a_scalar_on_the_cpu_is_read_again_for_another_device():
    gain = torch.tensor(1.0)
    for _ in range(2):
        gain.add_(1)
        assert_current(lambda s, b, h, i, j: s * gain, torch.device("meta"))
        assert_current(lambda s, b, h, i, j: torch.mul(gain, s), torch.device("meta"))


def test_ranks_dtypes_and_which_tensors_are_the_same_are_seen():
    def make(first, second):
        return lambda s, b, h, i, j: first[i].to(second.dtype) + second[j]

    x, y = torch.randn(2, 4)
    for pair in ((x, x), (x, y), (y, y), (x, y.half())):
        assert_current(make(*pair))
    with pytest.raises(UntranslatableError, match="a whole row"):
        tracing.trace_score_mod(make(x, y[None]), CPU)


def test_side_effects_happen_in_each_call():
    count, total = 0, torch.zeros(())

    def counting(s, b, h, i, j):
        nonlocal count
        count += 1
        return s

    for _ in range(3):
        count = 0
        tracing.trace_score_mod(counting, CPU)
        assert count == 1
        tracing.trace_score_mod(lambda s, b, h, i, j: s + total.add_(1), CPU)
    assert total == 3


def test_global_state_and_modes_are_seen():
    class Swapping(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            return (torch.sin if function is torch.cos else function)(*args, **(kwargs or {}))

    for context in (torch.enable_grad, torch.no_grad, Swapping):
        with context():
            assert_current(lambda s, b, h, i, j: s if torch.is_grad_enabled() else -s)
            assert_current(lambda s, b, h, i, j: torch.cos(s))


def test_nothing_is_cached_while_modes_are_off():
    with torch._C.DisableTorchFunction():
        for value in (1.0, 2.0):
            assert_current(USES_OF_A_TENSOR["number"](torch.tensor([value])))


def test_a_variable_that_changes_during_a_trace_leaves_no_stale_one(monkeypatch):
    def interrupted(*args):
        monkeypatch.setitem(globals(), "WINDOW", 7)
        return trace_anew(*args)

    with monkeypatch.context() as patch:
        patch.setattr(tracing, "_traced", interrupted)
        tracing.trace_mask_mod(in_window, CPU)
    monkeypatch.setitem(globals(), "WINDOW", 3)
    assert_current(in_window, name="mask_mod")


def test_recursion_and_unbound_names_are_no_obstacle():
    def doubled(s, times):
        return doubled(s + s, times - 1) if times else s

    assert_current(lambda s, b, h, i, j: doubled(s, WINDOW))
    assert_current(lambda s, b, h, i, j: s if WINDOW else missing)  # noqa: F821
    assert_current(lambda s, b, h, i, j: s if WINDOW else later)
    later = 0


@pytest.mark.parametrize("make", [*SCORE_MODS.values(), *USES_OF_A_TENSOR.values()])
def test_the_cache_keeps_no_tensor_and_no_function(make):
    function = make(tensor := torch.randn(4))
    kept = [weakref.ref(each) for each in (tensor, function, *tracing.trace_score_mod(function, CPU).tensors)]
    del tensor, function
    gc.collect()
    assert [each() for each in kept] == [None] * len(kept)


def test_the_cache_is_bounded(monkeypatch):
    monkeypatch.setattr(tracing, "REMEMBERED", 4)
    for number in range(9):
        assert_current(lambda s, b, h, i, j, number=number: s + number)
        assert len(tracing._traces) <= 4


def test_a_reused_trace_gives_results_and_gradients_for_the_calls_own_tensors(portable, runs):
    qkv = make_qkv(12, grad=False, dtype=torch.float32)
    for _ in range(2):
        slopes = randn(qkv[0].shape[1], dtype=torch.float32).requires_grad_()
        score_mod = SCORE_MODS["alibi"](slopes)
        outs = gemsattn.flex_attention(*qkv, score_mod), by_broadcasting(*qkv, score_mod, None)[0]
        found = [(out, torch.autograd.grad(out.square().sum(), slopes)) for out in outs]
        torch.testing.assert_close(*found, rtol=1e-4, atol=1e-4)
    assert len(runs) == 1
