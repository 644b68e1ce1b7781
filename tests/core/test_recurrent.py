"""Hooks at each time step of a cell, against loops that are written out in PyTorch."""

import keras
import numpy as np
import pytest
import torch
from keras import layers, ops

import keras_extgrad as kx
from tests import native
from tests.oracles import ScaleGradient, after_steps, array, assert_close, normal, seeded
from tests.support import supports

X, Y = normal(4, 5, 3), normal(4, 2, seed=1)
MASKED = X * (np.arange(5) < np.array([[5], [3], [1], [4]]))[..., None]


def net_of(layer, steps=5, masked=False):
    keras.utils.set_random_seed(0)
    stack = [*[layers.Masking()] * masked, layer(), layers.Dense(2)]
    return keras.Sequential([keras.Input((steps, 3)), *stack])


def hooked(net, hooks=(), **mode):
    model = kx.ExtGradModel(net, hooks=hooks)
    model.compile("sgd", "mse", **mode)
    return model


def lstm_by_hand(net, x, bound=None, backwards=False):
    """The weight gradients, and for each step those of the output, `h` and `c`."""
    weights = [torch.tensor(w, dtype=torch.float64, requires_grad=True) for w in net.get_weights()]
    kernel, recurrent, bias, head, offset = weights
    x, seen = torch.tensor(x, dtype=torch.float64), []
    output = h = c = torch.zeros(len(x), len(recurrent), dtype=torch.float64)

    class Clip(torch.autograd.Function):
        forward = staticmethod(lambda _, *values: tuple(value.clone() for value in values))

        @staticmethod
        def backward(_, *grads):
            norm = torch.cat(grads).norm()
            seen.insert(
                0, [g * (1 if bound is None or norm < bound else bound / norm) for g in grads]
            )
            return tuple(seen[0])

    for step in (x.flip(1) if backwards else x).unbind(1):
        i, f, g, o = (step @ kernel + h @ recurrent + bias).chunk(4, dim=1)
        new_c = f.sigmoid() * c + i.sigmoid() * g.tanh()
        new = Clip.apply(*[o.sigmoid() * new_c.tanh()] * 2, new_c)
        kept = step.any(1, keepdim=True)
        output, h, c = (torch.where(kept, *pair) for pair in zip(new, (output, h, c), strict=True))
    ((output @ head + offset - torch.tensor(Y)) ** 2).mean().backward()
    return [w.grad.numpy() for w in weights], [[g.numpy() for g in step] for step in seen]


@pytest.mark.parametrize("options", [{}, {"unroll": True}, {"go_backwards": True}], ids=str)
def test_clipping_each_step_of_an_lstm_equals_pytorch(mode, options):
    net = net_of(lambda: layers.LSTM(3, **options))
    cell = net.layers[0].cell
    found = hooked(net, kx.Clip(norm=0.02, at=cell), **mode).gradients(X, Y, at=cell)
    weights, steps = lstm_by_hand(net, X, 0.02, "go_backwards" in options)
    assert isinstance(found.at[cell], tuple)
    assert_close([found.weights, found.at[cell]], [weights, steps], 1e-4)


def test_masks_and_an_open_length(mode):
    net = net_of(lambda: layers.LSTM(3, name="lstm"), steps=None, masked=True)
    model = hooked(net, kx.Scale(1.0, at="lstm.cell"), **mode)
    for steps in (5, 3, 1):
        found = model.gradients(MASKED[:, :steps], Y, at="lstm.cell")
        weights, expected = lstm_by_hand(net, MASKED[:, :steps])
        assert_close(found.weights, weights, 1e-4)
        # Backends differ in whether a masked step hands on the last output or the last state.
        totals = [[output + h, c] for output, (h, c) in found.at["lstm.cell"]]
        assert_close(totals, [[output + h, c] for output, h, c in expected], 1e-4)


@keras.saving.register_keras_serializable("tests")
class Scaled(keras.Layer):
    """A cell that does in its own call what `Scale` does to it."""

    def __init__(self, cell):
        super().__init__()
        self.cell, self.scale = cell, ScaleGradient(0.5)
        self.state_size, self.output_size = cell.state_size, cell.output_size

    def get_config(self):
        return {"cell": keras.saving.serialize_keras_object(self.cell)}

    @classmethod
    def from_config(cls, config):
        return cls(keras.saving.deserialize_keras_object(config["cell"]))

    def build(self, shape):
        self.cell.build(shape)

    def call(self, x, states):
        return keras.tree.map_structure(self.scale, self.cell(x, states))


CELLS = {"LSTM": layers.LSTMCell, "GRU": layers.GRUCell, "SimpleRNN": layers.SimpleRNNCell}


@pytest.mark.parametrize("kind", [*CELLS, "RNN", "stacked", "Bidirectional"])
def test_every_recurrent_layer_equals_one_with_the_hook_in_its_cell(kind):
    def make(wrap):
        if kind == "stacked":
            return layers.RNN([wrap(layers.GRUCell(3)), wrap(layers.GRUCell(3))])
        cell = CELLS.get(kind, layers.GRUCell)
        if kind == "Bidirectional":
            back = layers.RNN(wrap(cell(3)), go_backwards=True)
            return layers.Bidirectional(layers.RNN(wrap(cell(3))), backward_layer=back)
        return layers.RNN(wrap(cell(3)))

    ours = {name: lambda name=name: getattr(layers, name)(3) for name in CELLS}
    ours["Bidirectional"] = lambda: layers.Bidirectional(layers.GRU(3))
    masked = kind != "stacked"  # On JAX, the twin's masked steps would hand on another state.
    layer, site = ours.get(kind, lambda: make(lambda cell: cell)), CELLS.get(kind, layers.GRUCell)
    own = kx.ExtGradModel(net_of(layer, masked=masked), hooks=kx.Scale(0.5, at=site))
    attached, twin = net_of(layer, masked=masked), net_of(lambda: make(Scaled), masked=masked)
    twin.set_weights(attached.get_weights())
    expected = after_steps(twin, MASKED, Y)
    assert_close(after_steps(own, MASKED, Y), expected, 1e-4)
    kx.attach(attached, kx.Scale(0.5, at=site))
    assert_close(after_steps(attached, MASKED, Y), expected, 1e-4)


class Notes(kx.GradientHook):
    def build(self, shapes):
        self.kept = self.add_weight(shape=(2, 5), initializer="zeros")

    def on_gradient(self, grad, ctx):
        norm = ops.norm(grad[1][0])
        ctx.log("norm", norm)
        ctx.collect("norms", norm)
        ctx.accumulate("by time", ops.one_hot(ctx.call_index, 5) * norm)

    def on_update(self, totals, ctx):
        self.kept.assign(ops.stack([totals["by time"], ops.flip(totals["norms"], 0)]))


@pytest.mark.parametrize("backwards", [False, True])
def test_what_a_hook_logs_and_accumulates_leaves_the_loop(mode, backwards):
    net = net_of(lambda: layers.LSTM(3, go_backwards=backwards))
    norms = [np.linalg.norm(h) for _, h, _ in lstm_by_hand(net, X, backwards=backwards)[1]]
    net.layers[0].trainable = False
    model = hooked(net, notes := Notes(at=net.layers[0].cell, name="notes"), **mode)
    logs = model.train_on_batch(X, Y, return_dict=True)
    assert_close([logs["notes/norm"], notes.kept], [np.mean(norms), np.stack([norms] * 2)], 1e-4)


def test_monitor_measures_all_steps_together_own_or_attached(mode):
    for is_attached in (False, True):
        net = net_of(lambda: layers.LSTM(3, name="lstm"))
        expected, monitor = np.linalg.norm(lstm_by_hand(net, X)[1]), kx.Monitor(at="lstm.cell")
        model = (
            net if is_attached and kx.attach(net, monitor) else kx.ExtGradModel(net, hooks=monitor)
        )
        model.compile(keras.optimizers.SGD(loss_scale_factor=8.0), "mse", **mode)
        assert_close(model.fit(X, Y, verbose=0).history["monitor/lstm.cell/norm"], [expected], 1e-4)


def test_a_loop_of_ones_own_reaches_the_cell(mode):
    net = net_of(lambda: layers.LSTM(3))
    kx.attach(net, kx.Clip(norm=0.02, at=net.layers[0].cell))

    def gradients():
        return native.gradients(lambda: ops.mean(ops.square(ops.subtract(net(X), Y))), net.weights)

    assert_close(native.compiled(gradients, **mode)(), lstm_by_hand(net, X, 0.02)[0], 1e-4)


def test_a_run_can_be_pulled_twice_and_the_next_has_new_settings(mode):
    net = net_of(lambda: layers.LSTM(3))
    model = hooked(net, clip := kx.Clip(norm=0.02, at=net.layers[0].cell), **mode)
    run = model.record(X, Y)
    assert_close(run.backward(keep=True).weights, lstm_by_hand(net, X, 0.02)[0], 1e-4)
    assert_close(run.backward(regularize=False).weights, lstm_by_hand(net, X, 0.02)[0], 1e-4)
    clip.norm = 0.05
    assert_close(model.record(X, Y).backward().weights, lstm_by_hand(net, X, 0.05)[0], 1e-4)


@pytest.mark.needs("stale-runs")
def test_a_loss_scale_that_changes_between_the_passes_is_refused():
    net = net_of(lambda: layers.LSTM(3))
    model = kx.ExtGradModel(net, hooks=kx.Clip(norm=0.02, at=net.layers[0].cell))
    model.compile(keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(0.0), 8.0), "mse")
    model.train_on_batch(X, Y)
    run = model.record(X, Y)
    model.optimizer.dynamic_scale.assign(16.0)
    with pytest.raises(ValueError, match="given the loss scale in the forward pass"):
        run.backward()


@pytest.mark.parametrize("way", ["stage", "parts"])
def test_a_hooked_cell_in_a_recomputed_stage_and_in_micro_batches(mode, way):
    wrap = (lambda rnn: kx.Stage(rnn, recompute=True)) if way == "stage" else lambda rnn: rnn
    net = net_of(lambda: wrap(layers.GRU(3)))
    twin = net_of(lambda: layers.RNN(Scaled(layers.GRUCell(3))))
    twin.set_weights(net.get_weights())
    hooks = [kx.Scale(0.5, at=layers.GRUCell), kx.Monitor(at=layers.GRUCell)]
    model = kx.ExtGradModel(net, hooks=hooks, micro_batches=1 + (way == "parts"))
    assert_close(after_steps(model, X, Y, **mode)[1], after_steps(twin, X, Y)[1], 1e-4)


def test_the_inputs_and_taps_of_a_cell_are_sites(mode):
    class Cell(layers.SimpleRNNCell):
        def call(self, x, states):
            return super().call(2 * kx.tap(x, "inside"), states)

    net = net_of(lambda: layers.RNN(Cell(3, name="cell")))
    model = hooked(net, **mode)
    found = model.gradients(X, Y, at=["inside", kx.input_of("cell")])
    for steps in found.at.values():
        assert_close(np.stack(list(map(array, steps)), 1), found.inputs)
    assert model.sites() == [layer.name for layer in net.layers]


def test_noise_is_new_at_each_step(mode):
    net = net_of(lambda: layers.SimpleRNN(3))
    cell = net.layers[0].cell
    steps = hooked(net, [kx.Stop(at=cell), kx.Noise(1.0, at=cell)], **mode).gradients(X, Y, at=cell)
    assert len({array(output)[0, 0] for output, _ in steps.at[cell]}) == 5


def test_dropout_and_state_are_as_without_a_hook(mode):
    def make():
        rnn = layers.LSTM(3, dropout=0.3, recurrent_dropout=0.3, seed=1, stateful=True)
        return keras.Sequential([keras.Input(batch_shape=X.shape), rnn, layers.Dense(2)])

    model = kx.ExtGradModel(seeded(make), hooks=kx.Scale(1.0, at=layers.LSTMCell))
    plain = kx.ExtGradModel(seeded(make))  # Stock `fit` on JAX forgets the state.
    assert_close(after_steps(model, X, Y, **mode), after_steps(plain, X, Y, **mode))


class Logs(kx.GradientHook):
    def on_activation(self, activation, ctx):
        ctx.log("mean", activation[0])


@pytest.mark.needs("xla")
@pytest.mark.parametrize(
    ("hook", "message"),
    [
        (lambda at: kx.Supply(lambda a, ctx: a, host=True, at=at), "calls Python code"),
        (lambda at: kx.Lambda(lambda g, ctx: ctx.output_gradient[0], at=at), "output_gradient"),
        (lambda at: Logs(at=at), "logs, accumulates or adds a loss in `on_activation`"),
    ],
)
def test_what_cannot_leave_a_compiled_loop_is_refused(hook, message):
    model = hooked(net_of(lambda: layers.SimpleRNN(3)), hook(layers.SimpleRNNCell))
    with pytest.raises(ValueError, match=f"(?s){message}.*unroll=True"):
        model.train_on_batch(X, Y)


def test_a_derivative_through_a_hooked_cell_is_true_or_refused(mode):
    def penalty(model):
        def loss(y, output):
            return ops.sum(ops.square(kx.grad(model.wrapped)(X)))

        return native.compiled(lambda: model.gradients(X, loss=loss).loss, **mode)()

    net = net_of(lambda: layers.SimpleRNN(3))
    expected = penalty(hooked(net))
    model = hooked(net, kx.Reverse(3.0, at=layers.SimpleRNNCell))
    if not supports("cell-second-order") and "run_eagerly" not in mode:
        with pytest.raises(ValueError, match=r"no second derivative.*unroll=True"):
            penalty(model)
    else:
        with pytest.warns(UserWarning, match="also takes a derivative"):
            assert_close(penalty(model), expected)


def test_a_loop_that_no_gradient_reaches():
    x = keras.Input((5, 3))
    net = keras.Model(x, [layers.SimpleRNN(2)(x), layers.Dense(2)(x[:, 0])])
    found = kx.ExtGradModel(net).record(X).backward([None, Y]).weights
    assert_close(found, [None, None, None, X[:, 0].T @ Y, Y.sum(0)])
