# Hopper. The rules follow the classes in tools/tune/standard.py, which gives their reasons. See docs/tuning.md.
format: 1
measured_on: NVIDIA H100 80GB HBM3 and NVIDIA H200
rules:
  - when: {pass: forward, dtype: [float16, bfloat16], head_dim: [257, 576], with: latent}  # rule 1
    use: {family: hopper, block_m: 64, block_n: 64, stages: 2, split_below: 1, split_keys: 512, pack_heads: true}
  - when: {pass: forward, dtype: [float16, bfloat16], head_dim: [1, 128], queries: [1, 16], group_rows: [17, null], without: [mask, bias, float8_keys]}  # rule 2
    use: {family: hopper, block_m: 64, block_n: 64, stages: 3, split_below: 2, pack_heads: true}
  - when: {pass: forward, dtype: [float16, bfloat16, float8], head_dim: [1, 128], queries: [1, 16], group_rows: [65, null], without: bias}  # rule 3
    use: {family: portable, block_m: 128, block_n: 128, stages: 3, warps: 8, split_below: 1, pack_heads: true}
  - when: {pass: forward, dtype: [float16, bfloat16, float8], head_dim: [1, 128], queries: [1, 16], group_rows: [17, null]}  # rule 4
    use: {family: portable, block_m: 64, block_n: 64, stages: 3, split_below: 1, pack_heads: true}
  - when: {pass: forward, dtype: [float16, bfloat16], head_dim: [1, 256], queries: [1, 16], keys: [1, 768], fill: [0, 400]}  # rule 5
    use: {family: portable, block_m: 16, block_n: 128, stages: 2, pack_heads: true, survey: false}
  - when: {pass: forward, dtype: [float16, bfloat16, float8], head_dim: [1, 64], queries: [1, 16], with: paged}  # rule 6
    use: {family: portable, block_m: 16, block_n: 64, stages: 3, warps: 1, split_below: 8, pack_heads: true}
  - when: {pass: forward, dtype: [float16, bfloat16, float8], head_dim: [65, 128], queries: [1, 16], with: [float8_keys, paged]}  # rule 7
    use: {family: portable, block_m: 16, block_n: 32, stages: 4, warps: 1, split_below: 8, pack_heads: true}
  - when: {pass: forward, dtype: [float16, bfloat16, float8], head_dim: [1, 128], queries: [1, 16], with: float8_keys}  # rule 8
    use: {family: portable, block_m: 16, block_n: 64, stages: 3, warps: 2, split_below: 4, pack_heads: true}
  - when: {pass: forward, dtype: [float16, bfloat16], head_dim: [1, 256], queries: [1, 16], with: cache, without: [mask, bias, float8_keys]}  # rule 9
    use: {family: hopper, block_m: 64, block_n: 64, stages: 3, split_below: 2, pack_heads: true}
  - when: {pass: forward, dtype: [float16, bfloat16], head_dim: [1, 64], queries: [1, 16], fill: [201, null], without: [mask, bias]}  # rule 10
    use: {family: portable, block_m: 16, block_n: 64, stages: 3, warps: 1, split_below: 1, pack_heads: true}
  - when: {pass: forward, dtype: [float16, bfloat16], head_dim: [65, 128], queries: [1, 16], fill: [201, null], without: [mask, bias]}  # rule 11
    use: {family: portable, block_m: 16, block_n: 32, stages: 3, warps: 2, split_below: 1, pack_heads: true}
  - when: {pass: forward, dtype: [float16, bfloat16], head_dim: [1, 64], queries: [1, 16]}  # rule 12
    use: {family: portable, block_m: 16, block_n: 128, stages: 3, split_below: 1, pack_heads: true}
  - when: {pass: forward, dtype: [float16, bfloat16], head_dim: [65, 128], queries: [1, 16]}  # rule 13
    use: {family: portable, block_m: 16, block_n: 64, stages: 3, split_below: 2, pack_heads: true, split_keys: 128}
  - when: {pass: forward, dtype: [float16, bfloat16, float8], head_dim: [129, 256], queries: [1, 16]}  # rule 14
    use: {family: portable, block_m: 16, block_n: 64, stages: 3, split_below: 1, pack_heads: true, split_keys: 128}
  - when: {pass: forward, dtype: [float16, bfloat16, float8], head_dim: [257, 576], queries: [1, 16]}  # rule 15
    use: {family: portable, block_m: 16, block_n: 32, stages: 3, warps: 8, split_below: 1, pack_heads: true}
  - when: {pass: forward, dtype: float32, head_dim: [1, 256], queries: [1, 16]}  # rule 16
    use: {family: portable, block_m: 16, block_n: 64, stages: 2, precision: bf16x6, split_below: 2, pack_heads: true}
  - when: {pass: forward, dtype: [float16, bfloat16], head_dim: [1, 128], queries: [17, 64], keys: [2048, null], with: grouped, without: [bias, packed]}  # rule 17
    use: {family: portable, block_m: 128, block_n: 128, stages: 3, warps: 8, split_below: 1, pack_heads: true}
  - when: {pass: forward, dtype: float8, head_dim: [1, 64]}  # rule 18
    use: {family: hopper, block_m: 192, block_n: 128, stages: 3, section_waves: 2}
  - when: {pass: forward, dtype: float8, head_dim: [65, 128]}  # rule 19
    use: {family: hopper, block_m: 128, block_n: 128, stages: 2, section_waves: 2}
  - when: {pass: forward, dtype: [float16, bfloat16, float8], head_dim: [1, 128], with: float8_keys}  # rule 20
    use: {family: portable, block_m: 128, block_n: 128, stages: 3, warps: 8, section_waves: 2}
  - when: {pass: forward, dtype: [float16, bfloat16], head_dim: [1, 128], band: [4096, null], fill: [0, 33], without: [packed, cache]}  # rule 21
    use: {family: portable, block_m: 64, block_n: 64, stages: 3, split_below: 2}
  - when: {pass: forward, dtype: [float16, bfloat16], head_dim: [1, 256], keys: [1, 512], tiles_per_sm: [0, 3], with: mask}  # rule 22
    use: {family: portable, block_m: 64, block_n: 32, stages: 2, section_waves: 2, survey: false}
  - when: {pass: forward, dtype: [float16, bfloat16], head_dim: [1, 256], queries: [1, 64], keys: [1, 128], tiles_per_sm: [4, null]}  # rule 23
    use: {family: portable, block_m: 64, block_n: 32, stages: 2, section_waves: 2, survey: false}
  - when: {pass: forward, dtype: [float16, bfloat16], head_dim: [1, 64], queries: [1, 64], tiles_per_sm: [4, null], without: [mask, bias, dropout, packed, cache]}  # rule 24
    use: {family: portable, block_m: 64, block_n: 64, stages: 4, section_waves: 4}
  - when: {pass: forward, dtype: [float16, bfloat16], head_dim: [1, 64], keys: [1, 320], with: mask}  # rule 25
    use: {family: portable, block_m: 64, block_n: 32, stages: 3, section_waves: 2}
  - when: {pass: forward, dtype: [float16, bfloat16], head_dim: [1, 64], keys: [1, 1024], fill: [0, 1000], with: bias}  # rule 26
    use: {family: hopper, block_m: 128, block_n: 128, stages: 3, section_waves: 2, survey: false}
  - when: {pass: forward, dtype: [float16, bfloat16], head_dim: [65, 128], keys: [1, 1024], tiles_per_sm: [0, 3], with: bias}  # rule 27
    use: {family: hopper, block_m: 128, block_n: 128, stages: 2, section_waves: 4, mask_stages: 1, out_buffers: false, survey: false}
  - when: {pass: forward, dtype: [float16, bfloat16], head_dim: [1, 64], queries: [1024, null], keys: [1, 64], without: [mask, bias, dropout, packed, cache]}  # rule 28
    use: {family: hopper, block_m: 192, block_n: 64, stages: 4}
  - when: {pass: forward, dtype: [float16, bfloat16], head_dim: [1, 64], queries: [1024, null], keys: [1, 96], without: [mask, bias, dropout, packed, cache]}  # rule 29
    use: {family: hopper, block_m: 192, block_n: 16, stages: 16, section_waves: 2}
  - when: {pass: forward, dtype: [float16, bfloat16], head_dim: [129, 192], value_dim: [1, 128], without: [bias, cache]}  # rule 30
    use: {family: hopper, block_m: 128, block_n: 128, stages: 2, section_waves: 2, mask_stages: 1}
  - when: {pass: forward, dtype: [float16, bfloat16], head_dim: [129, 256], without: [mask, bias, cache]}  # rule 31
    use: {family: hopper, block_m: 128, block_n: 64, stages: 2, section_waves: 2}
  - when: {pass: forward, dtype: [float16, bfloat16], head_dim: [257, 512], fill: [51, null], value_dim: [257, 512], without: [mask, bias, cache]}  # rule 32
    use: {family: hopper, block_m: 128, block_n: 32, stages: 2, value_slices: 2}
  - when: {pass: forward, dtype: [float16, bfloat16], head_dim: [65, 128], with: [mask, cache]}  # rule 33
    use: {family: hopper, block_m: 128, block_n: 128, stages: 2, section_waves: 4, mask_stages: 1, out_buffers: false}
  - when: {pass: forward, dtype: [float16, bfloat16], head_dim: [65, 128], queries: [6144, null], with: mask}  # rule 34
    use: {family: hopper, block_m: 128, block_n: 128, stages: 2, section_waves: 8, mask_stages: 1}
  - when: {pass: forward, dtype: [float16, bfloat16], head_dim: [65, 128], queries: [6144, null], with: bias}  # rule 35
    use: {family: hopper, block_m: 128, block_n: 128, stages: 2, section_waves: 16, mask_stages: 1, out_buffers: false}
  - when: {pass: forward, dtype: [float16, bfloat16], head_dim: [1, 64], with: bias}  # rule 36
    use: {family: hopper, block_m: 128, block_n: 128, stages: 3, section_waves: 2}
  - when: {pass: forward, dtype: [float16, bfloat16], head_dim: [65, 128], with: bias}  # rule 37
    use: {family: hopper, block_m: 128, block_n: 128, stages: 2, section_waves: 4, mask_stages: 1, out_buffers: false}
  - when: {pass: forward, dtype: [float16, bfloat16], head_dim: [1, 128], with: bias}  # rule 38
    use: {family: hopper, block_m: 128, block_n: 64, stages: 2, section_waves: 4, mask_stages: 1}
  - when: {pass: forward, dtype: [float16, bfloat16], head_dim: [1, 128], band: [1, 192], with: window}  # rule 39
    use: {family: hopper, block_m: 128, block_n: 64, stages: 4, section_waves: 2}
  - when: {pass: forward, dtype: [float16, bfloat16], head_dim: [1, 64], queries: [1536, null], tiles_per_sm: [2, null], band: [1536, null], without: dropout}  # rule 40
    use: {family: hopper, block_m: 192, block_n: 128, stages: 4, section_waves: 2}
  - when: {pass: forward, dtype: [float16, bfloat16], head_dim: [65, 128], queries: [12288, null], tiles_per_sm: [12, null], without: [window, mask, dropout, softcap, alibi, packed]}  # rule 41
    use: {family: hopper, block_m: 192, block_n: 64, stages: 2, section_waves: 2}
  - when: {pass: forward, dtype: [float16, bfloat16], head_dim: [1, 128], with: mask}  # rule 42
    use: {family: hopper, block_m: 128, block_n: 128, stages: 2, section_waves: 4, mask_stages: 1}
  - when: {pass: forward, dtype: [float16, bfloat16], head_dim: [1, 64]}  # rule 43
    use: {family: hopper, block_m: 128, block_n: 128, stages: 4, section_waves: 2}
  - when: {pass: forward, dtype: [float16, bfloat16], head_dim: [65, 128]}  # rule 44
    use: {family: hopper, block_m: 128, block_n: 128, stages: 2, section_waves: 2}
  - when: {pass: forward, dtype: [float16, bfloat16], head_dim: [1, 256], without: [mask, bias, packed]}  # rule 45
    use: pytorch
  - when: {pass: forward, dtype: [float16, bfloat16], head_dim: [1, 128]}  # rule 46
    use: {family: portable, block_m: 64, block_n: 64, stages: 3, section_waves: 2}
  - when: {pass: forward, dtype: [float16, bfloat16], head_dim: [129, 256]}  # rule 47
    use: {family: portable, block_m: 128, block_n: 64, stages: 2, warps: 8, section_waves: 2}
  - when: {pass: forward, dtype: [float16, bfloat16], head_dim: [257, 512]}  # rule 48
    use: {family: portable, block_m: 128, block_n: 32, stages: 2, warps: 8, value_slices: 2}
  - when: {pass: forward, dtype: [float16, bfloat16], head_dim: [513, 576], without: [grouped, mask, bias, packed]}  # rule 49
    use: pytorch
  - when: {pass: forward, dtype: float32, head_dim: [1, 128], band: [1025, null], fill: [0, 50]}  # rule 50
    use: {family: portable, block_m: 64, block_n: 64, stages: 1, precision: bf16x6, split_below: 2}
  - when: {pass: forward, dtype: float32, head_dim: [1, 128], keys: [1, 1024], tiles_per_sm: [0, 3]}  # rule 51
    use: {family: portable, block_m: 64, block_n: 64, stages: 1, precision: bf16x6, section_waves: 2, survey: false}
  - when: {pass: forward, dtype: float32, head_dim: [1, 64]}  # rule 52
    use: {family: portable, block_m: 128, block_n: 64, stages: 1, precision: bf16x6, section_waves: 2}
  - when: {pass: forward, dtype: float32, head_dim: [65, 128]}  # rule 53
    use: {family: portable, block_m: 128, block_n: 64, stages: 2, warps: 8, precision: bf16x6, section_waves: 2}
  - when: {pass: forward, dtype: float32, head_dim: [129, 576], without: [mask, bias, packed]}  # rule 54
    use: pytorch
  - when: {pass: forward, dtype: float32, head_dim: [129, 256]}  # rule 55
    use: {family: portable, block_m: 64, block_n: 64, stages: 1, warps: 8, precision: bf16x6, section_waves: 2}
  - when: {pass: backward, dtype: [float16, bfloat16], head_dim: [1, 128], queries: [1, 64], keys: [1, 511], tiles_per_sm: [4, null]}  # rule 56
    use: {family: portable, block_m: 32, block_n: 64, stages: 3, dq_block_m: 64, dq_block_n: 64, split_below: 2, survey: false}
  - when: {pass: backward, dtype: [float16, bfloat16], head_dim: [65, 128], with: [packed, deterministic], without: [mask, bias]}  # rule 57
    use: {family: hopper, block_m: 64, block_n: 64, stages: 4, section_waves: 2, split_below: 2}
  - when: {pass: backward, dtype: [float16, bfloat16], head_dim: [1, 64], with: deterministic, without: [window, mask, bias]}  # rule 58
    use: {family: hopper, block_m: 64, block_n: 128, stages: 4, section_waves: 4, split_below: 3, first_stores: true}
  - when: {pass: backward, dtype: [float16, bfloat16], head_dim: [65, 128], with: deterministic, without: [window, mask, bias]}  # rule 59
    use: {family: hopper, block_m: 64, block_n: 128, stages: 2, section_waves: 4, split_below: 3, first_stores: true}
  - when: {pass: backward, dtype: [float16, bfloat16], head_dim: [1, 128], with: deterministic, without: bias}  # rule 60
    use: {family: hopper, block_m: 64, block_n: 128, stages: 2, section_waves: 12, split_below: 3, mask_stages: 1}
  - when: {pass: backward, dtype: [float16, bfloat16], head_dim: [1, 128], queries: [1, 128], keys: [512, null], without: [mask, bias, deterministic]}  # rule 61
    use: {family: hopper, block_m: 64, block_n: 128, stages: 2, split_below: 2}
  - when: {pass: backward, dtype: [float16, bfloat16], head_dim: [1, 64], keys: [1, 2048], without: [window, mask, bias, packed, deterministic]}  # rule 62
    use: {family: hopper, block_m: 64, block_n: 128, stages: 4, section_waves: 2, split_below: 3, first_stores: true}
  - when: {pass: backward, dtype: [float16, bfloat16], head_dim: [65, 128], keys: [1, 4096], without: [window, mask, bias, packed, deterministic]}  # rule 63
    use: {family: hopper, block_m: 64, block_n: 128, stages: 2, section_waves: 2, split_below: 3, first_stores: true}
  - when: {pass: backward, dtype: [float16, bfloat16], head_dim: [1, 64], keys: [1, 256], with: bias, without: deterministic}  # rule 64
    use: {family: hopper, block_m: 64, block_n: 128, stages: 3, section_waves: 2, split_below: 3, survey: false, first_stores: true}
  - when: {pass: backward, dtype: [float16, bfloat16], head_dim: [1, 64], with: bias, without: deterministic}  # rule 65
    use: {family: hopper, block_m: 64, block_n: 128, stages: 3, section_waves: 2, split_below: 3}
  - when: {pass: backward, dtype: [float16, bfloat16], head_dim: [65, 128], with: bias, without: deterministic}  # rule 66
    use: {family: hopper, block_m: 64, block_n: 128, stages: 2, split_below: 3, mask_stages: 1}
  - when: {pass: backward, dtype: [float16, bfloat16], head_dim: [65, 128], with: bias, without: deterministic}  # rule 67
    use: {family: hopper, block_m: 64, block_n: 128, stages: 1, section_waves: 2, split_below: 3, mask_stages: 1}
  - when: {pass: backward, dtype: [float16, bfloat16], head_dim: [65, 128], with: packed, without: deterministic}  # rule 68
    use: {family: hopper, block_m: 64, block_n: 128, stages: 2, section_waves: 16, split_below: 3}
  - when: {pass: backward, dtype: [float16, bfloat16], head_dim: [1, 64], without: deterministic}  # rule 69
    use: {family: hopper, block_m: 64, block_n: 128, stages: 3, section_waves: 2, split_below: 3, mask_stages: 1}
  - when: {pass: backward, dtype: [float16, bfloat16], head_dim: [65, 128], without: deterministic}  # rule 70
    use: {family: hopper, block_m: 64, block_n: 128, stages: 2, section_waves: 2, split_below: 3}
  - when: {pass: backward, dtype: [float16, bfloat16], head_dim: [129, 192], value_dim: [1, 128], without: [mask, bias]}  # rule 71
    use: {family: hopper, block_m: 64, block_n: 64, stages: 3, section_waves: 2, split_below: 2}
  - when: {pass: backward, dtype: [float16, bfloat16], head_dim: [129, 256], without: [mask, bias]}  # rule 72
    use: {family: hopper, block_m: 64, block_n: 64, stages: 2, section_waves: 2, split_below: 2}
  - when: {pass: backward, dtype: [float16, bfloat16], head_dim: [1, 64]}  # rule 73
    use: {family: portable, block_m: 64, block_n: 64, stages: 3, section_waves: 2, split_below: 2}
  - when: {pass: backward, dtype: [float16, bfloat16], head_dim: [65, 128]}  # rule 74
    use: {family: portable, block_m: 32, block_n: 128, stages: 3, warps: 8, dq_block_m: 128, dq_block_n: 64, section_waves: 2, split_below: 2}
  - when: {pass: backward, dtype: [float16, bfloat16], head_dim: [129, 256]}  # rule 75
    use: {family: portable, block_m: 64, block_n: 64, stages: 2, warps: 8, dq_block_m: 128, dq_block_n: 32, section_waves: 2, split_below: 2}
  - when: {pass: backward, dtype: [float16, bfloat16], head_dim: [257, 512]}  # rule 76
    use: {family: portable, block_m: 32, block_n: 32, stages: 2, warps: 8, dq_block_m: 64, dq_block_n: 32, split_below: 2, dq_stages: 1}
  - when: {pass: backward, dtype: float32, head_dim: [1, 64]}  # rule 77
    use: {family: portable, block_m: 64, block_n: 64, stages: 1, precision: bf16x6, section_waves: 2, split_below: 2}
  - when: {pass: backward, dtype: float32, head_dim: [65, 128]}  # rule 78
    use: {family: portable, block_m: 32, block_n: 128, stages: 1, warps: 8, dq_block_m: 128, dq_block_n: 32, precision: bf16x6, section_waves: 2, split_below: 2}
  - when: {pass: bias_gradient, dtype: [float16, bfloat16], head_dim: [1, 128]}  # rule 79
    use: {family: portable, block_m: 64, block_n: 64, stages: 2, split_below: 4}
  - when: {pass: bias_gradient, dtype: float32, head_dim: [1, 128]}  # rule 80
    use: {family: portable, block_m: 64, block_n: 32, stages: 1, precision: bf16x6, split_below: 4}
