"""Which forward a backward op belongs to.

A mark on the storage of the log-sum-exp says whose forward ran, and keeps the extras: the arguments that the backward
op does not receive. Offloading copies that tensor, and ring attention merges several, so we also note the autograd
node of each forward of ours. A backward under any other node follows the switch, since ours is right after either
forward. With dropout it is not, and the generator offset that the forward returned decides.
"""

from collections import OrderedDict
from typing import NamedTuple

from torch import Tensor

from ..core.params import FwdParams
from ..core.torch_compat import is_capturing, newest_node_number, running_node_number
from . import state
from .adapters.calls import OUR_OFFSET, BackwardCall

_MARK = "_gemsattn_forward"
# For each kind of forward that has run in this process, whether it was ours.
_dropout_was_ours: set[bool] = set()
_extras_were_ours: set[bool] = set()
_REMEMBERED = 2**14
_our_nodes: OrderedDict[int | None, bool] = OrderedDict()  # by sequence number, whether the forward had extras


class Mark(NamedTuple):
    """Says whose forward ran, and holds the arguments that its backward op does not receive."""

    ours: bool
    is_original: bool = False  # the log-sum-exp is the forward's own, neither copied nor merged
    alibi_slopes: Tensor | None = None
    used_keys: Tensor | None = None

    @property
    def has_extras(self) -> bool:
        return self.alibi_slopes is not None or self.used_keys is not None

    def completed(self, params: FwdParams) -> FwdParams:
        """Returns a backward's description of the forward, with the extras put back."""
        if not self.has_extras:
            return params
        keys = params.key_sequences and params.key_sequences._replace(used=self.used_keys)
        return params._replace(scoring=params.scoring._replace(alibi_slopes=self.alibi_slopes), key_sequences=keys)


_OURS, _STOCK = Mark(True, True), Mark(False, True)


def leave_mark(
    lse: Tensor | None,
    ours: bool,
    has_dropout: bool,
    alibi_slopes: Tensor | None = None,
    used_keys: Tensor | None = None,
) -> None:
    """Notes whose forward ran, on the storage of its log-sum-exp and under its autograd node."""
    mark = _OURS if ours else _STOCK
    if has_dropout:
        _dropout_was_ours.add(ours)
    if alibi_slopes is not None or used_keys is not None:
        _extras_were_ours.add(ours)
        if ours:  # autograd does not save them, so nothing keeps the caller or the compiler from overwriting them
            mark = Mark(
                True, True, *(each if each is None else each.detach().clone() for each in (alibi_slopes, used_keys))
            )
    if ours:
        node = newest_node_number()  # of which a compiled graph has one for all its calls
        _our_nodes[node] = mark is not _OURS or _our_nodes.get(node, False)
        if len(_our_nodes) > _REMEMBERED:
            _our_nodes.popitem(last=False)
    if lse is not None:
        setattr(lse.untyped_storage(), _MARK, mark)


def _drew_the_pattern(offset: Tensor | None) -> bool:
    """Says whether our forward drew the dropout pattern, by the generator offset that it returned."""
    if offset is None or True not in _dropout_was_ours:
        return False
    if not is_capturing(offset):
        return offset.item() == OUR_OFFSET
    if False in _dropout_was_ours:
        raise NotImplementedError(
            "in a CUDA graph, gemsattn cannot tell if it drew this dropout pattern or PyTorch did"
        )
    return True


def read_mark(lse: Tensor | None) -> Mark | None:
    return None if lse is None else getattr(lse.untyped_storage(), _MARK, None)


def is_under_our_node() -> bool:
    """Says whether the running backward belongs to an autograd node under which a forward of ours ran."""
    return running_node_number() in _our_nodes


def guess_mark(call: BackwardCall) -> Mark:
    """Decides whose backward runs, for a log-sum-exp that has no mark."""
    had_extras = _our_nodes.get(running_node_number())
    if call.params.forward.dropout is not None:
        ours = _drew_the_pattern(call.offset)
    else:
        ours = had_extras is not None or (state.current.enabled and not (call.may_lack_extras and _extras_were_ours))
    if ours and call.may_lack_extras and (True in _extras_were_ours if had_extras is None else had_extras):
        raise NotImplementedError(
            "the log-sum-exp was copied, so gemsattn cannot find the alibi_slopes or seqused_k of its forward"
        )
    return Mark(ours)
