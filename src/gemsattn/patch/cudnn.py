"""The hook that counts the calls of cuDNN's own op, as jagged tensors make them where no other backend is allowed.

It stands at the autograd key. At the backend's, every dense call that PyTorch runs on cuDNN would pay for it.
"""

from collections.abc import Callable
from typing import Any

from ..core.support import UnsupportedReason
from ..core.torch_compat import hide_from_dynamo, is_real_call
from . import fallback, state
from .stock import this_thread

_DIRECT = UnsupportedReason(
    "cuDNN's own op", "aten::_cudnn_attention_forward was called, for jagged tensors or directly"
)


def cudnn_kernel(stock: Any) -> Callable[..., Any]:
    @hide_from_dynamo
    def kernel(keyset: Any, *args: Any, **kwargs: Any) -> Any:
        enabled, strict, _ = state.current
        results = stock.call_boxed(keyset, *args, **kwargs)
        if enabled and not this_thread.in_stock and is_real_call(args[0]):
            fallback.report([_DIRECT], strict)
        return results

    return kernel
