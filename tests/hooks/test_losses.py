"""The hooks that balance losses, against published values, TorchJD and NumPy."""

import keras
import numpy as np
import pytest
from keras import layers, ops

import keras_extgrad as kx
from tests.core.test_per_loss import PENALTY, X, branched, by_hand, of_trunk, sgd_step, targets
from tests.hooks.training import EAGER, FIT, assert_resumes, mirrored
from tests.oracles import array, assert_close

HOOKS = {"UPGrad": kx.UPGrad, "PCGrad": kx.PCGrad, "MGDA": kx.MGDA, "CAGrad": kx.CAGrad}


def combining(hook, count, size, middle=lambda x: x, **mode):
    """A function that gives what `hook` makes of the rows of a matrix, as the losses' gradients."""
    x = keras.Input((1,))
    shared = middle(layers.Dense(size, use_bias=False, name="shared")(x))
    model = kx.ExtGradModel(x, [layers.Identity()(shared) for _ in range(count)], hooks=hook)
    model.compile(keras.optimizers.SGD(1.0), [lambda y, out: ops.sum(y * out, -1)] * count, **mode)

    def combine(matrix):
        model.set_weights([np.zeros_like(weight) for weight in model.get_weights()])
        model.train_on_batch(np.ones((1, 1)), list(np.float32(matrix)[:, None]))
        return -model.get_weights()[0][0]

    return combine


def peer(name, matrix):
    import torch
    from torchjd import aggregation

    options = {"CAGrad": {"c": 0.5}, "MGDA": {"epsilon": 1e-9, "max_iters": 20_000}}.get(name, {})
    return getattr(aggregation, name)(**options)(torch.tensor(matrix, dtype=torch.float64)).numpy()


@pytest.mark.parametrize(
    ("name", "a", "b"),
    [
        ("UPGrad", 0.2929, 1.9004),
        ("PCGrad", 0.5848, 3.8012),
        ("MGDA", 0, 1),
        ("CAGrad", 0.1835, 1.2041),
    ],
)
def test_known_values_and_degenerate_gradients(name, a, b, mode):
    combine, g = combining(HOOKS[name](), 2, 3, **mode), np.array([3.0, -1, 2])
    for scale in (1, 1e-12, 1e12):
        found = combine(scale * np.array([[-4, 1, 1], [6, 1, 1]])) / scale
        assert found == pytest.approx([a, b, b], abs=1e-3)
    equal = {"PCGrad": 2, "CAGrad": 1.5}.get(name, 1)
    assert combine([g, g]) == pytest.approx(equal * g, abs=1e-3)
    assert combine([g, -g]) == pytest.approx(0 * g, abs=1e-3)
    assert combine([0 * g, 0 * g]) == pytest.approx(0 * g)
    assert np.abs(combine([g, 0 * g])).max() <= 3


@pytest.mark.parametrize(("count", "size"), [(2, 5), (3, 8), (5, 20), (12, 40)])
@pytest.mark.parametrize("name", ["UPGrad", "MGDA", "CAGrad"])
def test_random_matrices_give_what_torchjd_gives(name, count, size):
    combine, random = combining(HOOKS[name](), count, size), np.random.default_rng(count)
    for spread in (0, 0, 0.5, 0.5):
        matrix = random.normal(size=(count, size)) * np.exp(spread * random.normal(size=(count, 1)))
        expected = peer(name, matrix)
        tolerance = 1e-2 if name == "MGDA" else 1e-3  # Its Frank-Wolfe solver ends early.
        assert np.abs(combine(matrix) - expected).max() < tolerance * np.abs(expected).max()


def test_mgda_is_optimal_at_any_scales_and_with_more_losses_than_dimensions():
    random = np.random.default_rng(0)
    for count, size in ((4, 9), (6, 3)):
        combine = combining(kx.MGDA(), count, size)
        for _ in range(10):
            matrix = random.normal(0.7, size=(count, size)) * 10 ** random.uniform(
                -2, 2, (count, 1)
            )
            found, lengths = combine(matrix), np.linalg.norm(matrix, axis=1)
            # At the shortest point of a convex hull, no corner lies on the origin's side.
            assert np.all(matrix @ found - found @ found > -1e-3 * lengths * lengths.min())


@pytest.mark.parametrize(
    ("at", "policy", "micro_batches", "replicas"),
    [
        ("trunk", "mixed_float16", 1, False),
        (None, "float32", 2, False),
        pytest.param(None, "float32", 1, True, marks=pytest.mark.needs("tf-distribute")),
    ],
)
@pytest.mark.parametrize(
    "name",
    ["UPGrad", "MGDA", "CAGrad"],
)
def test_a_step_combines_the_shared_gradients_alone(name, at, policy, micro_batches, replicas):
    keras.config.set_dtype_policy(policy)
    with mirrored(replicas):
        optimizer = keras.optimizers.SGD(0.1)
        if policy != "float32":
            optimizer = keras.optimizers.LossScaleOptimizer(optimizer, 128.0)
        model = branched(HOOKS[name](at=at), optimizer=optimizer, micro_batches=micro_batches)
    weights = model.get_weights()
    model.fit(X, targets(), **FIT)
    grads = [grad if at else np.vstack(of_trunk(grad)) for _, grad, _ in by_hand(weights).values()]
    total = peer(name, np.array([grad.ravel() for grad in grads])).reshape(-1, 2)
    expected = sgd_step(weights, of_trunk(total) if at else [total[:3], total[3]])
    assert_close(model.get_weights(), expected, 1e-3 if policy == "float32" else 1e-2)


@pytest.mark.parametrize("at", [None, "shared"])
def test_the_rounding_of_a_large_loss_does_not_drown_a_small_one(at):
    keras.config.set_dtype_policy("mixed_bfloat16")
    # bfloat16 holds each row exactly, but their sum only as the first.
    matrix = np.array([[4096.0, 4096, 4096], [1, 2, 3]])
    combine = combining([kx.MGDA(at=at), kx.Monitor(at="shared")], 2, 3)
    assert combine(matrix) == pytest.approx(matrix[1], abs=1e-2)


def test_nor_does_it_in_a_model_with_code_of_its_own_or_beside_another_hook():
    keras.config.set_dtype_policy("mixed_bfloat16")
    matrix = np.array([[4096.0, 4096, 4096], [1, 2, 3]])
    same = kx.Lambda(lambda grad, ctx: 1 * grad, at="shared")
    combine = combining([same, kx.MGDA()], 2, 3, layers.Lambda(lambda x: x))
    assert combine(matrix) == pytest.approx(matrix[1], abs=1e-2)


def test_an_overflow_skips_the_step():
    optimizer = keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(0.1), 1e38)
    model = branched(kx.MGDA(), optimizer=optimizer)
    before = model.get_weights()
    model.train_on_batch(1e3 * X, targets())
    assert_close(model.get_weights(), before, 0)


def gradnorm_steps(weights, steps, at):
    """Algorithm 1 of the paper, with plain descent for the loss weights."""
    shares, first, used = np.ones(2), None, []
    for _ in range(steps):
        losses, grads, heads = zip(*by_hand(weights).values(), strict=True)
        first = np.array(losses) if first is None else first
        norms = np.array([np.linalg.norm(g if at else np.vstack(of_trunk(g))) for g in grads])
        kernel, bias = of_trunk(sum(w * g for w, g in zip(shares, grads, strict=True)))
        heads = heads if at else [w * g for w, g in zip(shares, heads, strict=True)]
        total = [kernel + 2 * PENALTY * weights[0], bias, *heads]
        weights, ratios = [w - 0.1 * g for w, g in zip(weights, total, strict=True)], losses / first
        wanted = np.mean(shares * norms) * (ratios / ratios.mean()) ** 1.5
        used.append(shares)
        shares = shares - 0.02 * np.sign(shares * norms - wanted) * norms
        shares = 2 * shares / shares.sum()
    return weights, np.array(used)


@pytest.mark.parametrize(
    ("at", "micro_batches", "replicas"),
    [
        (None, 1, False),
        ("trunk", 2, False),
        pytest.param("trunk", 1, True, marks=pytest.mark.needs("tf-distribute")),
    ],
)
def test_gradnorm_follows_the_paper_and_logs_its_weights(at, micro_batches, replicas):
    with mirrored(replicas):
        hook = kx.GradNorm(optimizer=keras.optimizers.SGD(0.02), at=at, name="gn")
        model = branched(micro_batches=micro_batches)
        expected, shares = gradnorm_steps(model.get_weights(), 6, at)
        model.hooks = hook
    history = model.fit(X, targets(), epochs=6, **FIT).history
    assert_close(model.wrapped.get_weights(), expected, 1e-4)
    assert_close(np.transpose([history["gn/a"], history["gn/b"]]), shares, 1e-4)


def test_gradnorm_evens_out_losses_of_very_different_scales():
    model = branched(optimizer=keras.optimizers.SGD(0.0))
    model.hooks = hook = kx.GradNorm(at="trunk", name="gn")
    labels = {"a": 1e3 * targets()["a"], "b": targets()["b"]}
    history = model.fit(X, labels, epochs=150, **FIT).history
    model.hooks = []
    found = model.gradients(X, labels, at="trunk", per_loss=True)
    a, b = (np.linalg.norm(array(found[name].at["trunk"])) for name in "ab")
    assert a > 100 * b and min(history["gn/a"]) > 0 and len(hook.weights) > 2
    assert 0.1 < np.mean(history["gn/a"][-50:]) * a / (np.mean(history["gn/b"][-50:]) * b) < 10


@pytest.mark.parametrize("make", [kx.GradNorm, lambda: kx.CAGrad(0.3)])
def test_training_resumes_exactly(make, tmp_path):
    model = branched(heads="abc", run_eagerly=EAGER)
    model.hooks = make()
    assert_resumes(model, [(X, targets("abc"))] * 4, tmp_path)


def test_a_hook_sees_each_loss_and_can_keep_state_for_each_weight():
    class Sums(kx.GradientHook):
        def build(self, shapes):
            self.sums = [self.add_weight(w.shape, "zeros") for w in self.spec.weights]

        def on_gradient(self, grad, ctx):
            ctx.accumulate("b", ctx.losses["b"])

        def on_weight_gradients(self, grads, weights, ctx):
            ctx.accumulate("grads", grads)

        def on_update(self, totals, ctx):
            ctx.log(["parts", "whole"], ops.stack([totals["b"], ctx.losses["b"]]))
            for total, grad in zip(self.sums, totals["grads"], strict=True):
                total.assign_add(grad)

    model = branched(micro_batches=2)
    (loss, _, head), model.hooks = by_hand(model.get_weights())["b"], Sums(at="b", name="s")
    logs = model.train_on_batch(X, targets(), return_dict=True)
    assert_close([logs["s/parts"], logs["s/whole"], *model.hooks[0].sums], [loss, loss, head])


def test_lambda_edits_a_gradient_in_numpy_also_in_place():
    def double(grad, ctx):
        ctx.log("size", np.abs(ctx.activation).max())
        grad *= 2

    hooks = [kx.Lambda(fn, at="trunk", host=True) for fn in (double, lambda g, _: np.flip(g, 1))]
    model = branched(*hooks)
    weights = model.get_weights()
    history = model.fit(X, targets(), **FIT).history
    total = 2 * sum(grad for _, grad, _ in by_hand(weights).values())[:, ::-1]
    assert_close(model.get_weights(), sgd_step(weights, of_trunk(total)))
    assert_close(history[f"{hooks[0].name}/size"], [np.abs(X @ weights[0]).max()])


def test_a_hook_at_the_output_leaves_each_head_its_own_gradient(mode):
    x = keras.Input((1,))
    trunk, *heads = [layers.Dense(1, use_bias=False, kernel_initializer="ones") for _ in range(3)]
    shared = trunk(x)
    model = kx.ExtGradModel(x, [head(shared) for head in heads], hooks=[kx.UPGrad(), kx.Scale(0.5)])
    model.compile(keras.optimizers.SGD(0.1), ["mse", "mse"], **mode)
    model.train_on_batch(np.ones((2, 1)), [np.zeros((2, 1))] * 2)
    assert_close([array(head.kernel).item() for head in heads], [0.9, 0.9])
