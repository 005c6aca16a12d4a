# Blackwell with 99 KB of shared memory (RTX 50, RTX PRO). Simulated, and unmeasured on these GPUs. The Ampere kernels'
# rules, with the hand-backs among them, are from `gemsattn tune --as-arch sm86 --head-dim 64 128 256`. This
# architecture's simulation compiles the same Ampere kernels as sm86's, so they are that run's, with section_waves of 2
# for a larger L2. The portable ones were not timed: they come from the shared memory and the register spills of Triton
# 3.6's binaries. docs/tuning.md gives the format.
format: 1
measured_on: sm86 simulated on NVIDIA H200
rules:
  # Decoding: the heads of a group share a tile, and the keys are split until the GPU is full.
  - when:
      {pass: forward, dtype: &narrow [float16, bfloat16, float8], head_dim: [1, 128], queries: [1, 16],
       group_rows: [17, null]}
    use: {family: portable, block_m: 64, block_n: 64, warps: 4, stages: 2, pack_heads: true, split_below: 1}
  - when: {pass: forward, dtype: *narrow, head_dim: [1, 128], queries: [1, 16]}
    use: {family: portable, block_m: 16, block_n: 64, warps: 4, stages: 3, pack_heads: true, split_below: 2}
  - when: {pass: forward, dtype: *narrow, head_dim: [129, 256], queries: [1, 16]}
    use: {family: portable, block_m: 16, block_n: 32, warps: 4, stages: 3, pack_heads: true, split_below: 2}

  # 16-bit calls run on the Ampere kernels. The portable rules serve what those refuse.
  - when: {pass: forward, dtype: &half [float16, bfloat16], head_dim: [1, 256], queries: [17, null], band: [1025, null], fill: [0, 75], without: [mask, bias, dropout, score_mod, packed, cache]}
    use: pytorch
  - when: {pass: forward, dtype: *half, head_dim: [1, 256], queries: [17, null], band: [1025, null], fill: [0, 75], without: [mask, bias, dropout, score_mod, packed, cache]}
    use: {family: ampere, block_m: 32, block_n: 64, stages: 1, warps: 2, section_waves: 2}
  - when: {pass: forward, dtype: *half, head_dim: [129, 256], queries: [17, null], without: [mask, bias, dropout, score_mod, packed]}
    use: pytorch
  - when: {pass: forward, dtype: *half, head_dim: [1, 64], queries: [17, null], with: dropout, without: [mask, bias, packed]}
    use: pytorch
  - when: {pass: forward, dtype: *half, head_dim: [1, 64], queries: [17, null], with: dropout, without: [mask, bias]}
    use: {family: ampere, block_m: 128, block_n: 128, stages: 1, section_waves: 2}
  - when: {pass: forward, dtype: *half, head_dim: [65, 128], queries: [17, null], with: dropout, without: [mask, bias]}
    use: {family: ampere, block_m: 128, block_n: 32, stages: 1, section_waves: 2}
  - when: {pass: forward, dtype: *half, head_dim: [129, 256], queries: [17, null], with: dropout, without: [mask, bias, packed]}
    use: pytorch
  - when: {pass: forward, dtype: *half, head_dim: [1, 64], queries: [17, null]}
    use: {family: ampere, block_m: 64, block_n: 64, stages: 1, warps: 2, section_waves: 2}
  - when: {pass: forward, dtype: *half, head_dim: [65, 128], queries: [17, null]}
    use: {family: ampere, block_m: 128, block_n: 64, stages: 1, section_waves: 2}
  - when: {pass: forward, dtype: *half, head_dim: [129, 256], queries: [17, null]}
    use: {family: ampere, block_m: 64, block_n: 64, stages: 1, section_waves: 2}
  - when: {pass: backward, dtype: *half, head_dim: [65, 128], with: dropout, without: [mask, bias]}
    use: {family: ampere, block_m: 64, block_n: 64, stages: 1, section_waves: 2, split_below: 2}
  - when: {pass: backward, dtype: *half, head_dim: [1, 64]}
    use: {family: ampere, block_m: 32, block_n: 128, stages: 1, section_waves: 2, split_below: 2}
  - when: {pass: backward, dtype: *half, head_dim: [65, 128]}
    use: {family: ampere, block_m: 64, block_n: 64, stages: 1, section_waves: 2, split_below: 2, column_warps: 2}
  - when: {pass: backward, dtype: *half, head_dim: [129, 256]}
    use: {family: ampere, block_m: 32, block_n: 32, stages: 1, section_waves: 2, split_below: 2, column_warps: 2}

  # Two programs share a multiprocessor at head dim 64.
  - when: {pass: forward, dtype: *narrow, head_dim: [1, 64]}
    use: {family: portable, block_m: 128, block_n: 64, warps: 4, stages: 2, section_waves: 2}
  - when: {pass: forward, dtype: *narrow, head_dim: [65, 128]}
    use: {family: portable, block_m: 128, block_n: 32, warps: 8, stages: 3, section_waves: 2}
  - when: {pass: forward, dtype: *narrow, head_dim: [129, 256]}
    use: {family: portable, block_m: 64, block_n: 32, warps: 4, stages: 2, section_waves: 2}

  # dk and dv stay in registers, which leaves room for the scores of only 32 queries.
  - when: {pass: backward, dtype: *half, head_dim: [1, 64]}
    use:
      {family: portable, block_m: 32, block_n: 128, dq_block_m: 128, dq_block_n: 64, warps: 8, stages: 3,
       section_waves: 2, split_below: 2}
  - when: {pass: backward, dtype: *half, head_dim: [65, 128]}
    use:
      {family: portable, block_m: 32, block_n: 64, dq_block_m: 64, dq_block_n: 32, warps: 4, stages: 2,
       section_waves: 2, split_below: 2}
  - when: {pass: backward, dtype: *half, head_dim: [129, 256]}
    use:
      {family: portable, block_m: 32, block_n: 32, dq_block_m: 64, dq_block_n: 16, warps: 8, stages: 2,
       section_waves: 2, split_below: 2}

  # Here one product in float32 has a higher peak than six in bfloat16, so the default tiles serve. With a bias
  # they would spill kilobytes.
  - when: {dtype: float32, head_dim: [1, 64], queries: [17, null], with: bias}
    use: {family: portable, block_m: 32, block_n: 32, warps: 8, stages: 1, section_waves: 2, split_below: 2}
  # Wider heads leave registers only for small tiles, and beyond 256 no backward fits shared memory.
  - when: {pass: forward, dtype: float32, head_dim: [65, null]}
    use: pytorch
