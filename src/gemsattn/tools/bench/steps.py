"""What a job does with its model in a step: training, inference or generation."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

Batch = dict[str, Tensor]  # the model's keyword arguments
BatchMaker = Callable[[int], Batch]  # of a length
_FEATURES = 64  # of each position's output, that are compared with stock PyTorch's
_FORCED_TOKEN = 3


class Task(NamedTuple):
    batch: BatchMaker
    step: Callable[[Batch], object]
    output: Callable[[Batch], Tensor]  # without dropout; a loss would hardly depend on attention under random weights


def training(model: Any, batch: BatchMaker, device: torch.device, compiled: bool = False) -> Task:
    """Returns a step of fused AdamW under bfloat16 autocast. Dropout applies if the model is in training mode."""
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], lr=1e-5, fused=True)
    is_training = model.training

    def forward(inputs: Batch) -> tuple[Tensor, Tensor]:
        outputs = model(**inputs)
        return outputs.loss, outputs.logits.detach()[..., :_FEATURES].clone()  # a view would constrain Inductor

    backend = "inductor" if device.type == "cuda" else "aot_eager"
    run = torch.compile(forward, backend=backend) if compiled else forward

    def step(inputs: Batch) -> None:
        with torch.autocast(device.type, torch.bfloat16):
            loss, _ = run(inputs)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    def output(inputs: Batch) -> Tensor:
        model.eval()
        with torch.autocast(device.type, torch.bfloat16):  # with gradients, or a compiled model would compile again
            _, logits = run(inputs)
        model.train(is_training)
        return logits

    return Task(batch, step, output)


def backpropagation(model: Any, batch: BatchMaker) -> Task:
    """Returns a step of the forward and the backward alone, for a model without dropout. The step returns its loss."""

    def step(inputs: Batch) -> object:
        model.zero_grad()
        (loss := model(**inputs).loss).backward()
        return loss

    return Task(batch, step, lambda inputs: model(**inputs).logits[..., :_FEATURES])


def inference(model: Any, batch: BatchMaker) -> Task:
    """Returns a step that computes an encoder's hidden states."""
    model.eval()

    @torch.inference_mode()
    def step(inputs: Batch) -> Tensor:
        return model(**inputs).last_hidden_state

    return Task(batch, step, lambda inputs: step(inputs)[..., :_FEATURES])


def generation(model: Any, batch: BatchMaker, new_tokens: int) -> Task:
    """Returns a step that generates exactly `new_tokens` tokens, greedily."""
    generate = functools.partial(model.eval().generate, min_new_tokens=new_tokens, max_new_tokens=new_tokens)

    def output(inputs: Batch) -> Tensor:
        # Rounding decides between the nearly equal logits of random weights, so both processes get the same tokens.
        forced = {"prefix_allowed_tokens_fn": lambda *_: [_FORCED_TOKEN]}
        outputs = generate(**inputs, **forced, output_logits=True, return_dict_in_generate=True)
        return torch.stack([logits[..., :_FEATURES] for logits in outputs.logits])

    return Task(batch, lambda inputs: generate(**inputs), output)
