import pytest

from tests.helpers import ROOT, run_python, size


def test_a_decoding_step_follows_the_growing_lengths():
    """The example fails if it differs from plain attention."""
    output = run_python(ROOT / "examples" / "decode_graph.py")
    assert size("no GPU", "one CUDA graph") in output
    assert size("to [9, 34]", "to [105, 220, 1100, 4100]") in output


def test_all_features_train_together_and_parts_merge():
    output = run_python(ROOT / "examples" / "combined_attention.py")
    assert "3 forward and 1 backward passes" in output


def test_the_jagged_op_trains():
    assert "3 forward and 3 backward passes" in run_python(ROOT / "examples" / "jagged_history.py")


@pytest.mark.no_gpu
def test_sharded_training_runs_on_our_kernels():
    torchrun = "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"
    script = ROOT / "examples" / "sharded_training.py"
    output = run_python(*torchrun, "--local-addr=127.0.0.1", script, GLOO_SOCKET_IFNAME="lo")
    assert output.count("6 calls on gemsattn") == 2


def test_functions_train_a_table_directly_and_under_enable():
    assert "1 call of PyTorch's flex_attention ran on gemsattn" in run_python(ROOT / "examples" / "flex_functions.py")
