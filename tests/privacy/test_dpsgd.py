"""`DPSGD` against Opacus and closed forms, and whether its privacy claim is true."""

import contextlib
import io
import zipfile

import keras
import numpy as np
import pytest
from keras import layers, ops

import keras_extgrad as kx
from tests.native import replicas
from tests.oracles import array, assert_close, mlp, normal, seeded, state_of
from tests.per_example.models import SPARSE, Case, shaken, stack
from tests.per_example.test_factors import Bounded, step_of
from tests.support import BACKEND

X, Y = normal(40, 3), normal(40, 2, seed=1)
once = pytest.mark.once
# For steps that run alike on every backend. The others would spend seconds on compiling each.
uncompiled = pytest.mark.skipif(BACKEND != "torch", reason="It does not depend on the backend.")


def private(*others, net=None, **options):
    dp = kx.DPSGD(**{"accountant": "rdp", "name": "dp", **options})
    model = kx.ExtGradModel(net or mlp(2), hooks=[dp, *others])
    model.compile(keras.optimizers.SGD(1.0), "mse")
    return model, dp


def spent(*entries):
    """The Rényi accountant's epsilon for entries of a rate, a multiplier and a number of steps."""
    import dp_accounting as peer

    accountant = peer.rdp.RdpAccountant()
    for rate, multiplier, steps in entries:
        accountant.compose(
            peer.PoissonSampledDpEvent(rate, peer.GaussianDpEvent(multiplier)), steps
        )
    return pytest.approx(accountant.get_epsilon(1e-5), 1e-9)


def one_step(model, batches):
    return model.fit(batches, steps_per_epoch=1, verbose=0).history


def flat(arrays):
    return np.concatenate([array(a).ravel() for a in arrays])


# The step


def test_without_noise_a_step_is_that_of_opacus():
    import torch
    from opacus import GradSampleModule
    from opacus.optimizers import DPOptimizer
    from torch import nn

    body = [layers.Conv1D(4, 3, activation="tanh"), layers.LayerNormalization(epsilon=1e-5)]
    net = shaken(keras.Sequential([keras.Input((3, 2)), *body, layers.Flatten(), layers.Dense(3)]))
    twin = nn.Sequential(
        nn.Conv1d(2, 4, 3), nn.Tanh(), nn.Flatten(), nn.LayerNorm(4), nn.Linear(4, 3)
    )
    for parameter, value in zip(twin.parameters(), net.get_weights(), strict=True):
        parameter.data = torch.tensor(value.T.copy())
    x, y, module = normal(8, 3, 2), np.arange(8) % 3, GradSampleModule(twin)
    options = {"noise_multiplier": 0.0, "max_grad_norm": 2.5, "expected_batch_size": 8}
    optimizer = DPOptimizer(torch.optim.SGD(module.parameters(), 1.0), **options)
    nn.functional.cross_entropy(module(torch.tensor(x).mT), torch.tensor(y)).backward()
    optimizer.step()

    step_of(Case(net, x, y, SPARSE), kx.DPSGD(2.5, 0.0))
    theirs = flat(parameter.detach().numpy().T for parameter in twin.parameters())
    assert np.abs(flat(net.get_weights()) - theirs).max() < 1e-5


@pytest.mark.parametrize(
    "spread",
    [
        "one device",
        "micro-batches",
        pytest.param("replicas", marks=pytest.mark.needs("local-replicas")),
    ],
)
def test_the_noise_is_added_once_also_to_rows_of_an_embedding_that_were_not_used(spread):
    with replicas() if spread == "replicas" else contextlib.nullcontext():
        net = keras.Sequential([keras.Input((), dtype="int32"), layers.Embedding(2001, 10)])
        dp = kx.DPSGD(0.5, 3.0, seed=0)
        model = kx.ExtGradModel(net, hooks=dp, micro_batches=1 + 2 * (spread == "micro-batches"))
        model.compile(keras.optimizers.SGD(1.0), "mse")
        batches, tables = dp.batches(np.zeros(40, "int32"), normal(40, 10), batch_size=10), []
        for _ in range(3):
            tables.append(net.get_weights()[0][1:].ravel())
            one_step(model, batches)
    first, second = np.diff(tables, axis=0) / (0.5 * 3.0 / 10)
    assert abs(first.std() - 1) < 0.02 and abs(first.mean()) < 0.03
    assert abs(np.mean(first**4) - 3) < 0.25 and abs(np.mean(first * second)) < 0.03
    assert dp.epsilon(accountant="rdp") == spent((0.25, 3.0, 3))


def test_each_weight_has_noise_of_its_own(mode):
    net = mlp(100, 100, inputs=100)
    case = Case(net, normal(2, 100), normal(2, 100), weights=np.zeros(2, "float32"))
    first, _, second, _ = step_of(case, kx.DPSGD(2.0, 1.0, seed=0), **mode)[0]
    assert abs(second.std() - 1) < 0.03 and abs(np.mean(first * second)) < 0.04


def test_a_drawn_batch_gives_its_examples_sum_over_the_expected_size():
    def make():
        return stack((3,), layers.Dense(4, activity_regularizer="l2"), rows=40)

    case, twin, dp = seeded(make), seeded(make), kx.DPSGD(1e6, 0.0, seed=0)
    x, y, weights = dp.batches(case.x, case.y, batch_size=10)[0]
    drawn = Case(twin.net, x[weights > 0], y[weights > 0])
    assert len(drawn.x) not in (10, len(x))
    expected = [g.sum(0) / 10 for g in drawn.one_by_one()]
    assert_close(step_of(Case(case.net, x, y, weights=weights), dp)[0], expected, 1e-4)


def random_model(random):
    choices = [
        lambda: layers.Dense(random.integers(2, 12).item(), "relu"),
        lambda: layers.Conv1D(random.integers(2, 12).item(), 2, padding="same"),
        layers.LayerNormalization,
        lambda: layers.Dropout(0.3, seed=0),
        lambda: layers.SimpleRNN(3, return_sequences=True),
    ]
    return stack((3, 8), *(choices[index]() for index in random.integers(len(choices), size=3)))


@pytest.mark.parametrize("seed", range(12))
def test_no_change_of_one_example_moves_the_sum_by_more_than_twice_the_bound(seed):
    case = random_model(random := np.random.default_rng(seed))
    model = kx.ExtGradModel(case.net, hooks=kx.DPSGD(0.1, 0.0))

    def total(x, y):
        return flat(model.gradients(x, y, loss="mse").weights) * len(x)

    usual, moves = total(case.x, case.y), []
    for size in (-1, 1e-30, 1e4, 1e12, 1e30, np.inf, np.nan):
        for wild in ("x", "y"):
            data = {"x": case.x.copy(), "y": case.y.copy()}
            data[wild][random.integers(len(case.x))] *= np.float32(size)
            moves.append(np.linalg.norm(total(**data) - usual))
    assert 0.05 < np.max(moves) <= 0.2 * (1 + 1e-4)


@pytest.mark.parametrize("scaled", [False, True])
def test_an_example_that_is_not_finite_counts_as_zero_and_skips_no_step(scaled):
    def make():
        return stack((3,), layers.Dense(4, "tanh", name="low"))

    case, clean, sgd = seeded(make), seeded(make), keras.optimizers.SGD(1.0)
    expected = [np.delete(g, 1, 0).sum(0) / len(g) for g in clean.one_by_one()]
    case.x[1, 0] = np.nan
    optimizer = keras.optimizers.LossScaleOptimizer(sgd) if scaled else sgd
    hooks = [kx.DPSGD(1e6, 0.0), kx.Scale(1.0, at="low")]
    assert_close(step_of(case, hooks, optimizer=optimizer)[0], expected, 1e-4)


# Sampling


@once
def test_each_example_is_drawn_by_its_own_coin_and_the_sizes_are_few():
    batches = kx.DPSGD(seed=0).batches(np.arange(1000), batch_size=100)
    drawn = [batches[0] for _ in range(2000)]
    taken = np.array([np.bincount(x[weights > 0], minlength=1000) for x, _, weights in drawn])
    assert len(batches) == len(list(batches)) == 10 and taken.max() == 1
    assert abs(taken.sum(1).mean() - 100) < 1 and abs(taken.sum(1).var() / 90 - 1) < 0.1
    assert abs(taken.sum(0).var() / 180 - 1) < 0.15
    assert len({len(x) for x, _, _ in drawn}) <= 3 < len(set(taken.sum(1)))


def test_fit_takes_empty_batches_and_data_as_users_pass_it():
    import pandas

    found = []
    for x, y in ((X[:6], Y[:6]), (pandas.DataFrame(X[:6].astype("float64")), Y[:6].tolist())):
        model, dp = private(seed=3)
        history = model.fit(dp.batches(x, y, batch_size=1), epochs=2, verbose=0).history
        found.append(model.get_weights())
    assert any(weights.max() <= 0 for *_, weights in private(seed=3)[1].batches(x, y, batch_size=1))
    assert history["dp/epsilon"] == [spent((1 / 6, 1.1, n)) for n in (6, 12)]
    assert np.isfinite(history["loss"]).all()
    assert_close(*found, 0)


def test_the_logged_loss_does_not_count_the_filling():
    model, dp = private(noise_multiplier=0.0, clip_norm=0.0, seed=0)
    x, y = np.ones((400, 3)), np.ones((400, 2))
    [loss] = model.fit(dp.batches(x, y, batch_size=400), verbose=0).history["loss"]
    assert loss == pytest.approx(model.evaluate(x, y, verbose=0), 1e-4)


def test_a_model_without_labels_trains():
    class Reconstructs(keras.Layer):
        def call(self, x):
            self.add_loss(ops.mean(x**2))
            return x

    dp = kx.DPSGD(1e6, 0.0)
    net = keras.Sequential([keras.Input((3,)), layers.Dense(1, use_bias=False), Reconstructs()])
    model, [kernel] = kx.ExtGradModel(net, hooks=dp), net.get_weights()
    model.compile(keras.optimizers.SGD(1.0))
    model.fit(dp.batches(X, batch_size=40), verbose=0)
    assert_close(net.get_weights(), [kernel - 2 * X.T @ X @ kernel / 40], 1e-4)


# Accounting


@once
@pytest.mark.parametrize(
    ("setting", "expected"),
    [((0.0025, 1.3, 6000), (0.640, 0.724)), ((0.04, 1.5, 2250), (6.77, 7.33))],
)
def test_epsilon_has_the_known_values(setting, expected):
    rate, noise, steps = setting
    dp = kx.DPSGD(noise_multiplier=noise)
    dp.load_own_variables({"steps": [steps, 0], "runs": [(1, rate, noise, steps)]})
    assert (dp.epsilon(1e-5), dp.epsilon(1e-5, accountant="rdp")) == pytest.approx(expected, 2e-3)


@once
def test_for_budget_finds_the_least_noise_that_keeps_it():
    options = {"epsilon": 7.33, "delta": 1e-5, "examples": 5000, "batch_size": 200, "epochs": 90}
    dp = kx.DPSGD.for_budget(**options, clip_norm=1.0, accountant="rdp")
    assert dp.noise_multiplier == pytest.approx(1.5, abs=3e-3)
    assert spent((0.04, dp.noise_multiplier, 2250)).expected <= 7.33
    with pytest.raises(ValueError, match=r"5000 examples.*from 4000"):
        dp.batches(np.zeros(4000), batch_size=200)


def by_hand(model, batches):
    model.apply_gradients(model.gradients(*batches[0]))


def on_a_drawn_batch(model, batches):
    model.train_on_batch(*batches[0])


@pytest.mark.parametrize(
    "train",
    [
        lambda model, _: model.fit(X, Y, verbose=0),
        lambda model, _: model.train_on_batch(X, Y, np.arange(40.0)[::-1].copy()),
        by_hand,
        on_a_drawn_batch,
    ],
)
def test_epsilon_raises_after_any_other_step_also_from_a_file(train, tmp_path):
    model, dp = private()
    train(model, dp.batches(X, Y, batch_size=10))
    model.save(tmp_path / "m.keras")
    for hook in (dp, keras.saving.load_model(tmp_path / "m.keras").hooks[0]):
        with pytest.raises(ValueError, match="is not known"):
            hook.epsilon(1e-5)


def test_epsilon_survives_files_and_is_not_returned_by_earlier_weights(tmp_path):
    model, dp = private()
    start = model.get_weights()
    model.save_weights(tmp_path / "start.weights.h5")
    model.fit(dp.batches(X, Y, batch_size=10), verbose=0)
    model.save(tmp_path / "m.keras"), model.save_weights(tmp_path / "m.weights.h5")
    model.set_weights(start), model.load_weights(tmp_path / "start.weights.h5")
    fresh = private()[0]
    fresh.load_weights(tmp_path / "m.weights.h5")
    for resumed in (model, keras.saving.load_model(tmp_path / "m.keras"), fresh):
        [hook] = resumed.hooks
        assert hook.epsilon() == spent((0.25, 1.1, 4))
        history = resumed.fit(hook.batches(X, Y, batch_size=10), verbose=0).history
        assert history["dp/epsilon"] == [spent((0.25, 1.1, 8))]

    other, hook = private(noise_multiplier=5.0)
    other.load_weights(tmp_path / "m.weights.h5")
    other.fit(hook.batches(X, Y, batch_size=20), verbose=0)
    assert hook.epsilon() == spent((0.25, 1.1, 4), (0.5, 5.0, 2))


def test_only_a_seed_repeats_a_run_and_no_file_holds_it(tmp_path):
    def trained(model):
        keras.utils.set_random_seed(0)
        model.train_on_batch(*(batch := model.hooks[0].batches(X, Y, batch_size=10)[0]))
        return batch[0].tobytes(), flat(model.get_weights()).tobytes()

    seed, path = 1_234_567_891, tmp_path / "m.keras"
    (model, dp), again = private(seed=seed), private(seed=seed)[0]
    model.save(path)
    runs = [trained(m) for m in (model, again, *map(keras.saving.load_model, (path, path)))]
    assert runs[0] == runs[1] and all(len(set(column)) == 3 for column in zip(*runs, strict=True))
    model.save(path)
    with zipfile.ZipFile(io.BytesIO(path.read_bytes())) as archive:
        content = b"".join(map(archive.read, archive.namelist()))
    for secret in (b"%d" % seed, np.int32(seed).tobytes(), dp._account.key[:1].tobytes()):
        assert secret not in content


# Refusals


class Peak(keras.Layer):
    def build(self, shape):
        self.peak = self.add_weight((), "ones", trainable=False, name="peak")

    def call(self, x):
        self.peak.assign(ops.maximum(100 * self.peak, ops.max(x)))
        return x


class OnWeights(kx.GradientHook):
    def on_weight_gradients(self, grads, weights, ctx):
        return [ops.sign(g) for g in grads]


@pytest.mark.parametrize(
    ("layer", "hooks", "message"),
    [
        (layers.BatchNormalization, lambda dp: [dp], "layer 'odd' mixes"),
        (Peak, lambda dp: [dp], "assigns '.*odd/peak'"),
        (layers.Identity, lambda dp: [dp, kx.SyntheticGradient(at="odd", name="h")], "hook 'h'"),
        (layers.Identity, lambda dp: [OnWeights(name="h"), dp], "hook 'h'.*List it after"),
        (layers.Identity, lambda dp: [dp, Bounded(name="h")], "hook 'h' weighs"),
        (layers.Identity, lambda dp: [dp, kx.Supply(np.sign, host=True, name="h")], "'h' hands"),
    ],
)
def test_what_could_leak_is_refused_by_name_before_any_change(layer, hooks, message):
    case, dp = stack((3,), layers.Dense(3), layer(name="odd"), rows=40), kx.DPSGD()
    model = kx.ExtGradModel(case.net, hooks=hooks(dp))
    model.compile("sgd", "mse")
    model.optimizer.build(model.trainable_variables)
    before = state_of(model)
    with pytest.raises(ValueError, match=message):
        model.fit(dp.batches(X, Y, batch_size=10), verbose=0)
    assert_close(state_of(model), before, 0)


def test_hooks_that_cannot_leak_are_allowed():
    model, dp = private(OnWeights(), kx.Monitor(), kx.Clip(1.0, per_example=True))
    before = flat(model.get_weights())
    one_step(model, dp.batches(X, Y, batch_size=10))
    assert_close(np.abs(flat(model.get_weights()) - before), np.ones_like(before))
    assert dp.epsilon() > 0


@once
@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: kx.DPSGD(noise_multiplier=-1), "noise_multiplier.*-1"),
        (lambda: kx.DPSGD(clip_norm=-1), "clip_norm.*-1"),
        (lambda: kx.DPSGD().epsilon(delta=2), "delta.*2"),
        (lambda: kx.DPSGD(accountant="gdp"), "accountant.*gdp"),
        (lambda: kx.DPSGD().batches(X, Y[:7], batch_size=4), r"\(7,\), \(40,\)"),
        (lambda: kx.DPSGD().batches(X, Y, batch_size=64), "64.*40"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.needs("raising-steps")
def test_a_bound_that_falls_below_zero_is_refused():
    model, dp = private(clip_norm=lambda step: -1.0)
    with pytest.raises(ValueError, match="`clip_norm` schedule of 'dp' fell below 0"):
        model.fit(dp.batches(X, Y, batch_size=8), verbose=0)
    assert_close(model.get_weights()[:2], mlp(2).get_weights(), 0)
