"""Each example's own gradient, and private training on top of it."""
