"""Runs a call on dual tensors between fences, and holds its tangents to the oracle's."""

import torch
from torch.autograd import forward_ad

import gemsattn
from gemsattn.core import reference
from gemsattn.ops.attend import attend
from gemsattn.runtime import tables
from gemsattn.runtime.device import describe
from gemsattn.runtime.tables.schema import Table
from tests.backends.checks import fences
from tests.backends.shipped import call_for
from tests.helpers import DEVICE, in_force, randn


def with_tangents(function, primals, tangents, dtype=None):
    """The output, its tangent and the log-sum-exp's, of a function of tensors by name.

    In `dtype`, a float32 bias or sink stays at least that.
    """

    def cast(name, tensor):
        return tensor.to(dtype if name in "qkv" else torch.promote_types(dtype, tensor.dtype)) if dtype else tensor

    with forward_ad.dual_level(), torch.no_grad():
        given = {name: cast(name, tensor) for name, tensor in primals.items()}
        given |= {name: forward_ad.make_dual(given[name], cast(name, each)) for name, each in tangents.items()}
        (out, tout), (lse, tlse) = map(forward_ad.unpack_dual, function(given))
    return [out, tout, torch.zeros_like(lse) if tlse is None else tlse]


def assert_tangents(got, plainly, primals, tangents):
    """`plainly` takes the tensors and a dtype."""
    exact, unfused = (
        with_tangents(lambda given, dtype=dtype: plainly(given, dtype), primals, tangents, dtype)
        for dtype in (torch.float64, got[0].dtype)
    )
    unfused[2] = unfused[2].float()
    assert reference.compare(got, exact, unfused, ("tout", "tlse")) == []
    return exact


def random_tangents(primals, names):
    return {name: randn(*primals[name].shape, dtype=primals[name].dtype) for name in names}


def inputs_of(params):
    named = dict(zip("qkv", params.qkv, strict=True)) | {"bias": params.scoring.bias, "sinks": params.scoring.sinks}
    return {name: tensor for name, tensor in named.items() if tensor is not None}


def check_tangents(params, tangents=None):
    """Without `tangents`, every input gets a random one. Returns what `with_tangents` does."""

    def on(given):
        scoring = params.scoring._replace(bias=given.get("bias"), sinks=given.get("sinks"))
        return params._replace(q=given["q"], k=given["k"], v=given["v"], scoring=scoring)

    primals = inputs_of(params)
    tangents = tangents or random_tangents(primals, primals)
    gemsattn.reset_stats()
    with fences():
        got = with_tangents(lambda given: attend(on(given)), primals, tangents)
    assert gemsattn.stats().kernels["portable tangent"] == 1
    exact = assert_tangents(got, lambda given, dtype: reference.attention(on(given), dtype), primals, tangents)
    is_coarse = params.scoring.softcap is not None and params.q.dtype != torch.float32  # a GPU's fast tanh
    tolerance = (5e-3 if is_coarse else 1e-4) * max(1, exact[2].abs().max().item())
    torch.testing.assert_close(got[2], exact[2].float(), atol=tolerance, rtol=0)
    return got


def check_tangent_rule(rule):
    shipped = tables.shipped(describe(DEVICE)).tables
    others = [each for table in shipped for each in table.rules if "tangent" not in each.directions]
    with in_force(Table("one", None, (rule, *others))):
        check_tangents(call_for(rule))
