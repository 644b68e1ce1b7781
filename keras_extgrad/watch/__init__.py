"""Tells whether the Python state that a trace or a trial has read is still the same."""
