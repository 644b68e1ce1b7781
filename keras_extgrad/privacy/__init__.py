"""Training with differential privacy: the hook, its batches and its account."""
