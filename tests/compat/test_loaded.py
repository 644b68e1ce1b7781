"""Tensors of a framework are recognised by their classes, and not by the names of those."""

import keras
import pytest

from keras_extgrad.compat import loaded

pytestmark = pytest.mark.once


def test_a_framework_that_is_not_loaded_has_no_instances():
    assert not loaded.is_instance(1, "no_such_framework", "Tensor")


def test_the_layout_of_each_kind_of_tensor_and_of_its_spec():
    import tensorflow as tf
    from jax.experimental import sparse

    ragged, listed = tf.ragged.constant([[1.0], []]), tf.sparse.from_dense([1.0])
    rows = {"ragged": True, "ragged_rank": 1, "row_splits_dtype": tf.int64}
    for leaf in ragged, tf.type_spec_from_value(ragged), keras.KerasTensor((2, None), **rows):
        assert loaded.tensor_layout(leaf) == rows
    specs = tf.type_spec_from_value(listed), keras.KerasTensor((1,), sparse=True)
    for leaf in listed, sparse.empty((2,)), *specs:
        assert loaded.tensor_layout(leaf) == {"sparse": True}
    for leaf in tf.ones(1), tf.TensorSpec([1]), type("SparseTensor", (), {})():
        assert loaded.tensor_layout(leaf) == {"sparse": False}
