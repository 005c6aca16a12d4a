"""Real cubins, launched on CPU tensors through a driver that only takes notes. `test_launch.py` runs this file."""

import contextlib
import ctypes
import dataclasses
import struct
import sys
import threading
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import gemsattn
from gemsattn.core import torch_compat
from gemsattn.core.layout import TensorRef
from gemsattn.ops import devices, plan, prepared
from gemsattn.ops.self_check import results
from gemsattn.runtime import cuda_driver, cuda_launch
from gemsattn.runtime.launch import Constant, TensorMap
from gemsattn.runtime.passes import NULL, PassBuilder
from gemsattn.tools.compile import Compiler, absent_gpu
from gemsattn.tools.tune import workload

GPU = dataclasses.replace(absent_gpu("sm90"), cuda_index=1)

results.trusted["hopper"].add(results.compilers(90))  # the self-check needs a real GPU


class Driver:
    """Each thread has a current GPU, a context and a stream."""

    def __init__(self):
        self.thread, self.launches, self.status, self.before_launch = threading.local(), [], 0, lambda: None
        self.cuTensorMapReplaceAddress = lambda into, address: self._write(ctypes.addressof(into), bytes(address))
        self.cuModuleLoadData = self.cuFuncSetCacheConfig = self.cuFuncSetAttribute = lambda *_: 0
        self.cuDeviceGet = self.cuDevicePrimaryCtxRetain = self.cuModuleGetFunction = lambda *_: 0

    def _write(self, place, content):
        assert place % 64 == 0
        ctypes.memmove(place, content, len(content))
        return 0

    def current(self):
        return getattr(self.thread, "device", 0)

    @contextlib.contextmanager
    def device(self, index):
        before, self.thread.device = self.current(), index
        yield
        self.thread.device = before

    def cuCtxGetCurrent(self, context):
        context._obj.value = getattr(self.thread, "context", None)
        return 0

    def cuCtxSetCurrent(self, _context):
        self.thread.context = 1
        return 0

    def cuGetErrorName(self, _status, name):
        name._obj.value = b"CUDA_ERROR_ILLEGAL_ADDRESS"

    def cuGetErrorString(self, _status, message):
        message._obj.value = b"an illegal memory access was encountered"

    def cuTensorMapEncodeTiled(self, into, _dtype, rank, _address, shape, strides, *_):
        assert (self.current(), self.thread.context) == (1, 1)
        return self._write(ctypes.addressof(into), (bytes(8) + shape + strides[: 8 * (rank - 1)]).ljust(128, b"\0"))

    def cuLaunchKernelEx(self, config, _function, parameters, extra):
        assert (self.current(), self.thread.context, extra) == (1, 1, None)
        self.before_launch()
        grid, _, _, threads, _, _, shared, stream, attributes, count = struct.unpack(
            "7IPPI", ctypes.string_at(config.value, 52)
        )
        name, expected = self.thread.expected
        got = [ctypes.string_at(place, len(value)) for place, value in zip(parameters, expected, strict=True)]
        assert got == expected
        is_dependent = count == 1 and struct.unpack("I4xi", ctypes.string_at(attributes, 12)) == (6, 1)
        facts = {"grid": grid, "threads": threads, "shared": shared, "stream": stream, "is_dependent": is_dependent}
        self.launches.append(SimpleNamespace(name=name, **facts))
        return self.status


def parameters_of(value, name, tensors):
    """What Triton's own launcher would pass."""
    if isinstance(value, tuple):
        for field, field_name in zip(value, getattr(value, "_fields", [""] * len(value)), strict=True):
            yield from parameters_of(field, field_name, tensors)
    elif isinstance(value, TensorRef):
        yield struct.pack("Q", 0 if value.slot == NULL else value.in_memory(tensors).data_ptr())
    elif isinstance(value, TensorMap):
        strides = [stride * value.base.dtype.itemsize for stride in value.strides[-2::-1]]
        words = value.base.in_memory(tensors).data_ptr(), *value.shape[::-1], *strides
        yield struct.pack(f"{len(words)}Q", *words).ljust(128, b"\0")
        yield from (struct.pack("i", size) for size in value.shape)
        yield from (struct.pack("q", stride) for stride in value.strides)
    elif value is not None and not isinstance(value, Constant):
        yield struct.pack(
            "f" if isinstance(value, float) else "q" if name.endswith(("_stride", "_i64")) else "i", value
        )


DRIVER = Driver()


@pytest.fixture(autouse=True)
def driver(monkeypatch):
    def noting(builder, number, launch, prepare=PassBuilder._launch_step):
        step = prepare(builder, number, launch)

        def run(tensors, *rest):
            parameters = [*parameters_of(launch.args, "", tensors), bytes(8), bytes(8)]
            DRIVER.thread.expected = launch.kernel.fn.__name__, parameters
            step(tensors, *rest)

        return run

    monkeypatch.setattr(PassBuilder, "_launch_step", noting)
    monkeypatch.setattr(torch.cuda, "device", DRIVER.device)
    allocate = torch._C._dynamo.guards._empty_strided_cpu
    cuda = torch_compat.Cuda(allocate, DRIVER.current, lambda index: threading.get_ident() + index)
    monkeypatch.setattr(torch_compat, "cuda", lambda: cuda)
    monkeypatch.setattr(devices, "describe", lambda _: GPU)
    with mock.patch.object(ctypes, "CDLL", return_value=DRIVER):
        cuda_driver.driver()
    DRIVER.launches, DRIVER.status, DRIVER.before_launch = [], 0, lambda: None
    prepared.forget()
    return DRIVER


def qkv(len_q, len_k, batch=2, grad=False):
    shapes = [(batch, length, 12, 64) for length in (len_q, len_k, len_k)]
    return [torch.empty(shape, dtype=torch.bfloat16).transpose(1, 2).requires_grad_(grad) for shape in shapes]


def launches_of(driver, call):
    driver.launches = []
    call()
    return [launch.name for launch in driver.launches]


def test_each_call_brings_its_own_addresses_to_both_passes(driver):
    kept = []
    for _ in range(2):
        kept.append(inputs := qkv(700, 700, grad=True))
        kept.append(out := gemsattn.scaled_dot_product_attention(*inputs, is_causal=True))
        torch.autograd.grad(out, inputs, out)
    kernels = ["hopper_forward", "backward_preprocess", "hopper_backward", "backward_postprocess"]
    assert [launch.name for launch in driver.launches] == kernels * 2
    assert {launch.stream for launch in driver.launches} == {threading.get_ident() + 1}
    forward = driver.launches[0]
    assert (forward.grid, forward.threads, forward.is_dependent) == (132, 384, False)
    assert 100_000 < forward.shared <= GPU.shared_memory
    assert driver.current() == 0


@pytest.mark.parametrize(("len_q", "is_masked"), [(1, False), (1, True), (511, True)])
def test_a_short_decoding_and_a_short_masked_call_take_one_launch(driver, len_q, is_masked):
    mask = torch.ones(2, 1, len_q, 511, dtype=torch.bool) if is_masked else None
    launches = launches_of(driver, lambda: gemsattn.scaled_dot_product_attention(*qkv(len_q, 511), mask))
    assert launches == ["portable_forward"]


def test_the_join_of_split_keys_is_a_dependent_launch(driver):
    gemsattn.scaled_dot_product_attention(*qkv(1, 20_000, batch=1))
    launches = [(launch.name, launch.is_dependent) for launch in driver.launches]
    assert launches == [("portable_forward", False), ("combine_splits", True)]


def test_functions_pass_what_they_capture_and_no_constant(driver):
    bias, wide = torch.empty(12, 7), 2**40

    def mask_mod(b, h, q_idx, kv_idx):
        return kv_idx % 5 != 0

    def score_mod(score, b, h, q_idx, kv_idx):
        return score * 0.5 + bias[h, (kv_idx + wide) % 7]

    mask = gemsattn.create_block_mask(mask_mod, None, None, 1, 300, "cpu")
    gemsattn.flex_attention(*qkv(1, 300), score_mod, mask)
    first = [
        "classify_mask_mod",
        *["list_blocks"] * 4,
        "build_block_mask",
        "portable_forward",
    ]
    assert [launch.name for launch in driver.launches] == first


def test_threads_that_launch_at_once_keep_their_own_parameters_and_streams(driver):
    gemsattn.scaled_dot_product_attention(*qkv(700, 700), is_causal=True)
    driver.launches, driver.before_launch = [], threading.Barrier(3, timeout=60).wait
    calls = [lambda: gemsattn.scaled_dot_product_attention(*qkv(700, 700), is_causal=True)] * 3
    threads = [threading.Thread(target=call) for call in calls]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert sorted(launch.stream for launch in driver.launches) == sorted(thread.ident + 1 for thread in threads)


def test_an_error_of_the_driver_is_raised_with_its_message(driver):
    driver.status = 700
    message = r"launching portable_forward: an illegal memory access was encountered \(CUDA_ERROR_ILLEGAL_ADDRESS\)"
    with pytest.raises(RuntimeError, match=message):
        gemsattn.scaled_dot_product_attention(*qkv(1, 100))


def train_and_decode(batch, length):
    inputs, mask = qkv(length, length, batch, grad=True), torch.ones(batch, 1, 1, length, dtype=torch.bool)
    out = gemsattn.scaled_dot_product_attention(*inputs, mask, dropout_p=0.1)
    torch.autograd.grad(out, inputs, out)
    q, k, v = (tensor.transpose(1, 2) for tensor in qkv(1, 8 * length, batch))
    angles = torch.empty(8 * length, 32, dtype=q.dtype)
    gemsattn.flash_attn_with_kvcache(q, k, v, q, q, angles, angles, torch.zeros(batch, dtype=torch.int32))


def test_a_compiled_workload_has_the_binaries_for_other_lengths_and_batches(driver, monkeypatch, tmp_path):
    monkeypatch.setattr(plan, "watchers", [recorder := workload.Recorder()])
    train_and_decode(2, 50)
    recorder.save(tmp_path / "calls.json")
    monkeypatch.setattr(sys.modules["gemsattn.runtime.compile"], "_binaries", binaries := {})
    for case in workload.load(tmp_path / "calls.json"):
        Compiler(GPU).compile(case)
    compiled = set(binaries)
    prepared.forget()
    for batch, length in [(2, 50), (1, 17), (64, 40), (3, 700), (40, 300), (2, 2500)]:
        train_and_decode(batch, length)
    assert [key[1][0] for key in binaries if key not in compiled] == []
    assert {"hopper_forward", "portable_forward", "combine_splits"} <= {launch.name for launch in driver.launches}


def test_a_triton_that_passes_parameters_otherwise_is_not_launched(driver, monkeypatch):
    monkeypatch.setattr(cuda_launch, "_SCRATCH_POINTERS", 3)
    monkeypatch.setattr(sys.modules["gemsattn.runtime.compile"], "_binaries", {})
    one_rule = first_rule_only(plan.tables.in_force(GPU))
    monkeypatch.setattr(plan.tables, "in_force", lambda _: one_rule)
    with pytest.warns(UserWarning, match="in a way that gemsattn does not know"), pytest.raises(NotImplementedError):
        gemsattn.scaled_dot_product_attention(*qkv(1, 100))
    assert driver.launches == []


def first_rule_only(in_force):
    return SimpleNamespace(tables=(), matching=lambda key: [next(in_force.matching(key))])


def test_nothing_ran_a_c_compiler():
    from triton.runtime import driver

    assert driver._active is None
