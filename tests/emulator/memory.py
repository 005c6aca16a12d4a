"""Shared memory, and the units that read and write it on their own time: TMA, cp.async and the tensor cores.

Memory holds NaN until it is written, and a load spoils its buffer from the moment it is issued until it lands. What a
product or a store reads must stay the same until it has been waited for.
"""

import ctypes
import math
import types

import numpy as np
import triton.language as tl
from triton.runtime.interpreter import _implicit_cvt

from .scheduler import Barrier, ProtocolError, current, pause
from .values import bits, bits_type, from_bits, plain, rounded, scalar, to_floats

_NAN = -1  # in every floating-point format


class Shared:
    def __init__(self, data, dtype):
        self.data, self.dtype, self.shape = data, dtype, list(data.shape)

    def index(self, index):
        assert 0 <= plain(index) < self.shape[0]
        return Shared(self.data[plain(index)], self.dtype)

    def slice(self, start, length, dim=0):
        start, length = plain([start, length])
        assert start % length == 0
        assert start + length <= self.shape[dim]
        return Shared(self.data[(slice(None),) * dim + (slice(start, start + length),)], self.dtype)

    def permute(self, order):
        return Shared(self.data.transpose(order), self.dtype)

    def reshape(self, shape):
        view = self.data.reshape(plain(shape))
        assert np.may_share_memory(view, self.data)
        return Shared(view, self.dtype)

    def load(self, layout):
        return from_bits(self.data, self.dtype)

    def store(self, tile):
        assert (plain(tile.shape), tile.dtype) == (self.shape, self.dtype)
        self.data[...] = bits(tile)

    def being_read(self):
        """Returns a function that gives the content, and fails if it has changed meanwhile."""
        before = self.data.copy()

        def content():
            if not np.array_equal(before, self.data):
                raise ProtocolError("a buffer was overwritten while it was being read")
            return before

        return content


def allocate(dtype, shape, layout):
    return Shared(np.full(plain(shape), _NAN, bits_type(dtype)), dtype)


def reinterpret(buffer, desc):
    start = buffer.data.reshape(-1).view(bits_type(desc.dtype))[: math.prod(desc.block_shape)]
    return Shared(start.reshape(desc.block_shape), desc.dtype)


def _memory_at(address, size):
    return np.ctypeslib.as_array((ctypes.c_byte * size).from_address(address))


class Descriptor:
    def __init__(self, host):
        self.host, self.block_shape, self.layout = host, list(host.block_shape), host.layout
        self.dtype = _implicit_cvt(host.base).dtype.element_ty
        self.shape = [scalar(size, tl.int32) for size in host.shape]
        self.strides = [scalar(stride, tl.int64) for stride in host.strides]
        self.block_type = types.SimpleNamespace(nbytes=math.prod(self.block_shape) * host.base.element_size())

    def overlap(self, coords, block):
        """The part of the tensor that a block covers, and the part of the block that lies on it."""
        host, size = self.host, self.host.base.element_size()
        assert list(block.shape) == self.block_shape
        assert min(coords) >= 0
        assert coords[-1] * size % 16 == 0
        sides = [max(0, min(side, end - at)) for side, end, at in zip(block.shape, host.shape, coords, strict=True)]
        inside = block[tuple(map(slice, sides))]
        if inside.size == 0:
            return inside, inside
        strides = [stride * size for stride in host.strides]
        start = (host.base.data_ptr() + sum(map(math.prod, zip(coords, strides, strict=True)))) % 2**64
        length = size + sum((side - 1) * stride for side, stride in zip(sides, strides, strict=True))
        storage = host.base.untyped_storage()
        if not storage.data_ptr() <= start <= storage.data_ptr() + storage.nbytes() - length:
            raise ProtocolError("a block lies outside its tensor's memory")
        strides = [stride if side > 1 else 0 for side, stride in zip(sides, strides, strict=True)]
        return np.ndarray(sides, block.dtype, _memory_at(start, length), 0, strides), inside


def _barrier(buffer):
    return current().program.barriers[buffer.data.ctypes.data]


class mbarrier:
    MBarrierLayout = object

    @staticmethod
    def init(buffer, arrivals):
        current().program.barriers[buffer.data.ctypes.data] = Barrier(plain(arrivals))

    @staticmethod
    def expect(buffer, bytes_):
        _barrier(buffer).count(1, plain(bytes_))

    @staticmethod
    def arrive(buffer):
        _barrier(buffer).count(1)
        pause()

    @staticmethod
    def wait(buffer, phase, wanted):
        barrier, phase = _barrier(buffer), plain(phase)
        if plain(wanted):
            pause(lambda: barrier.has_left(phase))


def tma_load(desc, coords, full, buffer):
    barrier, (source, inside) = _barrier(full), desc.overlap(plain(coords), buffer.data)
    buffer.data[...] = _NAN

    def land():
        buffer.data[...] = 0
        inside[...] = source
        barrier.count(bytes_=-buffer.data.nbytes)

    barrier.in_flight.append(land)


def _start_store(desc, coords, buffer, combine):
    content, coords = buffer.being_read(), plain(coords)

    def land():
        target, inside = desc.overlap(coords, content())
        target[...] = combine(target, inside)

    current().stores.append(land)


def tma_store(desc, coords, buffer):
    _start_store(desc, coords, buffer, lambda old, new: new)


def tma_reduce_add(desc, coords, buffer):
    _start_store(desc, coords, buffer, lambda old, new: (old.view("f4") + new.view("f4")).view(old.dtype))


def tma_store_wait(pending):
    while len(current().stores) > plain(pending):
        current().stores.pop(0)()


def async_load(buffer, pointers, inside=True):
    buffer.data[...] = _NAN
    current().copies.append((buffer, tl.load(pointers, inside, 0.0)))


class async_copy:
    """cp.async, which the kernels await through barriers. Its groups only keep the producer alive."""

    commit_group = staticmethod(lambda: None)
    wait_group = staticmethod(lambda pending: None)

    @staticmethod
    def mbarrier_arrive(full, increment_count):
        assert not increment_count
        partition, barrier = current(), _barrier(full)
        copies, partition.copies = partition.copies, []

        def land():
            for buffer, tile in copies:
                buffer.store(tile)
            barrier.count(32 * partition.warps)

        barrier.in_flight.append(land)


def _operand(value):
    content = value.being_read() if isinstance(value, Shared) else lambda: bits(value)
    return lambda: to_floats(content(), value.dtype)


class Product:
    """In flight. It can be waited for, or added to by another."""

    def __init__(self, a, b, acc, use_acc):
        assert a.dtype == b.dtype
        assert plain([a.shape[0], a.shape[1], b.shape[1]]) == plain([acc.shape[0], b.shape[0], acc.shape[1]])
        self.a, self.b, self.acc, self.use_acc = _operand(a), _operand(b), acc, use_acc
        self.shape, self.result = acc.shape, None

    def finish(self):
        product = self.a().double() @ self.b().double()  # in float32, BLAS would round a row by its place in the tile
        if self.use_acc:
            product += _operand(_finished(self.acc))()
        self.result = from_bits(rounded(product, tl.float32), tl.float32)


def _finished(value):
    if isinstance(value, Product) and value.result is None:
        raise ProtocolError("a product is used before it has been waited for")
    return value.result if isinstance(value, Product) else value


def warpgroup_mma(a, b, acc, *, use_acc=True, is_async):
    assert is_async
    current().products.append(Product(a, b, acc, use_acc))
    return current().products[-1]


def warpgroup_mma_wait(pending, deps):
    pause()
    while len(current().products) > plain(pending):
        current().products.pop(0).finish()
    results = [_finished(value) for value in deps]
    return results[0] if len(results) == 1 else results
