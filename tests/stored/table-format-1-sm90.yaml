# Hopper. docs/tuning.md gives the format, and how the table is made. `gemsattn tune` wrote the rules marked "tuned".
format: 1
measured_on: NVIDIA H100 80GB HBM3 and NVIDIA H200
rules:
  # A short prompt is not worth packing.
  - when:
      {pass: forward, dtype: &half [float16, bfloat16], head_dim: [1, 128], queries: [2, 16], keys: [1, 64],
       group_rows: [17, null], tiles_per_sm: 0, without: [packed, cache, float8_keys, split]}
    use: &smallest {family: portable, block_m: 64, block_n: 32, warps: 4, stages: 2, section_waves: 2, survey: false}
  # Decoding: the heads of a group share a tile, and the keys are split until the GPU is full. A multiprocessor needs
  # about 100 KB of loads in flight. Looking up pages takes a stage of the pipeline, so those blocks are larger.
  - when:
      {pass: forward, dtype: &narrow [float16, bfloat16, float8], head_dim: [1, 128], queries: &few [1, 16],
       group_rows: [65, null], without: bias}
    use: &tallest {family: portable, block_m: 128, block_n: 128, warps: 8, stages: 3, pack_heads: true, split_below: 1}
  - when: {pass: forward, dtype: *narrow, head_dim: [1, 128], queries: *few, group_rows: [17, null]}
    use: {family: portable, block_m: 64, block_n: 64, warps: 4, stages: 3, pack_heads: true, split_below: 1}
  - when: {pass: forward, dtype: *narrow, head_dim: [1, 128], queries: *few, with: [paged, float8_keys]}
    use: &longest_blocks
      {family: portable, block_m: 16, block_n: 256, warps: 4, stages: 3, pack_heads: true, split_below: 2}
  - when: {pass: forward, dtype: *narrow, head_dim: [1, 64], queries: *few, with: paged}
    use: *longest_blocks
  - when: {pass: forward, dtype: *narrow, head_dim: [1, 128], queries: *few, with: paged}
    use: &long_blocks
      {family: portable, block_m: 16, block_n: 128, warps: 4, stages: 3, pack_heads: true, split_below: 2}
  - when: {pass: forward, dtype: *narrow, head_dim: [1, 128], queries: *few, with: float8_keys}
    use: *long_blocks
  # A mask makes the sequences uneven, so that more parts pay.
  - when:
      {pass: forward, dtype: *half, head_dim: [1, 64], queries: *few, keys: [8193, null], fill: [26, null], with: mask,
       without: &all_but_mask [bias, dropout, packed, cache, float8_keys, split, deterministic]}
    use: {family: portable, block_m: 16, block_n: 128, warps: 4, stages: 3, pack_heads: true, split_below: 8}
  - when:
      {pass: forward, dtype: *half, head_dim: [1, 96], queries: *few, fill: [101, null],
       with: mask, without: *all_but_mask}
    use: &single_warps
      {family: portable, block_m: 16, block_n: 32, warps: 1, stages: 3, pack_heads: true, split_below: 4,
       split_keys: 128}
  - when: {pass: forward, dtype: *half, head_dim: [1, 64], queries: *few, with: mask, without: *all_but_mask}
    use: *long_blocks
  - when:
      {pass: forward, dtype: *half, head_dim: [65, 96], queries: *few, keys: [1025, null],
       with: mask, without: *all_but_mask}
    use: *single_warps
  - when:
      {pass: forward, dtype: *half, head_dim: [97, 128], queries: *few, keys: [4097, null], fill: [0, 12],
       with: mask, without: *all_but_mask}
    use:
      {family: portable, block_m: 16, block_n: 128, warps: 4, stages: 3, pack_heads: true, split_below: 1,
       split_keys: 128}
  - when:
      {pass: forward, dtype: *half, head_dim: [97, 128], queries: *few, keys: [4097, null], fill: [13, 500],
       with: mask, without: *all_but_mask}
    use: {family: portable, block_m: 16, block_n: 64, warps: 4, stages: 3, pack_heads: true, split_below: 8}
  - when:
      {pass: forward, dtype: *half, head_dim: [65, 128], queries: *few, keys: [513, null], fill: [0, 500],
       with: mask, without: *all_but_mask}
    use: &two_to_a_wave
      {family: portable, block_m: 16, block_n: 64, warps: 4, stages: 3, pack_heads: true, split_below: 2,
       split_keys: 128}
  - when:
      {pass: forward, dtype: *half, head_dim: [65, 128], queries: *few, fill: [0, 200],
       with: mask, without: *all_but_mask}
    use: &one_to_a_wave
      {family: portable, block_m: 16, block_n: 64, warps: 4, stages: 3, pack_heads: true, split_below: 1}
  # Joining parts costs as much as several hundred keys. Beyond that, few programs want small parts. Where about one
  # program meets each multiprocessor, splitting would only add a wave.
  - when:
      {pass: forward, dtype: *half, head_dim: [1, 64], queries: *few, keys: [1, 511], fill: [0, 50],
       without: &all_but_dense [mask, bias, dropout, packed, cache, float8_keys, split, deterministic]}
    use: &long_and_lone
      {family: portable, block_m: 16, block_n: 128, warps: 4, stages: 3, pack_heads: true, split_below: 1}
  - when:
      {pass: forward, dtype: *half, head_dim: [1, 64], queries: *few, keys: [4097, 16384], fill: [5, 12],
       without: *all_but_dense}
    use: *single_warps
  - when:
      {pass: forward, dtype: *half, head_dim: [1, 64], queries: *few, keys: [769, 4096], fill: [13, 75],
       without: *all_but_dense}
    use: *single_warps
  - when:
      {pass: forward, dtype: *half, head_dim: [1, 64], queries: *few, keys: [1, 8192], fill: [0, 12],
       without: *all_but_dense}
    use:
      {family: portable, block_m: 16, block_n: 128, warps: 4, stages: 3, pack_heads: true, split_below: 1,
       split_keys: 64}
  - when: {pass: forward, dtype: *half, head_dim: [1, 64], queries: *few, fill: [0, 12], without: *all_but_dense}
    use: *long_blocks
  - when:
      {pass: forward, dtype: *half, head_dim: [1, 64], queries: *few, keys: [1, 2048], fill: [0, 50],
       without: *all_but_dense}
    use: &two_warps
      {family: portable, block_m: 16, block_n: 64, warps: 2, stages: 3, pack_heads: true, split_below: 2,
       split_keys: 128}
  - when: {pass: forward, dtype: *half, head_dim: [1, 64], queries: *few, fill: [51, 100], without: *all_but_dense}
    use: *long_and_lone
  - when:
      {pass: forward, dtype: *half, head_dim: [1, 64], queries: *few, keys: [1, 2048], fill: [101, 135],
       without: *all_but_dense}
    use: *long_and_lone
  - when: {pass: forward, dtype: *half, head_dim: [1, 64], queries: *few, fill: [0, 135], without: *all_but_dense}
    use: {family: portable, block_m: 16, block_n: 32, warps: 1, stages: 3, pack_heads: true, split_below: 4}
  - when:
      {pass: forward, dtype: *half, head_dim: [1, 64], queries: *few, keys: [257, null], fill: [136, 200],
       without: *all_but_dense}
    use: *long_and_lone
  - when:
      {pass: forward, dtype: *half, head_dim: [1, 96], queries: *few, keys: [1025, null], fill: [136, 300],
       without: *all_but_dense}
    use: &two_warps_alone
      {family: portable, block_m: 16, block_n: 64, warps: 2, stages: 3, pack_heads: true, split_below: 1}
  - when: {pass: forward, dtype: *half, head_dim: [1, 96], queries: *few, fill: [136, 200], without: *all_but_dense}
    use: *two_warps_alone
  - when:
      {pass: forward, dtype: *half, head_dim: [65, 96], queries: *few, keys: [1025, null], fill: [0, 25],
       without: *all_but_dense}
    use: *two_warps
  - when:
      {pass: forward, dtype: *half, head_dim: [65, 96], queries: *few, keys: [1025, null], fill: [26, 135],
       without: *all_but_dense}
    use: {family: portable, block_m: 16, block_n: 32, warps: 1, stages: 3, pack_heads: true, split_below: 3}
  - when: {pass: forward, dtype: *half, head_dim: [65, 96], queries: *few, fill: [51, 135], without: *all_but_dense}
    use: *long_and_lone
  - when: {pass: forward, dtype: *half, head_dim: [1, 96], queries: *few, fill: [201, null], without: *all_but_dense}
    use: {family: portable, block_m: 16, block_n: 32, warps: 1, stages: 3, pack_heads: true, split_below: 1}
  - when: {pass: forward, dtype: *half, head_dim: [65, 96], queries: *few, without: *all_but_dense}
    use: *two_to_a_wave
  - when:
      {pass: forward, dtype: *half, head_dim: [97, 128], queries: *few, keys: [193, 384], fill: [13, 100],
       without: *all_but_dense}
    use: *long_and_lone
  - when:
      {pass: forward, dtype: *half, head_dim: [97, 256], queries: *few, keys: [1, 256], fill: [0, 200],
       without: *all_but_dense}
    use: *one_to_a_wave
  - when:
      {pass: forward, dtype: *half, head_dim: [97, 256], queries: *few, keys: [1, 1024], fill: [0, 12],
       without: *all_but_mask}
    use:
      {family: portable, block_m: 16, block_n: 64, warps: 4, stages: 3, pack_heads: true, split_below: 1,
       split_keys: 64}
  - when:
      {pass: forward, dtype: *half, head_dim: [97, 128], queries: *few, keys: [8192, null], fill: [0, 4],
       without: *all_but_dense}
    use: *long_and_lone
  - when:
      {pass: forward, dtype: *half, head_dim: [97, 128], queries: *few, keys: [16384, null], fill: [0, 12],
       without: *all_but_dense}
    use: &deep {family: portable, block_m: 16, block_n: 64, warps: 4, stages: 4, pack_heads: true, split_below: 1}
  - when:
      {pass: forward, dtype: *half, head_dim: [97, 128], queries: *few, keys: [1025, null], fill: [13, 50],
       without: *all_but_dense}
    use:
      {family: portable, block_m: 16, block_n: 32, warps: 2, stages: 3, pack_heads: true, split_below: 2,
       split_keys: 128}
  - when: {pass: forward, dtype: *half, head_dim: [97, 128], queries: *few, fill: [0, 50], without: *all_but_dense}
    use: *two_to_a_wave
  - when: {pass: forward, dtype: *half, head_dim: [97, 128], queries: *few, fill: [51, 100], without: *all_but_dense}
    use:
      {family: portable, block_m: 16, block_n: 128, warps: 4, stages: 3, pack_heads: true, split_below: 1,
       split_keys: 1024}
  - when: {pass: forward, dtype: *half, head_dim: [97, 128], queries: *few, fill: [201, 400], without: *all_but_dense}
    use: &short_blocks
      {family: portable, block_m: 16, block_n: 32, warps: 2, stages: 3, pack_heads: true, split_below: 1}
  - when: {pass: forward, dtype: *half, head_dim: [97, 128], queries: *few, without: *all_but_dense}
    use: *one_to_a_wave
  - when: {pass: forward, dtype: *half, head_dim: [97, 128], queries: *few, without: *all_but_mask}
    use: *short_blocks
  - when: {pass: forward, dtype: *half, head_dim: [129, 256], queries: *few, fill: [301, null], without: *all_but_mask}
    use: {family: portable, block_m: 16, block_n: 32, warps: 4, stages: 3, pack_heads: true, split_below: 1}
  - when: {pass: forward, dtype: *half, head_dim: [129, 192], queries: *few, without: *all_but_mask}
    use: *two_to_a_wave
  - when: {pass: forward, dtype: *half, head_dim: [193, 256], queries: *few, without: *all_but_dense}
    use:
      {family: portable, block_m: 16, block_n: 64, warps: 4, stages: 3, pack_heads: true, split_below: 1,
       split_keys: 128}
  - when: {pass: forward, dtype: *narrow, head_dim: [1, 64], queries: *few}
    use: {family: portable, block_m: 16, block_n: 128, warps: 4, stages: 4, pack_heads: true, split_below: 1}
  - when: {pass: forward, dtype: *narrow, head_dim: [65, 96], queries: *few}
    use: *two_warps
  - when: {pass: forward, dtype: *narrow, head_dim: [97, 128], queries: *few, keys: [8192, null], tiles_per_sm: 0}
    use: *deep
  - when: {pass: forward, dtype: *narrow, head_dim: [97, 128], queries: *few}
    use: {family: portable, block_m: 16, block_n: 64, warps: 4, stages: 4, pack_heads: true, split_below: 2}
  - when: {pass: forward, dtype: *narrow, head_dim: [129, 256], queries: *few, with: paged}
    use: {family: portable, block_m: 16, block_n: 64, warps: 4, stages: 3, pack_heads: true, split_below: 2}
  - when: {pass: forward, dtype: *narrow, head_dim: [129, 256], queries: *few}
    use: {family: portable, block_m: 16, block_n: 64, warps: 8, stages: 3, pack_heads: true, split_below: 1}
  - when: {pass: forward, dtype: *narrow, head_dim: [257, 512], queries: *few}
    use: {family: portable, block_m: 16, block_n: 32, warps: 8, stages: 3, pack_heads: true, split_below: 1}
  - when: {pass: forward, dtype: float32, head_dim: [1, 128], queries: *few}
    use:
      {family: portable, block_m: 16, block_n: 64, warps: 4, stages: 2, pack_heads: true, split_below: 2,
       precision: bf16x6}
  - when: {pass: forward, dtype: float32, head_dim: [129, 256], queries: *few}
    use:
      {family: portable, block_m: 16, block_n: 32, warps: 4, stages: 2, pack_heads: true, split_below: 2,
       precision: bf16x6}
  # A few more queries still fill a tile only together with their group.
  - when:
      {pass: forward, dtype: *half, head_dim: [1, 128], queries: [17, 64], keys: [2048, null],
       with: grouped, without: [packed, bias]}
    use: *tallest

  # fp8. The portable kernel, which takes all that the Hopper kernel does not, multiplies in float16.
  - when: {pass: forward, dtype: float8, head_dim: [1, 64]}
    use: {family: hopper, block_m: 192, block_n: 128, stages: 3, section_waves: 2}
  - when: {pass: forward, dtype: float8, head_dim: [65, 128]}
    use: {family: hopper, block_m: 128, block_n: 128, stages: 2, section_waves: 2}
  - when: {pass: forward, dtype: *narrow, head_dim: [1, 128], with: float8_keys}
    use: {family: portable, block_m: 128, block_n: 128, warps: 8, stages: 3, section_waves: 2}

  # Few tiles with many keys: the keys are split, as in decoding.
  - when:
      {pass: forward, dtype: *half, head_dim: [1, 128], keys: [4096, null], band: [4096, null], fill: [0, 33],
       without: [packed, cache]}
    use: &splitting {family: portable, block_m: 64, block_n: 64, warps: 4, stages: 3, split_below: 2}
  - when:
      {pass: forward, dtype: *half, head_dim: [1, 64], queries: [1, 64], keys: [1025, null], fill: [0, 33],
       without: &any_feature [causal, window, grouped, mask, bias, dropout, packed, cache]}
    use: *splitting

  # Short sequences and little work. Small portable tiles waste fewer rows and fill more of the GPU, they start 3 µs
  # sooner, and pointers cost less host time than TMA descriptors.
  - when: {pass: forward, dtype: *half, head_dim: [1, 256], queries: [1, 64], keys: [1, 128]}
    use: *smallest
  - when:
      {pass: forward, dtype: *half, head_dim: [1, 32], queries: [129, 192], keys: [1, 192], fill: [501, null],
       with: bias, without: dropout}
    use: &tall_unsurveyed {family: hopper, block_m: 192, block_n: 64, stages: 4, section_waves: 2, survey: false}
  - when: {pass: forward, dtype: *half, head_dim: [1, 32], queries: [1, 192], keys: [1, 192], with: bias}
    use: *smallest
  - when:
      {pass: forward, dtype: *half, head_dim: [33, 64], queries: [65, 127], keys: [65, 127], fill: [101, 400],
       with: bias, without: &more_than_bias [grouped, mask, dropout, packed, cache]}
    use: pytorch
  - when: {pass: forward, dtype: *half, head_dim: [1, 64], keys: [1, 256], fill: [0, 300], with: bias}
    use: *smallest
  - when:
      {pass: forward, dtype: *half, head_dim: [33, 64], queries: [65, 128], keys: [65, 128], fill: [201, 300],
       without: *any_feature}
    use: &tall_and_narrow {family: portable, block_m: 128, block_n: 32, warps: 4, stages: 3, section_waves: 2}
  - when:
      {pass: forward, dtype: *half, head_dim: [33, 64], queries: [65, 96], keys: [65, 96], fill: [301, 700],
       without: *any_feature}
    use: *tall_and_narrow
  - when: {pass: forward, dtype: *half, head_dim: [1, 64], keys: [1, 192], fill: [101, 300]}
    use: *smallest
  - when:
      {pass: forward, dtype: *half, head_dim: [65, 96], queries: [512, null], keys: [65, 96], fill: [151, 200],
       without: *any_feature}
    use: {family: hopper, block_m: 128, block_n: 64, stages: 4}
  - when: {pass: forward, dtype: *half, head_dim: [65, 96], keys: [1, 96], fill: [101, 200]}
    use: *smallest
  - when: {pass: forward, dtype: *half, head_dim: [129, 256], keys: [1, 128], fill: [0, 100]}
    use: *smallest
  - when: {pass: forward, dtype: *half, head_dim: [129, 256], keys: [1, 256], with: mask}
    use: *smallest
  - when: {pass: forward, dtype: *half, head_dim: [129, 256], keys: [1, 1024], fill: [0, 50]}
    use: {family: portable, block_m: 64, block_n: 64, warps: 4, stages: 2, section_waves: 2}
  - when: {pass: forward, dtype: *half, head_dim: [1, 64], keys: [321, 1024], fill: [0, 100], without: bias}
    use: &small_with_long_blocks {family: portable, block_m: 64, block_n: 128, warps: 4, stages: 3, section_waves: 4}
  - when:
      {pass: forward, dtype: *half, head_dim: [1, 64], queries: [1, 64], keys: [1025, null], fill: [0, 130],
       without: *any_feature}
    use: *small_with_long_blocks
  - when:
      {pass: forward, dtype: *half, head_dim: [65, 96], queries: [193, null], keys: [65, 256], fill: [67, 100],
       without: *any_feature}
    use: {family: portable, block_m: 128, block_n: 64, warps: 8, stages: 3, section_waves: 2}
  - when: {pass: forward, dtype: *half, head_dim: [65, 96], keys: [769, 1024], fill: [34, 50], without: *any_feature}
    use: {family: hopper, block_m: 128, block_n: 128, stages: 2}
  - when: {pass: forward, dtype: *half, head_dim: [1, 128], keys: [1, 320], fill: [0, 100]}
    use: &small {family: portable, block_m: 64, block_n: 64, warps: 4, stages: 3, section_waves: 4, survey: false}
  - when: {pass: forward, dtype: *half, head_dim: [1, 128], keys: [1, 1024], fill: [0, 50]}
    use: *small
  - when: {pass: forward, dtype: *half, head_dim: [1, 64], queries: [1, 64], without: [bias, packed, cache]}
    use: *small
  - when: {pass: forward, dtype: *half, head_dim: [1, 32], queries: [1, 320], without: [bias, packed, cache]}
    use: *small
  - when: {pass: forward, dtype: *half, head_dim: [1, 64], keys: [1, 320], with: mask, without: bias}
    use: *small
  - when: {pass: forward, dtype: *half, head_dim: [1, 64], keys: [1, 256], fill: [0, 500], with: causal, without: bias}
    use: *small
  - when:
      {pass: forward, dtype: *half, head_dim: [33, 64], keys: [257, 704], fill: [0, 500],
       with: causal, without: &more_than_causal [window, mask, bias, dropout, packed, cache]}
    use: *small
  - when:
      {pass: forward, dtype: *half, head_dim: [97, 128], keys: [1, 384], fill: [0, 250],
       with: causal, without: *more_than_causal}
    use: *small
  - when: {pass: forward, dtype: *half, head_dim: [33, 64], keys: [193, 512], fill: [101, 230], without: *any_feature}
    use: *small
  - when:
      {pass: forward, dtype: *half, head_dim: [33, 64], queries: [193, 224], keys: [193, 224], fill: [231, 400],
       without: *any_feature}
    use: *small
  - when:
      {pass: forward, dtype: *half, head_dim: [33, 64], queries: [257, 320], keys: [257, 320], fill: [231, 600],
       without: *any_feature}
    use: *small
  # Most such lengths need a copy of the bias with aligned rows, which a small batch does not win back.
  - when:
      {pass: forward, dtype: *half, head_dim: [33, 64], queries: [385, 511], keys: [385, 511], fill: [131, 200],
       with: bias, without: *more_than_bias}
    use: pytorch
  - when:
      {pass: forward, dtype: *half, head_dim: [33, 64], queries: [513, 1023], keys: [513, 1023], fill: [131, 400],
       with: bias, without: *more_than_bias}
    use: pytorch
  - when:
      {pass: forward, dtype: *half, head_dim: [33, 64], queries: [769, 1023], keys: [769, 1023], fill: [51, 100],
       with: bias, without: *more_than_bias}
    use: pytorch
  # A short call does not win back the two launches that find the blocks of a bias.
  - when:
      {pass: forward, dtype: *half, head_dim: [33, 64], queries: [129, 192], keys: [1, 384], fill: [301, null],
       with: bias, without: dropout}
    use: *tall_unsurveyed
  - when:
      {pass: forward, dtype: *half, head_dim: [33, 64], queries: [257, 384], keys: [1, 384], fill: [201, null],
       with: bias, without: dropout}
    use: *tall_unsurveyed
  - when:
      {pass: forward, dtype: *half, head_dim: [33, 64], queries: [641, 1024], keys: [1, 1024], fill: [101, 130],
       with: bias, without: dropout}
    use: *tall_unsurveyed
  - when:
      {pass: forward, dtype: *half, head_dim: [33, 64], queries: [641, 960], keys: [1, 1024], fill: [131, 1000],
       with: bias, without: dropout}
    use: *tall_unsurveyed
  - when: {pass: forward, dtype: *half, head_dim: [1, 64], keys: [257, 448], fill: [101, 1000], with: bias}
    use: {family: hopper, block_m: 128, block_n: 64, stages: 4, section_waves: 2, survey: false}
  - when: {pass: forward, dtype: *half, head_dim: [1, 64], keys: [1, 1024], fill: [0, 1000], with: bias}
    use: &unsurveyed {family: hopper, block_m: 128, block_n: 128, stages: 3, section_waves: 2, survey: false}
  - when: {pass: forward, dtype: *half, head_dim: [1, 64], keys: [1, 256], with: bias}
    use: *unsurveyed
  # Blocks of 16 or 32 keys waste least on a prompt's 77.
  - when:
      {pass: forward, dtype: *half, head_dim: [1, 64], keys: [65, 96], fill: [0, 700],
       without: &all_but_plain [mask, bias, dropout, packed, cache]}
    use: {family: portable, block_m: 64, block_n: 32, warps: 4, stages: 3, section_waves: 2}
  - when:
      {pass: forward, dtype: *half, head_dim: [49, 64], queries: [1024, null], keys: [65, 80], fill: [701, 1400],
       without: *all_but_plain}
    use: {family: portable, block_m: 128, block_n: 16, warps: 4, stages: 4, section_waves: 2}
  # Tiles of so few blocks start too slowly for a call of 30 µs.
  - when:
      {pass: forward, dtype: *half, head_dim: [33, 64], queries: [105, 128], keys: [105, 128], fill: [301, null],
       without: *any_feature}
    use: pytorch
  - when:
      {pass: forward, dtype: *half, head_dim: [33, 64], queries: [201, 256], keys: [201, 256], fill: [231, 1200],
       without: *any_feature}
    use: pytorch
  - when:
      {pass: forward, dtype: *half, head_dim: [33, 64], queries: [449, 512], keys: [449, 512], fill: [261, 300],
       without: *any_feature}
    use: pytorch
  - when:
      {pass: forward, dtype: *half, head_dim: [33, 48], queries: [1024, null], keys: [65, 96], fill: [701, 1400],
       without: *any_feature}
    use: pytorch

  # Hopper tiles that waste few rows and keys on short sequences
  - when: {pass: forward, dtype: *half, head_dim: [1, 64], queries: [129, 192], without: *all_but_plain}
    use: &tall_and_short {family: hopper, block_m: 192, block_n: 64, stages: 4}
  - when: {pass: forward, dtype: *half, head_dim: [1, 64], queries: [257, 384], with: causal, without: *all_but_plain}
    use: {family: hopper, block_m: 192, block_n: 64, stages: 4, section_waves: 2}
  - when: {pass: forward, dtype: *half, head_dim: [1, 64], queries: [257, 384], without: *all_but_plain}
    use: *tall_and_short
  - when:
      {pass: forward, dtype: *half, head_dim: [1, 64], queries: [1024, null], keys: [1, 64], without: *all_but_plain}
    use: *tall_and_short
  - when:
      {pass: forward, dtype: *half, head_dim: [1, 64], queries: [2048, null], keys: [65, 80], fill: [1401, null],
       without: *all_but_plain}
    use: {family: hopper, block_m: 192, block_n: 16, stages: 16, section_waves: 2}
  - when:
      {pass: forward, dtype: *half, head_dim: [1, 64], queries: [2048, null], keys: [81, 96], fill: [1401, null],
       without: *all_but_plain}
    use: {family: hopper, block_m: 192, block_n: 32, stages: 8}
  - when: {pass: forward, dtype: *half, head_dim: [1, 64], keys: [65, 96], without: *all_but_plain}
    use: {family: hopper, block_m: 128, block_n: 32, stages: 8}
  - when: {pass: forward, dtype: *half, head_dim: [1, 128], keys: [1, 192], without: *all_but_plain}
    use: {family: hopper, block_m: 128, block_n: 64, stages: 4}

  # Wide heads have no room for a mask's or a bias's blocks, except that 128 keys of a narrower value leave some.
  - when: {pass: forward, dtype: *half, head_dim: [129, 192], value_dim: [1, 128], without: [bias, cache]}
    use: {family: hopper, block_m: 128, block_n: 128, stages: 2, mask_stages: 1, section_waves: 2}
  - when: {pass: forward, dtype: *half, head_dim: [129, 256], with: causal, without: [mask, bias, cache]}
    use: {family: hopper, block_m: 128, block_n: 64, stages: 2, section_waves: 2}
  - when: {pass: forward, dtype: *half, head_dim: [129, 256], without: [mask, bias, cache]}
    use: {family: hopper, block_m: 128, block_n: 64, stages: 2}
  - when:
      {pass: forward, dtype: *half, head_dim: [257, 512], value_dim: [257, 512], fill: [51, null],
       without: [mask, bias, cache]}
    use: {family: hopper, block_m: 128, block_n: 32, stages: 2, value_slices: 2}

  # Copying a cache's rows takes the shared memory that a mask's bits would need.
  - when: {pass: forward, dtype: *half, head_dim: [65, 128], with: [mask, cache]}
    use: {family: hopper, block_m: 128, block_n: 128, stages: 2, mask_stages: 1, out_buffers: false, section_waves: 4}
  # More heads in a section share more of a mask's loads. Long sequences need more waves for that.
  - when: {pass: forward, dtype: *half, head_dim: [65, 128], queries: [6144, null], with: mask}
    use: {family: hopper, block_m: 128, block_n: 128, stages: 2, mask_stages: 1, section_waves: 8}
  - when: {pass: forward, dtype: *half, head_dim: [65, 128], with: mask}
    use: {family: hopper, block_m: 128, block_n: 128, stages: 2, mask_stages: 1, section_waves: 4}
  - when:  # tuned
      {pass: forward, dtype: *half, head_dim: [1, 64], queries: [512, 2047], tiles_per_sm: [1, null],
       with: mask, without: *all_but_mask}
    use: {family: hopper, block_m: 128, block_n: 128, stages: 2, mask_stages: 1, section_waves: 4}
  - when: {pass: forward, dtype: *half, head_dim: [65, 128], queries: [6144, null], with: bias}
    use: {family: hopper, block_m: 128, block_n: 128, stages: 2, mask_stages: 1, out_buffers: false, section_waves: 16}
  # A bias needs shared memory. Each second rule is for one in float32, which does not fit the first.
  - when: &narrow_bias {pass: forward, dtype: *half, head_dim: [1, 64], with: bias}
    use: {family: hopper, block_m: 128, block_n: 128, stages: 3, section_waves: 2}
  - when: *narrow_bias
    use: {family: hopper, block_m: 128, block_n: 128, stages: 3, mask_stages: 1, section_waves: 2}
  - when: &wide_bias {pass: forward, dtype: *half, head_dim: [65, 128], with: bias}
    use: {family: hopper, block_m: 128, block_n: 128, stages: 2, mask_stages: 1, out_buffers: false, section_waves: 4}
  - when: *wide_bias
    use: {family: hopper, block_m: 128, block_n: 64, stages: 2, mask_stages: 1, section_waves: 4}
  # Dropout needs the registers that a third warpgroup would take.
  - when: {pass: forward, dtype: *half, head_dim: [1, 64], with: dropout}
    use: {family: hopper, block_m: 128, block_n: 128, stages: 4, section_waves: 2}

  # A tile visits its own height in keys beyond the window, and whole blocks, so narrow windows want small ones.
  - when: {pass: forward, dtype: *half, head_dim: [1, 128], with: window, band: [1, 192]}
    use: {family: hopper, block_m: 128, block_n: 64, stages: 4, section_waves: 2}
  - when: {pass: forward, dtype: *half, head_dim: [1, 64], with: window, band: [193, 2048]}
    use: {family: hopper, block_m: 128, block_n: 128, stages: 4, section_waves: 2}

  # At head dim 64 the softmax is the limit. A third warpgroup hides it, once 192 rows waste little or save a wave.
  - when: {pass: forward, dtype: *half, head_dim: [1, 64], with: causal, queries: [2048, null], tiles_per_sm: [4, null]}
    use: {family: hopper, block_m: 192, block_n: 128, stages: 4, section_waves: 2}
  - when: {pass: forward, dtype: *half, head_dim: [1, 64], without: causal, queries: [1025, null], fill: [201, null]}
    use: &three_groups {family: hopper, block_m: 192, block_n: 128, stages: 4}
  - when: {pass: forward, dtype: *half, head_dim: [1, 64], without: causal, queries: [385, null], fill: [101, 130]}
    use: *three_groups
  - when: {pass: forward, dtype: *half, head_dim: [1, 64], without: causal, queries: [385, null], fill: [201, 260]}
    use: *three_groups
  - when: {pass: forward, dtype: *half, head_dim: [1, 64], with: causal}
    use: {family: hopper, block_m: 128, block_n: 128, stages: 4, section_waves: 2}
  - when: {pass: forward, dtype: *half, head_dim: [1, 64]}
    use: {family: hopper, block_m: 128, block_n: 128, stages: 4}
  - when:
      {pass: forward, dtype: *half, head_dim: [65, 80], queries: [641, null], fill: [101, 130], without: *any_feature}
    use: &wider_three_groups {family: hopper, block_m: 192, block_n: 64, stages: 2, section_waves: 2}
  - when:
      {pass: forward, dtype: *half, head_dim: [65, 80], queries: [257, 384], fill: [501, null], without: *any_feature}
    use: *wider_three_groups
  # Long sequences are limited by power, and taller tiles load less.
  - when:
      {pass: forward, dtype: *half, head_dim: [97, 128], queries: [12288, null], tiles_per_sm: [12, null],
       without: [window, dropout, packed, alibi, softcap]}
    use: *wider_three_groups
  - when: {pass: forward, dtype: *half, head_dim: [65, 128], with: causal}
    use: {family: hopper, block_m: 128, block_n: 128, stages: 2, section_waves: 2}
  - when: {pass: forward, dtype: *half, head_dim: [65, 128]}
    use: {family: hopper, block_m: 128, block_n: 128, stages: 2}

  # The Hopper backward's float32 dq has 128 rows a head at least, which would dwarf few queries with few keys.
  - when: {pass: backward, dtype: *half, head_dim: [1, 64], queries: [1, 32], keys: [1, 32], without: [bias, packed]}
    use: {family: portable, block_m: 32, block_n: 32, warps: 2, stages: 2, section_waves: 2, split_below: 2}
  - when: {pass: backward, dtype: *half, head_dim: [1, 128], queries: [1, 64], keys: [1, 511]}
    use: &short_backward
      {family: portable, block_m: 32, block_n: 64, dq_block_m: 64, dq_block_n: 64, warps: 4, stages: 3,
       split_below: 2, survey: false}
  - when: {pass: backward, dtype: *half, head_dim: [1, 128], queries: [1, 64], with: packed}
    use: *short_backward
  - when:
      {pass: backward, dtype: *half, head_dim: [129, 256], queries: [1, 64], keys: [1, 128], fill: [0, 25],
       without: [mask, bias]}
    use:
      {family: portable, block_m: 32, block_n: 16, dq_block_m: 16, dq_block_n: 32, warps: 4, stages: 2, split_below: 2}

  # A deterministic tile waits for the one before it. Short tiles need more heads in a section to stay behind it, but
  # a section's dq must stay in L2.
  - when: {pass: backward, dtype: *half, head_dim: [1, 128], with: [deterministic, mask], without: bias}
    use: &far_apart
      {family: hopper, block_m: 64, block_n: 128, stages: 2, mask_stages: 1, section_waves: 12, split_below: 3}
  - when: {pass: backward, dtype: *half, head_dim: [1, 128], with: [deterministic, window], without: bias}
    use: *far_apart
  - when:
      {pass: backward, dtype: *half, head_dim: [1, 128], queries: [8192, null], with: [deterministic, causal],
       without: bias}
    use: *far_apart
  - when: {pass: backward, dtype: *half, head_dim: [1, 64], with: deterministic, without: bias}
    use: {family: hopper, block_m: 64, block_n: 128, stages: 4, section_waves: 4, split_below: 3, first_stores: true}
  - when: {pass: backward, dtype: *half, head_dim: [65, 128], with: [deterministic, causal], without: bias}
    use: {family: hopper, block_m: 64, block_n: 128, stages: 2, section_waves: 4, split_below: 3, first_stores: true}
  - when: {pass: backward, dtype: *half, head_dim: [65, 128], with: deterministic, without: bias}
    use: &storing_in_two_waves
      {family: hopper, block_m: 64, block_n: 128, stages: 2, section_waves: 2, split_below: 3, first_stores: true}
  # Two passes: for wide heads, and for deterministic packed sequences.
  - when: {pass: backward, dtype: *half, head_dim: [65, 128], with: deterministic, without: [mask, bias]}
    use: {family: hopper, block_m: 64, block_n: 64, stages: 4, section_waves: 2, split_below: 2}
  - when: {pass: backward, dtype: *half, head_dim: [129, 192], value_dim: [1, 128], without: [mask, bias]}
    use: {family: hopper, block_m: 64, block_n: 64, stages: 3, section_waves: 2, split_below: 2}
  - when: {pass: backward, dtype: *half, head_dim: [129, 256], without: [mask, bias]}
    use: {family: hopper, block_m: 64, block_n: 64, stages: 2, section_waves: 2, split_below: 2}

  # Not zeroing dq gains most on few keys. The first tile needs a lead, which it gets from sections and from enough
  # work, and tiles of few queries would spend much of their time waiting for it.
  - when:
      {pass: backward, dtype: *half, head_dim: [1, 64], keys: [1, 128],
       without: &cannot_store [window, mask, bias, packed, deterministic]}
    use: &narrow_storing
      {family: hopper, block_m: 64, block_n: 128, stages: 3, section_waves: 2, split_below: 2, first_stores: true}
  - when:
      {pass: backward, dtype: *half, head_dim: [1, 64], queries: [129, null], keys: [1, 1024], tiles_per_sm: [3, null],
       without: [causal, window, grouped, mask, bias, packed, deterministic]}
    use: *narrow_storing
  - when:
      {pass: backward, dtype: *half, head_dim: [33, 64], queries: [129, 2048], keys: [1, 2048], tiles_per_sm: [3, null],
       with: causal, without: *cannot_store}
    use: {family: hopper, block_m: 64, block_n: 128, stages: 4, section_waves: 2, split_below: 3, first_stores: true}
  - when: {pass: backward, dtype: *half, head_dim: [65, 128], keys: [1, 128], without: *cannot_store}
    use: *storing_in_two_waves
  - when:
      {pass: backward, dtype: *half, head_dim: [97, 128], queries: [129, 768], keys: [1, 768], tiles_per_sm: [3, null],
       with: causal, without: *cannot_store}
    use: &storing_in_one_wave
      {family: hopper, block_m: 64, block_n: 128, stages: 2, section_waves: 1, split_below: 3, first_stores: true}
  - when:
      {pass: backward, dtype: *half, head_dim: [97, 128], queries: [769, 1024], keys: [1, 1024],
       tiles_per_sm: [3, null], with: causal, without: [window, grouped, mask, bias, packed, deterministic]}
    use: *storing_in_one_wave
  - when:
      {pass: backward, dtype: *half, head_dim: [97, 128], queries: [129, null], keys: [1, 1024],
       tiles_per_sm: [3, null], without: &nor_causal [causal, window, mask, bias, packed, deterministic]}
    use: &full_storing
      {family: hopper, block_m: 64, block_n: 128, stages: 2, section_waves: 1, split_below: 2, first_stores: true}
  - when:
      {pass: backward, dtype: *half, head_dim: [97, 128], queries: [1024, null], keys: [1, 4096],
       tiles_per_sm: [1, null], without: *nor_causal}
    use: *full_storing
  - when:
      {pass: backward, dtype: *half, head_dim: [65, 128], queries: [129, null], keys: [1, 1024],
       tiles_per_sm: [3, null], without: *cannot_store}
    use: *storing_in_two_waves
  - when:
      {pass: backward, dtype: *half, head_dim: [65, 128], queries: [1024, null], keys: [1, 4096],
       tiles_per_sm: [3, null], without: *cannot_store}
    use: *storing_in_two_waves
  # As in the forward, a short call does not win back the survey of a bias.
  - when:
      {pass: backward, dtype: *half, head_dim: [1, 64], queries: [1, 256], keys: [1, 256],
       with: bias, without: deterministic}
    use:
      {family: hopper, block_m: 64, block_n: 128, stages: 3, section_waves: 2, split_below: 3, survey: false,
       first_stores: true}
  - when:
      {pass: backward, dtype: *half, head_dim: [1, 64], queries: [1, 1024], keys: [1, 1024], fill: [0, 300],
       with: bias, without: deterministic}
    use: {family: hopper, block_m: 64, block_n: 128, stages: 3, section_waves: 2, split_below: 3, survey: false}

  - when: {pass: backward, dtype: *half, head_dim: [1, 32], without: deterministic}
    use: {family: hopper, block_m: 64, block_n: 128, stages: 3, section_waves: 2, split_below: 3}
  - when: {pass: backward, dtype: *half, head_dim: [65, 96], without: [bias, packed, deterministic]}
    use: {family: hopper, block_m: 64, block_n: 128, stages: 2, mask_stages: 1, section_waves: 2, split_below: 3}
  - when: {pass: backward, dtype: *half, head_dim: [1, 64], with: bias, without: deterministic}
    use: {family: hopper, block_m: 64, block_n: 128, stages: 3, section_waves: 2, split_below: 3}
  - when:  # tuned
      {pass: backward, dtype: *half, head_dim: [65, 128], queries: [256, null], tiles_per_sm: [1, null],
       with: bias, without: &all_but_bias [mask, dropout, packed, cache, float8_keys, split, deterministic]}
    use: {family: hopper, block_m: 64, block_n: 128, stages: 2, mask_stages: 1, split_below: 3}
  - when: &wide_bias_backward {pass: backward, dtype: *half, head_dim: [65, 128], with: bias, without: deterministic}
    use: {family: hopper, block_m: 64, block_n: 128, stages: 2, mask_stages: 1, section_waves: 2, split_below: 3}
  - when: *wide_bias_backward
    use: {family: hopper, block_m: 64, block_n: 128, stages: 1, mask_stages: 1, section_waves: 2, split_below: 3}
  # All heads in one section, so that the grid ends on the short tiles of the last sequence.
  - when: {pass: backward, dtype: *half, head_dim: [65, 128], with: packed, without: deterministic}
    use: {family: hopper, block_m: 64, block_n: 128, stages: 2, section_waves: 17, split_below: 3}
  - when: {pass: backward, dtype: *half, head_dim: [1, 64], with: causal, without: deterministic}
    use: {family: hopper, block_m: 64, block_n: 128, stages: 4, section_waves: 2, split_below: 3}
  - when:  # tuned
      {pass: backward, dtype: *half, head_dim: [1, 64], queries: [512, null], tiles_per_sm: [1, null],
       without: [causal, mask, bias, dropout, packed, cache, float8_keys, split, deterministic]}
    use: {family: hopper, block_m: 64, block_n: 128, stages: 3, split_below: 2}
  - when:  # tuned
      {pass: backward, dtype: *half, head_dim: [1, 64], queries: [512, null], tiles_per_sm: [1, null],
       with: mask, without: *all_but_mask}
    use: {family: hopper, block_m: 64, block_n: 128, stages: 3, mask_stages: 1, section_waves: 2, split_below: 2}
  - when: {pass: backward, dtype: *half, head_dim: [1, 64], without: deterministic}
    use: {family: hopper, block_m: 64, block_n: 128, stages: 4, split_below: 2}
  - when: {pass: backward, dtype: *half, head_dim: [65, 128], with: causal, without: deterministic}
    use: {family: hopper, block_m: 64, block_n: 128, stages: 2, section_waves: 2, split_below: 3}
  - when:  # tuned
      {pass: backward, dtype: *half, head_dim: [65, 128], queries: [512, null], tiles_per_sm: [1, null],
       with: mask, without: *all_but_mask}
    use: {family: hopper, block_m: 64, block_n: 128, stages: 2, section_waves: 2, split_below: 2}
  - when: {pass: backward, dtype: *half, head_dim: [65, 128], without: deterministic}
    use: {family: hopper, block_m: 64, block_n: 128, stages: 2, split_below: 2}

  # What the Hopper kernels do not take, such as head dims that are no multiple of 8, and all calls if they fail their
  # check. Without a mask the portable forward is slower than cuDNN, which packed sequences do not reach.
  - when: {pass: forward, dtype: *half, head_dim: [1, 128], without: [mask, packed]}
    use: pytorch
  - when: {pass: forward, dtype: *half, head_dim: [129, 256], without: [mask, bias, packed]}
    use: pytorch
  - when: {pass: forward, dtype: *half, head_dim: [1, 128]}
    use: {family: portable, block_m: 64, block_n: 64, warps: 4, stages: 3, section_waves: 2}
  - when: {pass: backward, dtype: *half, head_dim: [1, 64]}
    use: {family: portable, block_m: 64, block_n: 64, warps: 4, stages: 3, section_waves: 2, split_below: 2}
  - when: {pass: backward, dtype: *half, head_dim: [65, 128]}
    use:
      {family: portable, block_m: 32, block_n: 128, dq_block_m: 128, dq_block_n: 64, warps: 8, stages: 3,
       section_waves: 2, split_below: 2}
  - when: {pass: forward, dtype: *half, head_dim: [129, 256]}
    use: {family: portable, block_m: 128, block_n: 64, warps: 8, stages: 2, section_waves: 2}
  - when: {pass: backward, dtype: *half, head_dim: [129, 256], without: [mask, bias]}
    use:
      {family: portable, block_m: 32, block_n: 64, dq_block_m: 128, dq_block_n: 32, warps: 8, stages: 3,
       section_waves: 2, split_below: 2}
  - when: {pass: backward, dtype: *half, head_dim: [129, 256]}
    use:
      {family: portable, block_m: 64, block_n: 64, dq_block_m: 128, dq_block_n: 32, warps: 8, stages: 2,
       section_waves: 2, split_below: 2}
  - when: {pass: forward, dtype: *half, head_dim: [257, 512], tiles_per_sm: [1, null]}
    use: {family: portable, block_m: 128, block_n: 32, warps: 8, stages: 2, value_slices: 2}
  - when: {pass: forward, dtype: *half, head_dim: [257, 512]}
    use: {family: portable, block_m: 64, block_n: 32, warps: 8, stages: 2, section_waves: 2}
  - when: {pass: backward, dtype: *half, head_dim: [257, 512]}
    use:
      {family: portable, block_m: 32, block_n: 32, dq_block_m: 64, dq_block_n: 32, warps: 8, stages: 2, dq_stages: 1,
       split_below: 2}
  - when:  # tuned
      {pass: bias_gradient, dtype: *half, head_dim: [65, 128], queries: [256, null], tiles_per_sm: [1, null],
       with: bias, without: *all_but_bias}
    use: {family: portable, block_m: 128, block_n: 64, warps: 8, stages: 2, split_below: 3}
  - when: {pass: bias_gradient, dtype: *half, head_dim: [1, 128]}
    use: {family: portable, block_m: 64, block_n: 64, warps: 4, stages: 2, split_below: 4}

  # float32 as six bfloat16 products: as accurate as float32 arithmetic, and on the tensor cores.
  - when: {pass: forward, dtype: float32, head_dim: [1, 64], keys: [1, 192], with: bias}
    use:
      {family: portable, block_m: 64, block_n: 32, warps: 4, stages: 2, precision: bf16x6, section_waves: 2,
       survey: false}
  - when: {pass: forward, dtype: float32, head_dim: [1, 64], keys: [1, 1024], with: bias}
    use: &short_float32
      {family: portable, block_m: 64, block_n: 64, warps: 4, stages: 1, precision: bf16x6, section_waves: 2,
       survey: false}
  - when:
      {pass: forward, dtype: float32, head_dim: [1, 128], keys: [769, null], fill: [0, 50], without: *any_feature}
    use: {family: portable, block_m: 64, block_n: 64, warps: 4, stages: 1, precision: bf16x6, split_below: 2}
  - when: {pass: forward, dtype: float32, head_dim: [1, 64], queries: [1, 64], without: bias}
    use: *short_float32
  - when: {pass: forward, dtype: float32, head_dim: [1, 64], fill: [0, 100], without: bias}
    use: *short_float32
  # PyTorch's smaller tiles fill more of the GPU.
  - when:
      {pass: forward, dtype: float32, head_dim: [65, 128], keys: [1, 768], fill: [0, 50],
       without: [grouped, mask, bias, dropout, packed, cache]}
    use: pytorch
  - when: {pass: forward, dtype: float32, head_dim: [65, 128], fill: [0, 50], without: bias}
    use: *short_float32
  - when: {pass: forward, dtype: float32, head_dim: [65, 96], queries: [257, 320], without: bias}
    use: *short_float32
  - when: {pass: forward, dtype: float32, head_dim: [1, 64]}
    use: {family: portable, block_m: 128, block_n: 64, warps: 4, stages: 1, precision: bf16x6, section_waves: 2}
  - when: {pass: forward, dtype: float32, head_dim: [65, 128]}
    use: {family: portable, block_m: 128, block_n: 64, warps: 8, stages: 2, precision: bf16x6, section_waves: 2}
  - when: {pass: backward, dtype: float32, head_dim: [1, 64], keys: [1, 256], with: bias}
    use:
      {family: portable, block_m: 64, block_n: 64, warps: 4, stages: 1, precision: bf16x6, section_waves: 2,
       split_below: 2, survey: false}
  - when: {pass: backward, dtype: float32, head_dim: [1, 64], queries: [1, 32], keys: [1, 32]}
    use:
      {family: portable, block_m: 32, block_n: 32, warps: 2, stages: 1, precision: bf16x6, section_waves: 2,
       split_below: 2}
  - when: {pass: backward, dtype: float32, head_dim: [1, 64], queries: [1, 96], keys: [1, 96]}
    use: &short_float32_backward
      {family: portable, block_m: 32, block_n: 64, dq_block_m: 64, dq_block_n: 32, warps: 4, stages: 1,
       precision: bf16x6, section_waves: 2, split_below: 2}
  - when: {pass: backward, dtype: float32, head_dim: [65, 96], fill: [0, 33], without: [grouped, bias]}
    use: *short_float32_backward
  - when: {pass: backward, dtype: float32, head_dim: [1, 64]}
    use:
      {family: portable, block_m: 64, block_n: 64, warps: 4, stages: 1, precision: bf16x6, section_waves: 2,
       split_below: 2}
  - when: {pass: backward, dtype: float32, head_dim: [65, 128]}
    use:
      {family: portable, block_m: 32, block_n: 128, dq_block_m: 128, dq_block_n: 32, warps: 8, stages: 1,
       precision: bf16x6, section_waves: 2, split_below: 2}
  - when: {pass: bias_gradient, dtype: float32, head_dim: [1, 128]}
    use: {family: portable, block_m: 64, block_n: 32, warps: 4, stages: 1, precision: bf16x6, split_below: 4}
  # Wider float32 heads spill registers, and are slower than PyTorch's.
  - when: {pass: forward, dtype: float32}
    use: pytorch
  - when: {pass: forward, dtype: float32, head_dim: [129, 256]}
    use: {family: portable, block_m: 64, block_n: 64, warps: 8, stages: 1, precision: bf16x6, section_waves: 2}
