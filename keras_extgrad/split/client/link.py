"""What `Remote` and `RemoteLayer` share: the connection, the step count and the commit."""

import dataclasses
import os
import secrets
import warnings
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_extgrad import backend, host
from keras_extgrad.protocol.context import Context
from keras_extgrad.protocol.hook import Participant
from keras_extgrad.split import encodings
from keras_extgrad.split.client.client import Client
from keras_extgrad.split.client.connection import Endpoint
from keras_extgrad.split.errors import SplitError
from keras_extgrad.split.limits import Limits
from keras_extgrad.split.security import Token, host_of, require_protection

# A saved model must not be able to switch a protection off, or to give a secret away.
UNSAVED = ("token", "insecure", "limits")

# What a host call returns besides tensors: a ticket, and the bytes that were sent and received.
TICKET, TRAFFIC = keras.KerasTensor((), "int32"), keras.KerasTensor((2,), "float32")


class Link:
    """A client's options, checked, and its `Client`. `Remote` describes the arguments."""

    def __init__(
        self,
        address: str,
        *,
        party: str | None = None,
        client: str | None,
        encoding: str | None,
        gradient_encoding: str | None,
        token: str | None,
        tls: bool | str | os.PathLike,
        insecure: bool,
        timeout: float,
        retries: int,
        limits: Limits | None,
    ) -> None:
        if not timeout > 0 or not isinstance(retries, int) or retries < 0:
            raise ValueError(
                f"`timeout` must be positive and `retries` a whole number from 0, but they are "
                f"{timeout!r} and {retries!r}."
            )
        for label, name in (("party", party), ("client", client)):
            if name is not None and not (isinstance(name, str) and name):
                raise ValueError(f"`{label}` is a name, such as 'clinic'; got {name!r}.")
        self.party, self.name, self.encoding = party, client, encoding
        self.gradient_encoding = encoding if gradient_encoding == "same" else gradient_encoding
        for name in {self.encoding, self.gradient_encoding} - {None}:
            encodings.get(str(name))
        self.identity = [0, 0] if party or client else [secrets.randbits(31) for _ in range(2)]
        self.endpoint = Endpoint(
            address, timeout=timeout, retries=retries, limits=limits or Limits()
        )
        self._client: Client | None = None
        self.point_at(address, token, tls, insecure)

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

    def position(self, state: np.ndarray) -> tuple[str, int]:
        """The client's name and step. Until its first step, copies of one model are strangers."""
        step, *identity = state.tolist()
        return self.name or "{:08x}{:08x}".format(*identity if step else self.identity), step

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

    def _set_link(self: Any, link: Link) -> None:
        self._link = link
        # The steps committed and a random name. As a weight, it is in every kind of backup.
        self._position = self.add_weight(
            name="position",
            shape=(3,),
            dtype="int32",
            initializer="zeros",
            trainable=False,
            aggregation="only_first_replica",
        )

    @property
    def address(self) -> str:
        """The server's address."""
        return self._link.endpoint.address

    def connect(
        self,
        address: str,
        *,
        token: str | None = None,
        tls: bool | str | os.PathLike = False,
        insecure: bool = False,
    ) -> None:
        """Sets the server to use from the next call on, as a loaded model may need."""
        self._link.point_at(address, token, tls, insecure)

    def resume(self, *, force: bool = False) -> None:
        """Takes the server back to its checkpoint of this client's step. `fit` does so itself.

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
        link, trains = self._link, self.trainable

        def commit(state: np.ndarray, tickets: np.ndarray, weights: np.ndarray, ready: Any) -> bool:
            ready, real = bool(ready) and trains, tickets > 0
            chosen = tickets[real].tolist(), weights[real].tolist()
            return link.client.commit(link.position(state), *chosen, ready=ready) or not ready

        arguments = self._state(), totals["tickets"], totals["weights"], ready
        agreed = host.call(commit, arguments, keras.KerasTensor((), "bool"))
        if link.party is not None:
            return agreed
        # It always holds, and makes the optimizer wait for a commit that may raise.
        ctx.check(agreed, f"The server of '{self.name}' did not take the step.")
        return None

    def on_update(self, totals: dict[str, Any], ctx: Context) -> None:
        if self.trainable:
            state = self._state()
            first = ops.convert_to_tensor([0, *self._link.identity], "int32")
            step = ops.convert_to_tensor([1, 0, 0], "int32")
            self._position.assign(ops.where(state[0] > 0, state, first) + step)

    def _state(self) -> Any:
        return ops.convert_to_tensor(self._position.value)

    def _position_now(self) -> tuple[str, int]:
        return self._link.position(self._position.numpy())

    def _note_step(self, ticket: Any, traffic: Any, ctx: Context) -> None:
        """Hands a ticket on to `confirm_update`, with the bytes that were sent and received."""
        if backend.replicas.are_apart and (count := backend.replicas.count()) > 1:
            raise ValueError(
                f"'{self.name}' is one client of its server, but the model trains in {count} "
                "processes. Close the process group, and let each be a client of its own."
            )
        ctx.collect("tickets", ticket)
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
        try:
            self._linked.resume()
        except SplitError as error:
            if error.code != "steps":
                raise
            warnings.warn(
                f"The client's weights were restored, and not the server's. {error}", stacklevel=2
            )
