"""Direct feedback alignment: the output's error goes straight to each site."""

import math
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_extgrad.hooks import axes, entries
from keras_extgrad.hooks.seeds import checked_seed
from keras_extgrad.protocol.context import Context
from keras_extgrad.protocol.hook import GradientHook
from keras_extgrad.values.structure import present

Shape = tuple[int | None, ...]


@keras.saving.register_keras_serializable("keras_extgrad")
class DirectFeedback(GradientHook):
    """Replaces the gradient by a fixed random projection of the output's (Nøkland, 2016).

    A site gets `error @ B`. The error is `ctx.output_gradient`: behind a softmax with
    cross-entropy, the probabilities less the labels, over the batch size. Several outputs add up.

    Where a site and an output have positions in common, such as time steps, each position gets
    its own error. Other axes of open length are summed in the output, and repeated in the site.

    Args:
        seed: Decides the matrices, which are then the same on every backend.
        at: The sites: usually the activation of each hidden layer.
        name: The hook's name.

    Attributes:
        matrices: Each `B`, in the order of the sites. Its values are normal, with a variance of
            one over the number of its columns, so that it keeps the error's norm on average.
    """

    def __init__(self, seed: int | None = None, *, at: Any = None, name: str | None = None) -> None:
        super().__init__(at=at, name=name)
        self.seed = checked_seed(seed, self)
        self.matrices: list[keras.Variable] = []
        self._first_matrix: dict[str, int] = {}

    def build(self, shapes: dict[str, Any]) -> None:
        assert self.spec is not None
        if not self.at:
            raise ValueError(
                f"Hook '{self.name}' needs `at`: the hidden layers that get the output's error."
            )
        entries.check_dense_and_real(self)
        random = np.random.default_rng(self.seed)
        for site, activation in self.spec.sites.items():
            self._first_matrix[site] = len(self.matrices)
            for target in _float_shapes(activation):
                for source in _float_shapes(self.spec.outputs):
                    if not source or not target:
                        raise ValueError(
                            f"Hook '{self.name}' projects row by row, but the output has shape "
                            f"{source} and '{site}' has shape {target}. Both need a batch axis."
                        )
                    common = _common_axes(source, target)
                    shape = _size(source[common:]), _size(target[common:])
                    matrix = self.add_weight(shape=shape, initializer="zeros")
                    matrix.assign(random.normal(0, shape[1] ** -0.5, shape))
                    self.matrices.append(matrix)

    def on_gradient(self, grad: Any, ctx: Context) -> Any:
        assert self.spec is not None and ctx.name is not None
        errors = present(ctx.output_gradient)
        sources = list(zip(errors, _float_shapes(self.spec.outputs), strict=True))
        targets = iter(_float_shapes(self.spec.sites[ctx.name]))
        matrices = iter(self.matrices[self._first_matrix[ctx.name] :])

        def project(leaf: Any) -> Any:
            if leaf is None:
                return None
            target = next(targets)
            parts = [self._project(*source, next(matrices), leaf, target) for source in sources]
            return ops.cast(sum(parts[1:], parts[0]), leaf.dtype)

        feedback = keras.tree.pack_sequence_as(grad, list(map(project, keras.tree.flatten(grad))))
        return axes.masked(feedback, ctx.mask)

    def _project(self, error: Any, source: Shape, matrix: Any, like: Any, target: Shape) -> Any:
        common = _common_axes(source, target)
        for tensor, shape in ((error, source), (like, target)):
            pairs = zip(tensor.shape[common:], shape[common:], strict=True)
            if any(None not in pair and pair[0] != pair[1] for pair in pairs):
                raise ValueError(
                    f"Hook '{self.name}' was built for shape {shape}, but got "
                    f"{tuple(tensor.shape)}. Give the model a `keras.Input` with `None` for each "
                    "axis whose length varies."
                )
        if open_axes := [axis for axis in range(common, len(source)) if source[axis] is None]:
            error = ops.sum(error, axis=open_axes)
        leading = tuple(ops.shape(error)[:common])
        projected = ops.matmul(ops.reshape(error, (*leading, matrix.shape[0])), matrix)
        projected = ops.reshape(projected, (*leading, *(size or 1 for size in target[common:])))
        return ops.broadcast_to(projected, ops.shape(like))


def _float_shapes(specs: Any) -> list[Shape]:
    tensors = [spec for spec in keras.tree.flatten(specs) if isinstance(spec, keras.KerasTensor)]
    return [tuple(spec.shape) for spec in tensors if keras.backend.is_float_dtype(spec.dtype)]


def _common_axes(source: Shape, target: Shape) -> int:
    """How many leading axes the two share: the batch, and all positions if those agree."""
    return max(len(source) - 1, 1) if source[1:-1] == target[1:-1] and target[1:] else 1


def _size(shape: Shape) -> int:
    return math.prod(size or 1 for size in shape)
