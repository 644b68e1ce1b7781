"""What each request of the protocol does."""

import logging
import math
import threading
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import asdict, dataclass
from typing import TypeVar

import numpy as np

from keras_extgrad.split import encodings
from keras_extgrad.split.errors import SplitError
from keras_extgrad.split.limits import Limits
from keras_extgrad.split.position import Position
from keras_extgrad.split.privacy import max_norm_noise
from keras_extgrad.split.server import batches, parts
from keras_extgrad.split.server.accumulation import Turn
from keras_extgrad.split.server.counts import Counts
from keras_extgrad.split.server.fits import Fits
from keras_extgrad.split.server.progress import Progress
from keras_extgrad.split.server.rendezvous import Rendezvous
from keras_extgrad.split.server.sessions import OpenStep, Session
from keras_extgrad.split.server.tallies import Pass, Tally
from keras_extgrad.split.server.top import Batch, Result, Top
from keras_extgrad.split.wire import Message, malformed

logger = logging.getLogger("keras_extgrad.split")

T = TypeVar("T")

_ALONE = ("hello", "resume", "checkpoint")
_JOINT = ("step", "evaluate", "predict", "forward", "backward", "commit")


@dataclass
class Call:
    """A request, and the session that it came in."""

    session: Session
    request: Message

    @property
    def number(self) -> int:
        return self.request.get("id", int)

    @property
    def client(self) -> str:
        name = self.request.get("party", str, None) or self.request.get("client", str)
        if len(name) > 200:
            raise malformed("a client's name has at most 200 characters")
        return name

    @property
    def position(self) -> Position:
        request = self.request
        return Position(self.client, request.get("step", int), request.get("history", int, 0))

    @property
    def turn(self) -> Turn:
        pair = self.request.get_list("accumulation", int) or [0, 1]
        if len(pair) != 2 or not 0 <= pair[0] < pair[1]:
            raise malformed(f"its field 'accumulation' should be [place, count], not {pair!r:.80}")
        return Turn(self.client, *pair)

    def tally(self, op: str) -> tuple[str, str | None]:
        """Where the metrics of this session's `op` requests are kept, and under which name."""
        name = self.request.get("tally", str, None)
        if len(name or "") > 200:
            raise malformed("a tally's name has at most 200 characters")
        return f"{self.request.get('session', str):.200} {op}", name


class Service:
    """Answers requests, one at a time.

    Each method that is named after an `op` takes one call, or one from each party of a vertical
    split, and returns as many replies.
    """

    def __init__(
        self,
        top: Top,
        counts: Counts,
        progress: Progress,
        *,
        limits: Limits,
        labels: np.ndarray | None,
        parties: Sequence[str],
        noise: np.random.Generator | None,
    ) -> None:
        self.lock = threading.RLock()
        self.rendezvous = Rendezvous(parties, limits.join_seconds)
        self._top, self._counts, self._progress = top, counts, progress
        self._limits, self._labels, self._parties, self._noise = limits, labels, parties, noise
        self._fits = Fits()

    def answer(self, call: Call) -> Message:
        """Returns the reply, or raises `SplitError` and leaves the model as it was."""
        op, party = call.request.get("op", str), call.request.get("party", str, None)
        if op not in _ALONE + _JOINT:
            raise malformed(f"the server knows no op {op!r:.80}")
        if party not in self._parties and (self._parties or party is not None):
            raise SplitError(
                f"The client has party={party!r:.80}, and the server has "
                f"parties={list(self._parties)}. In a vertical split each client names one.",
                "unaligned",
            )
        for ticket in call.request.get_list("discard", int):
            call.session.steps.pop(ticket, None)
        if not call.request.get("fitting", bool, False):
            call.session.is_fitting = False
        if op == "resume":
            self._fits.wait(call.client, call.session)

        def run(calls: list[Call]) -> list[Message]:
            with self.lock:
                if op in _JOINT and op != "commit":
                    self._counts.has_drifted = True
                with self._counts.randomness.watching() if op in _JOINT else nullcontext():
                    replies = getattr(self, op)(calls)
                for one in calls if op in ("resume", "step", "forward") else ():
                    if one.request.get("fitting", bool, False):
                        self._fits.note(one.client, one.session)
                return replies

        if party is not None and op in _JOINT:
            return self.rendezvous.meet(party, op, call, run)
        return run([call])[0]

    def hello(self, calls: list[Call]) -> list[Message]:
        fields = {"metrics": self._top.metric_names, "has_loss": self._top.has_loss}
        fields.update(has_labels=self._labels is not None, accumulates=self._top.accumulates)
        return [Message({**fields, "limits": asdict(self._limits)})]

    def predict(self, calls: list[Call]) -> list[Message]:
        notes = list(map(self._check_pair, calls))
        output = self._guarded(self._top.infer, self._batch(calls, scored=False)).output
        return [self._reply(*pair, "output", [output]) for pair in zip(calls, notes, strict=True)]

    def evaluate(self, calls: list[Call]) -> list[Message]:
        notes = list(map(self._check_pair, calls))
        batch = self._batch(calls, scored=True)
        result, replies = self._guarded(self._top.infer, batch), []
        for call, note in zip(calls, notes, strict=True):
            scores = self._scored(result, batch, self._counts.tallies.get(*call.tally("evaluate")))
            tally = self._counts.tallies.add(*call.tally("evaluate"), call.number, [scores])
            replies.append(Message({"loss": result.loss, **tally.fields(), **note}))
        return replies

    def step(self, calls: list[Call]) -> list[Message]:
        self._check_may_open(calls)
        batch = self._batch(calls, scored=True)
        result = self._guarded(self._top.differentiate, batch)
        _check_result(result)
        replies, steps = [], []
        for call, clean in zip(calls, _share_out(result.gradients, calls), strict=True):
            sent = clean
            if self._noise is not None:
                sent = [max_norm_noise(gradient, seed=self._noise) for gradient in clean]
            self._progress.gradient(clean[0], sent[0], batch.labels)
            scores = self._scored(result, batch, self._tally_before(call))
            header = {"loss": result.loss, **scores.total.fields()}
            replies.append(self._reply(call, header, "gradient", sent))
            step = OpenStep(result.update, result.loss, scores=scores, part=result.part)
            step.call = call.request.get("call", int, 0)
            steps.append(step)
        for call, step in zip(calls, steps, strict=True):
            call.session.steps[call.number] = step
        return replies

    def forward(self, calls: list[Call]) -> list[Message]:
        if self._parties:
            raise SplitError("A server with `parties=` cannot be the middle of a U.", "batch")
        self._check_may_open(calls)
        (call,) = calls
        output, backward = self._guarded(self._top.forward, self._batch(calls, scored=False))
        batches.check_finite(output, "server's output")
        reply = self._reply(call, {}, "output", [output])

        def masked_backward(gradient: np.ndarray) -> Result:
            result = backward(gradient)
            (result.gradients,) = _share_out(result.gradients, calls)
            return result

        step = OpenStep(backward=masked_backward, output_shape=output.shape)
        call.session.steps[call.number] = step
        return [reply]

    def backward(self, calls: list[Call]) -> list[Message]:
        call = calls[0]
        call.session.check_room()
        ticket, gradient = call.request.get("ticket", int), call.request.series("gradient")[0]
        step = call.session.step(ticket)
        if step.backward is None:
            raise malformed(f"ticket {ticket} is not that of a 'forward' request")
        if gradient.shape != step.output_shape or gradient.dtype.kind != "f":
            raise SplitError(
                f"The gradient is {gradient.dtype} {gradient.shape}, but the server's output was "
                f"a float tensor of shape {step.output_shape}.",
                "batch",
            )
        batches.check_finite(gradient, "gradient")
        result = step.backward(gradient)
        _check_result(result)
        reply = self._reply(call, {}, "gradient", result.gradients)
        call.session.steps[call.number] = OpenStep(result.update, parent=ticket)
        return [reply]

    def commit(self, calls: list[Call]) -> list[Message]:
        for call in calls:  # Whatever is malformed has to show before the step is applied.
            call.tally("step")
            call.request.get("next_history", int, 0)
        commits = {c.client: f"{c.request.get('session', str)}:{c.number}" for c in calls}
        ready = all(call.request.get("ready", bool, True) for call in calls)
        is_due = ready and not commits.items() <= self._counts.last_commits.items()
        if is_due:
            self._check_steps(calls)
            (steps, weights), turn = _committed(calls), self._turn(calls)
            self._check_parts(calls, steps, weights)
            self._top.apply([step.update for step in steps], weights, turn)
        # A step that is skipped counts in the metrics too, as in Keras.
        replies = [Message({"applied": ready, **self._close(call).fields()}) for call in calls]
        if is_due:
            histories = {c.client: c.request.get("next_history", int, 0) for c in calls}
            self._counts.record(commits, histories)
            self._progress.step(self._counts.step, [step.loss for step in steps])
        return replies

    def resume(self, calls: list[Call]) -> list[Message]:
        (call,) = calls
        self._fits.check(call.client, call.session)
        if call.request.get("force", bool, False):
            self._counts.adopt(call.position)
            return [Message()]
        return [Message({"warning": self._counts.resume(call.position, alone=not self._parties)})]

    def checkpoint(self, calls: list[Call]) -> list[Message]:
        if (label := calls[0].request.get("file", str, None)) is None:
            self._counts.save()
            return [Message({"warning": self._counts.trouble})]
        if len(label) > 200:
            raise malformed("a file's label has at most 200 characters")
        if self._top.trains:
            self._counts.keep(calls[0].position, label)
        return [Message()]

    def _scored(self, result: Result, batch: Batch, base: Tally) -> Pass:
        return self._guarded(lambda _: Pass(result.scores, base), batch)

    def _tally_before(self, call: Call) -> Tally:
        """The metrics as they are going to be just before this step is committed."""
        tally = self._counts.tallies.get(*call.tally("step"))
        ahead = call.session.steps.get(call.request.get("after", int, 0))
        if ahead and ahead.scores and ahead.scores.total.name == tally.name is not None:
            return ahead.scores.total
        return tally

    def _close(self, call: Call) -> Tally:
        """Frees a commit's steps, and returns its client's metrics with them."""
        passes = [step.scores for step in _free(call) if step.scores is not None]
        return self._counts.tallies.add(*call.tally("step"), call.number, passes)

    def _turn(self, calls: list[Call]) -> Turn:
        turns = {call.client: call.turn[1:] for call in calls}
        if len(set(turns.values())) > 1:
            raise SplitError(
                f"The parties accumulate gradients differently: their places and counts are "
                f"{turns}. Give all the same `gradient_accumulation_steps`, from the start.",
                "unaligned",
            )
        if calls[0].turn.batches > 1 and not self._top.accumulates:
            raise SplitError("The server's model cannot accumulate a client's gradients.", "batch")
        return calls[0].turn

    def _check_parts(self, calls: list[Call], steps: list[OpenStep], weights: list[float]) -> None:
        pairs = sorted(zip(steps, weights, strict=True), key=lambda pair: pair[0].opened)
        try:
            parts.check(self._top, [((s.call, w), s.part) for s, w in pairs if s.part is not None])
        except SplitError:
            for call in calls:
                _free(call)
            raise

    def _check_pair(self, call: Call) -> dict[str, str]:
        """Checks a client that only reads, if its half was trained. Returns fields to reply."""
        if not self._top.trains or not call.request.get("step", int, 0):
            return {}
        if self._counts.knows(call.client):
            self._counts.check(call.position)
            return {}
        warning = (
            "The client has been trained, but not with this server as far as that knows. Start "
            "the server with the `checkpoint_dir` of that training. If its model is the right "
            "one, call the hook's `resume(force=True)`, or serve it without an optimizer."
        )
        return {"warning": warning}

    def _check_steps(self, calls: list[Call]) -> None:
        for call in calls:
            self._counts.check(call.position)

    def _check_may_open(self, calls: list[Call]) -> None:
        self._check_steps(calls)
        for call in calls:
            call.session.check_room()

    def _batch(self, calls: list[Call], *, scored: bool) -> Batch:
        if scored and not self._top.has_loss:
            raise SplitError(
                "The server has no loss. Give it `loss=`, or keep the loss on the client and use "
                "`split.RemoteLayer`.",
                "batch",
            )
        return batches.read([call.request for call in calls], self._labels, scored=scored)

    def _guarded(self, run: Callable[[Batch], T], batch: Batch) -> T:
        try:
            return run(batch)
        except SplitError:
            raise
        except Exception as error:
            logger.debug("The model failed on a batch", exc_info=True)
            given = " and ".join(f"{a.dtype} {a.shape}" for a in batch.activations)
            if batch.labels is not None:
                given += f", with labels {batch.labels.dtype} {batch.labels.shape}"
            raise SplitError(
                f"The server's model cannot take activations of dtype and shape {given}. Check "
                f"that the two halves fit. {type(error).__name__}: {error!s:.1000}",
                "batch",
            ) from error

    def _reply(self, call: Call, header: dict, name: str, arrays: list) -> Message:
        reply = Message(header)
        encoding = call.request.get("reply_encoding", str, None)
        if encoding is not None:
            try:
                encodings.get(encoding)
            except ValueError as error:
                raise malformed(f"{error!s:.200}") from None
        reply.put_series(name, arrays, encoding)
        return reply


def _free(call: Call) -> list[OpenStep]:
    """Takes a commit's steps, and their forward passes, out of its session. Returns the steps."""
    found = [call.session.steps.pop(t, None) for t in call.request.get_list("tickets", int)]
    steps = [step for step in found if step is not None]
    for step in steps:
        if step.parent is not None:
            call.session.steps.pop(step.parent, None)
    return steps


def _check_result(result: Result) -> None:
    if result.loss is not None and not math.isfinite(result.loss):
        raise SplitError(
            f"The server's loss is {result.loss}. Check the labels and the learning rates.",
            "not_finite",
        )
    for gradient in result.gradients:
        batches.check_finite(gradient, "gradient that the server computed")


def _share_out(gradients: list[np.ndarray], calls: list[Call]) -> list[list[np.ndarray]]:
    """Returns each client's columns of the gradients, with zeros for values that it dropped."""
    shares: list[list[np.ndarray]] = [[] for _ in calls]
    for index, gradient in enumerate(gradients):
        name, start = f"activation.{index}", 0
        for call, share in zip(calls, shares, strict=True):
            activation = call.request.tensors[name]
            own = gradient[..., start : start + activation.shape[-1]]
            start += activation.shape[-1]
            sparse = encodings.is_sparse(call.request.encodings.get(name))
            share.append(own * (activation != 0) if sparse else own)
    return shares


def _committed(calls: list[Call]) -> tuple[list[OpenStep], list[float]]:
    """Returns the steps that all the calls commit, and their weights."""
    choices = []
    for call in calls:
        tickets = call.request.get_list("tickets", int)
        weights = call.request.get_list("weights", float) or [1.0] * len(tickets)
        if not tickets or len(weights) != len(tickets) or not all(map(math.isfinite, weights)):
            raise malformed("a commit needs tickets, and a finite weight for each")
        steps = [call.session.step(ticket) for ticket in tickets]
        if any(step.backward for step in steps):
            raise malformed("a commit takes the tickets of 'backward' requests, not 'forward' ones")
        choices.append(([id(step.update) for step in steps], weights))
    if any(choice != choices[0] for choice in choices):
        raise SplitError("The parties commit different passes, or weights.", "unaligned")
    return steps, weights
