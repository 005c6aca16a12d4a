# Cautious tiles for any device, and for the interpreter. docs/tuning.md gives the format.
format: 1
measured_on: null
rules:
  # Decoding: the heads of a group share a tile, and the keys are split until the device is full.
  - when: {pass: forward, dtype: &narrow [float16, bfloat16, float8], head_dim: [1, 128], queries: [1, 16]}
    use: {family: portable, block_m: 16, block_n: 64, warps: 4, stages: 2, pack_heads: true, split_below: 4}
  - when: {pass: forward, queries: [1, 16]}
    use: {family: portable, block_m: 16, block_n: 16, warps: 4, stages: 1, pack_heads: true, split_below: 4}

  - when: {pass: forward, dtype: *narrow, head_dim: [1, 128]}
    use: {family: portable, block_m: 128, block_n: 64, warps: 8, stages: 2}
  - when: {pass: [backward, bias_gradient], dtype: [float16, bfloat16], head_dim: [1, 128]}
    use: {family: portable, block_m: 64, block_n: 64, warps: 4, stages: 2, split_below: 2}
  - when: {dtype: float32, head_dim: [1, 64]}
    use: {family: portable, block_m: 64, block_n: 64, warps: 8, stages: 1, split_below: 2}

  # Larger heads, and whatever did not fit above.
  - when: {dtype: *narrow, head_dim: [1, 256]}
    use: &small {family: portable, block_m: 32, block_n: 32, warps: 4, stages: 1, split_below: 2}
  - when: {dtype: float32, head_dim: [1, 128]}
    use: *small
  - use: {family: portable, block_m: 16, block_n: 16, warps: 4, stages: 1, split_below: 2}

  # Forward mode, on all devices. A program holds the tangents of q, k and v too, and so twice a forward's tiles.
  - when: {pass: tangent, dtype: &half [float16, bfloat16], head_dim: [1, 64]}
    use: {family: portable, block_m: 128, block_n: 64, warps: 8, stages: 3, section_waves: 2}
  - when: {pass: tangent, dtype: *half, head_dim: [1, 128], without: [mask, bias, dropout]}
    use: {family: portable, block_m: 128, block_n: 64, warps: 8, stages: 2, section_waves: 2}
  - when: {pass: tangent, dtype: *half, head_dim: [1, 128]}
    use: {family: portable, block_m: 128, block_n: 32, warps: 8, stages: 3, section_waves: 2}
  - when: {pass: tangent, dtype: *half, head_dim: [1, 128]}
    use: {family: portable, block_m: 64, block_n: 32, warps: 4, stages: 1, section_waves: 2}
  - when: {pass: tangent, dtype: *half, head_dim: [1, 256]}
    use: {family: portable, block_m: 64, block_n: 16, warps: 8, stages: 2, section_waves: 2}
  - when: {pass: tangent, dtype: *half, head_dim: [1, 256]}
    use: &small_tangent {family: portable, block_m: 32, block_n: 32, warps: 8, stages: 1}
  - when: {pass: tangent, dtype: float32, head_dim: [1, 64]}
    use: *small_tangent
  - when: {pass: tangent}
    use: {family: portable, block_m: 16, block_n: 16, warps: 8, stages: 1}
