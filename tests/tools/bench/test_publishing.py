"""What a benchmark has measured is kept, however it ends."""

import json
import shutil

import pytest

from gemsattn.tools.bench import command, report
from gemsattn.tools.bench.timing import Result
from gemsattn.tools.cli import main


@pytest.fixture
def bench(monkeypatch):
    """Runs the rows dit and vit, and calls `between` after the first."""

    def run(between, *arguments):
        def measure(row, *_):
            if row.name == "vit":
                between()
            return [Result(row.name, "forward", seconds={"pytorch": 2.0, "gemsattn": 1.0})]

        monkeypatch.setattr(command, "_measure", measure)
        return main(["bench", "--smoke", "--rows", "dit", "vit", *map(str, arguments)])

    return run


def measured_and_not(text):
    document = json.loads(text)
    return [row["row"] for row in document["rows"]], document["unmeasured"]


def interrupt():
    raise KeyboardInterrupt


def test_ctrl_c_keeps_what_was_measured_and_says_what_was_not(bench, capsys):
    assert bench(interrupt, "--json") == 130
    document, table = capsys.readouterr()
    assert measured_and_not(document) == (["dit"], ["vit"])
    assert "stopped early, rows not measured: 1" in " ".join(table.split())


def test_each_row_is_saved_before_the_next_in_case_of_a_kill(bench, tmp_path, capsys):
    path, seen = tmp_path / "out.json", []
    assert bench(lambda: seen.append(path.read_text()), "--json", path) == 0
    assert list(map(measured_and_not, [*seen, path.read_text()])) == [(["dit"], ["vit"]), (["dit", "vit"], [])]
    assert "stopped" not in capsys.readouterr().out


def test_the_files_do_not_depend_on_a_reader_of_the_table(bench, tmp_path, monkeypatch):
    def broken_pipe(*_):
        raise SystemExit(1)  # as rich does

    monkeypatch.setattr(report, "print_table", broken_pipe)
    with pytest.raises(SystemExit):
        bench(interrupt, "--json", tmp_path / "out.json", "--plot", tmp_path / "out.png")
    assert measured_and_not((tmp_path / "out.json").read_text()) == (["dit"], ["vit"])
    assert (tmp_path / "out.png").read_bytes().startswith(b"\x89PNG")


def test_the_plot_shows_the_rows_in_their_group(bench, tmp_path):
    assert bench(lambda: None, "--plot", tmp_path / "out.svg") == 0
    assert all(text in (tmp_path / "out.svg").read_text() for text in ("Dense forward", "2 rows", "2.00"))


def test_a_file_that_cannot_be_written_costs_nothing_else(bench, tmp_path, capsys):
    (folder := tmp_path / "gone").mkdir()
    assert bench(lambda: shutil.rmtree(folder), "--json", folder / "out.json", "--plot", tmp_path / "out.png") == 2
    table, errors = capsys.readouterr()
    assert f"cannot write {folder / 'out.json'}: No such file" in errors
    assert "vit" in table
    assert (tmp_path / "out.png").exists()
