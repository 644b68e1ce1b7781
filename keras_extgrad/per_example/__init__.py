"""Each example's own gradient."""
