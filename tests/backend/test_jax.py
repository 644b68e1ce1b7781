"""What only the JAX backend has to get right."""

import gc
import subprocess
import sys
import threading

import numpy as np
import pytest
from keras import layers, ops

import keras_extgrad as kx
from tests import native
from tests.support import BACKEND

pytestmark = pytest.mark.skipif(BACKEND != "jax", reason="It is about JAX's tracers.")


def test_a_tracer_that_another_thread_collects_leaves_its_mask_to_no_other():
    embed, kept, strays = layers.Embedding(9, 2, mask_zero=True), [], []
    embed.build()

    class Spy(layers.Layer):
        def call(self, x, mask=None):
            strays.extend([] if mask is None else [mask])
            return x

    def masked(tokens):
        kept.extend(embed(tokens) for _ in range(100))

    def plain(x):
        for tracer in [x + index for index in range(1000)]:
            spy(tracer)

    (spy := Spy())(ops.ones(3))
    kx.vjp(ops.sin, ops.ones(3))  # The tables are shared from the first derivative on.
    native.jax.eval_shape(masked, np.ones((2, 3), "int32"))
    collector = threading.Thread(target=lambda: (kept.clear(), gc.collect()))
    collector.start()
    collector.join()
    native.jax.eval_shape(plain, np.ones(3, "float32"))
    assert len(strays) == 0


FIRST_USE_IN_A_TRACE = """
import jax, keras, numpy as np
import keras_extgrad as kx

def mean_of_the_unmasked(x):
    x = keras.layers.Masking()(x)
    kx.vjp(keras.ops.sin, keras.ops.ones(3))
    return keras.layers.GlobalAveragePooling1D()(x)

assert jax.jit(mean_of_the_unmasked)(np.array([[[4.0], [0.0]]])).item() == 4
"""


def test_masks_outlast_the_first_use_of_the_package():
    subprocess.run([sys.executable, "-c", FIRST_USE_IN_A_TRACE], check=True)
