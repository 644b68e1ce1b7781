"""Watches the gradients of a training run, and says what is wrong with them."""
