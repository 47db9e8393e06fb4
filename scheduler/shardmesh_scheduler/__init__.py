"""The scheduler: forms groups of ranks, and plans their steps."""
