"""A pretrained KerasHub transformer, against a plain `tf.GradientTape`."""

import keras
import numpy as np
import pytest

import keras_extgrad as kx
from tests.model.test_real_models import assert_near, tape_gradients
from tests.oracles import array

pytestmark = [pytest.mark.pretrained, pytest.mark.needs("graph")]

TOKENS = np.array([[101, 2023, 3185, 2003, 2307, 102], [101, 10634, 102, 0, 0, 0]], "int32")
X = {"token_ids": TOKENS, "padding_mask": (TOKENS != 0).astype("int32")}
LOSS = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
SITE = "transformer_layer_2"


@pytest.mark.parametrize("lora", [False, True], ids=["tied embeddings", "LoRA"])
def test_distilbert(lora):
    import keras_hub

    backbone = keras_hub.models.Backbone.from_preset("hf://distilbert/distilbert-base-uncased")
    if lora:
        backbone.enable_lora(2)
        for weight in backbone.trainable_weights:  # A factor of zero would hide the other's error.
            weight.assign(keras.random.normal(weight.shape, stddev=0.02, seed=0))

    class LanguageModel(keras.Model):
        def __init__(self, body):
            super().__init__()
            self.body = body

        def call(self, x, training=None):
            return backbone.token_embedding(self.body(x), reverse=True)

    both = keras.Model(backbone.input, [backbone.get_layer(SITE).output, backbone.output])

    def forward():
        inner, hidden = both(X)
        return inner, LOSS(TOKENS, backbone.token_embedding(hidden, reverse=True))

    weights = backbone.trainable_weights
    at_site, expected = tape_gradients(forward, weights, 0.25)
    for body in (backbone, kx.partition(backbone, at=3, recompute=True)):
        model = kx.ExtGradModel(LanguageModel(body), hooks=kx.Scale(0.25, at=SITE))
        model.compile("sgd", LOSS)
        found = model.gradients(X, TOKENS, at=SITE, training=False)
        by_weight = dict(zip(map(id, model.trainable_weights), found.weights, strict=True))
        assert_near([by_weight[id(weight)] for weight in weights], expected)
        assert_near([found.at[SITE]], [at_site])

    model = kx.ExtGradModel(LanguageModel(backbone), hooks=kx.Monitor(name="monitor"))
    model.compile(keras.optimizers.SGD(0.0), LOSS)
    logs = model.train_on_batch(X, TOKENS, return_dict=True)
    assert logs[f"monitor/{backbone.name}/{SITE}/norm"] > 0
    assert all(np.isfinite(array(value)) for value in logs.values())
