"""The server's side of gRPC: the port, the token check, the streams and the health service."""

import logging
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from concurrent import futures
from pathlib import Path
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc

from keras_extgrad.split import token_files, wire
from keras_extgrad.split.errors import SplitError
from keras_extgrad.split.limits import Limits
from keras_extgrad.split.security import Token
from keras_extgrad.split.server.service import Call, Service
from keras_extgrad.split.server.sessions import Session, Sessions

logger = logging.getLogger("keras_extgrad.split")

# Faults that end the stream, because they belong to no request that could carry them back.
STATUS = {
    "token": grpc.StatusCode.UNAUTHENTICATED,
    "version": grpc.StatusCode.FAILED_PRECONDITION,
    "malformed": grpc.StatusCode.INVALID_ARGUMENT,
    "limit": grpc.StatusCode.RESOURCE_EXHAUSTED,
    "unreachable": grpc.StatusCode.UNAVAILABLE,
}
_MID_STEP = ("step", "forward", "backward")


class Listener:
    """Serves `service` from when it is made until `stop`.

    With `draws_token`, it takes a random token in place of `token`, and writes it to a file.
    """

    def __init__(
        self,
        service: Service,
        host: str,
        port: int,
        *,
        limits: Limits,
        token: Token | None,
        draws_token: bool,
        tls: tuple[bytes, bytes] | None,
    ) -> None:
        self.sessions = Sessions(limits)
        self._service, self._limits, self._token = service, limits, token
        self._stopping, self._starting = threading.Event(), threading.Lock()
        # A stream holds a thread. The spare ones serve reconnections, refusals and health checks.
        threads = 2 * limits.clients + 8
        self._pool = _DaemonThreads()
        self._grpc = grpc.server(
            self._pool,
            maximum_concurrent_rpcs=threads,
            options=[
                ("grpc.max_receive_message_length", limits.message_bytes),
                ("grpc.so_reuseport", 0),  # Or two servers would silently share one port's clients.
                ("grpc.keepalive_time_ms", 60_000),
            ],
        )
        methods = {wire.METHOD: grpc.stream_stream_rpc_method_handler(self._exchange)}
        self._grpc.add_generic_rpc_handlers(
            [grpc.method_handlers_generic_handler(wire.SERVICE, methods)]
        )
        self._health = health.HealthServicer()
        self._health.set(wire.SERVICE, health_pb2.HealthCheckResponse.SERVING)
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._grpc)
        # gRPC would settle for either address of "localhost", and the token's file names one.
        host = "127.0.0.1" if draws_token and host == "localhost" else host
        address = f"{host}:{port}"
        try:
            if tls is None:
                self.port = self._grpc.add_insecure_port(address)
            else:
                self.port = self._grpc.add_secure_port(address, grpc.ssl_server_credentials([tls]))
        except RuntimeError:
            raise OSError(
                f"Could not listen on {address}. Check that the port is free"
                + (", and that the certificate and its key are matching PEM files." if tls else ".")
            ) from None
        self._token_file: Path | None = None
        try:
            if draws_token:  # Ahead of the first answer, so that a refused client finds the file.
                self._token = Token(secret := secrets.token_urlsafe())
                self._token_file = token_files.write(f"{host}:{self.port}", secret)
                logger.info("The token is in %s", self._token_file)
        except OSError:
            self._grpc.start()  # Only a server that has started gives its port back.
            self._grpc.stop(None).wait()
            raise
        self._grpc.start()
        threading.Thread(target=self._expire, name="split-expiry", daemon=True).start()

    def stop(self, grace: float) -> None:
        """Starts no new step, lets those under way finish for `grace` seconds, and hangs up."""
        with self._starting:  # A step has either been refused, or is waited for.
            self._stopping.set()
        self._health.enter_graceful_shutdown()
        deadline = time.monotonic() + grace
        while time.monotonic() < deadline and any(
            session.mid_step and session.streams for session in self.sessions.all()
        ):
            time.sleep(0.01)
        self._service.rendezvous.close()
        for session in self.sessions.all():  # Left to gRPC, this logs an error on each client.
            for hang_up in list(session.streams):
                hang_up()
        if self._token_file is not None:  # While the port is held, the file is no successor's.
            self._token_file.unlink(missing_ok=True)
        self._grpc.stop(0.5).wait()
        self._pool.shutdown()
        self._service.rendezvous.closed = False  # Nobody is left, and the server may start again.

    def _exchange(self, requests: Iterator[bytes], context: Any) -> Iterator[bytes]:
        session, peer = None, context.peer()
        try:
            if self._token and not self._token.admits(context.invocation_metadata()):
                raise self._without_token()
            for data in requests:
                request = wire.unpack(data, self._limits.decoded_bytes)
                if session is None:
                    name = request.get("session", str)
                    if len(name) > 200:
                        raise wire.malformed("a session's name has at most 200 characters")
                    session = self.sessions.attach(name, context.cancel)
                    logger.info("%s connected", peer)
                if reply := self._reply(session, request):
                    yield reply
                del data, request, reply  # An idle stream should hold no tensors.
        except SplitError as error:
            logger.warning("Hung up on %s: %s", peer, error)
            context.abort(STATUS[error.code], str(error))
        finally:
            if session is not None:
                self.sessions.detach(session, context.cancel)

    def _without_token(self) -> SplitError:
        if self._token_file is not None and self._stopping.is_set():  # The file may be gone.
            return SplitError("The server is stopping.", "unreachable")
        message = "The token is wrong or missing. Pass the server's as `token=`."
        if self._token_file is not None:
            message += (
                " This server has drawn its own, into the file that its log names. Clients find "
                "that only if the same user runs them on the same machine, with no tunnel between."
            )
        return SplitError(message, "token")

    def _reply(self, session: Session, request: wire.Message) -> bytes | None:
        number, op = request.get("id", int), request.get("op", str)

        def answer() -> bytes:
            with self._starting:
                if self._stopping.is_set() and op in _MID_STEP and not session.mid_step:
                    raise SplitError("The server is stopping.", "unreachable")
                session.mid_step |= op in _MID_STEP
            try:
                reply = self._service.answer(Call(session, request))
            except SplitError as error:
                if error.code == "unreachable":
                    raise
                logger.warning("Refused a request (%.20r): %s", op, error)
                reply = wire.Message({"error": str(error), "code": error.code})
            except Exception as error:
                logger.exception("Failed on a request (%.20r)", op)
                text = f"The server failed. {type(error).__name__}: {error!s:.1000}"
                reply = wire.Message({"error": text, "code": "server"})
            session.mid_step = op in _MID_STEP and "error" not in reply.header
            reply.header["id"] = number
            return wire.pack(reply)

        return session.answer_once(number, request.get("oldest", int), answer)

    def _expire(self) -> None:
        while not self._stopping.wait(min(self._limits.idle_seconds / 4, 5.0)):
            self.sessions.expire()


class _DaemonThreads(futures.Executor):
    """A thread for each call. A pool's threads, blocked on streams, keep Python from exiting."""

    def __init__(self) -> None:
        self._threads: list[threading.Thread] = []

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> futures.Future:
        future: futures.Future = futures.Future()

        def run() -> None:
            try:
                future.set_result(fn(*args, **kwargs))
            except Exception as error:
                future.set_exception(error)

        thread = threading.Thread(target=run, name="split-server", daemon=True)
        thread.start()
        self._threads = [*filter(threading.Thread.is_alive, self._threads), thread]
        return future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        for thread in self._threads if wait else ():
            thread.join()
