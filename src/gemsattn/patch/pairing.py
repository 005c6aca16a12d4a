"""Which forward a backward op belongs to.

A mark on the storage of the log-sum-exp says whose forward ran, and keeps the extras: the arguments that the backward
op does not receive. If offloading has copied that tensor, or ring attention has merged several, the backward follows
the switch; but with dropout a mixed pair would be wrong, and it reads the offset.
"""

from typing import NamedTuple

from torch import Tensor

from ..core.params import FwdParams
from ..core.torch_compat import is_capturing
from . import state
from .adapters.calls import OUR_OFFSET, BackwardCall, ForwardCall

_MARK = "_gemsattn_forward"
# For each kind of forward that has run in this process, whether it was ours.
_dropout_was_ours: set[bool] = set()
_extras_were_ours: set[bool] = set()


class Mark(NamedTuple):
    ours: bool
    is_original: bool = False  # the log-sum-exp is the forward's own, neither copied nor merged
    alibi_slopes: Tensor | None = None
    used_keys: Tensor | None = None

    @property
    def has_extras(self) -> bool:
        return self.alibi_slopes is not None or self.used_keys is not None

    def completed(self, params: FwdParams) -> FwdParams:
        if not self.has_extras:
            return params
        keys = params.key_sequences and params.key_sequences._replace(used=self.used_keys)
        return params._replace(scoring=params.scoring._replace(alibi_slopes=self.alibi_slopes), key_sequences=keys)


def _copies_of_extras(params: FwdParams) -> list[Tensor | None]:
    """Autograd does not save them, so nothing keeps the caller or the compiler from overwriting them."""
    extras = params.scoring.alibi_slopes, params.key_sequences and params.key_sequences.used
    return [tensor.detach().clone() if isinstance(tensor, Tensor) else None for tensor in extras]


def leave_mark(lse: Tensor | None, call: ForwardCall, ours: bool) -> None:
    if lse is not None:
        extras = _copies_of_extras(call.params) if ours and call.has_extras else []
        setattr(lse.untyped_storage(), _MARK, Mark(ours, True, *extras))
    if call.params.dropout is not None:
        _dropout_was_ours.add(ours)
    if call.has_extras:
        _extras_were_ours.add(ours)


def _drew_the_pattern(offset: Tensor | None) -> bool:
    if offset is None or True not in _dropout_was_ours:
        return False
    if not is_capturing(offset):
        return offset.item() == OUR_OFFSET
    if False in _dropout_was_ours:
        raise NotImplementedError(
            "in a CUDA graph, gemsattn cannot tell if it drew this dropout pattern or PyTorch did"
        )
    return True


def find_mark(call: BackwardCall) -> Mark:
    lse = call.params.outputs.lse
    if lse is not None and (mark := getattr(lse.untyped_storage(), _MARK, None)) is not None:
        return mark
    if call.params.forward.dropout is None:
        return Mark(state.current.enabled and not (call.may_lack_extras and _extras_were_ours))
    ours = _drew_the_pattern(call.offset)
    if ours and call.may_lack_extras and True in _extras_were_ours:
        raise NotImplementedError(
            "the log-sum-exp was copied, so gemsattn cannot tell if this forward had alibi_slopes or seqused_k"
        )
    return Mark(ours)
