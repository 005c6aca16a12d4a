"""Stands in for xformers. Its attention is in `xformers.ops`."""

from .version import __version__

# ComfyUI reads this to learn whether the attention functions have their kernels.
_has_cpp_library = True

__all__ = ["__version__"]
