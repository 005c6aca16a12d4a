from tests.helpers import ROOT, run_python, size


def test_a_decoding_step_follows_the_growing_lengths():
    """The example fails if it differs from plain attention."""
    output = run_python(ROOT / "examples" / "decode_graph.py")
    assert size("no GPU", "one CUDA graph") in output
    assert size("to [9, 34]", "to [105, 220, 1100, 4100]") in output
