"""Finds where a model's features still have a position, and lays them out on the image."""

import dataclasses
import math
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_extgrad.compat import keras as private
from keras_extgrad.core import placing
from keras_extgrad.explain.inquiry import Inquiry
from keras_extgrad.explain.question import Question
from keras_extgrad.protocol import sites
from keras_extgrad.protocol.sites import Key
from keras_extgrad.values import structure, tensors


class Grid(NamedTuple):
    """Which of a site's tokens are patches of the image, and their numbers of rows and columns."""

    patches: np.ndarray
    shape: tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Layout:
    """How to read a site.

    Attributes:
        frames: The number of axes between the batch and a frame, such as time.
        is_channels_first: Whether a frame starts with its channels.
        is_per_frame: Whether `TimeDistributed` calls the site once for each frame.
        grid: Where its tokens lie, if it has the tokens of an image.
    """

    frames: int = 0
    is_channels_first: bool = False
    is_per_frame: bool = False
    grid: Grid | None = None

    def channels_last(self, array: np.ndarray) -> np.ndarray:
        """`array` as (batch, *frames, *positions, channels)."""
        if self.grid is not None:
            return array[:, self.grid.patches].reshape(len(array), *self.grid.shape, -1)
        return np.moveaxis(array, self.frames + 1, -1) if self.is_channels_first else array


class Sites:
    """The sites of an inquiry's model, each with the last convolution on the way to it."""

    def __init__(self, inquiry: Inquiry) -> None:
        self._inquiry, self._inputs = inquiry, inquiry.sample_inputs()
        self._survey = survey = inquiry.scorer.survey(self._inputs)
        layers: dict[Any, keras.Layer] = {
            id(layer): layer for layer in private.sublayers(survey.model, recursive=True)
        }
        self._shapes = {
            key: spec.shape
            for key, spec in survey.activations.items()
            if isinstance(spec, keras.KerasTensor)
        }
        # For each site, that convolution and the shape of its output.
        self._convolutions: dict[Key, tuple[Any, tuple[int, ...]]] = {}
        last = None
        for key, shape in self._shapes.items():
            layer: Any = layers.get(key[1]) if key[0] == "output" else None
            if hasattr(layer, "kernel_size"):
                last = layer, shape
            elif isinstance(layer, keras.layers.TimeDistributed):
                inner = [
                    p for p in private.sublayers(layer, recursive=True) if hasattr(p, "kernel_size")
                ]
                if inner and len(shape) == len(inner[-1].kernel_size) + 3:
                    last = inner[-1], shape
            self._convolutions.update({} if last is None else {key: last})

        def inside(kinds: Any) -> set[Key]:
            holders = [key for key, layer in layers.items() if isinstance(layer, kinds)]
            return set[Key]().union(*(survey.outline.inside.get(key, ()) for key in holders))

        self._per_frame = inside(keras.layers.TimeDistributed)
        # In an attention layer, the extra axis is that of the heads.
        skipped = survey.outline.at_output | inside(private.ATTENTION) | survey.outline.in_cells
        # A table of positions may have one row for the whole batch.
        rows = structure.present(survey.activations[sites.MODEL_OUTPUT])[0].shape[0]
        self._names = {
            key: name
            for name, key in survey.names().items()
            if len(shape := self._shapes.get(key, ())) > 2
            and shape[0] == rows
            and key not in skipped
        }
        self._grids: dict[Any, Grid | None] = {}

    def layouts(self, at: Any) -> dict[str, Layout]:
        """By the name of each site that `at` comes to."""
        watched = placing.watched(sites.parse(at), self._survey)
        for key, names in watched.items():
            if len(shape := self._shapes.get(key, (None,) * 3)) < 3:
                raise ValueError(
                    f"Grad-CAM needs a site with spatial axes, but '{names[0]}' has shape "
                    f"{(len(self._inquiry.first.rows), *shape[1:])}. Leave `at` out, or name a "
                    "convolution or a layer after one."
                )
        return {names[0]: self._layout(key) for key, names in watched.items()}

    def last(self) -> str:
        """The last site with several positions on which the score of the first rows depends."""
        candidates = [key for key in reversed(self._names) if self._is_spatial(key)]
        if not candidates:
            raise ValueError(
                f"Grad-CAM needs a site with spatial axes, but model '{self._survey.model.name}' "
                "has none. Use `saliency` or `integrated_gradients`."
            )
        # Each choice of sites is traced, and holds their activations. Mostly the first will do.
        for keys in filter(None, (candidates[:1], candidates[1:17], candidates[17:])):
            gradients = self._at(keys).answer.gradient
            for key in keys:
                calls = gradients[self._names[key]].values()
                if any(self._layout(key).channels_last(call).any() for call in calls):
                    return self._names[key]
        return self._names[candidates[0]]

    def _at(self, keys: list[Key]) -> Question:
        self._inquiry.turn_to([self._names[key] for key in keys])
        return self._inquiry.sample()

    def _is_spatial(self, key: Key) -> bool:
        shape, (layer, of_layer) = self._shapes[key], self._convolutions.get(key, (None, ()))
        if layer is not None and len(shape) != len(of_layer):
            is_embedding = layer.kernel_size == layer.strides and math.prod(layer.strides) > 1
            return is_embedding and self._layout(key).grid is not None
        if layer is None and self._convolutions:
            return False
        layout = self._layout(key)
        positions = shape[1 + layout.frames :][
            slice(1, None) if layout.is_channels_first else slice(-1)
        ]
        return any(size != 1 for size in positions)

    def _layout(self, key: Key) -> Layout:
        shape, is_per_frame = self._shapes.get(key, ()), key in self._per_frame
        layer, of_layer = self._convolutions.get(key, (None, ()))
        if layer is None or len(shape) != len(of_layer):
            return Layout(
                is_per_frame=is_per_frame, grid=self._grid(key) if len(shape) == 3 else None
            )
        frames = len(shape) - len(layer.kernel_size) - 2
        return Layout(frames, layer.data_format == "channels_first", is_per_frame)

    # Tokens

    def _grid(self, key: Key) -> Grid | None:
        """That of the first site which has as many tokens, before any has seen another."""
        images = [leaf for leaf in structure.present(self._inputs) if len(leaf.shape) == 4]
        count = self._shapes[key][1]
        alike = (
            k for k in self._names if len(self._shapes[k]) == 3 and self._shapes[k][1] == count
        )
        if len(images) != 1 or key in self._per_frame or (first := next(alike, None)) is None:
            return None
        if first not in self._grids:
            self._grids[first] = self._find_grid(first, tensors.to_numpy(images[0]))
        return self._grids[first]

    def _find_grid(self, key: Key, images: np.ndarray) -> Grid | None:
        """Changes the image to see which tokens follow. A class token does not, wherever it is."""
        x = structure.map_present(tensors.to_numpy, self._inputs)
        question = dataclasses.replace(self._at([key]), x=x, task=None)
        noise = np.random.default_rng(0).normal(0, images.std() or 1, images.shape)

        def moved(region: Any) -> np.ndarray:
            changed = images.copy()
            changed[region] += noise[region].astype(images.dtype)
            other = structure.map_present(lambda leaf: changed if leaf.ndim == 4 else leaf, x)
            a, b = (
                structure.present(v.value)[0] for v in (question.answer, question.answer_for(other))
            )
            return np.flatnonzero((a != b).any(axis=(0, 2)))

        patches = moved(...)
        if (found := self._convolutions.get(key)) is not None:
            layer, shape = found
            shape = shape[2:] if layer.data_format == "channels_first" else shape[1:-1]
            if len(shape) == 2 and None not in shape and math.prod(shape) == len(patches):
                return Grid(patches, shape)
        is_first = images.shape[1] in (1, 3) and images.shape[3] not in (1, 3, 4)
        height, width = images.shape[2:] if is_first else images.shape[1:3]
        rows = round(math.sqrt(len(patches) * height / width))
        if rows < 2 or len(patches) % rows:
            return None
        # The pixel in the middle of the first patch of the second row has to be in that token.
        columns = len(patches) // rows
        pixel = height // rows * 3 // 2, width // columns // 2
        own = moved((slice(None), slice(None), *pixel) if is_first else (slice(None), *pixel))
        return Grid(patches, (rows, columns)) if list(own) == [patches[columns]] else None
