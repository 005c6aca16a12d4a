"""`enable()`: an eager router on SDPA, overrides of the fused ATen ops below it, and their counters."""
