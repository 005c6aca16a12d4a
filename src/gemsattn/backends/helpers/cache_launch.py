"""The launch that appends new tokens to a cache."""

from ...core.layout import TensorRef
from ...core.params import FwdRefs, NewTokens
from ...runtime.launch import Launch
from ...runtime.passes import PassBuilder
from .arguments import descales, extents, sizes
from .cache import Rotary, Strided, append_tokens
from .tiles import padded

_ELEMENTS = 1024  # of a program


def _strided(tensor: TensorRef) -> Strided:
    return Strided(tensor, *(0,) * (4 - len(tensor.shape)), *tensor.strides)


def append(
    builder: PassBuilder, params: FwdRefs, new: NewTokens[TensorRef], turned_q: TensorRef, q_per_token: bool
) -> None:
    (batch, heads, len_q, dim), (_, key_heads, tokens, dim_v) = params.q.shape, new.v.shape
    chunk = _ELEMENTS // padded(max(dim, dim_v))
    rotary, chunks = None, -(-key_heads // chunk)
    if new.cos is not None and new.sin is not None:
        positions, half = new.cos.shape
        rotary = Rotary(_strided(new.cos), _strided(new.sin), positions, half, int(new.interleaved), int(q_per_token))
        tokens, chunks = max(tokens, len_q), chunks + -(-heads // chunk)
    tensors = map(_strided, (new.k, new.v, params.k, params.v, params.q, turned_q))
    args = (*tensors, rotary, descales(params), tokens, sizes(params), extents(params))
    builder.add(Launch(append_tokens, batch * tokens * chunks, args, (dim, dim_v, chunk)))
