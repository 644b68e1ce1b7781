"""Sites inside cells, attention and `keras.remat`, and recomputation."""

# Each has wrappers for `compat/patches.py`.
from keras_extgrad.inside import attention, recurrent, remat

__all__ = ["attention", "recurrent", "remat"]
