import pytest
import torch

from gemsattn.runtime import device as device_module
from gemsattn.runtime.device import describe


def test_a_gpu_that_triton_cannot_drive_is_not_ours(monkeypatch):
    def no_compiler(_device):
        raise RuntimeError("Failed to find C compiler")

    monkeypatch.setattr(device_module, "interpreting", lambda: False)
    monkeypatch.setattr(device_module, "_ask_driver", no_compiler)
    with pytest.warns(UserWarning, match="cannot use cuda:99.*C compiler"):
        assert describe(torch.device("cuda", 99)) is None


def test_other_device_types_are_not_ours():
    assert describe(torch.device("meta")) is None
