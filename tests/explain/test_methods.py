import keras
import numpy as np
import pytest
import torch
from captum import attr
from keras import layers, ops

import keras_extgrad as kx
from keras_extgrad import explain
from tests.explain.twins import IMAGES, convnet, from_torch, reader, to_torch
from tests.oracles import array, assert_close, mlp, normal

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:captum")

CLASSES = [2, 0, 1, 1, 0]
TEXTS = {"tokens": np.array([[3, 1, 0, 0], [2, 8, 5, 7], [4, 0, 0, 0]]), "features": normal(3, 2)}
X = normal(4, 3)


def captum(method, twin, x, target):
    """What Captum gives for the method of that name."""
    x, target = to_torch(x), [int(one) for one in target]
    if method == "grad_cam":
        return attr.LayerGradCam(twin, twin[4]).attribute(x, target, relu_attributions=True)[:, 0]
    if method == "saliency":
        return from_torch(attr.Saliency(twin).attribute(x, target, abs=False))
    kind = attr.GuidedBackprop if method == "guided_backprop" else attr.IntegratedGradients
    return from_torch(kind(twin).attribute(x, target=target))


def assert_matches(found, expected, tolerance=1e-4):
    expected = expected.detach().numpy() if torch.is_tensor(expected) else expected
    assert isinstance(found, np.ndarray) and found.shape == expected.shape
    assert np.abs(found - expected).max() < tolerance * np.abs(expected).max()


def predicted(twin, x):
    return twin(to_torch(x)).argmax(1)


METHODS = pytest.mark.parametrize(
    "method", ["saliency", "integrated_gradients", "guided_backprop", "grad_cam"]
)


@pytest.fixture(scope="module")
def loaded(tmp_path_factory):
    net, twin = convnet()
    net.save(path := tmp_path_factory.mktemp("model") / "net.keras")
    return keras.saving.load_model(path), twin


@METHODS
def test_a_loaded_model_is_explained_as_by_captum_and_stays_as_it_was(method, loaded):
    (net, twin), run = loaded, getattr(explain, method)
    assert len(predicted(twin, IMAGES).unique()) > 1
    before = [array(variable).copy() for variable in net.variables]
    assert_matches(run(net, IMAGES), captum(method, twin, IMAGES, predicted(twin, IMAGES)))
    assert_matches(run(net, IMAGES, CLASSES), captum(method, twin, IMAGES, CLASSES))
    assert_matches(run(net, IMAGES, 1), captum(method, twin, IMAGES, [1] * 5))
    assert_close(net.variables, before, 0)
    assert not net.compiled


@METHODS
def test_a_softmax_that_is_exactly_one_hot_gives_the_map_of_the_logit(method, loaded):
    (net, twin), x = loaded, IMAGES * 1e4
    assert set(array(net(x)).ravel()) == {0, 1}
    assert_matches(getattr(explain, method)(net, x), captum(method, twin, x, predicted(twin, x)))


@pytest.mark.parametrize("ending", [layers.Softmax, lambda: layers.Activation("softmax")])
def test_a_softmax_layer_is_looked_behind_too(ending):
    net, twin = convnet(activation=None, ending=[ending()])
    assert_matches(
        explain.saliency(net, IMAGES, CLASSES), captum("saliency", twin, IMAGES, CLASSES)
    )


def test_a_single_sigmoid_unit_has_two_classes():
    net = mlp(1)
    net.layers[0].activation = keras.activations.sigmoid
    slope = np.tile(net.get_weights()[0].T, (4, 1))
    signs = np.sign(X @ slope[:1].T)
    assert set(signs.ravel()) == {-1, 1}
    assert_close(explain.saliency(net, X * 1e3, 1), slope)
    assert_close(explain.saliency(net, X * 1e3, 0), -slope)
    assert_close(explain.saliency(net, X * 1e3), signs * slope)


def test_a_function_chooses_among_several_outputs_and_is_read_anew_in_each_call():
    net, factors = mlp(2), [1.0]
    both = keras.Model(net.inputs[0], {"a": net.outputs[0], "b": ops.softmax(net.outputs[0])})
    kernel = net.get_weights()[0]
    share = array(ops.softmax(X @ kernel))[:, :1]

    def target(output):
        return factors[0] * output["a"][:, 1] + output["b"][:, 0]

    for factors[0] in (1.0, 3.0):
        expected = factors[0] * kernel[:, 1] + share * (1 - share) * (kernel[:, 0] - kernel[:, 1])
        assert_close(explain.saliency(both, X, target), expected)
    with pytest.raises(ValueError, match="Pass as `target` a function"):
        explain.saliency(both, X)
    with pytest.raises(ValueError, match=r"one score for each row.*shape \(\)"):
        explain.saliency(both, X, lambda output: ops.mean(output["a"]))


def test_mixed_precision_gives_the_same_maps_in_float32():
    keras.config.set_dtype_policy("mixed_float16")
    net, twin = convnet()
    for method in ("saliency", "grad_cam"):
        found = getattr(explain, method)(net, IMAGES, CLASSES)
        assert found.dtype == "float32"
        assert_matches(found, captum(method, twin, IMAGES, CLASSES), 0.02)


def test_penalties_of_two_dtypes_have_no_part_in_a_map():
    penalties = {"activity_regularizer": "l2", "kernel_regularizer": "l2"}
    net = keras.Sequential([layers.Dense(2, dtype="mixed_float16", **penalties)])
    found = explain.saliency(net, X, 1)
    assert_matches(found, np.tile(net.get_weights()[0][:, 1], (len(X), 1)), 1e-3)


def test_data_as_users_have_it_and_any_batch_size_give_the_same_result():
    pandas, net = pytest.importorskip("pandas"), mlp(4, 3)
    expected = explain.integrated_gradients(net, X, [0, 1, 2, 0])
    for x, size in ((X.astype("float64"), 3), (X.tolist(), 32), (pandas.DataFrame(X), 32)):
        target = np.float32([[0], [1], [2], [0]])
        assert_close(explain.integrated_gradients(net, x, target, batch_size=size), expected)


def test_a_baseline_is_a_number_a_row_or_a_batch(loaded):
    net, twin = loaded
    for baseline in (0.5, IMAGES[0] / 2, IMAGES[::-1] / 2):
        whole = to_torch(np.broadcast_to(np.float32(baseline), IMAGES.shape).copy())
        expected = attr.IntegratedGradients(twin).attribute(to_torch(IMAGES), whole, 2, n_steps=60)
        found = explain.integrated_gradients(net, IMAGES, 2, baseline, 60)
        assert_matches(found, from_torch(expected))
    with pytest.raises(ValueError, match=r"`baseline` has shape \(3,\).*\(5, 8, 8, 2\)"):
        explain.integrated_gradients(net, IMAGES, baseline=np.zeros(3))


def test_a_background_gives_the_mean_over_its_rows_and_takes_the_steps_that_it_needs(loaded):
    (net, twin), background = loaded, IMAGES[:2, ::-1] / 2
    each = [to_torch(np.tile(row, (5, 1, 1, 1))) for row in background]
    expected = sum(attr.IntegratedGradients(twin).attribute(to_torch(IMAGES), b, 2) for b in each)
    found = explain.integrated_gradients(net, IMAGES, 2, background=background)
    assert_matches(found, from_torch(expected) / 2)

    net, x = mlp(4, 2), X * 5
    found = explain.integrated_gradients(net, x, 0, steps=8, background=-x[:3])
    change = array(net(x))[:, 0] - array(net(-x[:3]))[:, 0].mean()
    np.testing.assert_allclose(found.sum(1), change, rtol=0.04)


def test_padded_tokens_are_explained_at_their_embedding_and_features_at_the_input():
    net, twin = reader()
    tokens, features = map(torch.tensor, TEXTS.values())
    options = {"target": [0, 2, 1], "additional_forward_args": (features, tokens > 0)}
    for baseline, start in ((None, 0), ({"tokens": 6, "features": 0}, 6)):
        expected = attr.LayerIntegratedGradients(twin, twin.embedding).attribute(
            tokens, start, **options
        )
        found = explain.integrated_gradients(net, TEXTS, [0, 2, 1], baseline, at="embedding")
        assert_matches(found, expected)

    of_features = attr.IntegratedGradients(lambda f, t: twin(t, f, t > 0))
    found = explain.integrated_gradients(net, TEXTS, 1)
    assert found["tokens"] is None
    assert_matches(found["features"], of_features.attribute(features, None, 1, tokens))


def test_tokens_without_a_site_are_refused_or_warned_of():
    def model(dtype):
        stack = [layers.Embedding(9, 3), layers.Flatten(), layers.Dense(2)]
        return keras.Sequential([keras.Input((4,), dtype=dtype), *stack])

    with pytest.raises(ValueError, match=r"integers.*`at`"):
        explain.integrated_gradients(model("int32"), TEXTS["tokens"])
    with pytest.warns(UserWarning, match=r"zero everywhere.*`at`"):
        explain.saliency(model("float32"), TEXTS["tokens"])


def test_integrated_gradients_warn_when_they_do_not_add_up():
    net = mlp(4, 2)
    with pytest.warns(
        UserWarning, match=r"add up to .* but its score changes by .* `steps` than 2"
    ):
        explain.integrated_gradients(net, X * 20, steps=2)
    found = explain.integrated_gradients(net, X * 20, 0, steps=400)
    assert_close(found.sum(1), array(net(X * 20))[:, 0], 1e-3)


def test_smoothgrad_is_the_mean_gradient_under_noise():
    # The mean of 3 (x + e)^2 over normal noise is 3 (x^2 + stddev^2).
    net = keras.Sequential([keras.Input((3,)), layers.Lambda(lambda x: ops.sum(x**3, 1))])
    options = {"samples": 4000, "batch_size": 16_000, "seed": 0}
    for stddev, spread in ((0.5, 0.5), (None, 0.15 * np.ptp(X, 1, keepdims=True))):
        found = explain.smoothgrad(net, X, stddev=stddev, **options)
        error = 6 * np.hypot(X, spread) * spread / 4000**0.5
        assert (np.abs(found - 3 * (X**2 + spread**2)) < 4 * error).all()


def test_smoothgrad_matches_captum_on_the_same_noisy_copies(loaded):
    # An attached hook shows which copies went in, and keeps the calls from being compiled.
    (net, twin), seen = loaded, []

    class Spy(kx.GradientHook):
        def on_activation(self, activation, ctx):
            seen.append(array(ops.stop_gradient(activation)))

    with kx.attach(net, Spy(at=kx.input_of("backbone"))):
        found = explain.smoothgrad(net, IMAGES, samples=3, stddev=3.0, seed=1)
    copies, classes = seen[-1], predicted(twin, IMAGES).repeat(3)
    assert (predicted(twin, copies) != classes).any()
    assert_matches(found, captum("saliency", twin, copies, classes).reshape(3, 5, 8, 8, 2).mean(0))
    assert_close(explain.smoothgrad(net, IMAGES, None, 3, 3.0, 1, batch_size=1), found, 1e-4)


def test_guided_backprop_finds_a_relu_that_is_distributed_over_time():
    stack = [layers.TimeDistributed(layers.Dense(5, "relu")), layers.Flatten(), layers.Dense(1)]
    net = keras.Sequential([keras.Input((1, 3)), *stack])
    first, _, last, _ = net.get_weights()
    expected = (np.maximum(last.T, 0) * (X @ first > 0)) @ first.T
    assert_close(explain.guided_backprop(net, X[:, None])[:, 0], expected)


def test_grad_cam_takes_a_site_inside_the_backbone_and_refuses_one_without_positions(loaded):
    net, twin = loaded
    expected = attr.LayerGradCam(twin, twin[1]).attribute(
        to_torch(IMAGES), 0, relu_attributions=True
    )
    assert_matches(explain.grad_cam(net, IMAGES, 0, at="first"), expected[:, 0])
    with pytest.raises(ValueError, match=r"spatial axes, but 'pooled' has shape \(5, 6\)"):
        explain.grad_cam(net, IMAGES, at="pooled")
    with pytest.raises(ValueError, match="spatial axes, but model 'net' has none"):
        explain.grad_cam(mlp(4, 2), X)
    first, second = explain.grad_cam(net, IMAGES, 0, at=layers.Conv2D)
    assert_matches(first, expected[:, 0])
    assert second.shape == (5, 4, 4)


def test_grad_cam_passes_over_sites_of_one_position_and_finds_the_channels():
    layout = {"data_format": "channels_first"}
    features = layers.Conv1D(3, 2, **layout)
    top = [
        layers.GlobalAveragePooling1D(keepdims=True, **layout),
        layers.Flatten(),
        layers.Dense(2),
    ]
    net = keras.Sequential([keras.Input((2, 6)), features, *top])
    x, weights = normal(4, 2, 6), net.get_weights()[-2][:, 1] / 5
    expected = np.maximum(np.einsum("c,bct->bt", weights, array(features(x))), 0)
    assert_close(explain.grad_cam(net, x, 1), expected)


@pytest.mark.parametrize(
    ("target", "message"),
    [
        (3, "has the class 3, but model 'net' has the classes 0 to 2"),
        (-1, "a class from 0.* but is -1"),
        ("cat", "but is 'cat'"),
        ([0, 1], r"each of the 5 rows.* but is \[0, 1\]"),
        (np.eye(3)[CLASSES], r"shape \(5, 3\).*argmax"),
    ],
)
def test_an_unknown_class_is_refused(target, message, loaded):
    with pytest.raises(ValueError, match=message):
        explain.saliency(loaded[0], IMAGES, target)


def test_probabilities_whose_logits_are_out_of_reach_are_warned_of():
    net = keras.Sequential([mlp(3), layers.Softmax(), layers.Reshape((1, 3))])
    with pytest.warns(UserWarning, match="look like probabilities"):
        explain.saliency(net, X)


class Doubling(kx.GradientHook):
    def on_activation(self, activation, ctx):
        return 2 * activation


class Subclassed(kx.ExtGradModel):
    def __init__(self, net, hooks):
        super().__init__(hooks=hooks)
        self.net = net

    def call(self, x):
        return self.net(x)


@pytest.mark.parametrize("kind", [lambda net, hooks: kx.ExtGradModel(net, hooks=hooks), Subclassed])
def test_of_a_models_own_hooks_only_those_act_that_change_the_prediction(kind):
    net = mlp(4, 2, activation=None)
    first, _, last, _ = net.get_weights()
    model = kind(net, [kx.Stop(at="d1"), Doubling(at="d1")])
    with kx.attach(net, kx.Reverse(at="d2")):
        assert_close(explain.saliency(model, X, 1), np.tile(2 * first @ last[:, 1], (4, 1)))
    assert len(model.hooks) == 2


def test_an_explained_model_trains_and_is_saved_as_before(tmp_path):
    net = mlp(4, 2)
    before = explain.saliency(net, X, 0)
    net.compile("sgd", "mse")
    net.fit(X, X[:, :2], verbose=0)
    net.save(tmp_path / "net.keras")
    after = explain.saliency(net, X, 0)
    assert np.abs(after - before).max() > 1e-3
    assert_close(after, explain.saliency(keras.saving.load_model(tmp_path / "net.keras"), X, 0))


@pytest.mark.parametrize(
    "name", ["MobileNetV2", "ResNet50", pytest.param("EfficientNetB0", marks=pytest.mark.long)]
)
@pytest.mark.long_on_jax
def test_grad_cam_of_an_application_is_its_class_activation_map(name):
    net = getattr(keras.applications, name)(weights=None, input_shape=(64, 64, 3), classes=4)
    pooling = [layer for layer in net.layers if "Pooling" in type(layer).__name__][-1]
    x = normal(2, 64, 64, 3) * 50
    features = array(keras.Model(net.input, pooling.input)(x))
    maps = features @ net.get_weights()[-2] / 4
    target = int(maps.max(axis=(0, 1, 2)).argmax())
    assert_matches(explain.grad_cam(net, x, target), np.maximum(maps[..., target], 0))
