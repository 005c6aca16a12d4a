format: 1
measured_on: null
rules:
  - when: {pass: forward, dtype: [float16, bfloat16], head_dim: [1, 64]}
    use: {family: hopper, block_m: 192, block_n: 128, stages: 4, section_waves: 2, x: 1}
  - when: {pass: forward, dtype: [float16, bfloat16], head_dim: [65, 128]}
    use: {family: hopper, block_m: 128, block_n: 128, stages: 2, section_waves: 2, x: 1}
  - when: {pass: backward, dtype: [float16, bfloat16], head_dim: [1, 64]}
    use: {family: hopper, block_m: 64, block_n: 128, stages: 4, section_waves: 2, split_below: 2, x: 1}
  - when: {pass: backward, dtype: [float16, bfloat16], head_dim: [65, 128]}
    use: {family: hopper, block_m: 64, block_n: 128, stages: 2, section_waves: 2, split_below: 2}
