"""A PrivateUse1 device, `acme`, whose memory is the host's and whose ops are the CPU's. It lasts for the process."""

import contextlib

import torch
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

NAME = "acme"
_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_SET = torch.ops.aten.set_.source_Storage_storage_offset
_memory = {}  # by address; never freed, since a storage that is made from an address owns nothing
_libraries = []


class Module:
    """`torch.acme`. Its generator is not the CPU's."""

    def __init__(self):
        self.generator = torch.Generator()
        self.selected = None
        self.capturing = False

    def is_available(self):
        return True

    def _is_in_bad_fork(self):
        return False

    def device_count(self):
        return 1

    def current_device(self):
        return 0

    @contextlib.contextmanager
    def device(self, index):
        before, self.selected = self.selected, index
        try:
            yield
        finally:
            self.selected = before

    def get_device_name(self, _index):
        return "Acme Rocket 9"

    def manual_seed_all(self, seed):
        self.generator.manual_seed(seed)

    def get_rng_state(self, _device=None):
        return self.generator.get_state()

    def set_rng_state(self, state, _device=None):
        self.generator.set_state(state)

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]

    def is_current_stream_capturing(self):
        return self.capturing

    _initialized = True  # or a checkpoint would not rewind the generator


def on_host(value):
    """A tensor's memory as a CPU tensor."""
    if isinstance(value, torch.device):
        return torch.device("cpu")
    if not isinstance(value, torch.Tensor) or value.device.type != NAME:
        return value
    storage = _memory.get(value.untyped_storage().data_ptr(), torch.UntypedStorage())
    return torch.empty(0, dtype=value.dtype).set_(storage, value.storage_offset(), value.shape, value.stride())


def _point_at(tensor, host):
    storage = host.untyped_storage()
    if storage.nbytes():
        _memory[storage.data_ptr()] = storage
    borrowed = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), tensor.device, storage.nbytes())
    return _SET.redispatch(_CPU, tensor, borrowed, host.storage_offset(), host.shape, host.stride())


@contextlib.contextmanager
def _own_generator():
    host, own = torch.default_generator, torch.acme.generator
    before = host.get_state()
    host.set_state(own.get_state())
    try:
        yield
    finally:
        own.set_state(host.get_state())
        host.set_state(before)


def _run_on_host(op, *args, **kwargs):
    if op.is_view or op.overloadpacket is torch.ops.aten.set_:  # these touch no memory
        return op.redispatch(_CPU, *args, **kwargs)
    if op is torch.ops.aten._fused_sdp_choice.default:
        raise NotImplementedError(f"{NAME} has no fused attention to choose from")
    if op is torch.ops.aten._copy_from.default:
        on_host(args[1]).copy_(on_host(args[0]))
        return args[1]
    host_args, host_kwargs = tree_map(on_host, (args, kwargs))
    given = dict(zip(map(id, tree_leaves((host_args, host_kwargs))), tree_leaves((args, kwargs)), strict=True))

    def on_device(result):
        if not isinstance(result, torch.Tensor):
            return result
        written = given.get(id(result))  # and perhaps resized
        return _point_at(torch._C._acc.create_empty_tensor((0,), result.dtype) if written is None else written, result)

    with _own_generator():
        return tree_map(on_device, op(*host_args, **host_kwargs))


def install():
    _setup_privateuseone_for_python_backend(NAME, Module())
    _libraries.append(library := torch.library.Library("_", "IMPL"))
    library.fallback(_run_on_host, "PrivateUse1")
    return torch.device(NAME, 0)
