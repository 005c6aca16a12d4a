"""Plans a masked call for GPUs that are not there. Prints each kernel's C launcher as built ahead, and as loaded.

Needs no interpreter.
"""

import hashlib
import json
from types import SimpleNamespace

from triton.backends.amd import driver as amd
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia import driver as nvidia
from triton.runtime import driver

from gemsattn.runtime import launch
from gemsattn.runtime.device import from_target
from gemsattn.tools.bench.precompiling import Compiler, Job
from gemsattn.tools.bench.selection import select

built = []


def build(src, **_):
    built.append(hashlib.sha256(src.encode()).hexdigest())
    return SimpleNamespace(launch=None)


nvidia.compile_module_from_src = amd.compile_module_from_src = build
nvidia.library_dirs = list
amd._get_path_to_hip_runtime_dylib = lambda: "libamdhip64.so"

(row,) = select(["first-call-mask"])
found = {}
for launcher, device in (
    (nvidia.CudaLauncher, from_target("NVIDIA H200", GPUTarget("cuda", 90, 32), 132, 232448)),
    (amd.HIPLauncher, from_target("AMD Instinct MI300X", GPUTarget("hip", "gfx942", 64), 304, 65536)),
):
    driver.set_active(SimpleNamespace(launcher_cls=launcher))
    assert Compiler(device).compile(Job(row.call, "forward"))
    ahead, built = built, []
    binaries = [binary for variant, binary in launch._binaries.items() if variant.device == device]
    for binary in binaries:
        launcher(binary.src, binary.metadata)
    found[device.vendor] = {
        "kernels": sorted(b.name for b in binaries),
        "ahead": sorted(ahead),
        "loaded": sorted(built),
    }
    built = []
print(json.dumps(found))
