"""A dry run of the tangent pass, with a tangent for every input."""

import torch

from gemsattn.backends.interface import TangentRefs
from gemsattn.core.params import Outputs
from gemsattn.ops.binding import bind, binding_of
from gemsattn.ops.dry_run import Compiled
from gemsattn.ops.flat_call import flatten
from gemsattn.ops.forward import with_new_seed
from gemsattn.ops.plan import Planner
from gemsattn.ops.tangents import plan_tangent
from gemsattn.runtime.compile import find_binaries
from gemsattn.runtime.launch import FlatLaunch
from gemsattn.runtime.passes import PassBuilder


def compile_tangent(params, device):
    call = flatten(params)
    builder = PassBuilder(call.tensors, params.q.device, device)
    refs = with_new_seed(builder, bind(builder, params, binding_of(call.tensor_names, call.tensors)))
    rows = refs.q.shape[:3]
    outputs = Outputs(builder.scratch((*rows, refs.v.shape[3]), refs.q.dtype), builder.scratch(rows, torch.float32))
    tangents = *refs.qkv, refs.scoring.bias, refs.scoring.sinks
    plan = plan_tangent(Planner(builder), TangentRefs(refs, outputs, tangents), outputs)
    binaries = find_binaries([*map(FlatLaunch, builder.launches)], device)
    return Compiled(plan, builder.launches, [binary.compiled for binary in binaries])
