"""What autocast would do to a direct call's tensors, had it come through the dispatcher."""

import torch
from torch import Tensor

from ..core.torch_compat import has_autocast


def autocast(tensor: Tensor) -> Tensor:
    kind = tensor.device.type
    eligible = (kind == "cuda" or has_autocast(kind)) and tensor.is_floating_point() and tensor.dtype != torch.float64
    return tensor.to(torch.get_autocast_dtype(kind)) if eligible and torch.is_autocast_enabled(kind) else tensor
