"""Many launches at random shapes, on two streams at once."""

import math
import random
import time
from typing import NamedTuple

import pytest
import torch

from gemsattn.core import reference
from gemsattn.core.params import FwdParams
from gemsattn.ops.attend import attend
from tests.helpers import (
    CAUSAL,
    DEVICE,
    FULL,
    HALF,
    ON_GPU,
    assert_counts,
    backend_tables,
    describe_call,
    in_force,
    make_qkv,
    needs_hopper,
    randn,
    size,
    with_config,
)

# Head dim, query heads to a key head, band, whether there is a mask, and whether the backward is deterministic. Few,
# since each has binaries of its own.
KINDS = ((64, 1, FULL, False, False), (128, 2, CAUSAL, False, True), (128, 1, FULL, True, False))
KINDS += ((128, 2, CAUSAL, False, False), (256, 1, CAUSAL, False, False))
# Each call is a forward and a backward.
ROUNDS, SHAPES_A_ROUND, REPEATS = size(1, 125), size(len(KINDS), 8), size(2, 5)
MOST_SCORES, MOST_ROWS = size(2**10, 2**23), size(2**6, 2**15)
# Twice the promised error: among a thousand shapes rounding is unlucky in some, and a race does far more harm.
FACTORS = {"out": 2 * reference.OUTPUT_FACTOR, **dict.fromkeys(("dq", "dk", "dv"), 2 * reference.GRADIENT_FACTOR)}
CYCLES_A_SECOND, LONGEST_HOLD = 2e9, 0.3

runtime = torch.get_device_module(DEVICE)
# A hung kernel blocks in the driver and keeps the GPU, so the timeout ends the whole process.
pytestmark = pytest.mark.timeout(180, method="thread")


class Case(NamedTuple):
    params: FwdParams
    dout: torch.Tensor
    deterministic: bool

    def __str__(self):
        return f"q {tuple(self.params.q.shape)}, k {tuple(self.params.k.shape)}"


def draw_case(draw, dim, group, masking, has_mask, deterministic):
    """From a single tile to more than the GPU has multiprocessors."""
    while True:
        batch, key_heads = draw.randint(1, size(1, 4)), draw.randint(1, size(1, 12))
        len_q, len_k = (draw.randint(1, draw.choice(size((40,), (40, 300, 1000, 2000)))) for _ in range(2))
        heads = key_heads * group
        if batch * heads * len_q * len_k <= MOST_SCORES and batch * heads * max(len_q, len_k) <= MOST_ROWS:
            break
    mask = None
    if has_mask:  # with empty, partial and full blocks
        queries, keys = (torch.arange(length, device=DEVICE) for length in (len_q, len_k))
        padding = torch.randint(len_k // 2 + 1, (batch, 1, 1, 1), device=DEVICE)
        mask = (keys >= padding) & (keys <= queries[:, None] + draw.randint(0, len_k))
    qkv = make_qkv(len_q, len_k, batch=batch, heads=heads, key_heads=key_heads, dim=dim, grad=False)
    return Case(describe_call(qkv, masking, mask=mask), randn(*qkv[0].shape), deterministic)


def both_passes(case):
    q, k, v = (tensor.detach().requires_grad_() for tensor in case.params.qkv)  # shared leaves would tie the streams
    out = attend(case.params._replace(q=q, k=k, v=v), deterministic=case.deterministic).out
    return out.detach(), *torch.autograd.grad(out, (q, k, v), case.dout)


def run_on_streams(cases, streams, hold, draw):
    """The host is slower than these kernels. So the streams wait `hold` seconds, and then start with full queues.

    Returns each case's results, the seconds that queueing took, and whether the streams waited for all of it.
    """
    gate, results = runtime.Event(), [[] for _ in cases]
    runtime.synchronize()
    began = time.perf_counter()
    if ON_GPU:
        torch.cuda._sleep(int(hold * CYCLES_A_SECOND))
    gate.record()
    for stream in streams:
        stream.wait_stream(runtime.current_stream())
    for turn, index in enumerate(draw.sample(list(range(len(cases))) * REPEATS, len(cases) * REPEATS)):
        with runtime.stream(streams[turn % len(streams)]):
            results[index].append(both_passes(cases[index]))
    seconds, was_held = time.perf_counter() - began, not gate.query()
    runtime.synchronize()
    return results, seconds, was_held


def shares_of_allowed_error(case, repeats):
    """For the output and each gradient, of the worst repeat. They stay on the device: each wait for it is slow."""
    exact, unfused = (reference.results(case.params, case.dout, dtype) for dtype in (torch.float64, HALF))
    for factor, right, plain, ours in zip(FACTORS.values(), exact, unfused, zip(*repeats, strict=True), strict=True):
        allowed = factor * (plain - right).abs().max() + torch.finfo(HALF).eps * right.abs().max() + 1e-4
        yield torch.stack([(tensor - right).abs().max() for tensor in ours]).max() / allowed


def faults(cases, results):
    shares = [torch.stack([*shares_of_allowed_error(*pair)]) for pair in zip(cases, results, strict=True)]
    return [
        f"{name} of {case} has {share:.3g} times the allowed error"
        for case, its in zip(cases, torch.stack(shares).tolist(), strict=True)
        for name, share in zip(FACTORS, its, strict=True)
        if not share <= 1
    ]


def soak(rounds, shapes, kinds=KINDS):
    """Returns the number of rounds in which both streams started with full queues."""
    draw, streams, hold, overlapped = random.Random(0), [runtime.Stream(), runtime.Stream()], 0, 0
    for number in range(rounds):
        cases = [draw_case(draw, *kinds[index % len(kinds)]) for index in range(shapes)]
        results, seconds, was_held = run_on_streams(cases, streams, hold, draw)
        assert faults(cases, results) == [], f"in round {number}"
        hold, overlapped = min(1.5 * seconds, LONGEST_HOLD), overlapped + was_held
    return overlapped


def test_two_streams_at_random_shapes(backend):
    kinds = [kind for kind in KINDS if backend != "ampere" or not kind[-1]]  # which has no deterministic backward
    overlapped, calls = soak(ROUNDS, SHAPES_A_ROUND, kinds), ROUNDS * SHAPES_A_ROUND * REPEATS
    assert_counts(backend, forward=calls, backward=calls)
    assert 2 * calls >= size(0, 10_000)
    assert overlapped >= size(0, ROUNDS // 3)  # not all: compiling and loading a kernel outlast the hold


@needs_hopper
def test_two_streams_of_tiles_that_wait_for_their_first():
    """The table asks for that on more work than these calls have."""
    (table,), rounds = backend_tables("hopper").tables, size(1, ROUNDS // 2)
    rules = [with_config(rule, first_stores=True) for rule in table.rules if rule.config.family == "hopper"]
    with in_force(table._replace(rules=tuple(rules))):
        overlapped, calls = soak(rounds, SHAPES_A_ROUND), rounds * SHAPES_A_ROUND * REPEATS
    assert_counts("hopper", forward=calls, backward=calls)
    assert overlapped >= size(0, rounds // 3)


@pytest.mark.parametrize(("name", "error"), [("out", 1), ("dv", math.nan)])
def test_one_wrong_number_in_one_call_is_noticed(name, error, portable, monkeypatch):
    turns, right = iter(range(REPEATS)), both_passes

    def damaging_the_second_call(case):
        results = right(case)
        if next(turns) == 1:
            results[list(FACTORS).index(name)][-1, -1, -1, -1] += error
        return results

    monkeypatch.setitem(globals(), "both_passes", damaging_the_second_call)
    with pytest.raises(AssertionError, match=f"{name} of q"):
        soak(rounds=1, shapes=1)
