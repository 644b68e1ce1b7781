"""Explanations at embeddings, frames and patches, against closed forms."""

import keras
import numpy as np
import pytest
from keras import layers, ops

from keras_extgrad import explain
from tests.oracles import array, assert_close, mlp, normal

TOKENS = np.array([[5, 2, 7], [1, 1, 3]], "int32")


def test_of_a_tied_embedding_only_the_lookup_is_explained():
    words, ids = layers.ReversibleEmbedding(8, 8), keras.Input((3,), dtype="int32")
    net = keras.Model(ids, words(ops.sum(words(ids), 1), reverse=True))
    table = array(words.embeddings)
    slope = np.broadcast_to(table[4], (2, 3, 8))
    assert_close(explain.saliency(net, TOKENS, 4, at=words), slope)
    assert_close(explain.smoothgrad(net, TOKENS, 4, 16, at=words), slope)
    found = explain.integrated_gradients(net, TOKENS, 4, steps=16, at=words)
    assert_close(found, (table[TOKENS] - table[0]) * slope)


def test_each_embedding_and_each_call_gets_an_attribution_and_all_add_up():
    words, tags = layers.Embedding(8, 2, "ones"), layers.Embedding(8, 2, "ones")
    ids = [keras.Input((3,), dtype="int32") for _ in range(3)]
    product = layers.Multiply(name="product")([words(ids[0]), words(ids[1]), tags(ids[2])])
    net = keras.Model(ids, ops.sum(product, (1, 2))[:, None])
    tables = [normal(8, 2, seed=seed) * (np.arange(8) > 0)[:, None] for seed in range(2)]
    net.set_weights(tables)
    x = [TOKENS, TOKENS[::-1], 7 - TOKENS]
    third = tables[0][x[0]] * tables[0][x[1]] * tables[1][x[2]] / 3
    (first, second), last = explain.integrated_gradients(net, x, steps=16, at=[words, tags])
    assert_close([first, second, last], [third] * 3)
    with pytest.raises(ValueError, match="leads to another"):
        explain.integrated_gradients(net, x, at=[tags, "product"])


@pytest.mark.needs("strings")
def test_strings_start_from_the_empty_one_and_are_padded_as_far_as_the_longest():
    words, split = layers.Embedding(5, 2), layers.TextVectorization(vocabulary=["a", "b", "c"])
    total = layers.Lambda(lambda x: ops.sum(x, 1), output_shape=(2,))
    net = keras.Sequential([keras.Input((), dtype="string"), split, words, total])
    words.set_weights([table := normal(5, 2) * (np.arange(5) > 0)[:, None]])
    found = explain.integrated_gradients(net, ["a", "c", "b c a"], 1, at=words, batch_size=2)
    assert_close(found, table[[[2, 0, 0], [4, 0, 0], [3, 4, 2]]] * [0, 1])


@pytest.mark.parametrize("layout", ["channels_last", "channels_first"])
@pytest.mark.parametrize("is_nested", [False, True])
def test_a_clip_has_a_map_for_each_frame(layout, is_nested):
    convolution, flat = layers.Conv2D(4, 1, data_format=layout), layers.Flatten(layout)
    frames = [keras.Sequential([convolution, flat])] if is_nested else [convolution, flat]
    top = keras.Sequential([layers.LSTM(3, unroll=True), layers.Dense(1)])
    net = keras.Sequential([keras.Input((2, 3, 3, 3)), *map(layers.TimeDistributed, frames), top])
    x = normal(2, 2, 3, 3, 3)
    kernel = convolution.get_weights()[0][0, 0]
    value = (x if layout == "channels_last" else np.moveaxis(x, 2, -1)) @ kernel
    gradient = explain.saliency(top, value.reshape(2, 2, -1)).reshape(value.shape)
    expected = np.maximum((gradient.mean((2, 3), keepdims=True) * value).sum(-1), 0)
    assert_close(found := explain.grad_cam(net, x), expected)
    assert len(explain.plot(x, found).axes) == 2 * 2 * 2


def test_the_default_site_is_the_last_that_the_score_depends_on():
    images = keras.Input((4, 4, 1))
    code = layers.Conv2D(3, 3, name="code")(images)
    label = (head := layers.Dense(2))(layers.GlobalAveragePooling2D()(code))
    decoded = layers.Conv2D(1, 1)(layers.Conv2DTranspose(2, 3)(code))
    net, x = keras.Model(images, [label, decoded]), normal(3, 4, 4, 1)
    expected = array(net.get_layer("code")(x)) @ head.get_weights()[0][:, 1] / 4
    assert_close(explain.grad_cam(net, x, lambda out: out[0][:, 1]), np.maximum(expected, 0))


@pytest.mark.parametrize("is_convolved", [True, False], ids=["class token first", "and last"])
def test_a_vision_transformer_has_a_map_on_the_grid_of_its_patches(is_convolved):
    images = keras.Input((4, 6, 1))
    if is_convolved:
        patches = layers.Conv2D(4, 2, 2)(images)
    else:
        patches = layers.Dense(4)(ops.image.extract_patches(images, 2))
    tokens = layers.Reshape((6, 4))(patches)
    tokens = layers.ZeroPadding1D((1, 0) if is_convolved else (0, 1))(tokens) + 0.5
    normed = layers.LayerNormalization(name="normed")(tokens)
    mixed = layers.LayerNormalization()(layers.MultiHeadAttention(1, 4)(normed, normed))
    net = keras.Model(images, layers.Dense(1)(mixed[:, 0 if is_convolved else -1]))

    x, own = normal(8, 4, 6, 1), slice(1, None) if is_convolved else slice(-1)
    value = array(keras.Model(images, normed)(x))
    gradient = explain.saliency(keras.Model(normed, net.output), value)[:, own]
    expected = np.maximum((gradient.mean(1, keepdims=True) * value[:, own]).sum(-1), 0)
    assert expected.any()
    assert_close(explain.grad_cam(net, x), expected.reshape(8, 2, 3), 1e-4)


def test_a_background_must_be_rows_like_the_inputs():
    with pytest.raises(ValueError, match=r"has the shapes \[\(3,\)\], and `x` has \[\(4, 3\)\]"):
        explain.integrated_gradients(mlp(2), normal(4, 3), background=normal(3))


def test_a_background_whose_lines_cannot_start_at_its_own_score_is_refused():
    x, ids = keras.Input((2,)), keras.Input((1,), dtype="int32")
    words, dense = layers.Embedding(2, 1), layers.Dense(1)
    net = keras.Model([x, ids], dense(x) + words(ids)[:, 0])
    net.set_weights([np.ones(w.shape).cumsum(0) for w in net.weights])
    rows, background = (
        [normal(2, 2), np.ones((2, 1), "int32")],
        [normal(1, 2), np.zeros((1, 1), "int32")],
    )
    with pytest.raises(ValueError, match=r"an integer input .* cannot move along a line"):
        explain.integrated_gradients(net, rows, steps=16, background=background)
    parts = explain.integrated_gradients(
        net, rows, steps=16, background=background, at=[dense, words]
    )
    assert_close(parts[0] + parts[1][:, 0], net(rows) - net(background))
