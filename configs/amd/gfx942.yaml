# CDNA 3 (MI300, MI325). Unmeasured: the tiles come from the shared memory and the register spills of Triton 3.6's
# binaries, starting from FlexAttention's choices. docs/tuning.md gives the format.
format: 1
measured_on: null
rules:
  # Decoding: the heads of a group share a tile, and the keys are split until the GPU is full. Triton takes
  # waves_per_eu as an upper limit too, so it is left out where more waves hide the loads.
  - when: {pass: forward, dtype: &narrow [float16, bfloat16, float8], head_dim: [1, 256], queries: [1, 16]}
    use:
      {family: portable, block_m: 16, block_n: 64, warps: 4, stages: 1, pack_heads: true, split_below: 4,
       matrix_instr_nonkdim: 16, kpack: 2}

  # Two waves on a SIMD have 256 registers each, which these tiles fit with matrix instructions of 16 by 16.
  # With kpack one read of shared memory feeds two of those.
  - when: {pass: forward, dtype: *narrow, head_dim: [1, 64]}
    use:
      {family: portable, block_m: 128, block_n: 64, warps: 4, stages: 1, section_waves: 1, waves_per_eu: 2,
       matrix_instr_nonkdim: 16, kpack: 2}
  - when: {pass: forward, dtype: *narrow, head_dim: [65, 128]}
    use:
      {family: portable, block_m: 128, block_n: 64, warps: 8, stages: 1, section_waves: 1, waves_per_eu: 2,
       matrix_instr_nonkdim: 16, kpack: 2}
  - when: {pass: forward, dtype: *narrow, head_dim: [129, 256]}
    use:
      {family: portable, block_m: 64, block_n: 32, warps: 4, stages: 1, section_waves: 1, waves_per_eu: 2,
       matrix_instr_nonkdim: 16, kpack: 2}
  - when: {pass: backward, dtype: &half [float16, bfloat16], head_dim: [1, 64]}
    use:
      {family: portable, block_m: 32, block_n: 128, dq_block_m: 128, dq_block_n: 32, warps: 4, stages: 1,
       section_waves: 1, split_below: 2, waves_per_eu: 2, matrix_instr_nonkdim: 16, kpack: 2}
  - when: {pass: backward, dtype: *half, head_dim: [65, 128]}
    use:
      {family: portable, block_m: 32, block_n: 64, dq_block_m: 64, dq_block_n: 32, warps: 4, stages: 1,
       section_waves: 1, split_below: 2, waves_per_eu: 2, matrix_instr_nonkdim: 16, kpack: 2}
  # dk and dv alone take 128 registers, so one wave gets all 512.
  - when: {pass: backward, dtype: *half, head_dim: [129, 256]}
    use:
      {family: portable, block_m: 32, block_n: 64, dq_block_m: 64, dq_block_n: 32, warps: 4, stages: 1,
       section_waves: 1, split_below: 2, waves_per_eu: 1, matrix_instr_nonkdim: 16, kpack: 2}

  # The matrix cores multiply float32 as it is.
  - when: {pass: forward, dtype: float32, head_dim: [1, 128], queries: [17, null]}
    use:
      {family: portable, block_m: 64, block_n: 32, warps: 4, stages: 1, section_waves: 1, waves_per_eu: 2,
       matrix_instr_nonkdim: 16}
  - when: {pass: [backward, bias_gradient], dtype: float32, head_dim: [1, 128]}
    use:
      {family: portable, block_m: 16, block_n: 64, dq_block_m: 64, dq_block_n: 16, warps: 4, stages: 1,
       section_waves: 1, split_below: 2, matrix_instr_nonkdim: 16}
