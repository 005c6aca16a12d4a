"""The tangent kernel on GPUs that are not there."""

import pytest

from tests.backends.compiled.test_compile import compile_for

pytestmark = pytest.mark.no_gpu


def tangent_kernels(gpu, calls):
    binaries = compile_for(gpu, [(*call, "tangent") for call in calls])
    found = [binary for binary in binaries if binary["kernel"] == "portable_tangent"]
    assert len(found) == len(calls)
    return found


def test_it_compiles_to_fast_code_for_hopper():
    calls = [("bfloat16", dim, None, None, 0.1) for dim in (64, 128, 256)]
    calls += [("float16", 128, None, 0, 0.1), ("bfloat16", 128, None, None, 0.1, "mask")]
    binaries = tangent_kernels("sm90", calls)
    assert [binary["rule"] for binary in binaries] == [f"default.yaml rule {number}" for number in (9, 10, 13, 10, 11)]
    for call, binary in zip(calls, binaries, strict=True):
        assert (binary["wgmma"], binary["serialised"], binary["moves_scores"]) == (True, False, False)
        assert binary["spilled"] <= (160 if call[1] > 128 else 16)  # an accumulator is far more


@pytest.mark.parametrize("gpu", ["sm80", "sm90", "sm100", "gfx942", "gfx1100"])
def test_it_compiles_with_all_features(gpu):
    features = "segments", "sinks", "packed", "scored", "mask", "bias", "dropout"
    tangent_kernels(gpu, [("float16", 128, 100, 0, 0.1, *features), ("float32", 36, None, None, -1.0, "dropout")])
