"""Policy at scale: the real scheduler and router on a simulated clock, with a formula in place of the model."""
