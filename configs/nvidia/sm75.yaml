# Turing (T4, RTX 20). Unmeasured: the tiles come from the shared memory and the register spills of Triton 3.6's
# binaries. docs/tuning.md gives the format.
format: 1
measured_on: null
rules:
  # Triton uses no tensor cores here, and PyTorch does. Its varlen_attn, though, has no kernel before Ampere.
  - when: {pass: forward, without: packed}
    use: pytorch

  # Products are in float32 whatever the dtype. Only small tiles on eight warps keep them in registers.
  - when: {pass: forward, head_dim: [1, 128], queries: [1, 16]}
    use: {family: portable, block_m: 16, block_n: 32, warps: 8, stages: 1, pack_heads: true, split_below: 2}
  - when: {pass: forward, dtype: &half [float16, bfloat16], queries: [1, 16]}
    use: {family: portable, block_m: 16, block_n: 16, warps: 8, stages: 1, pack_heads: true, split_below: 2}
  - when: {pass: forward, head_dim: [1, 64]}
    use: {family: portable, block_m: 64, block_n: 32, warps: 8, stages: 1}
  - when: {pass: forward, head_dim: [65, 128]}
    use: {family: portable, block_m: 32, block_n: 32, warps: 8, stages: 1}
  - when: {pass: [backward, bias_gradient], head_dim: [1, 64]}
    use: {family: portable, block_m: 32, block_n: 32, warps: 8, stages: 1, split_below: 2}
  - when: {head_dim: [1, 128]}
    use: &smallest {family: portable, block_m: 16, block_n: 16, warps: 8, stages: 1, split_below: 2}
  # 64 KB of shared memory hold no backward beyond head dim 256, nor in float32 beyond 128.
  - when: {dtype: *half, head_dim: [129, 256]}
    use: *smallest
  - when: {pass: forward, dtype: *half}
    use: *smallest
