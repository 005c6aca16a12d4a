import contextlib
import dataclasses
import functools
import math
import os
import shutil
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest
import torch

import gemsattn
from gemsattn.core import reference
from gemsattn.core.dropout import seeded
from gemsattn.core.params import Dropout, FwdParams, Masking, Scoring
from gemsattn.ops.attend import attend
from gemsattn.runtime import tables
from gemsattn.runtime.device import describe
from gemsattn.runtime.tables.reader import parse_table, read_table
from gemsattn.runtime.tables.schema import Table
from tests.watching import preparing_anew, with_all_backends

ROOT = Path(__file__).parents[1]
ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda", 0) if ON_GPU else torch.device("cpu")
ON_HOPPER = ON_GPU and not torch.version.hip and torch.cuda.get_device_capability() == (9, 0)
FROM_AMPERE = ON_GPU and not torch.version.hip and torch.cuda.get_device_capability() >= (8, 0)
BACKENDS = ("portable", "hopper") if ON_HOPPER else ("portable", "ampere") if FROM_AMPERE else ("portable",)
EMULATING = not ON_GPU and version("triton").startswith("3.6.")  # the emulator reaches into Triton's interpreter
TESTED_BACKENDS = ("portable", "ampere", "hopper") if EMULATING or ON_HOPPER else BACKENDS
needs_hopper = pytest.mark.skipif("hopper" not in TESTED_BACKENDS, reason="needs a Hopper GPU or the emulator")
needs_ampere = pytest.mark.skipif("ampere" not in TESTED_BACKENDS, reason="needs mma.sync or the emulator")
HALF = torch.bfloat16
# For tests that use float32 where there is no GPU, which the Gluon kernels do not take
native_backends = pytest.mark.parametrize("backend", TESTED_BACKENDS if ON_GPU else BACKENDS, indirect=True)

# For fp8 and the deterministic backward, which the Ampere kernels leave to the portable ones
without_ampere = pytest.mark.parametrize(
    "backend", [name for name in TESTED_BACKENDS if name != "ampere"], indirect=True
)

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
    return dataclasses.replace(rule, ranges={name: span for name, span in rule.ranges.items() if name.endswith("_dim")})


def with_config(rule, **changes):
    return dataclasses.replace(rule, config=dataclasses.replace(rule.config, **changes))


@functools.cache
def backend_tables(backend):
    shipped = [rule for table in tables.shipped(describe(DEVICE)).tables for rule in table.rules if rule.config]
    name = {"ampere": "nvidia/sm86.yaml", "hopper": "nvidia/sm90.yaml"}.get(backend)
    own = shipped if name is None else read_table(tables.SHIPPED / name, name).rules
    # Tests are short, and would otherwise never meet the lists of a bias.
    rules = [with_config(rule, survey=True) for rule in own if rule.config and rule.config.family == backend]
    for_both = [
        dataclasses.replace(rule, directions=(direction,))
        for direction in ("bias_gradient", "tangent")
        for rule in shipped
        if direction in rule.directions
    ]
    return tables.Tables([Table(backend, None, (*rules, *map(without_length_limits, rules), *for_both))])


@contextlib.contextmanager
def in_force(*given):
    """Rules for Gluon kernels bring the emulator with them, or on Hopper let the Ampere kernels run."""
    families = {rule.config.family for table in given for rule in table.rules if rule.config}
    with contextlib.ExitStack() as stack:
        if ON_HOPPER and "ampere" in families:
            stack.enter_context(preparing_anew(with_all_backends()))
        if EMULATING and families - {"portable"}:
            from tests.emulator import emulating

            stack.enter_context(emulating())
        yield stack.enter_context(tables.override(tables.Tables(given)))


def only_backend(backend):
    return in_force(*backend_tables(backend).tables)


def preferring(backend):
    """The portable kernels take what the family declines."""
    return in_force(*backend_tables(backend).tables, *backend_tables("portable").tables)


def use_of(backend, block_m, block_n):
    """The settings of a rule with these tiles that the backend takes."""
    return f"family: {backend}, block_m: {block_m}, block_n: {block_n}, stages: {1 if backend == 'ampere' else 2}"


def with_rules(*rules):
    """Puts rules, written in YAML, before the portable ones."""
    table = parse_table(f"{{format: 1, measured_on: null, rules: [{', '.join(rules)}]}}", "test.yaml")
    return in_force(table, *backend_tables("portable").tables)


def randn(*shape, dtype=HALF):
    return torch.randn(*shape, device=DEVICE).to(dtype)


def make_qkv(len_q=None, len_k=None, *, batch=None, heads=2, key_heads=None, dim=64, dim_v=None, dtype=HALF, grad=True):
    """(B, H, L, D) views of (B, L, H, D) tensors, as a model makes them."""
    len_q = size(24, 333) if len_q is None else len_q
    len_k = len_q if len_k is None else len_k
    batch, key_heads = size(1, 2) if batch is None else batch, key_heads or heads
    shapes = (len_q, heads, dim), (len_k, key_heads, dim), (len_k, key_heads, dim_v or dim)
    return [randn(batch, *shape, dtype=dtype).transpose(1, 2).requires_grad_(grad) for shape in shapes]


def additive(visible, fill=-math.inf, dtype=HALF):
    return torch.zeros(visible.shape, dtype=dtype, device=DEVICE).masked_fill(~visible, fill)


def in_form(form, visible, dtype=HALF):
    """A bool mask as it is, in its additive form, or with a random bias on what is visible."""
    if form == "bool":
        return visible
    return additive(visible, dtype=dtype) + (randn(*visible.shape, dtype=dtype) if form == "bias" else 0)


def next_dropout(probability):
    """The dropout that the next call will draw."""
    with torch.random.fork_rng([DEVICE] if ON_GPU else []):
        return seeded(describe_call(make_qkv(0), dropout=Dropout(probability))).dropout


def describe_call(qkv, masking=FULL, scale=None, mask=None, dropout=None):
    params = FwdParams(*qkv, Scoring(qkv[0].shape[3] ** -0.5 if scale is None else scale), masking, dropout)
    return params if mask is None else params.with_dense_mask(mask)


def _learned(mask):
    return [mask] if mask is not None and mask.requires_grad else []


def assert_right(out, qkv, masking=FULL, scale=None, dout=None, mask=None, dropout=None):
    """Holds an output, and its gradients if it has any, to the promised accuracy. Returns them."""
    got = [out]
    if out.requires_grad:
        dout = randn(*out.shape, dtype=out.dtype) if dout is None else dout
        got += torch.autograd.grad(out, [*qkv, *_learned(mask)], dout)
    assert reference.faults(got, describe_call(qkv, masking, scale, mask, dropout), dout) == []
    return got


def assert_one_pattern(out, v, dv):
    """Given `dout = out`. The output is linear in v, so this holds only if both passes drop the same weights."""
    assert (dv.float() * v).sum().item() == pytest.approx(out.float().square().sum().item(), rel=0.01)


def assert_counts(backend, forward=0, backward=0, handled=0, reasons=None, bias_gradient=0, tangent=0):
    """Exactly these kernels ran, and the hooks saw exactly these calls, since the last time this was asked."""
    stats = gemsattn.stats()
    kernels = {f"{backend} forward": forward, f"{backend} backward": backward, "portable bias gradient": bias_gradient}
    kernels["portable tangent"] = tangent
    assert stats.kernels == {name: runs for name, runs in kernels.items() if runs}
    assert (stats.handled, stats.fallbacks, stats.reasons) == (handled, sum((reasons or {}).values()), reasons or {})
    gemsattn.reset_stats()


def check_kernels(backend, qkv, masking=FULL, scale=None, dout=None, mask=None, dropout_p=0):
    qkv = [tensor.detach().requires_grad_() for tensor in qkv]
    dropout = next_dropout(dropout_p) if dropout_p else None
    out = attend(describe_call(qkv, masking, scale, mask, dropout)).out
    got = assert_right(out, qkv, masking, scale, dout, mask, dropout)
    assert_counts(backend, forward=1, backward=1, bias_gradient=len(_learned(mask)))
    return got


def run_python(*args, cwd=ROOT, **environment):
    """A fresh process, without the interpreter unless it switches that on itself."""
    inherited = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    path = os.pathsep.join(filter(None, [str(ROOT / "src"), os.environ.get("PYTHONPATH")]))
    env = {**inherited, "PYTHONPATH": path, **environment}
    done = subprocess.run([sys.executable, *map(str, args)], cwd=cwd, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
