"""One step: which hook sits where, the forward and backward passes, and the update."""

# Each wraps a part of Keras, to reach the sites inside it.
from keras_extgrad.step import attention, recurrent, remat

__all__ = ["attention", "recurrent", "remat"]
