"""Maps an entry point's tensors to those of a call, and replaces each by a `TensorRef` for a backend."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..core.layout import TensorRef
from ..core.params import Dropout, FwdParams, FwdRefs, Masking, Scoring, Sequences
from ..runtime.passes import PassBuilder
from .flat_call import TENSOR_NAMES, FlatCall, from_parts
from .flat_mods import MOD, flatten_mods, mod_names, with_mods
from .prepared import Tensors

_QUERY_ROWS, _KEY_ROWS = ("q", "out", "dout", "dq"), ("k", "v", "dk", "dv")
_RANKS = {"mask": 4, "bias": 4, "query_ids": 2, "key_ids": 2}  # the caller may leave out leading dimensions


class Binding(NamedTuple):
    """Says in which slot of a pass's tensors each tensor of a call lies, and in what layout.

    The names are `FlatCall`'s, and as there, q or k may be a stack that also holds the tensors after it.
    """

    slots: Mapping[str, int]  # of the tensors that are present
    tokens_first: bool = False  # the caller's rows are `(B, L, H, D)`, or `(total, H, D)` if they are packed

    def with_slots(self, **slots: int) -> "Binding":
        return Binding({**self.slots, **slots}, self.tokens_first)

    def _is_packed(self, name: str) -> bool:
        if name in _KEY_ROWS:
            return "key_offsets" in self.slots and "block_table" not in self.slots
        return "query_offsets" in self.slots

    def kernel_view(self, name: str, tensor: Tensor) -> Tensor:
        """Views a caller's tensor, or its gradient, as `FwdParams` has it."""
        if name in _RANKS:
            return tensor[(None,) * (_RANKS[name] - tensor.dim())]
        if not self.tokens_first or name not in (*_QUERY_ROWS, *_KEY_ROWS, "lse", "dlse"):
            return tensor
        if self._is_packed(name):
            tensor = tensor.unsqueeze(0)
        if name in ("lse", "dlse"):
            return tensor
        return tensor.transpose(1, 2) if tensor.dim() == 4 else tensor.permute(2, 0, 3, 1, 4)

    def caller_view(self, name: str, tensor: Tensor) -> Tensor:
        """Undoes `kernel_view`, for rows and the log-sum-exp."""
        if not self.tokens_first:
            return tensor
        if name != "lse":
            tensor = tensor.transpose(1, 2) if tensor.dim() == 4 else tensor.permute(1, 3, 0, 2, 4)
        return tensor.squeeze(0) if self._is_packed(name) else tensor

    def view_of(self, name: str, tensors: Tensors) -> Any:
        """Returns the kernels' view of one of a call's tensors, or `None`."""
        tensor = tensors[self.slots[name]] if name in self.slots else None
        return None if tensor is None else self.kernel_view(name, tensor)

    def flat_call(self, tensors: Tensors, options: Sequence[Any]) -> FlatCall:
        names = (*TENSOR_NAMES, *mod_names(sum(name.startswith(MOD) for name in self.slots)))
        return from_parts([self.view_of(name, tensors) for name in names], options)


def binding_of(names: Sequence[str], tensors: Tensors, tokens_first: bool = False) -> Binding:
    return Binding({name: slot for slot, name in enumerate(names) if tensors[slot] is not None}, tokens_first)


def bind(builder: PassBuilder, params: FwdParams, binding: Binding) -> FwdRefs:
    """Puts a `TensorRef` in the place of each tensor, which must be a view of the one in its slot."""
    slots = binding.slots

    def ref(name: str, view: Tensor | None) -> Any:
        return None if view is None else builder.ref(slots[name], view)

    scoring: Scoring[Any] = params.scoring
    if scoring.has_tensors:
        descales = scoring.descales and tuple(map(ref, ("q_descale", "k_descale", "v_descale"), scoring.descales))
        bias, slopes = ref("bias", scoring.bias), ref("alibi_slopes", scoring.alibi_slopes)
        scoring = scoring._replace(descales=descales, bias=bias, alibi_slopes=slopes, sinks=ref("sinks", scoring.sinks))
    masking: Masking[Any] = params.masking
    if masking.mask is not None or masking.segment_ids is not None:
        ids = masking.segment_ids and (ref("query_ids", masking.segment_ids[0]), ref("key_ids", masking.segment_ids[1]))
        masking = masking._replace(mask=ref("mask", masking.mask), segment_ids=ids)
    queries: Sequences[Any] | None = params.query_sequences
    if queries is not None:
        queries = queries._replace(offsets=ref("query_offsets", queries.offsets))
    keys: Sequences[Any] | None = params.key_sequences
    if keys is not None:
        indices = {name: ref(name, getattr(keys, name)) for name in ("used", "leftpad", "block_table", "batch_index")}
        keys = keys._replace(offsets=ref("key_offsets", keys.offsets), **indices)
    dropout: Any = params.dropout and Dropout(params.dropout.probability, ref("seed", params.dropout.seed))
    k_slot = slots.get("k", slots["q"])
    q, k, v = (
        builder.ref(slots["q"], params.q),
        builder.ref(k_slot, params.k),
        builder.ref(slots.get("v", k_slot), params.v),
    )
    refs = FwdParams(q, k, v, scoring, masking, dropout, queries, keys, params.empty_lse, params.num_splits)
    if (mods := flatten_mods(params)) is None:
        return refs
    return with_mods(refs, mods._replace(tensors=tuple(map(ref, mod_names(len(mods.tensors)), mods.tensors))))


def new_result(builder: PassBuilder, binding: Binding, name: str, example: Tensor) -> TensorRef:
    """Has each call allocate a result in the caller's layout. The example is in the kernels'."""
    return builder.ref(builder.add_result(binding.caller_view(name, example)), example)


def new_lse(builder: PassBuilder, binding: Binding, params: FwdRefs) -> TensorRef:
    batch, heads, rows, _ = params.q.shape
    drops_batch = binding.tokens_first and params.query_offsets is not None
    lse = builder.result((heads, rows) if drops_batch else (batch, heads, rows), torch.float32)
    return TensorRef(lse.slot, 0, (batch, heads, rows), (heads * rows, rows, 1), torch.float32)
