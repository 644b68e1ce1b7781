"""Settles, before any step runs, which hook sits where in a model."""

from collections.abc import Callable
from typing import Any

import keras

from keras_extgrad import backend, private
from keras_extgrad.protocol import sites
from keras_extgrad.protocol.hook import GradientHook, ModelSpec, Participant, is_frugal, overrides
from keras_extgrad.protocol.sites import MODEL_OUTPUT, Key, Site
from keras_extgrad.step.logs import HookLogs
from keras_extgrad.step.probe import Probe
from keras_extgrad.values import structure, tensors

# The hooks at each site, each with its own name for the site.
Seats = dict[Key, list[tuple[GradientHook, str]]]


class Plan:
    """One list of hooks on one model.

    Attributes:
        forward: The hooks that see activations.
        backward: The hooks that see gradients at sites.
        output_is_read: Whether one of those may read `ctx.output_gradient`.
        layers_of: By a hook's `id`, the layers whose weights it sees, if not all.
        inputs: The specification of the model's inputs, once it is known.
        labels: That of its labels.
    """

    def __init__(self, model: Any, hooks: tuple[GradientHook, ...], step: keras.Variable) -> None:
        self.model, self.hooks, self.step = model, hooks, step
        self.logs = HookLogs()
        self.forward: Seats = {}
        self.backward: Seats = {}
        self.output_is_read = False
        self.layers_of: dict[int, list[keras.Layer]] = {}
        self.participants: list[Any] = []
        self.inputs: Any = None
        self.labels: Any = None
        self.compiled: dict[Any, Callable[..., Any]] = {}
        self.prepared: set[str] = set()
        self._having: dict[str, list[GradientHook]] = {}
        self._probe: Probe | None = None
        self._specs: dict[int, dict[str, Any]] | None = None
        self._watched: dict[tuple[str, ...], dict[Key, list[str]]] = {}

    def having(self, method: str) -> list[GradientHook]:
        if method not in self._having:
            self._having[method] = [hook for hook in self.hooks if overrides(hook, method)]
        return self._having[method]

    @property
    def is_bound(self) -> bool:
        return self._specs is not None

    @property
    def probe(self) -> Probe:
        if self._probe is None:
            with self.model._state_scope():
                self._probe = Probe(self.model, self.inputs)
        return self._probe

    @property
    def supplied(self) -> bool:
        return any(hook.supplies_gradient for hook in self.hooks)

    def host_users(self) -> list[Any]:
        parts = (*self.hooks, *private.sublayers(self.model, recursive=True))
        return [part for part in parts if isinstance(part, Participant) and part.uses_host]

    def bind(self, x: Any, y: Any = None) -> None:
        """Builds the model, seats the hooks, and builds those that have all they need."""
        if self.is_bound and all(hook.built for hook in self.hooks) and not self.lacks_labels(y):
            return
        if y is not None:
            self.labels = tensors.spec_of(y)
        if not self.is_bound:
            self._seat(tensors.spec_of(x))
        for hook in self.hooks:
            if not hook.built and (self.labels is not None or not hook.needs_labels):
                self._build(hook)

    def lacks_labels(self, y: Any) -> bool:
        return y is not None and self.labels is None

    def _seat(self, inputs: Any) -> None:
        if self._probe is None:
            self.inputs = inputs
        layers = [self.model, *private.sublayers(self.model, recursive=True)]
        if self.hooks or not all(layer.built for layer in layers):
            self.probe  # noqa: B018
        forward: Seats = {}
        backward: Seats = {}
        specs: dict[int, dict[str, Any]] = {}
        catalog = self._catalog() if self.hooks else None
        for hook in self.hooks:
            assert catalog is not None
            specs[id(hook)] = {}
            by_loss = overrides(hook, "on_loss_gradients") and bool(hook.at)
            tables = [forward] * overrides(hook, "on_activation")
            tables += [backward] * (by_loss or overrides(hook, "on_gradient"))
            for key, name in self._find(hook, catalog, called=bool(tables)).items():
                specs[id(hook)][name] = self.probe.activations.get(key)
                for table in tables:
                    table.setdefault(key, []).append((hook, name))
        self.forward, self.backward, self._specs = forward, backward, specs
        seated = [hook for seats in backward.values() for hook, _ in seats]
        self.output_is_read = any(
            not is_frugal(hook) or overrides(hook, "on_loss_gradients") for hook in seated
        )
        parts = (*self.hooks, *private.sublayers(self.model, recursive=True))
        self.participants = [part for part in parts if isinstance(part, Participant)]

    def _find(self, hook: GradientHook, catalog: sites.Catalog, *, called: bool) -> dict[Key, str]:
        subject = f"Hook '{hook.name}'"
        if not hook.at:
            names = self._names()
            chosen = hook.default_sites(list(names))
            if chosen is None:
                if called:
                    self._check(MODEL_OUTPUT, "output", subject)
                return {MODEL_OUTPUT: "output"}
            return self._default(names, sites.parse(chosen) if chosen else ())
        found: dict[Key, str] = {}
        layers = []
        for site in hook.at:
            key, layer = catalog.resolve(site, subject)
            if key in found:
                raise ValueError(f"{subject} names one site twice: '{found[key]}' and {site}.")
            if called:
                self._check(key, site.name, subject)
            elif layer is None:
                raise ValueError(f"{subject} sees only weights, but {site} is a tap. Name a layer.")
            found[key] = site.name
            layers += [layer] if layer is not None and site.side == "output" else []
        self.layers_of[id(hook)] = layers
        return found

    def _default(self, names: dict[str, Key], chosen: tuple[Site, ...]) -> dict[Key, str]:
        """A hook's own choice of sites, less the inputs that have no gradient."""
        found: dict[Key, str] = {}
        for site in chosen:
            key = names[site.path] if site.side == "output" else ("input", names[site.path][1])
            if self.probe.can_hook(key):
                found[key] = site.name
        return found

    def _check(self, key: Key, name: str, subject: str) -> None:
        start = f"{subject} is at '{name}', which"
        if key in self.probe.in_loops:
            raise ValueError(
                f"{start} is called inside compiled control flow, such as a recurrent layer's "
                "loop. Use the layer that holds the loop, or unroll it (`unroll=True`)."
            )
        if key not in self.probe.activations:
            raise ValueError(
                f"{start} model '{self.model.name}' never calls. For an Input, use "
                "`input_of(next_layer)`; for a layer inside a wrapper such as TimeDistributed, use "
                "the wrapper. `model.sites()` lists the names that work."
            )
        if (part := self.probe.opaque_part(key)) is not None:
            raise ValueError(
                f"{start} carries a {type(part).__name__}, but hooks take tensors in lists, tuples "
                "and dicts. Name the tensor inside it with `tap`."
            )
        if not self.probe.carries_floats(key):
            found = [leaf.dtype for leaf in structure.flatten(self.probe.activations[key])[0]]
            raise ValueError(
                f"{start} carries {' and '.join(found) or 'no'} values, but only floating-point "
                "values have a gradient, not integers. Use a later site."
            )

    def _build(self, hook: GradientHook) -> None:
        assert self._specs is not None
        specs = {name: s for name, s in self._specs[id(hook)].items() if s is not None}
        rows = tensors.rows(self.inputs) if self._has_fixed_rows() else None

        def shape(spec: Any) -> tuple[int | None, ...] | None:
            found = tuple(spec.shape) if isinstance(spec, keras.KerasTensor) else None
            return (None, *found[1:]) if found and found[0] == rows else found

        outputs = self.probe.activations[MODEL_OUTPUT]
        hook.spec = ModelSpec(self.inputs, self.labels, outputs, specs)
        seats = [self.forward.get(k, []) + self.backward.get(k, []) for k in self.probe.at_output]
        hook.spec.output_sites = {name for seat in seats for owner, name in seat if owner is hook}
        with backend.outside_trace(), private.isolated(), self.model._state_scope():
            hook.build({name: keras.tree.map_structure(shape, s) for name, s in specs.items()})

    def _has_fixed_rows(self) -> bool:
        first = structure.flatten(self.inputs)[0][0]
        return not first.shape or first.shape[0] is not None

    def _catalog(self) -> sites.Catalog:
        keys = (*self.probe.activations, *self.probe.in_loops)
        return sites.Catalog(self.model, tuple(str(name) for kind, name in keys if kind == "tap"))

    def _names(self) -> dict[str, Key]:
        """The sites that a hook can sit at, in the order in which they are first reached."""
        catalog = self._catalog()
        paths = catalog.paths()
        # A cell's loop is compiled on some backends only, and the list is the same on all.
        for layer in private.sublayers(self.model, recursive=True):
            if isinstance(layer, keras.layers.RNN) and not layer.unroll:
                for inner in private.sublayers(layer, recursive=True):
                    paths.pop(id(inner), None)
        names: dict[Key, str] = {("output", layer_id): path for layer_id, path in paths.items()}
        names.update({("tap", name): name for name in catalog.taps})
        return {
            names[key]: key
            for key in self.probe.activations
            if key in names and self.probe.can_hook(key)
        }

    def site_names(self) -> list[str]:
        if self.inputs is not None:
            return list(self._names())
        catalog = sites.Catalog(self.model)
        inputs = {id(e[2]) for e in catalog.entries if isinstance(e[2], keras.layers.InputLayer)}
        return [path for key, path in catalog.paths().items() if key not in inputs]

    def watched(self, at: tuple[Site, ...]) -> dict[Key, list[str]]:
        """The sites whose gradients a caller asks for, each with the names that it goes by."""
        cache_key = tuple(
            f"{s.side} {s.target if isinstance(s.target, str) else id(s.target)}" for s in at
        )
        if cache_key not in self._watched:
            found: dict[Key, list[str]] = {}
            catalog = self._catalog() if at else None
            for site in at:
                assert catalog is not None
                key, _ = catalog.resolve(site, "A requested gradient")
                self._check(key, site.name, "A requested gradient")
                found.setdefault(key, []).append(site.name)
            self._watched[cache_key] = found
        return self._watched[cache_key]
