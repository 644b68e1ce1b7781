"""How the rows are put into batches: datasets, and rows that belong together."""

import keras
import numpy as np
import pytest
import torch
from keras import ops

import keras_extgrad as kx
from keras_extgrad import explain
from tests.oracles import assert_close, mlp, normal


class Graph(keras.Model):
    """Each node's score is the mean square of the nodes in its group."""

    def call(self, inputs):
        nodes, groups = inputs
        same = ops.cast(groups[:, None] == groups[None], "float32")
        return same @ ops.sum(nodes**2, 1, keepdims=True) / ops.sum(same, 1, keepdims=True)


@pytest.mark.parametrize("sizes", [(16, 20, 4), (4,)], ids=["cut by a batch", "few"])
def test_rows_that_belong_together_get_the_true_gradient(sizes):
    x = [normal(sum(sizes), 2), np.repeat(np.arange(len(sizes)), sizes)]
    assert_close(explain.saliency(Graph(), x)[0], 2 * x[0])
    assert_close(explain.integrated_gradients(Graph(), x, steps=8)[0], x[0] ** 2)


def test_rows_that_make_one_score_are_refused():
    net = keras.Sequential([keras.layers.Lambda(lambda x: ops.sum(x, 0, keepdims=True))])
    with pytest.raises(ValueError, match="1 rows of scores for 4 rows of inputs"):
        explain.saliency(net, normal(4, 3))


class Counting(keras.Layer):
    """Unknown code that keeps rows apart. It notes the size of each batch that it is run for."""

    def __init__(self):
        super().__init__()
        self.sizes = []

    def call(self, x):
        self.sizes.append(x.shape[0])
        return ops.sin(x)


def test_other_code_is_still_cut_and_a_new_lambda_is_not_traced_again():
    net, x = keras.Sequential([counting := Counting()]), normal(8, 3)

    def of(column):
        return explain.saliency(net, x, lambda output: output[:, column], batch_size=4)

    assert_close(of(1), np.cos(x) * [0, 1, 0])
    assert 8 not in counting.sizes
    before = len(counting.sizes)
    assert_close(of(1), np.cos(x) * [0, 1, 0])
    assert len(counting.sizes) == before or keras.config.backend() == "torch"
    assert_close(of(2), np.cos(x) * [0, 0, 1])


def test_a_loader_gives_what_arrays_do_with_a_progress_bar(capsys):
    net, x, y = mlp(4, 2), normal(6, 3), np.array([0, 1, 1, 0, 1, 0])
    data = torch.utils.data.DataLoader(list(zip(x.astype("float64"), y, strict=True)), 3)
    options = {"target": y, "samples": 2, "seed": 0, "batch_size": 3}
    expected = explain.smoothgrad(net, x, **options)
    assert not capsys.readouterr().out
    assert_close(explain.smoothgrad(net, data, **options), expected)
    assert "2/2" in capsys.readouterr().out
    with pytest.raises(ValueError, match="one for each of the 6 rows"):
        explain.saliency(net, data, [0] * 7, verbose=0)

    model = kx.ExtGradModel(net)
    model.compile(loss=keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    assert_close(model.gradient_norms(data), model.gradient_norms(x, y))
    assert "2/2" in capsys.readouterr().out


@pytest.mark.parametrize("at", [None, "words"])
def test_a_full_batch_goes_along_its_line_as_a_few_rows_do(at):
    tokens, features = keras.Input((4,), dtype="int32"), keras.Input((2,))
    words = keras.layers.Embedding(9, 3, "random_normal", mask_zero=True, name="words")(tokens)
    both = keras.layers.concatenate([keras.layers.LSTM(3)(words), features])
    net = keras.Model([tokens, features], mlp(4, 2, inputs=5)(both))
    x = [np.array([[3, 1, 0, 0], [2, 8, 5, 7], [4, 0, 0, 0]]), normal(3, 2)]

    for steps in (8, 9):
        net.set_weights([1.5 * weight for weight in net.get_weights()])
        full, few = (
            explain.integrated_gradients(net, x, 1, [x[0][1], 0.5], steps, at, batch_size=size)
            for size in (3, 32)
        )
        assert_close(*(found if at else found[1] for found in (full, few)))
