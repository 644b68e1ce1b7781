"""The methods. `keras_extgrad.explain` describes the arguments that they share."""

import functools
import numbers
import warnings
from typing import Any

import keras
import numpy as np

from keras_extgrad.explain import relus, scorer, spatial
from keras_extgrad.explain.question import Question, take
from keras_extgrad.protocol.context import Context
from keras_extgrad.protocol.hook import GradientHook
from keras_extgrad.values import structure, tensors
from keras_extgrad.values.arguments import check_counts
from keras_extgrad.values.types import Nested, Same, Tensor

# Of the change in the score. Sundararajan et al. advise more steps beyond this.
_COMPLETENESS = 0.05


def saliency(model: keras.Model, x: Any, target: Any = None, *, batch_size: int = 32) -> Any:
    """The gradient of the score, with its sign, in the structure and shapes of `x`."""
    return _checked(Question(scorer.of(model), x, target, batch_size).answer().gradient)


def smoothgrad(
    model: keras.Model,
    x: Any,
    target: Any = None,
    samples: int = 32,
    stddev: float | None = None,
    seed: int | None = None,
    *,
    batch_size: int = 32,
) -> Any:
    """The mean of `saliency` over noisy copies of `x`, for the class of `x` itself.

    Args:
        model: The model.
        x: The inputs.
        target: The score.
        samples: The number of copies.
        stddev: That of the normal noise, in the units of `x`. The default is 0.15 of the range of
            each row's values.
        seed: Makes the noise the same in each call. The default follows `set_random_seed`.
        batch_size: The most rows that go through the model at once.
    """
    check_counts(samples=samples)
    if stddev is not None and not (isinstance(stddev, numbers.Real) and float(stddev) >= 0):
        raise ValueError(f"`stddev` must be a number from 0, but is {stddev!r}.")
    question = Question(scorer.of(model), x, target, batch_size)
    question.answer()
    seed = np.random.randint(2**31) if seed is None else seed
    # With a generator for each row, the noise does not depend on `batch_size`.
    generators = np.random.default_rng(seed).spawn(question.rows)

    def noisy(rows: np.ndarray, leaf: np.ndarray) -> np.ndarray:
        if not tensors.is_float(leaf):
            return leaf
        spread = 0.15 * np.ptp(leaf, axis=_row_axes(leaf), keepdims=True)
        noise = np.stack([generators[row].standard_normal(leaf.shape[1:]) for row in rows])
        return (leaf + (spread if stddev is None else stddev) * noise).astype(leaf.dtype)

    def point(_: int, rows: np.ndarray) -> Nested:
        return structure.map_present(functools.partial(noisy, rows), take(question.x, rows))

    return _checked(question.weighted_sum(np.full(samples, 1 / samples), point))


def integrated_gradients(
    model: keras.Model,
    x: Any,
    target: Any = None,
    baseline: Any = None,
    steps: int = 50,
    at: Any = None,
    *,
    batch_size: int = 32,
) -> Any:
    """`x - baseline`, times the mean gradient on the straight line between the two.

    A row's attributions add up to the change in its score, and a warning says if they do not.

    Args:
        model: The model.
        x: The inputs.
        target: The score.
        baseline: Inputs that stand for the absence of evidence: a number, one row or a batch, and
            for several inputs one of those for each. The default is zeros, which is token 0.
        steps: The number of points on the line, which are those of Gauss-Legendre quadrature.
        at: A site, such as an `Embedding` layer. The line then runs between its activations for
            `baseline` and for `x`, and the result has their shape.
        batch_size: The most rows that go through the model at once.
    """
    check_counts(steps=steps)
    question = Question(scorer.of(model), x, target, batch_size, at)
    start = _baseline(baseline, question.x, moves_integers=at is not None)
    end = question.answer()
    if at is not None:
        start = question.answer(start).value
        question.use(scorer.of(model, question.site, lambda: _Replace(at=at, name="replace")))
    change = structure.map_present(_difference, end.value, start)
    nodes, weights = np.polynomial.legendre.leggauss(steps)

    def point(index: int, rows: np.ndarray) -> Nested:
        share = float(nodes[index] + 1) / 2
        move = lambda a, d: a[rows] if d is None else a[rows] + share * d[rows]  # noqa: E731
        return structure.map_present(move, start, change)

    mean = _checked(question.weighted_sum(weights / 2, point))
    result = structure.map_present(np.multiply, mean, change)
    _check_completeness(result, question.answer_at(start).score, end.score, steps)
    return result


def guided_backprop(model: keras.Model, x: Any, target: Any = None, *, batch_size: int = 32) -> Any:
    """`saliency`, with only positive gradients going back through each ReLU.

    It finds the ReLUs that are layers, and those that are the `activation` of a dense or
    convolutional layer. It raises if there are none, and warns of others that it can see.
    """
    found = frozenset(map(id, relus.find(scorer.of(model))))
    guided = scorer.of(
        model, found, lambda: relus.Guide(at=lambda layer: id(layer) in found, name="guide")
    )
    return _checked(Question(guided, x, target, batch_size).answer().gradient)


def grad_cam(
    model: keras.Model, x: Any, target: Any = None, at: Any = None, *, batch_size: int = 32
) -> np.ndarray:
    """The channels at a site, each weighted by its mean gradient, summed, and cut off at zero.

    Args:
        model: The model.
        x: The inputs.
        target: The score.
        at: A site with spatial axes. The default is the last one.
        batch_size: The most rows that go through the model at once.

    Returns:
        An array of shape `(batch, *spatial)` at the site's resolution. It is not rescaled.
    """
    plain = scorer.of(model)
    question = Question(plain, x, target, batch_size, at)
    sites = spatial.Sites(plain.survey(take(question.x, np.arange(1))))
    question.at = sites.last() if at is None else at
    found = question.answer()
    if found.value.ndim < 3:
        raise ValueError(
            f"Grad-CAM needs a site with spatial axes, but '{question.site}' has shape "
            f"{found.value.shape}. Leave `at` out, or name a convolution or a layer after one."
        )
    channels = sites.channel_axis()
    gradient, value = (
        np.moveaxis(a, channels, -1) for a in (_checked(found.gradient), found.value)
    )
    weights = gradient.mean(axis=_row_axes(gradient)[:-1], keepdims=True)
    return np.maximum((weights * value).sum(axis=-1), 0)


class _Replace(GradientHook):
    def on_activation(self, activation: Tensor, ctx: Context) -> Tensor:
        return tensors.cast(ctx.y["point"], tensors.dtype_of(activation))


def _row_axes(array: np.ndarray) -> tuple[int, ...]:
    return tuple(range(1, array.ndim))


def _difference(end: np.ndarray, start: np.ndarray) -> np.ndarray | None:
    return end - start if tensors.is_float(end) else None


def _baseline(given: Any, x: Nested, *, moves_integers: bool) -> Any:
    """`given` in the structure, shapes and dtypes of `x`."""

    def conform(leaf: Any, value: Any) -> np.ndarray:
        if not moves_integers and not tensors.is_float(leaf):
            return leaf
        value = np.zeros((), leaf.dtype) if value is None else tensors.to_numpy(value)
        try:
            return np.broadcast_to(value, leaf.shape).astype(leaf.dtype)
        except ValueError:
            raise ValueError(
                f"`baseline` has shape {value.shape}, which does not fit the inputs' {leaf.shape}. "
                "Pass a number, one row, or a row for each of theirs."
            ) from None

    if not keras.tree.is_nested(x) or not keras.tree.is_nested(given):
        return structure.map_present(lambda leaf: conform(leaf, given), x)
    if tensors.describe(given) != tensors.describe(x) and not (
        isinstance(x, list | tuple) and len(x) == len(given)
    ):
        raise ValueError(
            f"`baseline` is {tensors.describe(given)}, but the inputs are {tensors.describe(x)}. "
            "Pass one baseline for each input, in the same structure."
        )
    return structure.map_like(lambda value, leaf: conform(leaf, value), given, x)


def _check_completeness(result: Nested, start: np.ndarray, end: np.ndarray, steps: int) -> None:
    leaves = structure.present(result)
    total = sum(leaf.sum(axis=_row_axes(leaf), dtype="float64") for leaf in leaves)
    parts = sum(np.abs(leaf).sum(axis=_row_axes(leaf)) for leaf in leaves)
    # Where the score hardly changes, large parts cancel, and their errors are no cause for alarm.
    tolerance = _COMPLETENESS * np.abs(end - start) + 1e-3 * parts + 1e-5 * np.abs(end)
    excess = np.abs(total - (end - start)) - tolerance
    if (excess > 0).any():
        row = excess.argmax()
        warnings.warn(
            f"The attributions of row {row} add up to {np.ravel(total)[row]:.4g}, but its score "
            f"changes by {end[row] - start[row]:.4g} from the baseline. Take more `steps` than "
            f"{steps}. If that does not help, the model has a step without a gradient, such as a "
            "lookup or rounding: name a site after it in `at`.",
            stacklevel=3,
        )


def _checked(gradient: Same) -> Same:
    if not any(leaf.any() for leaf in structure.present(gradient)):
        warnings.warn(
            "The gradient is zero everywhere, so it explains nothing. For tokens, call "
            "`integrated_gradients` with the Embedding layer as `at`. Otherwise look for dead "
            "units or a step without a gradient on the way to the score.",
            stacklevel=3,
        )
    return gradient
