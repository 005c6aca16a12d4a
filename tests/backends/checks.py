"""Runs a call between fences, and holds all its results to the oracle's."""

import contextlib
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode

import gemsattn
from gemsattn.core import reference, support, torch_compat
from gemsattn.core.params import FLOAT8, BwdParams, Dropout
from gemsattn.ops.devices import unsupported_reasons
from gemsattn.ops.forward import forward
from gemsattn.ops.gradients import backward
from gemsattn.runtime.launch import FlatLaunch
from tests.helpers import DEVICE, HALF, ON_GPU, assert_counts, randn, size
from tests.watching import launched, preparing_anew, separate_scratch

FENCE_BYTES = 2**17
POISON = 0xFF  # NaN in every floating-point dtype
FEW_QUERIES = 16


class _Fences(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.buffers, self.tensors = [], []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        if "empty" not in op.name() or result.is_meta or result.numel() == 0:
            return result
        length = result.untyped_storage().nbytes() + 2 * FENCE_BYTES
        self.buffers.append(torch.full((length,), POISON, dtype=torch.uint8, device=result.device))
        start = FENCE_BYTES // result.element_size()
        self.tensors.append(result)
        return result.set_(self.buffers[-1].untyped_storage(), start, result.shape, result.stride())


def _dispatched_allocations():
    def empty_strided(shape, strides, dtype):
        return torch.empty_strided(shape, strides, dtype=dtype, device=DEVICE)

    return mock.patch.object(
        torch_compat, "cuda", return_value=torch_compat.cuda()._replace(empty_strided=empty_strided)
    )


@contextlib.contextmanager
def fences():
    """Inside, all uninitialised memory holds NaN, and so does a margin around it, which must be intact at the end."""
    with preparing_anew(separate_scratch(), *[_dispatched_allocations() for _ in range(ON_GPU)]), _Fences() as mode:
        yield mode
    for buffer in mode.buffers:
        assert (torch.cat([buffer[:FENCE_BYTES], buffer[-FENCE_BYTES:]]) == POISON).all()


def far_apart(params, axis, names="kv"):
    """With a stride of 2**30 along an axis of three. On the CPU the buffer's untouched pages cost nothing."""
    strides, start = [576, 192, 64, 1], size(2**31, 0)  # so that an offset that wraps fails a test, not the process
    strides[axis] = 2**30
    buffer = torch.empty(start + 2**31 + 3 * 2048, dtype=HALF, device=DEVICE)
    for i, name in enumerate(names):
        tensor = getattr(params, name)
        params = params._replace(**{name: buffer.as_strided(tensor.shape, strides, start + 2048 * i).copy_(tensor)})
    return params


def with_dropout(params, probability=0.3):
    return params._replace(dropout=Dropout(probability, torch.tensor(0x1234_5678_9ABC_DEF0, device=DEVICE)))


def forward_passes(backend, params):
    """The sequences with few queries of a mixed batch get a pass of their own, if a kernel can pack their heads."""
    if backend == "ampere" or params.dropout is not None:
        return 1
    if backend == "hopper" and (params.has_tensor_mask or params.k.dtype == FLOAT8 or not params.has_cache):
        return 1
    keys = params.key_sequences
    is_mixed = params.query_sequences is not None and params.batch > 1 and params.longest[0] > FEW_QUERIES
    return 2 if is_mixed and (keys.used is not None or keys.block_table is not None) else 1


def binaries_of_forwards(calls):
    """The name of each that they run, whether or not an earlier test has compiled it."""
    with launched() as launches:
        for params in calls:
            forward(params)
    return [launch.kernel.fn.__name__ for launch in {FlatLaunch(each).key: each for each in launches}.values()]


def assert_appended():
    assert gemsattn.stats().kernels == {"cache append": 1}
    gemsattn.reset_stats()


def assert_lse(lse, params):
    """It shows one key too many among a thousand, which the output's rounding would hide."""
    expected = reference.attention(params).lse.float()
    largest = max(1, expected.nan_to_num(0, 0, 0).abs().max().item()) if expected.numel() else 1
    # A GPU's fast tanh, and its sums of fp8 products, have about 11 bits.
    is_coarse = params.q.dtype == FLOAT8 or (params.scoring.softcap is not None and params.q.dtype != torch.float32)
    torch.testing.assert_close(lse, expected, atol=(2e-3 if is_coarse else 3e-5) * largest, rtol=0)


def assert_outputs(outputs, params):
    assert reference.faults([outputs.out], params) == []
    assert_lse(outputs.lse, params)


def _fenced_forward(params):
    assert unsupported_reasons(params, support.Names()) == []
    with fences():
        return forward(params)


def check_forward(backend, params):
    outputs = _fenced_forward(params)
    assert_outputs(outputs, params)
    assert_counts(backend, forward=forward_passes(backend, params))
    return outputs


def both_passes(params, dout, deterministic=False):
    """The outputs, the gradients and delta."""
    outputs = _fenced_forward(params)
    with fences():
        grads, delta = backward(BwdParams(params, outputs, dout, deterministic))
    return outputs, grads, delta


def random_dout(params):
    return randn(*params.q.shape[:3], params.v.shape[3], dtype=params.q.dtype)


def check_both(backend, params, dout=None):
    """Returns the output and the gradients."""
    dout = random_dout(params) if dout is None else dout
    outputs, grads, _ = both_passes(params, dout)
    assert reference.faults([outputs.out, *grads], params, dout) == []
    assert_lse(outputs.lse, params)
    assert_counts(backend, forward=forward_passes(backend, params), backward=1)
    return outputs.out, *grads
