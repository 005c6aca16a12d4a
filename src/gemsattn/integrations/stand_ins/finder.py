"""Makes the import system and `importlib.metadata` find the stand-ins.

`gemsattn run` loads this file by its path as each Python process starts, so it imports the standard library alone.
"""

import sys
from collections.abc import Iterator, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any, NamedTuple


class StandIn(NamedTuple):
    """Holds what a stand-in's metadata says."""

    distribution: str
    version: str
    modules: tuple[str, ...]


STAND_INS = {
    "flash_attn": StandIn("flash-attn", "2.8.3+gemsattn", ("flash_attn",)),
    "flash_attn_3": StandIn("flash-attn-3", "3.0.0+gemsattn", ("flash_attn_3", "flash_attn_interface")),
    "xformers": StandIn("xformers", "0.0.32+gemsattn", ("xformers",)),
}
_PACKAGES = Path(__file__).parent / "packages"


class _Loader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        # With a path, `from module import missing` asks the finder for a submodule, and so gets the finder's error.
        vars(module).setdefault("__path__", [])


def _probed_name() -> str | None:
    """Returns the name that `importlib.util.find_spec` was asked for, or `None` if the finder's caller is an import."""
    frame: FrameType | None = sys._getframe(2)
    while frame is not None and "importlib" in frame.f_globals.get("__name__", ""):
        if frame.f_globals["__name__"] == "importlib.util" and frame.f_code.co_name == "find_spec":
            return frame.f_locals.get("fullname")
        frame = frame.f_back
    return None


def _distribution(stand_in: StandIn) -> Any:
    from importlib.metadata import Distribution  # slow to import, and whoever asks has done so

    texts = {
        "METADATA": f"Metadata-Version: 2.1\nName: {stand_in.distribution}\nVersion: {stand_in.version}\n",
        "top_level.txt": "\n".join(stand_in.modules),
    }

    class StandInDistribution(Distribution):
        def read_text(self, filename: str) -> str | None:
            return texts.get(filename)

        def locate_file(self, path: Any) -> Path:
            return _PACKAGES / path

    return StandInDistribution()


class Finder:
    """Finds the modules and the distribution of one stand-in."""

    def __init__(self, name: str) -> None:
        self.stands_in_for = name
        self._stand_in = STAND_INS[name]

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name.partition(".")[0] not in self._stand_in.modules:
            return None
        spec = PathFinder.find_spec(name, [str(_PACKAGES)] if path is None else path)
        if spec is not None and spec.origin is not None:
            spec.loader = _Loader(name, spec.origin)
            return spec
        probed = _probed_name()
        if probed is None:
            # Without `name=`, since `from package import missing` would replace an error that has it.
            raise ModuleNotFoundError(f"gemsattn's stand-in for {self.stands_in_for} does not offer {name}")
        # A probe imports the parents of its module, and would raise without them. They are empty.
        return None if probed == name else ModuleSpec(name, None, is_package=True)

    def find_distributions(self, context: Any = None) -> Iterator[Any]:
        wanted = getattr(context, "name", None)
        is_wanted = not wanted or wanted.lower().replace("_", "-").replace(".", "-") == self._stand_in.distribution
        # A search of other folders, such as another environment's, is not about this process.
        if is_wanted and list(getattr(context, "path", sys.path)) == sys.path:
            yield _distribution(self._stand_in)


def _too_late_for(name: str) -> str | None:
    """Returns an imported module that is the original, or that has settled for good whether the original exists."""
    for module in (*STAND_INS[name].modules, "diffusers"):
        if sys.modules.get(module) is not None:
            return module
    if name != "xformers":
        for module, contents in list(sys.modules.items()):
            is_model = module.startswith(("transformers.models.", "transformers_modules."))
            if is_model and any(key.startswith("is_flash_attn") for key in getattr(contents, "__dict__", ())):
                return module
    return None


def refresh_transformers() -> None:
    """Makes transformers, if it is imported, look again for the packages of flash-attn."""
    for name, value in list(getattr(sys.modules.get("transformers.utils.import_utils"), "__dict__", {}).items()):
        if name == "PACKAGE_DISTRIBUTION_MAPPING":  # early 5.x, whose other modules hold the same dict
            from importlib.metadata import packages_distributions

            value.update(packages_distributions())
        elif ("flash_attn" in name or "distribution" in name) and hasattr(value, "cache_clear"):
            value.cache_clear()


def stand_in(*names: str) -> None:
    """Makes `"flash_attn"`, `"flash_attn_3"` and `"xformers"`, or all three without names, import as gemsattn.

    For the rest of this process they take precedence over installed originals, and `importlib.util.find_spec` and
    `importlib.metadata` find them. No file is written, and a second call changes nothing.

    Raises `RuntimeError` if an original is imported already, or a library that has looked for it once and for all.
    """
    for name in names:
        if name not in STAND_INS:
            raise ImportError(f"gemsattn offers no stand-in for {name!r}; it has {', '.join(STAND_INS)}")
    # By attribute and not by class, since this file may have been loaded twice.
    installed = {getattr(finder, "stands_in_for", None) for finder in sys.meta_path}
    new = [name for name in dict.fromkeys(names or STAND_INS) if name not in installed]
    for name in new:
        if (module := _too_late_for(name)) is not None:
            raise RuntimeError(
                f"gemsattn cannot stand in for {name}, since {module} is imported already. Call gemsattn.stand_in() "
                f"earlier, or start the program with `gemsattn run --stand-in {name}`"
            )
    sys.meta_path[:0] = [Finder(name) for name in new]
    refresh_transformers()
