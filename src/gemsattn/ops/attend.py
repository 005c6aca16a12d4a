"""Sends a differentiable call to the one who must run it: eager autograd, the `torch.library` ops or the transforms."""

from torch import Tensor

from ..core.params import FwdParams, Outputs
from ..core.support import Names
from ..core.torch_compat import has_saved_tensor_hooks, in_forward_ad, in_transform, may_have_tangents
from .autograd import attend_as_op
from .eager import Request, attend_eagerly
from .flat_call import DEFAULT_NAMES, flatten
from .torch_ops import needs_op
from .transforms import attend_transformed


def attend(
    params: FwdParams, deterministic: bool = False, names: Names = DEFAULT_NAMES, stack: Tensor | None = None
) -> Outputs:
    """Runs a differentiable call: eagerly, or as an op if a transform, tracer, mode or checkpoint must see it."""
    if in_forward_ad() and may_have_tangents(*flatten(params).tensors):
        return attend_transformed(params, deterministic, names)
    if not (needs_op(params) or has_saved_tensor_hooks()):
        return attend_eagerly(Request(params, names, deterministic, True, stack))
    if in_transform():
        return attend_transformed(params, deterministic, names)
    return attend_as_op(params, deterministic, names, stack)
