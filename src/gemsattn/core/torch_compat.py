"""The private names of PyTorch that we rely on. The hook tests exercise each one."""

import contextlib
import functools
import importlib
import inspect
import sys
from collections import UserDict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

_C: Any = torch._C
_Function = TypeVar("_Function", bound=Callable[..., Any])

# The dispatch keys of the devices whose tensors lie in memory, where a Triton back end could reach them.
DEVICE_KEYS = ("CPU", "CUDA", "XPU", "PrivateUse1", "HPU", "IPU", "MAIA", "MPS", "MTIA")

_PLAIN_TYPES = frozenset((Tensor, torch.nn.Parameter, type(None)))
_PLAIN_KEYS = 0
for _key in (*DEVICE_KEYS, *(f"Autograd{key}" for key in DEVICE_KEYS), "ADInplaceOrView", "BackendSelect"):
    _PLAIN_KEYS |= _C.DispatchKeySet(getattr(_C.DispatchKey, _key)).raw_repr()
_OTHER_KEYS = ~_PLAIN_KEYS
_FLASH = torch.ops.aten._scaled_dot_product_flash_attention.default
_TRACING_MODES = tuple(getattr(_C._TorchDispatchModeKey, name) for name in ("FAKE", "PROXY", "FUNCTIONAL"))


def hide_from_dynamo(function: _Function) -> _Function:
    """Makes Dynamo skip a function and all that it calls.

    It would otherwise compile a Python kernel that runs below a frame that it skipped.
    """
    frames = _C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


class Cuda(NamedTuple):
    """Holds the CUDA functions that Inductor's code calls too. Each takes a fraction of the time of its public twin."""

    empty_strided: Callable[..., Tensor]  # on the current device
    current_device: Callable[[], int]
    current_stream: Callable[[int], int]


@functools.cache
def cuda() -> Cuda:
    return Cuda(_C._dynamo.guards._empty_strided_cuda, _C._cuda_getDevice, _C._cuda_getCurrentRawStream)


def bare_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """Returns a function's `apply` without its Python wrapper, which only serves function transforms."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def layout_guard(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """Returns Dynamo's check that other tensors have the shapes, strides, dtypes, devices and dispatch keys of these.

    No two of them may be the same. It keeps no tensor, and takes a quarter of the time that Python would.
    """
    return _C._dynamo.guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


def in_forward_ad() -> bool:
    return forward_ad._current_level >= 0


def in_transform() -> bool:
    """Says whether a function of `torch.func` is running, such as `grad`, `jvp` or `vmap`."""
    return bool(_C._are_functorch_transforms_active())


def _transforms() -> list[Any]:
    return [layer.key() for layer in _C._functorch.get_interpreter_stack() or ()]


def in_nested_jvp() -> bool:
    return _transforms().count(_C._functorch.TransformType.Jvp) > 1


def may_have_tangents(*tensors: Tensor | None) -> bool:
    """Says whether any is a dual tensor. In forward mode any may be, where another transform or Dynamo hides that."""
    if not in_forward_ad():
        return False
    if torch.compiler.is_dynamo_compiling() or _transforms() not in ([], [_C._functorch.TransformType.Jvp]):
        return True
    return any(each is not None and forward_ad.unpack_dual(each).tangent is not None for each in tensors)


def requires_grad_below(tensor: Tensor) -> bool:
    """Says whether a tensor requires a gradient at any level. The wrappers of `vmap` and `jvp` never say so."""
    while not tensor.requires_grad and _C._functorch.is_functorch_wrapped_tensor(tensor):
        tensor = _C._functorch.get_unwrapped(tensor)
    return tensor.requires_grad


def empty_without_transforms(tensor: Tensor) -> Tensor:
    """Allocates a plain tensor that is laid out as one sample of a wrapped one, and needs a gradient if that does."""
    layout, needs_grad = (tensor.shape, tensor.stride()), requires_grad_below(tensor)
    with outside_transforms(), _C._DisableTorchDispatch():
        return torch.empty_strided(*layout, dtype=tensor.dtype, device=tensor.device, requires_grad=needs_grad)


def outside_transforms() -> contextlib.AbstractContextManager[None]:
    return _C._DisableFuncTorch()


@functools.cache
def _single_level_function(rules: type) -> Any:
    return type(rules.__name__, (rules, torch.autograd.function._SingleLevelFunction), {})


def apply_at_one_level(rules: type, op: Any, keyset: Any, *args: Any) -> Any:
    """Applies the static methods of an `autograd.Function` from an op's Autograd kernel.

    Like PyTorch's own ops it records one level of `torch.func`'s transforms. A real `Function` takes all levels at
    once, which it cannot from inside the dispatcher. `forward` first gets a function that runs the op below autograd.
    """
    is_reverse, is_forward = torch.is_grad_enabled(), _C._is_fwd_grad_enabled()

    def below_autograd(*op_args: Any) -> Any:
        # By now autograd has switched both modes off, but the levels below need them.
        with (
            torch.set_grad_enabled(is_reverse),
            forward_ad._set_fwd_grad_enabled(is_forward),
            _C._AutoDispatchBelowAutograd(),
        ):
            return op.redispatch(keyset & _C._after_autograd_keyset, *op_args)

    with torch._functorch.utils.enable_single_level_autograd_function():
        return _single_level_function(rules).apply(below_autograd, *args)


def may_autocast(tensor: Tensor) -> bool:
    """Says quickly whether autocast may be on. PyTorch's test for all devices overlooks some of the rarer ones."""
    return bool(_C._is_any_autocast_enabled()) or not (tensor.is_cuda or tensor.is_cpu)


def has_autocast(device_type: str) -> bool:
    if torch.compiler.is_compiling():  # Dynamo cannot trace the question
        return device_type != "meta"
    return bool(_C._is_autocast_available(device_type))


def has_saved_tensor_hooks() -> bool:
    """Says whether saved-tensor hooks are set, as in a checkpoint.

    That must save the same tensors in both passes, even if only one runs under a mode.
    """
    return _C._autograd._top_saved_tensors_default_hooks(True) is not None


@contextlib.contextmanager
def without_saved_tensor_hooks() -> Iterator[None]:
    """Sets all saved-tensor hooks aside. `torch.func.vjp` refuses to run under any."""
    removed = []
    while (hooks := _C._autograd._top_saved_tensors_default_hooks(True)) is not None:
        removed.append(hooks)
        _C._autograd._pop_saved_tensors_default_hooks()
    try:
        yield
    finally:
        for hooks in reversed(removed):
            _C._autograd._push_saved_tensors_default_hooks(*hooks)


def checkpoint_run() -> tuple[object, object | None] | None:
    """Inside a non-reentrant checkpoint, returns its frame and, unless this is its first run, which recomputation.

    Only the closures of its saved-tensor hooks know them.
    """
    hooks = _C._autograd._top_saved_tensors_default_hooks(True)
    pack = hooks and inspect.unwrap(hooks[0])
    if getattr(pack, "__module__", None) != "torch.utils.checkpoint" or not inspect.isfunction(pack):
        return None
    cells = dict(zip(pack.__code__.co_freevars, pack.__closure__ or (), strict=True))
    if "target_frame_ref" in cells:
        return cells["target_frame_ref"].cell_contents(), pack
    return (cells["frame"].cell_contents, None) if "frame" in cells else None


def newest_node_number() -> int:
    """Returns the sequence number of this thread's newest autograd node. Below autograd, that is the running op's."""
    return int(_C._autograd._get_sequence_nr()) - 1


def running_node_number() -> int | None:
    """Returns the sequence number of the autograd node whose backward is running."""
    node = _C._current_autograd_node()
    return None if node is None else node._sequence_nr()


def is_ring_attention(query: Tensor) -> bool:
    """Says whether `context_parallel` will split a call on this query into one for each block of keys."""
    dispatcher = getattr(query, "_op_dispatcher", None)  # of a DTensor
    return dispatcher is not None and _FLASH in dispatcher._custom_op_handlers and query.device_mesh.size() > 1  # type: ignore[attr-defined]


def is_dynamo_running() -> bool:
    """Says whether `torch.compile` is compiling in this thread. Unlike the public test, it also does so inside ops."""
    return torch._guards.CompileContext.try_get() is not None


def in_backward() -> bool:
    return bool(_C._current_graph_task_id() != -1)


def may_be_checkpointed() -> bool:
    """Says whether the call may be inside a checkpoint.

    A reentrant or compiled checkpoint first runs without gradients, and any other under saved-tensor hooks.
    """
    return not torch.is_grad_enabled() or has_saved_tensor_hooks() or in_backward()


def is_capturing(tensor: Tensor) -> bool:
    if tensor.is_cuda:
        return torch.cuda.is_current_stream_capturing()
    ask = getattr(getattr(torch, tensor.device.type, None), "is_current_stream_capturing", None)
    return ask is not None and bool(ask())


def generator_state(device: torch.device) -> bytes:
    """Returns the state that a checkpoint rewinds. A device with no generator of its own draws from the CPU's."""
    own = getattr(torch.get_device_module(device), "get_rng_state", None)
    with _C._DisableTorchDispatch(), _C._DisableFuncTorch():
        return (torch.get_rng_state() if own is None else own(device).cpu()).numpy().tobytes()


def in_vmap_of_grad() -> bool:
    return {*_transforms()} >= {_C._functorch.TransformType.Vmap, _C._functorch.TransformType.Grad}


def is_transformed() -> bool:
    return bool(_C._are_functorch_transforms_active()) or in_forward_ad()


def has_plain_keys(keyset: Any) -> bool:
    """Says whether a dispatched call is dense and eager, with no subclass, mode or transform in play."""
    return not keyset.raw_repr() & _OTHER_KEYS and not is_transformed()


def is_plain_fused_call(keyset: Any) -> bool:
    """Asks `has_plain_keys`, `fused_backends_allowed` and not `has_saved_tensor_hooks` at once, for speed."""
    return not (
        keyset.raw_repr() & _OTHER_KEYS
        or _C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or _C._autograd._top_saved_tensors_default_hooks(True) is not None
        or not (_C._get_flash_sdp_enabled() or fused_backends_allowed())
    )


def is_observed(*tensors: Tensor | None) -> bool:
    """Says whether a tracer, mode, transform or subclass needs to see a direct call as an op."""
    return (
        torch.compiler.is_compiling()
        or not _PLAIN_TYPES.issuperset(map(type, tensors))
        or _C._len_torch_dispatch_stack() > 0
        or _C._are_functorch_transforms_active()
        or _C._is_tracing()
    )


def needs_dispatch(gradient: Tensor | None) -> bool:
    """Says whether a gradient that looks plain has no memory of its own.

    `is_grads_batched=True` batches it by an older vmap, which counts as no transform. `sgn` gives unstored zeros.
    """
    return gradient is not None and (gradient._is_zerotensor() or _C._functorch.is_legacy_batchedtensor(gradient))


def has_own_memory(tensor: Tensor) -> bool:
    """Says whether a tensor has memory, unlike meta and fake tensors and the wrappers of subclasses and transforms."""
    wrapped = _C._dispatch_keys(tensor).has(_C.DispatchKey.Python) or _C._functorch.is_functorch_wrapped_tensor(tensor)
    return not wrapped and not tensor.is_meta


def functionalized_base(tensor: Tensor) -> Tensor:
    """Returns, under functionalization, the input or intermediate of which a tensor is a view; else the tensor."""
    if not isinstance(tensor, FunctionalTensor):
        return tensor
    base = tensor._inference_mode_base if torch.is_inference_mode_enabled() else tensor._base
    return tensor if base is None else base


def is_real_call(*tensors: Tensor | None) -> bool:
    """Says whether a call computes on these very tensors, rather than being traced or rewritten by a subclass."""
    is_tracing = any(_C._get_dispatch_mode(mode) is not None for mode in _TRACING_MODES)
    return not is_tracing and all(has_own_memory(torch.func.debug_unwrap(t)) for t in tensors if t is not None)


def fused_backends_allowed() -> bool:
    """Says whether any fused SDPA backend of PyTorch's is on. None is under `sdpa_kernel(SDPBackend.MATH)`."""
    return bool(_C._get_flash_sdp_enabled() or _C._get_mem_efficient_sdp_enabled() or _C._get_cudnn_sdp_enabled())


def backend_switches() -> tuple[int, ...]:
    """Returns the global settings on which `pytorchs_backends` depends."""
    fused = _C._get_flash_sdp_enabled(), _C._get_mem_efficient_sdp_enabled(), _C._get_cudnn_sdp_enabled()
    return *fused, _C._get_math_sdp_enabled(), _C._get_deterministic_algorithms(), *_C._get_sdp_priority_order()


def pytorchs_backends(*args: Any, **kwargs: Any) -> set[SDPBackend]:
    """Returns the backend that PyTorch would choose for an SDPA call, or all that it might."""
    if not _C._get_math_sdp_enabled():  # asking might raise, as no backend may be left
        switches = {
            SDPBackend.FLASH_ATTENTION: _C._get_flash_sdp_enabled(),
            SDPBackend.EFFICIENT_ATTENTION: _C._get_mem_efficient_sdp_enabled(),
            SDPBackend.CUDNN_ATTENTION: _C._get_cudnn_sdp_enabled(),
        }
        return {backend for backend, is_on in switches.items() if is_on}
    with _C._DisableTorchDispatch():
        choice = SDPBackend(torch._fused_sdp_choice(*args, **kwargs))
        if choice == SDPBackend.MATH or args[0].dim() != 3:
            return {choice}
        # Later versions give a call of rank 3 a batch dimension, by views that hide from this op who needs a gradient.
        batched = [each[None] if isinstance(each, Tensor) and each.dim() == 3 else each for each in args]
    return pytorchs_backends(*batched, **kwargs)


def is_jagged(tensor: Any, ragged_dim: int) -> bool:
    """Says whether a tensor has the jagged layout, and is ragged along this dimension."""
    return getattr(tensor, "layout", None) == torch.jagged and tensor._ragged_idx == ragged_dim


def jagged_flash_arguments(
    query: Tensor, key: Tensor, value: Tensor, dropout_p: float, is_causal: bool, enable_gqa: bool
) -> list[Any] | None:
    """Returns the packed q, k and v, offsets and maxima with which SDPA on jagged tensors would call the flash op.

    Returns `None` if PyTorch would choose another backend.
    """
    sdpa = importlib.import_module("torch.nested._internal.sdpa")
    *qkv, _ = sdpa._autocast(query, key, value, None)
    if sdpa._select_sdp_backend(*qkv, None, dropout_p, is_causal, enable_gqa) != SDPBackend.FLASH_ATTENTION:
        return None
    *packed, _ = sdpa._sdpa_nested_preprocessing(*qkv)
    return packed


def empty_as_meta_kernels_do(query: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Allocates an output in the query's order of dimensions. Versions differ on where an expanded one goes."""
    return torch._meta_registrations.alloc_with_matching_layout(query, shape)


def current_kernel(op: Any, key: str) -> Any:
    """Returns what `op` runs at a backend key, an earlier override included, or `None` if it has no kernel there."""
    return torch.library.get_kernel(op, key) if op.has_kernel_for_dispatch_key(getattr(_C.DispatchKey, key)) else None


def allow_later_overrides(library: torch.library.Library) -> None:
    """Lets others register on top of a library's kernels without `allow_override`, as FA3 and FA4 do."""
    torch.library._impls.difference_update(library._op_impls)
    library._op_impls.clear()


def wrap_flash_impls(wrap: Callable[[Any], Any]) -> None:
    """Wraps the function that activates each flash implementation in PyTorch's registry, later entries included."""

    class Wrapping(UserDict[str, Any]):
        def __setitem__(self, name: str, register: Any) -> None:
            super().__setitem__(name, wrap(register))

    registry: Any = torch.nn.attention._registry
    registry._FLASH_ATTENTION_IMPLS = Wrapping(registry._FLASH_ATTENTION_IMPLS)


def cudnn_op() -> Any:
    """Returns the op below both SDPA's cuDNN op and jagged tensors."""
    return torch.ops.aten._cudnn_attention_forward.default


def varlen_op() -> Any:
    """Returns the op that `varlen_attn` calls, which its module defines."""
    importlib.import_module("torch.nn.attention.varlen")
    return torch.ops.torch_attn._varlen_attn.default


def schema_defaults(op: Any) -> dict[str, Any]:
    """Returns the default of each of an op's arguments by name, and `None` for one that has none."""
    return {each.name: each.default_value for each in op._schema.arguments}


def schema_arguments(op: Any) -> list[tuple[str, bool, bool]]:
    """Returns the name of each of an op's arguments, whether it is a tensor, and whether it is keyword-only."""
    return [(each.name, "Tensor" in str(each.type), each.kwarg_only) for each in op._schema.arguments]


def forget_dispatch(op: Any) -> None:
    op._dispatch_cache.clear()


def add_flop_formulas(formulas: dict[Any, Callable[..., int]]) -> None:
    """Registers formulas with PyTorch's FLOP counter, but only if its module is loaded: that imports Triton.

    Counters that are running hold their own copy.
    """
    if (module := sys.modules.get("torch.utils.flop_counter")) is not None:
        module.flop_registry.update(formulas)
        for mode in _get_current_dispatch_mode_stack():
            if isinstance(mode, module._FlopCounterMode):
                mode.counter.flop_registry = {**formulas, **mode.counter.flop_registry}
