"""Uses each private name of JAX as the package does."""

import pytest

from tests.compat.stack import running_code
from tests.support import BACKEND

if BACKEND != "jax":
    pytest.skip("They run with the JAX backend.", allow_module_level=True)

import jax
import jax.extend
from jax.interpreters import ad

from keras_extgrad.compat import jax as private
from keras_extgrad.compat import keras as private_keras


def with_jvp(function):
    wrapped = jax.custom_jvp(function)
    wrapped.defjvps(lambda tangent, *_: tangent)
    return wrapped


def with_vjp(function):
    wrapped = jax.custom_vjp(function)
    wrapped.defvjp(lambda x: (x, None), lambda _, gradient: (gradient,))
    return wrapped


@pytest.mark.parametrize(
    ("wrap", "replaces"),
    [(jax.checkpoint, True), (with_jvp, True), (with_vjp, True), (jax.jit, False)],
)
def test_a_function_with_another_derivative_is_recognised_from_inside(wrap, replaces):
    found = []
    wrap(lambda x: found.append(bool(running_code() & private.replacers)) or x)(1.0)
    assert found == [replaces]


def test_only_the_trace_of_jit_is_compiling():
    def noting(x):
        found.append(private.is_compiling(jax.extend.core.find_top_trace(())))
        return x

    found, x = [], jax.numpy.ones(1)
    noting(x), jax.vmap(noting)(x), jax.jvp(noting, (x,), (x,)), jax.linearize(noting, x)
    jax.jit(noting)(x)
    assert found == [False, False, False, False, True]


def test_a_linear_function_is_transposed():
    traced = jax.make_jaxpr(lambda x: 3 * x)(1.0)
    unknowns = [ad.UndefinedPrimal(aval.to_ct_aval()) for aval in traced.in_avals]
    [gradient] = private.backward_pass(traced.jaxpr, traced.consts, unknowns, [jax.numpy.ones(())])
    assert gradient == 3


def test_the_transpose_of_scan_is_looked_up_in_its_place(monkeypatch):
    if not (places := private.faulty_scan_places()):
        pytest.skip("This JAX needs no correction.")
    [(rules, key)], lengths = places, []

    def noting(gradients, *args, rule=rules[key], **params):
        stacked = jax.typeof(gradients[params["num_carry"]])
        lengths.append((stacked.shape, private.type_of_one_step(params["length"], stacked).shape))
        return rule(gradients, *args, **params)

    monkeypatch.setitem(rules, key, noting)
    gradient = jax.grad(lambda xs: jax.lax.scan(lambda c, x: (c, 2 * x), 0.0, xs)[1].sum())
    jax.eval_shape(gradient, jax.numpy.ones((3, 2)))
    assert lengths == [((3, 2), (2,))]


def test_a_mask_outlasts_the_change_to_shared_tables_in_the_middle_of_a_trace():
    from keras_extgrad import backend  # noqa: F401  It asks for the patch.
    from keras_extgrad.compat import patches

    def function(x):
        private_keras.set_mask(x, "mask")
        patches.make("derivative")
        assert "tensor_attributes" in patches.made() and private_keras.get_mask(x) == "mask"

    patches.undo("tensor_attributes")
    jax.eval_shape(function, 1.0)
