"""The interpreter hides compiler crashes, so the kernels are also compiled for real GPUs."""

import json

import pytest

from tests.backends.compiled.machine_code import (
    VOTE,
    overwrites_held_operands,
    stores_captures_too_early,
    synchronises_after_a_vote,
)
from tests.helpers import run_python

pytestmark = pytest.mark.no_gpu

PORTABLE = ["portable_forward", "backward_preprocess", "portable_backward_queries", "portable_backward_keys"]
PORTABLE += ["sum_gradient_splits"]
HOPPER = ["zero_counter", "hopper_forward", "backward_preprocess", "hopper_backward", "backward_postprocess"]
HOPPER += ["sum_gradient_splits"]
AMPERE = ["ampere_forward", "backward_preprocess", "ampere_backward", "backward_postprocess", "sum_gradient_splits"]


def compile_for(gpu, calls):
    output = run_python("-m", "tests.backends.compiled.compile_for", gpu, json.dumps(calls))
    binaries = [json.loads(line) for line in output.splitlines()]
    assert all(binary["bytes"] > 0 and binary["fits"] for binary in binaries)
    return binaries


@pytest.mark.parametrize("gpu", ["sm80", "sm90", "sm100", "gfx942"])
def test_portable_kernels_compile(gpu):
    calls = [("float16", 36, 100, 0, -1.0), ("float32", 64, None, None, 0.1)]
    calls += [("bfloat16", dim, None, 0, 0.1) for dim in {"sm80": (124, 252), "sm90": (252,)}.get(gpu, (128, 256))]
    kernels = [binary["kernel"] for binary in compile_for(gpu, calls)]
    assert [kernel for kernel in kernels if kernel != "combine_splits"] == PORTABLE * len(calls)


def test_head_dim_576_fits_99_kib_of_shared_memory():
    kernels = [binary["kernel"] for binary in compile_for("sm86", [("bfloat16", 576, None, 0, 0.1, "latent")])]
    assert [kernel for kernel in kernels if kernel != "combine_splits"] == PORTABLE


@pytest.mark.parametrize("dim", [64, 128])
def test_hopper_kernels_compile_to_fast_code(dim):
    calls = [("bfloat16", dim, None, None, 0.1), ("bfloat16", dim, None, 0, 0.1), ("float16", dim - 24, 9, 9, -1.0)]
    binaries = compile_for("sm90", calls)
    assert [binary["kernel"] for binary in binaries] == HOPPER * len(calls)
    for binary in (binary for binary in binaries if "hopper" in binary["kernel"]):
        assert not binary["serialised"]
        assert binary["spilled"] <= 160  # scalars that wait between tiles; an accumulator is far more


@pytest.mark.parametrize("gpu", ["sm80", "sm86", "sm89", "sm120"])
def test_ampere_kernels_compile_to_fast_code(gpu):
    calls = [("bfloat16", 128, None, 0, 0.1), ("float16", 72, 9, 9, -1.0), ("bfloat16", 192, None, None, 0.1)]
    binaries = compile_for(gpu, calls)
    assert [binary["kernel"] for binary in binaries] == AMPERE * len(calls)
    assert all(binary.get("spilled", 0) <= 96 for binary in binaries)


@pytest.mark.parametrize("gpu", ["sm80", "sm90", "sm100", "gfx942"])
def test_masks_biases_and_dropout_compile(gpu):
    calls = [("bfloat16", 128, None, None, 0.1, "mask"), ("bfloat16", 64, None, None, 0.1, "bias", "dropout")]
    binaries = compile_for(gpu, calls)
    main = {"sm80": AMPERE, "sm90": HOPPER[1:]}.get(gpu, PORTABLE)
    helpers = [
        "pack_mask",
        "classify_bias",
        "build_block_mask",
        "recompute_large_bias_lse",
        "bias_gradient",
        "align_rows",
    ]
    assert {binary["kernel"] for binary in binaries} == {*main, *helpers}
    assert not any(binary.get("serialised") for binary in binaries)


@pytest.mark.parametrize("gpu", ["sm80", "sm90", "sm100", "gfx942"])
def test_segments_and_sinks_compile_with_the_other_features(gpu):
    calls = [("bfloat16", 64, 100, 0, 0.1, "segments", "sinks", "packed", "scored", "mask", "bias", "dropout")]
    calls += [("bfloat16", 128, None, 0, 0.1, "segments", "sinks")] * (gpu == "sm90")
    binaries = compile_for(gpu, calls)
    helpers = [
        "pack_mask",
        "classify_bias",
        "build_block_mask",
        "recompute_large_bias_lse",
        "bias_gradient",
        "align_rows",
    ]
    helpers += ["fill_output_rows", "fill_gradient_rows"]
    main = {"sm80": AMPERE, "sm90": PORTABLE + HOPPER[1:]}.get(gpu, PORTABLE)
    assert {binary["kernel"] for binary in binaries} == {*main, *helpers}
    assert not any(binary.get("serialised") for binary in binaries)


def test_other_head_dims_compile_to_fast_code():
    binaries = compile_for("sm90", [("bfloat16", dim, None, 0, 0.1) for dim in (32, 80, 160, 256)])
    main = [binary for binary in binaries if "hopper" in binary["kernel"]]
    one_pass, two_passes = ["forward", "backward"], ["forward", "backward_queries", "backward_keys"]
    assert [binary["kernel"].removeprefix("hopper_") for binary in main] == one_pass * 2 + two_passes * 2
    assert not any(binary["serialised"] or binary["spilled"] > 160 for binary in main)


def test_the_ordered_backward_keeps_its_held_keys():
    binaries = compile_for("sm90", [("bfloat16", 64, None, 0, 0.1, "deterministic")])
    assert [binary["kernel"] for binary in binaries] == HOPPER
    assert not any(binary.get("serialised") for binary in binaries)


@pytest.mark.parametrize(
    ("weights", "first", "is_overwritten"), [(88, "NOP", True), (108, "NOP", False), (88, "MOV R88, R216", False)]
)
def test_overwritten_operands_are_recognised(weights, first, is_overwritten):
    program = [
        "LDSM.16.M88.4 R88, [R7+0x1c000]",
        first,
        "HGMMA.64x64x16.F32.BF16 R24, R88, gdesc[UR24], RZ",
        f"F2FP.BF16.F32.PACK_AB R{weights}, R25, R24",
        f"HGMMA.64x64x16.F32.BF16 R56, R{weights}, gdesc[UR24].tnspB, R56",
        "@P1 BRA 0x10",
    ]
    sass = "\n".join(f"/*{16 * place:04x}*/  {instruction} ;" for place, instruction in enumerate(program))
    assert overwrites_held_operands(sass) == is_overwritten


@pytest.mark.parametrize("place", ["vote", "again", "join"])
def test_a_barrier_that_only_some_warps_reach_is_recognised(place):
    blocks = {
        "vote": f"{VOTE}\nbr i1 %0, label %again, label %join",
        "again": "ex2\nbr label %join",
        "join": "br i1 %1, label %vote, label %end",
        "end": "ret void",
    }
    llir = "".join(f"\n{label}:\n{'barrier ' * (label == place)}{code}" for label, code in blocks.items())
    assert synchronises_after_a_vote(llir) == (place == "again")


@pytest.mark.parametrize("place", ["loop", "one branch", "join"])
def test_captures_that_overwrite_a_reduction_are_recognised(place):
    blocks = {
        "loop": "ld.shared.b32 %r1, [global_smem];\n@%p1 bra $L__BB0_0;\n@%p2 bra $L__BB0_2;",
        "one branch": "bra.uni $L__BB0_2;",
        "join": "st.shared.b32 [global_smem], %r2;\nbarrier.sync 1;\nret;",
    }
    ptx = "\n".join(
        f"$L__BB0_{number}:\n{'bar.sync 0, 128;' * (label == place)}\n{code}"
        for number, (label, code) in enumerate(blocks.items())
    )
    assert stores_captures_too_early(ptx) == (place != "join")


def test_pages_with_a_mask_fit_the_hopper_forward():
    binaries = compile_for("sm90", [("bfloat16", 128, 90, 0, 0.1, "paged", "mask", "segments")])
    assert "hopper_forward" in [binary["kernel"] for binary in binaries]


def test_tiles_that_do_not_fit_fall_through():
    rules = {binary["rule"] for binary in compile_for("small", [("float16", 128, None, None, 0.1)])}
    assert rules <= {"default.yaml rule 6", "default.yaml rule 8"}


@pytest.mark.parametrize("gpu", ["sm80", "sm90", "sm100", "gfx942"])
def test_sequences_and_decoding_compile(gpu):
    calls = [
        ("bfloat16", 64, 100, 0, 0.1, "packed", "scored"),
        ("bfloat16", 128, None, 0, 0.1, "paged", "appending"),
        ("float16", 128, None, None, 0.1, "decoding", "mask"),
        ("bfloat16", 128, None, 0, 0.1, "decoding", "paged", "appending", *["float8"] * (gpu != "sm80")),
    ]
    binaries = compile_for(gpu, calls)
    main = {"sm80": AMPERE, "sm90": HOPPER}.get(gpu, PORTABLE)
    helpers = ["portable_forward", "combine_splits", "pack_mask", "build_block_mask", "append_tokens"]
    helpers += ["fill_output_rows", "fill_gradient_rows"]
    assert {binary["kernel"] for binary in binaries} == {*main, *helpers}
    assert not any(binary.get("serialised") for binary in binaries)


def test_a_short_calls_mask_leaves_the_softmax_in_the_layout_of_the_tensor_cores():
    """Triton would otherwise move the scores through shared memory, and spill."""
    for binary in compile_for("sm90", [("bfloat16", dim, None, None, 0.1, "short", "mask") for dim in (64, 128)]):
        assert (binary["kernel"], binary["moves_scores"]) == ("portable_forward", False)


def test_the_float8_forward_compiles_to_fast_code():
    transposing, main = compile_for("sm90", [("float8_e4m3fn", 128, None, 0, 0.1, "float8")])
    assert (transposing["kernel"], main["kernel"]) == ("transpose_values", "hopper_forward")
    assert (main["serialised"], main["spilled"]) == (False, 0)


def test_latent_decoding_compiles_to_fast_code():
    main, _ = compile_for("sm90", [("bfloat16", 576, None, 0, 0.1, "decoding", "paged", "latent")])
    assert (main["kernel"], main["serialised"]) == ("hopper_decoding", False)
    assert main["spilled"] <= 160  # outside its loop


def test_batch_invariant_kernels_leave_ptxas_no_multiply_add_to_fuse():
    calls = [("bfloat16", 128, None, 0, 0.1, "invariant", *more) for more in ((), ("decoding", "paged"))]
    main = [binary for binary in compile_for("sm90", calls) if binary["kernel"].startswith("hopper")]
    assert [binary["kernel"] for binary in main] == ["hopper_forward", "hopper_decoding"]
    assert not any(binary["may_fuse"] or binary["serialised"] for binary in main)


def test_only_tiles_that_mix_layouts_go_without_wgmma():
    call = ("float32", 64, None, None, 0.1)
    plain, mixed = (compile_for("sm90", [each]) for each in (call, (*call, "narrow values")))
    assert [binary["kernel"] for binary in plain if binary["wgmma"]] == [PORTABLE[0], *PORTABLE[2:4]]
    assert (mixed[0]["kernel"], mixed[0]["wgmma"]) == ("portable_forward", False)


def test_the_cache_on_disk_does_not_depend_on_the_order_of_calls():
    calls = [("bfloat16", 128, None, 0, 0.1), ("bfloat16", 256, None, 0, 0.1)]
    one, other = ({binary["hash"] for binary in compile_for("sm90", order)} for order in (calls, calls[::-1]))
    assert one == other


def test_tiles_beyond_the_tensor_memory_fall_through(config):
    config.mkdir()
    use = "{family: portable, block_m: 256, block_n: 64, warps: 8, stages: 1}"
    (config / "tall.yaml").write_text(f"{{format: 1, rules: [{{when: {{pass: forward}}, use: {use}}}]}}")
    narrow, wide = compile_for("sm100", [("bfloat16", dim, None, None, 0.1, "paged") for dim in (64, 256)])
    assert (narrow["rule"], wide["rule"].split()[0]) == (f"{config}/tall.yaml rule 1", "nvidia/sm100.yaml")
