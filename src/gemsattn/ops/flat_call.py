"""`FwdParams` as the flat list of tensors and numbers that a `torch.library` op takes."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from ..core.params import FLOAT8, Dropout, FwdParams, Masking, Scoring, Sequences, T
from ..core.support import Names
from .flat_mods import FlatMods, flatten_mods, mod_names, with_mods

DEFAULT_NAMES = Names()
_NO_SEQUENCES = Sequences()


class FlatCall(NamedTuple):
    """Holds a call as an op's arguments, whose schema is made from these fields.

    Tensors come first, and among them those with a gradient. A call with `mods` goes to ops of its own, which take
    their fields too: a list of tensors would slow autograd for all calls, and `vmap` cannot loop over such an op.
    """

    q: Tensor  # or the stack of q, k and v, `(3, B, H, L, D)`
    k: Tensor | None  # or the stack of k and v
    v: Tensor | None
    bias: Tensor | None
    sinks: Tensor | None
    mask: Tensor | None
    query_ids: Tensor | None
    key_ids: Tensor | None
    seed: Tensor | None
    alibi_slopes: Tensor | None
    q_descale: Tensor | None
    k_descale: Tensor | None
    v_descale: Tensor | None
    query_offsets: Tensor | None
    key_offsets: Tensor | None
    used: Tensor | None
    leftpad: Tensor | None
    block_table: Tensor | None
    batch_index: Tensor | None
    max_queries: int | None
    max_keys: int | None
    appended: int
    dense_keys: bool
    scale: float
    softcap: float | None
    left: int | None
    right: int | None
    top_left: bool
    dropout_p: float
    empty_lse: float
    num_splits: int
    deterministic: bool
    joined_names: str
    false_value: float | None = None
    has_all_keys: bool = True
    mods: FlatMods | None = None

    @property
    def args(self) -> tuple[Any, ...]:
        """Returns the arguments of an op, which `from_args` reads."""
        return (*self[CALL_ARGS], *(self.mods or ()))  # type: ignore[misc]  # mypy takes the slice for an index

    @property
    def tensors(self) -> tuple[Tensor | None, ...]:
        tensors: Any = self[TENSOR_ARGS]
        return tensors if self.mods is None else (*tensors, *self.mods.tensors)

    @property
    def tensor_names(self) -> tuple[str, ...]:
        return TENSOR_NAMES if self.mods is None else (*TENSOR_NAMES, *mod_names(len(self.mods.tensors)))

    @property
    def differentiable_names(self) -> tuple[str, ...]:
        return DIFFERENTIABLE_NAMES if self.mods is None else (*DIFFERENTIABLE_NAMES, *self.mods.score_names)

    @property
    def options(self) -> tuple[Any, ...]:
        """Returns all but the tensors. `from_parts` joins the two."""
        return (*self[OPTION_ARGS], self.mods and self.mods._replace(tensors=()))  # type: ignore[misc]

    @property
    def sources(self) -> list[Tensor]:
        """Returns the one to three tensors that hold q, k and v."""
        return [tensor for tensor in (self.q, self.k, self.v) if tensor is not None]

    @property
    def names(self) -> Names:
        return _split_names(self.joined_names)

    def with_tensors(self, tensors: Mapping[str, Tensor]) -> "FlatCall":
        """Returns the same call, but with these tensors in place of those of their names."""
        named = zip(self.tensor_names, self.tensors, strict=True)
        return from_parts([tensors.get(name, tensor) for name, tensor in named], self.options)


@functools.lru_cache(maxsize=256)
def _split_names(joined: str) -> Names:
    return Names(*joined.split(","))


_TYPES: dict[Any, str] = {Tensor: "Tensor", T: "Tensor", int: "SymInt", float: "float", bool: "bool", str: "str"}
_SCHEMA_TYPES = {**_TYPES, **{kind | None: f"{name}?" for kind, name in _TYPES.items()}}
TENSOR_NAMES = tuple(name for name, kind in FlatCall.__annotations__.items() if kind in (Tensor, Tensor | None))
# Where the parts of a call stand among an op's positional arguments. An op may take more after the call's.
_ARGS = FlatCall._fields.index("mods")
TENSOR_ARGS, OPTION_ARGS = slice(len(TENSOR_NAMES)), slice(len(TENSOR_NAMES), _ARGS)
CALL_ARGS, LATER_ARGS = slice(_ARGS), slice(_ARGS, None)
DIFFERENTIABLE_NAMES = ("q", "k", "v", "bias", "sinks")


def schema(struct: type, prefix: str = "") -> str:
    """Spells the fields of a named tuple as an op's arguments."""
    fields = [(name, kind) for name, kind in struct.__annotations__.items() if name != "mods"]
    return ", ".join(f"{_SCHEMA_TYPES[kind]} {prefix}{name}" for name, kind in fields)


def from_args(args: Sequence[Any]) -> FlatCall:
    if len(args) == _ARGS:
        return FlatCall._make((*args, None))
    mods: list[Any] = [tuple(arg) if isinstance(arg, list) else arg for arg in args[LATER_ARGS]]
    return FlatCall._make((*args[CALL_ARGS], FlatMods(*mods)))


def from_parts(tensors: Sequence[Tensor | None], options: Sequence[Any]) -> FlatCall:
    *others, mods = options
    return FlatCall._make(
        (*tensors[TENSOR_ARGS], *others, mods and mods._replace(tensors=tuple(tensors[len(TENSOR_NAMES) :])))
    )


def unstacked(sources: list[Tensor]) -> list[Tensor]:
    """Returns q, k and v, or their gradients, as views of the tensors that hold them."""
    return sources if len(sources) == 3 else [*sources[:-1], *sources[-1].unbind()]


def flatten(
    params: FwdParams, deterministic: bool = False, names: Names = DEFAULT_NAMES, stack: Tensor | None = None
) -> FlatCall:
    """Returns a call as an op's arguments.

    `stack` holds the last two or all three of q, k and v. It stands in for them, so that it gets one gradient.
    """
    scoring, masking, dropout = params.scoring, params.masking, params.dropout
    queries, keys = params.query_sequences or _NO_SEQUENCES, params.key_sequences or _NO_SEQUENCES
    q_descale, k_descale, v_descale = scoring.descales or (None, None, None)
    query_ids, key_ids = masking.segment_ids or (None, None)
    holds_q = stack is not None and stack.shape[0] == 3
    return FlatCall(
        q=stack if stack is not None and holds_q else params.q,
        k=params.k if stack is None else None if holds_q else stack,
        v=params.v if stack is None else None,
        bias=scoring.bias,
        sinks=scoring.sinks,
        mask=masking.mask,
        query_ids=query_ids,
        key_ids=key_ids,
        seed=None if dropout is None else dropout.seed,
        alibi_slopes=scoring.alibi_slopes,
        q_descale=q_descale,
        k_descale=k_descale,
        v_descale=v_descale,
        query_offsets=queries.offsets,
        key_offsets=keys.offsets,
        used=keys.used,
        leftpad=keys.leftpad,
        block_table=keys.block_table,
        batch_index=keys.batch_index,
        max_queries=queries.max_length,
        max_keys=keys.max_length,
        appended=keys.appended,
        dense_keys=params.key_sequences is None,
        scale=scoring.scale,
        softcap=scoring.softcap,
        left=masking.left,
        right=masking.right,
        top_left=masking.top_left,
        dropout_p=0.0 if dropout is None else dropout.probability,
        empty_lse=params.empty_lse,
        num_splits=params.num_splits,
        deterministic=deterministic,
        joined_names=",".join(names),
        false_value=masking.false_value,
        mods=flatten_mods(params),
    )


def unflatten(call: FlatCall) -> FwdParams:
    q, k, v = unstacked(call.sources)
    descales = (call.q_descale, call.k_descale, call.v_descale) if k.dtype == FLOAT8 else None
    keys = Sequences(
        call.key_offsets, call.max_keys, call.used, call.leftpad, call.block_table, call.batch_index, call.appended
    )
    ids = None if call.query_ids is None or call.key_ids is None else (call.query_ids, call.key_ids)
    params = FwdParams(
        q,
        k,
        v,
        Scoring(call.scale, descales, call.softcap, call.bias, call.alibi_slopes, call.sinks),
        Masking(call.left, call.right, call.top_left, call.mask, ids, call.false_value),
        None if call.seed is None and not call.dropout_p else Dropout(call.dropout_p, call.seed),
        None if call.query_offsets is None else Sequences(call.query_offsets, call.max_queries),
        None if call.dense_keys else keys,
        call.empty_lse,
        call.num_splits,
    )
    return params if call.mods is None else with_mods(params, call.mods)
