"""Each fused ATen op's arguments and results, in our terms.

Inductor asserts the sizes and strides of results, so they match PyTorch's meta kernels exactly. The dispatcher drops
trailing arguments that equal their defaults; a keyword that a later PyTorch adds makes the call fall back.

`sdpa` adapts the ops into which SDPA decomposes, `varlen` the flash op below jagged tensors and `varlen_attn`, and
`efficient` the efficient op below jagged tensors and `causal_lower_right`. `calls` holds the types that they return.
"""

from . import efficient, sdpa, varlen

GPU_OPS = (sdpa.FLASH, sdpa.EFFICIENT, sdpa.CUDNN, varlen.FLASH, efficient.EFFICIENT)
CPU_OPS = (sdpa.CPU,)
