import dataclasses
import functools
import os
import shutil
import subprocess
import sys
from pathlib import Path

import torch

import gemsattn
from gemsattn.ops import reference
from gemsattn.ops.autograd import attend
from gemsattn.ops.params import FwdParams, Masking, Scoring
from gemsattn.runtime import tables
from gemsattn.runtime.device import describe
from gemsattn.runtime.rules import Table, parse_table

ROOT = Path(__file__).parents[1]
ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda", 0) if ON_GPU else torch.device("cpu")
ON_HOPPER = ON_GPU and not torch.version.hip and torch.cuda.get_device_capability() == (9, 0)
FAMILIES = ("portable", "hopper") if ON_HOPPER else ("portable",)
HALF = torch.bfloat16

FULL = Masking()
CAUSAL = Masking(right=0)
TOP_LEFT = Masking(right=0, top_left=True)


def sdpa(*args, **kwargs):
    return torch.nn.functional.scaled_dot_product_attention(*args, **kwargs)


def compile_whole(function, **options):
    """Inductor needs a C++ compiler on the CPU. Without one the same graph runs op by op."""
    backend = "inductor" if ON_GPU or shutil.which("g++") else "aot_eager"
    return torch.compile(function, fullgraph=True, backend=backend, **options)


def size(interpreted, on_gpu):
    return on_gpu if ON_GPU else interpreted


def without_length_limits(rule):
    return dataclasses.replace(rule, ranges={name: span for name, span in rule.ranges.items() if name == "head_dim"})


@functools.cache
def _family_tables(family):
    shipped = [rule for table in tables.shipped(describe(DEVICE)).tables for rule in table.rules]
    rules = [rule for rule in shipped if rule.tiles and rule.tiles.family == family]
    return tables.Tables([Table(family, None, (*rules, *map(without_length_limits, rules)))])


def only_family(family):
    return tables.override(_family_tables(family))


def with_rules(*rules):
    """Puts rules, written in YAML, before the portable ones."""
    table = parse_table(f"{{format: 1, measured_on: null, rules: [{', '.join(rules)}]}}", "test.yaml")
    return tables.override(tables.Tables([table, *_family_tables("portable").tables]))


def randn(*shape, dtype=HALF):
    return torch.randn(*shape, device=DEVICE).to(dtype)


def make_qkv(len_q=None, len_k=None, *, batch=None, heads=2, key_heads=None, dim=64, dim_v=None, dtype=HALF, grad=True):
    """(B, H, L, D) views of (B, L, H, D) tensors, as a model makes them."""
    len_q = size(24, 333) if len_q is None else len_q
    len_k = len_q if len_k is None else len_k
    batch, key_heads = size(1, 2) if batch is None else batch, key_heads or heads
    shapes = (len_q, heads, dim), (len_k, key_heads, dim), (len_k, key_heads, dim_v or dim)
    return [randn(batch, *shape, dtype=dtype).transpose(1, 2).requires_grad_(grad) for shape in shapes]


def describe_call(qkv, masking=FULL, scale=None):
    return FwdParams(*qkv, Scoring(qkv[0].shape[3] ** -0.5 if scale is None else scale), masking)


def assert_right(out, qkv, masking=FULL, scale=None, dout=None):
    """Holds an output, and its gradients if it has any, to the promised accuracy. Returns them."""
    got = [out]
    if out.requires_grad:
        dout = randn(*out.shape, dtype=out.dtype) if dout is None else dout
        got += torch.autograd.grad(out, qkv, dout)
    assert reference.faults(got, describe_call(qkv, masking, scale), dout) == []
    return got


def assert_counts(family, forward=0, backward=0, handled=0, reasons=None):
    """Exactly these kernels ran, and the hooks saw exactly these calls, since the last time this was asked."""
    stats = gemsattn.stats()
    kernels = {f"{family} forward": forward, f"{family} backward": backward}
    assert stats.kernels == {name: runs for name, runs in kernels.items() if runs}
    assert (stats.handled, stats.fallbacks, stats.reasons) == (handled, sum((reasons or {}).values()), reasons or {})
    gemsattn.reset_stats()


def check_kernels(family, qkv, masking=FULL, scale=None, dout=None):
    qkv = [tensor.detach().requires_grad_() for tensor in qkv]
    got = assert_right(attend(describe_call(qkv, masking, scale)).out, qkv, masking, scale, dout)
    assert_counts(family, forward=1, backward=1)
    return got


def run_python(*args, cwd=ROOT, **environment):
    """A fresh process, without the interpreter unless it switches that on itself."""
    inherited = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    env = {**inherited, "PYTHONPATH": str(ROOT / "src"), **environment}
    done = subprocess.run([sys.executable, *map(str, args)], cwd=cwd, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
