"""One step: which hook sits where, the forward and backward passes, and the update."""
