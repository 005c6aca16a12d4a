"""Plans calls for an H200 that is not there, and prints the kernels that each compiled. Needs no interpreter."""

import json
import sys

from triton.backends.compiler import GPUTarget

from gemsattn.runtime.device import from_target
from gemsattn.tools.bench.first_call import compiled_kernels
from gemsattn.tools.bench.precompiling import Compiler, jobs_for
from gemsattn.tools.bench.rows import CallRow

H200 = from_target("NVIDIA H200", GPUTarget("cuda", 90, 32), 132, 232448)
ROWS = {
    "train": CallRow("train", 8, 16, 16, 1024, 1024, 128, causal=True),
    "train at another length": CallRow("train", 7, 16, 16, 1111, 1111, 128, causal=True),
    "decode": CallRow("decode", 1, 8, 8, 1, 512, 32, passes=("forward",)),
    "decode at another dim": CallRow("decode", 1, 8, 8, 1, 512, 16, passes=("forward",)),
}

if __name__ == "__main__":
    found = {}
    for name in sys.argv[1:]:
        with compiled_kernels() as found[name]:
            for job in reversed(jobs_for([ROWS[name]])):
                assert Compiler(H200).compile(job)
    print(json.dumps(found))
