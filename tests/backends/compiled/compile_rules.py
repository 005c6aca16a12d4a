"""Compiles rules for a GPU that is not there, and prints what came of each. Needs a process without the interpreter."""

import dataclasses
import json
import re
import sys

from gemsattn.backends.portable.config import AMD_OPTIONS
from gemsattn.core.support import MAX_VALUE_DIM
from gemsattn.ops.dry_run import Compiled, compile_pass
from gemsattn.runtime import tables
from gemsattn.runtime.tables.key import config_key_of
from gemsattn.runtime.tables.schema import Table
from tests.backends.compiled.compile_for import GPUS
from tests.backends.compiled.compile_tangent import compile_tangent
from tests.backends.compiled.machine_code import stack_bytes
from tests.backends.shipped import RULES, call_for
from tests.helpers import without_length_limits

MATRIX_INSTRUCTION = re.compile(r"\b(mma\.sync|wgmma\.mma_async|tcgen05\.mma|v_mfma_|v_wmma_)")
TILED_KERNEL = re.compile("portable_|ampere_|hopper_|bias_gradient")


def largest_call(rule):
    """With the widest heads and elements that the rule takes. Lengths change no binary."""
    dim = rule.ranges.get("head_dim", (1, None))[1] or MAX_VALUE_DIM
    dtypes = ("float32",) if "float32" in rule.dtypes else rule.dtypes
    return call_for(dataclasses.replace(rule, dtypes=dtypes, ranges={**rule.ranges, "head_dim": (dim, dim)}))


def outcome(rule, direction, device):
    params = largest_call(rule)
    key = config_key_of(params, direction, "deterministic" in rule.required, device)
    assert without_length_limits(rule).matches(key), f"{rule.origin} does not match {key}"
    if direction == "tangent":
        with tables.override(tables.Tables([Table("one", None, (rule,))])):
            compiled = compile_tangent(params, device)
    else:
        compiled = compile_pass(params, direction, "deterministic" in rule.required, device=device, rule=rule)
    binaries = compiled.binaries if isinstance(compiled, Compiled) else ()
    tiled = [binary for binary in binaries if TILED_KERNEL.match(binary.name)]
    return {
        "rule": rule.origin,
        "pass": direction,
        "dtype": key.spec.dtype,
        "runs": bool(tiled),
        "matrix_cores": all(MATRIX_INSTRUCTION.search(b.asm.get("ptx") or b.asm["amdgcn"]) for b in tiled),
        "spilled": max((stack_bytes(binary) for binary in tiled if "ampere" in binary.name), default=0),
        "options": [{name: getattr(binary.metadata, name, None) for name in AMD_OPTIONS} for binary in tiled],
    }


def main(gpu, origins):
    device = GPUS[gpu]
    for rule in map(RULES.get, origins):
        for direction in rule.directions:
            print(json.dumps(outcome(rule, direction, device)))


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2:])
