"""Work that fills a cache beside a first call."""

import json
import threading
from pathlib import Path

import pytest
from triton.runtime.cache import triton_key

from gemsattn.runtime.startup import hash_triton, meanwhile
from tests.helpers import run_python


def test_the_work_runs_beside_the_block_and_ends_with_it():
    begun, done = threading.Event(), []
    with meanwhile(lambda: done.append(begun.wait(30))):
        begun.set()
    assert done == [True]


@pytest.mark.filterwarnings("error")
def test_a_failure_is_left_for_whoever_needs_the_result():
    done = []
    with meanwhile(lambda: 1 / 0, lambda: done.append(True)):
        pass
    assert done == [True]


def test_the_blocks_own_failure_is_raised():
    with pytest.raises(RuntimeError, match="no driver"), meanwhile(lambda: None):
        raise RuntimeError("no driver")


def test_without_threads_the_block_runs_alone(monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    done = []
    with meanwhile(lambda: done.append("work")):
        done.append("block")
    assert done == ["block"]


def test_triton_keeps_its_hash():
    triton_key.cache_clear()
    hash_triton()
    assert triton_key.cache_info().currsize == 1


@pytest.mark.no_gpu
def test_a_launcher_built_ahead_is_the_one_that_its_binary_needs():
    found = json.loads(run_python(Path(__file__).with_name("launcher_code.py")))
    assert "hopper_forward" in found["nvidia"]["kernels"]
    assert "portable_forward" in found["amd"]["kernels"]
    for vendor in found.values():
        assert len(vendor["ahead"]) == len(vendor["kernels"])
        assert vendor["ahead"] == vendor["loaded"]
