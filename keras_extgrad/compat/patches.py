"""Every change that the package makes to a framework for the whole process.

Importing makes none. The module that needs a patch marks its wrapper with `wrapper_for`, `make`
puts it in place when its trigger comes, and `undo` takes it away again. Code that uses no hook
keeps its results, but for the two cases that docs/backends.md lists. A change to one object for a
while is `compat.keras.swapped`.
"""

import functools
import importlib
import threading
from collections.abc import Callable, Iterable
from typing import Any, Literal, NamedTuple, TypeVar

import keras

from keras_extgrad.compat import keras as private

# derivative: The first pass that needs them for a derivative of the package's, as that of `kx.vjp`,
#     a custom layer or a recomputed stage may in a stock model too. "model" includes it.
# model: The first `ExtGradModel` or `attach`.
# hook: The first hook on any model.
# attach: The first hooks that are attached.
# listener: As long as attached hooks need to see the steps of the backend's own optimizers.
# device: The first stage that is given a device.
# guide: The first `explain.guided_backprop`.
Trigger = Literal["derivative", "model", "hook", "attach", "listener", "device", "guide"]
# An object and the name of one of its attributes, or a dict and one of its keys.
Place = tuple[Any, Any]
Undo = Callable[[], None]
_Install = TypeVar("_Install", bound=Callable[[], list[Undo]])
_Wrap = TypeVar("_Wrap", bound=Callable[[Any], Any])


class Patch(NamedTuple):
    """One wrapper, around what `places` lists. A patch that has an installer lists none."""

    trigger: Trigger
    places: Callable[[], Iterable[Place]]
    reason: str


def _tensorflow() -> Any:
    return importlib.import_module("keras_extgrad.compat.tensorflow")


def _jax() -> Any:
    return importlib.import_module("keras_extgrad.compat.jax")


def _grad_scaler() -> Any:
    return importlib.import_module("torch").amp.GradScaler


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
        "attach",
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
    "relu": Patch(
        "guide",
        lambda: [(private.ReluActivation, "static_call")],
        "A ReLU with a threshold is made without the backend's, and a leaky one may be made of it.",
    ),
    "hard_sigmoid": Patch(
        "guide",
        lambda: [(private.nn, "hard_sigmoid"), (private.HardSigmoid, "call")],
        "Some backends make it of a ReLU, which is not to be guided.",
    ),
    "hard_silu": Patch(
        "guide",
        lambda: [(private.nn, "hard_silu"), (private.HardSilu, "call")],
        "The same.",
    ),
    # TensorFlow. Only a backend's own modules ask for its patches.
    "conv": Patch(
        "derivative",
        lambda: [(private.nn, "conv")],
        "Keras runs some convolutions in a `tf.function`, which would not see a pass's kernel.",
    ),
    "cudnn_derivative": Patch(
        "derivative",
        lambda: [_tensorflow().derivative_place("CudnnRNNV3")],
        "Its kernel overwrites what a second backward pass would need.",
    ),
    "trace_context": Patch(
        "attach",
        lambda: [_tensorflow().trace_context_place()],
        "A `tf.function` that was traced before `attach` would go on without the hooks.",
    ),
    "relu_derivative": Patch(
        "guide",
        lambda: [_tensorflow().derivative_place(kind) for kind in ("Relu", "Relu6")],
        "A model may hold `tf.nn.relu` itself, so only its derivative can be reached.",
    ),
    # JAX.
    "custom_jvp": Patch(
        "guide",
        lambda: [(importlib.import_module("jax").custom_jvp, "__call__")],
        "A model may hold `jax.nn.relu` itself, which is an object of this class.",
    ),
    "tensor_attributes": Patch(
        "derivative",
        lambda: [(private.tensor_attributes, "global_state")],
        "A tracer that another thread collects would leave its mask to the next one with its id.",
    ),
    "scan_transpose": Patch(
        "derivative",
        lambda: _jax().faulty_scan_places(),
        "JAX 0.10 fails on an output of `scan` that no gradient reaches.",
    ),
    # PyTorch.
    "optimizer_step": Patch(
        "listener",
        list,
        "Attached hooks act in the step of a `torch.optim` optimizer.",
    ),
    "scaler_scale": Patch(
        "listener",
        lambda: [(_grad_scaler(), "scale")],
        "Attached hooks get gradients without the loss scale.",
    ),
    "scaler_update": Patch(
        "listener",
        lambda: [(_grad_scaler(), "update")],
        "Attached hooks have to forget a step that an overflow has skipped.",
    ),
    "slot_device": Patch(
        "device",
        lambda: [(keras.Optimizer, "add_variable_from_reference")],
        "Keras would put every slot on the default device, and not beside its weight.",
    ),
    "update_device": Patch(
        "device",
        lambda: [(keras.Optimizer, "_backend_apply_gradients")],
        "Keras updates all weights in one operation, which takes only one device.",
    ),
    "variable_device": Patch(
        "device",
        lambda: [(keras.Variable, "__torch_function__")],
        "`tensor + variable` would fail across devices, although `keras.ops.add` works.",
    ),
}

# For each patch that a loaded module has asked for, the function that makes it.
_installers: dict[str, Callable[[], list[Undo]]] = {}
# For each patch that is made, what takes it away.
_made: dict[str, list[Undo]] = {}
# The triggers that have nothing left to make. Some come in every pass, and have to be cheap then.
_settled: set[Trigger] = set()
_lock, _INHERITED = threading.RLock(), object()


def wrapper_for(name: str) -> Callable[[_Wrap], _Wrap]:
    """Marks the function that takes the original of the patch `name`, and gives its stand-in."""
    add = installer_for(name)

    def register(wrap: _Wrap) -> _Wrap:
        add(lambda: [_wrap(place, wrap) for place in TABLE[name].places()])
        return wrap

    return register


def installer_for(name: str) -> Callable[[_Install], _Install]:
    """Marks a function that makes the patch `name` through a framework's own registration."""
    if name not in TABLE:
        raise KeyError(f"The patch '{name}' has no row in the table.")

    def register(install: _Install) -> _Install:
        with _lock:
            _installers[name] = install
            _settled.clear()
        return install

    return register


def make(trigger: Trigger) -> None:
    """Makes the patches of `trigger` that a loaded module has asked for, and that are not made."""
    if trigger in _settled:
        return
    due = ("derivative", "model") if trigger == "model" else (trigger,)
    with _lock:
        for name, install in list(_installers.items()):
            if TABLE[name].trigger in due and name not in _made:
                _made[name] = install()
        _settled.add(trigger)


def _wrap(place: Place, wrap: Callable[[Any], Any]) -> Undo:
    owner, key = place
    held: Any
    if isinstance(owner, dict):
        held, original, put = owner, owner[key], owner.__setitem__
    else:
        held, original, put = vars(owner), getattr(owner, key), functools.partial(setattr, owner)
    own, wrapper = held.get(key, _INHERITED), wrap(original)
    put(key, wrapper)

    def unwrap() -> None:
        if held.get(key) is not wrapper:
            return
        if own is _INHERITED:
            delattr(owner, key)
        else:
            put(key, own)

    return unwrap


def undo(*names: str) -> None:
    """Takes away these patches, or all. Each is made again when its trigger next comes.

    A wrapper that other code has wrapped in its turn stays inside that, where it does no harm.
    """
    with _lock:
        for name in reversed(names or list(_made)):
            for take_away in reversed(_made.pop(name, [])):
                take_away()
            _settled.clear()


def made() -> list[str]:
    """The names of the patches that are in place."""
    return list(_made)
