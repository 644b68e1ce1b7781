"""Every change that the package makes to a framework for the whole process.

Importing makes none. The module that needs a patch marks its wrapper with `wrapper_for`, `make`
puts it in place when its trigger comes, and `undo` takes it away again. No wrapper changes a result
of code that uses no hook. A change to one object for a while is `compat.keras.swapped`.
"""

import threading
from collections.abc import Callable, Iterable
from typing import Any, Literal, NamedTuple, TypeVar

import keras

from keras_extgrad.compat import keras as private

# model: the first `ExtGradModel` or `attach`.    hook: the first hook on any model.
Trigger = Literal["model", "hook"]
# An object, and the name of one of its attributes.
Place = tuple[Any, str]
_Wrap = TypeVar("_Wrap", bound=Callable[[Any], Any])


class Patch(NamedTuple):
    """One wrapper, around the attributes that `places` lists."""

    trigger: Trigger
    places: Callable[[], Iterable[Place]]
    reason: str


_SCALING_OPTIMIZERS = keras.Optimizer, keras.optimizers.LossScaleOptimizer
_OPTIMIZERS = *_SCALING_OPTIMIZERS, keras.optimizers.MultiOptimizer

TABLE = {
    "call": Patch(
        "model",
        lambda: [(keras.Layer, "__call__")],
        "Keras has no hook around the call of a layer.",
    ),
    "stateless_call": Patch(
        "model",
        lambda: [(keras.Layer, "stateless_call")],
        "It goes to the layer's `call` directly.",
    ),
    "probabilities": Patch(
        "model",
        lambda: [(private.nn, "softmax"), (private.nn, "sigmoid")],
        "Keras notes the logits behind only some of these, and never the axis.",
    ),
    "rnn": Patch(
        "model",
        lambda: [(keras.layers.RNN, "call")],
        "A fused kernel would never call a hooked cell.",
    ),
    "bidirectional": Patch(
        "model",
        lambda: [(keras.layers.Bidirectional, "call")],
        "It has a fused kernel of its own, for both directions.",
    ),
    "attention": Patch(
        "model",
        lambda: [(kind, "_compute_attention") for kind in private.ATTENTION],
        "A fused kernel would never form hooked probabilities.",
    ),
    "remat": Patch(
        "model",
        lambda: [(private.rematerializer, "remat")],
        "The backend would repeat a hooked function where no hook runs.",
    ),
    "apply": Patch(
        "hook",
        lambda: [(kind, "apply") for kind in _OPTIMIZERS],
        "Attached hooks act in the update, and a gradient that has missed its hooks is refused.",
    ),
    "stateless_apply": Patch(
        "hook",
        lambda: [(kind, "stateless_apply") for kind in _SCALING_OPTIMIZERS],
        "The same, in a step that takes its variables as arguments.",
    ),
    "scale_loss": Patch(
        "hook",
        lambda: [(kind, "scale_loss") for kind in _SCALING_OPTIMIZERS],
        "Attached hooks get gradients without the loss scale.",
    ),
    "loss": Patch(
        "hook",
        lambda: [(keras.Loss, "__call__")],
        "An attached hook behind a softmax has to know whether the loss reads the logits.",
    ),
    "fit": Patch(
        "hook",
        lambda: [(keras.Model, "fit")],
        "Attached hooks have logs and callbacks.",
    ),
    "make_function": Patch(
        "hook",
        lambda: [(keras.Model, f"make_{phase}_function") for phase in ("train", "test", "predict")],
        "A compiled step from before `attach` would go on without the hooks.",
    ),
    "export": Patch(
        "hook",
        lambda: [(keras.Model, "export")],
        "A SavedModel would hold the derivative of each node, and with it the attached hooks.",
    ),
}

_wrappers: dict[str, Callable[[Any], Any]] = {}
# For each patch that is made: its places, what each object itself held there, and what it holds.
_made: dict[str, list[tuple[Place, Any, Any]]] = {}
_lock, _INHERITED = threading.RLock(), object()


def wrapper_for(name: str) -> Callable[[_Wrap], _Wrap]:
    """Marks the function that takes the original of the patch `name`, and gives its stand-in."""
    if name not in TABLE:
        raise KeyError(f"The patch '{name}' has no row in the table.")

    def register(wrap: _Wrap) -> _Wrap:
        _wrappers[name] = wrap
        return wrap

    return register


def make(trigger: Trigger) -> None:
    """Makes the patches of `trigger` that a loaded module has asked for, and that are not made."""
    with _lock:
        for name in _wrappers:
            if TABLE[name].trigger == trigger and name not in _made:
                _made[name] = [_wrap(place, _wrappers[name]) for place in TABLE[name].places()]


def _wrap(place: Place, wrap: Callable[[Any], Any]) -> tuple[Place, Any, Any]:
    owner, attribute = place
    own, wrapper = vars(owner).get(attribute, _INHERITED), wrap(getattr(owner, attribute))
    setattr(owner, attribute, wrapper)
    return place, own, wrapper


def undo(*names: str) -> None:
    """Takes away these patches, or all.

    A wrapper that other code has wrapped in its turn stays inside that, where it does no harm.
    """
    with _lock:
        for name in reversed(names or list(_made)):
            for (owner, attribute), own, wrapper in reversed(_made.pop(name, [])):
                if vars(owner).get(attribute) is not wrapper:
                    continue
                if own is _INHERITED:
                    delattr(owner, attribute)
                else:
                    setattr(owner, attribute, own)


def made() -> list[str]:
    """The names of the patches that are in place."""
    return list(_made)
