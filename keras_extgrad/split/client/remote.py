"""A hook that gets its gradient from a server."""

import contextlib
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_extgrad import host
from keras_extgrad.protocol.context import Context
from keras_extgrad.protocol.hook import GradientHook
from keras_extgrad.protocol.ledger import Latest
from keras_extgrad.split.client import link as links
from keras_extgrad.split.client.client import Answer, Rows, check_gradients
from keras_extgrad.split.client.connection import Request
from keras_extgrad.split.client.options import Options
from keras_extgrad.split.errors import SplitError
from keras_extgrad.split.limits import Limits
from keras_extgrad.values import structure

_SCALAR = keras.KerasTensor((), "float32")


@keras.saving.register_keras_serializable("keras_extgrad")
class Remote(links.Linked, GradientHook):
    """Sends the activation to a `Server`, which runs the rest of the network and its loss.

    The server's gradient is added to any that arrives at the site, and both sides then apply the
    step or neither does. `evaluate` gives the server's loss and metrics, and `predict` its output.
    `y` is the labels, or a dict with `"labels"`, `"rows"` (row ids) or both.

    Args:
        address: The server, as `"host:port"`. Any host but loopback needs TLS and a token.
        at: The site of the cut. The default is the model's output.
        party: This client's name among the `parties` of a vertical split.
        client: A name for this client on the server. The default is a random one, which is saved
            with the weights.
        encoding: `"float16"`, `"int8"`, or `"topk:0.1"` to send a tenth of each row.
        gradient_encoding: The gradients' own encoding, or None for none.
        token: The server's token. It is never saved. A server that this user has started on this
            machine without one needs none.
        tls: True to trust gRPC's public authorities, or the path of a PEM file to trust instead.
        insecure: Allows a host other than loopback without TLS and a token. It is never saved.
        timeout: The seconds to wait for a reply before trying again.
        retries: How often to try again, after pauses that double from 0.25 to 8 seconds.
        limits: The largest reply to accept.
        output_shape: The shape of one row of the server's output. By default `predict` finds it
            by sending a batch of zeros.
        name: The prefix of the hook's logs. With neither `name` nor `at`, the server's metrics
            have none, as if they were the model's own.
    """

    supplies_gradient = True

    def __init__(
        self,
        address: str,
        *,
        at: Any = None,
        party: str | None = Options.party,
        client: str | None = Options.client,
        encoding: str | None = Options.encoding,
        gradient_encoding: str | None = Options.gradient_encoding,
        token: str | None = Options.token,
        tls: bool | str | os.PathLike = Options.tls,
        insecure: bool = Options.insecure,
        timeout: float = Options.timeout,
        retries: int = Options.retries,
        limits: Limits | None = Options.limits,
        output_shape: Sequence[int | None] | None = None,
        name: str = "remote",
    ) -> None:
        super().__init__(at=at, name=name)
        self._check_one_site(len(self.at))
        self._set_link(links.Link(address, Options.among(locals())))
        self._row_shape = None if output_shape is None else tuple(output_shape)
        self.__dict__.update(_found_shapes={}, _sent_ahead=None)

    def build(self, shapes: dict[str, Any]) -> None:
        self._check_one_site(len(shapes))

    def _check_one_site(self, count: int) -> None:
        if count > 1:
            raise ValueError(
                f"Hook '{self.name}' takes one site, but got {count}. To send several "
                "tensors, have the model return them as a list."
            )

    def on_activation(self, activation: Any, ctx: Context) -> Any:
        if ctx.recording or (ctx.training and ctx.y is not None):  # Part of a training step.
            return None
        if ctx.y is not None:
            return self._evaluate(activation, ctx)
        assert self.spec is not None
        return self._predict(activation, ctx) if ctx.name in self.spec.output_sites else None

    def on_gradient(self, grad: Any, ctx: Context) -> Any:
        training, skips_overflow = ctx.training, ctx.skips_overflow
        whole_batch = ctx.whole_batch

        def step(activations: list, extras: dict, size: Any, state: np.ndarray, call: Any) -> Any:
            rows = Rows(activations, extras, len(activations[0]) / float(size), training)
            if rows.share < 1:
                rows.fields = {"whole_batch": whole_batch, "call": int(call or 0)}
            try:
                request = self._request(state, rows)
                answer = self._link.client.finish_step(request, self._tally("step"))
            except SplitError as error:
                if not links.is_overflow(error, skips_overflow):
                    raise
                nan = [np.full(activation.shape, np.nan) for activation in activations]
                answer = Answer(nan, math.nan, {}, 0, (0, 0))
            gradients = check_gradients(answer, [activation.shape for activation in activations])
            return gradients, answer.loss, links.ticket_of(answer), answer.traffic

        extras = _extras(ctx) | (_of_whole_batch(ctx) if whole_batch else {})
        like = _leaves(grad), _SCALAR, links.TICKET, links.TRAFFIC
        arguments = _leaves(ctx.output), extras, ctx.batch_size, self._state(), ctx.call_index
        gradients, loss, ticket, traffic = host.call(step, arguments, like)
        ctx.report_loss(loss)
        self._note_step(ticket, traffic, ctx)
        ctx.check_finite(gradients, "The server's gradient")
        remote = ctx.pull_back(keras.tree.pack_sequence_as(grad, gradients))
        return keras.tree.map_structure(ops.add, grad, remote)

    def callbacks(self) -> list[keras.callbacks.Callback]:
        return [_RefuseLocalScores(self), *super().callbacks()]

    def get_config(self) -> dict[str, Any]:
        given, current = super().get_config(), self._link.get_config()
        return {key: current.get(key, v) for key, v in given.items() if key not in links.UNSAVED}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Remote":
        return links.from_config(super().from_config, config)

    def _evaluate(self, activation: Any, ctx: Context) -> None:
        names = self._metric_names()
        is_whole = ctx._phase.part.is_whole

        def evaluate(activations: list, extras: dict, size: Any, state: np.ndarray) -> Any:
            rows = Rows(activations, extras, 1.0 if is_whole else len(activations[0]) / float(size))
            position, tally = self._link.position(state), self._tally("evaluate")
            answer = self._link.client.evaluate(rows, position, tally)
            if not answer.metrics:  # Only the last of the replicas has those of the whole batch.
                return answer.loss, np.zeros(len(names)), 0.0
            return answer.loss, links.in_order(answer.metrics, names), 1.0

        arguments = _leaves(activation), _extras(ctx), ctx.batch_size, self._state()
        like = _SCALAR, keras.KerasTensor((len(names),), "float32"), _SCALAR
        loss, metrics, weight = host.call(evaluate, arguments, like)
        ctx.report_loss(loss)
        self._log_metrics(metrics, weight, ctx)

    def _predict(self, activation: Any, ctx: Context) -> Any:
        def predict(activations: list, extras: dict, state: np.ndarray) -> np.ndarray:
            rows, position = Rows(activations, extras), self._link.position(state)
            return self._link.client.predict(rows, position).tensors[0]

        leaves, extras = _leaves(activation), _extras(ctx)
        shape = self._find_shape(leaves, extras) if self._row_shape is None else self._row_shape
        like = keras.KerasTensor((None, *shape), keras.config.floatx())
        return host.call(predict, (leaves, extras, self._state()), like, what="The server's output")

    def _find_shape(self, leaves: list[Any], extras: dict[str, Any]) -> tuple[int | None, ...]:
        """Asks the server. A dimension is open if it moves with one that the trace leaves open."""
        shapes = tuple(tuple(leaf.shape)[1:] for leaf in leaves)

        def ask(size: int) -> tuple[int, ...]:
            def blank(like: Any, value: Any) -> np.ndarray:
                return np.full((2, *(n or size for n in tuple(like.shape)[1:])), value)

            zeros = [blank(leaf, np.float32(0)) for leaf in leaves]
            rows = Rows(zeros, {name: blank(extra, 1) for name, extra in extras.items()})
            return self._link.client.predict(rows).tensors[0].shape[1:]

        if shapes not in self._found_shapes:
            first = ask(64)
            second = ask(128) if any(None in shape for shape in shapes) else first
            found = tuple(a if a == b else None for a, b in zip(first, second, strict=True))
            self._found_shapes[shapes] = found
        return self._found_shapes[shapes]

    def _metric_names(self) -> list[str]:
        return self._link.client.hello().get_list("metrics", str)

    def _log_metrics(self, values: Any, weight: Any, ctx: Context) -> None:
        if names := self._metric_names():
            prefix = bool(self.at) or self.name != "remote"
            ctx.log(Latest(names), values, weight=weight, prefix=prefix)

    def _on_class_weight(self, y: Any) -> None:
        if self._link.client.hello().get("has_labels", bool, False):
            raise ValueError(
                f"`class_weight` needs each row's label, but the labels of '{self.name}' live on "
                "the server, and `y` has only row numbers. Give the weights to the server's loss, "
                "as in `torch.nn.CrossEntropyLoss(weight=...)`."
            )
        if isinstance(y, Mapping):
            raise ValueError(
                f"`class_weight` needs `y` to be the labels, but that of '{self.name}' is a dict "
                f"with the keys {list(y)}. Where the labels are, pass each row's weight as "
                "`sample_weight`, or give the weights to the server's loss."
            )

    def _request(self, state: np.ndarray, rows: Rows) -> Request:
        if self._sent_ahead is None:
            position = self._link.position(state)
            return self._link.client.start_step(position, rows, self._tally("step"))
        request, sent = self._sent_ahead
        for before, now in zip(sent, rows.activations, strict=True):
            if (
                before.shape != now.shape
                or np.abs(before - now).max() > 0.01 * np.abs(before).max()
            ):
                raise ValueError(
                    f"The activations at '{self.name}' differ from those that were sent ahead. "
                    "Pipelining needs a forward pass that can be repeated, and no later hook "
                    "that changes the output."
                )
        return request

    def _send_ahead(self, output: Any, mask: Any, data: tuple[Any, Any, Any], last: Any) -> Any:
        """Starts the step of a forward pass whose backward pass will run inside `_answering`.

        `last` is what this returned for the batch before, or None.
        """
        activations = [ops.convert_to_numpy(leaf) for leaf in _leaves(output)]
        extras = keras.tree.map_structure(ops.convert_to_numpy, _gather(*data, mask))
        rows = Rows(activations, extras, fields={"after": last and last[0].number})
        request = self._link.client.start_step(self._position_now(), rows, self._tally("step"))
        return request, activations

    @contextlib.contextmanager
    def _answering(self, sent: Any) -> Iterator[None]:
        self.__dict__["_sent_ahead"] = sent
        try:
            yield
        finally:
            self.__dict__["_sent_ahead"] = None


class _RefuseLocalScores(keras.callbacks.Callback):
    """A compiled loss or metric would take the cut's activations for predictions."""

    def __init__(self, remote: Remote) -> None:
        super().__init__()
        self._remote = remote

    def on_train_begin(self, logs: Any = None) -> None:
        config = self.model.get_compile_config() or {}
        given = [key for key in ("loss", "metrics", "weighted_metrics") if config.get(key)]
        if given and not self._remote.at:
            raise ValueError(
                f"The client was compiled with {' and '.join(given)}, but its output is the cut "
                "and not a prediction. Give them to `split.Server`. For a local head beside the "
                "server's, name the cut: `Remote(address, at=...)`."
            )


def _leaves(value: Any) -> list[Any]:
    leaves = keras.tree.flatten(structure.plain(value))
    if any(leaf is None or not keras.backend.is_float_dtype(leaf.dtype) for leaf in leaves):
        raise ValueError(
            "Every tensor at the cut must have a float dtype, which has a gradient. Leave the "
            "others out of the site."
        )
    return leaves


def _extras(ctx: Context) -> dict[str, Any]:
    return _gather(ctx.x, ctx.y, ctx.sample_weight, ctx.mask)


def _of_whole_batch(ctx: Context) -> dict[str, Any]:
    """A micro-batch's whole batch's classes, which tell what a mean loss is to be divided by."""
    part = ctx._phase.part
    if part.all_y is None:
        return {}
    found = _gather(None, part.all_y, None, None).items()
    return {f"all_{name}": v for name, v in found if keras.backend.is_int_dtype(v.dtype)}


def _gather(x: Any, y: Any, sample_weight: Any, mask: Any) -> dict[str, Any]:
    """What travels with the activations. Of `x`, that is the row ids and nothing else."""
    extras = dict(y) if isinstance(y, Mapping) else {"labels": y}
    unknown = set(extras) - {"labels", "rows"}
    if isinstance(x, Mapping) and "rows" in x:
        extras.setdefault("rows", x["rows"])
    extras.update(sample_weight=sample_weight, mask=keras.tree.flatten(mask)[0])
    if unknown or any(keras.tree.is_nested(value) for value in extras.values()):
        raise ValueError(
            "A server takes one array of labels and one of sample weights. `y` is that array, or "
            "a dict with the keys 'labels' and 'rows'"
            + (f", and not {unknown}." if unknown else ".")
        )
    return {name: value for name, value in extras.items() if value is not None}
