"""Entry points for other libraries. Each imports its library when it is used; `import gemsattn` imports none."""

from . import stand_ins, transformers

__all__ = ["stand_ins", "transformers"]
