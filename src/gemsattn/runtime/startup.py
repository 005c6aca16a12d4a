"""Waits of a first call that can overlap: each is for a compiler or a long hash, which leave Python's lock free."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple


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


class _ExpectedMetadata(NamedTuple):
    """Of a binary that does not exist yet. Only the first two fields shape its launcher's C code."""

    tensordesc_meta: list[dict[str, Any]]  # an entry says that the descriptor is passed whole, as TMA takes it
    warp_size: int
    global_scratch_size: int = 0
    global_scratch_align: int = 1
    profile_scratch_size: int = 0
    profile_scratch_align: int = 1
    launch_cooperative_grid: bool = False
    launch_pdl: bool = False


def build_launcher(source: Any, target: Any) -> None:
    """Into Triton's cache, where loading the binary will look before it runs the C compiler."""
    from triton.runtime import driver

    descriptors = [kind for kind in source.signature.values() if str(kind).startswith("tensordesc")]
    driver.active.launcher_cls(source, _ExpectedMetadata([{} for _ in descriptors], target.warp_size))
