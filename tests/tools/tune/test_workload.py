"""Recording calls, and making them again from their description."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch

import gemsattn
from gemsattn.backends.portable.config import PortableConfig
from gemsattn.core.params import FLOAT8, Masking, Mod
from gemsattn.ops import plan
from gemsattn.ops.attend import attend
from gemsattn.runtime.device import describe
from gemsattn.tools.environment import UsageError
from gemsattn.tools.tune import classes, workload
from gemsattn.tools.tune.benchmark import Benchmarker
from gemsattn.tools.tune.cases import Case, build, case_of
from tests.backends.checks import with_dropout
from tests.helpers import CAUSAL, DEVICE, ROOT, describe_call, make_qkv, randn, sdpa, with_rules
from tests.sequences import descales, ints, make_call, scored, slopes
from tests.watching import with_names

STORED = ROOT / "tests/stored/workload-format-1.json"


@pytest.fixture
def recorded(tmp_path, monkeypatch):
    """Gives what has been recorded so far, by way of a file."""
    recorder = workload.Recorder()
    monkeypatch.setattr(plan, "watchers", [recorder])

    def cases():
        recorder.save(tmp_path / "calls.json")
        return workload.load(tmp_path / "calls.json")

    return cases


def test_format_1_opens_for_good():
    """Never edit the stored file."""
    window = {"left": 100, "right": 3, "top_left": True, "num_splits": 2}
    bias = {"mask_axes": ("heads", "queries"), "float32_bias": True}
    pages = {"query_rows": 31, "key_rows": 2048, "page_size": 16}
    assert workload.load(STORED) == [
        Case("forward", "bfloat16", 2, 8, 2, 300, 400, 128, 64, ("causal", "window", "grouped", "split"), **window),
        Case("bias_gradient", "float16", 4, 6, 6, 50, 50, 64, 64, ("bias",), **bias),
        Case("forward", "bfloat16", 3, 4, 4, 20, 512, 64, 64, ("packed", "cache", "paged"), **pages),
    ]


def test_tangents_and_functions_are_left_out(recorded):
    q, k, v = make_qkv(20, 30, batch=2, heads=2, dim=16, grad=False)
    torch.func.jvp(lambda q: gemsattn.scaled_dot_product_attention(q, k, v), (q,), (q,))
    forward = Case("forward", "bfloat16", 2, 2, 2, 20, 30, 16, 16)
    params = build(forward, DEVICE)
    with_function = params._replace(masking=params.masking._replace(mask_mod=Mod("any")))
    plan.watchers[0](with_function, replace(forward, features=("mask",)).config_key(describe(DEVICE)))
    assert gemsattn.stats().kernels["portable tangent"] == 1
    assert recorded() == [forward]


def test_each_pass_is_recorded_once(recorded):
    qkv, bias = make_qkv(20, 30, batch=2, heads=2, dim=16), randn(1, 2, 1, 30).requires_grad_()
    with gemsattn.enable():
        for _ in range(2):
            sdpa(*qkv, bias.expand(2, 2, 20, 30)).sum().backward()
    forward = Case("forward", "bfloat16", 2, 2, 2, 20, 30, 16, 16, ("bias",), mask_axes=("heads",))
    assert recorded() == [replace(forward, direction=name) for name in ("forward", "backward", "bias_gradient")]


def test_a_kind_that_an_earlier_run_recorded_is_not_added_again(recorded, monkeypatch):
    gemsattn.explain(*make_qkv(1, 14, grad=False))
    monkeypatch.setattr(plan, "watchers", [second := workload.Recorder(recorded())])
    for len_k, kinds in ((15, 1), (16, 2)):
        gemsattn.explain(*make_qkv(1, len_k, grad=False))
        assert len(second) == kinds


def test_recorders_that_add_to_one_file_at_once_lose_nothing(tmp_path):
    (path := tmp_path / "calls.json").write_bytes(STORED.read_bytes())
    earlier = workload.load(path)
    new = [Case("forward", "bfloat16", 1, heads, heads, 20, 20, 64, 64) for heads in range(1, 17)]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda case: workload.Recorder([earlier[1], case]).add_to(path), new))
    cases = workload.load(path)
    assert (cases[:3], sorted(cases[3:], key=lambda case: case.heads)) == (earlier, new)


def test_a_workload_is_neither_read_nor_written_beyond_the_limit(tmp_path, monkeypatch):
    (path := tmp_path / "calls.json").write_bytes(STORED.read_bytes().ljust(workload.LARGEST_FILE))
    cases = workload.load(path)
    with monkeypatch.context() as patch:
        patch.setattr(workload, "LARGEST_FILE", 2**20)
        with pytest.raises(OSError, match="up to 1 MiB"):
            workload.Recorder(cases * 7000).save(path)
    assert workload.load(path) == cases == workload.load(STORED)
    path.write_bytes(path.read_bytes() + b" ")
    with pytest.raises(UsageError, match=r"calls\.json is too large: a workload may have up to 64 MiB"):
        workload.load(path)


def test_a_repeated_call_is_loaded_once(tmp_path):
    document = json.loads(STORED.read_text())
    (path := tmp_path / "calls.json").write_text(json.dumps({**document, "calls": document["calls"] * 1000}))
    assert workload.load(path) == workload.load(STORED)


def test_a_call_that_is_handed_back_is_recorded(recorded):
    with with_rules("{use: pytorch}"), gemsattn.enable():
        sdpa(*make_qkv(20, batch=1), is_causal=True)
    assert gemsattn.stats().fallbacks == 1
    assert recorded() == [Case("forward", "bfloat16", 1, 2, 2, 20, 20, 64, 64, ("causal",), top_left=True)]


def test_growing_lengths_are_kept_by_powers_of_two(recorded):
    for len_k in (14, 15, 16, 17, 31, 32):
        gemsattn.explain(*make_qkv(1, len_k, grad=False))
    assert [case.keys for case in recorded()] == [14, 16, 32]
    (calls,) = classes.of_workload(recorded())
    assert calls.region.ranges == {"head_dim": (64, 64), "value_dim": (64, 64), "queries": (1, 1), "keys": (8, 63)}


def test_values_of_another_width_are_another_class():
    cases = [Case("forward", "bfloat16", 1, 2, 2, 300, 300, 192, dim_v) for dim_v in (128, 192)]
    queries = [case.config_key(describe(DEVICE)) for case in cases]
    found = {str(calls): list(map(calls.region.matches, queries)) for calls in classes.of_workload(cases)}
    assert found == {
        "forward bfloat16 dim 192/128 plain": [True, False],
        "forward bfloat16 dim 192 plain": [False, True],
    }


def in_float8(dtype):
    params = make_call([20], [40], "dense", dtype=dtype, key_dtype=FLOAT8)
    return scored(params, descales=(None, *descales(params)[1:]))


CALLS = {
    "window": lambda: describe_call(make_qkv(20, 30, dim_v=32, dtype=torch.float32), Masking(7, 2)),
    "mask": lambda: describe_call(make_qkv(20, 30, batch=2), mask=randn(2, 1, 20, 30) > 0),
    "float32 bias": lambda: describe_call(make_qkv(20), mask=randn(1, 2, 20, 20, dtype=torch.float32).requires_grad_()),
    "dropout": lambda: with_dropout(describe_call(make_qkv(20), CAUSAL, scale=-0.1)),
    "scored": lambda: scored(describe_call(make_qkv(20)), softcap=9.0, alibi_slopes=slopes(2)),
    "split": lambda: describe_call(make_qkv(3, 70, heads=4, key_heads=2))._replace(num_splits=2),
    "packed": lambda: make_call([20, 5, 9], [30, 5, 40], "packed", CAUSAL),
    "cached": lambda: make_call([1, 1], [30, 50], "cached"),
    "paged": lambda: make_call([2, 2], [30, 50], "paged", CAUSAL, page_size=8),
    "mixed": lambda: make_call([40, 1, 1], [50, 30, 9], "paged", CAUSAL),
    "sinks": lambda: scored(describe_call(make_qkv(20)), sinks=randn(2, dtype=torch.float32)),
    "segments": lambda: describe_call(make_qkv(20), Masking(segment_ids=(ints([[0] * 9 + [1] * 11]),) * 2)),
    "fp8 keys": lambda: in_float8(torch.bfloat16),
    "all fp8": lambda: in_float8(FLOAT8),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_recorded_call_is_made_again_and_passes_the_tuners_check(recorded, name):
    params = CALLS[name]()
    if name == "packed":
        params.q.requires_grad_()
    if (out := attend(params, deterministic=name == "window").out).requires_grad:
        out.sum().backward()
    cases, device = recorded(), describe(DEVICE)
    assert (params.batch, *params.longest) in [(case.batch, case.queries, case.keys) for case in cases]
    for case in cases:
        again = case_of(with_names(build(case, DEVICE)), case.config_key(device))
        assert replace(again, query_rows=case.query_rows, key_rows=case.key_rows) == case
    for calls in classes.of_workload(cases):
        assert all(calls.region.matches(case.config_key(device)) for case in calls.probes)
        gemsattn.reset_stats()
        assert Benchmarker(DEVICE).faults(calls, PortableConfig(64, 64, 1)) == []
        assert gemsattn.stats().kernels[f"portable {calls.direction}".replace("_", " ")] > 0


GOOD = json.loads(STORED.read_text())["calls"][1]


def with_call(**changes):
    call = {key: value for key, value in (GOOD | changes).items() if value is not None}
    return json.dumps({"format": 1, "calls": [GOOD, call]})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("import torch", "is no workload from `gemsattn run --record`: Expecting value: line 1"),
        ("[" * 100_000, "is no workload"),
        ("[]", "names no format"),
        ('{"format": 2, "calls": 0}', "has format 2; this version reads format 1"),
        ('{"format": 1}', "no list of calls"),
        ('{"format": 1, "calls": [3]}', "call 1: expected an object"),
        (with_call(keys=None), "call 2: keys is missing"),
        (with_call(length=3), "call 2: unknown key 'length'"),
        (with_call(keys=0), "keys must be a count from 1"),
        (with_call(batch=True), "batch must be a count"),
        (with_call(top_left=1), "top_left must be true or false"),
        (with_call(dtype="int8"), "dtype must be one of"),
        (with_call(features="bias"), "features must be a list of"),
        (with_call(key_heads=4), "not a multiple of the 4 heads"),
        (with_call(key_heads=3), 'imply the features ["grouped", "bias"]'),
        (with_call(features=[]), "a bias gradient needs"),
        (with_call(features=["bias", "deterministic"]), "only a backward has"),
        (with_call(head_dim=600), "accepted are 1 to 576"),
        (with_call(heads=2**31, keys=2**31, queries=2**31), "call 2: "),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_workload_is_named(tmp_path, text, message):
    (tmp_path / "calls.json").write_text(text)
    with pytest.raises(UsageError, match=f"calls.json.*{re.escape(message)}"):
        workload.load(tmp_path / "calls.json")
