"""`epsilon` is that of the steps that were really run, or it raises."""

import keras
import numpy as np
import pytest
from keras import layers, ops

import keras_extgrad as kx
from keras_extgrad.compat.keras import sync_state
from keras_extgrad.privacy.backends import framework
from tests.oracles import array, assert_close, mlp, normal, state_of
from tests.privacy.test_dpsgd import X, Y, flat, one_step, private, spent, uncompiled
from tests.support import BACKEND

ZEROS = np.zeros((8, 32), "float32")


def blank(*more, **options):
    """A model whose gradients on `ZEROS` are zero, so that its updates are their noise."""
    stack = [layers.Dense(32, use_bias=False) for _ in range(2)]
    return private(*more, net=keras.Sequential([keras.Input((32,)), *stack]), **options)


def moves(model, data, **options):
    """What each step of `fit` adds to the first kernel."""
    seen = [model.get_weights()[0].ravel()]

    def note(batch, logs):
        sync_state(model)
        seen.append(model.get_weights()[0].ravel())

    model.fit(
        data,
        verbose=0,
        callbacks=[keras.callbacks.LambdaCallback(on_train_batch_end=note)],
        **options,
    )
    return list(np.diff(seen, axis=0))


def assert_unrelated(steps):
    assert np.abs(np.triu(np.corrcoef(steps), 1)).max() < 0.2


def assert_unknown(dp, reason=""):
    with pytest.raises(ValueError, match=f"is not known: .*{reason}"):
        dp.epsilon()


# What changes between steps


@uncompiled
def test_each_step_has_the_noise_and_the_account_of_its_own_batch_size_and_multiplier():
    model, dp = blank(noise_multiplier=2.0)
    large, small = (dp.batches(ZEROS, ZEROS, batch_size=size) for size in (4, 2))
    found = moves(model, large)
    dp.noise_multiplier, dp.expected_batch_size = 3.0, 1
    assert dp.epsilon() == spent((0.5, 2.0, 2))
    found += moves(model, large)
    before = model.get_weights()[0]
    one_step(model, small)
    found.append(model.get_weights()[0] - before)
    assert [step.std() for step in found] == pytest.approx([0.5, 0.5, 0.75, 0.75, 1.5], 0.1)
    assert dp.epsilon() == spent((0.5, 2.0, 2), (0.5, 3.0, 2), (0.25, 3.0, 1))


@uncompiled
def test_a_schedule_of_the_noise_is_followed_and_saved(tmp_path):
    schedule = keras.optimizers.schedules.ExponentialDecay(4.0, 1, 0.5)
    model, dp = blank(noise_multiplier=schedule)
    model.compile(keras.optimizers.SGD(1.0), "mse", steps_per_execution=2)
    [both] = moves(model, dp.batches(ZEROS, ZEROS, batch_size=4))
    assert both.std() == pytest.approx(np.hypot(4, 2) / 4, 0.1)
    model.save(tmp_path / "m.keras")
    [loaded] = keras.saving.load_model(tmp_path / "m.keras").hooks
    assert dp.epsilon() == loaded.epsilon() == spent((0.5, 4.0, 1), (0.5, 2.0, 1))
    assert float(loaded.noise_multiplier(2)) == 1


@uncompiled
def test_epsilon_under_a_schedule_is_within_0_02_of_that_of_opacus():
    from opacus.accountants import PRVAccountant

    # The last two multipliers are so near each other that they count as one kind.
    multipliers = [*np.linspace(4, 2.1, 8).tolist(), 2.0003, 2.0001]
    schedule = keras.optimizers.schedules.PiecewiseConstantDecay(list(range(9)), multipliers)
    model, dp = private(noise_multiplier=schedule, accountant="pld")
    history = model.fit(dp.batches(X, Y, batch_size=8), epochs=2, verbose=0).history
    oracle = PRVAccountant()
    oracle.history = [(multiplier, 0.2, 1) for multiplier in multipliers]
    assert history["dp/epsilon"][-1] == pytest.approx(oracle.get_epsilon(1e-5), abs=0.02)
    assert dp._account.entries()[-1] == (0.2, 2.0001, 2)


# Noise is used once


def test_no_noise_comes_again_after_freezing_a_layer_or_going_back_to_a_state_tree():
    model, dp = blank(seed=0)
    data = dp.batches(ZEROS, ZEROS, batch_size=4)
    found = moves(model, data)
    dp.noise_multiplier = 2.0
    tree = keras.tree.map_structure(np.array, model.get_state_tree("numpy_array"))
    found += moves(model, data)
    model.set_state_tree(tree)
    assert dp.epsilon() == spent((0.5, 1.1, 2), (0.5, 2.0, 2))
    assert [step.std() for step in found[1:3]] == pytest.approx([1.1 / 4, 2 / 4], 0.1)
    model.layers[1].trainable = False
    model.compile(keras.optimizers.SGD(1.0), "mse")
    assert_unrelated(found + moves(model, data, epochs=2))

    fresh, hook = blank()
    fresh.set_state_tree(tree)
    assert hook.epsilon() == spent((0.5, 1.1, 2))


@uncompiled
def test_a_step_that_a_later_hook_skips_is_counted_and_its_noise_is_not_used_again():
    class Skips(kx.GradientHook):
        def on_weight_gradients(self, grads, weights, ctx):
            ctx.log("first", grads[0][0, 0])
            ctx.log("rows", ctx.batch_size)

        def confirm_update(self, totals, ready, ctx):
            return ops.logical_not(ready)

    model, dp = blank(Skips(name="h"))
    data = dp.batches(ZEROS, ZEROS, batch_size=4)
    first, second = (one_step(model, data) for _ in range(2))
    assert first["h/first"] != second["h/first"] and dp.epsilon() == spent((0.5, 1.1, 2))
    assert first["h/rows"] == [4]  # The rows of a batch tell how many examples it has.


def test_each_word_of_the_secret_decides_the_noise():
    def noise(key):
        values, count = [ops.zeros((1000,))], ops.convert_to_tensor(0)
        return array(framework.with_noise(values, ops.ones(()), key, count)[0])

    assert_unrelated([noise(7 + key) for key in np.eye(5, 4, dtype="uint32") * 2**31])


# The account cannot be rewritten or passed by


def without_the_hook(model, dp):
    model.hooks = []
    model.train_on_batch(X, Y)
    model.hooks = [dp]


def inside_a_stock_model(model, dp):
    outer = keras.Sequential([keras.Input((3,)), model])
    outer.compile("sgd", "mse")
    with kx.paused():
        outer.train_on_batch(X, Y)


def as_before_the_hook(model, dp):
    model.wrapped.train_on_batch(X, Y)


def by_an_optimizer_of_pytorch(model, dp):
    import torch

    model.wrapped(X).sum().backward()
    torch.optim.SGD(model.parameters(), 0.1).step()


def on_another_hooks_batches(model, dp):
    one_step(model, kx.DPSGD(seed=0).batches(X, Y, batch_size=10))


@pytest.mark.parametrize(
    "train",
    [
        as_before_the_hook,
        *(
            pytest.param(train, marks=uncompiled)
            for train in (
                without_the_hook,
                inside_a_stock_model,
                by_an_optimizer_of_pytorch,
                on_another_hooks_batches,
            )
        ),
    ],
)
def test_epsilon_raises_once_the_weights_are_trained_in_another_way(train):
    model, dp = private(seed=0)
    if train is as_before_the_hook:  # Earlier training is not counted, and leaves a trace to reuse.
        model.wrapped.compile("sgd", "mse")
        train(model, dp)
    one_step(model, dp.batches(X, Y, batch_size=10))
    assert dp.epsilon() == spent((0.25, 1.1, 1))
    train(model, dp)
    assert_unknown(dp)
    fresh, hook = private()
    fresh.set_state_tree(model.get_state_tree())
    assert_unknown(hook)


@uncompiled
def test_variables_that_are_put_back_do_not_lower_epsilon():
    model, dp = private()
    data, start = dp.batches(X, Y, batch_size=20), [array(v).copy() for v in model.variables]
    model.fit(data, verbose=0)
    for variable, value in zip(model.variables, start, strict=True):
        variable.assign(value)
    model.fit(data, epochs=2, verbose=0)
    assert_unknown(dp, "put back from step 2 to 0")


@uncompiled
def test_two_runs_from_one_file_add_up_and_count_their_common_steps_once(tmp_path):
    path, (first, dp), (second, other) = tmp_path / "m.weights.h5", private(), private()
    one_step(first, dp.batches(X, Y, batch_size=10))
    first.save_weights(path), second.load_weights(path)
    one_step(first, dp.batches(X, Y, batch_size=10))
    one_step(second, other.batches(X, Y, batch_size=10))
    second.save_weights(path), first.load_weights(path), first.load_weights(path)
    assert dp.epsilon() == spent((0.25, 1.1, 3))


@uncompiled
@pytest.mark.filterwarnings("ignore:Sharding info not provided")
def test_an_orbax_checkpoint_neither_rewinds_the_account_nor_loses_it(tmp_path):
    model, dp = blank()
    data = dp.batches(ZEROS, ZEROS, batch_size=4)
    saver = keras.callbacks.OrbaxCheckpoint(tmp_path / "run", save_on_background=False)
    model.fit(data, verbose=0, callbacks=[saver])
    found = moves(model, data)
    model.load_weights(tmp_path / "run")
    assert_unrelated(found + moves(model, data))
    assert dp.epsilon() == spent((0.5, 1.1, 6))
    assert keras.saving.load_model(tmp_path / "run").hooks[0].epsilon() == spent((0.5, 1.1, 2))


@uncompiled
def test_a_state_tree_of_the_first_release_loads_and_as_then_tells_no_epsilon():
    """It has the count of the steps, but not the number of examples."""
    model, dp = private()
    settings = {"clip_norm": np.float32(1), "expected_batch_size": np.float32(4)}
    others = {**settings, "dp": {"steps": np.array([2, 0], "int32")}, "extgrad_step": np.int32(2)}
    weights = {"net": {"d1": {"kernel": np.ones((3, 2)), "bias": np.ones(2)}}}
    model.set_state_tree({"trainable_variables": weights, "non_trainable_variables": others})
    assert_close(model.get_weights(), [np.ones((3, 2)), np.ones(2)], 0)
    assert_unknown(dp)


@pytest.mark.skipif(BACKEND != "tensorflow", reason="The others have only one kind of integer.")
def test_no_variable_of_ours_is_one_that_tensorflow_keeps_off_a_gpu():
    """TensorFlow has no GPU kernel for an int32 variable."""
    hooks = [
        kx.Noise(0.1),
        kx.Clip(1.0),
        kx.DirectFeedback(at="d1"),
        kx.SyntheticGradient(at="d1"),
        kx.Monitor(every=1),
        kx.GradNorm(),
        kx.PCGrad(),
        kx.DPSGD(),
    ]
    for hook in hooks:
        model = kx.ExtGradModel(mlp(2, 2), hooks=hook)
        model.compile("sgd", "mse")
        model._hookset.plan_for(X, Y)
        assert hook.built
        assert {v.dtype for v in model.variables} <= {"float32", "int64"}


# The data reach the update only by the clipped sum


class SkipsSpikes(kx.GradientHook):
    def on_weight_gradients(self, grads, weights, ctx):
        return [g * ops.cast(sum(ctx.losses.values()) < 100, "float32") for g in grads]


class Checks(kx.GradientHook):
    def on_activation(self, activation, ctx):
        ctx.check(ops.max(activation) < 100, "Too large.")


class Remembers(kx.GradientHook):
    def on_gradient(self, grad, ctx):
        ctx.accumulate("most", ops.max(grad))

    def on_weight_gradients(self, grads, weights, ctx):
        return [g * ctx.totals["most"] for g in grads]


@uncompiled
@pytest.mark.parametrize(
    ("hook", "message"),
    [
        (SkipsSpikes, "'h' reads `ctx.losses`"),
        (Checks, "'h' calls `ctx.check`"),
        (lambda name: kx.Monitor(stop_on_nonfinite=True, name=name), "'h' would stop"),
        (Remembers, "attached hook 'h' sees the data"),
    ],
)
def test_a_hook_that_would_steer_the_update_by_the_data_is_refused(hook, message):
    model, dp = private(*([] if hook is Remembers else [hook(name="h")]))
    model.optimizer.build(model.trainable_variables)
    before, others = state_of(model), [hook(name="h")] if hook is Remembers else []
    with kx.attach(model.wrapped, others), pytest.raises(ValueError, match=message):
        model.train_on_batch(*dp.batches(X, Y, batch_size=10)[0])
    assert_close(state_of(model), before, 0)
    assert dp.epsilon() == 0


def in_a_hook(model, read):
    class Scaling(kx.GradientHook):
        def on_weight_gradients(self, grads, weights, ctx):
            return [grad * read() for grad in grads]

    model.hooks += (Scaling(),)


def in_the_rate(model, read):
    model.optimizer = keras.optimizers.SGD(read)


def in_the_clip_norm(model, read):
    model.hooks[0].clip_norm = lambda step: 1 + read()


def at_a_site(model, read):
    model.hooks += (kx.Scale(lambda step: 1 + read()),)


@pytest.mark.parametrize(
    "use",
    [
        in_a_hook,
        *(pytest.param(f, marks=uncompiled) for f in (in_the_rate, in_the_clip_norm, at_a_site)),
    ],
)
def test_a_metric_cannot_steer_the_update(use):
    model, dp = private()
    use(model, lambda: model.metrics[0].result())
    before = model.get_weights()
    with pytest.raises(ValueError, match="reads the metric 'loss/"):
        model.fit(dp.batches(X, Y, batch_size=10), verbose=0)
    assert_close(model.get_weights(), before, 0)


@uncompiled
def test_a_supplied_gradient_that_is_not_finite_for_one_example_skips_no_step():
    supply = kx.Supply(lambda output, ctx: output - ctx.y, per_example=True, mode="replace")
    model, dp = private(supply, clip_norm=1e6, noise_multiplier=0.0)
    (kernel, bias), y = model.get_weights(), np.concatenate([[[np.inf, 0]], Y[1:]])
    model.fit(dp.batches(X, y, batch_size=40), verbose=0)
    errors = (X @ kernel + bias - Y)[1:]
    assert_close(model.get_weights()[0], kernel - X[1:].T @ errors / 40, 1e-4)


# A private critic


class GAN(kx.ExtGradModel):
    def __init__(self, critic, update):
        super().__init__()
        self.critic, self.generator, self.update = critic, mlp(3, seed=1), update

    def fit_step(self, real, y, sample_weight):
        ones, fake = ops.ones_like(real[:, :1]), self.generator(ops.ones_like(real))
        self.update(self.critic, (real, ones, sample_weight), (fake, -ones))
        return {"rows": ops.sum(ones)}


def halves(critic, real, fake):
    critic.apply_gradients((critic.gradients(*real) + critic.gradients(*fake)) / 2)


def joined(critic, real, fake):
    fake = (*fake, ops.ones_like(real[2]))
    critic.apply_gradients(critic.gradients(*map(ops.concatenate, zip(real, fake, strict=True))))


def gan(update, **options):
    critic, dp = private(net=mlp(1), **options)
    model = GAN(critic, update)
    model.compile()
    return model, critic, dp


@pytest.mark.parametrize("update", [halves, pytest.param(joined, marks=uncompiled)])
def test_a_critic_in_a_step_of_ones_own_has_an_epsilon_and_batches_of_one_size(update):
    model, _, dp = gan(update)
    data = dp.batches(normal(400, 3), batch_size=100)
    history = model.fit(data, epochs=2, verbose=0).history
    assert history["dp/epsilon"] == [spent((0.25, 1.1, 4)), spent((0.25, 1.1, 8))]
    assert len({len(data[0][0]) for _ in range(200)}) == 1


@uncompiled
def test_a_critics_examples_are_summed_over_the_expected_size_and_scaled_with_their_noise():
    def real_only(critic, real, fake):
        critic.apply_gradients(critic.gradients(*real) / 2)

    model, critic, dp = gan(real_only, clip_norm=1e6, noise_multiplier=0.0)
    (x, _, weights), (kernel, bias) = (
        (batch := dp.batches(X, batch_size=10)[0]),
        critic.get_weights(),
    )
    model.train_on_batch(batch[0], None, batch[2])
    x = x[weights > 0]
    assert_close(critic.get_weights()[0], kernel - x.T @ (x @ kernel + bias - 1) / 10, 1e-4)

    critic, dp = blank(noise_multiplier=3.0)
    model = GAN(critic, None)
    model.fit_step = lambda *batch: critic.apply_gradients(critic.gradients(*batch) / 2) or {}
    model.compile()
    before = flat(critic.get_weights())
    model.train_on_batch(*dp.batches(ZEROS, ZEROS, batch_size=4)[0])
    assert (flat(critic.get_weights()) - before).std() == pytest.approx(3 / 4 / 2, 0.1)


def in_two_updates(critic, real, fake):
    halves(critic, real, fake), halves(critic, real, fake)


def twice_in_one(critic, real, fake):
    halves(critic, real, real)


def without_the_weights(critic, real, fake):
    halves(critic, real[:2], fake)


def edited(critic, real, fake):
    grads = critic.gradients(*real)
    grads.weights[0] = 10 * grads.weights[0]
    critic.apply_gradients(grads)


def with_an_unclipped_term(critic, real, fake):
    with kx.paused():
        raw = critic.gradients(*real)
    critic.apply_gradients(critic.gradients(*real) + raw)


@uncompiled
@pytest.mark.parametrize(
    "update", [in_two_updates, twice_in_one, without_the_weights, edited, with_an_unclipped_term]
)
def test_a_critic_has_no_epsilon_unless_it_uses_each_batch_once_as_it_was_clipped(update):
    model, _, dp = gan(update)
    model.fit(dp.batches(X, batch_size=40), verbose=0)
    assert_unknown(dp)
