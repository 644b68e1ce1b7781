"""The client's side of gRPC: numbered requests, deadlines, and retries that repeat no work."""

import contextvars
import queue
import random
import secrets
import threading
import time
import weakref
from dataclasses import dataclass, field
from pathlib import Path

import grpc

from keras_extgrad.split import token_files, wire
from keras_extgrad.split.client.options import Options
from keras_extgrad.split.errors import SplitError
from keras_extgrad.split.limits import Limits
from keras_extgrad.split.security import Token

_FINAL = {
    grpc.StatusCode.UNAUTHENTICATED: "token",
    grpc.StatusCode.FAILED_PRECONDITION: "version",
    grpc.StatusCode.UNIMPLEMENTED: "version",
    grpc.StatusCode.INVALID_ARGUMENT: "malformed",
    grpc.StatusCode.RESOURCE_EXHAUSTED: "limit",
}
_FIRST_PAUSE, _LONGEST_PAUSE = 0.25, 8.0


@dataclass(frozen=True)
class Endpoint:
    """Where a server is, and how to talk to it. `Remote` describes the fields."""

    address: str
    token: Token | None = None
    tls: bool | str = False
    timeout: float = Options.timeout
    retries: int = Options.retries
    limits: Limits = field(default_factory=Limits)


@dataclass
class Request:
    """A request on its way. `number` is also the ticket of a step that it opens."""

    number: int
    message: wire.Message | None
    size: int
    outcome: wire.Message | SplitError | None = None


class Connection:
    """Delivers requests in order, each once, over as many streams as that takes."""

    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint = endpoint
        self._session = secrets.token_hex(8)
        self._count = 0
        self._unanswered: dict[int, Request] = {}
        self._stream: _Stream | None = None

    def send(self, message: wire.Message) -> Request:
        """Sends a request without waiting for its reply."""
        number = self._count + 1
        message.header.update(session=self._session, id=number)
        data = self._pack(message)
        stream = self._open()
        self._count = number
        self._unanswered[number] = request = Request(number, message, len(data))
        stream.outbox.put(data)
        return request

    def wait(self, request: Request, *, is_patient: bool = True) -> wire.Message:
        """Returns the reply, or raises the server's refusal. Without patience it retries once."""
        failures, retries = 0, self.endpoint.retries if is_patient else 1
        deadline = time.monotonic() + self.endpoint.timeout
        while request.outcome is None:
            try:
                if self._receive(deadline):
                    deadline = time.monotonic() + self.endpoint.timeout
            except SplitError as error:
                self.close()
                failures += 1
                if error.code != "unreachable":
                    self._fail_all(error)
                elif failures > retries:
                    self._fail_all(self._unreachable(error, failures))
                else:
                    time.sleep(_pause(failures))
                    deadline = time.monotonic() + self.endpoint.timeout
        if isinstance(request.outcome, SplitError):
            raise SplitError(str(request.outcome), request.outcome.code)
        return request.outcome

    def close(self) -> None:
        """Hangs up. The next request connects again."""
        if self._stream is not None:
            self._stream.close()
            self._stream = None

    def _pack(self, message: wire.Message) -> bytes:
        """Made anew for each stream, since a restarted server begins to count at `oldest`."""
        message.header["oldest"] = min(self._unanswered, default=message.header["id"])
        return wire.pack(message)

    def _open(self) -> "_Stream":
        if self._stream is None:
            # gRPC's threads keep a copy of the context, and with it the step that is under way.
            self._stream = contextvars.Context().run(_Stream, self.endpoint)
            for request in self._unanswered.values():
                assert request.message is not None
                self._stream.outbox.put(self._pack(request.message))
        return self._stream

    def _receive(self, deadline: float) -> bool:
        """Takes the next reply, and returns whether any request was waiting for it."""
        try:
            item = self._open().inbox.get(timeout=max(deadline - time.monotonic(), 0))
        except queue.Empty:
            raise SplitError(f"no reply in {self.endpoint.timeout:g} s", "unreachable") from None
        if isinstance(item, SplitError):
            if item.code == "token" and self._open().has_outdated_token():
                raise SplitError("the server has restarted with a new token", "unreachable")
            raise item
        try:
            reply = wire.unpack(item, self.endpoint.limits.decoded_bytes)
            request = self._unanswered.pop(reply.get("id", int), None)
        except SplitError as error:
            # The server keeps the reply, so a damaged one is asked for again.
            code = "unreachable" if error.code == "malformed" else error.code
            raise SplitError(f"Bad reply. {error}", code) from None
        if request is None:
            return False
        request.message, request.outcome = None, reply
        if "error" in reply.header:
            request.outcome = SplitError(str(reply.header["error"]), str(reply.header.get("code")))
        return True

    def _fail_all(self, error: SplitError) -> None:
        for request in self._unanswered.values():
            request.message, request.outcome = None, error
        self._unanswered.clear()

    def _unreachable(self, error: SplitError, tries: int) -> SplitError:
        return SplitError(
            f"Could not reach a split server at {self.endpoint.address} in {tries} tries. Check "
            f"that it runs, and that both sides agree on TLS (here, tls={self.endpoint.tls!r}). "
            f"The last try ended with: {error}",
            "unreachable",
        )


class _Stream:
    """One gRPC stream between two queues. The inbox ends with the error that ended the stream."""

    def __init__(self, endpoint: Endpoint) -> None:
        self.outbox: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self.inbox: queue.SimpleQueue[bytes | SplitError] = queue.SimpleQueue()
        self._endpoint = endpoint
        address, self._token = _credentials(endpoint)
        channel = _channel(endpoint, address)
        replies = channel.stream_stream(f"/{wire.SERVICE}/{wire.METHOD}")(
            iter(self.outbox.get, None), metadata=self._token and self._token.metadata()
        )
        reader = threading.Thread(
            target=_read, args=(channel, replies, self.inbox), name="split-client", daemon=True
        )
        reader.start()
        self.close = weakref.finalize(self, _hang_up, channel, self.outbox)

    def has_outdated_token(self) -> bool:
        """Whether the token's file has changed since the stream read it."""
        now = _credentials(self._endpoint)[1]
        return (now and now.metadata()) != (self._token and self._token.metadata())


def _credentials(endpoint: Endpoint) -> tuple[str, Token | None]:
    """The address to dial, and the token to present there."""
    if endpoint.token is not None:
        return endpoint.address, endpoint.token
    address, token = token_files.find(endpoint.address)
    return endpoint.address if endpoint.tls else address, token  # A certificate is for a name.


def _channel(endpoint: Endpoint, address: str) -> grpc.Channel:
    options = [
        ("grpc.max_receive_message_length", endpoint.limits.message_bytes),
        ("grpc.use_local_subchannel_pool", 1),  # A retry must not reuse the socket that failed.
        ("grpc.enable_http_proxy", 0),
    ]
    target = f"dns:///{address}"
    if not endpoint.tls:
        return grpc.insecure_channel(target, options)
    roots = None if endpoint.tls is True else Path(endpoint.tls).read_bytes()
    return grpc.secure_channel(target, grpc.ssl_channel_credentials(roots), options)


def _read(channel: grpc.Channel, replies: grpc.Call, inbox: queue.SimpleQueue) -> None:
    try:
        for data in replies:
            inbox.put(data)
            del data
        inbox.put(SplitError("the server ended the stream", "unreachable"))
    except grpc.RpcError as error:
        code, text = _FINAL.get(error.code(), "unreachable"), error.details() or error.code().name
        if "larger than max" in text:
            text = (
                f"A message is larger than its receiver's Limits.message_bytes ({text}). Send "
                "smaller batches, use `micro_batches=` or an encoding, or raise the limit."
            )
        inbox.put(SplitError(text, code))
    channel.close()


def _hang_up(channel: grpc.Channel, outbox: queue.SimpleQueue) -> None:
    outbox.put(None)
    channel.close()


def _pause(failures: int) -> float:
    """None before the first retry, since an idle stream may just have ended; then doubling."""
    if failures == 1:
        return 0.0
    longest = min(_FIRST_PAUSE * 2 ** min(failures - 2, 16), _LONGEST_PAUSE)
    return random.SystemRandom().uniform(longest / 2, longest)
