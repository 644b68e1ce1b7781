"""Where each client stands, and the way to the server's half that belongs to a client's."""

import logging
from pathlib import Path
from typing import Any

from keras_extgrad.split.errors import SplitError
from keras_extgrad.split.position import Position
from keras_extgrad.split.server.checkpoints import Checkpoints, read_progress, read_state
from keras_extgrad.split.server.randomness import Randomness
from keras_extgrad.split.server.tallies import Tallies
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
        has_drifted: Whether a request may have moved `randomness` or `tallies` since the last one.
    """

    def __init__(
        self,
        top: Top,
        checkpoints: Checkpoints | None,
        every: int | None,
        randomness: Randomness,
        tallies: Tallies,
    ) -> None:
        self.randomness, self.tallies, self.has_drifted = randomness, tallies, False
        self.step = 0
        self.last_commits: dict[str, str] = {}
        self.checkpoints = checkpoints
        self.trouble: str | None = None
        self._positions: dict[str, Position] = {}
        self._top = top
        self._every = every
        self._saved: Path | None = None
        self._source: Path | None = None  # What `resume` has restored, until the next step.
        if newest := next(iter(checkpoints or ()), None):
            self.tallies.load(self._restore(newest).get("tallies", {}))
            self._saved = newest

    def use(self, checkpoints: Checkpoints | None) -> None:
        """Writes the next checkpoints somewhere else."""
        self.checkpoints, self._saved, self._source = checkpoints, None, None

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
        self._saved = self._source = None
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

    def save(self, *, exact: bool = False) -> Path | None:
        """Writes a checkpoint, unless the newest one is of this step and, if `exact`, no older."""
        if exact and self.has_drifted:
            self._saved = None
        if self.checkpoints is not None and self._saved is None and self._write():
            self.checkpoints.prune()
        return self._saved

    def _write(self) -> Path | None:
        assert self.checkpoints is not None
        progress = {
            "step": self.step,
            "clients": {name: p.step for name, p in self._positions.items()},
            "histories": {name: p.history for name, p in self._positions.items()},
            "commits": self.last_commits,
        }
        extras = {"random": self.randomness.state(), "tallies": self.tallies.state()}
        state, self.trouble = self._top.state() | extras, None
        try:
            self._saved = self.checkpoints.write(progress, state, self._top.named(state))
            self.has_drifted = False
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
        self.checkpoints.saved.add(path, f"{position.client} {label}")

    def resume(self, position: Position, *, alone: bool) -> str | None:
        """Restores the newest checkpoint that fits, and keeps one of the state that it leaves.

        Args:
            position: The client's.
            alone: Whether the other clients must stay where they are.

        Returns:
            How to get back, if that has left any training behind.
        """
        if _agree(self._positions, position):
            return None
        if (path := self._find(position, alone=alone)) is None:
            undoes = "Loading its checkpoint would undo other clients' steps. Use a later backup"
            has_one = alone and self._find(position, alone=False)
            raise self._disagreement(
                position, undoes if has_one else self._without_checkpoint(position)
            )
        step, before = self.step, _of(self._positions, position.client)
        if (left := self._leave()) is None:
            raise self._disagreement(
                position,
                f"The server would lose its step {step} by going to the client's, as it cannot "
                "write to its temporary folder. Make room there",
            )
        had_trained = left != self._source
        self._restore(path)
        self._saved, self._source = None, path
        self.save()  # A restart must come back to this state, not to the one just left.
        if not had_trained and self.step > step:
            return None
        assert self.checkpoints is not None
        where = "until it stops" if self.checkpoints.is_temporary else f"in {left.name}"
        return (
            f"The server has gone from step {step} to step {self.step}, the half that belongs to "
            f"this client. It keeps step {step} {where}. To get back there, take the client as it "
            f"was at its step {before.step}, and call its hook's `resume()`."
        )

    def adopt(self, position: Position) -> None:
        """Takes the client's word for its position, and leaves the model as it is."""
        if self.knows(position.client) and not _agree(self._positions, position):
            self._leave()  # Another copy of the client may belong to this half.
        self._positions[position.client] = position
        self._saved = self._source = None

    def _leave(self) -> Path | None:
        """Returns a checkpoint of the present state, which pruning spares. It prunes none."""
        if self.checkpoints is None:
            return None
        # Looking at one saved client after another must not push the trained state out.
        if self._source is not None and self.checkpoints.is_pinned(self._source):
            return self._source
        if path := self._saved or self._write():
            self.checkpoints.left.add(path, path.name)
        return path

    def _find(self, position: Position, *, alone: bool) -> Path | None:
        own = {position.client: position}
        for path in self.checkpoints or ():
            then = _positions(read_progress(path))
            if _agree(then, position) and not (alone and then | own != self._positions | own):
                return path
        return None

    def _restore(self, path: Path) -> dict[str, Any]:
        progress, state = read_progress(path), load(self._top, path)
        self.randomness.load(state.get("random", {}))
        self.step, self._positions = progress["step"], _positions(progress)
        self.last_commits = progress["commits"]
        logger.info("Restored step %d from %s", self.step, path)
        return state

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


def load(top: Top, path: Path) -> dict[str, Any]:
    """Sets the model, and returns all that the checkpoint holds."""
    state = read_state(path)
    try:
        top.load(state)
    except (RuntimeError, ValueError, KeyError) as error:
        raise ValueError(
            f"The checkpoint {path} does not fit this model and optimizer. Use another "
            f"`checkpoint_dir` for another model. The cause: {error}"
        ) from error
    return state


def _positions(progress: dict[str, Any]) -> dict[str, Position]:
    histories = progress.get("histories", {})
    return {c: Position(c, step, histories.get(c, 0)) for c, step in progress["clients"].items()}


def _of(positions: dict[str, Position], client: str) -> Position:
    return positions.get(client, Position(client, 0))


def _agree(positions: dict[str, Position], position: Position) -> bool:
    return _of(positions, position.client).matches(position)
