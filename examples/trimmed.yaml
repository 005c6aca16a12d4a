# Rules for the Hopper kernels that have not run on a GPU yet: see "Untried kernels" in docs/tuning.md.
# The tiles are those that fit and compile well. Nothing here was timed.
format: 1
measured_on: null
rules:
  - when: {pass: forward, head_dim: [1, 48], queries: &many [17, null]}
    use: {family: hopper, block_m: 128, block_n: 128, stages: 4, mask_stages: 1, section_waves: 2, trim: true}
  - when: {pass: forward, head_dim: [65, 96], queries: *many}
    use: &square {family: hopper, block_m: 128, block_n: 128, stages: 2, mask_stages: 1, section_waves: 2, trim: true}
  # This fits dims of 192 with 128. What does not fit takes the next rule.
  - when: {pass: forward, head_dim: [161, 192], queries: *many}
    use: *square
  - when: {pass: forward, head_dim: [129, 256], queries: *many}
    use: {family: hopper, block_m: 128, block_n: 64, stages: 2, section_waves: 2, trim: true}

  - when: {pass: backward, head_dim: [1, 48]}
    use: {family: hopper, block_m: 64, block_n: 128, stages: 4, section_waves: 2, split_below: 3, trim: true}
  - when: {pass: backward, head_dim: [65, 96]}
    use:
      {family: hopper, block_m: 64, block_n: 128, stages: 2, mask_stages: 1, section_waves: 2, split_below: 3,
       trim: true}
  - when: {pass: backward, head_dim: [129, 256]}
    use:
      {family: hopper, block_m: 64, block_n: 64, stages: 2, dq_block_m: 128, dq_block_n: 32, dq_stages: 3, warps: 8,
       section_waves: 2, split_below: 2, trim: true}
  - when: {pass: backward, head_dim: [1, 128], with: deterministic}
    use:
      {family: hopper, block_m: 64, block_n: 64, stages: 4, dq_block_m: 128, dq_stages: 3, warps: 8,
       section_waves: 2, split_below: 2, trim: true}
