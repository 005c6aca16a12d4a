"""Stands in for `flash_attn.layers.rotary`. As in the original, `cos` and `sin` get no gradient."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gemsattn.integrations.stand_ins.rotary import apply_rotary, apply_rotary_emb_torch, rotate_half
from gemsattn.integrations.stand_ins.stacked import qkv_indices

__all__ = [
    "RotaryEmbedding",
    "apply_rotary",
    "apply_rotary_emb",
    "apply_rotary_emb_func",
    "apply_rotary_emb_kv_",
    "apply_rotary_emb_qkv_",
    "apply_rotary_emb_torch",
    "rotate_half",
]


class _Rotation(torch.autograd.Function):
    """Gives a rotation its gradient, which is the opposite rotation, so that no activation is saved.

    `constants` are the tables and positions that `rotate` reads.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, rotate: Callable[..., Tensor], inplace: bool, *constants: Any) -> Tensor:
        ctx.rotate, ctx.no_gradients = rotate, (None,) * (2 + len(constants))
        ctx.save_for_backward(*(each for each in constants if isinstance(each, Tensor)))
        return rotate(x, inplace=inplace, conjugate=False)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        _ = ctx.saved_tensors  # raises if one has been changed in place since the forward
        return ctx.rotate(grad, inplace=False, conjugate=True), *ctx.no_gradients


def apply_rotary_emb(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    inplace: bool = False,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
) -> Tensor:
    """Runs `apply_rotary` with a gradient. Only the result has it, also with `inplace`."""

    def rotate(rows: Tensor, inplace: bool, conjugate: bool) -> Tensor:
        return apply_rotary(rows, cos, sin, seqlen_offsets, cu_seqlens, max_seqlen, interleaved, inplace, conjugate)

    return _Rotation.apply(x, rotate, inplace, cos, sin, seqlen_offsets, cu_seqlens)


apply_rotary_emb_func = apply_rotary_emb


def _rotate_parts(
    stack: Tensor, parts: list[tuple[int | slice, Tensor, Tensor]], interleaved: bool, seqlen_offsets: int | Tensor
) -> Tensor:
    """Rotates in place the parts of `stack` that are given by an index into its third dim, each by its own tables."""

    def rotate(whole: Tensor, inplace: bool, conjugate: bool) -> Tensor:
        whole = whole if inplace else whole.clone(memory_format=torch.contiguous_format)
        rotate_part = partial(apply_rotary, interleaved=interleaved, inplace=True, conjugate=conjugate)
        for index, cos, sin in parts:
            rotate_part(whole[:, :, index], cos, sin, seqlen_offsets)
        return whole

    tables = [table for _, cos, sin in parts for table in (cos, sin)]
    return _Rotation.apply(stack, rotate, True, seqlen_offsets, *tables)


def apply_rotary_emb_qkv_(
    qkv: Tensor,
    cos: Tensor,
    sin: Tensor,
    cos_k: Tensor | None = None,
    sin_k: Tensor | None = None,
    interleaved: bool = False,
    seqlen_offsets: int | Tensor = 0,
    num_heads_q: int | None = None,
) -> Tensor:
    """Rotates q and k in place, in qkv `(B, L, 3, H, D)` or `(B, L, num_heads_q + 2 * Hk, D)`, and returns qkv."""
    q, k = qkv_indices(qkv, num_heads_q)[:2]
    of_keys = k, cos if cos_k is None else cos_k, sin if sin_k is None else sin_k
    return _rotate_parts(qkv, [(q, cos, sin), of_keys], interleaved, seqlen_offsets)


def apply_rotary_emb_kv_(
    kv: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False, seqlen_offsets: int | Tensor = 0
) -> Tensor:
    """Rotates k in place, in kv `(B, L, 2, Hk, D)`, and returns kv."""
    if kv.dim() != 5 or kv.shape[2] != 2:
        raise ValueError(f"kv has shape {tuple(kv.shape)}; it must be (B, L, 2, Hk, D)")
    return _rotate_parts(kv, [(0, cos, sin)], interleaved, seqlen_offsets)


class RotaryEmbedding(torch.nn.Module):
    """Rotates the first `dim` dims of q and k by their positions. With a `scale_base`, it scales them as XPos does.

    The private attributes have the original's names, since models subclass it and read its tables.
    """

    inv_freq: Tensor
    scale: Tensor | None

    def __init__(
        self,
        dim: int,
        base: float = 10000.0,
        interleaved: bool = False,
        scale_base: float | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        super().__init__()
        self.dim, self.base, self.interleaved, self.scale_base = dim, float(base), interleaved, scale_base
        scale = None if scale_base is None else (self._fractions(device) + 0.4) / 1.4
        self.register_buffer("inv_freq", self._compute_inv_freq(device), persistent=False)
        self.register_buffer("scale", scale, persistent=False)
        self._seq_len_cached = 0
        self._cos_cached: Any = None
        self._sin_cached: Any = None
        self._cos_k_cached: Any = None
        self._sin_k_cached: Any = None

    def _fractions(self, device: torch.device | str | None) -> Tensor:
        return torch.arange(0, self.dim, 2, dtype=torch.float32, device=device) / self.dim

    def _compute_inv_freq(self, device: torch.device | str | None = None) -> Tensor:
        return (self.base ** self._fractions(device)).reciprocal()

    def _update_cos_sin_cache(
        self, seqlen: int, device: torch.device | None = None, dtype: torch.dtype | None = None
    ) -> None:
        table = self._cos_cached
        fits = table is not None and seqlen <= self._seq_len_cached and (table.device, table.dtype) == (device, dtype)
        if fits and (not torch.is_grad_enabled() or torch.compiler.is_compiling() or not table.is_inference()):
            return
        self._seq_len_cached = seqlen
        # Casting a model to 16 bits also rounds this buffer, which would spoil the angles of late positions.
        inv_freq = self.inv_freq if self.inv_freq.dtype == torch.float32 else self._compute_inv_freq(device)
        positions = torch.arange(seqlen, dtype=torch.float32, device=device)[:, None]
        angles = positions * inv_freq.to(device)
        cos, sin = angles.cos(), angles.sin()
        if self.scale is not None and self.scale_base is not None:
            decay = self.scale.to(device) ** ((positions - seqlen // 2) / self.scale_base)
            self._cos_k_cached, self._sin_k_cached = (cos / decay).to(dtype), (sin / decay).to(dtype)
            cos, sin = cos * decay, sin * decay
        self._cos_cached, self._sin_cached = cos.to(dtype), sin.to(dtype)

    def forward(
        self,
        qkv: Tensor,
        kv: Tensor | None = None,
        seqlen_offset: int | Tensor = 0,
        max_seqlen: int | None = None,
        num_heads_q: int | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """Rotates in place and returns `qkv`, or with `kv` the pair `(q, kv)`, where the first argument is q alone.

        With a tensor of offsets, `max_seqlen` says how many positions the tables need.
        """
        if max_seqlen is None and not isinstance(seqlen_offset, Tensor):
            max_seqlen = seqlen_offset + qkv.shape[1]
        if max_seqlen is not None:
            self._update_cos_sin_cache(max_seqlen, device=qkv.device, dtype=qkv.dtype)
        elif self._cos_cached is None:
            raise ValueError("seqlen_offset is a tensor, so the first call needs max_seqlen")
        of_queries = self._cos_cached, self._sin_cached
        of_keys = of_queries if self.scale is None else (self._cos_k_cached, self._sin_k_cached)
        if kv is None:
            return apply_rotary_emb_qkv_(qkv, *of_queries, *of_keys, self.interleaved, seqlen_offset, num_heads_q)
        q = apply_rotary_emb(qkv, *of_queries, self.interleaved, True, seqlen_offset)
        return q, apply_rotary_emb_kv_(kv, *of_keys, self.interleaved, seqlen_offset)
