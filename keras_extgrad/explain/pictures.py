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
        x: A batch of one input: images, clips, features, token ids, or the tokens as strings.
        attribution: What a method returned for it.
        labels: The names of the features, or a title for each image or clip.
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
    if x.ndim == 5 and values.ndim in (4, 5) and x.shape[:2] == values.shape[:2]:
        titles = [
            f"{name} {t}"
            for name in (["frame"] * len(x) if labels is None else labels)
            for t in range(x.shape[1])
        ]
        return _images(x[:rows], values[:rows], titles, scaled_by=(1, 2, 3))
    is_image = x.ndim in (3, 4) and values.ndim in (3, x.ndim)
    is_list = x.ndim in (2, 3) and values.ndim in (2, 3)
    if not (is_image or is_list) or len(x) != len(values):
        raise ValueError(
            f"`plot` takes a batch of images, features or tokens with its attribution, but got the "
            f"shapes {x.shape} and {values.shape}. Keep the batch axis, as in `x[:1]`."
        )
    if not is_image:
        return _bars(x[:rows], values[:rows], labels)
    x = x if x.ndim == 4 else x[..., None]
    return _images(
        x[None, :rows],
        values[None, :rows],
        [""] * len(x) if labels is None else list(labels),
        scaled_by=(2, 3),
    )


def _images(
    x: np.ndarray, values: np.ndarray, titles: Sequence[Any], *, scaled_by: tuple[int, ...]
) -> Any:
    """Draws each strip of images above its overlays, which share a scale along `scaled_by`."""
    channels = 2 if x.shape[2] in (1, 3) and x.shape[4] not in (1, 3, 4) else 4
    maps = values.sum(channels) if values.ndim == 5 else values
    x, (strips, count) = np.moveaxis(x.astype("float32"), channels, 4), x.shape[:2]
    figure, panels = plotting.subplots(
        2 * strips, count, (1.8 * count, 3.9 * strips), squeeze=False
    )
    # A few extreme pixels would leave all the others invisible.
    sizes = np.abs(maps)
    usual, most = (np.percentile(sizes, share, scaled_by, keepdims=True) for share in (99, 100))
    limits = np.broadcast_to(np.where(usual, usual, most)[..., 0, 0], (strips, count))
    for strip, place in np.ndindex(strips, count):
        image, weights = x[strip, place], maps[strip, place]
        plain, overlaid = panels[2 * strip : 2 * strip + 2, place]
        image = (image - image.min()) / (np.ptp(image) or 1)
        plain.imshow(image if image.shape[2] == 3 else image.mean(2), cmap="gray")
        plain.set_title(str(titles[strip * count + place]), fontsize=10)
        shown = overlaid.imshow(image.mean(2), cmap="gray", vmin=-0.6, vmax=1.2)
        limit = limits[strip, place] or 1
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
