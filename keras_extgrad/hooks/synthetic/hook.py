"""Synthetic gradients: a small network predicts the gradient, and learns from the true one."""

import math
from typing import Any

import keras
from keras import ops

from keras_extgrad.derivatives import Linearized, vjp
from keras_extgrad.hooks import axes, entries
from keras_extgrad.hooks.synthetic import alignment, labels
from keras_extgrad.hooks.synthetic.interface import Interface
from keras_extgrad.model.standalone import StandaloneHook
from keras_extgrad.protocol.context import Context
from keras_extgrad.protocol.ledger import Refusal
from keras_extgrad.protocol.settings import NeededSetting
from keras_extgrad.values import tensors
from keras_extgrad.values.structure import map_present, present


@keras.saving.register_keras_serializable("keras_extgrad")
class SyntheticGradient(StandaloneHook):
    """Replaces the gradient by a learned prediction (Jaderberg et al., 2017).

    A synthesizer reads the activation, and learns by regression on the gradient that arrives.
    Below another such site that is the other's prediction, so the sites bootstrap from each other.
    The regression reaches no weight of the model. The hook logs its `loss` and the `cosine`
    between the prediction and the arriving gradient. If that stays low, `fit` warns once.

    The synthesizer's target is the gradient of each example's own loss, over the running root
    mean square of those. So its task is the same at any batch size, depth and scale of the loss.

    To decouple two models, call `predict` and `learn` by hand, which needs no model.

    Args:
        synthesizer: A Keras model from the activation to a tensor of the same shape. Further
            sites get copies of it. With `conditional`, a model with two inputs gets the
            activation and the labels as they are. Any other gets them as one tensor, joined on
            the last axis, with class indices one-hot. The default has one hidden layer, suits
            dense, convolutional and sequence activations, and predicts zero at first.
        optimizer: That of the synthesizers. The default is `Adam(3e-3)`.
        conditional: Whether the synthesizer sees the labels too (cDNI).
        mix: The share of the arriving gradient in what goes on, the paper's λ: 0 is purely
            synthetic, 1 is backprop. A number or a schedule.
        num_classes: For class indices. The default is the width of the model's output. Where no
            such output is known, an index becomes four one-hot digits in base 32.
        flatten: Whether the default synthesizer reads an image or a sequence as one vector. That
            suits a site below a `Flatten`, where each position has a gradient of its own kind.
        at: The sites. The default is the model's output.
        name: The hook's name.
    """

    supplies_gradient = True
    mix = NeededSetting(minimum=0, maximum=1)

    def __init__(
        self,
        synthesizer: keras.Layer | None = None,
        optimizer: Any = None,
        conditional: bool = False,
        mix: Any = 0.0,
        *,
        num_classes: int | None = None,
        flatten: bool = False,
        at: Any = None,
        name: str | None = None,
    ) -> None:
        super().__init__(at=at, name=name)
        if synthesizer is not None and not isinstance(synthesizer, keras.Layer):
            raise TypeError(
                f"`synthesizer` of hook '{self.name}' must be a Keras model or layer, but is "
                f"{synthesizer!r}. For a fixed function, use `Supply`."
            )
        if num_classes is not None and num_classes < 2:
            raise ValueError(f"`num_classes` of '{self.name}' is {num_classes}. Give 2 or more.")
        if flatten and synthesizer is not None:
            raise ValueError(
                f"Hook '{self.name}' has `flatten=True`, which is for the default synthesizer, but "
                f"also the `synthesizer` '{synthesizer.name}'. Put a `Flatten` layer into that."
            )
        self.synthesizer, self.mix, self.num_classes = synthesizer, mix, num_classes
        self.flatten, self._cosines = flatten, alignment.Cosines()
        self.conditional = self.needs_labels = conditional
        self.optimizer = keras.optimizers.get(optimizer or keras.optimizers.Adam(3e-3))
        self.interfaces: list[Interface] = []

    def build(self, shapes: dict[str, Any]) -> None:
        spec = self.spec
        assert spec is not None
        if self.optimizer.built:
            raise ValueError(
                f"The optimizer of hook '{self.name}' already trains other weights. Give the hook "
                "an optimizer of its own."
            )
        entries.check_dense_and_real(self)
        y = classes = None
        if self.conditional:
            # At the model's output, the layers that predict the labels may be in another model.
            outputs = None if spec.output_sites else spec.outputs
            y, classes = spec.labels, labels.class_counts(spec.labels, outputs, self.num_classes)
        networks = [self.synthesizer, *(_copy(self.synthesizer) for _ in range(len(shapes) - 1))]
        self.interfaces = [
            Interface(
                activation, y, classes, network, self.flatten, f"Hook '{self.name}' at '{site}'"
            )
            for (site, activation), network in zip(spec.sites.items(), networks, strict=True)
        ]
        if weights := [w for interface in self.interfaces for w in interface.trainable_weights]:
            self.optimizer.build(weights)

    def on_gradient(self, grad: Any, ctx: Context) -> Any:
        run = self._run(ctx)
        if ctx.arrived:
            self._regress(run, grad, ctx)
        mix = self.value_of("mix", ctx)
        if callable(self.mix):
            in_range = ops.logical_and(mix >= 0, mix <= 1)
            ctx.check(in_range, f"The `mix` schedule of '{self.name}' left the range from 0 to 1.")
        synthetic = self._as_gradient(run, ctx, 1 - mix)
        if not ctx.arrived:  # A graph would make all sites' zeros at its start, and hold them.
            return map_present(lambda g, s: ops.cast(s, g.dtype), grad, synthetic)
        return map_present(lambda g, s: ops.cast(mix, g.dtype) * g + s, grad, synthetic)

    def decouple(self, ctx: Context) -> None:
        """A `DecoupledModel` may cut at the sites as long as `mix` is 0."""
        message = (
            f"Hook '{self.name}' has a `mix` above 0, so it needs the gradient from above, which "
            "no stage of a DecoupledModel waits for. Set `mix=0`, or use an ExtGradModel."
        )
        if not callable(self.mix) and self.mix > 0:
            raise ValueError(message)
        ctx.check(ops.equal(self.value_of("mix", ctx), 0), Refusal(message))

    def on_update(self, totals: dict[str, Any], ctx: Context) -> None:
        gradients, weights = [], []
        for index, interface in enumerate(self.interfaces):
            if (total := totals.get(f"sums {index}")) is None:
                continue
            share, variables = total["share"], interface.variables
            for place, value in total["statistics"].items():
                variables[place].assign(value / share)
            for place, values in totals.get(f"counters {index}", {}).items():
                variables[place].assign(values[0])
            # A gradient far above the usual would otherwise stay in the optimizer's moments.
            factor = 1 / (share * ops.maximum(interface.rescale(total["square"] / share), 1))
            for gradient, weight in zip(total["grads"], interface.trainable_weights, strict=True):
                if gradient is not None:
                    gradients.append(gradient * factor)
                    weights.append(weight)
        if weights:
            self.optimizer.apply(gradients, weights)

    def callbacks(self) -> list[keras.callbacks.Callback]:
        return [] if self.mix == 1 else [alignment.WarnIfUnaligned(self, self._cosines)]

    def predict(
        self, activation: Any, y: Any = None, *, sample_weight: Any = None, at: Any = None
    ) -> Any:
        """The synthetic d(loss)/d(activation), for a loss that is a mean over these rows.

        Args:
            activation: A batch of activations.
            y: Their labels, if the hook is conditional.
            sample_weight: Their weights in the loss.
            at: The name of the site, if the hook has several.
        """
        options = {"y": y if self.conditional else None, "sample_weight": sample_weight, "at": at}
        return self.run_alone(self._predict, activation, **options)[0]

    def learn(
        self,
        activation: Any,
        gradient: Any,
        y: Any = None,
        *,
        sample_weight: Any = None,
        at: Any = None,
    ) -> dict[str, Any]:
        """Takes one step of the regression, whenever a true gradient is to be had.

        A gradient that is not finite changes nothing. It raises, unless it may be an overflow
        of mixed precision or the call is in compiled code that cannot raise.

        Args:
            activation: The batch of activations that `gradient` was computed for.
            gradient: d(loss)/d(activation).
            y: Their labels, if the hook is conditional.
            sample_weight: Their weights in the loss.
            at: The name of the site, if the hook has several.

        Returns:
            The regression's `loss` and `cosine` before the step.
        """
        options = {"y": y if self.conditional else None, "sample_weight": sample_weight, "at": at}
        logs = self.run_alone(self._learn, activation, gradient, **options)[1]
        return {key: logs[key] for key in ("loss", "cosine")}

    def _predict(self, ctx: Context) -> Any:
        return self._as_gradient(self._run(ctx), ctx, 1)

    def _learn(self, gradient: Any, ctx: Context) -> None:
        like = map_present(tensors.widen, tensors.floats_of(ctx.activation))
        gradient = ctx.conform(gradient, like, "The gradient given to `learn`")
        ctx.check_finite([gradient, like], "The gradient or activation given to `learn`")
        self._regress(self._run(ctx), gradient, ctx)

    def _index(self, ctx: Context) -> int:
        assert self.spec is not None and ctx.name is not None
        return list(self.spec.sites).index(ctx.name)

    def _run(self, ctx: Context) -> Linearized:
        """Runs the site's synthesizer. The output is its predictions and its penalties."""
        interface = self.interfaces[self._index(ctx)]
        activation = axes.masked(tensors.floats_of(ctx.activation), ctx.mask)
        masks = present(map_present(lambda _, mask: mask is not None, activation, ctx.mask))

        def predict() -> tuple[list[Any], list[Any]]:
            predictions = interface.predict(activation, ctx.y, training=ctx.training)
            if any(masks):
                nested = axes.masked(_nest(predictions, activation), ctx.mask)
                predictions = present(nested)
            weights = _row_weights(ctx.sample_weight)
            return [axes.weighted(leaf, weights) for leaf in predictions], interface.losses

        return vjp(predict, weights=interface.trainable_weights)

    def _as_gradient(self, run: Linearized, ctx: Context, factor: Any) -> Any:
        scale = self.interfaces[self._index(ctx)].scale
        factor = factor * scale / ops.cast(ctx.batch_size, scale.dtype)
        return _nest([leaf * factor for leaf in run.output[0]], tensors.floats_of(ctx.activation))

    def _regress(self, run: Linearized, grad: Any, ctx: Context) -> None:
        """Accumulates these rows' part of the regression's gradient, and logs how it stands."""
        index = self._index(ctx)
        interface, (predictions, penalties) = self.interfaces[index], run.output
        batch_size = ops.cast(ctx.batch_size, interface.dtype)
        share = ops.cast(ops.shape(predictions[0])[0], interface.dtype) / batch_size
        unit = batch_size / interface.scale
        targets = [ops.cast(leaf, interface.dtype) * unit for leaf in present(grad)]
        errors = [p - t for p, t in zip(predictions, targets, strict=True)]

        # Half the squared error, summed over the features and averaged over rows and positions.
        seeds = [error * (share / self._vectors(error)) for error in errors]
        _, grads = run.backward((seeds, [share * ops.ones_like(p) for p in penalties]))

        size = sum(ops.cast(ops.size(target), interface.dtype) for target in targets)
        square, own, both, loss = (
            sum(ops.sum(a * b) for a, b in zip(*pair, strict=True)) / size
            for pair in [(targets,) * 2, (predictions,) * 2, (predictions, targets), (errors,) * 2]
        )
        cosine = ops.divide_no_nan(both, ops.sqrt(own) * ops.sqrt(square))
        for key, value in (("loss", loss * ops.square(interface.scale)), ("cosine", cosine)):
            ctx.log(key, value, weight=share)
            if len(self.interfaces) > 1:
                ctx.log(f"{ctx.name}/{key}", value, weight=share, progress=False)

        # The synthesizer's own state: statistics are averaged, and seeds move on once.
        places = {id(variable): place for place, variable in enumerate(interface.variables)}
        statistics, counters = {}, {}
        for variable, value in run.updates:
            if keras.backend.is_float_dtype(variable.dtype):
                statistics[places[id(variable)]] = value * share
            elif id(variable) in places:
                counters[places[id(variable)]] = ops.expand_dims(value, 0)
        sums = {"grads": grads, "share": share, "square": square * share, "statistics": statistics}
        ctx.accumulate(f"sums {index}", sums)
        if counters:
            ctx.collect(f"counters {index}", counters)

    def _vectors(self, tensor: Any) -> Any:
        """The number of rows times that of positions."""
        leading = 1 if self.flatten else max(len(tensor.shape) - 1, 1)
        return ops.cast(math.prod(ops.shape(tensor)[:leading]), tensor.dtype)


def _nest(leaves: list[Any], like: Any) -> Any:
    """`leaves` in the places of the tensors of `like`."""
    remaining = iter(leaves)
    flat = [leaf if leaf is None else next(remaining) for leaf in keras.tree.flatten(like)]
    return keras.tree.pack_sequence_as(like, flat)


def _row_weights(sample_weight: Any) -> Any:
    """The sample weights, if they are one number for each row."""
    if sample_weight is None or keras.tree.is_nested(sample_weight):
        return None
    return ops.reshape(sample_weight, (-1,)) if sample_weight.shape[1:] in ((), (1,)) else None


def _copy(network: Any) -> Any:
    """The same architecture, with weights of its own."""
    return None if network is None else type(network).from_config(network.get_config())
