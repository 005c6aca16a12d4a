"""The host time of one call, in a chain of calls that are short enough for the GPU to keep up."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, cast

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention.varlen import varlen_attn

from .calls import make_inputs
from .implementations import Attention
from .rows import CallRow
from .timing import HOST, NO_CUDNN, STOCK, Result, wall_seconds

Layers = Sequence[tuple[Tensor, Tensor]]  # the keys and values of each call in a chain


@dataclass(frozen=True)
class HostRow:
    """The row times a chain in which each call's output is the next one's query, as in the layers of a model."""

    call: CallRow  # with one pass
    baselines: tuple[str, ...] = (STOCK, NO_CUDNN)  # the faster one counts
    varlen: bool = False
    fresh_lengths: bool = False  # each call has one key more than the last, and the middle one has `call.len_k`
    disabled: bool = False  # after `enable()`
    falls_back: bool = False
    calls: int = 12  # in a chain
    chains: int = 10  # in a round
    rounds: int = 100  # at most
    budget: float = 0.6  # seconds, after which a row that has had its least number of rounds ends

    compiled: ClassVar = False

    @property
    def name(self) -> str:
        return self.call.name

    @property
    def runs_on_ours(self) -> bool:
        return not (self.disabled or self.falls_back)

    def key_lengths(self) -> range:
        """Returns the lengths of a row with `fresh_lengths`: one for each call of the warm-up and of the rounds."""
        count = self.calls * self.chains * (self.rounds + 1)
        first = self.call.len_k - count // 2
        return range(first, first + count)

    def results(self) -> list[Result]:
        return [Result(self.name, timed, section=HOST) for timed in self.call.passes]

    def most_rounds(self, _timed: str) -> int:
        return self.rounds

    def build(self, device: torch.device) -> "Chain":
        return Chain(self, device)

    def shrunk(self) -> "HostRow":
        return replace(self, call=self.call.shrunk(), calls=2, chains=1, rounds=1, budget=0)


class Chain:
    """Holds the tensors of a host row, and runs its calls: those of PyTorch's interface, or of `attend` if given."""

    def __init__(self, row: HostRow, device: torch.device, attend: Attention | None = None) -> None:
        self._attend = attend
        self._row, self._device, self._trains = row, device, row.call.passes == ("train",)
        call = replace(row.call, len_k=row.key_lengths()[-1]) if row.fresh_lengths else row.call
        qkv, self._dout, self._mask = make_inputs(call, device)
        if row.varlen:
            *qkv, self._dout = (tensor.transpose(1, 2).flatten(0, 1) for tensor in (*qkv, self._dout))
        self._qkv = [tensor.requires_grad_(self._trains) for tensor in qkv]
        self._offsets = torch.arange(call.batch + 1, dtype=torch.int32, device=device) * call.len_k
        self._key_lengths = iter(row.key_lengths())

    def _forward(self, layers: Layers, dropout: float) -> Tensor:
        x, mask, causal = self._qkv[0], self._mask, self._row.call.causal
        if (attend := self._attend) is not None:
            for k, v in layers:
                x = attend(x, k, v)
        elif self._row.varlen:
            offsets, longest = self._offsets, self._row.call.len_k
            for k, v in layers:
                x = cast(Tensor, varlen_attn(x, k, v, offsets, offsets, longest, longest, window_size=(-1, 0)))
        else:
            for k, v in layers:
                x = functional.scaled_dot_product_attention(x, k, v, mask, dropout, causal)
        return x

    def _run(self, layers: Layers, dropout: float) -> list[Tensor]:
        with torch.set_grad_enabled(self._trains):
            out = self._forward(layers, dropout)
        return [out, *(torch.autograd.grad(out, self._qkv, self._dout) if self._trains else ())]

    def _whole_keys(self, calls: int) -> Layers:
        _, k, v = self._qkv
        return [(k, v)] * calls

    def _next_layers(self) -> Layers:
        if not self._row.fresh_lengths:
            return self._whole_keys(self._row.calls)
        _, k, v = self._qkv
        return [(k[:, :, :length], v[:, :, :length]) for length in itertools.islice(self._key_lengths, self._row.calls)]

    def outputs(self) -> list[Tensor]:
        """Returns the results of one call without dropout, whose pattern differs between stock PyTorch and us."""
        return self._run(self._whole_keys(1), dropout=0.0)

    def warm_up(self) -> None:
        self.seconds(self._row.call.passes[0])

    def seconds(self, _timed: str) -> float:
        row = self._row
        chains = [self._next_layers() for _ in range(row.chains)]

        def run() -> None:
            for layers in chains:
                self._run(layers, row.call.dropout)

        # The process has just woken: its caches are cold, and the GPU is in the other one's context.
        for _ in range(row.chains // 3):
            self._run(self._whole_keys(row.calls), row.call.dropout)
        return wall_seconds(run, self._device) / (row.chains * row.calls)
