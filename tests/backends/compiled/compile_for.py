"""Plans calls for a GPU that is not there, and prints what was compiled. Needs a process without the interpreter."""

import dataclasses
import json
import re
import sys
import warnings

import torch

from gemsattn.core import invariance
from gemsattn.core.params import FLOAT8, Dropout, FwdParams, Masking, NewTokens, Scoring, Sequences
from gemsattn.ops.dry_run import compile_pass
from gemsattn.runtime.compile import find_binaries
from gemsattn.runtime.launch import FlatLaunch
from gemsattn.tools.compile import ARCHITECTURES, absent_gpu
from tests.backends.compiled.compile_tangent import compile_tangent
from tests.backends.compiled.machine_code import ptxas_report, stack_bytes

GPUS = {arch: absent_gpu(arch) for arch in ARCHITECTURES}
GPUS["small"] = dataclasses.replace(GPUS["sm80"], name="small", multiprocessors=28, shared_memory=40000)


def describe_call(dtype, dim, left, right, scale, *extras):
    k = torch.empty(4, 16, 200 if "short" in extras else 4096, dim, dtype=getattr(torch, dtype), device="meta")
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
    v = k[..., : dim // 2] if "narrow values" in extras else k[..., :512] if "latent" in extras else k
    masking = Masking(left, right, segment_ids=(numbers[None],) * 2 if "segments" in extras else None)
    params = FwdParams(q, k, v, scoring, masking, dropout, queries, keys)
    for kind, kind_dtype in (("mask", torch.bool), ("bias", None)):
        if kind in extras:
            params = params.with_dense_mask(q.new_empty(1, 1, 1, params.longest[1], dtype=kind_dtype))
    return params


def report(binary, rule):
    compiled = binary.compiled
    facts = {"kernel": compiled.name, "rule": rule, "hash": compiled.hash}
    facts |= {"bytes": len(compiled.kernel), "fits": binary.fits}
    facts |= {"may_fuse": bool(re.search(r"\b(add|sub|mul)\.f32", compiled.asm.get("ptx", "")))}
    facts |= {"wgmma": "wgmma.mma_async" in compiled.asm.get("ptx", "")}
    facts |= {"moves_scores": bool(re.search(r"convert_layout .*xf32, #mma> -> .*#blocked", compiled.asm["ttgir"]))}
    if "ampere" in compiled.name:
        facts["spilled"] = stack_bytes(compiled)
    is_for_hopper = "hopper" in compiled.name or (compiled.name == "portable_tangent" and facts["wgmma"])
    print(json.dumps(facts | (ptxas_report(compiled) if is_for_hopper else {})))


def main(gpu, calls):
    device = GPUS[gpu]
    for call in calls:
        params, directions = describe_call(*call), ["forward"]
        invariance.switch("invariant" in call)
        if not {"paged", "decoding", "float8", "short", "invariant"} & set(call):
            directions += ["backward", *["bias_gradient"] * ("bias" in call)]
        if "tangent" in call:
            plan, launches, _ = compile_tangent(params, device)
            for binary in find_binaries([*map(FlatLaunch, launches)], device):
                report(binary, plan.rule.origin)
            continue
        q = params.q
        new = NewTokens(q, q, q[0, 0, :, :8], q[0, 0, :, :8]) if "appending" in call else None
        for direction in directions:
            deterministic = direction == "backward" and "deterministic" in call
            plan, launches, _ = compile_pass(params, direction, deterministic, device=device, new=new)
            for binary in find_binaries([*map(FlatLaunch, launches)], device):
                report(binary, plan.rule.origin)


if __name__ == "__main__":
    warnings.filterwarnings("error", "gemsattn")  # a rule that fails to compile must not be passed over here
    main(sys.argv[1], json.loads(sys.argv[2]))
