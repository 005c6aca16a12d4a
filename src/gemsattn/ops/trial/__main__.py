"""The trial itself, as `process` starts it: with the file for its notes, a GPU's index and a fingerprint."""

import sys
import warnings
from pathlib import Path

import torch

from ...runtime.failures import gist, is_circumstantial, root_cause
from .. import families
from ..plan import required_device
from .calls import trial_calls
from .comparison import Announce, TrialError, compare_families
from .process import Note, end_with_parent
from .verdicts import fingerprint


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
    for call in trial_calls(where):
        compare_families(call, announce)
        announce("making the inputs", False)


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
        words = str(error) if isinstance(error, TrialError) else gist(root_cause(error))
        note = Note(note.step, note.tries_hopper and not is_circumstantial(error), words)
    note._replace(is_last=True).write(Path(notes))


if __name__ == "__main__":
    main(*sys.argv[1:])
