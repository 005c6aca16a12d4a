# Hopper. docs/tables.md gives the format.
format: 1
measured_on: NVIDIA H100 80GB HBM3 and NVIDIA H200
rules:
  # Few queries. The keys are not split across programs, so long ones leave most of the GPU idle.
  - when: {pass: forward, queries: [1, 16], keys: [2049, null]}
    use: pytorch
  - when: {pass: forward, dtype: &half [float16, bfloat16], head_dim: [1, 128], queries: [1, 16]}
    use: {family: portable, block_m: 16, block_n: 128, warps: 4, stages: 2}

  # Less than one wave of short tiles: smaller ones fill more of the GPU, and pointers cost less host time than TMA.
  - when: {pass: forward, dtype: *half, head_dim: [1, 128], tiles_per_sm: 0, keys: [1, 1024]}
    use: {family: portable, block_m: 64, block_n: 64, warps: 4, stages: 3, section_waves: 4}

  # At head dim 64 the softmax is the limit. A third warpgroup hides it, once 192 rows waste little.
  - when: {pass: forward, dtype: *half, head_dim: [1, 64], with: causal, queries: [2048, null], tiles_per_sm: [4, null]}
    use: {family: hopper, block_m: 192, block_n: 128, stages: 4, section_waves: 2}
  - when: {pass: forward, dtype: *half, head_dim: [1, 64], without: causal, queries: [1024, null], tiles_per_sm: [4, null]}
    use: {family: hopper, block_m: 192, block_n: 128, stages: 4}
  - when: {pass: forward, dtype: *half, head_dim: [1, 64], with: causal}
    use: {family: hopper, block_m: 128, block_n: 128, stages: 4, section_waves: 2}
  - when: {pass: forward, dtype: *half, head_dim: [1, 64]}
    use: {family: hopper, block_m: 128, block_n: 128, stages: 4}
  - when: {pass: forward, dtype: *half, head_dim: [65, 128], with: causal}
    use: {family: hopper, block_m: 128, block_n: 128, stages: 2, section_waves: 2}
  - when: {pass: forward, dtype: *half, head_dim: [65, 128]}
    use: {family: hopper, block_m: 128, block_n: 128, stages: 2}

  - when: {pass: backward, dtype: *half, head_dim: [1, 64], with: causal, without: deterministic}
    use: {family: hopper, block_m: 64, block_n: 128, stages: 4, section_waves: 2, split_below: 3}
  - when: {pass: backward, dtype: *half, head_dim: [1, 64], without: deterministic}
    use: {family: hopper, block_m: 64, block_n: 128, stages: 4, split_below: 2}
  - when: {pass: backward, dtype: *half, head_dim: [65, 128], with: causal, without: deterministic}
    use: {family: hopper, block_m: 64, block_n: 128, stages: 2, section_waves: 2, split_below: 3}
  - when: {pass: backward, dtype: *half, head_dim: [65, 128], without: deterministic}
    use: {family: hopper, block_m: 64, block_n: 128, stages: 2, split_below: 2}

  # What the Hopper kernels do not take: the deterministic backward, head dims that are no multiple of 8.
  - when: {pass: forward, dtype: *half, head_dim: [1, 128]}
    use: {family: portable, block_m: 64, block_n: 64, warps: 4, stages: 3, section_waves: 2}
  - when: {pass: backward, dtype: *half, head_dim: [1, 64]}
    use: {family: portable, block_m: 64, block_n: 64, warps: 4, stages: 3, section_waves: 2, split_below: 2}
  - when: {pass: backward, dtype: *half, head_dim: [65, 128]}
    use:
      {family: portable, block_m: 32, block_n: 128, dq_block_m: 128, dq_block_n: 64, warps: 8, stages: 3,
       section_waves: 2, split_below: 2}
