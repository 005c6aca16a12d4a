"""What the self-check compares, on portable kernels that stand in for the Hopper ones, and in the emulator."""

import math

import pytest
import torch

from gemsattn.backends.portable import launch as portable
from gemsattn.core import reference, support
from gemsattn.core.params import FLOAT8, Gradients, Outputs, output_dtype
from gemsattn.ops import plan
from gemsattn.ops.devices import unsupported_reasons
from gemsattn.ops.self_check import comparison
from gemsattn.ops.self_check.calls import check_calls
from gemsattn.ops.self_check.comparison import CheckError, compare_backends, require_agreement
from gemsattn.runtime import tables
from gemsattn.runtime.device import INTERPRETER
from gemsattn.tools.compile import absent_gpu
from tests.helpers import DEVICE, needs_ampere, only_backend
from tests.ops.self_check.stand_in import for_both_backends, stand_in, wrongly_scaled

CALLS = range(7)


def check_call(index, length=19, backend="hopper"):
    return list(check_calls(backend, DEVICE, length, heads=2))[index]


@pytest.fixture
def steps_against(monkeypatch):
    both = for_both_backends(tables.shipped(INTERPRETER))
    monkeypatch.setattr(tables, "shipped", lambda _: both)

    def compare(backend, index=1):
        steps = []
        monkeypatch.setattr(plan, "load_backend", lambda name, _: backend if name == "hopper" else portable)
        compare_backends("hopper", check_call(index), lambda *step: steps.append(step))
        return steps

    return compare


@pytest.mark.parametrize("index", CALLS)
def test_a_backend_agrees_with_itself(steps_against, index):
    name, params, _ = check_call(index)
    assert unsupported_reasons(params, support.Names()) == []
    directions = ["forward"] if params.is_paged or params.q.dtype == FLOAT8 else ["forward", "backward"]
    steps = [(f"the {f} {d} of {name}", f == "Hopper") for d in directions for f in ("portable", "Hopper")]
    assert steps_against(stand_in(), index) == steps


@pytest.mark.parametrize("index", CALLS)
def test_a_wrong_forward_is_found(steps_against, index):
    with pytest.raises(CheckError, match=r"(out|lse) differs"):
        steps_against(
            stand_in(forward=lambda builder, params, *rest: portable.forward(builder, wrongly_scaled(params), *rest)),
            index,
        )


def test_a_wrong_backward_is_found(steps_against):
    def backward(builder, params, *rest):
        return portable.backward(builder, params._replace(forward=wrongly_scaled(params.forward)), *rest)

    with pytest.raises(CheckError, match="dq differs"):
        steps_against(stand_in(backward=backward))


def test_the_portable_kernels_cannot_pass_for_the_hopper_ones(steps_against, monkeypatch):
    monkeypatch.setattr(comparison, "rules_of", lambda _, shipped: shipped)
    with pytest.raises(CheckError, match=r"the passes that ran were \{'portable forward': 1\}"):
        steps_against(stand_in())


@pytest.mark.no_gpu  # test_results.py has the real check
@needs_ampere
@pytest.mark.parametrize("index", range(6))
def test_the_ampere_kernels_agree_in_the_emulator(index):
    call, steps = check_call(index, 70, "ampere"), []
    with only_backend("ampere"):
        compare_backends("ampere", call, lambda *step: steps.append(step))
    directions = ["forward"] if call.params.is_paged else ["forward", "backward"]
    assert steps == [(f"the {f} {d} of {call.name}", f == "Ampere") for d in directions for f in ("portable", "Ampere")]


def test_the_ampere_kernels_get_only_the_calls_that_they_take():
    calls = list(check_calls("ampere", torch.device("meta")))
    assert [call.params.q.shape[3] for call in calls] == [64, 128, 104, 64, 256, 80]
    assert not any(call.deterministic or call.params.q.dtype == FLOAT8 for call in calls)


@pytest.mark.parametrize(("arch", "table"), [("sm80", "sm80"), ("sm120", "sm120"), ("sm100", "sm86")])
def test_the_ampere_rules_are_the_gpus_own_if_it_has_any(arch, table):
    (rules,) = comparison.rules_of("ampere", tables.shipped(absent_gpu(arch))).tables
    assert f"nvidia/{table}.yaml" in rules.rules[0].origin
    assert {rule.config.family for rule in rules.rules} == {"ampere"}


def oracle(params, dtype):
    out, lse = reference.attention(params, dtype)
    return Outputs(out.to(output_dtype(params.q)), lse.float())


@pytest.mark.parametrize("index", CALLS)
def test_the_rounding_of_unfused_attention_is_no_disagreement(index):
    """It rounds more than our kernels do, and rounds P to fp8 as the Hopper kernel does."""
    params = check_call(index, 700).params
    exact, rounded = oracle(params, torch.float64), oracle(params, output_dtype(params.q))
    assert not torch.equal(rounded.out, exact.out)
    require_agreement(exact._replace(out=rounded.out), exact, params.q.dtype == FLOAT8)


@pytest.mark.parametrize("index", range(3))
def test_gradients_that_are_rounded_are_no_disagreement(index):
    params = check_call(index, 700).params
    dout = torch.randn_like(params.q)
    exact = Gradients(*reference.results(params, dout, torch.float64)[1:])
    require_agreement(Gradients(*reference.results(params, dout, params.q.dtype)[1:]), exact, False)


@pytest.mark.parametrize("field", Outputs._fields)
@pytest.mark.parametrize("factor", [0, 1.2, math.nan, math.inf])
def test_one_wrong_row_among_the_smallest_is_found(field, factor):
    params = check_call(0, 700).params
    right, wrong = oracle(params, torch.float64), oracle(params, torch.float64)
    getattr(wrong, field)[1, 1, -1] *= factor
    with pytest.raises(CheckError, match=f"{field} differs from the portable kernels' in 1 of 2800 rows"):
        require_agreement(wrong, right, False)
