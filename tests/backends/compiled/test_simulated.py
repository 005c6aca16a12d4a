"""What `--as-arch` compiles."""

import json

import pytest

from gemsattn.runtime.device import SIMULATED
from tests.helpers import run_python

pytestmark = pytest.mark.no_gpu


def test_a_simulation_has_the_targets_table_and_products_in_a_cubin_for_hopper():
    found = [*map(json.loads, run_python("-m", "tests.backends.compiled.compile_simulated").splitlines())]
    assert [facts["arch"] for facts in found] == [*SIMULATED, "sm86"]
    for facts in found:
        assert facts["rule"].startswith(f"nvidia/{facts['arch']}.yaml")
        assert (facts["mma.sync"], facts["wgmma"], facts["cubin"]) == (True, False, ["sm_90"])
        assert facts["options"] == facts["arch"].replace("sm120", "sm89")  # and so in the key of Triton's cache
