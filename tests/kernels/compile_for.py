"""Plans calls for a GPU that is not there, and prints what was compiled. Needs a process without the interpreter."""

import json
import re
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import torch
import triton
from triton.backends.compiler import GPUTarget

from gemsattn.ops.masks import bit_packing
from gemsattn.ops.params import Dropout, FwdParams, Masking, Scoring
from gemsattn.ops.plan import choose
from gemsattn.ops.query import classify
from gemsattn.runtime.device import from_target
from gemsattn.runtime.launch import compile_launch

# Target, multiprocessors and shared memory
GPUS = {
    "sm80": (GPUTarget("cuda", 80, 32), 108, 166912),
    "sm90": (GPUTarget("cuda", 90, 32), 132, 232448),
    "sm100": (GPUTarget("cuda", 100, 32), 148, 232448),
    "gfx942": (GPUTarget("hip", "gfx942", 64), 304, 65536),
    "small": (GPUTarget("cuda", 80, 32), 28, 40000),
}


def ptxas_report(binary):
    with tempfile.TemporaryDirectory() as folder:
        (ptx := Path(folder, "kernel.ptx")).write_text(binary.asm["ptx"])
        command = [triton.knobs.nvidia.ptxas.path, "-v", "--gpu-name=sm_90a", ptx, "-o", Path(folder, "kernel.cubin")]
        log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    return {"spilled": int(re.search(r"(\d+) bytes spill stores", log)[1]), "serialised": "serialized" in log}


def main(gpu, calls):
    device = from_target(gpu, *GPUS[gpu])
    bytes_ = torch.empty(1, 1, 1, 1, dtype=torch.uint8, device="meta")
    assert compile_launch(bit_packing(bytes_, bytes_.int()), device).kernel
    for dtype, dim, left, right, scale, *extras in calls:
        q = torch.empty(4, 16, 4096, dim, dtype=getattr(torch, dtype), device="meta")
        params = FwdParams(q, q, q, Scoring(scale), Masking(left, right), Dropout(0.1) if "dropout" in extras else None)
        if "mask" in extras or "bias" in extras:
            params = params.with_dense_mask(q.new_empty(1, 1, 1, 1, dtype=torch.bool if "mask" in extras else None))
        for direction in ("forward", "backward", *["bias_gradient"] * ("bias" in extras)):
            plan = choose(params, classify(params, direction, False, device), device, may_hand_back=False)
            for binary in plan.binaries:
                facts = {"kernel": binary.name, "rule": plan.rule.origin, "bytes": len(binary.kernel)}
                facts["fits"] = binary.metadata.shared <= device.shared_memory
                print(json.dumps(facts | (ptxas_report(binary) if "hopper" in binary.name else {})))


if __name__ == "__main__":
    warnings.filterwarnings("error", "gemsattn")  # a rule that fails to compile must not be passed over here
    main(sys.argv[1], json.loads(sys.argv[2]))
