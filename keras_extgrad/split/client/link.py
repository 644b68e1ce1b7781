"""What `Remote` and `RemoteLayer` share: the connection, the position and the commit."""

import dataclasses
import hashlib
import os
import secrets
import warnings
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_extgrad import host
from keras_extgrad.batch import replicas
from keras_extgrad.compat import keras as private
from keras_extgrad.model import saving
from keras_extgrad.protocol.context import Context
from keras_extgrad.protocol.hook import Participant
from keras_extgrad.split import devices
from keras_extgrad.split.client.client import Answer, Client
from keras_extgrad.split.client.connection import Endpoint
from keras_extgrad.split.client.options import Options
from keras_extgrad.split.client.tally import Tally
from keras_extgrad.split.errors import SplitError
from keras_extgrad.split.limits import Limits
from keras_extgrad.split.position import Position
from keras_extgrad.split.security import Token, host_of, require_protection

# A saved model must not be able to switch a protection off, or to give a secret away.
UNSAVED = ("token", "insecure", "limits")

# What a host call returns besides tensors: a ticket with a random number, and the bytes that were
# sent and received. The largest random number of a step is the next `Position.history`.
TICKET, TRAFFIC = keras.KerasTensor((2,), "int32"), keras.KerasTensor((2,), "float32")
NO_TICKET = 0, 0


def ticket_of(answer: Answer) -> tuple[int, int]:
    return (answer.ticket, 1 + secrets.randbelow(2**31 - 1)) if answer.ticket else NO_TICKET


class Link:
    """A client's options, and its `Client`."""

    def __init__(self, address: str, options: Options) -> None:
        self.party, self.name = options.party, options.client
        self.encoding, self.gradient_encoding = options.encoding, options.of_gradients
        is_named, limits = self.party or self.name, options.limits or Limits()
        self.identity = [0, 0] if is_named else [secrets.randbits(31) for _ in range(2)]
        self.endpoint = Endpoint(
            address, timeout=options.timeout, retries=options.retries, limits=limits
        )
        self._client: Client | None = None
        self.point_at(address, options.token, options.tls, options.insecure)

    def point_at(
        self, address: str, token: str | None, tls: bool | str | os.PathLike, insecure: bool
    ) -> None:
        require_protection(host_of(address), tls=bool(tls), token=bool(token), insecure=insecure)
        self.endpoint = dataclasses.replace(
            self.endpoint,
            address=address,
            token=None if token is None else Token(token),
            tls=tls if isinstance(tls, bool) else os.fspath(tls),
        )
        self._insecure, self._client = insecure, None

    @property
    def is_connected(self) -> bool:
        return self._client is not None

    @property
    def client(self) -> Client:
        if self._client is None:
            target = self.endpoint
            # Again, because a loaded model has an address and neither a token nor an opt-out.
            protection = {"tls": bool(target.tls), "token": bool(target.token)}
            try:
                require_protection(host_of(target.address), insecure=self._insecure, **protection)
            except ValueError as error:
                raise ValueError(f"{error} After loading a model, call `connect` first.") from None
            self._client = Client(
                target,
                party=self.party,
                activation_encoding=self.encoding,
                gradient_encoding=self.gradient_encoding,
            )
        return self._client

    def position(self, state: np.ndarray) -> Position:
        """Until its first step, copies of one model are strangers."""
        step, *identity, history = state.tolist()
        name = self.name or "{:08x}{:08x}".format(*identity if step else self.identity)
        return Position(name, step, history)

    def keep(self, state: np.ndarray) -> None:
        """Has the server keep its half for the file that is being saved, if the two have met."""
        if self._client is None:
            return
        path = saving.destination.get() or secrets.token_hex()
        label = hashlib.sha256(os.fsencode(os.path.abspath(path))).hexdigest()[:16]
        try:
            self._client.keep(self.position(state), label)
        except SplitError as error:
            message = f"The client is saved, but the server may not keep its half. {error}"
            warnings.warn(message, stacklevel=2)

    def get_config(self) -> dict[str, Any]:
        return {
            "address": self.endpoint.address,
            "party": self.party,
            "client": self.name,
            "encoding": self.encoding,
            "gradient_encoding": self.gradient_encoding,
            "tls": self.endpoint.tls,
            "timeout": self.endpoint.timeout,
            "retries": self.endpoint.retries,
        }


class Linked(Participant):
    """A hook or layer whose steps a server takes too."""

    uses_host = True
    trainable: bool
    _link: Link
    _position: keras.Variable
    _is_distributed: bool

    def _set_link(self: Any, link: Link) -> None:
        self._link = link
        # The step, a random name and the history. As a weight, it is in every kind of backup.
        self._position = self.add_weight(
            name="position",
            shape=(4,),
            dtype="int32",
            initializer="zeros",
            trainable=False,
            aggregation="only_first_replica",
        )
        self._is_distributed = devices.are_distributed(self)

    @property
    def address(self) -> str:
        """The server's address."""
        return self._link.endpoint.address

    def connect(
        self,
        address: str,
        *,
        token: str | None = Options.token,
        tls: bool | str | os.PathLike = Options.tls,
        insecure: bool = Options.insecure,
    ) -> None:
        """Sets the server to use from the next call on, as a loaded model may need."""
        self._link.point_at(address, token, tls, insecure)

    def resume(self, *, force: bool = False) -> None:
        """Has the server load the half that belongs to this client's. `fit` does so itself.

        The server keeps the state that it leaves, and a warning says how to get back to it. It
        refuses while another copy of this client is in `fit`.

        Args:
            force: Whether to go on with the server's weights as they are, instead.
        """
        self._link.client.resume(self._position_now(), force=force)

    def close(self) -> None:
        """Frees what the server holds for this client, and hangs up until the next call."""
        self._link.client.close()

    def callbacks(self) -> list[keras.callbacks.Callback]:
        return [_Epochs(self), _FollowRestore(self)]

    def confirm_update(self, totals: dict[str, Any], ready: Any, ctx: Context) -> Any:
        if "tickets" not in totals:
            raise ValueError(
                f"These gradients did not come through '{self.name}', so only the client would "
                "train. Give `apply_gradients` the `Gradients` object, changed with `replace` if "
                "need be, and not a plain list."
            )
        ctx.log("bytes_sent", totals["traffic"][0])
        ctx.log("bytes_received", totals["traffic"][1])
        link, trains, (place, count) = self._link, self.trainable, ctx.accumulation
        names = self._metric_names()

        def commit(state: np.ndarray, tickets: Any, weights: Any, ready: Any, place: Any) -> Any:
            ready, real = bool(ready) and trains, tickets[:, 0] > 0
            tally = self._tally("step")
            applied = link.client.commit(
                link.position(state),
                tickets[real, 0].tolist(),
                weights[real].tolist(),
                ready=ready,
                history=int(tickets[:, 1].max()),
                accumulation=(int(place), count) if trains else (0, 1),
                tally=tally,
            )
            return applied or not ready, in_order(tally.values if tally else {}, names)

        arguments = self._state(), totals["tickets"], totals["weights"], ready, place
        like = keras.KerasTensor((), "bool"), keras.KerasTensor((len(names),), "float32")
        agreed, metrics = host.call(commit, arguments, like)
        self._log_metrics(metrics, 1, ctx)
        if link.party is not None:
            return agreed
        # It always holds, and makes the optimizer wait for a commit that may raise.
        ctx.check(agreed, f"The server of '{self.name}' did not take the step.")
        return None

    def on_update(self, totals: dict[str, Any], ctx: Context) -> None:
        if self.trainable:
            state, history = self._state(), ops.max(totals["tickets"][:, 1])
            new = ops.convert_to_tensor(self._link.identity, "int32")
            identity = ops.where(state[0] > 0, state[1:3], new)
            self._position.assign(ops.concatenate([state[:1] + 1, identity, history[None]]))

    def save_own_variables(self, store: Any) -> None:
        super().save_own_variables(store)  # type: ignore[misc]
        if self.trainable:
            self._link.keep(self._position.numpy())

    def load_own_variables(self, store: Any) -> None:
        values = {key: np.asarray(store[key]) for key in store.keys()}  # noqa: SIM118
        key = str([id(v) for v in private.own_variables(self)].index(id(self._position)))
        if key in values and values[key].shape == (3,):  # It was saved without a history.
            values[key] = np.pad(values[key], (0, 1))
        super().load_own_variables(values)  # type: ignore[misc]

    def _metric_names(self) -> list[str]:
        """Those of the server's metrics that this client reports."""
        return []

    def _log_metrics(self, values: Any, weight: Any, ctx: Context) -> None:
        """Reports them."""

    def _tally(self, op: str) -> Tally | None:
        return self._link.client.tallies[op] if self._metric_names() else None

    def _on_reset_metrics(self) -> None:
        if self._link.is_connected:
            self._link.client.tallies.clear()

    def _on_fit_exit(self) -> None:
        if self._link.is_connected:
            self._link.client.end_fit()

    def _state(self) -> Any:
        """The position as a tensor, which every request from inside a step takes along."""
        if self._is_distributed or keras.distribution.distribution() is not None:
            devices.check_server(self.address)
        return ops.convert_to_tensor(self._position.value)

    def _position_now(self) -> Position:
        return self._link.position(self._position.numpy())

    def _note_step(self, ticket: Any, traffic: Any, ctx: Context) -> None:
        """Hands a ticket on to `confirm_update`, with the bytes that were sent and received."""
        if (count := replicas.separate_models()) > 1:
            raise ValueError(
                f"'{self.name}' is one client of its server, but the model trains in {count} "
                "processes. Close the process group, and let each be a client of its own."
            )
        ctx.collect("tickets", ticket[None])
        ctx.collect("weights", ops.ones((), "float32"))  # `Gradients / 2` scales this too.
        ctx.accumulate("traffic", traffic)


def from_config(construct: Any, config: dict[str, Any]) -> Any:
    """Makes a `Linked` object with a saved address, which is checked only when it is used."""
    config = {key: value for key, value in config.items() if key not in UNSAVED}
    if (address := config.get("address")) is None:  # A subclass that knows its own.
        return construct(config)
    linked = construct({**config, "address": "localhost:1"})
    linked._link.endpoint = dataclasses.replace(linked._link.endpoint, address=address)
    return linked


def in_order(metrics: dict[str, float], names: list[str]) -> np.ndarray:
    return np.array([metrics.get(name, np.nan) for name in names], "float32")


def is_overflow(error: SplitError, skips_overflow: bool) -> bool:
    """Whether a refusal only means that loss scaling has to skip this step."""
    return skips_overflow and error.code == "not_finite"


class _Epochs(keras.callbacks.Callback):
    """Starts `fit` in step with the server, and has it checkpoint before the client does."""

    def __init__(self, linked: Linked) -> None:
        super().__init__()
        self._linked, self._started = linked, False

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        if not self._started:  # Not in `on_train_begin`, where a backup is yet to be restored.
            self._linked._link.client.is_fitting = True
            self._linked.resume()
            self._started = True
        self._linked._link.client.wait_for_commits = False

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        client = self._linked._link.client
        client.wait_for_commits = True
        client.checkpoint()


class _FollowRestore(keras.callbacks.Callback):
    """Takes the server along if `EarlyStopping` has gone back to the best weights."""

    runs_last = True

    def __init__(self, linked: Linked) -> None:
        super().__init__()
        self._linked = linked

    def on_train_end(self, logs: Any = None) -> None:
        client = self._linked._link.client
        client.is_fitting = False
        try:  # The user has asked for the best weights, and the client's last ones are gone.
            client.resume(self._linked._position_now(), quiet=True)
        except SplitError as error:
            if error.code != "steps":
                raise
            warnings.warn(
                f"The client's weights were restored, and not the server's. {error}", stacklevel=2
            )
