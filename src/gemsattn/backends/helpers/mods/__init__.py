"""From a traced `score_mod` or `mask_mod` to what the kernels take.

- `source` writes a graph as Triton functions, from `formulas` that call `ops`. `arguments` loads and binds them.
- `classify` finds the empty, partial and full blocks of a mask, and `lists` makes a `BlockMask`'s lists of those.
"""
