"""Uses each private name of Keras as the package does."""

import concurrent.futures
import contextlib
import types

import keras
import numpy as np
import pytest
from keras import layers, ops

from keras_extgrad.compat import keras as private
from tests.oracles import array, assert_close, normal
from tests.support import BACKEND

X, Y = normal(4, 3), normal(4, 2, seed=1)


def only_on(backend):
    return pytest.mark.skipif(backend != BACKEND, reason=f"Keras has it only on {backend}.")


def net(*more, **options):
    return keras.Sequential([keras.Input((3,)), layers.Dense(2, **options), *more])


def compiled(model=None, loss="mse", **options):
    model = model or net()
    model.compile("sgd", loss, run_eagerly=True, **options)
    return model


def same(found, expected):
    return list(map(id, found)) == list(map(id, expected))


def in_thread(function):
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


class Running(keras.Layer):
    """Runs `action` in each call, and keeps the result."""

    def __init__(self, action, **kwargs):
        super().__init__(**kwargs)
        self.built, self.notes = True, types.SimpleNamespace(action=action)

    def call(self, x, training=None):
        self.notes.training, self.notes.given = training, x
        self.notes.result = self.notes.action()
        return x


class Penalising(keras.Layer):
    def call(self, x):
        self.add_loss(ops.sum(x))
        return x


# Tensors


def test_keras_reads_a_mask_that_we_set_and_we_read_its_own():
    x, mask = ops.convert_to_tensor([[[1.0], [3.0]]]), ops.convert_to_tensor([[True, False]])
    private.set_mask(x, mask)
    assert private.get_attribute(x, private.MASK) is mask
    assert array(layers.GlobalAveragePooling1D()(x)) == 1
    assert array(private.get_mask(layers.Masking(3.0)(ops.copy(x)))).tolist() == [[True, False]]


def test_a_softmax_notes_its_logits_and_a_loss_reads_ours():
    z, y = ops.convert_to_tensor([[0.0, 40.0]]), np.array([[1.0, 0.0]], "float32")
    probabilities = ops.convert_to_tensor([[0.5, 0.5]])
    private.set_logits(probabilities, z)
    assert private.get_attribute(probabilities, "_keras_logits") is z
    if BACKEND == "tensorflow":  # The other backends' losses never look for logits.
        assert private.get_logits(keras.activations.softmax(z)) is z
        assert_close(ops.categorical_crossentropy(y, probabilities), np.array([40.0]))
    assert private.get_logits(z) is None


def test_shared_tables_forget_an_object_that_another_thread_collects(monkeypatch):
    class Slotted:
        __slots__ = ("__weakref__",)

    state = private.with_shared_tables(private.global_state)
    monkeypatch.setattr(private.tensor_attributes, "global_state", state)
    held = [Slotted()]
    private.set_attribute(held[0], "note", 1)
    assert in_thread(lambda: private.get_attribute(held[0], "note")) == 1
    in_thread(held.clear)
    assert not state.get_global_attribute("note_dict")


@pytest.mark.parametrize(
    ("name", "run"),
    [
        ("softmax", lambda x: layers.Softmax()(x)),
        ("softmax", keras.activations.softmax),
        ("sigmoid", keras.activations.sigmoid),
        ("conv", lambda x: layers.Conv1D(1, 1)(x[None])),
    ],
)
def test_layers_and_activations_end_in_the_backends_module(name, run, monkeypatch):
    original, calls = getattr(private.nn, name), []
    monkeypatch.setattr(private.nn, name, lambda *a, **k: calls.append(1) or original(*a, **k))
    run(ops.convert_to_tensor(X))
    assert calls


def test_remat_ends_in_the_backends_module(monkeypatch):
    monkeypatch.setattr(private.rematerializer, "remat", lambda function: "ours")
    assert keras.remat(ops.sin) == "ours"


def test_a_spec_is_computed_in_a_symbolic_scope():
    def function(x):
        scopes.append(private.symbolic())
        return x[:, :1]

    scopes = []
    assert private.compute_output_spec(function, keras.KerasTensor((None, 3))).shape == (None, 1)
    assert scopes and None not in scopes and private.symbolic() is None
    with private.SymbolicScope() as scope:
        assert private.symbolic() is scope


def test_an_adapter_gives_batches():
    adapter = private.data_adapter(X, Y, batch_size=3)
    assert [len(x) for x, _ in adapter.get_numpy_iterator()] == [3, 1]


# Variables and scopes


def test_the_stored_value_is_blind_to_a_stateless_scope_which_can_be_left():
    variable = keras.Variable(1.0)
    with keras.StatelessScope([(variable, ops.convert_to_tensor(2.0))]) as scope:
        assert private.stateless_scope() is scope
        assert array(private.stored_value(variable)) == 1 and array(variable.value) == 2
        with private.in_scope(None):
            variable.assign(3.0)
    assert array(variable.value) == 3 and private.stateless_scope() is None


def test_a_variable_gets_another_path_and_another_stored_value():
    variable = keras.Variable(1.0)
    before = private.stored_value(variable)
    private.set_path(variable, "a/b")
    private.store_anew(variable, ops.convert_to_tensor(2.0))
    assert variable.path == "a/b" and array(variable.value) == 2 and array(before) == 1
    assert private.variable_around(before, "around").value is before


def test_an_isolated_variable_gets_its_value_at_once():
    def make():
        with private.isolated():
            assert private.call_in_progress() == (None, False) and private.symbolic() is None
            variable = keras.Variable("ones", ())
            return variable.value.dtype, private.stored_value(variable)

    layer = Running(make, dtype="mixed_float16")
    with keras.StatelessScope(), private.SymbolicScope():
        layer(X)
    dtype, value = layer.notes.result
    assert keras.backend.standardize_dtype(dtype) == "float32" and array(value) == 1


def test_a_waiting_variable_gets_no_value_from_a_scope_with_its_own_initialization():
    with keras.StatelessScope(initialize_variables=False):
        variable = keras.Variable("ones", ())
    with private.own_initialization(), keras.StatelessScope():
        pass
    assert private.stored_value(variable) is None
    with keras.StatelessScope():
        pass
    assert private.stored_value(variable) is not None


def test_the_casting_of_a_call_is_taken_up_later():
    variable, layer = keras.Variable(1.0), Running(private.same_autocast, dtype="mixed_float16")
    layer(X)
    with layer.notes.result:
        assert keras.backend.standardize_dtype(variable.value.dtype) == "float16"


def test_each_of_several_outputs_has_a_running_loss():
    x = keras.Input((3,))
    model = keras.Model(x, [keras.layers.Dense(1, name=name)(x) for name in "ab"])
    assert private.output_losses(model) == []
    model.compile(loss=["mse", "mae"], run_eagerly=True)
    logs = model.test_on_batch(np.ones((2, 3)), (np.ones((2, 1)),) * 2, return_dict=True)
    found = {mean.name: float(mean.result()) for mean in private.output_losses(model)}
    assert found == {name: logs[name] for name in ("a_loss", "b_loss")}


def test_each_reading_of_a_variable_can_be_seen():
    variable = keras.Variable(1.0, trainable=False)
    with private.read_by(variable, lambda value: value + 1):
        assert float(variable * 2) == 4
        with keras.StatelessScope([(variable, np.float32(5))]):
            assert float(variable.value) == 6
    assert variable.numpy() == 1


def test_the_mode_of_a_call_is_known_inside_and_taken_up_later():
    outer = Running(lambda: (private.call_in_progress(), private.same_call_context()))
    outer(X, training=True)
    (entry, is_training), context = outer.notes.result
    assert entry is outer and is_training
    inner = Running(lambda: None)
    with context():
        inner(X)
    assert inner.notes.training is True


def test_another_thread_draws_from_this_threads_generator():
    def noise():
        with private.as_in_thread(state):
            return array(keras.random.normal((2,)))

    state, drawn = private.thread_state(), []
    assert in_thread(private.thread_state) is not state
    for draw in noise, lambda: in_thread(noise):
        keras.utils.set_random_seed(1)
        keras.random.normal((2,))
        drawn.append(draw())
    np.testing.assert_array_equal(*drawn)


def test_seed_states_are_found_and_told_from_weights():
    model = net(layers.Dropout(0.5, seed=1))
    [state] = private.seed_states(model)
    assert same(filter(private.is_seed_state, model.variables), [state])
    assert state.dtype == private.seed_dtype()


# Layers and graphs


def test_a_layer_tells_its_own_parts():
    model = net(inner := keras.Sequential([norm := layers.BatchNormalization()]))
    assert inner in private.sublayers(model) and norm not in private.sublayers(model)
    assert norm in private.sublayers(model, recursive=True)
    assert same(private.own_variables(norm), norm.weights) and not private.own_variables(inner)
    norm.trainable = False
    assert same(private.own_parameters(norm), [norm.gamma, norm.beta])
    counting = Penalising()
    counting.mean = keras.metrics.Mean()
    assert private.own_metrics(counting) == [counting.mean] and not private.own_metrics(inner)
    assert private.takes_training(norm) and not private.takes_training(layers.ReLU())
    assert norm.name.startswith(private.name_stem(norm))


def test_a_layer_is_frozen_without_its_sublayers():
    model = net()
    private.set_trainable(model, [], False)
    assert not model.trainable and model.layers[0].trainable
    dense = model.layers[0]
    private.set_trainable(dense, [dense.bias], False)
    assert dense.kernel.trainable and not dense.bias.trainable


def test_a_layer_is_initialized_by_its_base_class():
    layer = layers.ReLU.__new__(layers.ReLU)
    assert not private.is_initialized(layer)
    layer.__init__()
    assert private.is_initialized(layer)


def test_a_layer_that_forgets_its_place_builds_in_the_next_name_scope():
    layer = layers.Dense(1, name="dense")
    with keras.name_scope("loading"):
        layer._open_name_scope()
    private.forget_place(layer)
    with keras.name_scope("next"):
        layer.build((None, 1))
    assert layer.kernel.path == "next/dense/kernel"


def test_the_compiled_losses_tell_their_outputs_weights_and_options():
    model, loss = net(), keras.losses.SparseCategoricalCrossentropy(ignore_class=7)
    model.compile(loss={"a": loss}, loss_weights={"a": 2.0})
    private.compiled_loss(model).build({"a": X}, {"a": X})
    assert private.loss_paths(private.compiled_loss(model)) == [("a",)]
    assert private.given_loss_weights(model) == {"a": 2.0}
    assert private.loss_options(loss)["ignore_class"] == 7


def test_only_keras_own_code_is_stock():
    stock = layers.ReLU(), keras.activations.relu, keras.losses.mean_squared_error, ops.sin, net()
    assert all(map(private.is_stock, (*stock, keras.regularizers.L2())))
    assert not any(map(private.is_stock, (Penalising(), layers.TorchModuleWrapper, np.sin)))


def test_a_layer_with_a_default_build_is_built_by_calling_it():
    class Outer(keras.Model):
        def __init__(self):
            super().__init__()
            self.dense = layers.Dense(2)

        @private.default_method
        def build(self, shape):
            pass

        def call(self, x):
            return self.dense(x)

    layer = Outer()
    layer.build_from_config({"input_shape": (None, 3)})
    assert layer.dense.built


def test_a_layer_rematerializes_if_it_was_made_in_a_scope_for_that():
    with keras.RematScope():
        layer = layers.ReLU()
    assert private.rematerializes(layer) and not private.rematerializes(layers.ReLU())


def test_inputs_are_passed_through_as_they_are():
    layer = Running(lambda: None)
    private.pass_inputs_through(layer)
    for given in X, "text":
        layer(given)
        assert layer.notes.given is given


def test_a_layer_adds_nothing_once_it_was_called_unless_it_has_a_penalty():
    plain, penalising = layers.Identity(), Penalising()
    assert not private.adds_nothing(plain)
    plain(X), penalising(X)
    assert private.adds_nothing(plain) and not private.adds_nothing(penalising)


def test_a_call_changes_only_attributes_that_are_known_as_bookkeeping():
    model = compiled()
    model.test_on_batch(X, Y)
    model.fit(X, Y, verbose=0), model.evaluate(X, Y, verbose=0), model.predict(X, verbose=0)
    holders = model, model.layers[0], model.weights[0]
    absent = {name for name in private.BOOKKEEPING if not any(hasattr(h, name) for h in holders)}
    assert absent <= {"_jax_state_synced", "training"}  # Each belongs to one backend.
    layer = Penalising()
    layer(X)
    holding = [name for name, x in vars(layer).items() if isinstance(x, list) and len(x)]
    holding = [name for name in holding if ops.is_tensor(vars(layer)[name][0])]
    assert holding and all(name.startswith(private.TENSOR_BOOKKEEPING) for name in holding)


def test_the_calls_of_a_graph_are_listed_as_they_run_and_as_they_were_written():
    x, shared = keras.Input((3,)), layers.Dense(3)
    first, second = shared(x), shared(x)
    graph = keras.Model(x, ops.relu(second) + ops.relu6(first)[:, :1] * ops.sin(ops.cos(second)))
    calls = [node for node in private.nodes(graph) if node.operation is shared]
    outputs = [first, second]
    assert same([outputs[n] for n in private.written_order(calls)], [c.outputs[0] for c in calls])
    assert private.nodes(graph)[-1].outputs[0] is graph.outputs[0]
    assert_close(private.HardSilu()(X), X * array(private.HardSigmoid()(X)))
    assert_close(private.ReluActivation.static_call(ops.array(X), max_value=0.5), X.clip(0, 0.5))
    assert private.functional(graph) is graph and private.functional(shared) is None
    [given] = private.standardize_inputs(private.functional(net()), X.astype("float64"))
    assert ops.is_tensor(given) and ops.dtype(given) == "float32"


def test_an_operation_of_a_graph_gets_the_mode_of_the_call():
    layer = Running(lambda: None)
    outer = Running(lambda: private.as_in_graph(layer, True)(X))
    outer(X, training=True)
    assert layer.notes.training is True


@pytest.mark.parametrize("index", range(2))
def test_attention_is_made_to_form_its_probabilities(index, monkeypatch):
    kind = private.ATTENTION[index]
    layer = kind(2, 2, 2) if kind is layers.GroupQueryAttention else kind(2, 2)
    assert private.softmax_of(layer) is None
    x, seen = normal(1, 3, 4), []
    layer.build(x.shape, x.shape)
    assert not private.uses_flash(layer)
    softmax = private.softmax_of(layer)
    compute = private.with_attention_scores(kind._compute_attention, lambda _: True)
    monkeypatch.setattr(kind, "_compute_attention", compute)
    with private.swapped(softmax, call=lambda scores, mask=None: seen.append(scores) or scores):
        assert layer(x, x).shape == x.shape
    assert [tuple(scores.shape) for scores in seen] == [(1, 2, 3, 3)]


def test_a_shared_layer_is_loaded_once_and_built_at_once():
    layer = layers.Dense(2)
    layer.build((None, 3))
    with private.sharing_objects():
        configs = [keras.saving.serialize_keras_object(layer) for _ in range(2)]
    with private.sharing_objects(), private.building_at_once():
        first, second = map(keras.saving.deserialize_keras_object, configs)
        assert first is second and first.built


def test_a_layer_inside_a_model_that_is_being_loaded_is_built_at_once():
    class Holder(keras.Model):
        @classmethod
        def from_config(cls, config):
            with private.building_at_once():
                assert keras.saving.deserialize_keras_object(inner).built
            return cls()

    inner = keras.saving.serialize_keras_object(net().layers[0])
    config = keras.saving.serialize_keras_object(Holder())
    keras.saving.deserialize_keras_object(config, {"Holder": Holder})


# Losses and metrics


def test_added_losses_are_traced_to_their_layers_and_taken_away():
    model = net(layer := Penalising(), kernel_regularizer="l2")
    model(X)
    [penalty], [added] = private.weight_penalties(model), layer.losses
    assert private.reduce_penalty(model, ops.stack([penalty, penalty])) == 2 * penalty
    assert same(private.take_losses(model), [added]) and not layer.losses
    with keras.StatelessScope(collect_losses=True) as scope:
        model(X)
        assert private.owners_of([*scope.losses, penalty], model) == [layer, model]
        private.forget_losses(model, scope.losses)
        assert not layer.losses
        model(X)
        private.clear_losses(model)
        assert not scope.losses and not layer.losses


def test_a_loss_is_wrapped_and_reduced_as_keras_does():
    loss, weights = private.LossFunctionWrapper(keras.losses.mean_squared_error), np.arange(4.0)
    rows = loss.call(ops.convert_to_tensor(Y), ops.convert_to_tensor(2 * Y))
    reduced = private.reduce_loss(rows, weights, None, loss.reduction, loss.dtype)
    assert_close(reduced, keras.losses.MeanSquaredError()(Y, 2 * Y, weights))


def test_the_compiled_loss_is_read_replaced_lent_and_left_out():
    def loss_of(model, *weights):
        return array(private.compute_loss(model, X, y, 2 * y, *weights or [None], training=True))

    y, model = ops.convert_to_tensor(Y), compiled(loss_weights=3.0)
    plain = np.mean(Y**2)
    assert_close(loss_of(model), 3 * plain)
    model.loss = "mae"
    assert private.given_loss(model) == "mse"
    [(_, function, weight)] = private.loss_terms(private.compiled_loss(model))
    assert_close([array(function(y, 2 * y)), weight], [plain, 3.0])
    seven = [lambda *_: ops.convert_to_tensor(7.0)]
    with private.replaced_loss_terms(private.compiled_loss(model), seven, metrics=False):
        assert loss_of(model) == 21
    with private.without_sample_weights(model):
        assert_close(loss_of(model, ops.zeros(4)), 3 * plain)
    with private.without_compiled_loss(model):
        assert loss_of(model) == 0
    borrower = compiled(net(kernel_regularizer="l2"), "mae")
    with private.borrowed_loss(borrower, model):
        assert_close(loss_of(borrower), 3 * plain)


def test_the_compiled_metrics_are_built_and_read():
    model = compiled(metrics=["mae"], weighted_metrics=[keras.metrics.RootMeanSquaredError()])
    assert private.has_unbuilt_parts(model) and private.compiled_metrics(net()) is None
    y = ops.convert_to_tensor(Y)
    groups = private.metric_lists(private.compiled_metrics(model), y, y)
    [mean], [root] = (group.metrics for group in groups)
    assert_close(private.values_of_mean(mean, y, 2 * y), np.abs(Y).mean(-1))
    assert private.values_of_mean(root, y, y) is None
    loss, *_ = model.test_on_batch(X, Y)
    assert_close(private.loss_tracker(model).result(), loss)
    assert not private.has_unbuilt_parts(model)


# Optimizers


def numbers(variables):
    return [array(variable).item() for variable in variables]


def weights_and_gradients():
    return [keras.Variable([1.0], name=name) for name in "ab"], [ops.ones(1), ops.ones(1)]


def test_an_optimizer_is_built_anew_and_keeps_its_slots():
    ((a, b), gradients), optimizer = weights_and_gradients(), keras.optimizers.SGD(1.0, 0.5)
    optimizer.apply(gradients[:1], [a])
    private.rebuild(optimizer, [b, a])
    assert same(private.optimized_variables(optimizer), [b, a])
    optimizer.apply(gradients)
    assert numbers([a, b, private.step_counter(optimizer)]) == [-1.5, 0, 2]


def test_an_optimizer_counts_the_batches_that_it_accumulates():
    weights, gradients = weights_and_gradients()
    inner = keras.optimizers.SGD(gradient_accumulation_steps=3)
    inner.apply(gradients, weights)
    assert array(private.step_counter(keras.optimizers.LossScaleOptimizer(inner))) == 1


def test_the_workers_of_an_optimizer_are_those_inside_it():
    first, second = keras.optimizers.SGD(), keras.optimizers.SGD()
    assert private.workers(first) == [first]
    assert private.workers(keras.optimizers.LossScaleOptimizer(first)) == [first]
    several = keras.optimizers.MultiOptimizer(lambda w: first if w.name == "a" else second)
    several.build(weights_and_gradients()[0])
    assert private.workers(several) == [first, second]


@pytest.mark.filterwarnings("error:Gradients do not exist")
def test_gaps_are_skipped_in_silence():
    (weights, gradients), optimizer = weights_and_gradients(), keras.optimizers.SGD(1.0)
    optimizer.build(weights)
    with private.skipping_gaps(optimizer):
        optimizer.apply([None, None], weights)
        optimizer.apply([None, gradients[1]], weights)
    assert numbers(weights) == [1, 0]


def test_a_portable_config_names_the_public_optimizer():
    [config] = private.portable([keras.saving.serialize_keras_object(keras.optimizers.Adam())])
    assert config["module"] == "keras.optimizers" and config["registered_name"] is None


@only_on("torch")
def test_the_parts_of_an_update_go_through_our_functions(monkeypatch):
    def change(optimizer, function, weights, *others):
        parts.append(len(others))
        function(weights, *others)

    parts, (weights, gradients) = [], weights_and_gradients()
    wrapper = private.around_updates(
        keras.Optimizer._backend_apply_gradients,
        lambda gradients, weights: [2 * g for g in gradients],
        when=lambda *_: True,
        clip=lambda optimizer, clip, gradients: parts.append("clip") or clip(gradients),
        change=change,
        decorate=lambda function: function,
    )
    optimizer = keras.optimizers.SGD(1.0)
    monkeypatch.setattr(type(optimizer), "_backend_apply_gradients", wrapper)
    optimizer.apply(gradients, weights)
    assert parts == ["clip", 0, 2]
    assert numbers(weights) == [-1, -1]


@only_on("tensorflow")
def test_an_optimizer_sums_nothing_and_updates_through_our_strategy(monkeypatch):
    (weights, gradients), optimizer, updated = weights_and_gradients(), keras.optimizers.SGD(), []
    extended = types.SimpleNamespace(update=lambda variable, *_, **__: updated.append(variable))
    monkeypatch.setattr(type(optimizer), "_all_reduce_sum_gradients", None)
    with private.without_reduction(optimizer, types.SimpleNamespace(extended=extended)):
        optimizer.apply(gradients, weights)
    assert same(updated, map(private.stored_value, weights))


@only_on("tensorflow")
def test_a_scaling_optimizer_runs_outside_the_replicas():
    import tensorflow as tf

    from keras_extgrad.compat import tensorflow as private_tf

    with tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]).scope():
        weights, gradients = weights_and_gradients()
        optimizer = keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(1.0), 2.0)
        with (
            private.blind_to_replicas(optimizer),
            private.without_reduction(optimizer, None),
            private_tf.without_merge_calls(tf.distribute.get_strategy()),
        ):
            optimizer.apply(gradients, weights)
    assert numbers(weights) == [0.5, 0.5]


# The training loop


class Watching(private.Model):
    def __init__(self, before_steps):
        super().__init__()
        self.net, self.notes = net(), types.SimpleNamespace(before_steps=before_steps)

    def call(self, x):
        return self.net(x)

    def _before_steps(self, iterator, batch, build):
        self.notes.before_steps(iterator, batch, build)

    def _at_epoch_end(self, logs, from_metrics):
        return {**from_metrics, "ours": 1.0}


@pytest.mark.parametrize("method", ["fit", "evaluate", "train_on_batch", "test_on_batch"])
def test_a_model_sees_its_data_before_the_first_step(method):
    def stop(iterator, batch, build):
        assert (iterator is None) == method.endswith("on_batch") == (batch is not None)
        if iterator is not None and BACKEND == "tensorflow":
            assert private.dataset_spec(iterator)[0].shape[1:] == [3]
        raise InterruptedError

    with pytest.raises(InterruptedError):
        getattr(compiled(Watching(stop)), method)(X, Y)


def test_a_model_has_the_last_word_on_the_logs_of_an_epoch():
    model = compiled(Watching(lambda iterator, batch, build: build((X, Y))))
    assert model.evaluate(X, Y, verbose=0, return_dict=True).keys() == {"loss", "ours"}


def test_the_epoch_of_a_backup_is_taken_once(tmp_path):
    class Interrupt(keras.callbacks.Callback):
        def on_epoch_begin(self, epoch, logs=None):
            if epoch == 1:
                raise InterruptedError

    model, backup = compiled(), keras.callbacks.BackupAndRestore(str(tmp_path))
    with contextlib.suppress(InterruptedError):
        model.fit(X, Y, epochs=2, verbose=0, callbacks=[backup, Interrupt()])
    backup.on_train_begin()
    assert [private.take_initial_epoch(model) for _ in range(2)] == [1, 0]


def test_functions_are_made_anew_and_without_jit():
    model = net()
    model.compile("sgd", "mse", jit_compile=True)
    with private.without_jit(model):
        assert model.jit_compile is False
        model.make_test_function()
        before = model.test_function
        private.retrace(model)
    assert model.test_function is not before and model.train_function is None
    assert model.jit_compile is True


@only_on("torch")
def test_a_model_is_not_wrapped_for_a_process_group(monkeypatch):
    model, calls = compiled(), []
    monkeypatch.setattr(type(model), "_initialize_ddp", lambda self: calls.append(1))
    with private.without_ddp(model):
        model.make_train_function()
    assert not calls
    model.make_train_function(force=True)
    assert calls


@only_on("torch")
def test_the_device_in_force_is_known():
    with keras.device("meta"):
        assert private.torch_device() == "meta"


@only_on("jax")
def test_a_stateless_trainer_takes_a_state_and_writes_it_back():
    model = compiled()
    metrics = [variable.value for variable in model.metrics_variables]
    private.hold_state(model, ([ops.ones(w.shape) for w in model.weights], [], metrics))
    assert all(np.all(array(weight) == 1) for weight in model.weights)

    class Reading(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            private.sync_state(model)
            seen.append(array(model.weights[1]))

    seen = []
    model.fit(X, Y, verbose=0, callbacks=[Reading()])
    assert_close(seen, [model.weights[1]])


# Swapping


def test_a_swap_is_unseen_by_tracking_and_is_undone():
    layer, other = layers.Dense(2), layers.ReLU()
    before = dict(vars(layer))
    with private.swapped(layer, activation=other, call=None):
        assert layer.activation is other and layer.call is None and not private.sublayers(layer)
        with private.unswapped():
            assert vars(layer) == before
        assert layer.call is None
    assert vars(layer) == before


def test_swapping_an_attribute_that_does_not_exist_raises_and_changes_nothing():
    layer = layers.Dense(2)
    swap = private.swapped(layer, units=3, _gone=None)
    with pytest.raises(AttributeError, match="Dense has no attribute '_gone'"), swap:
        pass
    assert layer.units == 2 and not hasattr(layer, "_gone")


def test_stored_values_ignore_a_scope_and_pass_the_backends_own_variables():
    variable = keras.Variable([1.0])
    own = private.stored_value(variable)
    with keras.StatelessScope([(variable, keras.ops.zeros(1))]):
        assert all(value is own for value in private.stored_values([variable, own]))
