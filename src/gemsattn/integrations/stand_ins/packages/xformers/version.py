"""Holds the version where ComfyUI reads it."""

from gemsattn.integrations.stand_ins import STAND_INS

__version__ = STAND_INS["xformers"].version
