"""Runs `generate_batch`, and compares it with eager attention on each request alone."""

import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from transformers.generation import continuous_batching

from tests.helpers import DEVICE
from tests.integrations.tiny_models import LENGTH, NEW_TOKENS, agrees, random_tokens

# The first prompt is longer than a step and a window, and the last two wait for a place.
PROMPTS = LENGTH + 1, 3, 1, 6
SETTINGS = {"page_size": 5, "num_blocks": LENGTH, "max_batch_tokens": 2 * LENGTH // 3, "max_requests_per_batch": 3}


def generate(model, prompts, warmup=False, **settings):
    return model.generate_batch(
        prompts,
        transformers.GenerationConfig(max_new_tokens=NEW_TOKENS, do_sample=False, eos_token_id=-1),
        transformers.ContinuousBatchingConfig(**SETTINGS | settings, return_logprobs=True),
        warmup=warmup,
    ).values()


@torch.no_grad()
def assert_generates_as(eager, model, prompts=None, **settings):
    """The reference is not transformers' paged eager attention, which drops the softcap."""
    prompts = prompts or [random_tokens(1, length)[0].tolist() for length in PROMPTS]
    for prompt, result in zip(prompts, generate(model, prompts, **settings), strict=True):
        assert result.error is None
        tokens = torch.tensor([prompt + result.generated_tokens[:-1]], device=DEVICE)
        best = eager(tokens).logits[0, -NEW_TOKENS:].log_softmax(-1).max(-1)
        assert result.generated_tokens == best.indices.tolist()
        assert agrees(torch.tensor(result.logprobs, device=DEVICE), best.values)


def pad_steps(monkeypatch):
    """Has transformers pad each step as it does for CUDA graphs."""
    always = property(lambda runner: True, lambda runner, value: None)
    monkeypatch.setattr(continuous_batching.model_runner.ModelRunner, "pad_inputs", always, raising=False)


class RecordedGraph(TorchDispatchMode):
    """Stands in for a CUDA graph: it runs the same ops again, on the same memory and with the same host values."""

    def __init__(self):
        super().__init__()
        self.ops = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        assert torch.Tag.data_dependent_output not in op.tags, f"{op} reads the device"
        self.ops.append((op, (args, kwargs or {}), results := op(*args, **kwargs or {})))
        return results

    def reset(self):
        self.ops.clear()

    def replay(self):
        fresh = {}
        for op, arguments, results in self.ops:
            args, kwargs = tree_map_only(torch.Tensor, lambda tensor: fresh.get(id(tensor), tensor), arguments)
            fresh.update(zip(map(id, tree_leaves(results)), tree_leaves(op(*args, **kwargs)), strict=True))


def record_graphs(monkeypatch):
    """Has transformers keep a `RecordedGraph` wherever it would keep a CUDA graph."""

    def capture(runner, forward, stream, *args):
        with RecordedGraph() as graph:
            forward(*args)
        runner.inputs_and_outputs.set_graph(graph)

    runner = continuous_batching.model_runner.ModelRunner
    monkeypatch.setattr(runner, "_capture_graph", capture)
    monkeypatch.setattr(runner, "_get_forward_fn", lambda self, **_: (self._forward_process_and_sample, True))
    pad_steps(monkeypatch)
