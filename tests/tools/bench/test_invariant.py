import json

import pytest

from gemsattn.core import invariance
from gemsattn.ops import plan
from gemsattn.runtime.device import describe
from gemsattn.tools.bench import precompiling, selection
from gemsattn.tools.cli import main
from tests.helpers import DEVICE


@pytest.fixture
def planned(monkeypatch):
    """Collects whether each forward that is planned must be invariant."""
    found = set()
    monkeypatch.setattr(plan, "watchers", [lambda params, _: found.add(params.is_invariant)])
    return found


def test_the_invariant_forward_is_timed_against_our_default_one(planned, capsys):
    assert main(["bench", "--smoke", "--json", "--rows", "invariant-decode-1"]) == 0
    (row,) = json.loads(capsys.readouterr().out)["rows"]
    assert (row["baseline"], list(row["seconds"])) == ("our default", ["our default", "gemsattn"])
    assert (planned, invariance.is_on) == ({False, True}, False)


@pytest.mark.no_gpu
def test_both_forwards_are_compiled_beforehand(planned):
    jobs = precompiling.jobs_for([row.shrunk() for row in selection.select(["invariant-decode-1"])])
    assert all(map(precompiling.Compiler(describe(DEVICE)).compile, jobs))
    assert planned == {False, True}
