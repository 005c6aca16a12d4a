"""All that a kernel knows of a call, apart from its tensors."""

from typing import NamedTuple

from .dense_masks import Bits, Lists
from .dropout import Dropout
from .masking import Band
from .schedule import Packing, Schedule
from .scoring import Alibi, Descales, PerHead
from .segments import Segments
from .sequences import Extents, Sizes
from .softmax import Scaling


class Call(NamedTuple):
    sizes: Sizes
    extents: Extents
    schedule: Schedule
    packing: Packing | None
    band: Band
    scaling: Scaling
    alibi: Alibi | None
    sinks: PerHead | None
    descales: Descales
    lists: Lists | None
    reads_whole_mask: int | None  # 1 for a mask or a bias without lists, of which every block is read
    segments: Segments | None
    bits: Bits | None
    false_value: float | None  # a bias that stands for False
    dropout: Dropout | None
