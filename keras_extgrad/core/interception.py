"""Shows observers the activation at every site that a forward pass reaches.

Keras has no hook around a layer's call, so `Layer.__call__` is patched. The wrapper lets a call
straight through unless its thread has an observer at work, or the layer has a `Subscriber`.
Some code goes to a layer's `call` directly, as `TimeDistributed` does, so a layer that is a site
also gets a wrapper around its own `call`, for as long as it is `followed`.
"""

import abc
import contextlib
import functools
import inspect
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, NoReturn, Protocol

import keras

from keras_extgrad import backend, versions
from keras_extgrad.compat import keras as private
from keras_extgrad.compat import patches
from keras_extgrad.core import logits
from keras_extgrad.protocol.sites import FUSING, MODEL_OUTPUT, Key
from keras_extgrad.values import state as states
from keras_extgrad.values import tensors
from keras_extgrad.values.types import Nested, Tensor

_SUBSCRIBERS, _FOLLOWED = "_extgrad_subscribers", "_extgrad_followed"


class Observer(abc.ABC):
    """Watches one forward pass of one model.

    Attributes:
        recording: Whether a backward pass may follow.
        saw_layers: Whether any layer's call has come through the wrapper.
        ignored: The `id` of each layer whose call it has no use for.
        surrounded: The `id` of each layer that it wants to run through `around_call`.
        owner: The `Subscriber` that it works for, unless it is that of a step.
        whole: A layer whose output is the model's, wherever it is called from.
        symbolic: Keras's symbolic scope at the start of the pass.
        trace: The `trace_identity` at that time.
        graphs: The compiled functions that it started inside.
    """

    recording = saw_layers = False
    ignored = surrounded = frozenset[int]()
    owner: Any = None
    whole: keras.Layer | None = None
    model: Any
    symbolic: Any
    trace: Any
    graphs: list[Any]

    @abc.abstractmethod
    def wants(self, key: Key) -> bool: ...

    @abc.abstractmethod
    def visit(self, key: Key, activation: Nested, inputs: Nested = None) -> Nested:
        """Returns the activation that goes on. `inputs` is the first argument of its layer."""

    def meet(self, key: Key, activation: Nested) -> None:  # noqa: B027
        """Runs ahead of `wants`, for an observer that may not have known of the site."""

    def around(self, call: Callable[..., Nested]) -> Callable[..., Nested]:
        """What to run in place of `call(layer, *args, **kwargs)`."""
        return call

    def once_around(self, call: Callable[..., Nested]) -> Callable[..., Nested]:
        """The part of `around` that belongs outside `around_call`, and so is not repeated."""
        return call

    def around_call(self, layer: keras.Layer, call: Callable[..., Nested]) -> Callable[..., Nested]:
        """The same for `call(*args, **kwargs)`, which may be repeated under other observers."""
        return call

    @property
    def in_control_flow(self) -> bool:
        """Whether the present call is compiled apart from the pass, as a loop's body is."""
        compiler = backend.compiler
        return compiler.trace_identity() != self.trace and compiler.graphs() != self.graphs


class Subscriber(Protocol):
    """Observes some layers whoever calls them, as attached hooks do."""

    def enter(self, layer: keras.Layer, args: Any, kwargs: Any) -> AbstractContextManager[Any]:
        """The context of the outermost call of one of its layers."""


class State(NamedTuple):
    """What a thread's calls of layers are subject to.

    Attributes:
        step: The observer of the step or survey in progress.
        subscribed: The observers of subscribers, the newest first.
        paused: Whether `kx.paused` is in force.
        muted: Whether no site is visited, and no subscriber enters.
        repeating: Whether these calls repeat earlier ones, which have logged already.
        derivatives: The calls of `kx.grad` and `kx.vjp` in progress.
    """

    step: Observer | None = None
    subscribed: tuple[Observer, ...] = ()
    paused: bool = False
    muted: bool = False
    repeating: bool = False
    derivatives: tuple[Any, ...] = ()


class _Thread(threading.local):
    state = State()
    # The `id` of each layer whose call has been seen, and has not ended.
    calling = frozenset[int]()


_thread, _lock = _Thread(), threading.Lock()


def state() -> State:
    return _thread.state


@contextlib.contextmanager
def changed(**changes: Any) -> Iterator[None]:
    before = _thread.state
    _thread.state = before._replace(**changes)
    try:
        yield
    finally:
        _thread.state = before


def observed_by(observer: Observer) -> AbstractContextManager[None]:
    """The context of a pass that starts now."""
    _begin(observer)
    if observer.owner is None:
        return changed(step=observer)
    return changed(subscribed=(observer, *_thread.state.subscribed))


def _begin(observer: Observer) -> None:
    observer.symbolic, observer.trace = private.symbolic(), backend.compiler.trace_identity()
    observer.graphs = backend.compiler.graphs()


@backend.compiler.plain
@contextlib.contextmanager
def paused() -> Iterator[None]:
    """A context in which forward calls get no gradient hook, whenever their backward pass runs.

    ```python
    with kx.paused():
        attack = model.gradients(x, y).inputs  # the true gradient
    ```

    It holds for attached hooks, and for a model's own in `fit`, `gradients` and `record`.
    `on_activation` still runs.
    """
    with changed(paused=True), versions.paused():
        yield


def current() -> Observer | None:
    """The step's observer, unless Keras has stepped aside to build a layer from shapes."""
    observer = _thread.state.step
    return observer if observer is not None and observer.symbolic is private.symbolic() else None


def observers() -> Sequence[Observer]:
    """All that are at work. The last one's nodes come first in a backward pass."""
    now = _thread.state
    if now.muted or (now.step is None and not now.subscribed):
        return ()
    symbolic = private.symbolic()
    return [o for o in (*now.subscribed, now.step) if o is not None and o.symbolic is symbolic]


def standing_in(others: Sequence[Observer]) -> AbstractContextManager[None]:
    """A context in which `others` observe in place of all that do now."""
    for observer in others:
        _begin(observer)
    subscribers = tuple(observer for observer in others if observer.owner is not None)
    step = next((observer for observer in others if observer.owner is None), None)
    return changed(step=step, subscribed=subscribers, muted=False)


def visit(
    key: Key, activation: Nested, watching: Sequence[Observer], inputs: Nested = None
) -> Nested:
    for observer in watching:
        observer.meet(key, activation)
        if observer.wants(key) and not tensors.is_symbolic(activation):
            activation = observer.visit(key, activation, inputs)
    return activation


def at_output(output: Nested) -> Nested:
    """Shows the step's observer the output of its model."""
    observer = current()
    assert observer is not None
    return observer.visit(MODEL_OUTPUT, output) if observer.wants(MODEL_OUTPUT) else output


def raise_for_lost_wrapper(model: keras.Model) -> NoReturn:
    """An observer saw nothing of a pass of `model`, so someone has taken the wrapper away."""
    patches.undo("call")
    patches.make("model")
    raise RuntimeError(
        f"The hooks of model '{model.name}' did not run: other code has put back a "
        "`keras.Layer.__call__` from before keras_extgrad wrapped it. It is wrapped again now, so "
        "repeat the call. To avoid this, make an ExtGradModel before that code runs."
    )


class _Subscribers:
    """The subscribers of a layer. Keras neither tracks nor saves them."""

    def __init__(self, subscribers: tuple[Subscriber, ...]) -> None:
        self.subscribers = subscribers


def subscribers_of(layer: keras.Layer) -> tuple[Any, ...]:
    return vars(layer)[_SUBSCRIBERS].subscribers if _SUBSCRIBERS in vars(layer) else ()


def subscribe(layer: keras.Layer, subscriber: Subscriber) -> None:
    if subscriber not in subscribers_of(layer):
        _follow(layer, 1)
        vars(layer)[_SUBSCRIBERS] = _Subscribers((*subscribers_of(layer), subscriber))


def unsubscribe(layer: keras.Layer, subscriber: Subscriber) -> None:
    others = tuple(other for other in subscribers_of(layer) if other is not subscriber)
    _follow(layer, len(others) - len(subscribers_of(layer)))
    vars(layer)[_SUBSCRIBERS] = _Subscribers(others)
    if not others:
        del vars(layer)[_SUBSCRIBERS]


@contextlib.contextmanager
def followed(layers: Sequence[keras.Layer]) -> Iterator[None]:
    """A context in which a direct call of the `call` of one of `layers` is observed too."""
    for layer in layers:
        _follow(layer, 1)
    try:
        yield
    finally:
        for layer in layers:
            _follow(layer, -1)


def _follow(layer: keras.Layer, change: int) -> None:
    """Counts who follows `layer`. Keras runs a rematerialised `call` again, unseen by its layer."""
    if private.rematerializes(layer) or not change:
        return
    with _lock:
        attributes = vars(layer)
        count, own = attributes.pop(_FOLLOWED, (0, attributes.get("call")))
        if count + change:
            attributes[_FOLLOWED] = count + change, own
        if not count:
            attributes["call"] = _observed_directly(layer, layer.call)
        elif not count + change:
            attributes.pop("call") if own is None else attributes.update(call=own)


def has_own_call(layer: keras.Layer) -> bool:
    """Whether a user has set a `call` on this instance. The wrapper of `followed` is none."""
    return vars(layer).get(_FOLLOWED, (0, vars(layer).get("call")))[1] is not None


def _observed_directly(layer: keras.Layer, call: Callable[..., Nested]) -> Callable[..., Nested]:
    @functools.wraps(call)
    def wrapper(*args: Any, **kwargs: Any) -> Nested:
        if id(layer) in _thread.calling:
            return call(*args, **kwargs)
        return _call(lambda _, /, *args, **kwargs: call(*args, **kwargs), layer, args, kwargs)

    return wrapper


@contextlib.contextmanager
def calling(layer: keras.Layer) -> Iterator[None]:
    outer, _thread.calling = _thread.calling, _thread.calling | {id(layer)}
    try:
        yield
    finally:
        _thread.calling = outer


@backend.compiler.opaque
def _call(call: Callable[..., Nested], layer: keras.Layer, args: Any, kwargs: Any) -> Nested:
    # Also for a layer that is not followed: an observer may start to follow it inside this call.
    outer, _thread.calling = _thread.calling, _thread.calling | {id(layer)}
    try:
        return (_entering if _SUBSCRIBERS in vars(layer) else _visiting)(call, layer, args, kwargs)
    finally:
        _thread.calling = outer


def _entering(call: Callable[..., Nested], layer: keras.Layer, args: Any, kwargs: Any) -> Nested:
    if not _thread.state.muted and not private.symbolic():
        inside = [observer.owner for observer in _thread.state.subscribed]
        due = [subscriber for subscriber in subscribers_of(layer) if subscriber not in inside]
        if due and not tensors.is_symbolic((args, kwargs)):
            with contextlib.ExitStack() as stack:
                for subscriber in due:
                    stack.enter_context(subscriber.enter(layer, args, kwargs))
                return _visiting(call, layer, args, kwargs)
    return _visiting(call, layer, args, kwargs)


def _visiting(call: Callable[..., Nested], layer: keras.Layer, args: Any, kwargs: Any) -> Nested:
    watching = observers()
    if not watching:
        return call(layer, *args, **kwargs)
    key, run, is_surrounded = ("input", id(layer)), call, False
    name = None if args else next(iter(inspect.signature(layer.call).parameters), None)
    first = args[0] if args else kwargs.get(name)
    for observer in watching:
        observer.saw_layers, run = True, observer.around(run)
        is_surrounded |= id(layer) in observer.surrounded
        if observer.wants(key) and (args or name in kwargs):
            first = visit(key, first, [observer], first)
            args, kwargs = ((first, *args[1:]), kwargs) if args else (args, {**kwargs, name: first})
    run = _surrounded(call, layer, watching) if is_surrounded else run
    output = visit(("output", id(layer)), run(layer, *args, **kwargs), watching, first)
    step = watching[-1]
    if layer is step.whole and id(step.model) not in _thread.calling:
        return visit(MODEL_OUTPUT, output, [step])
    return output


def _surrounded(
    call: Callable[..., Nested], layer: keras.Layer, watching: Sequence[Observer]
) -> Callable[..., Nested]:
    """`call` inside each `around_call`. The sites at the layer's two ends stay outside."""

    def repeatable(*args: Any, **kwargs: Any) -> Nested:
        run = call
        for observer in observers():
            run = observer.around(run)
        with calling(layer):
            return run(layer, *args, **kwargs)

    inner = repeatable
    for observer in watching:
        inner = observer.around_call(layer, inner)

    def outer(_: keras.Layer, /, *args: Any, **kwargs: Any) -> Nested:
        return inner(*args, **kwargs)

    run: Callable[..., Nested] = outer
    for observer in watching:
        run = observer.once_around(run)
    return run


def before_activation(call: Callable[..., Nested], observer: Observer) -> Callable[..., Nested]:
    """`call(layer, ...)`, which shows `observer` what a fused activation function is given."""

    def run(layer: keras.Layer, /, *args: Any, **kwargs: Any) -> Nested:
        key = "preactivation", id(layer)
        if not (isinstance(layer, FUSING) and observer.wants(key)):
            return call(layer, *args, **kwargs)
        activation, first = layer.activation, args[0] if args else kwargs.get("inputs")
        with private.swapped(
            layer, activation=lambda z: activation(visit(key, z, [observer], first))
        ):
            return call(layer, *args, **kwargs)

    return run


@patches.wrapper_for("call")
def _observed(call: Callable[..., Nested]) -> Callable[..., Nested]:
    @functools.wraps(call)
    def wrapper(layer: keras.Layer, /, *args: Any, **kwargs: Any) -> Nested:
        now = _thread.state
        if (step := now.step) is not None:
            step.saw_layers = True
        if (step is None or id(layer) in step.ignored) and not (
            now.subscribed or _SUBSCRIBERS in vars(layer)
        ):
            return call(layer, *args, **kwargs)
        return _call(call, layer, args, kwargs)

    return wrapper


@patches.wrapper_for("stateless_call")
def _observed_stateless(call: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps `stateless_call`, which goes to the layer's `call` directly."""

    @functools.wraps(call)
    def wrapper(
        layer: keras.Layer,
        /,
        trainable_variables: Any,
        non_trainable_variables: Any,
        *args: Any,
        return_losses: bool = False,
        **kwargs: Any,
    ) -> Any:
        values, rest = (trainable_variables, non_trainable_variables), list[Any]()
        if not observers() and _SUBSCRIBERS not in vars(layer):
            return call(layer, *values, *args, return_losses=return_losses, **kwargs)

        def output_only(layer: keras.Layer, *args: Any, **kwargs: Any) -> Nested:
            output, *rest[:] = call(layer, *values, *args, return_losses=return_losses, **kwargs)
            return output

        # Hooks at the layer's own input and output run outside the scope of its call.
        with states.Rewound() as scope:
            output = _call(output_only, layer, args, kwargs)
        return (output, rest[0], rest[1] + scope.losses) if return_losses else (output, *rest)

    return wrapper


@patches.wrapper_for("probabilities")
def _noting_logits(activation: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Wraps softmax or sigmoid. Keras notes the logits of only some calls, and never the axis."""

    @functools.wraps(activation)
    def wrapper(x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        output = activation(x, *args, **kwargs)
        if _thread.state.step is not None or _thread.state.subscribed:
            logits.note(output, x, lambda z: activation(z, *args, **kwargs))
        return output

    return wrapper
