"""The methods. `keras_extgrad.explain` describes the arguments that they share."""

import numbers
import warnings
from typing import Any

import keras
import numpy as np

from keras_extgrad.explain import paths, relus, spatial
from keras_extgrad.explain.inquiry import Inquiry
from keras_extgrad.explain.question import Question
from keras_extgrad.values import structure, tensors
from keras_extgrad.values.arguments import check_counts
from keras_extgrad.values.types import Nested, Same


def saliency(
    model: keras.Model,
    x: Any,
    target: Any = None,
    *,
    batch_size: int = 32,
    at: Any = None,
    verbose: int | str = "auto",
) -> Any:
    """The gradient of the score, with its sign, in the structure and shapes of `x` or of `at`."""
    inquiry = Inquiry(model, x, target, batch_size, verbose)
    inquiry.turn_to(at)
    return inquiry.as_given(_checked(inquiry.map(lambda question: question.answer.gradient)))


def smoothgrad(
    model: keras.Model,
    x: Any,
    target: Any = None,
    samples: int = 32,
    stddev: float | None = None,
    seed: int | None = None,
    *,
    batch_size: int = 32,
    at: Any = None,
    verbose: int | str = "auto",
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
        at: The sites. The noise is then added to their activations.
        verbose: The progress bar.
    """
    check_counts(samples=samples)
    if stddev is not None and not (isinstance(stddev, numbers.Real) and float(stddev) >= 0):
        raise ValueError(f"`stddev` must be a number from 0, but is {stddev!r}.")
    inquiry = Inquiry(model, x, target, batch_size, verbose)
    inquiry.turn_to(at)
    seed = np.random.randint(2**31) if seed is None else seed

    def of_batch(question: Question) -> Nested:
        # With a generator for each row, the noise does not depend on `batch_size`.
        seeds = (np.random.SeedSequence(seed, spawn_key=[row]) for row in question.rows)
        generators = list(map(np.random.default_rng, seeds))

        def noisy(leaf: np.ndarray) -> np.ndarray:
            if not tensors.is_float(leaf):
                return leaf
            spread = 0.15 * np.ptp(leaf, axis=tuple(range(1, leaf.ndim)), keepdims=True)
            noise = np.stack([own.standard_normal(leaf.shape[1:]) for own in generators])
            return (leaf + (spread if stddev is None else stddev) * noise).astype(leaf.dtype)

        weights, value = np.full(samples, 1 / samples), question.answer.value
        return question.weighted_sum(weights, lambda _: structure.map_present(noisy, value))

    return inquiry.as_given(_checked(inquiry.map(of_batch)))


def integrated_gradients(
    model: keras.Model,
    x: Any,
    target: Any = None,
    baseline: Any = None,
    steps: int = 50,
    at: Any = None,
    *,
    batch_size: int = 32,
    background: Any = None,
    verbose: int | str = "auto",
) -> Any:
    """`x - baseline`, times the mean gradient on the straight line between the two.

    A row's attributions add up to the change in its score, and a warning says if they do not.

    Args:
        model: The model.
        x: The inputs.
        target: The score.
        baseline: Inputs that stand for the absence of evidence: a number, one row or a batch, and
            for several inputs one of those for each. The default is zeros, which is token 0, and
            for a model that takes strings, the empty one.
        steps: The number of points on the line, which are those of Gauss-Legendre quadrature.
        at: The sites. The line then runs between their activations for `baseline` and for `x`.
        batch_size: The most rows that go through the model at once.
        background: Typical rows, in place of `baseline`. The result is the mean over a line from
            each, and adds up to the score less their mean score, as SHAP values do. `steps` is
            doubled, up to three times, until it does so within 3%.
        verbose: The progress bar.
    """
    check_counts(steps=steps)
    if baseline is not None and background is not None:
        raise ValueError("`background` takes the place of `baseline`. Pass only one of the two.")
    inquiry = Inquiry(model, x, target, batch_size, verbose)
    inquiry.turn_to(at)
    if background is None:
        return inquiry.as_given(paths.from_baseline(inquiry, baseline, steps))
    return inquiry.as_given(paths.from_background(inquiry, background, steps))


def guided_backprop(
    model: keras.Model,
    x: Any,
    target: Any = None,
    *,
    batch_size: int = 32,
    verbose: int | str = "auto",
) -> Any:
    """`saliency`, with only positive gradients going back through each ReLU.

    That is every ReLU and ReLU6 of Keras or of the backend, as a layer or as a function. It raises
    if there is none.
    """
    inquiry = Inquiry(model, x, target, batch_size, verbose)
    relus.check_reachable(model)
    inquiry.guide()
    found = inquiry.map(lambda question: question.answer.gradient)
    if not (inquiry.scorer.guide and inquiry.scorer.guide.has_met):
        raise ValueError(
            f"Guided backprop finds no ReLU in model '{model.name}'. Without any, it would be the "
            "plain gradient, which `saliency` gives."
        )
    return _checked(found)


def grad_cam(
    model: keras.Model,
    x: Any,
    target: Any = None,
    at: Any = None,
    *,
    batch_size: int = 32,
    verbose: int | str = "auto",
) -> Any:
    """The channels at a site, each weighted by its mean gradient, summed, and cut off at zero.

    Args:
        model: The model.
        x: The inputs.
        target: The score.
        at: Sites with spatial axes. The default is the last one that the score depends on.
        batch_size: The most rows that go through the model at once.
        verbose: The progress bar.

    Returns:
        An array of shape `(batch, *spatial)` at the site's resolution, which is not rescaled. A
        clip has a map for each frame, and a vision transformer one on the grid of its patches.
    """
    inquiry = Inquiry(model, x, target, batch_size, verbose)
    sites = spatial.Sites(inquiry)
    at = sites.last() if at is None else at
    layouts = sites.layouts(at)
    inquiry.turn_to(at)

    def of_site(layout: spatial.Layout, gradients: Any, values: Any) -> dict[int, np.ndarray]:
        maps = {}
        for call in gradients:
            gradient, value = map(layout.channels_last, (gradients[call], values[call]))
            weights = gradient.mean(tuple(range(1 + layout.frames, value.ndim - 1)), keepdims=True)
            maps[call] = np.maximum((weights * value).sum(axis=-1), 0)
        return {0: np.stack(list(maps.values()), axis=1)} if layout.is_per_frame else maps

    def of_batch(question: Question) -> tuple[Nested, np.ndarray]:
        found = question.answer
        maps = {n: of_site(layouts[n], found.gradient[n], found.value[n]) for n in layouts}
        return maps, np.array([leaf.any() for leaf in structure.present(found.gradient)])

    maps, has_gradient = inquiry.map(of_batch)
    _checked(has_gradient)
    return inquiry.as_given(maps)


def _checked(gradient: Same) -> Same:
    if not any(leaf.any() for leaf in structure.present(gradient)):
        warnings.warn(
            "The gradient is zero everywhere, so it explains nothing. For tokens, pass the "
            "Embedding layer as `at`. Otherwise look for dead units or a step without a gradient "
            "on the way to the score.",
            stacklevel=3,
        )
    return gradient
