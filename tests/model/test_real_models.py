"""Models as their authors wrote them, against a plain `tf.GradientTape`."""

import keras
import numpy as np
import pytest
from keras import layers

import keras_extgrad as kx
from tests.oracles import ScaleGradient, array, assert_close, mlp, normal, stock_gradients


def assert_near(found, expected, tolerance=2e-3):
    """Each gradient agrees relative to its own size, unless it is only rounding noise."""
    largest = max(np.abs(array(gradient)).max() for gradient in expected)
    assert largest > 0
    for a, b in zip(found, expected, strict=True):
        a, b = array(a), array(b)
        assert np.abs(a - b).max() <= tolerance * max(np.abs(b).max(), 1e-4 * largest)


def tape_gradients(forward, weights, factor):
    """`forward()` gives an inner tensor and a loss. The gradient of the former is scaled."""
    import tensorflow as tf

    weights = [weight.value for weight in weights]
    with tf.GradientTape(persistent=True) as tape:
        inner, loss = forward()
    at_inner, *plain = tape.gradient(loss, [inner, *weights])
    through = tape.gradient(inner, weights, at_inner, unconnected_gradients="zero")
    pairs = zip(plain, through, strict=True)
    return factor * at_inner, [array(g) + (factor - 1) * array(part) for g, part in pairs]


@pytest.mark.needs("graph")
@pytest.mark.parametrize("nested", [False, True], ids=["whole", "partly frozen backbone"])
@pytest.mark.parametrize(
    ("name", "site", "last_frozen"),
    [
        ("ResNet50", "conv4_block2_2_relu", "conv3_block4_out"),
        pytest.param(
            "EfficientNetB0", "block5b_activation", "block4a_project_bn", marks=pytest.mark.long
        ),
        pytest.param(
            "ConvNeXtTiny",
            "convnext_tiny_stage_2_block_1_gelu",
            "convnext_tiny_downsampling_block_0",
            marks=pytest.mark.long,
        ),
    ],
)
def test_applications(name, site, last_frozen, nested):
    options = {"weights": None, "include_top": False, "pooling": "avg"}
    backbone = getattr(keras.applications, name)(input_shape=(32, 32, 3), **options)
    x = 100 * np.abs(normal(2, 32, 32, 3))
    head = layers.Dense(2)
    if nested:
        for layer in backbone.layers[: backbone.layers.index(backbone.get_layer(last_frozen))]:
            layer.trainable = False
        inputs = keras.Input((32, 32, 3))
        net = keras.Model(inputs, head(backbone(inputs)))
    else:
        net = keras.Model(backbone.input, head(backbone.output))
    y = normal(2, 2)
    both = keras.Model(backbone.input, [backbone.get_layer(site).output, backbone.output])

    def forward():
        inner, features = both(x)
        return inner, keras.losses.MeanSquaredError()(y, head(features))

    at_site, expected = tape_gradients(forward, net.trainable_weights, 0.25)
    variants = [net, kx.partition(net, at=2 if nested else 4, recompute=True)]
    for variant in variants:
        model = kx.ExtGradModel(variant, hooks=kx.Scale(0.25, at=site))
        model.compile("sgd", "mse", run_eagerly=True)
        found = model.gradients(x, y, at=site, training=False)
        by_weight = dict(zip(map(id, model.trainable_weights), found.weights, strict=True))
        assert_near([by_weight[id(weight)] for weight in net.trainable_weights], expected)
        assert_near([found.at[site]], [at_site])

    model = kx.ExtGradModel(net, hooks=kx.Monitor(name="monitor"))
    model.compile("sgd", "mse", run_eagerly=True)
    [path] = [path for path in model.sites() if path.endswith(site)]
    assert model.train_on_batch(x, y, return_dict=True)[f"monitor/{path}/norm"] > 0


def sequences(mark):
    keras.utils.set_random_seed(0)
    tokens = keras.Input((4,), dtype="int32")
    x = layers.Embedding(5, 4, mask_zero=True)(tokens)
    x = mark("both", layers.Bidirectional(layers.LSTM(2, return_sequences=True), name="both")(x))
    x = mark("each", layers.TimeDistributed(layers.Dense(4, name="inner"), name="each")(x))
    attention = layers.MultiHeadAttention(2, 2, name="attention")
    x = mark("attention", attention(query=mark("query", x), value=x))
    return keras.Model(tokens, layers.Dense(2)(x))


TOKENS = np.array([[1, 2, 2, 0], [3, 1, 0, 0], [4, 4, 4, 1]], "int32")


def test_hooks_around_recurrent_wrapped_and_attention_layers():
    factors = {"both": 2.0, "each": -0.5, "query": 4.0, "attention": 0.25}
    y = normal(3, 4, 2)
    oracle = sequences(lambda name, tensor: ScaleGradient(factors[name])(tensor))
    hooks = [
        kx.Scale(factor, at=kx.input_of("attention") if name == "query" else name)
        for name, factor in factors.items()
    ]
    model = kx.ExtGradModel(sequences(lambda name, tensor: tensor), hooks=[*hooks, kx.Monitor()])
    assert_near(stock_gradients(model, TOKENS, y), stock_gradients(oracle, TOKENS, y))


def test_sites_inside_composite_layers_work():
    model = kx.ExtGradModel(sequences(lambda name, tensor: tensor))
    model.compile("sgd", "mse", run_eagerly=True)
    forward = model.get_layer("both").forward_layer
    found = model.gradients(TOKENS, normal(3, 4, 2), at=["both", forward, "attention/value"])
    assert_close(found.at[forward], found.at["both"][..., :2])
    assert np.any(array(found.at["attention/value"]) != 0)
    model.hooks = kx.Stop(at="inner")
    assert not array(model.gradients(TOKENS, normal(3, 4, 2)).of(forward.cell.kernel)).any()


def test_a_wrapped_models_own_step_is_said_not_to_be_carried_over():
    class Custom(keras.Sequential):
        def train_step(self, *args):
            raise AssertionError

    with pytest.warns(UserWarning, match=r"its own train_step.*`kx.attach") as caught:
        kx.ExtGradModel(Custom([layers.Dense(1)]))
    assert caught[0].filename == __file__


@pytest.mark.filterwarnings("error::UserWarning")
def test_an_unbuilt_network_is_built_through_its_wrapper_without_a_warning():
    class Subclassed(keras.Model):
        def __init__(self):
            super().__init__()
            self.dense = layers.Dense(2)

        def call(self, x):
            return self.dense(x)

    stack, subclassed = map(kx.ExtGradModel, (keras.Sequential([layers.Dense(2)]), Subclassed()))
    stack.build((None, 3))
    subclassed.record(normal(2, 3))
    assert stack.count_params() == subclassed.count_params() == 8


def test_a_model_compiled_before_it_was_wrapped_is_said_to_need_compiling():
    (net := mlp(2)).compile("sgd", "mse")
    with pytest.raises(ValueError, match=r"not carried over\. Call `compile` on the wrapper"):
        kx.ExtGradModel(net).fit(normal(2, 3), normal(2, 2))
