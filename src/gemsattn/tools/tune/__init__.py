"""`gemsattn tune`: cases → classes → a search for each, in worker processes → rules."""
