"""Splits an ATen op's arguments into tensors and options, by the op's own schema."""

import marshal
from collections.abc import Hashable
from operator import itemgetter
from typing import Any

from ..core.torch_compat import schema_arguments
from ..ops.prepared import Tensors

# What `FlatCall` and the backward call PyTorch's tensors. One that a later PyTorch adds keeps its own name.
_OUR_NAMES = {
    "query": "q",
    "key": "k",
    "value": "v",
    "attn_bias": "bias",
    "attn_mask": "bias",
    "seqused_k": "used",
    "cum_seq_q": "query_offsets",
    "cum_seq_k": "key_offsets",
    "philox_seed": "seed",
    "rng_state": "seed",
    "grad_out": "dout",
    "grad_out_": "dout",
    "logsumexp": "lse",
}
_WITHOUT_REFERENCES = 2  # the version of `marshal` whose bytes depend on nothing but the values


class Schema:
    """Knows where an op's tensors stand among its arguments.

    The dispatcher drops trailing arguments that equal their defaults. No positional tensor has a default.
    """

    def __init__(self, op: Any) -> None:
        arguments = schema_arguments(op)
        positional = [(name, is_tensor) for name, is_tensor, is_keyword in arguments if not is_keyword]
        places = [place for place, (_, is_tensor) in enumerate(positional) if is_tensor]
        self._keywords = tuple(name for name, is_tensor, is_keyword in arguments if is_tensor and is_keyword)
        self._tensors, self._rest = itemgetter(*places), slice(places[-1] + 1, None)
        self._options = itemgetter(*(place for place in range(places[-1]) if place not in places), self._rest)
        names = [*(positional[place][0] for place in places), *self._keywords]
        self.names = tuple(_OUR_NAMES.get(name, name) for name in names)  # of the tensors that `split` returns
        self.places = {name: place for place, (name, _) in enumerate(positional)}

    def split(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Tensors, Hashable]:
        """Returns a call's tensors, and its other arguments as a cache key."""
        tensors = self._tensors(args)
        if self._keywords:
            tensors += tuple(map(kwargs.get, self._keywords))
            kwargs = {name: value for name, value in kwargs.items() if name not in self._keywords}
        return tensors, marshal.dumps((self._options(args), kwargs), _WITHOUT_REFERENCES)
