"""Keeps the label of each tensor in a step, as a backend's reader reports the operations."""

import contextlib
import weakref
from collections.abc import Hashable, Iterable, Iterator, MutableMapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

import keras

from keras_extgrad.privacy.backends import framework
from keras_extgrad.privacy.flow import labels
from keras_extgrad.privacy.flow.labels import Kind, Label, Shape
from keras_extgrad.values.types import Tensor

# A tensor as its memory, which part of that it shows, and its shape. Only PyTorch has such parts.
Value = tuple[Hashable, Hashable, Shape]
_Table = MutableMapping[Any, dict[Hashable, Label]]

_STALE = labels.mixed("an earlier step, or a tensor that was changed in place through another view")
# For each hook, the memory of earlier steps that holds data and is still alive.
_kept = weakref.WeakKeyDictionary[Any, _Table]()


class Reader(Protocol):
    """Tells a `Tracker` of a step's operations. Each backend has one in `compat`.

    Attributes:
        needs_trace: Whether it reads a graph. If not, it sees real tensors, which can be kept.
    """

    needs_trace: bool

    def reading(self) -> AbstractContextManager[Any]:
        """The context of the step."""

    def catch_up(self) -> None:
        """Reports the operations that it has not reported yet."""

    def is_in_step(self) -> bool:
        """False in a function, branch or loop that the step traces into a graph of its own."""

    def value(self, tensor: Tensor) -> Value:
        """The memory is `None` for a constant."""

    def copy(self, tensor: Tensor) -> Tensor:
        """An equal tensor with another `value`."""

    def values_of(self, variable: keras.Variable) -> list[Value]:
        """What an operation that reads `variable` now would have as its operand."""

    def assigned(self, but: list[keras.Variable]) -> list[Value]:
        """What the step has written to any state that outlasts it, but for these variables."""


class Tracker:
    """The labels of one step.

    Args:
        owner: What the labels are kept under, for tensors that outlast the step.

    Attributes:
        escape: The name of the first operation that has handed data to Python, and their label.
    """

    def __init__(self, owner: Any) -> None:
        self.reader: Reader = framework.reader(self)
        self.escape: tuple[str, Label] | None = None
        self._table: _Table = {}
        if not self.reader.needs_trace:
            self._table = _kept.setdefault(owner, weakref.WeakKeyDictionary())
            for views in self._table.values():
                views.clear()
        self._trusted: tuple[set[Hashable], list[Label]] | None = None

    def label(self, value: Value) -> Label | None:
        memory, view, _ = value
        views = None if memory is None else self._table.get(memory)
        return None if views is None else views.get(view, _STALE)

    def mark(self, value: Value, label: Label) -> None:
        memory, view, _ = value
        if memory is not None:
            self._table.setdefault(memory, {})[view] = label

    @property
    def is_trusting(self) -> bool:
        return self._trusted is not None

    @contextlib.contextmanager
    def trusting(self, given: Iterable[Value]) -> Iterator[list[Label]]:
        """A context whose results get no labels. It lists the labels of what it reads unasked.

        Args:
            given: What it is meant to read.
        """
        self.reader.catch_up()
        others: list[Label] = []
        self._trusted = {memory for memory, _, _ in given}, others
        try:
            yield others
        finally:
            self.reader.catch_up()
            self._trusted = None

    # For the reader

    def follows(self, operands: Iterable[Value]) -> bool:
        """Takes the operands of every operation, and tells whether to `report` it."""
        if self._trusted is None:
            return any(map(self.label, operands))
        given, others = self._trusted
        others += filter(None, (self.label(value) for value in operands if value[0] not in given))
        return False

    def report(
        self,
        name: str,
        kind: Kind,
        operands: Sequence[Value],
        results: Sequence[Value] = (),
        *,
        written: Sequence[Value] = (),
        escapes: bool = False,
    ) -> None:
        """Labels what an operation gives.

        Args:
            name: Its name, for messages.
            kind: How it treats rows.
            operands: The tensors that it reads or writes to.
            results: Those that it gives.
            written: Those that it changes in place.
            escapes: Whether it may show its operands to Python, or to anything else outside.
        """
        found = [(self.label(value), value[2]) for value in operands]
        if escapes and self.escape is None:
            self.escape = name, next(label for label, _ in found if label)
        for value in written:
            label = labels.of_result(name, kind, found, value[2])
            if label and value[0] is not None:
                self._table[value[0]] = {value[1]: label}
        for memory, view, shape in results:
            is_known = memory is None or view in self._table.get(memory, ())
            if not is_known and (label := labels.of_result(name, kind, found, shape)):
                self.mark((memory, view, shape), label)
