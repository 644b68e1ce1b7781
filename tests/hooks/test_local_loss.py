"""`LocalLoss` against the same heads in plain PyTorch."""

import keras
import numpy as np
import pytest
import torch
from keras import layers

import keras_extgrad as kx
from tests.hooks.training import assert_resumes, mirrored
from tests.oracles import array, assert_close, mlp, normal

IMAGES, LABELS = normal(8, 3, 3, 2), np.array([0, 1, 2, 1, 0, 2, 2, 1])
X, Y = normal(8, 3), normal(8, 2, seed=1)


@pytest.mark.parametrize(
    ("parts", "is_mirrored"),
    [
        (1, False),
        pytest.param(2, False, marks=pytest.mark.long_on_jax),
        pytest.param(1, True, marks=pytest.mark.needs("local-replicas")),
    ],
)
def test_default_heads_pool_and_train_as_in_pytorch(parts, is_mirrored):
    with mirrored(is_mirrored):
        body = [layers.Conv2D(4, 1, activation="tanh", name="a"), layers.Flatten()]
        body += [layers.Dense(5, "tanh", name="b"), layers.Dense(3, "softmax")]
        net = keras.Sequential([keras.Input(IMAGES.shape[1:]), *body])
        hook = kx.LocalLoss(at=["a", "b"], name="local")
        model = kx.ExtGradModel(net, hooks=hook, micro_batches=parts)
        model.compile(keras.optimizers.SGD(0.5), "sparse_categorical_crossentropy")
    before = model.evaluate(IMAGES, LABELS, verbose=0, return_dict=True)
    w = [torch.tensor(array(weight), requires_grad=True) for weight in model.trainable_weights]
    logs = model.fit(IMAGES, LABELS, shuffle=False, verbose=0).history

    a = (torch.tensor(IMAGES) @ w[0][0, 0] + w[1]).tanh()
    b = (a.detach().flatten(1) @ w[2] + w[3]).tanh()
    logits = a.mean((1, 2)) @ w[6] + w[7], b @ w[8] + w[9], b.detach() @ w[4] + w[5]
    losses = [torch.nn.functional.cross_entropy(z, torch.tensor(LABELS)) for z in logits]
    sum(losses).backward()
    assert_close(model.trainable_weights, [(v - 0.5 * v.grad).detach().numpy() for v in w], 1e-4)
    expected = [losses[0].item(), losses[1].item(), sum(losses).item()]
    keys = "local/a/loss", "local/b/loss", "loss"
    assert_close(
        [[logs[key][0] for key in keys], [before[key] for key in keys]], [expected] * 2, 1e-4
    )


def test_each_site_trains_a_copy_of_a_head_that_is_saved_but_predicts_nothing(tmp_path):
    head = keras.Sequential([layers.Dense(3), layers.BatchNormalization(), layers.Dense(2)])
    hook = kx.LocalLoss(["d1", "d2"], head, "mae")
    model = kx.ExtGradModel(mlp(4, 5, 2), hooks=hook)
    model.compile("adam", "mse")
    assert_resumes(model, [(X, Y)] * 4, tmp_path)
    assert [own.weights[0].shape for own in hook.heads] == [(4, 3), (5, 3)] and not head.built
    assert len(model.trainable_weights) == 6 + 2 * 6

    hook.on_activation = lambda *_: 1 / 0
    assert_close(model.predict_on_batch(X), model.wrapped(X))
    assert_close(kx.explain.saliency(model, X, 0), kx.explain.saliency(model.wrapped, X, 0))


def test_a_head_over_a_sequence_skips_the_padding():
    stack = [layers.Embedding(5, 3, mask_zero=True, name="words"), layers.GlobalAveragePooling1D()]
    net = keras.Sequential([keras.Input((3,), dtype="int32"), *stack, layers.Dense(2)])
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model = kx.ExtGradModel(net, hooks=kx.LocalLoss("words", loss=loss))
    tokens = np.array([[1, 2, 0], [3, 0, 0]])
    grads = model.gradients(tokens, LABELS[:2])
    table, _, _, kernel, _ = map(array, model.trainable_weights)
    pooled = np.stack([table[1:3].mean(0), table[3]])
    assert_close(grads.loss, loss(LABELS[:2], pooled @ kernel))


def test_a_model_without_one_loss_is_refused():
    with pytest.raises(ValueError, match=r"the model has 0\. Give the hook a `loss`"):
        kx.ExtGradModel(mlp(4, 2), hooks=kx.LocalLoss("d1")).gradients(X, Y)


@pytest.mark.once
@pytest.mark.parametrize("from_logits", [True, False])
def test_a_users_loss_gets_a_linear_head_only_if_it_takes_any_number(from_logits):
    def own(y, prediction):
        return keras.losses.sparse_categorical_crossentropy(y, prediction, from_logits)

    model = kx.ExtGradModel(mlp(4, 3), hooks=kx.LocalLoss("d1", loss=own))
    if from_logits:
        loss, head = model.gradients(X, LABELS).loss, model.hooks[0].heads[0]
        assert_close(loss, array(own(LABELS, head(model.wrapped.get_layer("d1")(X)))).mean())
    else:
        with pytest.raises(ValueError, match=r"is linear, but the loss .* Give a `head`"):
            model.gradients(X, LABELS)
