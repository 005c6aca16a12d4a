"""The rows of FlexAttention and of forward mode."""

import json

import pytest
import torch

import gemsattn
from gemsattn.core.flex_compat import flex_module
from gemsattn.core.params import learned_places
from gemsattn.ops import plan
from gemsattn.runtime.device import describe
from gemsattn.runtime.tables.key import config_key_of
from gemsattn.tools.bench import calls, flex, forward_mode, precompiling, selection
from gemsattn.tools.cli import main
from tests.helpers import DEVICE, ON_GPU

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without")

SIX = [f"flex-{name}" for name in ("causal", "window", "documents", "alibi", "softcap", "neighbours")]


def row_named(name):
    (row,) = selection.select([name])
    return row


def smoke(capsys, *names, status=0):
    assert main(["bench", "--smoke", "--json", "--rows", *names]) == status
    document, table = capsys.readouterr()
    return json.loads(document)["rows"], " ".join(table.split())


def passes_on_our_kernels():
    return {name.split()[-1] for name in gemsattn.stats().kernels}


def assert_both_sides_agree(bound_calls):
    """Only the second may run on our kernels."""
    (theirs, inputs), (ours, _) = bound_calls.values()
    gemsattn.reset_stats()
    expected = theirs(*inputs.qkv)
    assert gemsattn.stats().kernels == {}
    torch.testing.assert_close(ours(*inputs.qkv), expected, atol=0.03, rtol=0.02)
    assert "forward" in passes_on_our_kernels()


@pytest.mark.parametrize("name", [*SIX, "flex-table"])
def test_functions_are_timed_against_pytorchs_flex_attention(name, capsys):
    with gemsattn.enable():
        (forward, train), table = smoke(capsys, name)
    assert gemsattn.stats().handled == 0
    assert {"forward", "backward"} <= passes_on_our_kernels()
    assert (forward["baseline"], list(forward["seconds"])) == ("flex", ["flex", "gemsattn"])
    assert train["seconds"]["gemsattn"] > 0
    assert ("flex" in train["seconds"]) != ("flex" in train["notes"])
    assert ("flex" in train["seconds"]) == ON_GPU or name == "flex-table"
    assert ("flex mean of 1 forward flex" in table) == (name in SIX)
    assert_both_sides_agree(flex.flex_calls(row_named(name).shrunk(), DEVICE))


@pytest.mark.parametrize(
    ("name", "keys"),
    [("flex-causal", 4161), ("flex-window", 1024), ("flex-documents", 161), ("flex-neighbours", 13 * 13)],
)
def test_a_query_in_the_middle_sees_the_expected_keys(name, keys):
    positions = torch.arange(row_named(name).call.len_k, device=DEVICE)
    assert row_named(name).mask_mod(DEVICE)(0, 0, positions[4160], positions).sum() == keys


def test_a_pass_that_pytorch_cannot_compile_leaves_a_note(capsys, monkeypatch):
    def compiled(q, *_):
        if q.requires_grad:
            raise RuntimeError("No valid triton configs\nand more")

    monkeypatch.setattr(torch, "compile", lambda *_, **__: compiled)
    (forward, train), table = smoke(capsys, "flex-table")
    assert (list(forward["seconds"]), list(train["seconds"])) == (["flex", "gemsattn"], ["gemsattn"])
    assert table.endswith("flex-table, flex: its train pass fails: No valid triton configs")


@pytest.mark.parametrize(
    ("name", "timed", "clock"),
    [
        ("flex-table-cost", "train", "gpu"),
        ("flex-host-prefill", "forward", "wall"),
        ("flex-host-train", "train", "wall"),
    ],
)
def test_functions_are_timed_against_our_sdpa(name, timed, clock, capsys):
    (row,), table = smoke(capsys, name)
    assert (row["clock"], list(row["seconds"])) == (clock, ["our causal SDPA", "gemsattn"])
    assert f"{name} {timed} our causal SDPA" in table
    counts = gemsattn.stats()
    assert ("backward" in passes_on_our_kernels()) == (timed == "train")
    forwards = sum(count for kernel, count in counts.kernels.items() if kernel.endswith("forward"))
    assert forwards == 2 * counts.handled + 1  # as many on both sides, and the check


def test_a_block_mask_is_timed_by_the_wall_clock(capsys):
    (row,), table = smoke(capsys, "flex-block-mask")
    assert (row["clock"], list(row["seconds"])) == ("wall", ["pytorch", "gemsattn"])
    assert "flex-block-mask build pytorch" in table
    assert gemsattn.stats().kernels == {"block mask": 2}


def test_forward_mode_is_timed_against_the_math_path(capsys):
    (row,), _ = smoke(capsys, "jvp")
    assert (row["baseline"], list(row["seconds"])) == ("math", ["math", "gemsattn"])
    assert passes_on_our_kernels() == {"forward", "tangent"}
    assert_both_sides_agree(forward_mode.jvp_calls(row_named("jvp").shrunk(), DEVICE))


def without_score_mod(q, k, v, _, block_mask):
    return gemsattn.flex_attention(q, k, v, None, block_mask)


def with_twice_the_tables_gradient(q, k, v, score_mod, block_mask):
    def same_value(score, *positions):
        return score + 2 * (entry := score_mod(0, *positions)) - entry.detach()

    return gemsattn.flex_attention(q, k, v, same_value, block_mask)


def with_twice_the_tangent(*tensors, right=forward_mode._ours):
    out, tangent = right(*tensors)
    return out, 2 * tangent


def without_documents(_, *arguments):
    return gemsattn.create_block_mask(flex_module().noop_mask, *arguments)


@pytest.mark.parametrize(
    ("name", "function", "wrong", "note"),
    [
        ("flex-table-cost", "flex.flex_attention", with_twice_the_tables_gradient, "dtable is off by"),
        ("flex-host-prefill", "flex.flex_attention", without_score_mod, "out is off by"),
        ("flex-block-mask", "flex.create_block_mask", without_documents, "kv_num_blocks differs"),
        ("jvp", "forward_mode._ours", with_twice_the_tangent, "tangent is off by"),
    ],
)
def test_a_wrong_result_is_not_timed(name, function, wrong, note, capsys, monkeypatch):
    monkeypatch.setattr(f"gemsattn.tools.bench.{function}", wrong)
    (row,), _ = smoke(capsys, name, status=1)
    assert row["notes"]["gemsattn"].startswith(f"WRONG: {note}")
    assert list(row["seconds"]) == [row["baseline"]]


def test_jobs_ask_for_the_kernels_that_their_row_runs(monkeypatch):
    row, asked = row_named("flex-table-cost").shrunk(), set()
    monkeypatch.setattr(plan, "watchers", [lambda _, key: asked.add(key)])
    for bound in flex.flex_calls(row, DEVICE).values():
        calls.timed_call(*bound, "train")()
    jobs = [(job.params(), job.direction) for job in precompiling.jobs_for([row])]
    jobs += [(params, "bias_gradient") for params, _ in jobs if learned_places(params)]
    assert asked == {config_key_of(params, direction, False, describe(DEVICE)) for params, direction in jobs}
