"""How many steps each client has applied, and the way back to an earlier count."""

import logging
from pathlib import Path

from keras_extgrad.split.errors import SplitError
from keras_extgrad.split.server.checkpoints import Checkpoints, read_progress, read_state
from keras_extgrad.split.server.top import Top

logger = logging.getLogger("keras_extgrad.split")


class Counts:
    """The server's step counts, which are saved and restored together with its model.

    Attributes:
        step: The steps applied in all.
        clients: The steps applied with each client.
        last_commits: The last applied request of each client. It is saved, so that even a
            restarted server knows a retry.
    """

    def __init__(self, top: Top, checkpoints: Checkpoints | None, every: int | None) -> None:
        self.step = 0
        self.clients: dict[str, int] = {}
        self.last_commits: dict[str, str] = {}
        self.checkpoints = checkpoints
        self._top = top
        self._every = every
        self._saved: Path | None = None
        if newest := next(iter(checkpoints or ()), None):
            self._restore(newest)
            self._saved = newest

    def use(self, checkpoints: Checkpoints | None) -> None:
        """Writes the next checkpoints somewhere else."""
        self.checkpoints, self._saved = checkpoints, None

    def check(self, client: str, step: int) -> None:
        """Raises unless both sides have counted the same steps."""
        if step != self.clients.get(client, 0):
            raise self._disagreement(
                client,
                step,
                "Call the hook's `resume()` to take the server back to a checkpoint of the "
                "client's step",
            )

    def record(self, commits: dict[str, str]) -> None:
        """Counts one step, given the request by which each of its clients committed it."""
        self.step += 1
        self._saved = None
        self.last_commits.update(commits)
        for client in commits:
            self.clients[client] = self.clients.get(client, 0) + 1
        if self._every and self.step % self._every == 0:
            try:
                self.save()
            except OSError:  # The step is applied, and its client must hear that.
                logger.exception("Could not write the checkpoint of step %d", self.step)

    def save(self) -> Path | None:
        """Writes a checkpoint, unless the newest one is up to date."""
        if self.checkpoints is not None and self._saved is None:
            progress = {"step": self.step, "clients": self.clients, "commits": self.last_commits}
            self._saved = self.checkpoints.write(progress, self._top.state())
            logger.debug("Wrote %s at step %d", self._saved, self.step)
        return self._saved

    def resume(self, client: str, step: int, *, alone: bool) -> None:
        """Restores the newest checkpoint in which `client` was at `step`.

        Args:
            client: The client's name.
            step: The steps that it has applied.
            alone: Whether the other clients' counts must stay as they are.
        """
        if step == self.clients.get(client, 0):
            return
        reason = "The server has no checkpoint of the client's step (see `checkpoint_dir=`)"
        for path in self.checkpoints or ():
            counts = read_progress(path)["clients"]
            if counts.get(client, 0) != step:
                continue
            if alone and counts | {client: step} != self.clients | {client: step}:
                reason = "Going back to the client's step would undo other clients' steps"
                continue
            self._restore(path)
            self._saved = None
            self.save()  # A restart must come back to this state, not to the one just left.
            return
        raise self._disagreement(client, step, f"{reason}. Restore a matching backup of the client")

    def adopt(self, client: str, step: int) -> None:
        """Takes the client's word for its count, and leaves the model as it is."""
        self.clients[client] = step
        self._saved = None

    def _restore(self, path: Path) -> None:
        progress, state = read_progress(path), read_state(path)
        try:
            self._top.load(state)
        except (RuntimeError, ValueError, KeyError) as error:
            raise ValueError(
                f"The checkpoint {path} does not fit this model and optimizer. Use another "
                f"`checkpoint_dir` for another model. The cause: {error}"
            ) from error
        self.step, self.clients = progress["step"], progress["clients"]
        self.last_commits = progress["commits"]
        logger.info("Restored step %d from %s", self.step, path)

    def _disagreement(self, client: str, step: int, advice: str) -> SplitError:
        return SplitError(
            f"The two sides' steps disagree: client {client!r} is at step {step}, and the server "
            f"has applied {self.clients.get(client, 0)} steps with it. {advice}, or call "
            "`resume(force=True)` to go on with both halves as they are.",
            "steps",
        )
