"""`gemsattn compile`. That its binaries are those of real calls is also shown in `tests/runtime/on_fake_driver.py`."""

import json
import os
import subprocess
import sys

import pytest

from gemsattn.runtime.device import ARCHITECTURES, describe
from gemsattn.tools.cli import main
from tests.helpers import DEVICE, ROOT

DECODING = {"direction": "forward", "dtype": "float32", "batch": 1, "heads": 1, "key_heads": 1, "queries": 1, "keys": 9}
DECODING |= {"head_dim": 16, "value_dim": 16}
PROGRAM = """
import sys, torch, gemsattn
from gemsattn.tools.bench.first_call import compiled_kernels

def attend(batch, queries, keys, grad, **options):
    q, k, v = (torch.randn(batch, 4, n, 64, device="cuda").half().requires_grad_(grad) for n in (queries, keys, keys))
    mask = None if options else torch.rand(batch, 1, 1, keys, device="cuda") < 0.9
    out = torch.nn.functional.scaled_dot_product_attention(q, k, v, mask, **options)
    if grad:
        out.sum().backward()

with gemsattn.enable(strict=True), compiled_kernels() as names:
    for batch, length in zip(*[map(int, sys.argv[1:])] * 2):
        attend(batch, length, length, True, is_causal=True)
        attend(batch, 1, length, False)
print(names)
"""


def workload_file(folder, *calls):
    (folder / "calls.json").write_text(json.dumps({"format": 1, "calls": calls}))
    return str(folder / "calls.json")


def python(*arguments, **environment):
    inherited = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    path = os.pathsep.join(filter(None, [str(ROOT / "src"), os.environ.get("PYTHONPATH")]))
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, env={**inherited, "PYTHONPATH": path, **environment}, capture_output=True, text=True)


def command(*arguments, **environment):
    return python("-c", "import sys, gemsattn.tools.cli as cli; sys.exit(cli.main())", *arguments, **environment)


def without_gpu(cache, *arguments):
    return command("compile", *arguments, TRITON_CACHE_DIR=str(cache), CUDA_VISIBLE_DEVICES="")


@pytest.mark.no_gpu
@pytest.mark.parametrize(("arch", "binary"), [("SM_90a", "cubin"), ("gfx942", "hsaco")])
def test_it_fills_the_cache_without_a_gpu(tmp_path, arch, binary):
    calls = workload_file(tmp_path, DECODING, {**DECODING, "batch": 7, "keys": 5000})
    done = without_gpu(tmp_path / "cache", "--workload", calls, "--arch", arch)
    assert (done.returncode, done.stderr) == (0, "")
    assert "Kinds of pass: 1." in done.stdout
    names = [path.stem for path in tmp_path.rglob(f"*.{binary}")]
    assert f"Kernels in {tmp_path / 'cache'}: {len(names)}." in done.stdout
    assert set(names) == {"combine_splits", "portable_forward"}


@pytest.mark.gpu
def test_a_program_compiles_nothing_after_it_at_any_length(tmp_path):
    (program := tmp_path / "program.py").write_text(PROGRAM)
    calls, cache = tmp_path / "calls.json", tmp_path / "cache"
    assert command("run", "--record", calls, program, 2, 100).returncode == 0
    assert without_gpu(cache, "--workload", calls, "--arch", describe(DEVICE).arch, "--jobs", "3").returncode == 0
    done = python(program, 2, 100, 1, 20, 300, 50, 3, 900, 16, 3000, TRITON_CACHE_DIR=str(cache))
    assert (done.stdout, done.stderr) == ("[]\n", "")


@pytest.mark.no_gpu
def test_without_a_gpu_or_a_place_to_write_it_says_so(tmp_path):
    calls = workload_file(tmp_path, DECODING)
    done = without_gpu(tmp_path / "cache", "--workload", calls)
    assert (done.returncode, done.stdout) == (2, "")
    assert "name the one to compile for, as in --arch sm90" in done.stderr
    done = without_gpu(f"{calls}/cache", "--workload", calls, "--arch", "sm90")
    assert (done.returncode, done.stderr) == (2, f"gemsattn: cannot write {calls}/cache: Not a directory\n")


@pytest.mark.parametrize(
    ("calls", "arguments", "message"),
    [
        ([], "", "holds no call"),
        ([{**DECODING, "heads": 0}], "", "call 1: heads must be a count from 1"),
        ([DECODING], "--jobs 0", "--jobs must be 1 or more"),
    ],
)
def test_bad_input_is_named_at_once(tmp_path, capsys, calls, arguments, message):
    assert main(["compile", "--workload", workload_file(tmp_path, *calls), "--arch", "sm90", *arguments.split()]) == 2
    assert message in capsys.readouterr().err


def test_the_interpreter_is_refused(tmp_path):
    command = [sys.executable, "-m", "gemsattn", "compile", "--workload", workload_file(tmp_path, DECODING)]
    done = subprocess.run(command, env={**os.environ, "TRITON_INTERPRET": "1"}, capture_output=True, text=True)
    assert done.returncode == 2
    assert "compile needs TRITON_INTERPRET unset" in done.stderr


def test_an_unknown_architecture_is_named_and_every_shipped_one_is_known(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["compile", "--workload", "calls.json", "--arch", "sm91"])
    assert "invalid choice: 'sm91'" in capsys.readouterr().err
    assert {path.stem for path in (ROOT / "configs").glob("*/*.yaml")} - {"default"} <= set(ARCHITECTURES)
