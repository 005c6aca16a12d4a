# RDNA 3 (RX 7900, W7900). Unmeasured: the tiles come from the shared memory and the register spills of Triton 3.6's
# binaries. docs/tuning.md gives the format.
format: 1
measured_on: null
rules:
  # float32 has no matrix instructions, and wide heads spill kilobytes for each thread.
  - when: {pass: forward, dtype: float32, head_dim: [129, null]}
    use: pytorch

  # Decoding: the heads of a group share a tile, and the keys are split until the GPU is full.
  - when: {pass: forward, dtype: &narrow [float16, bfloat16, float8], head_dim: [1, 128], queries: [1, 16]}
    use: {family: portable, block_m: 16, block_n: 64, warps: 4, stages: 1, pack_heads: true, split_below: 4}
  - when: {pass: forward, dtype: *narrow, head_dim: [129, 256], queries: [1, 16]}
    use: {family: portable, block_m: 16, block_n: 16, warps: 8, stages: 1, pack_heads: true, split_below: 4}

  # A wave has 256 registers, and each half of it holds all of WMMA's operands, so the inner side of a tile is short.
  # Of AMD's options, two are for CDNA's matrix instructions, and waves_per_eu could only lower the occupancy.
  - when: {pass: forward, dtype: *narrow, head_dim: [1, 64]}
    use: {family: portable, block_m: 128, block_n: 32, warps: 8, stages: 1, section_waves: 1}
  - when: {pass: forward, dtype: *narrow, head_dim: [65, 128]}
    use: {family: portable, block_m: 128, block_n: 16, warps: 8, stages: 1, section_waves: 1}
  - when: {pass: forward, dtype: *narrow, head_dim: [129, 256]}
    use: {family: portable, block_m: 32, block_n: 16, warps: 8, stages: 1, section_waves: 1}
  - when: {pass: [backward, bias_gradient], dtype: &half [float16, bfloat16], head_dim: [1, 64]}
    use:
      {family: portable, block_m: 16, block_n: 64, dq_block_m: 64, dq_block_n: 16, warps: 4, stages: 1,
       section_waves: 1, split_below: 2}
  - when: {pass: [backward, bias_gradient], dtype: *half, head_dim: [65, 128]}
    use:
      {family: portable, block_m: 16, block_n: 32, dq_block_m: 32, dq_block_n: 16, warps: 8, stages: 1,
       section_waves: 1, split_below: 2}

  # The smallest tiles spill least.
  - when: {pass: forward, dtype: float32, head_dim: [1, 128], queries: [1, 16]}
    use: {family: portable, block_m: 16, block_n: 16, warps: 8, stages: 1, pack_heads: true, split_below: 4}
  - when: {head_dim: [1, 256]}
    use: {family: portable, block_m: 16, block_n: 16, warps: 8, stages: 1, split_below: 2}
