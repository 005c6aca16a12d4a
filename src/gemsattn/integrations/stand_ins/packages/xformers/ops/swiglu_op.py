"""Offers xformers' SwiGLU layer in plain PyTorch."""

from torch import Tensor, nn


class SwiGLU(nn.Module):
    """Computes `w3(silu(w1(x)) * w2(x))`. The parameters have xformers' names, so that its checkpoints load."""

    def __init__(
        self,
        in_features: int,
        hidden_features: int | None,
        out_features: int | None = None,
        bias: bool = True,
        *,
        _pack_weights: bool = True,
    ) -> None:
        super().__init__()
        self.in_features = in_features
        self.hidden_features = hidden_features or in_features
        self.out_features = out_features or in_features
        self.w12 = nn.Linear(in_features, 2 * self.hidden_features, bias) if _pack_weights else None
        if not _pack_weights:
            self.w1 = nn.Linear(in_features, self.hidden_features, bias)
            self.w2 = nn.Linear(in_features, self.hidden_features, bias)
        self.w3 = nn.Linear(self.hidden_features, self.out_features, bias)

    def forward(self, x: Tensor) -> Tensor:
        gate, up = (self.w1(x), self.w2(x)) if self.w12 is None else self.w12(x).chunk(2, dim=-1)
        return self.w3(nn.functional.silu(gate) * up)
