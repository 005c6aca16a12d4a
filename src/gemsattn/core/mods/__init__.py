"""FlexAttention's `score_mod` and `mask_mod`, as graphs of elementwise ops.

- `tracing` runs a function on `symbols`, and `composites` spells PyTorch's other ops by those of a graph.
- `trace_key` says when a trace can be reused, from what `bytecode` finds that a function reads.
- `under_dynamo` lets `torch.compile` trace a function too.
- `graph` reads the result, and gives each node its dtype.
- `bounds` finds the range of each integer, and `evaluate` computes a graph with PyTorch, for the reference.
"""
