"""The C++ API of FlashAttention 2: its argument order and its return tuples. Autograd does not see these calls."""

from collections.abc import Iterable

import torch
from torch import Tensor

from ..ops.backward import backward
from ..ops.dropout import draw_seed
from ..ops.forward import forward
from ..ops.internals import hide_from_dynamo
from ..ops.params import BwdParams, Dropout, FwdParams, Outputs
from ..ops.support import Names
from . import checks
from .flash_args import swap_heads_and_rows, translate

NAMES = Names(dropout="p_dropout", causal="is_causal")


def _target(given: Tensor | None, inputs: Iterable[Tensor]) -> Tensor | None:
    """Where the kernels may write a result: not into memory that they might still be reading."""
    if given is None or given.untyped_storage().data_ptr() in {t.untyped_storage().data_ptr() for t in inputs}:
        return None
    return swap_heads_and_rows(given)


def _result(written: Tensor, given: Tensor | None, target: Tensor | None) -> Tensor:
    if given is None:
        return swap_heads_and_rows(written)
    if target is None:
        return given.copy_(swap_heads_and_rows(written))
    torch.autograd.graph.increment_version(given)
    return given


def _check_generator(gen: torch.Generator | None) -> None:
    if gen is not None and not isinstance(gen, torch.Generator):
        raise TypeError(f"gen must be a torch.Generator or None, got {type(gen).__name__}")


def _with_rng_state(params: FwdParams, rng_state: Tensor) -> FwdParams:
    return params._replace(dropout=Dropout(params.dropout.probability, rng_state[0])) if params.dropout else params


@hide_from_dynamo
def mha_fwd(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    p_dropout: float = 0.0,
    softmax_scale: float | None = None,
    is_causal: bool = False,
    window_size_left: int = -1,
    window_size_right: int = -1,
    softcap: float = 0.0,
    return_softmax: bool = False,
    gen: torch.Generator | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The forward of `flash_attn_func`, into `out` if given. Returns `(out, softmax_lse, p, rng_state)`.

    `p` is empty. `rng_state` holds dropout's seed, for `mha_bwd`; without dropout it is zeros and nothing is drawn.
    """
    with torch.no_grad():
        params = translate(
            q,
            k,
            v,
            NAMES,
            dropout_p=p_dropout,
            softmax_scale=softmax_scale,
            causal=is_causal,
            window_size=(window_size_left, window_size_right),
            softcap=softcap,
            alibi_slopes=alibi_slopes,
        )
        if return_softmax and params.dropout is None:
            raise ValueError("return_softmax=True needs p_dropout > 0")
        if return_softmax:
            raise NotImplementedError("return_softmax=True is not supported yet")
        _check_generator(gen)
        if params.dropout is not None and gen is not None and gen.device.type != q.device.type:
            raise ValueError(f"gen is on device {gen.device}, but q is on {q.device}")
        if out is not None:
            checks.destination("out", out, (*q.shape[:3], v.shape[3]), like=q)
        checks.in_memory(q=q, k=k, v=v, out=out)
        target = _target(out, (q, k, v))
        rng_state = q.new_zeros(2, dtype=torch.int64)
        if params.dropout is not None:
            rng_state[0] = draw_seed(q.device, gen)
        written, lse = forward(_with_rng_state(params, rng_state), target)
        return _result(written, out, target), lse, q.new_empty(0), rng_state


@hide_from_dynamo
def mha_bwd(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor | None = None,
    dk: Tensor | None = None,
    dv: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    p_dropout: float = 0.0,
    softmax_scale: float | None = None,
    is_causal: bool = False,
    window_size_left: int = -1,
    window_size_right: int = -1,
    softcap: float = 0.0,
    deterministic: bool = False,
    gen: torch.Generator | None = None,
    rng_state: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The gradients of `mha_fwd`, into `dq`, `dk` and `dv` where given. Returns `(dq, dk, dv, softmax_d)`.

    `softmax_d` is `sum(out * dout)` in float32, of shape `(B, H, Lq rounded up to 128)`.
    """
    with torch.no_grad():
        params = translate(
            q,
            k,
            v,
            NAMES,
            dropout_p=p_dropout,
            softmax_scale=softmax_scale,
            causal=is_causal,
            window_size=(window_size_left, window_size_right),
            softcap=softcap,
            alibi_slopes=alibi_slopes,
        )
        for name, tensor in (("dout", dout), ("out", out)):
            checks.matches(name, tensor, (*q.shape[:3], v.shape[3]), q.dtype, q.device)
        checks.matches("softmax_lse", softmax_lse, params.q.shape[:3], torch.float32, q.device)
        _check_generator(gen)
        if rng_state is not None:
            checks.dense(rng_state=rng_state)
        if params.dropout is not None:
            if rng_state is None:
                raise ValueError("p_dropout > 0 needs the rng_state that mha_fwd returned")
            checks.matches("rng_state", rng_state, (2,), torch.int64, q.device)
            checks.in_memory(rng_state=rng_state)
            params = _with_rng_state(params, rng_state)
        for name, grad, source in (("dq", dq, q), ("dk", dk, k), ("dv", dv, v)):
            if grad is not None:
                checks.destination(name, grad, source.shape, like=q)
        checks.in_memory(dout=dout, q=q, k=k, v=v, out=out, softmax_lse=softmax_lse, dq=dq, dk=dk, dv=dv)
        checks.apart(dq=dq, dk=dk, dv=dv)
        given = (dq, dk, dv)
        targets = [_target(grad, (dout, q, k, v, out, softmax_lse)) for grad in given]
        outputs = Outputs(swap_heads_and_rows(out), softmax_lse)
        grads, softmax_d = backward(BwdParams(params, outputs, swap_heads_and_rows(dout), bool(deterministic)), targets)
        dq, dk, dv = map(_result, grads, given, targets)
        return dq, dk, dv, softmax_d
