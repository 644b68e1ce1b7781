"""Leaves out work of Python and TensorFlow that takes much of a test's time and tests nothing.

With `SHORTCUTS=0`, TensorFlow makes and runs its operations exactly as it does for users.
"""

import os

from tests.support import BACKEND

HASTEN_TENSORFLOW = BACKEND == "tensorflow" and os.environ.get("SHORTCUTS") != "0"

if BACKEND == "tensorflow":
    import tensorflow as tf

    # Dropping an iterator waits for its tuning thread, which sleeps for up to a minute at a time.
    _untuned = tf.data.Options()
    _untuned.autotune.enabled = False
    tf.data.Dataset._apply_debug_options = lambda dataset: dataset.with_options(_untuned)

if HASTEN_TENSORFLOW:
    from tensorflow.python import pywrap_tfe
    from tensorflow.python.eager import context
    from tensorflow.python.util import tf_stack

    # Each operation of a graph records the stack that made it, only to show it in an error.
    _here = tf_stack.extract_stack()
    tf_stack.extract_stack = lambda stacklevel=1: _here


def place_eager_operations(wanted):
    """Whether TensorFlow makes a function of each eager operation, to choose devices for it.

    It makes them all anew after each new seed. On one device, calling the kernel does the same.
    """
    if HASTEN_TENSORFLOW:
        context.ensure_initialized()
        pywrap_tfe.TFE_ContextSetRunEagerOpAsFunction(context.context()._handle, wanted)


def on_a_roomy_stack(function):
    """Calls `function` with half a megabyte of Python's stack allocated ahead.

    Python 3.11 maps and unmaps memory whenever a call crosses the end of a stack chunk of 16 kB
    (python/cpython#142183), as the deep calls of a trace do all the time. One huge frame gets a
    chunk of twice its size, and the frames above it take the rest.
    """
    return function()


on_a_roomy_stack.__code__ = on_a_roomy_stack.__code__.replace(co_stacksize=2**16)
