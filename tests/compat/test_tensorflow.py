"""Uses each private name of TensorFlow as the package does."""

import contextlib

import pytest

from tests.compat.stack import running_code
from tests.support import BACKEND

if BACKEND != "tensorflow":
    pytest.skip("They run with the TensorFlow backend.", allow_module_level=True)

import tensorflow as tf

from keras_extgrad.compat import tensorflow as private


def function(python, **options):
    return tf.function(python, autograph=False, **options)


def test_a_tape_tells_what_it_watches_unless_it_is_stopped():
    x, other = tf.ones(()), tf.zeros(())
    assert not private.any_tape_records()
    with tf.GradientTape() as tape:
        tape.watch(x)
        assert private.any_tape_records()
        assert private.any_tape_watches([x]) and not private.any_tape_watches([other])
        with private.stop_recording():
            y = x * 2
    assert tape.gradient(y, x) is None


def test_a_tensor_is_recorded_as_the_value_of_a_variable():
    variable, value = tf.Variable(1.0), tf.constant(5.0)
    with tf.GradientTape() as tape, private.VariableWatcher() as watcher:
        private.variable_accessed(variable)
        private.record_operation("Earlier", [value], [variable.handle], lambda g: [g])
        y = value * value
    assert [found is variable for found in watcher.watched_variables()] == [True]
    assert tape.gradient(y, variable) == 10


def test_xla_is_noticed_and_compiles_a_barrier():
    def python(x):
        seen.append(private.under_xla())
        return private.optimization_barrier([x, x + 1])[1] if seen[-1] else x

    seen = [private.under_xla()]
    function(python)(tf.ones(()))
    assert function(python, jit_compile=True)(tf.ones(())) == 2
    assert seen == [False, False, True]


def optimized(concrete):
    """The kinds of the operations that the graph optimiser leaves."""
    from tensorflow.python.grappler import tf_optimizer

    with concrete.graph.as_default():
        graph = tf.compat.v1.train.export_meta_graph(graph=concrete.graph)
    graph.collection_def["train_op"].node_list.value.append(concrete.outputs[0].name)
    return {node.op for node in tf_optimizer.OptimizeGraph(tf.compat.v1.ConfigProto(), graph).node}


@pytest.mark.parametrize("keeps", [True, False])
def test_the_graph_optimiser_leaves_a_marked_operation_and_a_marked_call(keeps):
    inner = function(tf.sin, experimental_attributes=dict(private.NOT_INLINED) if keeps else None)

    def python(x):
        [y] = tf.identity_n([inner(x)])
        if keeps:
            private.keep_in_graph(y.op)
        return tf.cos(y)

    left = optimized(function(python).get_concrete_function(tf.TensorSpec([2])))
    assert ("IdentityN" in left, "Sin" not in left) == (keeps, keeps)


@pytest.mark.parametrize(
    ("wrap", "replaces"),
    [
        (lambda f: tf.custom_gradient(lambda x: (f(x), lambda g: g)), True),
        (tf.recompute_grad, True),
        (lambda f: lambda x: tf.vectorized_map(f, x), True),
        (function, False),
    ],
)
def test_a_function_with_another_derivative_is_recognised_from_inside(wrap, replaces):
    found = set()
    wrap(lambda x: found.add(bool(running_code() & private.replacers)) or x)(tf.ones(2))
    assert found == {replaces}


def noting_derivative(x, notes):
    def derivative(gradient):
        notes.append(private.is_backward_graph(tf.compat.v1.get_default_graph()))
        return gradient

    return tf.custom_gradient(lambda x: (tf.identity(x), derivative))(x)


def test_the_derivative_of_a_function_is_traced_in_a_backward_graph():
    notes, x = [], tf.Variable(1.0)
    with tf.GradientTape() as tape:
        y = function(lambda: noting_derivative(x * 2, notes))()
    tape.gradient(y, x)
    assert notes == [True] and not private.is_backward_graph(None)


@pytest.mark.parametrize("is_late", [True, False])
def test_the_derivative_of_a_loop_waits_until_it_is_asked_for(is_late):
    def python(x):
        notes, late = [], private.late_loop_derivatives if is_late else contextlib.nullcontext
        with tf.GradientTape(persistent=True) as tape, late():
            tape.watch(x)
            tf.while_loop(lambda x: x < 9, lambda x: [noting_derivative(x * 2, notes)], [x])
        assert bool(notes) != is_late

    function(python).get_concrete_function(tf.TensorSpec(()))


def test_an_assignment_is_an_effect_and_a_reading_or_a_draw_is_none():
    read, written = tf.Variable(1.0), tf.Variable(1.0)
    traced = function(lambda: written.assign(read * tf.random.normal(()))).get_concrete_function()
    effects = filter(private.has_effect, traced.graph.get_operations())
    assert [op.type for op in effects] == ["AssignVariableOp"]


def test_an_operation_tells_which_variables_it_writes_to():
    read, written = tf.Variable(1.0), tf.Variable(1.0)
    graph = function(lambda: written.assign(read)).get_concrete_function().graph
    found = {id(x) for op in graph.get_operations() for x in private.written_resources(op)}
    assert found == {id(inner) for outer, inner in graph.captures if outer is written.handle}


def test_operations_are_reported_and_a_call_leads_to_its_function():
    x, seen, sine = tf.ones(2), [], function(lambda x: tf.sin(x))
    sine(x)
    with private.reporting_operations(lambda *report: seen.append(report)):
        y = tf.cos(x)
        sine(x)
    tf.cos(x)
    (kind, inputs, outputs), (name, _, _) = seen
    assert kind == "Cos" and inputs[0] is x and outputs[0] is y
    assert "Sin" in [node.op for node in private.function_nodes(name)]
    assert not private.function_nodes(kind) and not private.function_nodes("")


def test_a_concrete_function_takes_other_captures():
    captured = tf.Variable(2.0)
    concrete = function(lambda x: x * captured).get_concrete_function(tf.TensorSpec(()))
    other = tf.Variable(5.0)
    assert private.call_with_captures(concrete, [tf.constant(3.0)], [other.handle]) == 15


def test_a_strategy_shows_one_replicas_spec_and_passes_for_one_replica():
    strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
    data = tf.data.Dataset.from_tensors(tf.ones((4, 3)))
    spec = private.spec_in_replica(strategy.experimental_distribute_dataset(data).element_spec)
    assert isinstance(spec, tf.TensorSpec) and spec.shape[1:] == [3]
    assert private.spec_in_replica(spec) is spec
    with private.counting_one_replica(strategy):
        assert strategy.num_replicas_in_sync == 1 and private.counts_one_replica(strategy)
    assert strategy.num_replicas_in_sync == 2 and not private.counts_one_replica(strategy)


def test_without_merge_calls_an_update_stays_where_it_is():
    # Keras's optimizers ask this function.
    stays = tf.__internal__.distribute.strategy_supports_no_merge_call
    strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
    with strategy.scope():
        assert not stays()
        with private.without_merge_calls(strategy):
            assert stays()


def test_a_derivative_is_looked_up_in_its_place(monkeypatch):
    table, key = private.derivative_place("CudnnRNNV3")
    assert callable(table[key])
    monkeypatch.setitem(*private.derivative_place("Sin"), lambda op, gradient: 7 * gradient)
    x = tf.Variable(1.0)
    with tf.GradientTape() as tape:
        y = tf.sin(x)
    assert tape.gradient(y, x) == 7


def test_a_function_has_a_trace_for_each_extended_context(monkeypatch):
    owner, name = private.trace_context_place()
    make, traced = getattr(owner, name), []
    monkeypatch.setattr(
        owner, name, lambda *a, **k: private.extended_trace_context(make(*a, **k), version)
    )
    noting = function(lambda: traced.append(version))
    for version in 1, 2, 1:  # noqa: B007
        noting()
    assert traced == [1, 2]
