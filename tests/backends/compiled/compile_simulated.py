"""Compiles for a Hopper GPU that stands in for others, and prints the binaries' facts. Needs no interpreter."""

import json
import re
import subprocess
import tempfile
import warnings

import triton

from gemsattn.ops.dry_run import compile_pass
from gemsattn.runtime.device import SIMULATED, simulated
from tests.backends.compiled.compile_for import GPUS, describe_call


def report(arch, direction, *extras):
    device = simulated(GPUS["sm90"], arch)
    plan, _, binaries = compile_pass(describe_call("bfloat16", 64, None, None, 0.1, *extras), direction, device=device)
    with tempfile.NamedTemporaryFile() as cubin:
        cubin.write(binaries[0].kernel)
        cubin.flush()
        listing = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-lelf", cubin.name], text=True)
    ptx = "".join(binary.asm["ptx"] for binary in binaries)
    facts = {"arch": arch, "rule": plan.rule.origin, "cubin": re.findall(r"sm_\d+", listing)}
    facts |= {"mma.sync": "mma.sync" in ptx, "wgmma": "wgmma" in ptx, "options": binaries[0].metadata.arch}
    print(json.dumps(facts))


if __name__ == "__main__":
    warnings.filterwarnings("error", "gemsattn")  # a rule that fails to compile must not be passed over here
    for name in SIMULATED:
        report(name, "forward", *["decoding"] * (name != "sm80"))
    report("sm86", "backward")
