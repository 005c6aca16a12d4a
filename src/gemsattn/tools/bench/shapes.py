"""Rows for the head dims that the grid lacks, and for work that is awkward to schedule."""

from dataclasses import replace

from .rows import CallRow, PackedRow, grid_row


def _dim_row(dim: int, dim_v: int | None, causal: bool) -> CallRow:
    """Returns the grid's row at 4k, for another head dim."""
    group = f"dim-{dim}"
    return replace(grid_row(dim, 4096, causal), name=f"{group}-4k" + "-causal" * causal, dim_v=dim_v, group=group)


_DIMS = ((32, None), (40, None), (72, None), (80, None), (96, None), (160, None), (192, 128))
DIM_ROWS = tuple(_dim_row(dim, dim_v, causal) for dim, dim_v in _DIMS for causal in (False, True))
AWKWARD_ROWS = (
    CallRow("awkward-49", 1024, 12, 12, 49, 49, 32),  # Swin's windows
    CallRow("awkward-729", 32, 16, 16, 729, 729, 72),  # SigLIP
    CallRow("awkward-long-keys", 1, 4, 4, 256, 65536, 128),
    CallRow("awkward-few-heads", 1, 2, 2, 8192, 8192, 128, causal=True),
    CallRow("awkward-few-keys", 2, 16, 16, 16384, 64, 64),
    CallRow("awkward-multi-query", 2, 16, 1, 2048, 2048, 128, causal=True, passes=("forward", "backward")),
    PackedRow("awkward-packed", 32768, 16, 256, 16, 8, 128, giant=12000),
)
