"""Draws attributions."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from keras_extgrad import plotting
from keras_extgrad.values import tensors

_MOST_BARS = 40
_FOR, _AGAINST = "#d62728", "#1f77b4"


def plot(x: Any, attribution: Any, *, labels: Sequence[Any] | None = None, rows: int = 8) -> Any:
    """Lays attributions over images, or draws bars for features or tokens. It needs matplotlib.

    Red raises the score and blue lowers it. Channels and embedding dimensions are added up, and
    each row has a scale of its own.

    Args:
        x: A batch of one input: images, features, token ids, or the tokens as strings.
        attribution: What a method returned for it.
        labels: The names of the features, or a title for each image.
        rows: How many rows of the batch to draw at most.

    Returns:
        The `matplotlib.figure.Figure`.
    """
    if keras.tree.is_nested(attribution) or attribution is None:
        raise ValueError(
            f"`plot` draws one input's attribution, but got {tensors.describe(attribution)}. Call "
            "it for each input that has one."
        )
    labels = list(x.columns) if labels is None and hasattr(x, "columns") else labels
    x, values = tensors.to_numpy(x), tensors.to_numpy(attribution)
    is_image = x.ndim in (3, 4) and values.ndim in (3, x.ndim)
    is_list = x.ndim in (2, 3) and values.ndim in (2, 3)
    if not (is_image or is_list) or len(x) != len(values):
        raise ValueError(
            f"`plot` takes a batch of images, features or tokens with its attribution, but got the "
            f"shapes {x.shape} and {values.shape}. Keep the batch axis, as in `x[:1]`."
        )
    return (_images if is_image else _bars)(x[:rows], values[:rows], labels)


def _images(x: np.ndarray, values: np.ndarray, titles: Sequence[Any] | None) -> Any:
    x = x.astype("float32") if x.ndim == 4 else x[..., None].astype("float32")
    channels = 1 if x.shape[1] in (1, 3) and x.shape[3] not in (1, 3, 4) else 3
    x, maps = np.moveaxis(x, channels, 3), values.sum(channels) if values.ndim == 4 else values
    figure, panels = plotting.subplots(2, len(x), (1.8 * len(x), 3.9), squeeze=False)
    for index, (image, weights, (plain, overlaid)) in enumerate(
        zip(x, maps, panels.T, strict=True)
    ):
        image = (image - image.min()) / (np.ptp(image) or 1)
        plain.imshow(image if image.shape[2] == 3 else image.mean(2), cmap="gray")
        plain.set_title("" if titles is None else str(titles[index]), fontsize=10)
        shown = overlaid.imshow(image.mean(2), cmap="gray", vmin=-0.6, vmax=1.2)
        # A few extreme pixels would leave all the others invisible.
        limit = np.percentile(np.abs(weights), 99) or np.abs(weights).max() or 1
        overlaid.imshow(
            weights,
            alpha=0.85 * np.minimum(np.abs(weights) / limit, 1).astype("float64"),
            cmap="bwr",
            vmin=-limit / 2,
            vmax=limit / 2,
            extent=shown.get_extent(),
            interpolation="nearest" if weights.shape == image.shape[:2] else "bilinear",
        )
        plain.set_axis_off()
        overlaid.set_axis_off()
    return figure


def _bars(x: np.ndarray, values: np.ndarray, labels: Sequence[Any] | None) -> Any:
    values = values.sum(axis=2) if values.ndim == 3 else values
    count = values.shape[1]
    if labels is not None and len(labels) != count:
        raise ValueError(f"`labels` has {len(labels)} names for {count} bars. Give one for each.")
    are_tokens = x.dtype.kind != "f" and x.shape == values.shape
    width = 2 + 0.25 * min(count, _MOST_BARS)
    figure, panels = plotting.subplots(len(x), 1, (max(width, 5), 1.9 * len(x)), squeeze=False)
    for row, heights, [panel] in zip(x, values, panels, strict=True):
        names = labels if labels is not None else row if are_tokens else range(count)
        panel.bar(range(count), heights, color=np.where(heights > 0, _FOR, _AGAINST))
        panel.axhline(0, color="black", linewidth=0.6)
        # Of many bars, each stretch has the name of its tallest.
        stretches = np.array_split(np.arange(count), min(count, _MOST_BARS))
        named = [own[np.abs(heights[own]).argmax()] for own in stretches]
        texts = [str(names[place]).replace("$", r"\$") for place in named]
        panel.set_xticks(named, texts, rotation=45, ha="right", rotation_mode="anchor")
    return figure
