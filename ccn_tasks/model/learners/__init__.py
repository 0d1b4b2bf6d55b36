"""The regressions that the stacks average. Each is a small class that knows nothing of the others."""
