"""Strides, alignment, large offsets, streams and threads."""

import math
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from gemsattn.core import layout, reference
from gemsattn.core.params import BwdParams
from gemsattn.ops.attend import attend
from gemsattn.ops.forward import forward
from gemsattn.ops.gradients import backward
from tests.backends.checks import binaries_of_forwards
from tests.helpers import (
    CAUSAL,
    DEVICE,
    HALF,
    assert_counts,
    assert_right,
    check_kernels,
    describe_call,
    in_form,
    make_qkv,
    randn,
    size,
)
from tests.watching import named

LENGTH = size(33, 333)
SHAPE = (2, 2, LENGTH, 64)


def stored_as(order):
    return torch.empty_permuted(SHAPE, order, dtype=HALF, device=DEVICE).normal_()


def fenced(*shape):
    """A NaN-filled view inside a NaN-filled buffer that is larger in every dimension."""
    buffer = torch.full([n + 8 for n in shape], math.nan, dtype=HALF, device=DEVICE)
    return buffer, buffer[: shape[0], : shape[1], : shape[2], : shape[3]]


def test_each_tensor_has_its_own_layout(backend):
    qkv = [stored_as(order) for order in ((2, 0, 1, 3), (0, 2, 1, 3), (1, 0, 2, 3))]
    assert all(layout.is_addressable(named(tensor)) for tensor in qkv)
    out, *grads = check_kernels(backend, qkv, CAUSAL)
    assert [tensor.stride() for tensor in (out, *grads)] == [tensor.stride() for tensor in (qkv[0], *qkv)]


def test_slices_of_one_projection(backend):
    qkv = randn(2, LENGTH, 3, 2, 64).permute(2, 0, 3, 1, 4).unbind()
    assert all(layout.is_addressable(named(tensor)) for tensor in qkv)
    assert check_kernels(backend, qkv, CAUSAL)[0].transpose(1, 2).is_contiguous()


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_expanded_inputs_are_read_in_place(backend, axis):
    q, k, v = (randn(*SHAPE) for _ in range(3))
    expanded = k.narrow(axis, 0, 1).expand(SHAPE)
    assert layout.is_addressable(named(expanded))
    check_kernels(backend, [q, k, expanded] if axis == 2 else [expanded, expanded, v])


def test_strided_last_dimension(backend):
    check_kernels(backend, [stored_as((0, 1, 3, 2)), randn(2, 2, LENGTH, 128)[..., ::2], randn(*SHAPE)])


def test_misaligned_views_after_an_aligned_call(backend):
    check_kernels(backend, [randn(*SHAPE) for _ in range(3)])
    one_element_in = randn(math.prod(SHAPE) + 1)[1:].view(SHAPE)
    check_kernels(backend, [one_element_in, randn(2, 2, LENGTH, 65)[..., :64], one_element_in])


def test_dimensions_of_size_one_may_have_any_stride(backend):
    qkv = [randn(64).as_strided((1, 1, 1, 64), (3, 5, 7, 1)), *make_qkv(LENGTH, batch=1, heads=1)[1:]]
    assert layout.is_addressable(named(qkv[0]))
    check_kernels(backend, qkv)


@pytest.mark.parametrize("dout", ["scalar", "transposed"])
def test_gradient_strides(backend, dout):
    dout = randn(1).expand(SHAPE) if dout == "scalar" else stored_as((3, 2, 1, 0))
    check_kernels(backend, [randn(*SHAPE) for _ in range(3)], dout=dout)


@pytest.mark.parametrize("form", [None, "bool", "bias"])
def test_saved_tensors_may_come_back_in_another_layout(backend, form):
    qkv, mask = make_qkv(LENGTH), form and in_form(form, randn(1, 1, LENGTH, LENGTH) > 0)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t.mT.contiguous().mT, lambda t: t):
        out = attend(describe_call(qkv, mask=mask)).out
    assert_right(out, qkv, mask=mask)
    assert_counts(backend, forward=1, backward=1)


@pytest.mark.memcheck
@pytest.mark.parametrize(("dim", "dim_v"), [(40, 24), (128, 128)])
def test_nothing_outside_the_tensors_is_read_or_written(backend, dim, dim_v):
    q, k, v, dout = (fenced(2, 2, LENGTH, width)[1].normal_() for width in (dim, dim, dim_v, dim_v))
    buffers, results = zip(*(fenced(*like.shape) for like in (dout, q, k, v)), strict=True)
    params = describe_call([q, k, v], CAUSAL)
    backward(BwdParams(params, forward(params, results[0]), dout), results[1:])
    assert reference.faults(results, params, dout) == []
    assert [(~buffer.isnan()).sum() for buffer in buffers] == [result.numel() for result in results]
    assert_counts(backend, forward=1, backward=1)


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_offsets_beyond_32_bits(backend, axis):
    """On the CPU the buffer's untouched pages cost nothing."""
    shape, strides = (3, 3, 3, 64), [576, 192, 64, 1]
    strides[axis] = 2**30
    buffer = torch.empty(2**31 + 8 * 2048, dtype=HALF, device=DEVICE)
    q, k, v, dout, *results = (buffer.as_strided(shape, strides, 2048 * i).copy_(randn(*shape)) for i in range(8))
    params = describe_call([q, k, v], CAUSAL)
    backward(BwdParams(params, forward(params, results[0]), dout), results[1:])
    dense = describe_call([tensor.contiguous() for tensor in (q, k, v)], CAUSAL)
    assert reference.faults(results, dense, dout.contiguous()) == []
    assert_counts(backend, forward=1, backward=1)


@pytest.mark.parametrize(("form", "axis"), [("bool", 0), ("bool", 2), ("bias", 1), ("bias", 2)])
def test_mask_offsets_beyond_32_bits(backend, form, axis):
    dense, strides = in_form(form, randn(3, 3, 3, 16) > 0), [144, 48, 16, 1]
    strides[axis] = 2**30
    mask = dense.new_empty(2**31 + 2048).as_strided(dense.shape, strides).copy_(dense)
    check_kernels(backend, make_qkv(3, 16, batch=3, heads=3), mask=mask)


@pytest.mark.gpu
@pytest.mark.parametrize("form", [None, "bool", "bias"])
@pytest.mark.parametrize(("batch", "heads"), [(66000, 1), (1, 66000)])
def test_more_heads_than_a_grid_axis_holds(backend, batch, heads, form):
    mask = form and in_form(form, randn(batch, heads, 3, 3) > -1).requires_grad_(form == "bias")
    check_kernels(backend, make_qkv(3, batch=batch, heads=heads), mask=mask)


def test_fresh_threads_and_side_streams(backend):
    def work(qkv):
        stream = torch.Stream(DEVICE) if DEVICE.type == "cuda" else None
        with torch.cuda.stream(stream):
            return [attend(describe_call(qkv, CAUSAL)).out for _ in range(size(1, 20))]

    inputs = [make_qkv(size(24, 600), heads=size(1, 32), grad=False) for _ in range(3)]
    work(inputs[0])  # so that the threads find everything cached, and call the runtime as little as possible
    torch.get_device_module(DEVICE).synchronize()
    with ThreadPoolExecutor(3) as pool:
        outputs = list(pool.map(work, inputs))
    torch.get_device_module(DEVICE).synchronize()
    for qkv, outs in zip(inputs, outputs, strict=True):
        assert_right(outs[0], qkv, CAUSAL)
        assert all(torch.equal(out, outs[0]) for out in outs)
    assert_counts(backend, forward=4 * size(1, 20))


@pytest.mark.gpu
@pytest.mark.parametrize("form", [None, "bool", "bias"])
@pytest.mark.parametrize("dim", [64, 128])
@pytest.mark.parametrize(("len_q", "len_k"), [(700, 777), (100, 1500), (2100, 130)])
def test_no_race_between_short_tiles(backend, dim, len_q, len_k, form):
    """The producer then waits to refill each buffer. All but dq, which atomics sum, must repeat to the bit."""
    qkv = make_qkv(len_q, len_k, batch=3, heads=16, key_heads=8, dim=dim, grad=False)
    mask = form and in_form(form, randn(3, 1, len_q, len_k) > 0)
    params = describe_call(qkv, mask=mask) if form else describe_call(qkv, CAUSAL)
    dout = randn(*params.q.shape)

    def run():
        outputs = forward(params)
        return outputs.out, *backward(BwdParams(params, outputs, dout))[0]

    first, *later = (run() for _ in range(15))
    assert reference.faults(first, params, dout) == []
    assert all(torch.equal(first[i], again[i]) for again in later for i in (0, 2, 3))
    assert_counts(backend, forward=15, backward=15)


@pytest.mark.gpu
def test_a_fresh_thread_needs_no_context(backend):
    params = describe_call(make_qkv(grad=False))
    forward(params)  # leaves its blocks in the allocator's cache
    with ThreadPoolExecutor(1) as pool:
        assert_right(pool.submit(forward, params).result().out, params.qkv)
    assert_counts(backend, forward=2)


@pytest.mark.gpu
@pytest.mark.parametrize(("form", "handful"), [(None, 2), ("bool", 5), ("bias", 5)])
def test_growing_lengths_compile_each_kernel_once(backend, form, handful):
    def call(length):
        qkv = make_qkv(1, length, batch=length % 3 + 1, grad=False)
        return describe_call(qkv, scale=1 / length, mask=form and in_form(form, randn(1, 1, 1, length) > 0))

    used = Counter(binaries_of_forwards(map(call, range(1, 300))))
    assert len(used) <= handful
    assert used[f"{backend}_forward"] == 1
    assert list(used.values()) == [1] * len(used)
    assert_counts(backend, forward=299)
