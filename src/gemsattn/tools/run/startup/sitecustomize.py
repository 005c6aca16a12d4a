"""Starts gemsattn in a process under `gemsattn run`, as soon as that process has imported torch.

Every Python under the command runs this file, also an older one of another environment. So it imports next to nothing.
"""

from __future__ import annotations

import _thread
import os
import sys

TYPE_CHECKING = False  # typing is slow to import
if TYPE_CHECKING:
    from collections.abc import Callable
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

_HERE = os.path.dirname(__file__)  # noqa: PTH120  so is pathlib
_SETTINGS = os.environ.get("GEMSATTN_RUN", "")  # the program may clear its environment


def _enable() -> None:
    from gemsattn.tools.run.process import start

    start(_SETTINGS)


def _register() -> None:
    if "gemsattn.tools.run.process" in sys.modules:  # or else this Python has had its one warning
        from gemsattn.integrations.transformers import register

        register()


class _AfterImports:
    """Calls each action once its module has been imported.

    An action imports more of gemsattn, Triton and transformers. So it waits until its thread is importing none of them.
    """

    def __init__(self) -> None:
        self._actions: dict[str, tuple[Callable[[], None], str]] = {
            "torch": (_enable, "runs without gemsattn"),
            # transformers is lazy, and a process that wants only a tokenizer loads no models.
            "transformers.modeling_utils": (_register, 'has no attn_implementation="gemsattn"'),
        }
        self._thread = _thread._local()

    def find_spec(self, name: str, path: Any = None, target: ModuleType | None = None) -> ModuleSpec | None:
        is_watched = name in ("torch", "triton") or name.partition(".")[0] in ("gemsattn", "transformers")
        if not is_watched or not self._actions or getattr(self._thread, "is_inside", False):
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec is not None:
                if hasattr(spec.loader, "exec_module"):
                    spec.loader = _Loader(spec, self)  # type: ignore[assignment]
                return spec
        return None

    def run_after(self, name: str, load: Callable[[], None]) -> None:
        """Loads a module, and then calls the actions that are due."""
        if getattr(self._thread, "is_inside", False):
            load()
            return
        self._thread.is_inside = True
        try:
            load()
        except Exception:  # the program may go on without this module, and with the torch that it imported
            if name != "torch" and not name.startswith("gemsattn"):
                self._call("torch")
            raise
        else:
            for each in list(self._actions):
                self._call(each)
        finally:
            self._thread.is_inside = False

    def _call(self, name: str) -> None:
        entry = self._actions.pop(name, None) if sys.modules.get(name) else None
        if entry is not None:
            try:
                entry[0]()
            except Exception as error:
                reason = str(error).partition("\n")[0]
                print(f"gemsattn: {sys.executable} {entry[1]}: {reason}", file=sys.stderr)


class _Loader:
    """Stands in a module's spec until the module is run, and then puts its own loader back."""

    def __init__(self, spec: ModuleSpec, after: _AfterImports) -> None:
        self._spec, self._after = spec, after
        self._loader: Any = spec.loader

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_loader"), name)

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = self._spec.loader = self._loader
        self._after.run_after(self._spec.name, lambda: self._loader.exec_module(module))


def _stand_in(names: list[str]) -> None:
    """Installs the stand-ins by their finder's file, since importing gemsattn would import torch."""
    from importlib.util import find_spec, module_from_spec, spec_from_file_location

    package = find_spec("gemsattn")
    if package is None or package.origin is None:  # another environment keeps its own packages
        return
    path = package.origin.rpartition(os.sep)[0] + "/integrations/stand_ins/finder.py"
    spec: Any = spec_from_file_location("_gemsattn_stand_ins", path)
    finder = sys.modules[spec.name] = module_from_spec(spec)
    spec.loader.exec_module(finder)
    finder.stand_in(*names)


def _is_our_worker() -> bool:
    """Says whether this process compiles or checks kernels for another, and must meet PyTorch as it is."""
    return any("import gemsattn.runtime.workers as workers" in word for word in getattr(sys, "orig_argv", ()))


def _run_shadowed() -> None:
    """Imports the `sitecustomize` that Python would have found without this one, which then takes its place."""
    ours, places = sys.modules.pop(__name__), [place for place, entry in enumerate(sys.path) if entry == _HERE]
    sys.path[:] = [entry for entry in sys.path if entry != _HERE]
    try:
        __import__(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, ours)
        for place in places:  # some launchers make their workers' PYTHONPATH from `sys.path`
            sys.path.insert(place, _HERE)


def _start() -> None:
    if os.environ.get("GEMSATTN_RUN_STAND_INS"):
        _stand_in(os.environ["GEMSATTN_RUN_STAND_INS"].split(","))
    after = _AfterImports()
    sys.meta_path.insert(0, after)
    after.run_after(__name__, lambda: None)  # a .pth file may have imported torch


if __name__ == "sitecustomize":
    try:
        if _SETTINGS and not _is_our_worker():
            _start()
    finally:
        _run_shadowed()
