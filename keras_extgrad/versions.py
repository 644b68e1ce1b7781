"""Makes a function that a user has compiled follow the hooks.

`tf.function` and `jax.jit` keep a trace for as long as the types of its arguments stay the same. So
the compiler is given one more thing to tell traces apart by: a number for each set of attached
hooks, and for each model whose hooks have changed under a trace. Every new combination costs a new
trace of all functions, so a number changes only if some trace has seen its hooks.
"""

import contextlib
import itertools
import weakref
from typing import Any

from keras_extgrad import backend

_counter = itertools.count(1)
_numbers = weakref.WeakKeyDictionary[Any, int]()
# The numbers of attachments that are going to start again.
_suspended = weakref.WeakKeyDictionary[Any, int]()
# For each model, a number under which no trace has met its layers. The next attachment takes it.
_spare = weakref.WeakKeyDictionary[Any, int]()
_traced = weakref.WeakSet[Any]()


def note(owner: Any) -> None:
    """The hooks of `owner`, a model or an attachment, are running now."""
    if backend.compiler.graphs():
        _traced.add(owner)


def renew(owner: Any) -> None:
    """The hooks of `owner` have changed."""
    if owner in _traced:
        _traced.discard(owner)
        (_suspended if owner in _suspended else _numbers)[owner] = next(_counter)
        _publish()


def start(attachment: Any) -> None:
    if attachment not in _numbers:
        number = _suspended.pop(attachment, None) or _spare.pop(attachment.model, None)
        _numbers[attachment] = number or next(_counter)
        _publish()


def stop(attachment: Any, *, for_good: bool) -> None:
    if attachment in _numbers:
        number = _numbers.pop(attachment)
        if not for_good:
            _suspended[attachment] = number
        elif attachment not in _traced and attachment.model is not None:
            _spare[attachment.model] = number
        _publish()


def paused() -> contextlib.AbstractContextManager[Any]:
    """The context of `kx.paused`, which has traces of its own."""
    return backend.compiler.in_variant("paused") if _numbers else contextlib.nullcontext()


def _publish() -> None:
    backend.compiler.set_version(frozenset(_numbers.values()) or None)
