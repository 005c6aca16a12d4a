"""Each fused ATen op's arguments and results, in our terms.

Inductor asserts the sizes and strides of results, so they match PyTorch's meta kernels exactly. The dispatcher drops
trailing arguments that equal their defaults; a keyword that a later PyTorch adds makes the call fall back.
"""

from . import efficient, sdpa, varlen

GPU_LEAVES = (sdpa.FLASH, sdpa.EFFICIENT, sdpa.CUDNN, varlen.FLASH, efficient.EFFICIENT)
CPU_LEAVES = (sdpa.CPU,)
