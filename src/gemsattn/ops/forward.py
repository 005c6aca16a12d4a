"""Plans and runs the forward pass of a call that `support` has accepted."""

import functools

import torch
from torch import Tensor

from .. import backends
from ..backends.interface import Backend
from ..core import invariance
from ..core.dropout import draw_seed_into
from ..core.layout import TensorRef, empty_like_rows, leading_strides
from ..core.params import DECODING, Dropout, FwdParams, FwdRefs, Outputs, output_dtype
from ..runtime.passes import PassBuilder, PreparedPass
from ..runtime.tables.config import KernelConfig
from .binding import Binding, bind, binding_of, new_lse, new_result
from .copies import deliver, readable, with_readable_inputs, with_readable_sequences, writable
from .flat_call import FlatCall, flatten, unflatten
from .plan import NoPlanError, Plan, Planner, new_planner
from .prepared import Tensors, prepared


def empty_output(q: Tensor, v: Tensor) -> Tensor:
    return empty_like_rows(q, v.shape[3], output_dtype(q))


def with_new_seed(builder: PassBuilder, params: FwdRefs) -> FwdRefs:
    """Has each call draw dropout's seed into a result, unless the caller brings one."""
    if params.dropout is None or params.dropout.seed is not None:
        return params
    seed = builder.result((), torch.int64)
    builder.call(draw_seed_into, seed)
    return params._replace(dropout=Dropout(params.dropout.probability, seed))


def has_bool_mask(params: FwdRefs) -> bool:
    return params.masking.mask is not None and params.masking.mask.dtype == torch.bool


def mask_bits(builder: PassBuilder, params: FwdRefs, is_result: bool = False) -> TensorRef:
    """Adds the launch that packs a bool mask into bits, and returns those."""
    assert params.masking.mask is not None
    return backends.helpers.mask_bits(builder, params.masking.mask, params.longest[1], is_result=is_result)


def with_listed_blocks(builder: PassBuilder, params: FwdRefs, is_forward: bool = False) -> FwdRefs:
    """Adds the launch that reads the lists of a `BlockMask`, if the call has one."""
    if (lists := params.masking.block_lists) is None:
        return params
    classes = backends.helpers.listed_classes(builder, params, lists, is_forward)
    return params._replace(masking=params.masking._replace(listed_blocks=classes))


def _fill_without_keys(empty_lse: float, lse: Tensor, sinks: Tensor | None, offsets: Tensor | None) -> None:
    lse[:] = empty_lse if sinks is None else sinks[:, None]
    if sinks is not None and offsets is not None:
        rows = torch.arange(lse.shape[2], device=lse.device)
        lse.masked_fill_((rows < offsets[0]) | (rows >= offsets[-1]), empty_lse)


def _plan_empty(builder: PassBuilder, params: FwdRefs, out: TensorRef, lse: TensorRef | None) -> None:
    builder.call(Tensor.zero_, out)
    if lse is not None:
        fill = functools.partial(_fill_without_keys, params.empty_lse)
        builder.call(fill, lse, params.scoring.sinks, params.query_offsets)
    if params.has_sequences and 0 not in (*out.shape, params.batch, params.k.shape[1]):  # they may claim keys
        written, lse = readable(builder, out), lse or builder.unwanted(params.q.shape[:3], torch.float32)
        backends.helpers.fill_output(builder, with_readable_sequences(builder, params), written, lse)
        deliver(builder, written, out)


def _may_mix_decoding(params: FwdRefs) -> bool:
    """Says whether a packed batch may hold both prefill and decoding, and can run as a pass for each.

    A block mask rules that out: the kernels clamp lengths to the mask's size, so long sequences would look like
    decoding.
    """
    keys = params.key_sequences
    if params.query_sequences is None or keys is None or (keys.used is None and not params.is_paged):
        return False
    return params.batch > 1 and params.longest[0] > DECODING and not params.has_tensor_mask


def _with_queries(params: FwdRefs, **fields: int) -> FwdRefs:
    assert params.query_sequences is not None
    return params._replace(query_sequences=params.query_sequences._replace(**fields))  # type: ignore[arg-type]


def is_latent(builder: PassBuilder, k: TensorRef, v: TensorRef) -> bool:
    """Says whether v is a view of k's first columns."""
    return v.shape[3] < k.shape[3] and leading_strides(k) == leading_strides(v) and builder.start_together(k, v)


def _plan_kernels(
    planner: Planner, params: FwdRefs, out: TensorRef, lse: TensorRef | None, bits: TensorRef | None
) -> Plan:
    builder = planner.builder

    def add_launches(call: FwdRefs, backend: Backend, config: KernelConfig) -> None:
        if (mask := call.masking.mask) is not None and has_bool_mask(call):
            if backend.reads_bool_mask(call, config):
                mask = backends.helpers.mask_bytes(builder, mask, call.longest[1])
            else:
                mask = bits or mask_bits(builder, call)
            call = call._replace(masking=call.masking._replace(mask=mask))
        backend.forward(builder, call, out, lse, config)

    if params.query_sequences is not None and _may_mix_decoding(params):
        # Where prefill and decoding share a batch, each gets the kernel that suits it. Most decodings have one query.
        mark = builder.mark()
        try:
            decoding = functools.partial(add_launches, _with_queries(params, max_length=DECODING, leaves_longer=True))
            if planner.choose(_with_queries(params, max_length=1), "forward", decoding).config.pack_heads:
                prefill = functools.partial(add_launches, _with_queries(params, min_length=DECODING + 1))
                return planner.choose(params, "forward", prefill)
        except NoPlanError:
            pass  # the whole batch may still find a rule, and otherwise raises below
        builder.roll_back_to(mark)
    return planner.choose(params, "forward", functools.partial(add_launches, params))


def plan_forward(
    planner: Planner, params: FwdRefs, out: TensorRef, lse: TensorRef | None, bits: TensorRef | None = None
) -> Plan | None:
    """Plans a forward, and adds all its steps to the planner's builder. An empty call has no plan.

    `lse` is contiguous, and `bits` are those of a bool mask if it is packed already.
    """
    builder = planner.builder
    if params.is_empty:
        _plan_empty(builder, params, out, lse)
        return None
    written = writable(builder, out)
    params = with_listed_blocks(builder, with_readable_inputs(builder, params), is_forward=True)
    params = params._replace(is_latent=is_latent(builder, params.k, params.v), is_invariant=invariance.is_on)
    plan = _plan_kernels(planner, params, written, lse, bits)
    deliver(builder, written, out)
    return plan


def build_forward(
    planner: Planner, binding: Binding, params: FwdParams, refs: FwdRefs
) -> tuple[PreparedPass, int, int]:
    """Ends a pass with a forward, into the binding's "out" if it has one. Returns the slots of both outputs too."""
    builder = planner.builder
    if "out" in binding.slots:
        out = builder.ref(binding.slots["out"])
    else:
        out = new_result(builder, binding, "out", empty_output(params.q, params.v))
    lse = new_lse(builder, binding, refs)
    plan_forward(planner, refs, out, lse)
    return builder.build(), out.slot, lse.slot


def _prepare(tensors: Tensors, call: FlatCall) -> tuple[PreparedPass, int, int]:
    params, binding = unflatten(call), binding_of((*call.tensor_names, "out"), tensors)
    planner = new_planner(tensors, params.q.device)
    return build_forward(planner, binding, params, bind(planner.builder, params, binding))


def run_forward(call: FlatCall, out: Tensor | None = None) -> Outputs:
    tensors = (*call.tensors, out)
    (forward_pass, out_slot, lse_slot), addresses = prepared(_prepare, tensors, call.options, call)
    results = forward_pass.run(tensors, addresses)
    return Outputs(results[out_slot], results[lse_slot])


def forward(params: FwdParams, out: Tensor | None = None) -> Outputs:
    """Runs a forward without autograd, into `out` if that is given. Dropout's seed must have been drawn."""
    return run_forward(flatten(params), out)
