"""`memory_efficient_attention` and its variants."""

import torch
from torch import Tensor

from ..api import checks
from ..api.attention import attention, gradients
from ..core.params import output_dtype as natural_dtype
from . import sequences
from .common import Bias, Inputs
from .heads import head_shape, with_flat_heads
from .operators import AttentionOp, BwOp, FwOp, check_op, check_pair
from .translation import OUTPUT_DTYPES, as_call, backward_params


def _lse_shape(query: Tensor) -> tuple[int, ...]:
    return query.shape[0], *head_shape(query), query.shape[1]


def _output_shape(inputs: Inputs) -> tuple[int, ...]:
    return *inputs.query.shape[:-1], inputs.value.shape[-1]


def _attend(inputs: Inputs, return_lse: bool) -> tuple[Tensor, ...]:
    call = as_call(inputs)
    result = attention(
        call.q, call.k, call.v, **call.options, deterministic=inputs.deterministic, return_lse=return_lse
    )
    out = (result[0] if return_lse else result).reshape(_output_shape(inputs))
    out = out.to(inputs.output_dtype or (torch.float32 if inputs.is_partial else out.dtype))
    return (out, result[1].reshape(_lse_shape(inputs.query))) if return_lse else (out,)


def _attend_detached(inputs: Inputs, return_lse: bool) -> tuple[Tensor, ...]:
    with torch.no_grad():
        # A view made without gradients could not be changed in place.
        return tuple([tensor.detach() for tensor in _attend(inputs, return_lse)])


def _refuse_dropout(p: float) -> None:
    if checks.number("p", p) != 0:
        raise NotImplementedError(f"p must be 0, got {p}: only autograd carries a dropout pattern to the backward")


def memory_efficient_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_bias: Bias = None,
    p: float = 0.0,
    scale: float | None = None,
    *,
    op: AttentionOp | None = None,
    output_dtype: torch.dtype | None = None,
    deterministic: bool = False,
) -> Tensor:
    """Returns `dropout(softmax(scale * query @ key.T + attn_bias), p) @ value`, with gradients.

    The inputs are `(B, M, K)`, `(B, M, H, K)` or `(B, M, G, H, K)`. The output has the query's shape, with the value's
    last dimension.
    """
    check_pair(op)
    return _attend(Inputs(query, key, value, attn_bias, p, scale, output_dtype, False, deterministic), False)[0]


def memory_efficient_attention_forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_bias: Bias = None,
    p: float = 0.0,
    scale: float | None = None,
    *,
    op: type[FwOp] | None = None,
    output_dtype: torch.dtype | None = None,
    deterministic: bool = False,
) -> Tensor:
    """Runs `memory_efficient_attention` without autograd."""
    check_op(op, FwOp)
    inputs = Inputs(query, key, value, attn_bias, p, scale, output_dtype, False, deterministic)
    return _attend_detached(inputs, False)[0]


def memory_efficient_attention_forward_requires_grad(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_bias: Bias = None,
    p: float = 0.0,
    scale: float | None = None,
    *,
    op: type[FwOp] | None = None,
    output_dtype: torch.dtype | None = None,
    deterministic: bool = False,
) -> tuple[Tensor, Tensor]:
    """Returns the output and the log-sum-exp, without autograd, for `memory_efficient_attention_backward`.

    The log-sum-exp is float32 `(B, H, M)` or `(B, G, H, M)`.
    """
    check_op(op, FwOp)
    _refuse_dropout(p)
    out, lse = _attend_detached(
        Inputs(query, key, value, attn_bias, p, scale, output_dtype, False, deterministic), True
    )
    return out, lse


def memory_efficient_attention_partial(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_bias: Bias = None,
    p: float = 0.0,
    scale: float | None = None,
    *,
    op: AttentionOp | type[FwOp] | None = None,
    output_dtype: torch.dtype | None = None,
    _allow_backward: bool = True,
    deterministic: bool = False,
) -> tuple[Tensor, Tensor]:
    """Returns the output, float32 by default, and the log-sum-exp on a part of the keys, for `merge_attentions`."""
    check_pair(op if isinstance(op, (tuple, list)) else (op, None))
    attend = _attend if checks.flag("_allow_backward", _allow_backward) else _attend_detached
    out, lse = attend(Inputs(query, key, value, attn_bias, p, scale, output_dtype, True, deterministic), True)
    return out, lse


def _in_kernel_layout(name: str, tensor: Tensor, inputs: Inputs, q: Tensor, dtype: torch.dtype) -> Tensor:
    """Checks an output or its gradient, and returns it in the kernels' dtype and layout."""
    checks.dense(**{name: tensor})
    tensor = tensor.to(dtype) if tensor.dtype in OUTPUT_DTYPES else tensor
    checks.matches(name, tensor, _output_shape(inputs), dtype, q.device)
    return with_flat_heads(tensor).reshape(*q.shape[:-1], tensor.shape[-1])


def memory_efficient_attention_backward(
    grad: Tensor,
    output: Tensor,
    lse: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_bias: Bias = None,
    p: float = 0.0,
    scale: float | None = None,
    *,
    op: type[BwOp] | None = None,
    deterministic: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns dq, dk and dv, without autograd. `output` and `lse` may have been merged over more keys than these."""
    check_op(op, BwOp)
    _refuse_dropout(p)
    inputs = Inputs(query, key, value, attn_bias, p, scale)
    with torch.no_grad():
        call = as_call(inputs, share_heads=False)  # each head needs its own gradient
        params = backward_params(call)
        dout = _in_kernel_layout("grad", grad, inputs, call.q, natural_dtype(params.q))
        out = _in_kernel_layout("output", output, inputs, call.q, dout.dtype)
        checks.matches("lse", lse, _lse_shape(query), torch.float32, query.device)
        is_dense = call.mask.layout == "dense"
        lse = lse.flatten(1, -2) if is_dense else lse.flatten(0, -2)
        dq, dk, dv = gradients(params, dout, out, lse, deterministic)
        if not is_dense:
            dk, dv = [sequences.key_gradient(part, call.mask, key.shape[1]) for part in (dk, dv)]
        return dq.reshape(query.shape).detach(), dk.reshape(key.shape).detach(), dv.reshape(value.shape).detach()
