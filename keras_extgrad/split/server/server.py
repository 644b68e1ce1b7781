"""The machine that runs the rest of the network."""

import logging
import os
import sys
import tempfile
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from keras_extgrad.split import devices
from keras_extgrad.split.limits import Limits
from keras_extgrad.split.privacy import check_defense
from keras_extgrad.split.security import Token, require_protection
from keras_extgrad.split.server import randomness
from keras_extgrad.split.server.checkpoints import Checkpoints
from keras_extgrad.split.server.counts import Counts
from keras_extgrad.split.server.listener import Listener
from keras_extgrad.split.server.progress import Progress
from keras_extgrad.split.server.service import Service
from keras_extgrad.split.server.tallies import Tallies
from keras_extgrad.split.server.top import Top

logger = logging.getLogger("keras_extgrad.split")

# Without a folder of its own, a model up to this size keeps checkpoints in a temporary one.
_SMALL_MODEL_BYTES = 16 * 2**20


class Server:
    """Serves the upper part of a network to clients that run the lower part.

    ```python
    with split.Server(top, loss=torch.nn.CrossEntropyLoss(), optimizer=optimizer) as server:
        client = kx.ExtGradModel(bottom, hooks=[split.Remote(server.address)])
    ```

    It logs through the logger `keras_extgrad.split`.

    Args:
        top: A `torch.nn.Module` or a Keras model with one output. It is trained in place. Give
            a Keras model an `Input`, or the first batch that arrives decides its shapes.
        loss: For PyTorch, a function of `(output, labels)`; for Keras, a loss or its name. The
            middle of a U needs none.
        optimizer: An optimizer of `top`'s framework. Without one the server is frozen.
        metrics: A list, or a dict by name, of `"accuracy"`, Keras metrics, and functions whose
            mean is taken: of `(output, labels)` for PyTorch, and as in `compile` for Keras. Each
            client gets them over all its batches of an epoch.
        weighted_metrics: More of them, which take the sample weights, as in `compile`.
        scheduler: A PyTorch learning-rate scheduler, stepped after each step.
        labels: Labels that stay here. Clients then pass `y={"rows": row_numbers}`.
        parties: The names of the clients of a vertical split, in the order in which their
            activations are joined along the last axis.
        defense: `"max_norm"` adds `max_norm_noise` to the gradients that a loss sends back.
        seed: Seeds that noise, for experiments. Whoever knows it can remove the noise.
        measure_leaks: Whether to log what those gradients reveal of binary labels; see `leaks`.
        host: The address to listen on. Any but loopback needs TLS and a token.
        port: The port; 0 picks a free one, which `address` then shows.
        token: A secret that clients must present. By default the server draws one each time it
            starts, and keeps it in a file that only this user can read. That user's clients on
            this machine find it there.
        certificate: The path of a PEM certificate chain, which turns TLS on.
        private_key: The path of its PEM key.
        insecure: Lets anyone in unless there is a `token`, and allows an address other than
            loopback without TLS.
        checkpoint_dir: Where to keep checkpoints, and resume from the newest. One is written when
            a client ends an epoch and when the server stops. Without it, a model of up to 16 MiB
            keeps them in a temporary folder while the server runs.
        checkpoint_every: Also writes one every so many steps.
        keep_checkpoints: How many of the newest stay.
        keep_saved: For how many of the files that clients have saved last a checkpoint stays too.
            A file that is saved again counts once. As many stay of the states that the server has
            left to go back to a client's half.
        limits: What the server accepts.
        log_every: The steps between two lines of progress.
    """

    def __init__(
        self,
        top: Any,
        *,
        loss: Any = None,
        optimizer: Any = None,
        metrics: Sequence[Any] | Mapping[str, Any] = (),
        weighted_metrics: Sequence[Any] | Mapping[str, Any] = (),
        scheduler: Any = None,
        labels: ArrayLike | None = None,
        parties: Sequence[str] = (),
        defense: str | None = None,
        seed: int | None = None,
        measure_leaks: bool = False,
        host: str = "127.0.0.1",
        port: int = 0,
        token: str | None = None,
        certificate: str | os.PathLike | None = None,
        private_key: str | os.PathLike | None = None,
        insecure: bool = False,
        checkpoint_dir: str | os.PathLike | None = None,
        checkpoint_every: int | None = None,
        keep_checkpoints: int = 12,
        keep_saved: int = 32,
        limits: Limits | None = None,
        log_every: int = 100,
    ) -> None:
        require_protection(host, tls=bool(certificate), token=token is not None, insecure=insecure)
        check_defense(defense)
        _check_parties(parties)
        _check_counts(
            checkpoint_every=checkpoint_every,
            keep_checkpoints=keep_checkpoints,
            keep_saved=keep_saved,
            log_every=log_every,
        )
        if not 0 <= port < 2**16:
            raise ValueError(f"`port` must lie in 0 to 65535, got {port}.")
        plain, weighted = _by_name(metrics), _by_name(weighted_metrics)
        weighted = {f"weighted_{k}" if k in plain else k: v for k, v in weighted.items()}
        metrics = plain | weighted
        if loss is None and (metrics or labels is not None or defense or measure_leaks or parties):
            raise ValueError(
                "`metrics`, `labels`, `parties`, `defense` and `measure_leaks` are for a server "
                "that computes the loss. Pass `loss=` too."
            )
        self._host, self._port = f"[{host}]" if ":" in host else host, port
        self._token, self._insecure = None if token is None else Token(token), insecure
        self._tls = _read_tls(certificate, private_key)
        self._limits = limits or Limits()
        self._top = as_top(top, loss, optimizer, metrics, set(weighted), scheduler)
        self._keep = keep_checkpoints, keep_saved
        checkpoints = None if checkpoint_dir is None else Checkpoints(checkpoint_dir, *self._keep)
        noise, generators = np.random.default_rng(seed), dict(self._top.generators)
        if seed is not None:  # Noise without a seed is never to repeat, or to be read from a file.
            generators["noise"] = randomness.of_numpy(noise)
        drawn, tallies = randomness.Randomness(generators), Tallies(self._limits.clients)
        self._counts = Counts(self._top, checkpoints, checkpoint_every, drawn, tallies)
        self._progress = Progress(log_every, measure_leaks)
        self._service = Service(
            self._top,
            self._counts,
            self._progress,
            limits=self._limits,
            labels=None if labels is None else np.asarray(labels),
            parties=tuple(parties),
            noise=noise if defense else None,
        )
        self._listener: Listener | None = None
        self._scratch: tempfile.TemporaryDirectory | None = None

    @property
    def address(self) -> str:
        """`"host:port"`, as a client takes it."""
        if not self._port:
            raise RuntimeError("The server has no port yet. Use it in `with`, or call `start()`.")
        return f"{self._host}:{self._port}"

    @property
    def step(self) -> int:
        """The steps applied so far, with all clients."""
        return self._counts.step

    @property
    def open_steps(self) -> int:
        """The passes that are held in memory until their clients commit them."""
        sessions = self._listener.sessions.all() if self._listener else []
        return sum(len(session.steps) for session in sessions)

    @property
    def leaks(self) -> dict[str, float]:
        """With `measure_leaks`, the mean `"norm"` and `"direction"` AUC of the last 100 batches."""
        return self._progress.leaks()

    def start(self) -> "Server":
        """Starts to serve, in background threads, and returns the server."""
        if self._listener is not None:
            return self
        self._listener = Listener(
            self._service,
            self._host,
            self._port,
            limits=self._limits,
            token=self._token,
            draws_token=self._token is None and not self._insecure,
            tls=self._tls,
        )
        self._port = self._listener.port
        if self._top.is_distributed:
            devices.distributed_ports.add(self._port)
        if self._counts.checkpoints is None and self._top.size() <= _SMALL_MODEL_BYTES:
            self._use_temporary_folder()
        logger.info("Listening on %s, at step %d", self.address, self.step)
        if not self._top.trains:
            logger.info("There is no optimizer, so the server's model will not change")
        return self

    def _use_temporary_folder(self) -> None:
        try:
            self._scratch = tempfile.TemporaryDirectory(prefix="keras-extgrad-")
        except OSError as error:
            logger.warning("There will be no checkpoints, for lack of a folder: %s", error)
        else:
            self._counts.use(Checkpoints(self._scratch.name, *self._keep, is_temporary=True))

    def stop(self, grace: float = 2.0) -> None:
        """Waits up to `grace` seconds for the steps under way, writes a checkpoint, and stops."""
        if self._listener is None:
            return
        self._listener.stop(grace)
        devices.distributed_ports.discard(self._port)
        self._listener = None
        if self._scratch is not None:
            self._counts.use(None)
            self._scratch.cleanup()
            self._scratch = None
        self.checkpoint()
        logger.info("Stopped at step %d", self.step)

    def checkpoint(self) -> Path | None:
        """Writes a checkpoint now and returns its path, or None if there is no folder for it."""
        with self._service.lock:
            return self._counts.save(exact=True)

    def __enter__(self) -> "Server":
        return self.start()

    def __exit__(self, *exception: object) -> None:
        self.stop()


def as_top(
    top: Any,
    loss: Any,
    optimizer: Any,
    metrics: Mapping[str, Any],
    weighted: Collection[str],
    scheduler: Any,
) -> Top:
    # A model's framework is loaded already, and the other one should stay out of the process.
    keras, torch = sys.modules.get("keras"), sys.modules.get("torch")
    if keras is not None and isinstance(top, keras.Model):
        if scheduler is not None:
            raise ValueError("`scheduler` is for PyTorch. Give a Keras optimizer a schedule.")
        from keras_extgrad.split.server.keras_top import KerasTop

        return KerasTop(top, loss, optimizer, metrics, weighted)
    if torch is not None and isinstance(top, torch.nn.Module):
        from keras_extgrad.split.server.torch_top import TorchTop

        return TorchTop(top, loss, optimizer, metrics, weighted, scheduler)
    raise TypeError(f"`top` must be a torch.nn.Module or a keras.Model, got {type(top)}.")


def _by_name(metrics: Sequence[Any] | Mapping[str, Any]) -> dict[str, Any]:
    if isinstance(metrics, Mapping):
        return dict(metrics)
    listed = [metrics] if isinstance(metrics, str) else metrics
    names = [
        m if isinstance(m, str) else getattr(m, "name", getattr(m, "__name__", type(m).__name__))
        for m in listed
    ]
    if len(set(names)) < len(names):
        raise ValueError(f"Metrics need different names, got {names}. Pass a dict to name them.")
    return dict(zip(names, listed, strict=True))


def _check_parties(parties: Sequence[str]) -> None:
    named = not isinstance(parties, str | int) and all(isinstance(p, str) and p for p in parties)
    if not named or len(parties) == 1 or len(set(parties)) < len(parties):
        raise ValueError(
            f"`parties` lists two or more different names, such as ['a', 'b']; got {parties!r}."
        )


def _check_counts(**counts: int | None) -> None:
    for name, count in counts.items():
        if count is not None and (not isinstance(count, int) or count < 1):
            raise ValueError(f"`{name}` must be a positive integer, got {count!r}.")


def _read_tls(
    certificate: str | os.PathLike | None, private_key: str | os.PathLike | None
) -> tuple[bytes, bytes] | None:
    if certificate is None and private_key is None:
        return None
    if certificate is None or private_key is None:
        raise ValueError("TLS needs both `certificate` and `private_key`, but only one was given.")
    return Path(private_key).read_bytes(), Path(certificate).read_bytes()
