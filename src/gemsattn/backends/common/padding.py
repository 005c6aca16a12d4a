"""The shape of the backward's row statistics, which fake kernels need without importing Triton."""

ROW_PADDING = 128  # each head, and each packed sequence, is padded to a multiple. No query block is larger


def padded_length(rows: int, packed_sequences: int | None) -> int:
    slots = (
        (rows + ROW_PADDING - 1) // ROW_PADDING if packed_sequences is None else rows // ROW_PADDING + packed_sequences
    )
    return slots * ROW_PADDING
