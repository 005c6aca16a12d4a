"""Sees a model's arguments as its caller gave them, so that no family can drop a packed batch's documents unnoticed.

Many families hand the position ids or the boundaries to neither their masks nor their layers. The mask function asks
here instead, and the mask carries the answer to the layers, also when a checkpoint runs them again.
"""

import functools
import inspect
import threading
from collections.abc import Callable
from typing import Any

from .families import is_built_in
from .leaks import carries_state, warn_of_state
from .packed_batch import PackedBatch, read_packed_batch

_MARK = "is_checked_by_gemsattn"


class _Running(threading.local):
    """Holds the state of the model that this thread runs.

    Only the outermost model counts: the ids that reach an inner one may be the model's own.
    """

    def __init__(self) -> None:
        self.is_in_model = False
        self.batch: PackedBatch | None = None


_running = _Running()


def packed_batch_in_use() -> PackedBatch | None:
    """Returns what the caller of the running model has said of its documents."""
    return _running.batch


def check_calls_of(model: Any, implementation: str) -> None:
    """Wraps `forward` in the model's class, once. Hooks would miss PEFT, which calls `forward` itself."""
    forward = type(model).forward
    names = tuple(inspect.signature(forward).parameters)[1:]

    @functools.wraps(forward)
    def checked_forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        return _run(self, implementation, names, functools.partial(forward, self), *args, **kwargs)

    if not hasattr(forward, _MARK):
        setattr(checked_forward, _MARK, True)
        type(model).forward = checked_forward
    # Under a device map, a loaded model holds on to the method that its class had before.
    if not hasattr(model.forward, _MARK):
        checked = functools.partial(_run, model, implementation, names, model.forward)
        model.forward = functools.update_wrapper(checked, model.forward)
        setattr(checked, _MARK, True)


def _run(
    model: Any, implementation: str, names: tuple[str, ...], forward: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    if model.config._attn_implementation != implementation:
        return forward(*args, **kwargs)
    is_outermost = not _running.is_in_model
    batch = _read(model.config, names, args, kwargs) if is_outermost else _running.batch
    if batch is not None and "position_ids" in names:
        batch.takes_ids = True
    # Of a user's model or the Hub's, it is not known which mask means what. Their layers go by the keywords.
    if not is_outermost or not is_built_in(model.config):
        return forward(*args, **kwargs)
    if batch is not None and batch.has_own_mask:
        batch = None

    try:
        _running.is_in_model, _running.batch = True, batch
        output = forward(*args, **kwargs)
    finally:
        _running.is_in_model, _running.batch = False, None
    if batch is not None:
        batch.check_separated()
    return output


def _read(config: Any, names: tuple[str, ...], args: tuple[Any, ...], kwargs: dict[str, Any]) -> PackedBatch | None:
    """Returns the packed batch in a model's arguments, if any.

    Raises or warns where no mask can keep the documents apart.
    """
    if kwargs.get("read_index") is not None:  # continuous batching, whose cache tells each layer of the requests
        return None
    batch = read_packed_batch(config, dict(zip(names, args, strict=False)) | kwargs)
    if batch is None:
        return None
    # BLIP-2 and its kin have one signature for language models with and without an encoder.
    has_decoder = "decoder_input_ids" in names and not getattr(config, "use_decoder_only_language_model", False)
    if has_decoder and batch.boundaries is None and is_built_in(config):
        batch.refuse("its decoder would attend to all of them")
    if carries_state(config) and batch.is_packed() is not False:
        warn_of_state(config.model_type)
    return batch
