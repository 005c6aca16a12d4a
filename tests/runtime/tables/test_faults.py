"""A table that is refused says where and why."""

import os
import re
import time
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gemsattn.runtime.tables.errors import TableError
from gemsattn.runtime.tables.reader import parse_table, read_table
from gemsattn.runtime.tables.writer import table_text
from tests.helpers import ROOT

GOOD = """\
format: 1
measured_on: H200
rules:
  - when:
      pass: forward
      dtype: float16
      keys: [1, 99]
      with: causal
    use:
      family: portable
      block_m: 64
      block_n: 32
      stages: 2
"""


def fault_in(text):
    with pytest.raises(TableError) as raised:
        parse_table(text, "t.yaml")
    return str(raised.value)


def fault_at(path):
    with pytest.raises(TableError) as raised:
        read_table(path, "t.yaml")
    return str(raised.value)


@pytest.mark.parametrize(
    ("good", "bad", "line", "message"),
    [
        # Keys
        ("block_n", "blok_n", 12, "unknown key 'blok_n' in use; did you mean 'block_n'?"),
        ("rules", "Rule", 3, "unknown key 'Rule' in the table; did you mean 'rules'?"),
        ("keys", "7", 7, "unknown key '7' in when; the keys are pass, dtype, head_dim"),
        ("      with", "    with", 8, "unknown key 'with' in a rule; it belongs in when"),
        ("causal", "causal\n      <<: {without: mask, bias}", 9, "a list needs brackets"),
        ("causal", "causal\n      <<: {queries: 1,024}", 9, "a number has no separators"),
        ("causal", "causal\n      <<: {queries:1}", 9, "a colon, a space and the value"),
        ("stages: 2", "stages: 2\n      block_m: 64", 14, "'block_m' is repeated; it is first on line 11"),
        ("stages: 2", "stages: 2\n      STAGES: 3", 14, "'STAGES' is repeated; it is first on line 13"),
        ("keys", "[a, b]", 7, "a key must be a name, got a list of 2"),
        ("      stages: 2\n", "", 10, "'stages' is missing from use"),
        ("format: 1\n", "", 1, "'format' is missing"),
        # The format
        ("format: 1", "novel: 1\nformat: 2", 2, "format 2 is newer than this gemsattn, which reads format 1"),
        ("format: 1", "format: true", 1, "format must be a whole number"),
        ("format: 1", "format: 0", 1, "format must be a whole number"),
        # Tabs
        ("      dtype", "\tdtype", 6, "a tab"),
        ("      dtype", "      \tdtype", 6, "a tab"),
        ("stages: ", "stages:\t", 13, "a tab"),
        ("- when", "-\twhen", 4, "a tab"),
        (", 99", ",\t99", 7, "a tab"),
        ("32", "32\t# keys", 12, "a tab"),
        # Numbers
        ("32", "48", 12, "block_n must be a power of two from 16 to 512, got '48'"),
        ("32", "192", 12, "block_n must be a power of two"),
        *[("64", bad, 11, "block_m must be a power of two") for bad in ("8", "1048576", "-64", "64.5", "0x40", "")],
        ("stages: 2", "stages: 17", 13, "stages must be a whole number from 1 to 16"),
        ("stages: 2", "stages: null", 13, "stages must be a whole number"),
        *[("99", bad, 7, "keys must be a whole number") for bad in ("1:30", "1e3", "8k", "true", "9" * 5000, "[9]")],
        *[("99", bad, 7, "is ambiguous") for bad in ("010", "'1,024'", "1.000", "1 024")],
        *[("[1, 99]", bad, 7, "is ambiguous") for bad in ("[1,024]", "1,024")],
        *[("[1, 99]", bad, 7, "[low, high] or") for bad in ("[]", "[1,]", "[1, 8,192]", "1-99", "1, 99", "null")],
        # Names and shapes
        ("float16", "int8", 6, "dtype must be one of float16, bfloat16, float32, float8, got 'int8'"),
        ("causal", "\n        - mask\n        - casual", 10, "did you mean 'causal'?"),
        ("causal", "causal, mask", 8, "a list needs brackets"),
        ("causal", "", 8, "got nothing"),
        ("portable", "fast", 10, "family must be one of portable, ampere, hopper"),
        ("stages: 2", "stages: 2\n      pack_heads: 2", 14, "pack_heads must be true or false"),
        ("H200", "[H100, H200]", 2, "measured_on must be a device's name"),
        ("  - when", "    when", 4, "rules must be a list"),
        ("rules:", "rules:\n  - 7", 4, "a rule must be a mapping of when, use, got '7'"),
        ("rules:", "rules:\n  - when: {}", 4, "'use' is missing"),
        ("rules:", "rules:\n  - use: torch", 4, "use must be pytorch or a mapping"),
        # Rules that serve no call
        ("[1, 99]", "[99, 1]", 7, "keys is an empty range: 99 is above 1"),
        ("forward", "[]", 5, "can never match: pass is an empty list"),
        ("float16", "[]", 6, "can never match: dtype is an empty list"),
        ("causal", "causal\n      without: [mask, Causal]", 9, "causal is in both with and without"),
        ("causal", "paged\n      without: cache", 9, "every paged call has a cache"),
        ("causal", "deterministic", 8, "only a backward is deterministic"),
        ("64", "192", 11, "the portable family's block_m must be a power of two, got 192"),
        ("portable", "hopper", 11, "the Hopper forward takes a block_m of 128 or 192"),
        # YAML
        ("64", "!!int 64", 11, "tags are not allowed"),
        ("64", "! 64", 11, "tags are not allowed"),
        ("64", "*rows", 11, "undefined alias 'rows'"),
        ("[1, 99]", "&a [1, *a]", 7, "an alias is inside its own anchor"),
        ("[1, 99]", "[&a 1,\n        &a 99]", 8, "duplicate anchor 'a'"),
        ("[1, 99]\n      with: causal", "&a [1, 99]\n      with: *a", 7, "with must be one of"),
        ("stages: 2", "<<: 2", 13, "<< merges a mapping or a list of mappings"),
        ("stages: 2", "stages: 2\n---\nformat: 1", 15, "a second YAML document"),
        ("[1, 99]", "[1, 99", 8, "flow sequence that starts on line 7"),
        ("stages: 2", "stages: [2", 13, "not valid YAML"),
        ("block_n:", "block_n", 12, "could not find expected ':'"),
        ("H200", "'H200", 2, "quoted scalar"),
        ("H200", r'"\UFFFFFFFF"', 2, "out of range"),
        ("format", f"%YAML 1.{'1' * 5000}\n---\nformat", 1, "out of range"),
        ("32", "3\x002", 12, "the character U+0000 is not allowed"),
    ],
    ids=lambda value: str(value)[:24],
)
@pytest.mark.parametrize("line_end", ["\n", "\r\n"], ids=["LF", "CRLF"])
def test_a_fault_is_named_with_its_line(good, bad, line, message, line_end):
    fault = fault_in(GOOD.replace(good, bad, 1).replace("\n", line_end))
    assert fault.startswith(f"t.yaml, line {line}: ")
    assert message in fault
    assert len(fault) < 250


@pytest.mark.parametrize("text", ["", "\n", "# nothing\n", "---\n", "\ufeff"])
def test_an_empty_file(text):
    assert fault_in(text) == "t.yaml: the file is empty, or holds only comments"


def test_nothing_is_evaluated(tmp_path):
    fault = fault_in(GOOD.replace("H200", f"!!python/object/apply:os.mkdir ['{tmp_path}/made']"))
    assert fault.startswith("t.yaml, line 2: tags are not allowed")
    assert not (tmp_path / "made").exists()


def laughs(template):
    return "a0: &a0 {x: y}\n" + "".join(f"a{n + 1}: &a{n + 1} {template % (f'*a{n}, ' * 9)}\n" for n in range(12))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (GOOD + "#" * 1_000_000, "t.yaml: the file is over 1 MB"),
        (laughs("[%s]"), "t.yaml, line 6: aliases expand the file to over 1 MB"),
        (laughs("{<<: [%s]}"), "t.yaml, line 1: unknown key 'a0'"),  # merging keeps each key once
        (f"a: &a {'x' * 10_000}\nb: [{'*a,' * 300_000}]", "t.yaml, line 2: aliases expand"),
        ("[" * 900_000, "t.yaml, line 1: nested more than 20 deep"),
        ("- " * 400_000, "t.yaml, line 1: nested more than 20 deep"),
        ("- &a0 x\n" + "".join(f"- &a{n + 1} [*a{n}]\n" for n in range(5000)), "t.yaml, line 21: nested more"),
    ],
    ids=["size", "aliases", "merges", "long aliases", "brackets", "dashes", "nesting by aliases"],
)
def test_what_would_explode_is_refused_at_once(text, message):
    start = time.process_time()
    assert fault_in(text).startswith(message)
    assert time.process_time() - start < 5


def test_the_size_limit_is_in_bytes(tmp_path):
    path = tmp_path / "t.yaml"
    path.write_bytes((GOOD + "#é").encode().ljust(1_000_000))
    assert len(read_table(path).rules) == 1
    for size in (1_000_001, 2**33):
        os.truncate(path, size)
        assert fault_at(path) == "t.yaml: the file is over 1 MB"


def test_what_is_no_file(tmp_path):
    os.mkfifo(tmp_path / "fifo")
    assert fault_at(tmp_path / "fifo") == fault_at(tmp_path) == "t.yaml: not a regular file"
    assert fault_at(tmp_path / "missing") == "t.yaml: cannot be read: No such file or directory"
    assert fault_at(tmp_path / "a\0b").startswith("t.yaml: cannot be read: embedded null")


def test_an_unreadable_file(tmp_path, monkeypatch):
    def denied(*args):
        raise PermissionError(13, "Permission denied")

    (tmp_path / "t.yaml").write_text(GOOD)
    with monkeypatch.context() as patch:
        patch.setattr(Path, "open", denied)  # root can read a file of any mode
        fault = fault_at(tmp_path / "t.yaml")
    assert fault == "t.yaml: cannot be read: Permission denied"


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (GOOD.replace("H200", "Gerät").encode("cp1252"), "line 2: not valid UTF-8"),
        (GOOD.encode("utf-8-sig") + b"\xff", "line 14: not valid UTF-8"),
        (GOOD.encode("utf-16")[:-1], "line 13: not valid UTF-16"),
        (GOOD.replace("32", "48").encode("utf-16"), "line 12: block_n must be"),
    ],
    ids=["cp1252", "BOM", "cut short", "UTF-16"],
)
def test_lines_are_counted_in_any_encoding(tmp_path, data, message):
    (tmp_path / "t.yaml").write_bytes(data)
    assert fault_at(tmp_path / "t.yaml").startswith(f"t.yaml, {message}")


PIECES = re.findall(rb"\w+|\s+|.", (ROOT / "tests/stored/table-format-1.yaml").read_bytes().split(b"\n", 2)[2])
SLIPS = st.sampled_from(sorted({*PIECES, b"", b"\t", b"? ", b"|", b"!", b"%", b"'", b"\\", b"---"})) | st.binary(
    max_size=3
)


@settings(max_examples=300, deadline=None)
@given(slips=st.dictionaries(st.integers(0, len(PIECES) - 1), SLIPS, min_size=1, max_size=3))
def test_any_slip_gives_rules_or_a_line(tmp_path_factory, slips):
    path = tmp_path_factory.getbasetemp() / "slipped.yaml"
    path.write_bytes(b"".join(slips.get(place, piece) for place, piece in enumerate(PIECES)))
    try:
        table = read_table(path, "t.yaml")
    except TableError as error:
        assert re.fullmatch(r"t\.yaml, line \d+: .+", str(error))  # noqa: PT017  either outcome is right
    else:
        assert parse_table(table_text(table.measured_on, table.rules), "t.yaml") == table
