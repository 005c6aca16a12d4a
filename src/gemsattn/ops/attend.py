"""Sends a differentiable call to the one who must run it: eager autograd, or the `torch.library` ops."""

from torch import Tensor

from ..core.params import FwdParams, Outputs
from ..core.support import Names
from ..core.torch_compat import has_saved_tensor_hooks, in_forward_ad
from .autograd import attend_as_op
from .eager import Request, attend_eagerly
from .flat_call import DEFAULT_NAMES
from .torch_ops import needs_op


def attend(
    params: FwdParams, deterministic: bool = False, names: Names = DEFAULT_NAMES, stack: Tensor | None = None
) -> Outputs:
    """Runs a differentiable call: eagerly, or as an op if a tracer, mode or checkpoint must see it."""
    if in_forward_ad():  # a tangent would be dropped without a word
        raise NotImplementedError("gemsattn has no forward-mode derivative (jvp, jacfwd, dual tensors)")
    if needs_op(params) or has_saved_tensor_hooks():
        return attend_as_op(params, deterministic, names, stack)
    return attend_eagerly(Request(params, names, deterministic, True, stack))
