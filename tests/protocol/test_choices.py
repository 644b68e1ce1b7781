"""Sites by glob, class, predicate and attribute, and the probabilities of attention."""

import keras
import numpy as np
import pytest
import torch
from keras import layers, ops

import keras_extgrad as kx
from tests.oracles import after_steps, assert_close, mlp, normal, seeded

X, Y = normal(4, 3), normal(4, 2, seed=1)


def blocks():
    inner = keras.Sequential(
        [layers.Dense(3, name="block2"), layers.ReLU(name="relu")], name="body"
    )
    x = keras.Input((3,))
    hidden = kx.tap(inner(layers.Dense(3, name="block1")(x)), "block_tap")
    return keras.Model(x, layers.Dense(2, name="head")(hidden))


def sites_of(at, net=None):
    hook = kx.Stop(at=at)
    kx.ExtGradModel(net or blocks(), hooks=hook).gradients(X, Y, loss="mse")
    return list(hook.spec.sites)


@pytest.mark.parametrize(
    ("at", "expected"),
    [
        ("block*", ["block1", "body/block2", "block_tap"]),
        ("block[12]", ["block1", "body/block2"]),
        ("body/*", ["body/block2", "body/relu"]),
        (layers.Dense, ["block1", "body/block2", "head"]),
        (lambda layer: getattr(layer, "units", 0) == 3, ["block1", "body/block2"]),
        (kx.input_of("block?"), ["input_of(block1)", "input_of(body/block2)"]),
        (kx.input_of(layers.ReLU), ["input_of(body/relu)"]),
        (["block1", layers.Dense], ["block1", "body/block2", "head"]),
    ],
)
def test_a_choice_comes_to_these_sites_and_a_file_holds_their_names(at, expected, tmp_path):
    assert sites_of(at) == expected
    model = kx.ExtGradModel(blocks(), hooks=kx.Scale(0.5, at=at))
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert [site.name for site in loaded.hooks[0].at] == expected
    assert_close(*(m.gradients(X, Y, loss="mse").weights for m in (model, loaded)), 0)


def test_a_choice_acts_once_at_each_site_and_can_be_read():
    plain, net = kx.ExtGradModel(mlp(4, 2)).gradients(X, Y, loss="mse", at="d*"), mlp(4, 2)
    model = kx.ExtGradModel(net, hooks=kx.Scale(0.5, at=[layers.Dense, "d*"]))
    found = model.gradients(X, Y, loss="mse", at=layers.Dense)
    assert_close(
        [found.at["d1"], found.at[net.layers[1]]], [plain.at["d1"] / 4, plain.at["d2"] / 2]
    )


def test_an_exact_name_wins_over_a_glob():
    x = keras.Input((3,))
    net = keras.Model(x, kx.tap(layers.Dense(2, name="d1")(x), "d*"))
    assert sites_of("d*", net) == ["d*"]


@pytest.mark.parametrize(
    "at", ["nothing*", layers.Conv2D, lambda layer: False, kx.attention_of("*")]
)
def test_a_choice_that_matches_nothing_raises(at):
    with pytest.raises(ValueError, match="matches no site"):
        sites_of(at)


def test_a_choice_finds_a_layer_in_time_distributed():
    stack = [layers.Reshape((3, 1)), layers.TimeDistributed(layers.Dense(1), name="t")]
    stack[1].layer.name = "each"
    net = keras.Sequential([keras.Input((3,)), *stack, layers.Flatten(), layers.Dense(2, name="d")])
    assert sites_of(layers.Dense, net) == ["t/each", "d"]


@keras.saving.register_keras_serializable("tests")
class Unnamed(kx.ExtGradModel):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.d1, self.rest = layers.Dense(3), [layers.Dense(3), layers.Dense(2)]

    def call(self, x):
        return self.rest[1](self.rest[0](self.d1(x)))


@pytest.mark.parametrize(("at", "stopped"), [("d1", 2), ("rest.0", 4), ("rest[1]", 6)])
def test_an_attribute_names_a_layer_that_has_no_name(at, stopped, tmp_path):
    model = Unnamed(hooks=kx.Stop(at=at))
    model(X)
    model.save(tmp_path / "model.keras")
    for one in (model, keras.saving.load_model(tmp_path / "model.keras")):
        found = one.gradients(X, Y, loss="mse").weights
        assert [bool(ops.any(g != 0)) for g in found] == [False] * stopped + [True] * (6 - stopped)
        assert list(one.hooks[0].spec.sites) == [at]


@pytest.mark.parametrize("way", ["plain", "nested", "loaded", "partitioned"])
def test_the_calls_of_a_shared_layer_are_in_the_order_in_which_they_were_written(way, tmp_path):
    d, e = (layers.Dense(1, use_bias=False, kernel_initializer="ones", name=n) for n in "de")
    first = keras.Sequential([d]) if way == "nested" else d
    a, b = keras.Input((1,)), keras.Input((1,))
    net = keras.Model([a, b], layers.Subtract()([e(first(a)), e(first(b))]))
    if way == "loaded":
        net.save(tmp_path / "net.keras")
        net = keras.saving.load_model(tmp_path / "net.keras")
    net = kx.partition(net, 1) if way == "partitioned" else net
    model = kx.ExtGradModel(net, hooks=kx.Lambda(lambda g, ctx: g * (ctx.call_index + 1), at="e"))
    ones = np.ones((1, 1))
    assert_close(model.record([ones, ones], at="d").backward(ones).at["d"], (ones, -2 * ones))


class Attending(keras.Model):
    def __init__(self, kind, causal=False):
        super().__init__()
        self.attention, self.causal = kind(), causal

    def call(self, x):
        return self.attention(x, x, use_causal_mask=self.causal)


SEQUENCES, TARGETS = normal(2, 4, 3), normal(2, 4, 3, seed=1)


@pytest.mark.parametrize("causal", [False, True])
def test_the_probabilities_of_attention_equal_pytorch(mode, causal):
    net = Attending(lambda: layers.MultiHeadAttention(2, 2, use_bias=False), causal)
    site = kx.attention_of(net.attention)
    model = kx.ExtGradModel(net, hooks=kx.Scale(0.25, at=site))
    model.compile("sgd", "mse", **mode)
    found = model.gradients(SEQUENCES, TARGETS, at=site)

    weights, x = (
        [torch.tensor(w, requires_grad=True) for w in net.get_weights()],
        torch.tensor(SEQUENCES),
    )
    query, key, value = (torch.einsum("bti,ihd->bhtd", x, weight) for weight in weights[:3])
    scores = query @ key.mT / 2**0.5 + causal * torch.full((4, 4), -1e9).triu(1)
    probabilities, seen = scores.softmax(-1), []
    probabilities.register_hook(lambda grad: seen.append(grad / 4) or grad / 4)
    output = torch.einsum("bhtd,hdo->bto", probabilities @ value, weights[3])
    ((output - torch.tensor(TARGETS)) ** 2).mean().backward()
    expected = [seen[0].numpy(), *(weight.grad.numpy() for weight in weights)]
    assert_close([found.at[site], *found.weights], expected, 1e-4)
    assert not any("softmax" in name for name in model.sites())


@pytest.mark.parametrize("is_attached", [False, True])
def test_attention_is_found_by_class_in_layers_that_are_not_built_yet(is_attached):
    net = seeded(Attending, lambda: layers.GroupQueryAttention(2, 2, 1))
    hook = kx.Stop(at=kx.attention_of(layers.GroupQueryAttention))
    model = net if is_attached and kx.attach(net, hook) else kx.ExtGradModel(net, hooks=hook)
    before, after = (after_steps(model, SEQUENCES, TARGETS, 1)[1] for _ in range(2))
    moved = [not np.array_equal(*pair) for pair in zip(before, after, strict=True)]
    assert moved == [False] * 4 + [True] * 4


def test_attention_of_another_layer_is_refused():
    with pytest.raises(ValueError, match="is a Dense, and `attention_of` takes"):
        sites_of(kx.attention_of("head"))
