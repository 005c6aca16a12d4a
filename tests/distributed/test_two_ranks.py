import pytest

from tests.helpers import run_python

pytestmark = pytest.mark.no_gpu


@pytest.mark.parametrize("scenario", ["data_parallel", "sharded_heads", "ring"])
def test_two_ranks_agree_with_one_process(scenario, tmp_path):
    command = "-m", "tests.distributed.on_two_ranks", scenario, tmp_path / "meeting"
    output = run_python(*command, TRITON_INTERPRET="1")
    assert all(f"rank {rank} agrees" in output for rank in range(2))
