"""What a user installs runs from any folder."""

import importlib.metadata
import os
import shutil
import subprocess
import time

import pytest

from tests.helpers import ROOT, run_python

pytestmark = pytest.mark.no_gpu
NEEDS_GIT = pytest.mark.skipif(not shutil.which("git"), reason="pip needs git for a git URL")


@pytest.fixture
def source(tmp_path, monkeypatch):
    """A copy of the project. Nothing that is installed from it counts towards coverage."""
    for name in [name for name in os.environ if name.startswith("COVERAGE_")]:
        monkeypatch.delenv(name)
    copy = tmp_path / "source"
    for folder in ("src", "configs"):
        shutil.copytree(ROOT / folder, copy / folder, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, copy)
    return copy


def built_wheel(source):
    run_python("-m", "build", cwd=source)  # the wheel is built from the sdist
    (wheel,) = source.glob("dist/*.whl")
    return wheel


def git_url(source):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init"], ["add", "."], [*identity, "commit", "-m", "Add all"]):
        subprocess.run(["git", *command], cwd=source, check=True, capture_output=True)
    return f"git+{source.as_uri()}"


@pytest.mark.parametrize("requirement", [built_wheel, pytest.param(git_url, marks=NEEDS_GIT)])
def test_an_install_runs_the_demo_from_another_folder(source, tmp_path, requirement):
    site = tmp_path / "site"
    run_python("-m", "pip", "install", "--no-deps", "--target", site, requirement(source))
    shutil.rmtree(source)
    command, elsewhere = site / "bin" / "gemsattn", {"cwd": tmp_path, "PYTHONPATH": str(site)}
    assert f"{site}/gemsattn/configs/default.yaml" in run_python(command, "info", **elsewhere)
    assert (site / "gemsattn/configs/nvidia/sm90.yaml").is_file()
    # Another Triton would be laid over the one that torch brings for AMD's or Intel's GPUs.
    (installed,) = importlib.metadata.distributions(name="gemsattn", path=[str(site)])
    assert [each for each in installed.requires if each.startswith("triton") and "extra" not in each] == []
    began = time.monotonic()
    output = run_python(command, "demo", **elsewhere)
    assert time.monotonic() - began < 60
    assert "Triton's interpreter" in output
    assert "10 handled, 0 fallbacks" in output


WITHOUT_TRITON = """
import contextlib, sys
sys.modules["triton"] = None
import torch, gemsattn
from gemsattn.tools.cli import main

for call in (lambda: gemsattn.flash_attn_func(*torch.randn(3, 1, 4, 2, 16)), gemsattn.enable):
    try:
        call()
    except ModuleNotFoundError as error:
        print(error)
with contextlib.redirect_stderr(sys.stdout):
    print(main(["demo"]))
"""


def test_a_missing_triton_is_named():
    of_call, of_enable, of_command, status = run_python("-c", WITHOUT_TRITON).splitlines()
    assert of_call.startswith("Triton is not installed")
    assert (of_enable, of_command, status) == (of_call, f"gemsattn: {of_call}", "2")
