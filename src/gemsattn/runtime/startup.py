"""Waits of a first call that can overlap: each is for a compiler or a long hash, which leave Python's lock free."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any


def _attempt(work: Callable[[], object]) -> None:
    with contextlib.suppress(Exception):
        work()


@contextlib.contextmanager
def meanwhile(*works: Callable[[], object]) -> Iterator[None]:
    """For work that only fills a cache. If it fails, whoever needs its result will try again and say why."""
    with contextlib.ExitStack() as stack:
        for work in works:
            thread = threading.Thread(target=_attempt, args=(work,), name="gemsattn-startup")
            with contextlib.suppress(RuntimeError):  # the process is exiting, or may have no more threads
                thread.start()
                stack.callback(thread.join)
        yield


def hash_triton() -> None:
    """The key of every binary covers Triton's own library, which has hundreds of MB."""
    from triton.runtime.cache import triton_key

    triton_key()


def build_launcher(binary: Any) -> None:
    """Loading the binary would run the C compiler for it."""
    from triton.runtime import driver

    driver.active.launcher_cls(binary.src, binary.metadata)
