"""What serves every backend and is more than a formula.

- Kernels, each beside its launch. Those that `ops` adds itself are exported here.
- `arguments` turns a call's parameters into the `Call` that every attention kernel takes.
- `split_plan` plans PackGQA and split-KV, for the forwards that decode.
- `mods` makes device functions of a user's `score_mod` and `mask_mod`.
- `tiles`, `kv_loads`, `statistics`, `scores` and `score_gradient` are device functions for any kernel in plain Triton.
- `ptx`, `lagging_max` and `gluon_releases` serve the backends in Gluon.
"""

from .align_bias import copy_aligned
from .classify_mask import mask_bits, mask_bytes
from .fill_rows import fill_gradients, fill_output
from .gradient_splits import gradient_split_count, sum_splits
from .kvcache import append
from .mods.classify import listed_classes
from .mods.lists import block_lists
from .statistics import reserve_statistics

__all__ = [
    "append",
    "block_lists",
    "copy_aligned",
    "fill_gradients",
    "fill_output",
    "gradient_split_count",
    "listed_classes",
    "mask_bits",
    "mask_bytes",
    "reserve_statistics",
    "sum_splits",
]
