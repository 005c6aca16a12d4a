"""Which tensor subclasses have values for the kernels to read, and what PyTorch's causal biases stand for."""

import sys

import torch
from torch import Tensor

from ..core.params import Masking
from ..core.torch_compat import is_real_call


def causal_masking(mask: object) -> Masking | None:
    """Returns the band of a `causal_upper_left` or a `causal_lower_right`, and `None` for anything else."""
    # Importing it would load Dynamo, and whoever holds such a mask has imported it already.
    module = sys.modules.get("torch.nn.attention.bias")
    if module is None or type(mask) is not module.CausalBias:
        return None
    return Masking(right=0, top_left=mask.variant == module.CausalVariant.UPPER_LEFT)  # type: ignore[attr-defined]


def lacks_values(tensor: Tensor) -> bool:
    """Says whether a subclass makes its values only on request, or has neither memory nor inner tensors.

    A wrapper that declares its inner tensors, such as a DTensor, hands them to our ops. A fake tensor runs no kernel.
    """
    kind = type(tensor)
    if hasattr(kind, "materialize") or hasattr(kind, "_materialize"):
        return True
    if hasattr(kind, "__tensor_flatten__") or torch.compiler.is_compiling() or not is_real_call():
        return False
    is_wrapper = _sees_ops(kind) and tensor.untyped_storage().device.type != "meta"
    return is_wrapper and tensor.numel() > 0 and tensor.data_ptr() == 0


def _sees_ops(kind: type[Tensor]) -> bool:
    return kind.__torch_dispatch__ is not Tensor.__torch_dispatch__


def redefines_functions(tensor: Tensor) -> bool:
    """Says whether a subclass gives PyTorch's functions meanings of its own, and lets our ops read its bare memory."""
    kind = type(tensor)
    if _sees_ops(kind) or kind.__torch_function__ is torch.nn.Parameter.__torch_function__:  # which is switched off
        return False
    return any("__torch_function__" in base.__dict__ for base in kind.__mro__ if base is not Tensor)
