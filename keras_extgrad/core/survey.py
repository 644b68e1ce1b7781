"""Finds out, without training anything, which sites a model calls and what they carry."""

import collections
import contextlib
import dataclasses
import inspect
import itertools
import weakref
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any

import keras

from keras_extgrad import backend
from keras_extgrad.compat import keras as private
from keras_extgrad.core import dry_run, interception
from keras_extgrad.protocol.catalog import Catalog
from keras_extgrad.protocol.sites import MODEL_OUTPUT, SIDES, Key
from keras_extgrad.values import structure, tensors
from keras_extgrad.values.types import Nested
from keras_extgrad.watch import undo


@dataclasses.dataclass
class Outline:
    """Where the sites lie in a forward pass.

    Attributes:
        inside: The sites that are reached during the call of each layer, by its `id`.
        order: For a site whose calls run in another order than they were written, the place of
            each as written.
        at_output: The sites whose activation is the model's output itself.
        in_cells: Those in a recurrent layer's cell.
        in_remat: Those inside `keras.remat`.
        in_control_flow: Those inside compiled control flow, other than the loop of a cell.
        replaced: Those inside one of the backend's `replacers`.
        repeated: Those inside one of its `repeaters`.
        per_step: Those that only a `TimeDistributed` layer calls.
        fused: Those that a layer computes only if someone is there to see them.
    """

    inside: dict[int, set[Key]] = dataclasses.field(default_factory=dict)
    order: dict[Key, list[int]] = dataclasses.field(default_factory=dict)
    at_output: set[Key] = dataclasses.field(default_factory=set)
    in_cells: set[Key] = dataclasses.field(default_factory=set)
    in_remat: set[Key] = dataclasses.field(default_factory=set)
    in_control_flow: set[Key] = dataclasses.field(default_factory=set)
    replaced: set[Key] = dataclasses.field(default_factory=set)
    repeated: set[Key] = dataclasses.field(default_factory=set)
    per_step: set[Key] = dataclasses.field(default_factory=set)
    fused: set[Key] = dataclasses.field(default_factory=set)

    def __or__(self, other: "Outline") -> "Outline":
        both = Outline(**{name: found | vars(other)[name] for name, found in vars(self).items()})
        both.inside.update({key: both.inside[key] | found for key, found in self.inside.items()})
        return both


@dataclasses.dataclass(frozen=True)
class Survey:
    """What forward passes on the specification of some inputs have shown of a model.

    Attributes:
        network: The model, which what a compiler has cached must not keep alive.
        activations: The first activation at each site, as `keras.KerasTensor`s, in call order.
        is_partial: Whether the model's layers may be called in ways that have not been seen.
    """

    network: "weakref.ref[keras.Model]"
    activations: dict[Key, Nested] = dataclasses.field(default_factory=dict)
    outline: Outline = dataclasses.field(default_factory=Outline)
    is_partial: bool = False

    @property
    def model(self) -> Any:
        return self.network()

    def __or__(self, other: "Survey") -> "Survey":
        activations = self.activations | other.activations | self.activations
        return dataclasses.replace(
            self, activations=activations, outline=self.outline | other.outline
        )

    def catalog(self) -> Catalog:
        keys = (*self.activations, *self.outline.in_control_flow)
        taps = tuple(str(name) for kind, name in keys if kind == "tap")
        return Catalog(self.model, taps, self.obstacle, frozenset(self.outline.fused))

    def names(self) -> dict[str, Key]:
        """The sites that a hook can sit at for free, in the order in which they are reached."""
        catalog = self.catalog()
        names: dict[Key, str] = {("output", key): path for key, path in catalog.paths().items()}
        names.update({("tap", name): name for name in catalog.taps})
        costly = self.outline.fused | {("output", key) for key in catalog.in_loops()}
        costly |= self.outline.per_step
        costly |= {key for key in self.outline.in_cells if key[0] == "tap"} - self._unrolled()
        listed = (key for key in self.activations if key in names and key not in costly)
        return {names[key]: key for key in listed if not self.obstacle(key)}

    def _unrolled(self) -> set[Key]:
        layers = private.sublayers(self.model, recursive=True)
        unrolled = [rnn for rnn in layers if isinstance(rnn, keras.layers.RNN) and rnn.unroll]
        return {key for rnn in unrolled for key in self.outline.inside.get(id(rnn), ())}

    def check(self, key: Key, name: str, subject: str, *, sees_activations: bool = False) -> None:
        is_missed = sees_activations and key in self.outline.repeated
        if obstacle := _REPLACED if is_missed else self.obstacle(key):
            raise ValueError(f"{subject} is at '{name}', which {obstacle}")

    def obstacle(self, key: Key) -> str | None:
        """Why no hook can sit at a site, and what to do instead."""
        if key in self.outline.replaced:
            return _REPLACED
        if key in self.outline.in_control_flow:
            return (
                "is called inside compiled control flow, such as a loop, a conditional or a "
                "function compiled on its own. Use the layer that holds the control flow."
            )
        if key not in self.activations:
            return None if self.is_partial else self.never_calls()
        for part in keras.tree.flatten(self.activations[key]):
            if not structure.is_tensor(part) and structure.flatten(part)[0]:
                return (
                    f"carries a {type(part).__name__}, but hooks take tensors in lists, tuples "
                    "and dicts. Name the tensor inside it with `tap`."
                )
        leaves = structure.flatten(self.activations[key])[0]
        if not any(map(tensors.is_float, leaves)):
            return (
                f"carries {' and '.join(leaf.dtype for leaf in leaves) or 'no'} values, but only "
                "floating-point values have a gradient, not integers. Use a later site."
            )
        return None

    def never_calls(self) -> str:
        return (
            f"model '{self.model.name}' never calls. For an Input, use `input_of(next_layer)`. "
            "`model.sites()` lists the names that work."
        )


_REPLACED = (
    "is called inside a function that the backend recomputes or vectorises, or that has a "
    "derivative of its own, where no hook runs. To recompute it, use "
    "`kx.Stage(layer, recompute=True)`, or call `keras.remat` inside `call`. Otherwise use the "
    "layer around that function."
)


class _Frame:
    """One call of a layer. Sorting calls by their `path` puts them as they were written."""

    def __init__(self, layer: keras.Layer | None, path: tuple[int, ...]) -> None:
        self.layer, self.path = layer, path
        graph = private.functional(getattr(layer, "flat", layer))
        nodes = [] if graph is None else private.nodes(graph)
        self._others = itertools.count(len(nodes))
        places = collections.defaultdict(list)
        for place, node in enumerate(nodes):
            places[id(node.operation)].append(place)
        self.slots = {
            key: iter([found[rank] for rank in private.written_order([nodes[p] for p in found])])
            for key, found in places.items()
        }

    def next_path(self, layer: keras.Layer | None) -> tuple[int, ...]:
        return *self.path, next(self.slots.get(id(layer), self._others), 0)


class Surveyor(interception.Observer):
    """Notes all that it is shown."""

    def __init__(self, model: keras.Model) -> None:
        self.model = model
        self.activations: dict[Key, Nested] = {}
        self.outline = Outline()
        self._frames = [_Frame(None, ())]
        self._paths: dict[Key, list[tuple[int, ...]]] = collections.defaultdict(list)
        self._gathering: list[set[Key]] = []
        self._elsewhere: set[Key] = set()

    def wants(self, key: Key) -> bool:
        return True

    @contextlib.contextmanager
    def gathering(self, keys: set[Key]) -> Iterator[None]:
        """Adds the sites that are reached inside to `keys`."""
        self._gathering.append(keys)
        try:
            yield
        finally:
            self._gathering.pop()

    def around(self, call: Callable[..., Nested]) -> Callable[..., Nested]:
        def followed(layer: keras.Layer, /, *args: Any, **kwargs: Any) -> Nested:
            frames, frame = self._frames, self._frames[-1]
            is_in_graph = not frame.slots or id(layer) in frame.slots
            if is_in_graph or getattr(layer, "in_site_paths", True):
                frame = _Frame(layer, frame.next_path(layer))
            for side in SIDES:
                self._paths[side, id(layer)].append(frame.path)
            inside = self.outline.inside.setdefault(id(layer), set())
            with private.swapped(self, _frames=[*frames, frame]), self.gathering(inside):
                return interception.before_activation(call, self)(layer, *args, **kwargs)

        return followed

    def visit(self, key: Key, activation: Nested, inputs: Nested = None) -> Nested:
        for keys in self._gathering:
            keys.add(key)
        if key[0] == "tap":
            self._paths[key].append(self._frames[-1].next_path(None))
        _note_callers(self.outline, key)
        is_per_step = isinstance(self._frames[-1].layer, keras.layers.TimeDistributed)
        (self.outline.per_step if is_per_step else self._elsewhere).add(key)
        if self.in_control_flow:
            self.outline.in_control_flow.add(key)
        elif key not in self.activations:
            # Only the shapes are ever read, so a tensor may come from inside a derivative.
            self.activations[key] = tensors.read(activation)
        return activation

    def finish(self) -> None:
        """Completes the outline."""
        self.outline.per_step -= self._elsewhere
        ids = {key: list(map(id, structure.flatten(v)[0])) for key, v in self.activations.items()}
        self.outline.at_output.update(key for key in ids if ids[key] == ids.get(MODEL_OUTPUT))
        for key, paths in self._paths.items():
            if paths != sorted(paths) and key not in self.outline.in_cells:
                self.outline.order[key] = [sorted(paths).index(path) for path in paths]


def _note_callers(outline: Outline, key: Key) -> None:
    callers = set(_callers())
    if callers.intersection(backend.autodiff.replacers):
        outline.replaced.add(key)
    if callers.intersection(backend.autodiff.repeaters):
        outline.repeated.add(key)


def _callers() -> Iterator[CodeType]:
    """The code of the functions between here and the start of the survey."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_code is not run.__code__:
        yield frame.f_code
        frame = frame.f_back


def run(
    model: keras.Model,
    layer: keras.Layer,
    call: Callable[[Any], bool | None],
    inputs: Nested,
    values: Nested = None,
) -> Survey:
    """Runs `call(x)` on the specification `inputs`, which also builds the layers.

    Args:
        model: The model.
        layer: It, or the part of it that `call` runs.
        call: Returns `False` if it had to leave out some of the model's code.
        inputs: The specification of its argument.
        values: A real argument, for code that cannot do without.
    """
    outlines, complete = [], list[bool]()

    def activations(x: Nested) -> dict[Key, Nested]:
        surveyor = Surveyor(model)
        complete.append(False)
        with interception.changed(subscribed=(), muted=False), interception.observed_by(surveyor):
            complete[-1] = call(x) is not False
        surveyor.finish()
        outlines.append(surveyor.outline)
        return surveyor.activations

    parts = [part for _, _, part in Catalog(layer).entries]
    with undo.undoing(layer) as changes, interception.followed(parts):
        found = dry_run.output_spec(activations, inputs, values)
    # Code that needs values, or draws or counts in Python, may take another course the next time.
    # Where a step is a pure function, a trace can have failed only for want of sizes.
    is_complete = complete[-1] if backend.compiler.freezes_variables else all(complete)
    return Survey(weakref.ref(model), found, outlines[-1], bool(changes) or not is_complete)


def of_site(model: keras.Model, key: Key, activation: Nested, *, in_control_flow: bool) -> Survey:
    """What a real pass shows of a site that no survey has reached."""
    outline = Outline(in_control_flow={key} if in_control_flow else set())
    _note_callers(outline, key)
    found = {} if in_control_flow else {key: structure.map_tensors(tensors.spec_of, activation)}
    return Survey(weakref.ref(model), found, outline)


def current() -> Surveyor | None:
    """The surveyor at work, unless it is muted."""
    watching = interception.observers()
    return watching[-1] if watching and isinstance(watching[-1], Surveyor) else None
