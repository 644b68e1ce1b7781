"""A layer that runs on a server: the middle of a U-shaped split."""

import functools
import os
from collections.abc import Sequence
from typing import Any, NoReturn

import keras
import numpy as np
from keras import ops

from keras_extgrad import host
from keras_extgrad.core import active, loss_scale
from keras_extgrad.protocol.context import Context
from keras_extgrad.split import encodings
from keras_extgrad.split.client import link as links
from keras_extgrad.split.client.client import Answer, Rows, check_gradients
from keras_extgrad.split.client.options import Options
from keras_extgrad.split.errors import SplitError
from keras_extgrad.split.limits import Limits
from keras_extgrad.split.privacy import check_defense, max_norm_noise


@keras.saving.register_keras_serializable("keras_extgrad")
class RemoteLayer(links.Linked, keras.Layer):
    """Runs a `Server`'s model as a layer, so that the labels and the loss stay with the client.

    It trains inside an `ExtGradModel`, where both sides apply a step or neither does. With
    `trainable=False` gradients pass through the server's model, which stays as it is.
    The options that are not listed here are those of `Remote`.

    Args:
        address: The server, as `"host:port"`.
        output_shape: The shape of one row of the output. A `None` stands for the input's size
            on the same axis.
        defense: `"max_norm"` adds `max_norm_noise` to the gradient that the server sees.
        seed: Seeds the server's random layers, so that a repeated forward pass is the same.
        **kwargs: Those of `keras.Layer`.
    """

    def __init__(
        self,
        address: str,
        output_shape: int | Sequence[int | None],
        *,
        defense: str | None = None,
        seed: int | None = None,
        client: str | None = Options.client,
        encoding: str | None = Options.encoding,
        gradient_encoding: str | None = Options.gradient_encoding,
        token: str | None = Options.token,
        tls: bool | str | os.PathLike = Options.tls,
        insecure: bool = Options.insecure,
        timeout: float = Options.timeout,
        retries: int = Options.retries,
        limits: Limits | None = Options.limits,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        check_defense(defense)
        self.defense, self.seed = defense, seed
        self.row_shape = (output_shape,) if isinstance(output_shape, int) else tuple(output_shape)
        self.seed_generator = keras.random.SeedGenerator(seed)
        self._set_link(links.Link(address, Options.among(locals())))

    def compute_output_shape(self, input_shape: Any) -> tuple[Any, ...]:
        first = input_shape[0] if isinstance(input_shape[0], list | tuple) else input_shape
        sizes = [first[axis] if n is None else n for axis, n in enumerate(self.row_shape, 1)]
        return (first[0], *sizes)

    def compute_mask(self, inputs: Any, previous_mask: Any = None) -> Any:
        """Keeps a mask while the output has the axes that it covers."""
        mask = keras.tree.flatten(previous_mask)[0]
        if mask is None or len(mask.shape) > len(self.row_shape):
            return None
        pairs = zip(self.row_shape, tuple(mask.shape)[1:], strict=False)
        return mask if all(ours in (None, theirs) for ours, theirs in pairs) else None

    def call(self, inputs: Any, training: bool | None = False, mask: Any = None) -> Any:
        leaves, mask = keras.tree.flatten(inputs), keras.tree.flatten(mask)[0]
        extras = {} if mask is None else {"mask": mask}
        like = keras.KerasTensor(
            self.compute_output_shape(tuple(leaves[0].shape)), self.compute_dtype
        )
        ctx = active.context(self)
        if ctx is not None and ctx.recording:
            return self._record(leaves, extras, like, bool(training) and self.trainable, ctx)

        def predict(activations: list, extras: dict, state: np.ndarray) -> np.ndarray:
            if training and ctx is None:
                self._refuse()
            rows, position = Rows(activations, extras), self._link.position(state)
            answer = self._link.client.predict(rows, position, encode_output=True)
            return self._output(answer, activations)

        output = host.call(predict, (leaves, extras, self._state()), like)
        return active.attach(leaves, output, (), self._refuse)

    def get_config(self) -> dict[str, Any]:
        link = {key: value for key, value in self._link.get_config().items() if key != "party"}
        own = {"output_shape": self.row_shape, "defense": self.defense, "seed": self.seed}
        return {**super().get_config(), **link, **own}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "RemoteLayer":
        return links.from_config(super().from_config, config)

    def _record(self, leaves: list, extras: dict, like: Any, training: bool, ctx: Context) -> Any:
        link = self._link

        def forward(activations: list, extras: dict, size: Any, state: Any, seed: Any) -> Any:
            rows = Rows(activations, extras, len(activations[0]) / float(size), training)
            try:
                answer = link.client.forward(link.position(state), rows, int(seed))
            except SplitError as error:
                # The backward pass then finds NaN, and skips the step or raises.
                if not links.is_overflow(error, activations[0].dtype == "float16"):
                    raise
                return np.full(self.compute_output_shape(activations[0].shape), np.nan), 0, (0, 0)
            return self._output(answer, activations), answer.ticket, answer.traffic

        seed = keras.random.randint((), 0, 2**31 - 1, seed=self.seed_generator)
        arguments = leaves, extras, ctx.batch_size, self._state(), seed
        results = like, keras.KerasTensor((), "int32"), links.TRAFFIC
        output, ticket, traffic = host.call(forward, arguments, results)
        saved = leaves, output, ticket, traffic
        backward = functools.partial(self._backward, active.coming_backward())
        return active.attach(leaves, output, saved, backward)

    def _backward(self, coming_backward: Any, saved: Any, gradient: Any) -> list[Any]:
        leaves, output, ticket, traffic = saved
        if (pull := coming_backward()) is None:
            # A compiler also traces this just in case, so the error waits until it runs.
            return host.call(self._refuse, (ticket,), leaves)
        ctx = pull.context(self)
        gradient = ops.zeros_like(output) if gradient is None else gradient
        gradient = loss_scale.unscale(gradient, ctx.loss_scale)
        if encodings.is_sparse(self._link.encoding):
            gradient = ops.where(ops.equal(output, 0), 0, gradient)
        skips_overflow = ctx.skips_overflow

        def backward(gradient: np.ndarray, ticket: Any, shapes: list) -> Any:
            shapes = [tuple(shape.tolist()) for shape in shapes]
            skipped = [np.full(shape, np.nan) for shape in shapes], links.NO_TICKET, (0, 0)
            if not ticket or (skips_overflow and not np.isfinite(gradient).all()):
                return skipped
            try:
                sent = max_norm_noise(gradient) if self.defense else gradient
                answer = self._link.client.backward(int(ticket), sent)
            except SplitError as error:
                if not links.is_overflow(error, skips_overflow):
                    raise
                return skipped
            return check_gradients(answer, shapes), links.ticket_of(answer), answer.traffic

        shapes = [ops.convert_to_tensor(ops.shape(leaf), "int32") for leaf in leaves]
        floats = [keras.KerasTensor(tuple(leaf.shape), _at_least_float32(leaf)) for leaf in leaves]
        like = floats, links.TICKET, links.TRAFFIC
        below, ticket, more = host.call(backward, (gradient, ticket, shapes), like)
        self._note_step(ticket, traffic + more, ctx)
        ctx.check_finite(below, "The server's gradient")
        return [
            loss_scale.rescale(g, ctx.loss_scale, x) for g, x in zip(below, leaves, strict=True)
        ]

    def _output(self, answer: Answer, activations: list[np.ndarray]) -> np.ndarray:
        output, expected = answer.tensors[0], self.compute_output_shape(activations[0].shape)
        if output.shape != expected:
            raise ValueError(
                f"The server's output has shape {output.shape}, but layer '{self.name}' expects "
                f"{expected}. Set `output_shape={output.shape[1:]}`."
            )
        return output

    def _refuse(self, *_: Any) -> NoReturn:
        raise ValueError(
            f"Layer '{self.name}' trains only in the step of an ExtGradModel, and outside loops "
            "such as a recurrent layer's. Wrap the model: `kx.ExtGradModel(model)`."
        )


def _at_least_float32(tensor: Any) -> str:
    return keras.backend.result_type(tensor.dtype, "float32")
