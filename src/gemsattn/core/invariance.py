"""The process-wide switch of `gemsattn.batch_invariant`. Every prepared call is keyed by it."""

is_on = False
