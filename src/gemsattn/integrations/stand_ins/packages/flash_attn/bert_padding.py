"""Stands in for `flash_attn.bert_padding`."""

import importlib
from typing import Any

from gemsattn.bert_padding import *  # noqa: F403


def __getattr__(name: str) -> Any:
    if name in ("rearrange", "repeat"):  # the original imports them, and its clients take them from there
        return getattr(importlib.import_module("einops"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
