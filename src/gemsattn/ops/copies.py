"""Copies of the rare tensors that the kernels cannot read or write where they lie."""

from torch import Tensor

from .. import backends
from ..core.layout import TensorRef, as_stored, has_aligned_rows, is_addressable
from ..core.params import FwdRefs, Sequences
from ..runtime.passes import PassBuilder
from .flat_mods import flatten_mods, with_mods


def _copied(builder: PassBuilder, tensor: TensorRef) -> TensorRef:
    copy = builder.scratch(tensor.shape, tensor.dtype)
    builder.call(Tensor.copy_, copy, tensor)
    return copy


def readable(builder: PassBuilder, tensor: TensorRef) -> TensorRef:
    """Returns the tensor itself, or a dense copy if the kernels cannot address it."""
    return tensor if is_addressable(tensor) else _copied(builder, tensor)


def without_negation(builder: PassBuilder, tensor: TensorRef) -> TensorRef:
    """Copies a tensor only if it is lazily negated. It serves those that the kernels read with any strides."""
    return _copied(builder, tensor) if tensor.is_neg else tensor


def writable(builder: PassBuilder, tensor: TensorRef) -> TensorRef:
    """Returns the tensor itself, or a stand-in for `deliver` to copy from."""
    return tensor if is_addressable(tensor) else builder.scratch(tensor.shape, tensor.dtype)


def deliver(builder: PassBuilder, written: TensorRef, destination: TensorRef) -> None:
    """Copies the stand-in that `writable` returned, if it did, to its destination."""
    if written is not destination:
        builder.call(Tensor.copy_, destination, written)


def readable_bias(builder: PassBuilder, bias: TensorRef, len_k: int) -> TensorRef:
    """Returns a bias whose rows can be read in whole vectors: the bias itself, or a padded copy."""
    bias = as_stored(bias, len_k)
    aligned = bias if has_aligned_rows(bias) else builder.padded_scratch(bias.shape, bias.dtype)
    if aligned is bias or (bias.strides[3] == 1 and not bias.is_neg):
        backends.helpers.copy_aligned(builder, bias, aligned)
    else:
        builder.call(Tensor.copy_, aligned, bias)
    return aligned


def _adjacent(builder: PassBuilder, indices: TensorRef) -> TensorRef:
    return indices if indices.strides[-1] == 1 and not indices.is_neg else _copied(builder, indices)


def _readable_indices(builder: PassBuilder, sequences: Sequences[TensorRef] | None) -> Sequences[TensorRef] | None:
    if sequences is None:
        return None
    return Sequences._make([_adjacent(builder, f) if isinstance(f, TensorRef) else f for f in sequences])


def with_readable_sequences(builder: PassBuilder, params: FwdRefs) -> FwdRefs:
    queries, keys = _readable_indices(builder, params.query_sequences), _readable_indices(builder, params.key_sequences)
    return params._replace(query_sequences=queries, key_sequences=keys)


def with_readable_inputs(builder: PassBuilder, params: FwdRefs) -> FwdRefs:
    """Replaces each input that the kernels cannot read by a copy.

    A bool mask is left as it is, since its form depends on the rule.
    """
    if not (is_addressable(params.q) and is_addressable(params.k) and is_addressable(params.v)):
        q, k, v = (readable(builder, tensor) for tensor in (params.q, params.k, params.v))
        params = params._replace(q=q, k=k, v=v)
    if params.has_sequences:
        params = with_readable_sequences(builder, params)
    scoring = params.scoring
    if scoring.has_tensors:
        scoring = scoring._replace(
            bias=scoring.bias and readable_bias(builder, scoring.bias, params.longest[1]),
            alibi_slopes=scoring.alibi_slopes and without_negation(builder, scoring.alibi_slopes),
            sinks=scoring.sinks and without_negation(builder, scoring.sinks),
            descales=scoring.descales and tuple(each and without_negation(builder, each) for each in scoring.descales),
        )
        params = params._replace(scoring=scoring)
    if (ids := params.masking.segment_ids) is not None:
        ids = _adjacent(builder, ids[0]), _adjacent(builder, ids[1])
        params = params._replace(masking=params.masking._replace(segment_ids=ids))
    if (mods := flatten_mods(params)) is not None:
        params = with_mods(params, mods._replace(tensors=tuple(without_negation(builder, t) for t in mods.tensors)))
    return params
