"""The forward pass of a call that `support` has accepted."""

import torch
from torch import Tensor

from .layout import deliver, empty_like_rows, readable, readable_bias, writable
from .params import FwdParams, Outputs
from .plan import Plan, forward_plan, required_device


def empty_outputs(q: Tensor, v: Tensor, out: Tensor | None = None) -> Outputs:
    if out is None:
        out = empty_like_rows(q, v.shape[3])
    return Outputs(out, q.new_empty(q.shape[:3], dtype=torch.float32))


def with_packed_mask(params: FwdParams) -> FwdParams:
    mask = params.masking.mask
    if mask is None or mask.dtype != torch.bool or params.is_empty:
        return params
    from .masks import pack

    return params.with_dense_mask(pack(mask, params.k.shape[2], required_device(mask.device)))


def with_readable_inputs(params: FwdParams) -> FwdParams:
    params = FwdParams(readable(params.q), readable(params.k), readable(params.v), *params[3:])
    if (bias := params.scoring.bias) is not None:
        return params.with_dense_mask(readable_bias(bias, params.k.shape[2]))
    return with_packed_mask(params)


def forward(params: FwdParams, out: Tensor | None = None, plan: Plan | None = None) -> Outputs:
    outputs = empty_outputs(params.q, params.v, out)
    if params.is_empty:
        outputs.out.zero_()
        outputs.lse.fill_(params.empty_lse)
        return outputs
    plan = plan or forward_plan(params)
    written = outputs if out is None else Outputs(writable(out), outputs.lse)
    plan.run(plan.family.forward(with_readable_inputs(params), written, plan.tiles, plan.device), params.q.device)
    deliver(written.out, outputs.out)
    return outputs
