from pathlib import Path

import pytest

from tests.helpers import run_python


@pytest.mark.no_gpu
def test_a_made_up_device_with_a_back_end_of_its_own():
    """A PrivateUse1 device cannot be taken back, and would be every later test's current accelerator."""
    cases = Path(__file__).with_name("on_made_up_device.py")
    assert " passed" in run_python("-m", "pytest", "-q", "-p", "no:cacheprovider", cases, PYTEST_ADDOPTS="")
