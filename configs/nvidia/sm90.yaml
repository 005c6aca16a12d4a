# Hopper. docs/tables.md gives the format.
format: 1
measured_on: NVIDIA H100 80GB HBM3 and NVIDIA H200
rules:
  # With few queries: the keys are not split across programs, so long ones leave most of the GPU idle.
  - when: {pass: forward, queries: [1, 16], keys: [2049, null]}
    use: pytorch
  # Heads beyond 128 have only portable kernels, which are slower than cuDNN.
  - when: {pass: forward, head_dim: [129, null]}
    use: pytorch

  # Little work: small tiles fill more of the GPU, and pointers cost less host time than TMA descriptors.
  - when: {pass: forward, dtype: &half [float16, bfloat16], head_dim: [1, 128], queries: [1, 16]}
    use: {family: portable, block_m: 16, block_n: 128, warps: 4, stages: 2}
  - when: {pass: forward, dtype: *half, head_dim: [1, 128], tiles_per_sm: 0, keys: [1, 1024]}
    use: {family: portable, block_m: 64, block_n: 64, warps: 4, stages: 3, section_waves: 4}

  # At head dim 64 the softmax is the limit. A third warpgroup hides it, once 192 rows waste little.
  - when: {pass: forward, dtype: *half, head_dim: [1, 64], with: causal, queries: [2048, null], tiles_per_sm: [4, null]}
    use: {family: hopper, block_m: 192, block_n: 128, stages: 4, section_waves: 2}
  - when:
      {pass: forward, dtype: *half, head_dim: [1, 64], without: causal, queries: [1024, null], tiles_per_sm: [4, null]}
    use: {family: hopper, block_m: 192, block_n: 128, stages: 4}
  - when: {pass: forward, dtype: *half, head_dim: [1, 64], with: causal}
    use: {family: hopper, block_m: 128, block_n: 128, stages: 4, section_waves: 2}
  - when: {pass: forward, dtype: *half, head_dim: [1, 64]}
    use: {family: hopper, block_m: 128, block_n: 128, stages: 4}
  - when: {pass: forward, dtype: *half, head_dim: [65, 128], with: causal}
    use: {family: hopper, block_m: 128, block_n: 128, stages: 2, section_waves: 2}
  - when: {pass: forward, dtype: *half, head_dim: [65, 128]}
    use: {family: hopper, block_m: 128, block_n: 128, stages: 2}

  # The Hopper backward's float32 dq has 128 rows a head at least, which would dwarf fewer queries than these.
  - when: {pass: backward, dtype: *half, head_dim: [1, 128], queries: [1, 64]}
    use:
      {family: portable, block_m: 32, block_n: 64, dq_block_m: 64, dq_block_n: 64, warps: 4, stages: 3,
       split_below: 2}
  - when: {pass: backward, dtype: *half, head_dim: [1, 64], with: causal, without: deterministic}
    use: {family: hopper, block_m: 64, block_n: 128, stages: 4, section_waves: 2, split_below: 3}
  - when: {pass: backward, dtype: *half, head_dim: [1, 64], without: deterministic}
    use: {family: hopper, block_m: 64, block_n: 128, stages: 4, split_below: 2}
  - when: {pass: backward, dtype: *half, head_dim: [65, 128], with: causal, without: deterministic}
    use: {family: hopper, block_m: 64, block_n: 128, stages: 2, section_waves: 2, split_below: 3}
  - when: {pass: backward, dtype: *half, head_dim: [65, 128], without: deterministic}
    use: {family: hopper, block_m: 64, block_n: 128, stages: 2, split_below: 2}

  # What the Hopper kernels do not take: the deterministic backward, head dims that are no multiple of 8, and all
  # calls on another Triton. The portable forward is slower than cuDNN.
  - when: {pass: forward, dtype: *half}
    use: pytorch
  - when: {pass: forward, dtype: *half, head_dim: [1, 128]}
    use: {family: portable, block_m: 64, block_n: 64, warps: 4, stages: 3, section_waves: 2}
  - when: {pass: backward, dtype: *half, head_dim: [1, 64]}
    use: {family: portable, block_m: 64, block_n: 64, warps: 4, stages: 3, section_waves: 2, split_below: 2}
  - when: {pass: backward, dtype: *half, head_dim: [65, 128]}
    use:
      {family: portable, block_m: 32, block_n: 128, dq_block_m: 128, dq_block_n: 64, warps: 8, stages: 3,
       section_waves: 2, split_below: 2}
  - when: {pass: forward, dtype: *half}
    use: {family: portable, block_m: 128, block_n: 64, warps: 8, stages: 2, section_waves: 2}
  - when: {pass: backward, dtype: *half}
    use:
      {family: portable, block_m: 64, block_n: 64, dq_block_m: 128, dq_block_n: 32, warps: 8, stages: 2,
       section_waves: 2, split_below: 2}

  # float32 as six bfloat16 products: as accurate as float32 arithmetic, and on the tensor cores.
  - when: {pass: forward, dtype: float32, head_dim: [1, 128]}
    use: {family: portable, block_m: 128, block_n: 64, warps: 8, stages: 2, precision: bf16x6, section_waves: 2}
  - when: {pass: backward, dtype: float32, head_dim: [1, 64]}
    use:
      {family: portable, block_m: 64, block_n: 64, warps: 4, stages: 1, precision: bf16x6, section_waves: 2,
       split_below: 2}
  - when: {pass: backward, dtype: float32, head_dim: [65, 128]}
    use:
      {family: portable, block_m: 32, block_n: 128, dq_block_m: 128, dq_block_n: 32, warps: 8, stages: 1,
       precision: bf16x6, section_waves: 2, split_below: 2}
