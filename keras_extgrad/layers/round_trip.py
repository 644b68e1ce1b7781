"""Carries what a host forward pass saves, which can be any object, to its backward pass."""

import functools
import itertools
import threading
from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from keras_extgrad import backend, host
from keras_extgrad.values import structure, tensors

_CAPACITY = 4
_TICKET = keras.KerasTensor((), "int32")


class RoundTrip:
    """One call of a layer that runs on the host, or one trace of that call.

    A compiled step passes only tensors, so the saved object waits here and the step carries a
    ticket for it. In compiled code, nothing waits unless a backward pass is in sight. A run can be
    abandoned, so only the latest few wait, and a backward pass that comes too late repeats its
    forward pass.

    Args:
        layer: The name of the layer.
        forward: Takes NumPy arguments and whether to save, and returns the output and the saved.
        expected: Whether a backward pass is known to follow.
        native: As for `host.call`.
    """

    def __init__(
        self,
        layer: str,
        forward: Callable[[Any, bool], tuple[Any, Any]],
        *,
        expected: bool,
        native: bool = False,
    ) -> None:
        self._call = functools.partial(host.call, native=native)
        self._layer, self._forward, self._expected = layer, forward, expected
        self._tickets = itertools.count()
        self._waiting: dict[int, Any] = {}
        self._lock = threading.Lock()
        self._eager = True

    def forward(self, arguments: Any, like: Any) -> tuple[Any, Any]:
        """Returns the output, and the receipt that `backward` needs."""

        def on_host(arguments: Any) -> tuple[Any, np.int32]:
            # An eager call saves always: this object then lives no longer than its output.
            saves = self._eager or self._expected
            output, saved = self._forward(arguments, saves)
            with self._lock:
                ticket = next(self._tickets) % 2**31
                if saves:
                    self._waiting[ticket] = saved
                if len(self._waiting) > _CAPACITY:
                    del self._waiting[next(iter(self._waiting))]
            return output, np.int32(ticket)

        what = f"The output of layer '{self._layer}'"
        output, ticket = self._call(on_host, [arguments], (like, _TICKET), what=what)
        self._eager = bool(self._waiting)
        return output, (ticket, arguments, output)

    def backward(
        self, function: Callable[[Any, Any], Any], receipt: Any, gradient: Any, like: Any
    ) -> Any:
        """Returns `function(saved, gradient)`, which runs on the host."""
        # A backward pass is traced before the forward pass of the same step first runs.
        self._expected = True

        def on_host(gradient: Any, ticket: np.ndarray, arguments: Any, output: Any) -> Any:
            with self._lock:
                found = int(ticket) in self._waiting
                saved = (self._waiting.get if self._eager else self._waiting.pop)(int(ticket), None)
            saved = saved if found else self._repeat(_copy(arguments), output)
            return function(saved, _copy(gradient))

        return self._call(on_host, [gradient, *receipt], like, borrow=True)

    def _repeat(self, arguments: Any, output: Any) -> Any:
        again, saved = self._forward(arguments, True)
        leaves, skeleton = structure.flatten(output)
        for pair in zip(structure.flatten_like(skeleton, again), leaves, strict=True):
            new, old = map(tensors.to_numpy, pair)
            scale = np.abs(np.nan_to_num(old.astype(float))).max(initial=0)
            if not np.allclose(new, old, rtol=0, atol=1e-5 * scale, equal_nan=True):
                raise RuntimeError(
                    f"Layer '{self._layer}' had to repeat a forward pass for its backward pass, "
                    "and got another output. Make it deterministic, with any seed as an input, or "
                    f"keep at most {_CAPACITY} runs open and give each one backward pass."
                )
        return saved


def _copy(arrays: Any) -> Any:
    def copy(leaf: Any) -> Any:
        return np.array(leaf) if isinstance(leaf, np.ndarray) else backend.values.copy(leaf)

    return structure.map_tensors(copy, arrays)
