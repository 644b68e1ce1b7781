"""Noise from TensorFlow's Philox generator."""

import numpy as np
import tensorflow as tf

from keras_extgrad.compat import flow_tensorflow
from keras_extgrad.values.types import Tensor, Tensors

from . import base


class Privacy(base.Privacy):
    reader = flow_tensorflow.Reader

    def with_noise(
        self, values: Tensors, stddev: Tensor, key: np.ndarray, count: Tensor
    ) -> Tensors:
        words = key.view("uint64")
        # Philox counts up from the first word of its counter, so the second tells draws apart.
        # Each step has a range of its own in that, however many weights train.
        first = tf.bitcast(words[1], tf.int64) + tf.cast(count, tf.int64) * 2**24

        def noise(index: int, like: Tensor) -> Tensor:
            return tf.raw_ops.StatelessRandomNormalV2(
                shape=tf.shape(like),
                key=words[:1],
                counter=tf.bitcast(tf.stack([tf.zeros_like(first), first + index]), tf.uint64),
                alg=tf.random.Algorithm.PHILOX.value,
                dtype=like.dtype,
            )

        return [x + tf.cast(stddev, x.dtype) * noise(index, x) for index, x in enumerate(values)]
