"""`gemsattn bench`. docs/performance.md describes the rows and the method."""
