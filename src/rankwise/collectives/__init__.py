"""What values mean: structure, gathers, reductions, objects and gradients."""
