"""`SyntheticGradient`, and the networks that predict a gradient for it."""
