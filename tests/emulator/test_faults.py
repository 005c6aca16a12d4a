"""The emulator notices the faults that it is there for. Each case breaks one step of a kernel's protocol."""

import pytest
import torch

from tests.helpers import CAUSAL, EMULATING, check_kernels, make_qkv, only_backend

pytestmark = [pytest.mark.no_gpu, pytest.mark.skipif(not EMULATING, reason="the emulator needs Triton 3.6")]

WRONG = "is off by|NaN|not finite"


def nothing(_):
    return lambda *args: None


def one_product_less(wait):
    return lambda pending, deps: wait(pending + 1, deps)


def without_waiting(_):
    from tests.emulator import kernels

    return lambda barriers, count: kernels("pipeline").at_stage(barriers.full, count)


def one_row_down(block):
    return lambda desc, seq, head, row: block(desc, seq, head, row + 1)


@pytest.mark.parametrize(
    ("module", "name", "fault", "message"),
    [
        ("forward", "consumer_release", nothing, "deadlock"),
        ("backward", "consumer_release", nothing, "deadlock"),
        ("forward", "warpgroup_mma_wait", one_product_less, "used before it has been waited for"),
        ("forward", "tma_store_wait", nothing, "ends with work in flight"),
        ("head_dim_splits", "tma_store_wait", nothing, "overwritten while it was being read"),
        ("backward", "await_staging", nothing, "overwritten|deadlock|" + WRONG),
        ("dq_reduction", "pair_barrier", nothing, "deadlock|" + WRONG),
        ("head_dim_splits", "producer_acquire", without_waiting, "too many arrivals"),
        ("softmax", "warp_any", nothing, WRONG),
        ("dq_reduction", "publish_count", nothing, "deadlock"),
        ("dq_reduction", "await_phase", nothing, "too many arrivals|overwritten|deadlock|" + WRONG),
        ("forward_producer", "key_coords", one_row_down, WRONG),
        ("backward", "await_phase", nothing, "too many arrivals|overwritten|deadlock|" + WRONG),
    ],
)
def test_a_broken_step_is_noticed(module, name, fault, message, monkeypatch):
    from triton.runtime.errors import InterpreterError

    from tests.emulator import kernels

    monkeypatch.setattr(kernels(module), name, fault(getattr(kernels(module), name)))
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: module == "dq_reduction")
    q, k, v = make_qkv(300, dim=128, grad=False)
    k[:, :, 200] *= 100  # far beyond the first block's row_max
    with only_backend("hopper"), pytest.raises((InterpreterError, AssertionError), match=message):
        check_kernels("hopper", [q, k, v], CAUSAL)


@pytest.mark.parametrize(
    ("module", "name", "message"),
    [
        ("forward", "await_copies", "copies in flight"),
        ("softmax", "warp_any", WRONG),
        ("backward", "async_load", WRONG),
    ],
)
def test_a_missing_step_of_the_ampere_kernels_is_noticed(module, name, message, monkeypatch):
    from triton.runtime.errors import InterpreterError

    from tests.emulator import kernels

    monkeypatch.setattr(kernels(module, "ampere"), name, nothing(None))
    with only_backend("ampere"), pytest.raises((InterpreterError, AssertionError), match=message):
        check_kernels("ampere", make_qkv(70, grad=False), CAUSAL)
