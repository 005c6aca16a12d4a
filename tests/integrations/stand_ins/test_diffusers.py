import importlib.util
from pathlib import Path

import pytest

from tests.helpers import run_python


@pytest.mark.skipif(importlib.util.find_spec("diffusers") is None, reason="needs diffusers")
def test_diffusers_runs_on_the_stand_ins():
    """It looks for its backends once, as it is imported, so the cases have a process of their own."""
    cases = Path(__file__).with_name("with_diffusers.py")
    options = "-q", "--noconftest", "-p", "tests.conftest", "-p", "no:cacheprovider"
    assert " passed" in run_python("-m", "pytest", *options, cases, PYTEST_ADDOPTS="")
