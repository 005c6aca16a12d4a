"""Translates xformers' arguments to those of `attention`."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..api import checks
from ..api.attention import translate
from ..core.params import FLOAT8, FwdParams
from . import heads, sequences
from .common import Inputs
from .description import Description
from .recognition import describe

OUTPUT_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


class Call(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    options: dict[str, Any]  # of `attention` and `translate`
    mask: Description


def check_output_dtype(dtype: torch.dtype | None) -> None:
    if dtype is not None and dtype not in OUTPUT_DTYPES:
        raise TypeError(f"output_dtype must be None, float16, bfloat16, float32 or float64, got {dtype!r}")


def _probability(p: float) -> float:
    p = checks.number("p", p)
    if not 0 <= p <= 1:
        raise ValueError(f"p must be between 0 and 1, got {p}")
    return p


def as_call(inputs: Inputs, *, share_heads: bool = True) -> Call:
    """Checks the inputs and translates them to a call of `attention`.

    With `share_heads`, key heads of stride 0 become one head, which the kernels read once for the whole group.
    """
    heads.check_shapes(inputs.query, inputs.key, inputs.value)
    check_output_dtype(inputs.output_dtype)
    q, q_scale = heads.unscaled("query", inputs.query)
    k, k_scale = heads.unscaled("key", inputs.key)
    v, v_scale = heads.unscaled("value", inputs.value)
    mask = describe(inputs.attn_bias)

    if share_heads and heads.repeats_one_head(k) and heads.repeats_one_head(v):
        groups = k.shape[2] if k.dim() == 5 else 1
        scales_agree = all(scale is None or scale.shape[1] <= groups for scale in (q_scale, k_scale, v_scale))
        # Heads that do not fit the query's stay, for `attention` to refuse.
        if scales_agree and k.shape[-2] > 1 and q.shape[-2] % k.shape[-2] == 0:
            k, v = k[..., :1, :], v[..., :1, :]

    batch = q.shape[0] if mask.layout == "dense" else sequences.count(mask)
    options = {
        "scale": inputs.scale,
        "causal": mask.causal,
        "window": mask.window,
        "bias": None if mask.bias is None else heads.flat_bias(mask.bias, q, k),
        "dropout_p": _probability(inputs.p),
        "q_descale": heads.descale("query", q_scale, batch, k),
        "k_descale": heads.descale("key", k_scale, batch, k),
        "v_descale": heads.descale("value", v_scale, batch, k),
    }
    q, k, v = heads.with_flat_heads(q), heads.with_flat_heads(k), heads.with_flat_heads(v)
    if mask.layout == "dense":
        return Call(q, k, v, options, mask)
    sequences.check(mask, q, k)
    mask = sequences.mark_truncated(mask, k.shape[1])
    options.update(sequences.options(mask, k.shape[1]))
    return Call(q.squeeze(0), sequences.view_keys(k, mask), sequences.view_keys(v, mask), options, mask)


def forward_params(call: Call) -> FwdParams:
    return translate(call.q, call.k, call.v, **call.options)


def backward_params(call: Call) -> FwdParams:
    if call.k.dtype == FLOAT8:
        raise NotImplementedError(f"key has dtype {FLOAT8}, which has a backward only under autograd")
    return forward_params(call)
