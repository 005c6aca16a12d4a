"""All that a kernel knows of a call, apart from its tensors."""

from typing import NamedTuple

from .dense_masks import Lists
from .dropout import Dropout
from .masking import Band
from .sequences import Schedule, Sizes
from .softmax import Scaling


class Call(NamedTuple):
    sizes: Sizes
    schedule: Schedule
    band: Band
    scaling: Scaling
    lists: Lists | None
    false_value: float | None  # a bias that stands for False
    dropout: Dropout | None
