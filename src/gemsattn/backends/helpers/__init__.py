"""The kernels that serve every backend, each beside its launch. These are the launches that `ops` adds itself."""

from .align_bias import copy_aligned
from .classify_mask import mask_bits, mask_bytes
from .fill_rows import fill_gradients, fill_output
from .gradient_splits import gradient_split_count, sum_splits
from .kvcache import append
from .statistics import reserve_statistics

__all__ = [
    "append",
    "copy_aligned",
    "fill_gradients",
    "fill_output",
    "gradient_split_count",
    "mask_bits",
    "mask_bytes",
    "reserve_statistics",
    "sum_splits",
]
