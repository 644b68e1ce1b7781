"""Small KerasHub tasks with random weights, against their own `fit`, `predict` and `generate`."""

import keras
import numpy as np
import pytest
from keras import ops

import keras_extgrad as kx
from tests.oracles import array, assert_close, seeded

pytestmark = pytest.mark.hub

IMAGES = np.random.default_rng(0).integers(0, 256, (6, 12, 12, 3)).astype("uint8")
LABELS = np.array([0, 1, 2, 1, 0, 2])
TEXTS = ["a b", "c a b b", "b", "a c", "c c a", "b a"]
LOSS = keras.losses.SparseCategoricalCrossentropy(from_logits=True)


@pytest.fixture(scope="module")
def hub():
    import keras_hub

    return keras_hub


def classifier(hub):
    convert = hub.layers.ViTImageConverter(image_size=(8, 8), scale=2 / 255, offset=-1.0)
    backbone = hub.models.ViTBackbone((8, 8, 3), 4, 1, 2, 8, 8)
    return hub.models.ViTImageClassifier(
        backbone, 3, preprocessor=hub.models.ViTImageClassifierPreprocessor(convert)
    )


def language_model(hub, dropout=0.0):
    words = ["!", "<|endoftext|>", "a", "b", "c", "Ġ", "Ġa", "Ġb", "Ġc"]
    tokenizer = hub.models.GPT2Tokenizer(
        {word: index for index, word in enumerate(words)}, ["Ġ a", "Ġ b", "Ġ c"]
    )
    backbone = hub.models.GPT2Backbone(len(words), 1, 2, 8, 8, dropout, 8)
    preprocessor = hub.models.GPT2CausalLMPreprocessor(tokenizer, sequence_length=6)
    return hub.models.GPT2CausalLM(backbone, preprocessor)


def test_the_wrapper_takes_raw_text_and_with_recomputation_trains_as_the_task_does(hub):
    import tensorflow as tf

    task, other = (seeded(language_model, hub, 0.3) for _ in range(2))
    model = kx.ExtGradModel(other, hooks=kx.Recompute(at="transformer_layer_*"))
    found, quiet = [], {"verbose": 0, "shuffle": False}
    for one in (task, model):
        one.compile(keras.optimizers.SGD(0.5), LOSS, weighted_metrics=[])
        history = one.fit(TEXTS, batch_size=3, validation_data=(TEXTS[:3],), **quiet).history
        losses = history["loss"], history["val_loss"], one.test_on_batch(TEXTS[3:])
        data = tf.data.Dataset.from_tensor_slices(TEXTS).batch(3)
        found.append((losses, one.evaluate(data, verbose=0), one.predict(TEXTS, verbose=0)))
    assert_close(found[1], found[0], 1e-4)
    assert_close(model.gradients(TEXTS[3:], training=False).loss, found[0][0][2], 1e-4)


def test_raw_images_are_explained_as_the_task_predicts_them(hub):
    task = classifier(hub)
    scores, blank = (task.predict(x * IMAGES, verbose=0) for x in (1.0, 0.8))
    rows = np.arange(6), task.predict(IMAGES, verbose=0).argmax(1)
    found = kx.explain.integrated_gradients(
        task, IMAGES, baseline=0.8 * IMAGES, steps=24, batch_size=6
    )
    assert found.shape == IMAGES.shape
    np.testing.assert_allclose(found.sum((1, 2, 3)), (scores - blank)[rows], rtol=0.02, atol=0.01)
    heat = kx.explain.grad_cam(task, IMAGES, batch_size=6)
    assert heat.shape == (6, 2, 2) and heat.any()
    assert_close(kx.explain.grad_cam(task, IMAGES[:2]), heat[:2], 1e-3)

    model, x = kx.ExtGradModel(task), IMAGES.astype("float32")
    grads = model.gradients(x, LABELS, training=False, loss=LOSS)
    assert_close(grads.loss, LOSS(LABELS, scores), 1e-4)
    step = 0.5 * np.sign(array(grads.inputs))
    up, down = (LOSS(LABELS, task.predict(x + s, verbose=0)) for s in (step, -step))
    assert_close((up - down) / 2, ops.sum(grads.inputs * step), 0.02)
    each = model.predict_gradients(x, LABELS, loss=LOSS, verbose=0).inputs
    assert_close(each, 6 * grads.inputs, 1e-4)


def test_raw_text_is_explained_at_the_tied_embedding(hub):
    task = language_model(hub)
    words = task.backbone.token_embedding
    words.set_weights([np.random.default_rng(0).normal(0.3, 0.1, (9, 8)) * np.arange(8)])
    found = kx.explain.integrated_gradients(task, TEXTS[:2], lambda out: out[:, 2, 3], at=words)
    tokens = task.preprocessor(TEXTS[:2])[0]
    change = task(tokens) - task({**tokens, "token_ids": 0 * tokens["token_ids"]})
    np.testing.assert_allclose(found.sum((1, 2)), array(change)[:, 2, 3], rtol=0.01)


class Steer(kx.GradientHook):
    def on_activation(self, activation, ctx):
        return -activation


def test_generate_follows_attach_and_remove_and_recomputation_leaves_it_alone(hub):
    task = language_model(hub)
    task.compile(sampler="greedy")

    def generate():
        return task.generate(["a b", "c"], stop_token_ids=None)

    plain = generate()
    with kx.attach(task, kx.Recompute(at="transformer_layer_*")):
        assert generate() == plain
    with kx.attach(task, Steer(at="layer_norm")):
        steered = generate()
    assert generate() == plain != steered
    norm = task.backbone.layer_norm
    norm.set_weights([-weight for weight in norm.get_weights()])
    assert generate() == steered


def test_private_lora_from_raw_text_is_that_from_tokens(hub):
    def trained(is_raw):
        task = seeded(language_model, hub)
        task.backbone.enable_lora(2)
        data = (TEXTS,) if is_raw else keras.tree.map_structure(array, task.preprocessor(TEXTS))
        task.preprocessor = task.preprocessor if is_raw else None
        dp = kx.DPSGD(1.0, 1.0, delta=1e-3, seed=0)
        model = kx.ExtGradModel(task, hooks=dp)
        model.compile("sgd", LOSS)
        model.fit(dp.batches(*data, batch_size=6), verbose=0)
        return model.trainable_weights, dp.epsilon(accountant="rdp")

    assert_close(trained(True), trained(False))
