"""Which of the layers and weights in a hook train."""

from pathlib import Path

import keras
import numpy as np
import pytest
from keras import layers, ops

import keras_extgrad as kx
from tests.learners import Head, Remember, model_with_both
from tests.oracles import after_steps, array, assert_close, mlp, normal

X, Y = normal(8, 3), normal(8, 1, seed=1)
STORED = Path(__file__).parents[1] / "stored"


def ones(**options):
    return layers.Dense(1, kernel_initializer="ones", **options)


class Late(Head):
    """Its head is built by its first call."""

    def __init__(self, regularizer=None, **kwargs):
        super().__init__(**kwargs)
        self.head = ones(kernel_regularizer=regularizer)

    def build(self, shapes):
        pass


class Early(Late):
    def __init__(self, **kwargs):
        Head.__init__(self, **kwargs)
        self.head = keras.Sequential([keras.Input((4,)), ones()])


class Bare(Head):
    def build(self, shapes):
        self.kernel = self.add_weight((4, 1), "ones", trainable=True)
        self.bias = self.add_weight((1,), "zeros", trainable=True)
        self.state = self.add_weight((), "ones")

    def head(self, x):
        return self.state * ops.matmul(x, self.kernel) + self.bias


def with_second_head(regularizer=None, **mode):
    """The weights of a stock model that has the hook's head as an output, after two steps."""
    net, head = mlp(4, 1), ones(kernel_regularizer=regularizer)
    twin = keras.Model(net.inputs, [net.outputs[0], head(net.layers[0].output)])
    after_steps(
        twin, [X], [Y, Y], loss=["mse", "mse"], optimizer=keras.optimizers.Adam(0.1), **mode
    )
    return net.weights + head.weights


def trained(model, **mode):
    after_steps(model, X, Y, optimizer=keras.optimizers.Adam(0.1), **mode)
    return model.trainable_weights


@pytest.mark.parametrize("kind", [Head, Late, Early, Bare])
def test_what_a_hook_makes_trains_by_the_loss_that_it_adds(kind):
    assert_close(trained(kx.ExtGradModel(mlp(4, 1), hooks=kind(at="d1"))), with_second_head())


def test_it_does_with_a_regulariser_in_a_recomputed_stage_and_micro_batches(mode):
    net = kx.partition(mlp(4, 1), at=["d1"], recompute=True)
    model = kx.ExtGradModel(net, hooks=Late("l2", at="d1"), micro_batches=2)
    assert_close(trained(model, **mode), with_second_head("l2"), 1e-4)


@pytest.mark.parametrize("pick", [lambda net: net.layers[0], lambda net: net.weights, lambda n: n])
def test_what_a_hook_refers_to_stays_the_models_also_in_a_file(pick, tmp_path):
    net, twin = mlp(4, 1), mlp(4, 1)
    model = kx.ExtGradModel(net, hooks=Remember(pick(net)))
    assert_close(trained(model), trained(twin))
    assert len(model.weights) == len(twin.weights)
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    held, own = (keras.tree.flatten(v) for v in (loaded.hooks[0].held, pick(loaded.wrapped)))
    assert list(map(id, held)) == list(map(id, own))
    for each in (loaded, twin):
        each.train_on_batch(X, Y)
    assert_close(loaded.weights, twin.weights)


@keras.saving.register_keras_serializable("tests")
class Own(kx.ExtGradModel):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.body, self.top = layers.Dense(4), layers.Dense(1)
        self.hooks = Remember(self.body)

    def call(self, x):
        return self.top(self.body(x))


def test_a_subclass_that_gives_its_hook_a_layer_loads_with_that_layer(tmp_path):
    trained(model := Own())
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert loaded.hooks[0].held is loaded.body
    assert_close(
        loaded.optimizer.variables + loaded.weights, model.optimizer.variables + model.weights
    )


class Distil(kx.GradientHook):
    def __init__(self, teacher=None, **kwargs):
        super().__init__(**kwargs)
        self.teacher = teacher

    def on_activation(self, activation, ctx):
        self.add_loss(ops.mean(ops.square(self.teacher(ctx.x) - activation)))


@pytest.mark.parametrize("as_argument", [True, False])
def test_a_teacher_does_not_train_with_the_student_and_still_trains_on_its_own(as_argument):
    teacher, hook = mlp(4, 1, seed=1), Distil()
    hook = Distil(teacher) if as_argument else hook
    hook.teacher = teacher
    assert len(trained(kx.ExtGradModel(mlp(4, 1), hooks=hook))) == 4
    assert_close(teacher.weights, mlp(4, 1, seed=1).weights, 0)
    assert_close(trained(kx.ExtGradModel(teacher)), trained(mlp(4, 1, seed=1)))


def test_a_teacher_of_two_hooks_with_the_students_names_loads_as_itself(tmp_path):
    teacher = mlp(4, 1, seed=1)
    model = kx.ExtGradModel(mlp(4, 1), hooks=[Remember(teacher), Remember(teacher)])
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert_close(loaded.weights, model.wrapped.weights + teacher.weights, 0)


def test_a_hook_with_an_optimizer_keeps_its_weights_from_the_models_and_from_a_containers():
    hook = Head(at="d1")
    hook.optimizer = keras.optimizers.SGD()
    model = kx.ExtGradModel(mlp(4, 1), hooks=hook)
    assert len(trained(model)) == 4
    assert len(kx.ExtGradModel(keras.Sequential([model])).trainable_weights) == 4


@pytest.mark.parametrize("scales", [False, True])
def test_a_hook_that_comes_and_goes_leaves_the_other_slots_of_the_optimizer(scales, tmp_path):
    model, adam = kx.ExtGradModel(mlp(4, 1)), keras.optimizers.Adam(0.1)
    after_steps(
        model, X, Y, optimizer=keras.optimizers.LossScaleOptimizer(adam) if scales else adam
    )
    before = [array(variable).copy() for variable in model.optimizer.variables]
    model.hooks = Head(at="d1")
    model.save_weights(tmp_path / "with.weights.h5")
    assert_close(model.optimizer.variables[: len(before)], before, 0)
    model.train_on_batch(X, Y)
    assert not np.allclose(model.hooks[0].head.get_weights()[0], 1)
    before = [array(variable).copy() for variable in model.optimizer.variables[: len(before)]]
    model.hooks = []
    model.save(tmp_path / "without.keras")
    assert_close(keras.saving.load_model(tmp_path / "without.keras").optimizer.variables, before, 0)


@pytest.mark.parametrize("suffix", ["keras", "weights.h5"])
def test_a_file_of_format_1_loads_whole_and_its_new_slots_start_at_zero(suffix):
    stored, path = np.load(STORED / "format_1_learners.npz"), STORED / f"format_1_learners.{suffix}"
    model, twin = model_with_both(), model_with_both()
    model = keras.saving.load_model(path) if suffix == "keras" else model
    if suffix != "keras":
        model.load_weights(path)
    assert model.hooks[0].held is model.layers[1]

    twin.optimizer.build(twin.trainable_variables)
    for layer in (*twin.layers, twin.hooks[1].head):
        layer.set_weights([stored[f"{layer.name}_{weight.name}"] for weight in layer.weights])
    # The file has the count, the rate, and two slots for each weight of the first and last layer.
    for index, place in enumerate([0, 1, 2, 3, 4, 5, 10, 11, 12, 13]):
        twin.optimizer.variables[place].assign(stored[f"slot_{index}"])
    for each in (model, twin):
        each.fit(stored["x"], stored["y"], shuffle=False, verbose=0)
    assert len(model.trainable_weights) == 8
    assert_close(model.weights + model.optimizer.variables, twin.weights + twin.optimizer.variables)


def test_a_step_that_would_leave_out_an_attached_hooks_weights_is_refused():
    class Adapter(Head):
        def on_activation(self, activation, ctx):
            return activation + self.head(activation)

    kx.attach(net := mlp(4, 1), Adapter(at="d1", name="adapter"))
    with pytest.raises(ValueError, match="'adapter' has weights of its own"):
        trained(net)


def test_freezing_a_hook_freezes_what_it_made_and_not_what_it_refers_to():
    model = model_with_both()
    own = model.wrapped.trainable_weights
    for hook in model.hooks:
        hook.trainable = False
    assert list(map(id, model.trainable_weights)) == list(map(id, own))
    assert len(own) == 6
    model.hooks[1].trainable = True
    assert len(model.trainable_weights) == 8
