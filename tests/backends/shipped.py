"""Every table in configs/, and a call for each rule."""

import torch

from gemsattn.core.params import FLOAT8
from gemsattn.core.support import MAX_VALUE_DIM
from gemsattn.runtime.tables import SHIPPED
from gemsattn.runtime.tables.reader import read_table
from tests.backends.checks import with_dropout
from tests.helpers import CAUSAL, FULL, randn, size
from tests.sequences import make_call

TABLES = [read_table(path, path.relative_to(SHIPPED).as_posix()) for path in sorted(SHIPPED.rglob("*.yaml"))]
RULES = {rule.origin: rule for table in TABLES for rule in table.rules if rule.config}


def call_for(rule):
    dim, dtype = rule.ranges.get("head_dim", (1, 64))[1], next(iter(rule.dtypes))
    dtype = FLOAT8 if dtype == "float8" else getattr(torch, dtype)
    batch, heads, len_q, len_k = size((1, 2, 50, 70), (4, 8, 1100, 1200))
    len_q = min(len_q, (rule.ranges.get("queries", (1, None))[1] or len_q + 1) - 1)
    layouts = {"packed": "packed", "paged": "paged", "cache": "cached"}
    keys = next((layout for feature, layout in layouts.items() if feature in rule.required), "dense")
    masking = FULL if "causal" in rule.excluded else CAUSAL._replace(left=20 if "window" in rule.required else None)
    shape = {
        "heads": heads,
        "key_heads": heads if "grouped" in rule.excluded else heads // 2,
        "dim": dim,
        "dim_v": min(dim, rule.ranges.get("value_dim", (1, None))[1] or MAX_VALUE_DIM),
        "dtype": dtype,
    }
    shape["key_dtype"] = FLOAT8 if "float8_keys" in rule.required else dtype
    params = make_call([len_q] * batch, [len_k] * batch, keys, masking, **shape)
    if "latent" in rule.required:
        params = params._replace(v=params.k[..., : shape["dim_v"]], is_latent=True)
    for tensor in params.qkv:
        tensor.requires_grad_(tuple(rule.directions) != ("forward",))
    if "mask" in rule.required:
        params = params.with_dense_mask(randn(1, 1, *params.longest) > 0)
    if "bias" in rule.required or "bias_gradient" in rule.directions:
        bias = randn(1, 1, len_q, len_k, dtype=dtype)
        params = params.with_dense_mask(bias.requires_grad_("bias_gradient" in rule.directions))
    return with_dropout(params) if "dropout" in rule.required else params
