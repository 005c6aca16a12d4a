"""The gradient of a bias that all the keys of a row share, in closed form.

The scores' gradients cancel over a row, so a kernel's sum of them would be mostly rounding error. What remains is the
log-sum-exp's gradient, less the sink's share.
"""

import torch
from torch import Tensor


def row_bias_gradient(
    dbias: Tensor,
    out: Tensor,
    dout: Tensor,
    lse: Tensor,
    dlse: Tensor | None,
    sinks: Tensor | None,
    offsets: Tensor | None,
    *,
    len_q: int,
) -> None:
    """Writes `dbias`, whose last dimension is 1. Packed queries come with their `offsets`."""
    rows = lse * 0 if dlse is None else dlse + lse * 0  # which keeps a malformed sequence's NaN
    if sinks is not None:
        sink_probability = (sinks.float()[:, None] - lse).clamp(max=0).exp()
        rows = rows + sink_probability * ((out.float() * dout).sum(3) - rows)
    rows = rows.masked_fill(lse.isinf(), 0)
    if offsets is not None:
        places = offsets[:-1, None] + torch.arange(len_q, device=lse.device)
        rows = rows[0][:, places.clamp(0, lse.shape[2] - 1)].where(places < offsets[1:, None], 0).transpose(0, 1)
    dbias.copy_(rows[..., None].sum_to_size(dbias.shape))
