import importlib
import sys
from importlib import metadata
from importlib.util import find_spec
from types import ModuleType, SimpleNamespace

import pytest

import gemsattn
from gemsattn.integrations.stand_ins import finder
from tests.helpers import run_python

pytestmark = pytest.mark.usefixtures("no_stand_ins")


@pytest.fixture(autouse=True)
def _no_clients(monkeypatch):
    """Other tests may have imported some."""
    for name in list(sys.modules):
        if name == "diffusers" or name.startswith("transformers.models."):
            monkeypatch.delitem(sys.modules, name)


@pytest.mark.parametrize(
    ("name", "module", "distribution", "version"),
    [
        ("flash_attn", "flash_attn", "flash-attn", "2.8.3+gemsattn"),
        ("flash_attn_3", "flash_attn_interface", "flash-attn-3", "3.0.0+gemsattn"),
        ("xformers", "xformers", "xformers", "0.0.32+gemsattn"),
    ],
)
def test_a_stand_in_takes_precedence_over_the_original(name, module, distribution, version, tmp_path, monkeypatch):
    (tmp_path / f"{module}.py").write_text("raise AssertionError")
    (tmp_path / f"{name}-1.0.dist-info").mkdir()
    (tmp_path / f"{name}-1.0.dist-info/METADATA").write_text(f"Name: {distribution}\nVersion: 1.0\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert metadata.version(name) == "1.0"
    gemsattn.stand_in(name)
    assert metadata.version(name) == metadata.version(distribution) == version
    assert importlib.import_module(name).__version__ == version
    assert find_spec(module).origin.startswith(str(metadata.distribution(name).locate_file(module)))
    assert [each.version for each in metadata.distributions(path=[str(tmp_path)])] == ["1.0"]
    assert [each.stands_in_for for each in sys.meta_path if isinstance(each, finder.Finder)] == [name]


def test_without_names_all_stand_in_and_a_second_call_changes_nothing():
    gemsattn.stand_in()
    import flash_attn
    import flash_attn_3.flash_attn_interface
    import flash_attn_interface

    finders = list(sys.meta_path)
    gemsattn.stand_in()
    assert sys.meta_path == finders
    assert flash_attn.flash_attn_func is gemsattn.flash_attn_func
    assert flash_attn_interface.flash_attn_func is flash_attn_3.flash_attn_interface.flash_attn_func
    assert find_spec("xformers")


def test_an_unknown_name_installs_nothing():
    finders = list(sys.meta_path)
    with pytest.raises(ImportError, match="no stand-in for 'sageattention'"):
        gemsattn.stand_in("flash_attn", "sageattention")
    assert sys.meta_path == finders


@pytest.mark.parametrize("module", ["flash_attn_interface", "diffusers", "transformers.models.bark.modeling_bark"])
def test_a_late_call_says_to_call_earlier(module, monkeypatch):
    monkeypatch.setitem(sys.modules, module, ModuleType(module))
    sys.modules[module].is_flash_attn_available = None
    finders = list(sys.meta_path)
    with pytest.raises(RuntimeError, match=f"{module} is imported already.*earlier"):
        gemsattn.stand_in()
    assert sys.meta_path == finders


def test_the_mapping_that_early_transformers_5_makes_at_import_is_updated(monkeypatch):
    mapping = {}
    import_utils = SimpleNamespace(PACKAGE_DISTRIBUTION_MAPPING=mapping)
    monkeypatch.setitem(sys.modules, "transformers.utils.import_utils", import_utils)
    gemsattn.stand_in()
    assert "flash-attn" in mapping["flash_attn"]
    assert "flash-attn-3" in mapping["flash_attn_interface"]


@pytest.mark.parametrize(
    ("statement", "missing"),
    [
        ("import flash_attn.cute", "flash_attn.cute"),
        ("from flash_attn.losses.cross_entropy import CrossEntropyLoss", "flash_attn.losses"),
        ("from flash_attn import missing", "flash_attn.missing"),
        ("from flash_attn.bert_padding import missing", "flash_attn.bert_padding.missing"),
        ("from flash_attn_interface import missing", "flash_attn_interface.missing"),
    ],
)
def test_importing_what_is_not_offered_says_so(statement, missing):
    gemsattn.stand_in()
    with pytest.raises(ModuleNotFoundError, match=f"gemsattn's stand-in for flash_attn(_3)? does not offer {missing}$"):
        exec(statement)


def test_probes_for_what_is_not_offered_find_nothing():
    gemsattn.stand_in("flash_attn")
    assert find_spec("flash_attn.cute") is None
    assert find_spec("flash_attn.modules.deep.mha") is None
    assert not hasattr(sys.modules["flash_attn"], "missing")
    with pytest.raises(ImportError, match=r"does not offer flash_attn\.modules\.mha"):
        importlib.import_module("flash_attn.modules.mha")


def test_the_finder_works_by_its_path_on_the_standard_library_alone():
    program = f"""
import runpy, sys
runpy.run_path({finder.__file__!r})["stand_in"]()
import importlib.metadata, importlib.util
print(importlib.util.find_spec("flash_attn").name, importlib.metadata.version("flash_attn"), "gemsattn" in sys.modules)
"""
    assert run_python("-S", "-c", program).split() == ["flash_attn", "2.8.3+gemsattn", "False"]
