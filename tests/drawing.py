"""Hypothesis tests that draw the same examples in every run, and do not shrink: each example runs kernels."""

import torch
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st

import gemsattn


def for_each_draw(check, examples, name):
    @seed(name)
    @settings(
        max_examples=examples, deadline=None, database=None, phases=[Phase.generate], suppress_health_check=HealthCheck
    )
    @given(st.data())
    def example(data):
        gemsattn.reset_stats()
        torch.manual_seed(data.draw(st.integers(0, 2**32)))
        check(data.draw)

    example()


def dtype_and_dims(backend, widest):
    """Of the keys and of the values, among those that the family takes."""
    halves = [torch.float16, torch.bfloat16]
    if backend != "portable":
        return st.tuples(st.sampled_from(halves), *[st.sampled_from(range(8, min(widest, 64) + 1, 8))] * 2)
    return st.tuples(st.sampled_from([*halves, torch.float32]), *[st.integers(1, widest)] * 2)
