"""`gemsattn run`. It is called in this process where that will do, which saves an import of torch."""

import os
import signal
import subprocess
import sys
import textwrap
import venv
from pathlib import Path

import pytest

from gemsattn.tools.cli import main
from gemsattn.tools.run import child
from gemsattn.tools.tune import workload
from tests.helpers import BACKENDS, DEVICE, ROOT

STORED = ROOT / "tests/stored/workload-format-1.json"
NO_TORCH = "gemsattn: no process imported torch"
ATTEND = f"""
import os, sys, torch

def attend(queries=20, dtype=torch.float32):
    q = torch.randn(1, 2, queries, 16, dtype=dtype, device="{DEVICE}")
    out = torch.nn.functional.scaled_dot_product_attention(q, q, q)
    torch.testing.assert_close(out, (q @ q.mT / 4).softmax(-1) @ q)
"""
SCRIPT = f"""{ATTEND}
import gemsattn, threading, time

def late():
    time.sleep(0.2)
    attend()

print(sys.argv[1:], os.path.basename(sys.argv[0]))
os.chdir("/")
attend()
assert gemsattn.stats().handled == 1
gemsattn.reset_stats()
attend(dtype=torch.float64)
assert (gemsattn.stats().handled, gemsattn.stats().fallbacks) == (0, 1)
threading.Thread(target=late).start()
sys.exit(3)
"""


@pytest.fixture
def run(tmp_path, monkeypatch, capfd):
    """Writes train.py and runs a command. The status is negative where a signal would have ended this process."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "src"))
    monkeypatch.setattr(child, "end_like", lambda status: status)

    def run(*arguments, script=""):
        Path("train.py").write_text(textwrap.dedent(script))
        status = main(["run", *map(str, arguments)])
        return subprocess.CompletedProcess(arguments, status, *capfd.readouterr())

    return run


def recorded_queries(path="calls.json"):
    return sorted(case.queries for case in workload.load(Path(path)))


def test_a_script_runs_as_under_python_and_its_calls_are_counted_and_added_to_the_workload(run, tmp_path):
    (path := tmp_path / "calls.json").write_bytes(STORED.read_bytes())
    done = run("--record", "calls.json", "train.py", "--", "--record", "-h", script=SCRIPT)
    assert (done.returncode, done.stdout) == (3, "['--', '--record', '-h'] train.py\n")
    assert done.stderr.splitlines() == [
        "gemsattn: attention calls: 2 handled, 1 fallbacks",
        "gemsattn: fell back for dtype float64: 1",
        f"gemsattn: kernels: {BACKENDS[0]} forward x 2",
        f"gemsattn: kinds of call saved in {path}: 4, of which 3 were there before",
    ]
    *kept, new = workload.load(path)
    assert (kept, new.dtype, new.heads, new.queries, new.head_dim) == (workload.load(STORED), "float32", 2, 20, 16)


def test_a_module_that_imports_gemsattn_first_fails_under_strict_and_outlives_a_spoilt_recording(run):
    script = (
        f"import gemsattn{ATTEND}open('calls.json', 'w').write('x'); attend(); attend(40); attend(9, torch.float64)"
    )
    done = run("--strict", "--record", "calls.json", "-m", "train", script=script)
    assert done.returncode == 1
    before, after = done.stderr.split("NotImplementedError: gemsattn is strict")
    assert before.count("calls.json is no workload") == after.count("calls.json is no workload") == 1
    assert "2 handled, 0 fallbacks" in after
    assert Path("calls.json").read_text() == "x"


def test_torchrun_counts_and_records_both_ranks(run):
    torchrun = "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"
    script = f"{ATTEND}for queries in (20, 40) if os.environ['RANK'] == '0' else (20, 5, 5): attend(queries)"
    if (program := Path(sys.executable).with_name("torchrun")).exists():
        torchrun = program, *torchrun[2:]
    done = run("--record", "calls.json", *torchrun, "--local-addr=127.0.0.1", "train.py", script=script)
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("attention calls") == 1
    assert "5 handled, 0 fallbacks\ngemsattn: kernels: portable forward x 5\n" in done.stderr
    assert recorded_queries() == [5, 20, 40]


WORKERS = f"""{ATTEND}
import multiprocessing

def attend_and_die():
    attend(5)
    os.kill(os.getpid(), 9)

if __name__ == "__main__":
    attend()
    with multiprocessing.get_context("fork").Pool(2) as pool:
        pool.map(attend, [20, 20, 40])
    spawned = multiprocessing.get_context("spawn").Process(target=attend_and_die)
    spawned.start()
    spawned.join()
    attend_and_die()
"""


@pytest.mark.no_gpu  # a forked process cannot use CUDA
def test_forked_spawned_and_killed_processes_count_each_call_once_and_leave_their_recording(run):
    done = run("--record", "calls.json", "train.py", script=WORKERS)
    assert done.returncode == -signal.SIGKILL
    assert "6 handled, 0 fallbacks\ngemsattn: kernels: portable forward x 6\n" in done.stderr
    assert recorded_queries() == [5, 20, 40]


def test_a_run_under_another_adds_its_options_and_leaves_the_stats_to_it(run):
    inner = sys.executable, "-m", "gemsattn", "run", "--record", "inner.json", "train.py"
    script = f"{ATTEND}attend(); attend(dtype=torch.float64)"
    done = run("--strict", "--record", "calls.json", *inner, script=script)
    assert (done.returncode, done.stderr.count("attention calls")) == (1, 1)
    assert "1 handled, 0 fallbacks" in done.stderr
    assert recorded_queries() == recorded_queries("inner.json") == [20]


def test_a_config_can_name_our_attention(run):
    script = f"""
    from transformers import LlamaConfig, LlamaModel
    import torch

    sizes = dict(hidden_size=32, intermediate_size=8, num_hidden_layers=1, num_attention_heads=2, vocab_size=8)
    model = LlamaModel(LlamaConfig.from_dict(dict(sizes, attn_implementation="gemsattn"))).to("{DEVICE}")
    print(model.config._attn_implementation)
    ids = torch.arange(8, device="{DEVICE}")[None]
    out = model(ids).last_hidden_state
    model.set_attn_implementation("eager")
    torch.testing.assert_close(out, model(ids).last_hidden_state)
    """
    done = run("train.py", script=script)
    assert (done.returncode, done.stdout) == (0, "gemsattn\n"), done.stderr
    assert "forward x 1\n" in done.stderr


def test_our_own_workers_are_left_alone_and_torch_without_calls_has_its_hint(run, tmp_path):
    script = """
    import torch, gemsattn
    from gemsattn.runtime.workers import Worker, finished

    (worker := Worker("gemsattn", 60)).submit("is_enabled")
    print(gemsattn.is_enabled(), finished([worker], 300)[0][2], type(torch.__loader__).__name__)
    worker.stop()
    """
    (path := tmp_path / "calls.json").write_bytes(STORED.read_bytes())
    done = run("--record", path, "train.py", script=script)
    assert done.stdout == "True False SourceFileLoader\n"
    assert "torch ran, but no attention call reached gemsattn" in done.stderr
    assert f"no new kind of call was recorded, so {path} was left alone" in done.stderr
    assert path.read_bytes() == STORED.read_bytes()


def test_a_process_without_torch_finds_the_stand_ins_and_its_own_sitecustomize_and_imports_nothing(run, monkeypatch):
    Path("site").mkdir()
    Path("site/sitecustomize.py").write_text("print('theirs')")
    monkeypatch.setenv("PYTHONPATH", f"{ROOT / 'src'}:site")
    script = """
    import importlib.metadata, importlib.util, sys, sitecustomize

    assert importlib.util.find_spec("torch").origin and "site/" in sitecustomize.__file__
    print([name for name in sys.modules if name.partition(".")[0] in ("torch", "triton", "gemsattn")])
    print(*(importlib.metadata.version(name).partition("+")[2] for name in ("flash_attn", "xformers")))
    """
    done = run("--stand-in", "flash_attn,xformers", "train.py", script=script)
    assert done.stdout == "theirs\n[]\ngemsattn gemsattn\n"
    assert done.stderr.startswith(NO_TORCH)


def test_another_environment_is_left_alone_with_one_line(run, monkeypatch):
    venv.create("other", symlinks=True)
    monkeypatch.delenv("PYTHONPATH")
    Path("transformers").mkdir()
    for name in ("torch.py", "flash_attn.py", "transformers/__init__.py", "transformers/modeling_utils.py"):
        Path(name).write_text("mine = True")
    script = "import torch, flash_attn, transformers.modeling_utils; print(flash_attn.mine)"
    done = run("--stand-in", "flash_attn", "other/bin/python", "train.py", script=script)
    assert (done.returncode, done.stdout) == (0, "True\n")
    warning, _hint = done.stderr.splitlines()
    assert warning.endswith("other/bin/python runs without gemsattn: No module named 'gemsattn'")


def test_torch_is_noticed_where_a_module_that_imports_it_fails(run):
    Path("torch.py").write_text("def __getattr__(name): raise ImportError('only a mock')")
    Path("transformers.py").write_text("import torch; raise OSError")
    done = run("train.py", script="try: import transformers\nexcept OSError: print('went on')")
    assert (done.returncode, done.stdout) == (0, "went on\n")
    assert "runs without gemsattn" in done.stderr


@pytest.mark.parametrize("target", ["train.py", "-m train", "job", "test", "job.sh", "./job.sh", "sh job.sh"])
def test_each_kind_of_target_gets_its_arguments(run, target):
    script = "import sys; print(__name__, sys.argv[1:]); sys.exit(4)"
    Path("job").mkdir()
    Path("job/__main__.py").write_text(script)
    Path("test").write_text(script)  # also the name of a command
    Path("job.sh").write_text(f'#!/bin/sh\n"{sys.executable}" train.py "$@"')
    Path("job.sh").chmod(0o755)
    done = run(*target.split(), "a b", "-m", script=script)
    assert (done.returncode, done.stdout) == (4, "__main__ ['a b', '-m']\n")


SIGNALLED = """
import os, signal, sys

numbers = signal.SIGINT, signal.SIGTERM, signal.SIGUSR1
signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
print(signal.getsignal(signal.SIGHUP).name, flush=True)
while (number := signal.sigwait(numbers)) != signal.SIGTERM:
    print(number.name, flush=True)
signal.pthread_sigmask(signal.SIG_UNBLOCK, numbers)
os.kill(os.getpid(), number)
"""


def test_a_signal_reaches_the_command_once_and_the_one_that_ends_it_comes_back(tmp_path):
    (script := tmp_path / "train.py").write_text(SIGNALLED)
    command = ["env", "--default-signal=INT", "nohup", sys.executable, "-m", "gemsattn", "run", script]
    env, pipes = {**os.environ, "PYTHONPATH": str(ROOT / "src")}, dict.fromkeys(("stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(
        command, env=env, stdin=subprocess.DEVNULL, text=True, start_new_session=True, **pipes
    ) as job:
        assert job.stdout.readline() == "SIG_IGN\n"
        job.send_signal(signal.SIGUSR1)
        assert job.stdout.readline() == "SIGUSR1\n"
        os.killpg(job.pid, signal.SIGINT)  # as Ctrl-C does
        assert job.stdout.readline() == "SIGINT\n"
        job.terminate()
        out, errors = job.communicate(timeout=60)
    assert (job.returncode, out) == (-signal.SIGTERM, "")
    assert errors.startswith(NO_TORCH)


def test_the_command_does_not_outlive_a_killed_run():
    with subprocess.Popen(["sleep", "60"]) as command:
        subprocess.run([sys.executable, "-I", child.relay.__file__, str(command.pid)], input=b"", check=True)
        assert command.wait(10) == -signal.SIGKILL


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "run needs a script"),
        ("gone.py", "cannot run gone.py: there is no such file"),
        ("-m gone.train", "cannot run gone.train: there is no such module"),
        ("-m .train", "cannot run .train: there is no such module"),
        ("job.sh", "it is not executable; name its interpreter, as in `bash job.sh`"),
        ("./broken", "cannot run ./broken: Exec format error"),
        ("--stand-in flash_attn,sage train.py", "there is no stand-in for 'sage'"),
        ("--record gone/calls.json train.py", "cannot write gone/calls.json"),
        ("--record train.py train.py", "--record would overwrite another file"),
    ],
)
def test_bad_arguments_are_named_before_the_script_runs(run, arguments, message):
    Path("job.sh").touch()
    Path("broken").write_bytes(b"\0")
    Path("broken").chmod(0o755)
    done = run(*arguments.split(), script="print('ran')")
    assert (done.returncode, done.stdout) == (2, "")
    assert message in done.stderr
    assert Path("train.py").read_text() == "print('ran')"


def test_a_broken_table_is_named_before_the_script_runs(run, config):
    config.mkdir()
    (config / "default.yaml").write_text("format: 2")
    done = run("train.py", script="print('ran')")
    assert (done.returncode, done.stdout) == (2, "")
    assert "default.yaml, line 1" in done.stderr
    (config / "default.yaml").unlink()
