"""Compiles one backend's kernels for the calls of the self-check, for a GPU that is not there."""

import itertools
import json
import sys
import warnings

import torch
import triton
from triton.backends.nvidia.compiler import get_ptxas

from gemsattn.ops.self_check.calls import check_calls
from gemsattn.ops.self_check.comparison import compile_on, passes_of
from tests.backends.compiled.compile_for import GPUS
from tests.backends.compiled.machine_code import ptxas_report


def main(backend, index, arch="sm90"):
    device, checked = GPUS[arch], "hopper" if arch == "sm90" else "ampere"
    triton.knobs.nvidia.ptxas = get_ptxas(device.capability).path  # newer Tritons carry two
    call = next(itertools.islice(check_calls(checked, torch.device("meta")), index, None))
    for direction in passes_of(call):
        plan, _, binaries = compile_on(backend, call, direction, device)
        facts = {"plan": plan.name, "rows": plan.config.block_m, "out_buffers": vars(plan.config).get("out_buffers")}
        for binary in binaries:
            facts |= ptxas_report(binary) if "hopper" in binary.name else {}
        print(json.dumps(facts))


if __name__ == "__main__":
    warnings.filterwarnings("error", "gemsattn")  # a rule that fails to compile must not be passed over here
    main(sys.argv[1], int(sys.argv[2]), sys.argv[3])
