"""Hooks that balance the losses of several outputs."""
