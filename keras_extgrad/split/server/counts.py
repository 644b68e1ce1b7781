"""Where each client stands, and the way to the server's half that belongs to a client's."""

import logging
from pathlib import Path
from typing import Any

from keras_extgrad.split.errors import SplitError
from keras_extgrad.split.position import Position
from keras_extgrad.split.server.checkpoints import Checkpoints, read_progress, read_state
from keras_extgrad.split.server.top import Top

logger = logging.getLogger("keras_extgrad.split")


class Counts:
    """The clients' positions, which are saved and restored together with the server's model.

    Attributes:
        step: The steps applied in all.
        last_commits: The last applied request of each client. It is saved, so that even a
            restarted server knows a retry.
        checkpoints: Where checkpoints go, if anywhere.
        trouble: Why the last one is missing from a temporary folder, if it is.
    """

    def __init__(self, top: Top, checkpoints: Checkpoints | None, every: int | None) -> None:
        self.step = 0
        self.last_commits: dict[str, str] = {}
        self.checkpoints = checkpoints
        self.trouble: str | None = None
        self._positions: dict[str, Position] = {}
        self._top = top
        self._every = every
        self._saved: Path | None = None
        if newest := next(iter(checkpoints or ()), None):
            self._restore(newest)
            self._saved = newest

    def use(self, checkpoints: Checkpoints | None) -> None:
        """Writes the next checkpoints somewhere else."""
        self.checkpoints, self._saved = checkpoints, None

    def knows(self, client: str) -> bool:
        return client in self._positions

    def check(self, position: Position) -> None:
        """Raises unless the server's half is the one that belongs to the client's."""
        if _agree(self._positions, position):
            return
        found = self._find(position, alone=False)
        advice = "Call the hook's `resume()` to load the server's checkpoint that fits the client"
        raise self._disagreement(position, advice if found else self._without_checkpoint(position))

    def record(self, commits: dict[str, str], histories: dict[str, int]) -> None:
        """Counts one step, given each of its clients' request and new `Position.history`."""
        self.step += 1
        self._saved = None
        self.last_commits.update(commits)
        for client, history in histories.items():
            self._positions[client] = Position(
                client, _of(self._positions, client).step + 1, history
            )
        if self._every and self.step % self._every == 0:
            try:
                self.save()
            except OSError:  # The step is applied, and its client must hear that.
                logger.exception("Could not write the checkpoint of step %d", self.step)

    def save(self) -> Path | None:
        """Writes a checkpoint, unless the newest one is up to date."""
        if self.checkpoints is None or self._saved is not None:
            return self._saved
        progress = {
            "step": self.step,
            "clients": {name: p.step for name, p in self._positions.items()},
            "histories": {name: p.history for name, p in self._positions.items()},
            "commits": self.last_commits,
        }
        state, self.trouble = self._top.state(), None
        try:
            self._saved = self.checkpoints.write(progress, state, self._top.named(state))
            logger.debug("Wrote %s at step %d", self._saved, self.step)
        except OSError as error:
            if not self.checkpoints.is_temporary:
                raise
            self.trouble = (
                f"The server could not write to its temporary folder ({error.strerror or error}). "
                "Training goes on, but `resume()` cannot come back to this step. Make room, or "
                "give the server a `checkpoint_dir`."
            )
            logger.warning("%s", self.trouble)
        return self._saved

    def keep(self, position: Position, label: str) -> None:
        """Keeps the half that belongs to a client which is being saved in the file `label`."""
        is_here = _agree(self._positions, position)
        path = self.save() if is_here else self._find(position, alone=False)
        if self.checkpoints is None:
            raise SplitError("The server has no `checkpoint_dir`, and keeps no checkpoints.")
        if path is None:
            raise SplitError((is_here and self.trouble) or "The server has no checkpoint of it.")
        self.checkpoints.pin(path, f"{position.client} {label}")

    def resume(self, position: Position, *, alone: bool) -> None:
        """Restores the newest checkpoint that fits.

        Args:
            position: The client's.
            alone: Whether the other clients must stay where they are.
        """
        if _agree(self._positions, position):
            return
        if (path := self._find(position, alone=alone)) is None:
            undoes = "Loading its checkpoint would undo other clients' steps. Use a later backup"
            has_one = alone and self._find(position, alone=False)
            raise self._disagreement(
                position, undoes if has_one else self._without_checkpoint(position)
            )
        self._restore(path)
        self._saved = None
        self.save()  # A restart must come back to this state, not to the one just left.

    def adopt(self, position: Position) -> None:
        """Takes the client's word for its position, and leaves the model as it is."""
        self._positions[position.client] = position
        self._saved = None

    def _find(self, position: Position, *, alone: bool) -> Path | None:
        own = {position.client: position}
        for path in self.checkpoints or ():
            then = _positions(read_progress(path))
            if _agree(then, position) and not (alone and then | own != self._positions | own):
                return path
        return None

    def _restore(self, path: Path) -> None:
        progress = read_progress(path)
        load(self._top, path)
        self.step, self._positions = progress["step"], _positions(progress)
        self.last_commits = progress["commits"]
        logger.info("Restored step %d from %s", self.step, path)

    def _without_checkpoint(self, position: Position) -> str:
        found = [self._positions, *(_positions(read_progress(p)) for p in self.checkpoints or ())]
        steps = sorted({_of(positions, position.client).step for positions in found})
        return (
            "The server has no checkpoint that fits the client (see `checkpoint_dir=`). It has its "
            f"half for the client's steps {steps}: load the client as it was saved at one of "
            "those and call the hook's `resume()`"
        )

    def _disagreement(self, position: Position, advice: str) -> SplitError:
        applied = _of(self._positions, position.client).step
        run = ", but in another run" if applied == position.step else ""
        return SplitError(
            f"The two sides' steps disagree: client {position.client!r} is at step "
            f"{position.step}, and the server has applied {applied} steps with it{run}. {advice}, "
            "or call `resume(force=True)` to go on with both halves as they are.",
            "steps",
        )


def load(top: Top, path: Path) -> None:
    state = read_state(path)
    try:
        top.load(state)
    except (RuntimeError, ValueError, KeyError) as error:
        raise ValueError(
            f"The checkpoint {path} does not fit this model and optimizer. Use another "
            f"`checkpoint_dir` for another model. The cause: {error}"
        ) from error


def _positions(progress: dict[str, Any]) -> dict[str, Position]:
    histories = progress.get("histories", {})
    return {c: Position(c, step, histories.get(c, 0)) for c, step in progress["clients"].items()}


def _of(positions: dict[str, Position], client: str) -> Position:
    return positions.get(client, Position(client, 0))


def _agree(positions: dict[str, Position], position: Position) -> bool:
    return _of(positions, position.client).matches(position)
