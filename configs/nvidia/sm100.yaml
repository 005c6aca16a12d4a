# Blackwell with tensor memory (B200, B300). Unmeasured: the tiles come from the shared memory and the register spills
# of Triton 3.6's binaries, starting from FlexAttention's choices. docs/tuning.md gives the format.
format: 1
measured_on: null
rules:
  # cuDNN has kernels written for Blackwell, and only the portable ones run here. Those can win by skipping the
  # blocks that a mask hides. Packed sequences do not reach cuDNN.
  - when: {pass: forward, dtype: &half [float16, bfloat16], head_dim: [1, 256], without: [mask, bias, packed]}
    use: pytorch

  # Decoding: the heads of a group share a tile, and the keys are split until the GPU is full.
  - when: {pass: forward, dtype: &narrow [float16, bfloat16, float8], head_dim: [1, 128], queries: [1, 16]}
    use: {family: portable, block_m: 16, block_n: 64, warps: 4, stages: 4, pack_heads: true, split_below: 2}
  - when: {pass: forward, dtype: *narrow, head_dim: [129, 256], queries: [1, 16]}
    use: {family: portable, block_m: 16, block_n: 32, warps: 4, stages: 4, pack_heads: true, split_below: 2}

  # From 64 rows on, sums lie in tensor memory. Tiles that need over its 512 columns compile, but cannot launch.
  - when: {pass: forward, dtype: *narrow, head_dim: [1, 64]}
    use: {family: portable, block_m: 128, block_n: 64, warps: 4, stages: 3, section_waves: 2}
  - when: {pass: forward, dtype: *narrow, head_dim: [65, 128]}
    use: {family: portable, block_m: 128, block_n: 64, warps: 8, stages: 3, section_waves: 2}
  - when: {pass: forward, dtype: *narrow, head_dim: [129, 256]}
    use: {family: portable, block_m: 128, block_n: 64, warps: 8, stages: 2, section_waves: 2}
  - when: {pass: backward, dtype: *half, head_dim: [1, 128]}
    use:
      {family: portable, block_m: 64, block_n: 128, dq_block_m: 128, dq_block_n: 64, warps: 8, stages: 2,
       section_waves: 2, split_below: 2}
  - when: {pass: backward, dtype: *half, head_dim: [129, 256]}
    use: {family: portable, block_m: 64, block_n: 64, warps: 8, stages: 1, section_waves: 2, split_below: 2}

  # float32 as six bfloat16 products, in tiles of 32 rows: taller ones soon outgrow tensor memory.
  - when: {pass: forward, dtype: float32, head_dim: [1, 64], queries: [17, null]}
    use: {family: portable, block_m: 32, block_n: 64, warps: 4, stages: 2, precision: bf16x6, section_waves: 2}
  - when: {pass: [backward, bias_gradient], dtype: float32, head_dim: [1, 64]}
    use:
      {family: portable, block_m: 32, block_n: 32, warps: 4, stages: 2, precision: bf16x6, section_waves: 2,
       split_below: 2}
  # Wider heads spill registers that way, and without tensor cores they cannot match PyTorch, which uses them.
  - when: {pass: forward, dtype: float32, head_dim: [65, null]}
    use: pytorch
