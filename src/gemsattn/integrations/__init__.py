"""Entry points for other libraries. Each imports its library when it is used; `import gemsattn` imports none."""

from . import transformers

__all__ = ["transformers"]
