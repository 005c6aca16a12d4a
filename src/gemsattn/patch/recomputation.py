"""A checkpoint must recompute dropout as it first ran, even if the switch has moved: PyTorch's pattern is not ours.

It rewinds the generator to do so. The generator's position therefore says which call is being repeated.
"""

import threading
from collections.abc import Hashable

import torch
from torch import Tensor

from ..core import torch_compat
from ..runtime.device import describe
from . import state

_REMEMBERED = 2**14
_lock = threading.Lock()
# For each position, the states under which it was reached, and whether that call has been recomputed since.
_calls: dict[Hashable, dict[state.State, bool]] = {}


def _position(device: torch.device) -> Hashable:
    if device.type == "cuda":
        generator = torch.cuda.default_generators[device.index]
        return device, generator.initial_seed(), generator.get_offset()
    return device, hash(torch_compat.generator_state(device))


def state_for(query: Tensor, dropout_p: float) -> state.State:
    """The state of the switch that binds this call."""
    current = state.current
    if not dropout_p or not torch_compat.may_be_checkpointed() or not torch_compat.is_real_call(query):
        return current
    if describe(query.device) is None or torch_compat.is_capturing(query):
        return current
    position = _position(query.device)
    with _lock:
        earlier = _calls.pop(position, {})
        if torch_compat.in_backward():
            binding = current if current in earlier else next(reversed(earlier), current)
            _calls[position] = {**earlier, binding: True}
        else:
            binding = current
            _calls[position] = {
                **{seen: False for seen, recomputed in earlier.items() if not recomputed},
                current: False,
            }
        if len(_calls) > _REMEMBERED:
            del _calls[next(iter(_calls))]
    return binding
