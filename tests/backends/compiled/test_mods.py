import json

import pytest

from tests.helpers import run_python

pytestmark = pytest.mark.no_gpu


def compile_for(gpu, *cases):
    output = run_python("-m", "tests.backends.compiled.compile_mods", gpu, *cases)
    binaries = [json.loads(line) for line in output.splitlines()]
    assert all(binary["bytes"] > 0 and binary["fits"] for binary in binaries)
    return binaries


def test_divisions_and_gathers_leave_the_hopper_kernels_fast_code():
    binaries = compile_for("sm90", "neighbours", "table")
    main = [binary for binary in binaries if "hopper" in binary["kernel"]]
    assert [binary["kernel"] for binary in main] == ["hopper_forward", "hopper_backward"] * 2
    assert not any(binary["serialised"] or binary["spilled"] > 160 for binary in main)


@pytest.mark.parametrize("gpu", ["sm86", "sm90", "gfx942"])
def test_every_op_compiles(gpu):
    kernels = {
        binary["kernel"]
        for binary in compile_for(
            gpu, "every-op:forward" if gpu == "sm90" else "every-op", "small-blocks:decoding", "lists"
        )
    }
    main = {
        "sm86": {"ampere_forward", "ampere_backward"},
        "sm90": {"hopper_forward"},
        "gfx942": {"portable_backward_keys", "portable_captured_gradients"},
    }[gpu]
    helpers = {"classify_mask_mod", "classify_listed_blocks", "build_block_mask", "list_blocks"}
    assert kernels >= {"portable_forward", *main, *helpers}


def test_a_learned_table_compiles_beside_segment_ids_and_a_block_mask():
    assert "portable_captured_gradients" in {binary["kernel"] for binary in compile_for("sm80", "table-in-segments")}


def test_each_function_has_binaries_of_its_own_on_disk_in_any_order():
    cases = "alibi:decoding", "softcap:decoding"
    one, other = (
        [binary["hash"] for binary in compile_for("sm90", *order) if binary["kernel"] == "portable_forward"]
        for order in (cases, cases[::-1])
    )
    assert one == other[::-1]
    assert len(set(one)) == 2
