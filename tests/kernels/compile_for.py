"""Plans calls for a GPU that is not there, and prints what was compiled. Needs a process without the interpreter."""

import json
import sys
import warnings

import torch
from triton.backends.compiler import GPUTarget

from gemsattn.backends.helpers.block_masks import bit_packing
from gemsattn.backends.helpers.launch import clearing
from gemsattn.core.params import FLOAT8, Dropout, FwdParams, Masking, NewTokens, Scoring, Sequences
from gemsattn.ops.cache import appending
from gemsattn.ops.plan import choose
from gemsattn.runtime.device import from_target
from gemsattn.runtime.launch import compile_launch, fits
from gemsattn.runtime.query import classify
from tests.kernels.machine_code import ptxas_report

# Target, multiprocessors and the shared memory that one program may use
GPUS = {
    "sm75": (GPUTarget("cuda", 75, 32), 40, 65536),
    "sm80": (GPUTarget("cuda", 80, 32), 108, 166912),
    "sm86": (GPUTarget("cuda", 86, 32), 82, 101376),
    "sm89": (GPUTarget("cuda", 89, 32), 128, 101376),
    "sm90": (GPUTarget("cuda", 90, 32), 132, 232448),
    "sm100": (GPUTarget("cuda", 100, 32), 148, 232448),
    "sm103": (GPUTarget("cuda", 103, 32), 148, 232448),
    "sm120": (GPUTarget("cuda", 120, 32), 170, 101376),
    "sm121": (GPUTarget("cuda", 121, 32), 48, 101376),
    "gfx90a": (GPUTarget("hip", "gfx90a", 64), 104, 65536),
    "gfx942": (GPUTarget("hip", "gfx942", 64), 304, 65536),
    "gfx950": (GPUTarget("hip", "gfx950", 64), 256, 163840),
    "gfx1100": (GPUTarget("hip", "gfx1100", 32), 48, 65536),
    "sm87": (GPUTarget("cuda", 87, 32), 16, 166912),
    "small": (GPUTarget("cuda", 80, 32), 28, 40000),
}


def describe_call(dtype, dim, left, right, scale, *extras):
    k = torch.empty(4, 16, 4096, dim, dtype=getattr(torch, dtype), device="meta")
    q, numbers, floats = k[:, :, : 1 if "decoding" in extras else None], k.new_empty(5).int(), k[:, :, 0, 0].float()
    scoring, queries, keys = Scoring(scale), None, None
    if "float8" in extras:
        k, scoring = k.to(FLOAT8), scoring._replace(descales=(None, floats, floats))
    if "scored" in extras:
        scoring = scoring._replace(softcap=30.0, alibi_slopes=floats)
    if "sinks" in extras:
        scoring = scoring._replace(sinks=floats[0])
    if "packed" in extras:
        q, k, queries, keys = q[:1], k[:1], Sequences(numbers, 4096), Sequences(numbers, 4096)
    if "paged" in extras:
        keys = Sequences(used=numbers, leftpad=numbers, block_table=numbers[:, None], batch_index=numbers)
    dropout = Dropout(0.1) if "dropout" in extras else None
    v = k[..., : dim // 2] if "narrow values" in extras else k
    masking = Masking(left, right, segment_ids=(numbers[None],) * 2 if "segments" in extras else None)
    params = FwdParams(q, k, v, scoring, masking, dropout, queries, keys)
    for kind, kind_dtype in (("mask", torch.bool), ("bias", None)):
        if kind in extras:
            params = params.with_dense_mask(q.new_empty(1, 1, 1, 1, dtype=kind_dtype))
    return params


def report(binary, device, rule=None):
    facts = {"kernel": binary.name, "rule": rule, "hash": binary.hash}
    facts |= {"bytes": len(binary.kernel), "fits": fits(binary, device)}
    facts |= {"wgmma": "wgmma.mma_async" in binary.asm.get("ptx", "")}
    print(json.dumps(facts | (ptxas_report(binary) if "hopper" in binary.name else {})))


def main(gpu, calls):
    device = from_target(gpu, *GPUS[gpu])
    bytes_ = torch.empty(1, 1, 1, 1, dtype=torch.uint8, device="meta")
    assert compile_launch(bit_packing(bytes_, bytes_.int()), device).kernel
    for call in calls:
        params, directions = describe_call(*call), ["forward"]
        if not {"paged", "decoding", "float8"} & set(call):
            directions += ["backward", *["bias_gradient"] * ("bias" in call)]
        for direction in directions:
            query = classify(params, direction, direction == "backward" and "deterministic" in call, device)
            plan = choose(params, query, device, may_hand_back=False)
            for binary in plan.binaries:
                report(binary, device, plan.rule.origin)
        q = params.q
        if "packed" in call:
            report(compile_launch(clearing(q, params.query_offsets, device, q.float(), 0.0), device), device)
        if "paged" in call:
            new = NewTokens(q, q, q[0, 0, :, :8], q[0, 0, :, :8])
            report(compile_launch(appending(params, new, q, True), device), device)


if __name__ == "__main__":
    warnings.filterwarnings("error", "gemsattn")  # a rule that fails to compile must not be passed over here
    main(sys.argv[1], json.loads(sys.argv[2]))
