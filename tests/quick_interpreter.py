"""Spares the interpreter of Triton 3.6 and 3.9 two chores that take over half of its time and change no result."""

import dataclasses
import functools

import triton
import triton.language as tl
from triton.runtime import interpreter


@functools.cache
def _languages_seen_by(function):
    return frozenset(value for value in function.__globals__.values() if value is tl or value is tl.core)


def _patch_once_a_launch():
    """A launch swaps the language's built-ins for interpreted ones, and each nested call would do it all again."""
    patch, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def patch_what_is_missing(function):
        languages = _languages_seen_by(function)
        if languages and languages <= patched:
            return None
        patched.update(languages)
        return patch(function)

    def launch_afresh(executor, *args, **kwargs):
        patched.clear()
        try:
            return launch(executor, *args, **kwargs)
        finally:
            patched.clear()

    interpreter._patch_lang = patch_what_is_missing
    interpreter.GridExecutor.__call__ = launch_afresh


def _skip_overflow_checks():
    """They repeat each integer operation in 64 bits, for an assertion that is dropped outside debug mode."""
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)


def install():
    if triton.__version__.startswith(("3.6.", "3.9.")):
        _patch_once_a_launch()
        _skip_overflow_checks()
