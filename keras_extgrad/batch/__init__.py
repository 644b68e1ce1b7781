"""A batch that is split into micro-batches, or over replicas."""
