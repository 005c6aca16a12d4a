"""Records the calls that a program makes in a JSON file, the workload, and loads them again."""

import contextlib
import dataclasses
import errno
import json
import threading
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path
from typing import Any

import filelock

from ...core.params import MAX_LENGTH, FwdRefs
from ...core.spec import FEATURES
from ...core.support import Names, no_backward_reasons
from ...ops.devices import unsupported_reasons
from ...runtime.device import INTERPRETER
from ...runtime.files import write_whole
from ...runtime.tables.key import ConfigKey
from ...runtime.tables.schema import DTYPES, PASSES
from ..environment import UsageError
from .cases import MASK_AXES, META, Case, build, case_of

FORMAT = 1
LARGEST_FILE = 2**26
_LARGEST_BATCH = 2**20
_LOCK_SECONDS = 60
_NAMES: dict[str, Sequence[str]] = {"direction": PASSES, "dtype": DTYPES, "features": FEATURES, "mask_axes": MASK_AXES}
_NAMES |= {"sinks": ("", *DTYPES[:3]), "segment_ids": ("", "int32", "int64"), "without_descales": ("q", "k", "v")}
_FIELDS = {field.name: field for field in dataclasses.fields(Case)}
_SIZES = ("batch", "queries", "keys", "left", "right", "query_rows", "key_rows")


def _given(case: Case) -> dict[str, Any]:
    return {name: value for name, value in vars(case).items() if value != _FIELDS[name].default}


def _kind(case: Case) -> Hashable:
    return case.is_decoding, *(value.bit_length() if name in _SIZES else value for name, value in vars(case).items())


def _size_limit() -> str:
    return f"a workload may have up to {LARGEST_FILE / 2**20:g} MiB"


class Recorder:
    """Keeps the first call of each kind and size. Sizes count by powers of two, or decoding would fill the file."""

    def __init__(self, earlier: Sequence[Case] = ()) -> None:
        self._cases, self._kinds = list(earlier), set(map(_kind, earlier))
        self._lock = threading.Lock()

    def __call__(self, params: FwdRefs, config_key: ConfigKey) -> None:
        if config_key.spec.direction in PASSES and not params.has_mods:  # a workload holds no tangents or functions
            self._add(case_of(params, config_key))

    def _add(self, case: Case) -> None:
        kind = _kind(case)
        with self._lock:
            if kind not in self._kinds:
                self._kinds.add(kind)
                self._cases.append(case)

    def __len__(self) -> int:
        return len(self._cases)

    def save(self, path: Path) -> None:
        with self._lock:
            calls = ",".join(f"\n  {json.dumps(_given(case))}" for case in self._cases)
            content = f'{{"format": {FORMAT}, "calls": [{calls}\n]}}\n'.encode()
            if len(content) > LARGEST_FILE:  # what is there can still be loaded, and this could not
                raise OSError(errno.EFBIG, _size_limit())
            write_whole(path, content)

    def add_to(self, path: Path) -> None:
        """Adds to a workload the kinds that it lacks. Other processes may be doing the same."""
        path = path.resolve()
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(OSError, NotImplementedError):  # some file systems have no locks
                stack.enter_context(filelock.FileLock(path.with_name(f".{path.name}.lock"), timeout=_LOCK_SECONDS))
            # This runs inside a program's attention call, whose modes must not see the tensors that `load` makes.
            merged = Recorder(earlier := [] if is_blank(path) else _load(path, _unchecked_case))
            for case in self._cases.copy():
                merged._add(case)
            if len(merged) > len(earlier):
                merged.save(path)


def is_blank(path: Path) -> bool:
    """Says whether a file is missing or empty, so that a workload can begin there."""
    return not path.exists() or not path.stat().st_size


def _setting(name: str, value: Any) -> Any:
    if name not in _FIELDS:
        raise ValueError(f"unknown key {name!r}")
    kind, default = _FIELDS[name].type, _FIELDS[name].default
    if kind is bool:
        expected, is_right = "true or false", isinstance(value, bool)
    elif kind is int:
        low, high = int(default is dataclasses.MISSING), _LARGEST_BATCH if name == "batch" else 4 * MAX_LENGTH
        expected, is_right = f"a count from {low} to {high}", type(value) is int and low <= value <= high
    elif kind is str:
        expected, is_right = f"one of {', '.join(filter(None, _NAMES[name]))}", value in _NAMES[name]
    else:
        expected = f"a list of {', '.join(_NAMES[name])}"
        if isinstance(value, list) and all(each in _NAMES[name] for each in value):
            return tuple(each for each in _NAMES[name] if each in value)
        is_right = False
    if not is_right:
        raise ValueError(f"{name} must be {expected}, got {value!r}")
    return value


def _unchecked_case(entry: Any) -> Case:
    if not isinstance(entry, dict):
        raise ValueError(f"expected an object, got {entry!r}")
    settings = {name: _setting(name, value) for name, value in entry.items()}
    for name, field in _FIELDS.items():
        if name not in settings and field.default is dataclasses.MISSING:
            raise ValueError(f"{name} is missing")
    return Case(**settings)


def _case(entry: Any) -> Case:
    case = _unchecked_case(entry)
    params = build(case, META)
    found = [reason for reason in unsupported_reasons(params, Names()) if reason.label != "device meta"]
    if found := found + (no_backward_reasons(params, Names()) if case.direction != "forward" else []):
        raise ValueError(found[0].message)
    if case.direction == "bias_gradient" and "bias" not in case.features:
        raise ValueError("a bias gradient needs the feature bias")
    if case.is_deterministic and case.direction != "backward":
        raise ValueError("only a backward has the feature deterministic")
    if (implied := case.config_key(INTERPRETER).spec.features) != case.features:
        raise ValueError(f"its other keys imply the features {json.dumps(implied)}")
    return case


def load(path: Path) -> list[Case]:
    return _load(path, _case)


def _load(path: Path, parse: Callable[[Any], Case]) -> list[Case]:
    try:
        with path.open("rb") as file:
            content = file.read(LARGEST_FILE + 1)
        if len(content) > LARGEST_FILE:
            raise UsageError(f"{path} is too large: {_size_limit()}")
        document = json.loads(content)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is no workload from `gemsattn run --record`: {error}") from None
    if not isinstance(document, dict) or "format" not in document:
        raise UsageError(f"{path} is no workload from `gemsattn run --record`: it names no format")
    if document["format"] != FORMAT:
        raise UsageError(f"{path} has format {document['format']!r}; this version reads format {FORMAT}")
    if not isinstance(document.get("calls"), list):
        raise UsageError(f"{path} is no workload from `gemsattn run --record`: it has no list of calls")
    cases: dict[str, Case] = {}  # a repeated call is checked and kept once
    for number, entry in enumerate(document["calls"], 1):
        try:
            if (spelling := repr(entry)) not in cases:
                cases[spelling] = parse(entry)
        except (ValueError, RuntimeError) as error:  # PyTorch raises the latter for sizes whose product overflows
            raise UsageError(f"{path}, call {number}: {error}") from None
    return list(cases.values())
