"""Where the operations of a step really run, as TensorFlow's executor reports it."""

import collections
import contextlib
import functools
import re

import keras
import numpy as np
import pytest
from keras import layers

import keras_extgrad as kx
from tests.fuzz.races import functions_run_by
from tests.oracles import assert_close, mlp, normal, stock_gradients
from tests.support import OLD_TENSORFLOW

pytestmark = pytest.mark.needs("logical-cpus")

DEVICES = ["CPU:1", "CPU:2", "CPU:3"]
X, Y = normal(4, 10), np.zeros((4, 1), "float32")


def linear():
    return mlp(5, 2, 1, inputs=10, activation=None)


def staged(**options):
    return kx.partition(linear(), at=["d1", "d2"], devices=DEVICES, **options)


def executed(step):
    """The nodes of the optimised graphs that `step` runs, each on its final device."""
    functions = functions_run_by(step)
    return [node for found in functions for graph in found.partition_graphs for node in graph.node]


@contextlib.contextmanager
def eager_matmuls():
    """Yields a list of the device and the shape of each product that is computed inside."""
    from tensorflow.python.framework import op_callbacks

    found = []

    def note(kind, inputs, attrs, outputs, op_name=None, graph=None):
        if kind == "MatMul" and hasattr(outputs[0], "numpy"):
            found.append((outputs[0].device[-5:], tuple(outputs[0].shape)))

    op_callbacks.add_op_callback(note)
    try:
        yield found
    finally:
        op_callbacks.remove_op_callback(note)


def count(nodes, kind):
    return collections.Counter(node.device[-5:] for node in nodes if kind in node.op)


def test_eagerly_the_backward_pass_walks_the_devices_in_reverse():
    model = kx.ExtGradModel(staged())
    model.compile("sgd", "mse", run_eagerly=True)
    with eager_matmuls() as products:
        found = model.gradients(X, Y)
    assert_close(found.weights, stock_gradients(linear(), X, Y), 1e-4)
    forward = [("CPU:1", (4, 5)), ("CPU:2", (4, 2)), ("CPU:3", (4, 1))]
    backward = [("CPU:3", (4, 2)), ("CPU:3", (2, 1)), ("CPU:2", (4, 5)), ("CPU:2", (5, 2))]
    assert products == [*forward, *backward, ("CPU:1", (4, 10)), ("CPU:1", (10, 5))]


@pytest.mark.parametrize("parts", [0, 1, 2], ids=["stock fit", "whole", "micro-batches"])
def test_in_a_graph_both_passes_and_the_update_stay_on_each_stages_device(parts):
    model = kx.ExtGradModel(staged(), micro_batches=parts) if parts else staged()
    stock = linear()
    for each in (model, stock):
        each.compile("adamw", "mse")
    stock.train_on_batch(X, Y)
    nodes = executed(lambda: model.train_on_batch(X, Y))
    assert_close(model.optimizer.variables, stock.optimizer.variables, 1e-4)
    assert_close(model.get_weights(), stock.get_weights())

    homes = [device for device in DEVICES for _ in range(2)]
    assert [weight.value.device[-5:] for weight in model.weights] == homes
    assert [slot.value.device[-5:] for slot in model.optimizer.variables[2::2]] == homes
    backward = [node for node in nodes if "gradient_tape" in node.name and "MatMul" in node.op]
    assert len(backward) == 5 * max(parts, 1)
    for node in backward:
        assert re.search(rf"/d{node.device[-1]}(_\d+)?/", node.name)
    assert set(count(nodes, "Sqrt")) == set(DEVICES)
    # Three activations and two of their gradients leave a stage, and no weight or its gradient.
    sent = [n for n in nodes if n.op == "_Send" and n.device[-5:] in DEVICES]
    assert len([n for n in sent if "/ctrl/" not in n.input[0]]) == 5 * max(parts, 1)


def test_the_compiled_backward_pass_of_an_open_run_stays_on_the_devices():
    run = kx.ExtGradModel(staged()).record(X)
    nodes = executed(lambda: run.backward(np.ones((4, 1), "float32")))
    assert count(nodes, "MatMul") == dict.fromkeys(DEVICES, 2)


def test_compiled_calls_leave_each_weights_gradient_on_its_stages_device():
    model = kx.ExtGradModel(staged())
    model.compile("sgd", "mse")
    run = model.record(X, Y)
    for found in (model.gradients(X, Y), run.backward(keep=True)):
        assert [g.device[-5:] for g in found.weights] == list(np.repeat(DEVICES, 2))
    # What the forward pass has kept has stayed there too: only three gradients arrive.
    nodes = executed(run.backward)
    received = [n for n in nodes if n.op == "_Recv" and n.device[-5:] in DEVICES]
    assert len([n for n in received if "/ctrl/" not in n.attr["tensor_name"].s.decode()]) <= 4


def test_the_optimised_graph_keeps_the_recomputation_apart_from_the_first_pass():
    products = {}
    for recompute in (False, True):
        model = kx.ExtGradModel(kx.partition(mlp(5, 5, 1, inputs=10), 3, DEVICES, recompute))
        model.compile("sgd", "mse")
        products[recompute] = count(executed(lambda m=model: m.train_on_batch(X, Y)), "MatMul")
    # Each stage's product runs again, and one more product sketches the result of either pass.
    assert products[True] - products[False] == dict.fromkeys(DEVICES, 3)


@pytest.mark.parametrize("kind", ["stage", "run"])
def test_no_reading_of_a_weight_for_the_recomputation_races_with_its_update(kind):
    class Recording(kx.ExtGradModel):
        def fit_step(self, x, y, sample_weight):
            run = self.record(x, recompute=True)
            self.apply_gradients(run.backward(run.output - y))
            return {"rows": keras.ops.ones(())}

    block = keras.Sequential([layers.Dense(6), layers.Dropout(0.5), layers.BatchNormalization()])
    middle = kx.Stage(block, recompute=True) if kind == "stage" else block
    net = keras.Sequential([keras.Input((10,)), layers.Dense(4), middle, layers.Dense(1)])
    model = net if kind == "stage" else Recording(net)
    model.compile("sgd", "mse")
    nodes = {node.name: node for node in executed(lambda: model.train_on_batch(X, Y))}

    @functools.cache
    def before(name):
        parents = {each.lstrip("^").partition(":")[0] for each in nodes[name].input}
        return parents.union(*map(before, parents))

    updates = {n.input[0]: n.name for n in nodes.values() if n.op == "AssignSubVariableOp"}
    reads = [n for n in nodes.values() if n.op == "ReadVariableOp" and n.input[0] in updates]
    assert len(reads) >= len(updates) == 8
    assert [read.name for read in reads if read.name not in before(updates[read.input[0]])] == []


@pytest.mark.skipif(OLD_TENSORFLOW, reason="docs/backends.md: XLA merges the two.")
def test_xla_keeps_the_recomputation_apart_from_the_first_pass():
    import tensorflow as tf

    def products(recompute):
        model = kx.ExtGradModel(kx.partition(mlp(5, 6, 7, inputs=10), 3, recompute=recompute))
        model.compile("sgd", "mse")
        step = tf.function(lambda x: model.gradients(x, x[:, :7]).weights, jit_compile=True)
        return step.experimental_get_compiler_ir(tf.constant(X))("optimized_hlo").count(" dot(")

    assert products(True) == products(False) + 2


def waits_for_a_backward_pass(net):
    """How many forward products of a step in two micro-batches depend on a backward one."""
    import tensorflow as tf

    model = kx.ExtGradModel(net, micro_batches=2)
    model.compile("sgd", "mse")
    graph = tf.function(model.train_step).get_concrete_function((X, Y)).graph
    late = set()
    for op in graph.get_operations():
        earlier = [*(tensor.op for tensor in op.inputs), *op.control_inputs]
        if any(each in late or "gradient_tape" in each.name for each in earlier):
            late.add(op)
    return sum(op.type == "MatMul" and "gradient_tape" not in op.name for op in late)


def test_micro_batches_overlap_across_devices_and_queue_on_one():
    assert waits_for_a_backward_pass(staged()) == 0
    assert waits_for_a_backward_pass(linear()) == 3


class Lazy(keras.Layer):
    """Leaves its sublayer to be built by the first call."""

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.dense = layers.Dense(3)

    def build(self, shape):
        pass

    def compute_output_shape(self, shape):
        return (*shape[:-1], 3)

    def call(self, x):
        return self.dense(x)


def test_weights_are_made_on_the_device_in_every_form_of_model(tmp_path):
    class Subclassed(kx.ExtGradModel):
        def __init__(self):
            super().__init__(hooks=[kx.Scale(0.5, at="inner")])
            self.before = layers.Dense(3)
            self.first = kx.Stage(keras.Sequential([layers.Dense(3, name="inner")]), "cpu:1")
            self.second = kx.Stage(Lazy(), "/device:CPU:2")

        def call(self, x):
            return self.second(self.first(self.before(x)))

    def stack():
        return [layers.Dense(3), kx.Stage(layers.Dense(3), "CPU:1"), kx.Stage(Lazy(), "CPU:2")]

    x = inputs = keras.Input((10,))
    for layer in stack():
        x = layer(x)
    keras.Model(inputs, x).save(tmp_path / "net.keras")
    loaded = keras.saving.load_model(tmp_path / "net.keras", {"Lazy": Lazy})
    nets = [keras.Sequential(stack()), keras.Model(inputs, x), loaded]
    for model in (Subclassed(), *map(kx.ExtGradModel, nets)):
        model.compile("sgd", "mse", run_eagerly=True)
        model.train_on_batch(X, X[:, :3])
        assert [weight.value.device[-1] for weight in model.weights] == list("001122")


def test_a_layer_in_two_stages_lives_with_the_first_and_gets_both_gradients():
    shared = layers.Dense(10, "tanh")
    stages = [kx.Stage(shared, "CPU:1"), kx.Stage(shared, "CPU:2", recompute=True)]
    inputs = keras.Input((10,))
    net, plain = (keras.Model(inputs, b(a(inputs))) for a, b in (stages, (shared, shared)))
    assert shared.kernel.value.device.endswith("CPU:1")
    assert_close(stock_gradients(net, X, X), stock_gradients(plain, X, X), 1e-4)


def test_an_unknown_device_is_refused_with_a_list_of_those_present():
    with pytest.raises(
        ValueError, match=r"no device 'GPU:7'.*\['CPU:0', 'CPU:1', 'CPU:2', 'CPU:3'"
    ):
        kx.Stage(layers.Dense(1), "GPU:7")


def test_a_layer_built_on_another_device_is_refused():
    with pytest.raises(ValueError, match=r"on CPU:1, .*d1/kernel' is already built on CPU:0"):
        kx.Stage(linear(), "CPU:1")


def test_xla_is_refused_and_never_chosen_for_stages_with_devices():
    import tensorflow as tf

    model = kx.ExtGradModel(staged())
    with pytest.raises(ValueError, match="XLA compiles a step for one device"):
        model.compile("sgd", "mse", jit_compile=True)
    with pytest.raises(ValueError, match="XLA compiles a whole function for one device"):
        tf.function(model.wrapped, jit_compile=True)(X)
    with pytest.warns(UserWarning, match="doesn't support `jit_compile=True`"):
        model.wrapped.compile("sgd", "mse", jit_compile=True)
    assert model.wrapped.jit_compile is False


def test_devices_under_a_strategy_are_refused():
    import tensorflow as tf

    with tf.distribute.OneDeviceStrategy("CPU:0").scope():
        for make in (staged, lambda: kx.Stage(layers.Dense(1), "CPU:1")):
            with pytest.raises(ValueError, match="strategy places every replica itself"):
                make()
