import atexit
import dataclasses
import os
import shutil
import tempfile

import pytest
import torch
from hypothesis.internal.conjecture import providers

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # before anything imports Triton

# No test, and no process that one starts, sees the tables or the cache of whoever runs it.
_home = tempfile.mkdtemp(prefix="gemsattn-tests-")
atexit.register(shutil.rmtree, _home, ignore_errors=True)
os.environ.update(GEMSATTN_CONFIG_DIR=f"{_home}/config", GEMSATTN_CACHE_DIR=f"{_home}/cache")
os.environ.pop("GEMSATTN_VENDOR", None)
# For pytest's workers and all that they start: each core has its worker, and idle BLAS threads spin.
os.environ["OMP_NUM_THREADS"] = "1"

# Hypothesis would also draw the constants of whatever modules a worker has imported, so a seed would fix nothing.
providers._get_local_constants = lambda: providers._local_constants

pytest.register_assert_rewrite(
    "tests.helpers", "tests.api.combinations", "tests.flex.oracles", "tests.patch.against_math"
)

import gemsattn  # noqa: E402
from gemsattn.ops import prepared  # noqa: E402
from gemsattn.runtime import tables  # noqa: E402
from tests import promises, quick_interpreter, watching  # noqa: E402
from tests.helpers import ON_GPU, TESTED_BACKENDS, backend_tables, in_force, only_backend  # noqa: E402

torch.set_num_threads(1)
if not ON_GPU:
    quick_interpreter.install()
    promises.install()
if os.environ.get("PYTORCH_NO_CUDA_MEMORY_CACHING"):  # as under `make memcheck`
    watching.separate_scratch().start()


def pytest_collection_modifyitems(config, items):
    other_machine = "no_gpu" if ON_GPU else "gpu"
    config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker(other_machine)])
    items[:] = [item for item in items if not item.get_closest_marker(other_machine)]


@pytest.fixture(autouse=True)
def _fresh_state():
    torch.manual_seed(0)
    gemsattn.reset_stats()
    tables.refresh()
    prepared.forget()
    with gemsattn.disable():
        yield
    torch.cuda.empty_cache()  # the workers share one GPU


@pytest.fixture(params=TESTED_BACKENDS)
def backend(request):
    """Runs a test on each kernel family that this machine has or emulates, and on no other."""
    with only_backend(request.param):
        yield request.param


@pytest.fixture
def portable():
    with only_backend("portable"):
        yield "portable"


@pytest.fixture
def only_deterministic_backwards():
    """Any other finds no rule."""
    (table,) = backend_tables("portable").tables
    rules = [dataclasses.replace(rule, directions=("forward",)) for rule in table.rules if "forward" in rule.directions]
    rules += [
        dataclasses.replace(rule, required=(*rule.required, "deterministic"))
        for rule in table.rules
        if "backward" in rule.directions
    ]
    with in_force(table._replace(rules=tuple(rules))):
        yield


@pytest.fixture
def exact_products(monkeypatch):
    """The interpreter's BLAS rounds a row by its place in the tile, as no GPU does. Summing in float64 hides that."""
    if ON_GPU:
        return
    import triton.language as tl
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    create_dot = InterpreterBuilder.create_dot

    def in_float64(builder, a, b, acc, *options):
        wide = TensorHandle(acc.data.astype("float64"), tl.float64)
        return TensorHandle(create_dot(builder, a, b, wide, *options).data.astype(acc.data.dtype), acc.dtype.scalar)

    monkeypatch.setattr(InterpreterBuilder, "create_dot", in_float64)


@pytest.fixture
def config(tmp_path, monkeypatch):
    """The user's folder of tables, which does not exist yet. Their cache is fresh too."""
    monkeypatch.setenv("GEMSATTN_CONFIG_DIR", str(tmp_path / "config"))
    monkeypatch.setenv("GEMSATTN_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "config"
