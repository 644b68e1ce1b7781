"""Greedy layer-wise training: each site learns from a head of its own."""

import math
from typing import Any

import keras
from keras import layers, losses, ops

from keras_extgrad.batch import replicas
from keras_extgrad.compat import keras as private
from keras_extgrad.hooks import axes, entries
from keras_extgrad.protocol.context import Context
from keras_extgrad.protocol.hook import GradientHook
from keras_extgrad.values import structure, tensors
from keras_extgrad.values.types import Tensor

# What turns a linear head's output into the probabilities that these losses take.
_LINKS = {
    **dict.fromkeys(
        (
            *(losses.categorical_crossentropy, losses.sparse_categorical_crossentropy),
            *(losses.categorical_focal_crossentropy, losses.kl_divergence),
        ),
        keras.activations.softmax,
    ),
    **dict.fromkeys(
        (losses.binary_crossentropy, losses.binary_focal_crossentropy, losses.dice, losses.tversky),
        keras.activations.sigmoid,
    ),
    losses.poisson: keras.activations.softplus,
}


@keras.saving.register_keras_serializable("keras_extgrad")
class LocalLoss(GradientHook):
    """Trains the layers below each site on a head's loss alone (Belilovsky et al., 2019).

    No gradient goes back through a site. The heads train with the model's optimizer. Their losses
    count in `loss` and `val_loss`, and each is logged as `"<site>/loss"`. They are no part of
    `predict`, of an export or of an explanation.

    Args:
        at: The sites: usually the output of each block but the last.
        head: A layer or a model from an activation to what `loss` takes. Each site gets a copy. The
            default is the mean over the positions that the output lacks, and a linear layer to the
            output's shape. For Keras's losses of probabilities, a softmax or sigmoid follows.
        loss: A `keras.Loss`, its name, or a function `loss(y, prediction)`. The default is the
            compiled one.
        name: The hook's name.

    Attributes:
        heads: One for each site, in their order.
    """

    needs_labels = True
    acts_in_predict = False

    def __init__(
        self, at: Any, head: keras.Layer | None = None, loss: Any = None, *, name: str | None = None
    ) -> None:
        super().__init__(at=at, name=name)
        if head is not None and not isinstance(head, keras.Layer):
            raise TypeError(f"`head` of hook '{self.name}' must be a Keras layer, but is {head!r}.")
        # In a function, Keras neither counts the head's weights as the hook's, nor saves them.
        self._template, self._loss = lambda: head, None if loss is None else _as_loss(loss)
        self.heads: list[keras.Layer] = []

    def build(self, shapes: dict[str, Any]) -> None:
        assert self.spec is not None
        entries.check_dense_and_real(self)
        sites = self.spec.sites.items()
        self.heads = [self._head_for(site, tensors.for_any_batch(spec)) for site, spec in sites]

    def _head_for(self, site: str, activation: Any) -> keras.Layer:
        assert self.spec is not None
        if (template := self._template()) is None:
            specs = activation, self.spec.outputs
            own, output = ([leaf.shape for leaf in structure.present(spec)] for spec in specs)
            return _Head(own, output, f"'{site}' of '{self.name}'")
        head = type(template).from_config(template.get_config())
        try:
            head(activation)
        except ValueError as error:
            shapes = structure.map_present(lambda spec: spec.shape, activation)
            raise ValueError(
                f"The `head` of hook '{self.name}' does not take the shape {shapes} of '{site}'. "
                "Leave out its `Input`, so that each copy is built for its own site."
            ) from error
        if [w.shape for w in head.weights] == [w.shape for w in template.weights]:
            head.set_weights(template.get_weights())
        return head

    def on_activation(self, activation: Any, ctx: Context) -> Any:
        assert self.spec is not None and ctx.name is not None
        if ctx.y is None:  # An `evaluate` without labels.
            return None
        loss = self._loss or self._compiled(ctx)
        prediction = self.heads[list(self.spec.sites).index(ctx.name)](
            activation, training=ctx.training
        )
        with replicas.as_one():
            if self._template() is None:
                prediction = self._linked(prediction, loss, ctx)
            value = loss(*map(_only, (ctx.y, prediction, ctx.sample_weight)))
        self.add_loss(value)
        ctx.log(f"{ctx.name}/loss", value)
        return structure.map_present(ops.stop_gradient, activation)

    def _linked(self, linear: Tensor, loss: keras.Loss, ctx: Context) -> Tensor:
        """What `loss` takes, from the output of the default head."""
        function = getattr(loss, "fn", loss)
        if not getattr(function, "__module__", "").startswith("keras."):
            ctx.check(
                _takes_any_number(loss, _only(ctx.y), linear),
                f"The default head of hook '{self.name}' is linear, but the loss '{loss.name}' is "
                "flat or not finite outside 0 to 1. Give a `head` that ends as the model does, "
                "such as `Dense(10, 'softmax')`.",
            )
        elif function in _LINKS and not private.loss_options(loss).get("from_logits"):
            return structure.with_masks_of(_LINKS[function](linear), linear)
        return linear

    def decouple(self, ctx: Context) -> None:
        """Nothing goes back through a site, so a `DecoupledModel` may always cut there."""

    def _compiled(self, ctx: Context) -> keras.Loss:
        if len(found := structure.present(ctx.compiled_loss)) != 1:
            raise ValueError(
                f"Hook '{self.name}' takes the compiled loss for its heads, but the model has "
                f"{len(found)}. Give the hook a `loss`."
            )
        return _as_loss(found[0])


def _takes_any_number(loss: keras.Loss, y: Any, like: Tensor) -> Tensor:
    """A loss of probabilities clips other numbers, scales them, or takes their logarithm."""
    zeros = ops.zeros_like(ops.stop_gradient(like))
    ramp = zeros + ops.linspace(2.0, 3.0, like.shape[-1], dtype=tensors.dtype_of(like))
    found = ops.stack([ops.sum(loss(y, ramp * factor)) for factor in (1, 2, -1, -2)])
    differs = ops.any(ops.abs(found[::2] - found[1::2]) > 1e-4 * ops.abs(found[::2]))
    return (differs & ops.all(ops.isfinite(found))) | ops.equal(ops.size(zeros), 0)


def _only(value: Any) -> Any:
    """A model with one output may have its labels in a list or a dict."""
    leaves = structure.present(value)
    return leaves[0] if len(leaves) == 1 else value


def _as_loss(loss: Any) -> keras.Loss:
    loss = keras.losses.get(loss)
    return loss if isinstance(loss, keras.Loss) else private.LossFunctionWrapper(loss)


class _Head(keras.Layer):
    """The default head, for a site and an output with tensors of these shapes."""

    def __init__(self, site: list[Any], output: list[Any], subject: str) -> None:
        super().__init__(name="head", dtype=keras.config.floatx())
        problem = f"The site {subject} has the shapes {site}, and the output has {output}."
        if len(site) != 1 or len(output) != 1 or len(site[0]) < 2:
            raise ValueError(f"{problem} The default head takes one of each. Give a `head`.")
        self._is_first = len(site[0]) > 3 and keras.config.image_data_format() == "channels_first"
        width, positions = (
            (site[0][1], site[0][2:]) if self._is_first else (site[0][-1], site[0][1:-1])
        )
        self._pools = self._is_first or positions != output[0][1:-1]
        self._shape = output[0][1:] if self._pools else output[0][1:][-1:]
        if None in (width, *self._shape):
            raise ValueError(f"{problem} The default head needs fixed sizes. Give a `head`.")
        self.dense = layers.Dense(math.prod(self._shape), dtype=self.dtype_policy, name="dense")
        self.dense.build((None, width))
        self.built = True

    def compute_mask(self, inputs: Any, previous_mask: Any) -> Any:
        return None if self._pools else previous_mask

    def call(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        rank = len(x.shape)
        if self._pools and rank > 2:
            positions = tuple(range(2, rank) if self._is_first else range(1, rank - 1))
            counts = axes.masked(ops.ones_like(x), mask)
            x = ops.divide_no_nan(ops.sum(x * counts, positions), ops.sum(counts, positions))
        x = self.dense(x)
        return x if len(self._shape) == 1 else ops.reshape(x, (-1, *self._shape))
