import json
import subprocess
import sys

import keras
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from keras import layers, ops

import keras_extgrad as kx
from tests.oracles import array, assert_close, mlp, normal, stock_gradients

THREE = ["CPU:1", "CPU:2", "CPU:3"]
placed = pytest.mark.needs("logical-cpus")


def options_for(count):
    devices = [f"CPU:{(index + 1) % 4}" for index in range(count)]
    return pytest.mark.parametrize(
        "options",
        [
            pytest.param({"recompute": True}, id="recomputed"),
            pytest.param({"devices": devices}, id="placed", marks=placed),
        ],
    )


def gradients(net, x, y, loss="mse", hooks=()):
    model = kx.ExtGradModel(net, hooks=list(hooks))
    model.compile("sgd", loss, run_eagerly=True)
    return model.gradients(x, y)


def names(staged):
    return [[layer.name for layer in stage.layer.layers] for stage in staged.layers]


def residual():
    x = inputs = keras.Input((3,))
    for block in "ab":
        inner = layers.Dense(4, "tanh", name=f"{block}1")(x)
        x = layers.Add(name=f"{block}_sum")([x, layers.Dense(3, name=f"{block}2")(inner) * 2.0])
    return keras.Model(inputs, layers.Dense(2, name="head")(x))


X, Y = normal(4, 3), normal(4, 2, seed=1)


@options_for(3)
def test_a_residual_network_cut_inside_its_blocks_keeps_its_gradients(options):
    net = residual()
    staged = kx.partition(net, at=["a1", "b2"], **options)
    assert names(staged) == [["a1"], ["a2", "a_sum", "b1", "b2"], ["b_sum", "head"]]
    assert kx.ExtGradModel(staged).sites() == kx.ExtGradModel(net).sites()
    expected = stock_gradients(net, X, Y)
    assert_close(gradients(staged, X, Y).weights, expected, 1e-4)
    assert_close(stock_gradients(staged, X, Y), expected, 1e-4)


def check_mobilenet(alpha, **options):
    net = keras.applications.MobileNetV2((32, 32, 3), alpha, weights=None, classes=5)
    staged = kx.partition(net, at=4, **options)
    assert [name for stage in names(staged) for name in stage] == [x.name for x in net.layers[1:]]
    x, y, loss = normal(4, 32, 32, 3), np.arange(4), "sparse_categorical_crossentropy"
    ours, theirs = gradients(staged, x, y, loss), gradients(net, x, y, loss)
    scale = max(np.abs(array(gradient)).max() for gradient in theirs.weights)
    assert scale > 0
    assert_close(*([g / scale for g in found.weights] for found in (ours, theirs)), 1e-4)


@placed
def test_mobilenet_cut_in_four_keeps_its_gradients():
    check_mobilenet(0.35, devices=["CPU:0", *THREE], recompute=[True, False, True, False])


@pytest.mark.long_on_jax
def test_mobilenet_in_four_recomputed_stages_keeps_its_gradients():
    check_mobilenet(1.0, recompute=True)


@options_for(3)
def test_several_inputs_and_outputs_keep_their_names_and_masks(options):
    words, extra = keras.Input((5,), dtype="int32", name="words"), keras.Input((3,), name="extra")
    embedded = layers.Embedding(9, 4, mask_zero=True, name="embed")(words)
    tags = layers.Dense(3, "softmax", name="tags")(embedded)
    pooled = layers.GlobalAveragePooling1D(name="pool")(embedded)
    score = layers.Dense(1, "sigmoid", name="score")(layers.Concatenate()([pooled, extra]))
    net = keras.Model([words, extra], [tags, score])
    staged = kx.partition(net, at=["embed", "tags"], **options)
    x = {"words": np.array([[1, 2, 0, 0, 0], [3, 4, 5, 6, 0]], "int32"), "extra": normal(2, 3)}
    y = {"tags": np.array([[0, 1, 2, 2, 2], [1, 1, 0, 2, 0]]), "score": np.array([[0.0], [1.0]])}
    loss = {"tags": "sparse_categorical_crossentropy", "score": "binary_crossentropy"}
    expected = stock_gradients(net, x, y, loss)
    assert_close(stock_gradients(kx.ExtGradModel(staged), x, y, loss), expected, 1e-4)


@options_for(2)
def test_a_mask_that_attention_removes_is_there_again_for_recomputation(options):
    words = keras.Input((4,), dtype="int32")
    embedded = layers.Embedding(9, 4, mask_zero=True, name="embed")(words)
    attended = layers.MultiHeadAttention(1, 4, name="attend")(embedded, embedded)
    net = keras.Model(words, layers.GlobalAveragePooling1D()(attended + embedded))
    x, y = np.array([[1, 2, 0, 0], [3, 4, 5, 0]], "int32"), normal(2, 4)
    staged = kx.partition(net, at="embed", **options)
    assert_close(gradients(staged, x, y).weights, stock_gradients(net, x, y), 1e-4)


class Transposed(keras.Layer):
    """Uses the kernel of another layer."""

    def __init__(self, source, **kwargs):
        super().__init__(**kwargs)
        self.source = source

    def call(self, x):
        return ops.matmul(x, ops.transpose(self.source.kernel))

    def get_config(self):
        return {**super().get_config(), "source": keras.saving.serialize_keras_object(self.source)}

    @classmethod
    def from_config(cls, config):
        return cls(keras.saving.deserialize_keras_object(config.pop("source")), **config)


def tied():
    inputs, shared = keras.Input((3,)), layers.Dense(3, "tanh", name="shared")
    hidden = layers.Dense(3, name="middle")(shared(inputs))
    hidden = layers.Dense(3, name="late")(shared(hidden))
    return keras.Model(inputs, Transposed(shared)(hidden))


@options_for(3)
def test_tied_weights_get_the_summed_gradient_and_stay_tied_in_a_file(options, tmp_path):
    net = tied()
    staged = kx.partition(net, at=["middle", "late"], **options)
    staged.save(tmp_path / "tied.keras")
    loaded = keras.saving.load_model(tmp_path / "tied.keras", {"Transposed": Transposed})
    expected = stock_gradients(net, X, X)
    for model in (staged, loaded):
        assert_close(gradients(model, X, X).weights, expected, 1e-4)
        assert [(s.device, s.recompute) for s in model.layers] == [
            (device, "recompute" in options) for device in options.get("devices", [None] * 3)
        ]


@placed
def test_a_tied_weight_lives_with_its_first_stage():
    staged = kx.partition(tied(), at=["middle", "late"], devices=THREE)
    found = [staged.get_layer(name).kernel.value.device[-5:] for name in ("shared", "late")]
    assert found == ["CPU:1", "CPU:2"]


@st.composite
def graphs(draw):
    """For each layer its one or two sources and its hook's factor, and then the cuts."""
    count = draw(st.integers(3, 6))
    # Each layer reads the one before it or an earlier one; the output sums all of them.
    sources = [draw(st.lists(st.integers(0, i), min_size=1, max_size=2)) for i in range(count)]
    factors = [draw(st.sampled_from([None, None, 0.0, -1.0, 0.5, 3.0])) for _ in range(count)]
    named = st.sets(st.integers(0, count - 1), min_size=1, max_size=3).map(sorted)
    return (
        sources,
        factors,
        draw(named | st.integers(2, 3)),
        draw(st.randoms(use_true_random=False)),
    )


@settings(max_examples=12, deadline=None, derandomize=True, database=None)
@given(graphs())
def test_random_graphs_cuts_and_hooks_agree_with_pytorch(case):
    import torch

    sources, factors, cuts, random = case
    values = [keras.Input((3,))]
    for index, picks in enumerate(sources):
        joined = values[picks[0]] if len(picks) == 1 else values[picks[0]] * values[picks[1]]
        values.append(layers.Dense(3, "tanh", name=f"d{index}")(joined))
    net = keras.Model(values[0], layers.Add()(values[1:]))
    count = cuts if isinstance(cuts, int) else len(cuts) + 1
    can_place = keras.config.backend() == "tensorflow" and random.random() < 0.7
    staged = kx.partition(
        net,
        at=cuts if isinstance(cuts, int) else [f"d{index}" for index in cuts],
        devices=[random.choice([None, *THREE]) for _ in range(count)] if can_place else None,
        recompute=[random.random() < 0.6 for _ in range(count)],
    )
    hooks = [kx.Scale(f, at=f"d{index}") for index, f in enumerate(factors) if f is not None]
    found = gradients(staged, X, X, hooks=hooks)

    leaves = {id(w): torch.tensor(array(w), requires_grad=True) for w in net.weights}
    tensors = [torch.tensor(X, requires_grad=True)]
    for index, picks in enumerate(sources):
        joined = tensors[picks[0]] if len(picks) == 1 else tensors[picks[0]] * tensors[picks[1]]
        kernel, bias = (leaves[id(weight)] for weight in net.get_layer(f"d{index}").weights)
        tensors.append(torch.tanh(joined @ kernel + bias))
        if factors[index] is not None:
            tensors[-1].register_hook(lambda grad, factor=factors[index]: grad * factor)
    ((sum(tensors[1:]) - torch.tensor(X)) ** 2).mean().backward()
    expected = [leaf.grad.numpy() for leaf in (tensors[0], *leaves.values())]
    assert_close([found.inputs, *found.weights], expected, 1e-4)


def test_stages_are_balanced_by_arithmetic_and_not_by_layers_or_parameters():
    assert names(kx.partition(mlp(*[8] * 8, inputs=8), at=4)) == [
        [f"d{index}", f"d{index + 1}"] for index in (1, 3, 5, 7)
    ]
    convolutions = [layers.Conv2D(4, 3, padding="same", name=f"c{index}") for index in (1, 2)]
    rest = [layers.Flatten(name="flat"), layers.Dense(2, name="dense")]
    net = keras.Sequential([keras.Input((16, 16, 4)), *convolutions, *rest])
    assert names(kx.partition(net, at=2)) == [["c1"], ["c2", "flat", "dense"]]


def test_cuts_on_parallel_branches_and_at_taps_give_each_branch_a_stage():
    inputs = keras.Input((3,))
    left, right = layers.Dense(2, name="left"), layers.Dense(2, name="right")
    net = keras.Model(inputs, layers.Add(name="sum")([kx.tap(left(inputs), "t"), right(inputs)]))
    found = names(kx.partition(net, at=[right, "t"]))
    assert [stage[0] for stage in found] == ["right", "left", "sum"]


def test_without_devices_the_weights_are_shared_and_the_original_still_saves(tmp_path):
    net = mlp(4, 4, 2)
    staged = kx.partition(net, at=["d1"], recompute=True)
    assert list(map(id, staged.weights)) == list(map(id, net.weights))
    assert staged.get_layer("d2") is net.get_layer("d2")
    net.save(tmp_path / "net.keras")
    assert_close(keras.saving.load_model(tmp_path / "net.keras")(X), staged(X))


def swish_twice(x):
    return 2 * ops.silu(x)


class Block(keras.Layer):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.dense = layers.Dense(3)

    def build(self, shape):
        self.dense.build(shape)

    def call(self, x):
        return self.dense(x)


@placed
def test_with_devices_a_pretrained_model_is_copied_whole_and_written_back():
    normalize = layers.Normalization(name="normalize")
    normalize.adapt(3 * normal(32, 3) + 1)
    frozen = keras.Sequential([layers.Dense(3), layers.BatchNormalization()], name="frozen")
    middle = [Block(name="block"), layers.Lambda(lambda x: ops.sin(x)), layers.Dropout(0.5)]
    last = layers.Dense(2, swish_twice, kernel_regularizer="l2")
    net = keras.Sequential([keras.Input((3,)), normalize, frozen, *middle, last])
    frozen.trainable = False
    staged = kx.partition(net, at=["frozen", "block"], devices=THREE)
    assert kx.ExtGradModel(staged).sites() == kx.ExtGradModel(net).sites()
    assert_close(gradients(staged, X, Y).weights, gradients(net, X, Y).weights)

    before = net.get_weights()
    staged.compile("adam", "mse")
    staged.train_on_batch(X, Y)
    assert_close(net.get_weights(), before, 0)
    assert not np.allclose(net(X), staged(X))
    staged.copy_weights_to(net)
    assert_close(net(X), staged(X))
    with pytest.raises(ValueError, match="Pass the model that was partitioned"):
        staged.copy_weights_to(mlp(2))


def test_a_partitioned_model_can_be_a_layer_and_be_frozen():
    staged = kx.partition(mlp(4, 3), at=["d1"], recompute=True)
    outer = keras.Sequential([keras.Input((3,)), staged, layers.Dense(2, name="head")])
    assert kx.ExtGradModel(outer).sites() == ["net/d1", "net/d2", "net", "head"]
    whole = gradients(outer, X, Y).weights
    staged.trainable = False
    assert_close(gradients(outer, X, Y).weights, whole[-2:])


@options_for(3)
def test_the_summary_shows_each_stages_device_layers_and_parameters(options, capsys):
    kx.ExtGradModel(kx.partition(tied(), at=["middle", "late"], **options)).summary()
    lines = capsys.readouterr().out.splitlines()
    rows = [[cell.strip() for cell in line.split("│")[1:-1]] for line in lines if "stage_" in line]
    devices = options.get("devices", ["default"] * 3)
    recomputed = "yes" if "recompute" in options else "no"
    assert rows[:2] == [
        ["stage_1", devices[0], recomputed, "shared, middle", "24"],
        ["stage_2", devices[1], recomputed, "shared, late", "12"],
    ]
    assert lines[-1] == "Total params: 36"


LOAD = """
import json, sys, warnings
import keras, keras_extgrad, numpy as np
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always", UserWarning)
    model = keras.saving.load_model(sys.argv[1])
x = np.ones((2, 3), "float32")
model.run_eagerly = True
losses = [float(model.train_on_batch(x, x[:, :2])) for _ in range(2)]
print(json.dumps([[str(w.message) for w in caught if w.category is UserWarning], losses]))
"""


@placed
def test_a_file_with_three_devices_resumes_on_one_with_a_warning(tmp_path):
    staged = kx.partition(mlp(4, 4, 2), at=["d1", "d2"], devices=["CPU:0", "CPU:1", "CPU:2"])
    model = kx.ExtGradModel(staged, hooks=[kx.Scale(0.5, at="d1")], micro_batches=2)
    model.compile("adam", "mse", run_eagerly=True)
    model.train_on_batch(X, Y)
    model.save(tmp_path / "staged.keras")
    command = [sys.executable, "-c", LOAD, tmp_path / "staged.keras"]
    printed = subprocess.run(command, capture_output=True, check=True, text=True).stdout
    [warning], losses = json.loads(printed)
    assert "saved with CPU:1, CPU:2" in warning and "['CPU:0']" in warning
    x = np.ones((2, 3), "float32")
    model.reset_metrics()
    assert_close(losses, [model.train_on_batch(x, x[:, :2]) for _ in range(2)])


@placed
def test_the_export_of_a_partitioned_model_gives_the_same_outputs(tmp_path):
    import tensorflow as tf

    net = mlp(4, 4, 2)
    staged = kx.partition(net, at=3, devices=THREE, recompute=True)
    kx.ExtGradModel(staged).export(tmp_path / "served", verbose=False)
    loaded = tf.saved_model.load(tmp_path / "served")
    assert_close(loaded.serve(X), net(X))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"at": ["a3"]}, ValueError, "no layer 'a3'.*such as 'a2' or 'a1'"),
        ({"at": ["b1", "a1"]}, ValueError, "cannot be ordered: 'a1' is listed after 'b1'"),
        ({"at": ["a1", "a1"]}, ValueError, "cannot be ordered"),
        ({"at": ["head"]}, ValueError, "leaves no layer for the last stage"),
        ({"at": layers.Dense(1, name="a1")}, ValueError, "one of its own layers"),
        ({"at": 0}, ValueError, "`at=0`.* from 1 to 9"),
        ({"at": 10}, ValueError, "`at=10`.* from 1 to 9"),
        ({"at": []}, TypeError, "number of stages, or the layers"),
        ({"at": 2.5}, TypeError, "is 2.5"),
        ({"at": 3, "devices": ["CPU:0"]}, ValueError, r"3 stages, but `devices` is \['CPU:0'\]"),
        ({"at": 2, "devices": "CPU:0"}, ValueError, "Give a list of 2"),
        ({"at": 2, "devices": [0, 1]}, TypeError, "A device is a name"),
        ({"at": 2, "devices": [None, "TPU:7"]}, ValueError, "'TPU:7'"),
        ({"at": 2, "recompute": [True]}, ValueError, "2 stages, but `recompute`"),
        ({"at": 2, "recompute": "yes"}, TypeError, "True or False"),
    ],
)
def test_bad_arguments_are_refused(options, error, message):
    with pytest.raises(error, match=message):
        kx.partition(residual(), **options)


def test_models_without_a_place_to_cut_are_refused():
    class Subclassed(keras.Model):
        def call(self, x):
            return x

    nested = keras.Sequential([keras.Input((3,)), mlp(4, 4), layers.Dense(1)])
    for net, at, message in [
        (Subclassed(), 2, "subclassed.*`Stage`"),
        (kx.ExtGradModel(mlp(2, 2)), 2, r"Partition `model\.wrapped`"),
        (keras.Sequential([layers.Dense(1)]), 1, "Start it with a `keras.Input`"),
        (nested, "d1", "inside 'net', which stays whole"),
        (tied(), "shared", "calls that layer 2 times"),
    ]:
        with pytest.raises(ValueError, match=message):
            kx.partition(net, at)


@placed
def test_a_layer_that_cannot_be_copied_is_refused():
    class Untying(Transposed):
        @classmethod
        def from_config(cls, config):
            return cls(layers.Dense.from_config(config.pop("source")["config"]), **config)

        def build(self, shape):
            if not self.source.built:
                self.source.build(shape)

    class Configless(Transposed):
        get_config = keras.Layer.get_config

    for kind, message in [(Untying, "4 variables for its 2"), (Configless, "from its config")]:
        dense = layers.Dense(3)
        net = keras.Sequential([keras.Input((3,)), dense, kind(dense)])
        with pytest.raises(ValueError, match=message):
            kx.partition(net, at=2, devices=THREE[:2])
