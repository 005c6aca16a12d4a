"""Compiles one family's kernels for the calls of the first-use check, for an sm90 that is not there."""

import itertools
import json
import sys
import warnings

import torch
import triton
from triton.backends.nvidia.compiler import get_ptxas

from gemsattn.ops import families
from gemsattn.ops.plan import choose
from gemsattn.ops.support import Names, backward_objections
from gemsattn.ops.trial.calls import trial_calls
from gemsattn.ops.trial.comparison import rules_of
from gemsattn.runtime import tables
from gemsattn.runtime.device import from_target
from gemsattn.runtime.query import classify
from tests.kernels.compile_for import GPUS
from tests.kernels.machine_code import ptxas_report


def main(family, index):
    families.hopper_passes = lambda _: True  # there is no GPU to hold the trial on
    triton.knobs.nvidia.ptxas = get_ptxas(90).path  # newer Tritons carry two
    device = from_target("sm90", *GPUS["sm90"])
    _, params, deterministic = next(itertools.islice(trial_calls(torch.device("meta")), index, None))
    for direction in ["forward"] if backward_objections(params, Names()) else ["forward", "backward"]:
        query = classify(params, direction, deterministic and direction == "backward", device)
        with tables.override(rules_of(family, tables.shipped(device))):
            plan = choose(params, query, device, may_hand_back=False)
        facts = {"plan": plan.name, "rows": plan.tiles.block_m, "out_buffers": plan.tiles.out_buffers}
        for binary in plan.binaries:
            facts |= ptxas_report(binary) if "hopper" in binary.name else {}
        print(json.dumps(facts))


if __name__ == "__main__":
    warnings.filterwarnings("error", "gemsattn")  # a rule that fails to compile must not be passed over here
    main(sys.argv[1], int(sys.argv[2]))
