import sys

import pytest

from gemsattn.integrations.stand_ins import STAND_INS, finder

MODULES = {module for stand_in in STAND_INS.values() for module in stand_in.modules}


def _imported_stand_ins():
    return [name for name in sys.modules if name.partition(".")[0] in MODULES]


@pytest.fixture
def no_stand_ins(monkeypatch):
    """Starts a test without stand-ins, and takes away those that it installs."""
    monkeypatch.setattr(sys, "meta_path", [each for each in sys.meta_path if not hasattr(each, "stands_in_for")])
    earlier = {name: sys.modules.pop(name) for name in _imported_stand_ins()}
    finder.refresh_transformers()
    yield
    monkeypatch.undo()
    for name in _imported_stand_ins():
        del sys.modules[name]
    sys.modules.update(earlier)
    finder.refresh_transformers()


@pytest.fixture
def stand_ins(no_stand_ins, monkeypatch):
    """Installs all stand-ins for one test, whatever other tests have imported."""
    monkeypatch.setattr(finder, "_too_late_for", lambda name: None)
    finder.stand_in()
