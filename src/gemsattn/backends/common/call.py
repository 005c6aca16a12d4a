"""All that a kernel knows of a call, apart from its tensors."""

from typing import NamedTuple

from .band import Band
from .block_mask import BlockMask
from .dropout import Dropout
from .masking import MaskBits
from .mods import CapturedGradients, ClassGrid, MaskMod, ScoreMod
from .per_head import Descales, PerHead
from .score_mod import Alibi
from .segments import Segments
from .seqlen_info import SeqlenInfo, Sizes
from .softmax import Scaling
from .tile_scheduler import PackGQA, TileScheduler


class Call(NamedTuple):
    """Describes one launch to its kernel. An absent feature is `None`, which compiles it out."""

    sizes: Sizes
    seqlens: SeqlenInfo
    scheduler: TileScheduler
    pack_gqa: PackGQA | None
    band: Band
    trims_window: int | None  # 1 if the keys start where the window does
    scaling: Scaling
    alibi: Alibi | None
    sinks: PerHead | None
    descales: Descales
    block_mask: BlockMask | None
    reads_whole_mask: (
        int | None
    )  # 1 for a mask, a bias or a `mask_mod` without a block mask, of which every block is read
    segments: Segments | None
    bits: MaskBits | None
    false_value: float | None  # a bias that stands for False
    dropout: Dropout | None
    score_mod: ScoreMod | None
    mask_mod: MaskMod | None
    listed_blocks: ClassGrid | None  # of a `BlockMask`
    captured_gradients: CapturedGradients | None = None
    end: None = None  # Triton 3.6 keeps the constants in a nested tuple only if a later field is `None`
