"""Like `compile_for`, for calls with FlexAttention's functions."""

import sys
import warnings

import torch
from torch.nn.attention.flex_attention import BlockMask

from gemsattn import backends
from gemsattn.api.mods import trace_mods
from gemsattn.core.layout import TensorRef
from gemsattn.core.params import FwdParams, Masking, Mod, Scoring
from gemsattn.ops.dry_run import compile_pass
from gemsattn.runtime.compile import find_binaries
from gemsattn.runtime.launch import FlatLaunch
from gemsattn.runtime.passes import PassBuilder
from tests.backends.compiled.compile_for import GPUS, report

LENGTH, HEADS = 8192, 16


def empty(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


DOCUMENTS, SLOPES, TABLE = empty(LENGTH, dtype=torch.int64), empty(HEADS), empty(HEADS, 257).requires_grad_()
FLAGS, OF_KEYS = empty(2, LENGTH, dtype=torch.bool), empty(LENGTH, dtype=torch.bfloat16).requires_grad_()


def causal(b, h, q_idx, kv_idx):
    return q_idx >= kv_idx


def neighbours(b, h, q_idx, kv_idx):
    return ((q_idx // 128 - kv_idx // 128).abs() <= 6) & ((q_idx % 128 - kv_idx % 128).abs() <= 6)


def every_op(score, b, h, q_idx, kv_idx):
    """Its integers outgrow int32, and one index comes from memory. Ops on the query keep the code small."""
    x, i = q_idx * SLOPES[h], q_idx * 2**33
    floats = x.exp() + x.expm1() + x.log() + x.log1p() + x.sqrt() + x.rsqrt() + x.sin() + x.cos() + x.erf() + x.tanh()
    floats += x.sigmoid() + x.round() + x // 3 + x % 3 + x.fmod(3) + x**x + x.div(3, rounding_mode="trunc") + x.half()
    integers = (i << b) + (i >> b) + i**b + (~i ^ -i) + i.maximum(b) + i.to(torch.int8) + (FLAGS[b, q_idx] > (i < 3))
    return (
        score.abs().sqrt()
        + floats
        + integers
        + OF_KEYS[DOCUMENTS[kv_idx]]
        + TABLE[h, 0]
        + (x.double() / 0.3).sqrt().exp()
    )


# The score_mod, the mask_mod, and the block size of a BlockMask, if there is one
CASES = {
    "documents": (None, lambda b, h, q, k: (q >= k) & (DOCUMENTS[q] == DOCUMENTS[k]), 128),
    "alibi": (lambda score, b, h, q, k: score + SLOPES[h] * (k - q), causal, 128),
    "softcap": (lambda score, b, h, q, k: 30.0 * torch.tanh(score / 30.0), causal, 128),
    "neighbours": (None, neighbours, 128),
    "table": (lambda score, b, h, q, k: score + TABLE[h, (q - k).clamp(-128, 128) + 128], causal, 128),
    "small-blocks": (None, causal, 32),
    "every-op": (every_op, lambda b, h, q, k: FLAGS[b, DOCUMENTS[k]], None),
}
CASES["table-in-segments"] = CASES["table"]


def describe_call(name, queries=LENGTH):
    score_mod, mask_mod, side = CASES[name]
    k, block_mask = empty(2, HEADS, LENGTH, 128, dtype=torch.bfloat16), None
    if side is not None:
        lists = empty(1, 1, -(-queries // side), LENGTH // side, dtype=torch.int32)
        block_mask = BlockMask((queries, LENGTH), *(lists[..., 0], lists) * 2, *[None] * 4, (side, side), mask_mod)
    mods = trace_mods(k, score_mod, None if block_mask else mask_mod, block_mask)
    masking = Masking(segment_ids=(DOCUMENTS[None],) * 2 if name == "table-in-segments" else None)
    return mods.added_to(FwdParams(k[:, :, :queries], k, k, Scoring(0.1), masking))


def compile_block_lists(device):
    builder, mod = PassBuilder((), DOCUMENTS.device, device), describe_call("documents").masking.mask_mod
    captured = (TensorRef(0, 0, DOCUMENTS.shape, (1,), DOCUMENTS.dtype),)
    backends.helpers.block_lists(
        builder, Mod(mod.graph, captured, mod.numbers), (1, 1, LENGTH, LENGTH), (128, 128), True
    )
    return builder.launches


def main(gpu, names):
    device = GPUS[gpu]
    for name in names:
        if name == "lists":
            passes = [(compile_block_lists(device), None)]
        else:
            case, _, variant = name.partition(":")
            params = describe_call(case, 1 if variant == "decoding" else LENGTH)
            compiled = [
                compile_pass(params, way, device=device) for way in ("forward", "backward")[: 1 if variant else 2]
            ]
            passes = [(each.launches, each.plan.rule.origin) for each in compiled]
        for launches, rule in passes:
            for binary in find_binaries([*map(FlatLaunch, launches)], device):
                report(binary, rule)


if __name__ == "__main__":
    warnings.filterwarnings("error", "gemsattn")
    main(sys.argv[1], sys.argv[2:])
