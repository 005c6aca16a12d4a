"""Launching through the CUDA driver."""

import threading
from pathlib import Path

import pytest
import torch

import gemsattn
from gemsattn.ops import prepared
from tests.helpers import ROOT, TOP_LEFT, assert_counts, assert_right, make_qkv, run_python
from tests.watching import launched, names


@pytest.mark.no_gpu
def test_real_binaries_on_a_driver_that_takes_notes():
    cases = Path(__file__).with_name("on_fake_driver.py")
    options = "-q", "--noconftest", "-p", "no:cacheprovider"
    assert " passed" in run_python("-m", "pytest", *options, cases, PYTEST_ADDOPTS="", CC="/no/compiler")


@pytest.mark.gpu
def test_new_threads_on_streams_of_their_own(backend):
    """They share one prepared pass, and so its kernels."""
    inputs, found = [make_qkv(600, heads=8, grad=False) for _ in range(4)], {}
    expected = [gemsattn.scaled_dot_product_attention(*qkv, is_causal=True) for qkv in inputs]
    torch.cuda.synchronize()

    def work(index):
        with torch.cuda.stream(torch.cuda.Stream()):
            outs = [gemsattn.scaled_dot_product_attention(*inputs[index], is_causal=True) for _ in range(300)]
            found[index] = all(torch.equal(out, expected[index]) for out in outs)

    threads = [threading.Thread(target=work, args=(index,)) for index in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert found == dict.fromkeys(range(4), True)
    assert_counts(backend, forward=4 * 301)


@pytest.mark.gpu
def test_a_graph_keeps_its_parameters_when_the_pass_is_used_again_or_forgotten(backend):
    first, second, graph = make_qkv(dim=48, grad=False), make_qkv(dim=48, grad=False), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # this also loads the kernel, unless an earlier test has
        out = gemsattn.scaled_dot_product_attention(*first, is_causal=True)
    gemsattn.scaled_dot_product_attention(*second, is_causal=True)
    prepared.forget()
    first[0].normal_()
    graph.replay()
    assert_right(out, first, TOP_LEFT)
    assert_counts(backend, forward=2)


@pytest.mark.gpu
@pytest.mark.parametrize(("len_q", "is_masked"), [(1, False), (1, True), (200, True)])
def test_a_short_call_takes_one_launch(len_q, is_masked):
    qkv = make_qkv(len_q, 301, heads=12, grad=False)
    mask = torch.rand(2, 1, len_q, 301, device="cuda") > 0.3 if is_masked else None
    with launched() as launches:
        assert_right(gemsattn.scaled_dot_product_attention(*qkv, mask), qkv, mask=mask)
    assert names(launches) == ["portable_forward"] or torch.cuda.get_device_capability() != (9, 0)


@pytest.mark.gpu
def test_a_model_trains_without_a_c_compiler_from_empty_caches(tmp_path):
    empty = {"PATH": str(tmp_path), "CC": "/no/compiler", "TRITON_CACHE_DIR": str(tmp_path / "triton")}
    assert "20 handled, 0 fallbacks" in run_python("-m", "gemsattn", "demo", cwd=ROOT, **empty)
    assert list(tmp_path.rglob("*.cubin"))
    assert not list(tmp_path.rglob("*.so"))
