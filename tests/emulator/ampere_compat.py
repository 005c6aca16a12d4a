"""Stands in for `backends/ampere/gluon_compat.py`. A program is one partition, whose copies land when it waits."""

import triton.language as tl

from .gluon_compat import gl, gluon
from .gluon_compat import partition_barrier as barrier
from .memory import Product, Shared, async_load
from .scheduler import current

__all__ = ["Shared", "async_copy", "async_load", "barrier", "gl", "gluon", "mma_v2"]


class async_copy:
    @staticmethod
    def commit_group():
        partition = current()
        partition.copy_groups.append(partition.copies)
        partition.copies = []

    @staticmethod
    def wait_group(pending):
        while len(current().copy_groups) > pending:
            for buffer, tile in current().copy_groups.pop(0):
                buffer.store(tile)


def mma_v2(a, b, acc):
    assert acc.dtype == tl.float32
    product = Product(a, b, acc, use_acc=True)
    product.finish()
    return product.result
