import sys

import pytest

import gemsattn.integrations
from tests.helpers import ROOT, run_python


def test_importing_it_imports_neither_transformers_nor_triton():
    script = """
import sys, gemsattn.integrations
print(gemsattn.integrations.transformers.register.__name__, {"transformers", "triton"} & set(sys.modules))
"""
    assert run_python("-c", script).strip() == "register set()"


def test_without_transformers_it_says_what_is_missing(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(ImportError, match="needs transformers"):
        gemsattn.integrations.transformers.register()


def test_the_example_runs_on_our_kernels():
    """It fails if it differs from eager attention."""
    output = run_python(ROOT / "examples" / "transformers_model.py", HF_HUB_OFFLINE="1")
    assert "8 forward and 2 backward passes" in output
