"""PyTorch's own samples for SDPA."""

import itertools

import pytest
import torch

from gemsattn.core import reference
from tests.helpers import BACKENDS, DEVICE, only_backend, run_python, size
from tests.patch.against_math import outcomes

HALVES = ("float16", "bfloat16")
# In a process of its own, because importing PyTorch's test suite changes global settings.
SAVE_SAMPLES = """
import sys, torch
from torch.testing._internal.common_methods_invocations import op_db
(op,) = (op for op in op_db if op.name == "nn.functional.scaled_dot_product_attention")
torch.manual_seed(0)
_, path, device, dtype = sys.argv
samples = op.sample_inputs(device, getattr(torch, dtype), requires_grad=True)
torch.save([((s.input, *s.args), s.kwargs) for s in samples], path)
"""


def joined(results):
    """All outputs in one tensor, and so for each gradient. Only some samples have a mask."""
    return [torch.cat([result[i].flatten() for result in results if i < len(result)]) for i in range(5)]


@pytest.mark.parametrize(
    ("backend", "dtype"), [("portable", "float32"), *size([], itertools.product(BACKENDS, HALVES))]
)
def test_opinfo_samples(backend, dtype, tmp_path):
    """The largest errors are taken over all samples: on one of 3 by 6 scores, unfused attention may be lucky."""
    run_python("-c", SAVE_SAMPLES, tmp_path / "samples.pt", DEVICE, dtype)
    with only_backend(backend):
        each = [outcomes(backend, *args, **kwargs) for args, kwargs in torch.load(tmp_path / "samples.pt")]
    assert len(each) >= 25
    assert reference.compare(*map(joined, zip(*each, strict=True))) == []
