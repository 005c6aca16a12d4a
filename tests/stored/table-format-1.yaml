# A table as people have them on disk, with every key of format 1. Every later version must read it to the same rules.
# Never edit this file: a new format gets a file of its own.
format: 1
measured_on: NVIDIA H200
rules:
  - when: {pass: forward, dtype: &half [float16, bfloat16], head_dim: [129, 256], without: mask}
    use: pytorch
  - when:
      pass: forward
      dtype: *half
      head_dim: 64
      queries: [1, 16]
      keys: [2048, null]
      tiles_per_sm: 0
      group_rows: [17, 64]
      with: [causal, window, grouped, cache, paged, float8_keys, split]
      without: [mask, bias, dropout, softcap, alibi, packed, deterministic, nonpositive_scale]
    use: &decoding
      family: portable
      block_m: 16
      block_n: 64
      stages: 3
      warps: 8
      value_slices: 2
      pack_heads: true
      split_below: 2
      split_keys: 512
  - when: {pass: forward, dtype: float8}
    use: {<<: *decoding, block_n: 128}
  - when: {pass: forward, with: bias}
    use: {family: hopper, block_m: 192, block_n: 128, stages: 2, mask_stages: 1, out_buffers: false, section_waves: 4}
  - When: {Pass: [bias_gradient, Backward], dtype: torch.float32}
    use:
      {family: portable, block_m: "32", block_n: 128, stages: 2, dq_block_m: 128, dq_block_n: 32, dq_stages: 1,
       precision: bf16x6}
  - use: {family: portable, block_m: 64, block_n: 32, stages: 1, waves_per_eu: 2, matrix_instr_nonkdim: 16, kpack: 2}
