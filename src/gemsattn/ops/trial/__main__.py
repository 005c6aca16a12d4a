"""The trial itself, as `process` starts it: with the file for its notes, a GPU's index and a fingerprint."""

import sys
import warnings
from pathlib import Path

import torch

from .. import families
from ..plan import required_device
from .calls import trial_calls
from .comparison import Announce, TrialError, compare_families
from .process import Note, end_with_parent, last_line
from .verdicts import fingerprint

# These have no types of their own. The last is Triton's report of a ptxas that was killed.
_CIRCUMSTANCES = ("out of memory", "busy or unavailable", "error code -9")


def use_gpu(index: int) -> torch.device:
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def _hold_trial(index: int, expected_fingerprint: str, announce: Announce) -> None:
    where = use_gpu(index)
    device = required_device(where)
    if fingerprint(device.name) != expected_fingerprint:
        raise TrialError("the new process found another GPU, or other versions of gemsattn, PyTorch or Triton")
    announce("importing the Hopper kernels", True)
    families.trusted_tritons.add(families.triton_series())  # or the trial would start a trial
    families.load_family("hopper", device)
    announce("making the inputs", False)
    torch.manual_seed(0)
    for name, params in trial_calls(where):
        compare_families(name, params, announce)
        announce("making the inputs", False)


def _chain(error: BaseException) -> list[BaseException]:
    """Triton wraps a compiler's error once for each function on the way to it."""
    earlier = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
    return [error, *(_chain(earlier) if earlier else [])]


def _is_circumstantial(error: BaseException) -> bool:
    return isinstance(error, (OSError, MemoryError)) or any(words in str(error).lower() for words in _CIRCUMSTANCES)


def _summary(error: BaseException) -> str:
    """Triton quotes the source before it says what is wrong; PyTorch adds advice after."""
    if isinstance(error, TrialError):
        return str(error)
    text = str(error) if hasattr(error, "src") else str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {last_line(text)}"


def main(notes: str, index: str, expected_fingerprint: str) -> None:
    note = Note("opening the GPU")

    def announce(step: str, tries_hopper: bool) -> None:
        nonlocal note
        note = Note(step, tries_hopper)
        note.write(Path(notes))

    end_with_parent()
    warnings.filterwarnings("error", "gemsattn")  # a rule that fails to compile must not be passed over
    note.write(Path(notes))
    try:
        _hold_trial(int(index), expected_fingerprint, announce)
    except Exception as error:
        chain = _chain(error)
        is_theirs = note.tries_hopper and not any(map(_is_circumstantial, chain))
        note = Note(note.step, is_theirs, _summary(chain[-1]))
    note._replace(is_last=True).write(Path(notes))


if __name__ == "__main__":
    main(*sys.argv[1:])
