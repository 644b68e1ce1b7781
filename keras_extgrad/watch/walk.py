"""Finds all the Python state that the code of some objects can read.

From a function of the user's it goes to the globals, closure cells and defaults that it names. From
an object, a class or a module it goes to the attributes that any such function names. So a method
that only the user's own loop calls, and the dataset that it reads, are never reached. A framework's
code is not looked at: any setting of its objects counts as read.
"""

import builtins
import collections
import sys
import types
from collections.abc import Iterable, Mapping
from typing import Any

import keras
import numpy as np

from keras_extgrad import backend
from keras_extgrad.compat import keras as private
from keras_extgrad.protocol.settings import Settings
from keras_extgrad.watch import kinds, names
from keras_extgrad.watch.kinds import Kind
from keras_extgrad.watch.snapshots import Snapshot, contents

# Comparing this much in each call takes a fraction of a millisecond.
_MOST_BYTES, _MOST_ITEMS = 2**20, 2**13

_LINKS = ("__self__", "__func__", "__wrapped__", "fget", "func", "args", "keywords")
_CONSTRUCTORS = ("__init__", "__new__", "__post_init__")
# The methods that a framework or Python calls, but not in a pass or an update.
_NOT_IN_PASSES = {
    *_CONSTRUCTORS,
    *("__init_subclass__", "__del__", "__repr__", "__str__", "build", "compile", "callbacks"),
    *("fit", "evaluate", "predict", "train_step", "test_step", "predict_step", "summary"),
    *("get_config", "from_config", "save", "save_own_variables", "load_own_variables"),
}
_IGNORED = private.BOOKKEEPING | _NOT_IN_PASSES
# The settings that cannot be called, and the callables that a framework never calls in a pass.
_HELD = (keras.Variable, keras.DTypePolicy, keras.Optimizer, Settings)
_IDLE = (keras.Initializer, keras.Metric)


def snapshot(objects: Iterable[Any]) -> Snapshot:
    """All that the code of `objects` can read, as it is now."""
    return _Walk(list(objects)).run()


def parts_of(plan: Any) -> list[Any]:
    """The objects from which all that a forward pass reads is reached."""
    layers = [plan.model, *private.sublayers(plan.model, recursive=True), *plan.hooks]
    return [*layers, *(weight for layer in layers for weight in private.own_variables(layer))]


class _Walk:
    def __init__(self, roots: list[Any]) -> None:
        self._found = Snapshot(roots)
        # Each value to visit, with its name, and whether the user's code has led to it.
        self._todo = [(root, "", False) for root in roots]
        self._visited: dict[tuple[int, bool], Any] = {}
        self._classes: set[type] = set()
        # The attributes that the code names, and by name the owners of those that it has not yet.
        self._named: set[str] = set()
        self._waiting: dict[str, list[tuple[Any, Mapping[str, Any], str]]]
        self._waiting = collections.defaultdict(list)

    def run(self) -> Snapshot:
        visits = {
            Kind.ARRAY: self._array,
            Kind.CONTAINER: self._container,
            Kind.FUNCTION: self._function,
            Kind.WRAPPER: self._wrapper,
            Kind.MODULE: self._module,
            Kind.CLASS: self._constructor,
            Kind.FRAMEWORK: self._framework,
            Kind.OBJECT: self._object,
        }
        while self._todo:
            value, name, is_read = self._todo.pop()
            if (kind := kinds.of(value)) is Kind.OPAQUE:
                self._found.is_complete = False
                self._found.opaque.append(value)
            elif kind is not Kind.FIXED:
                key = id(value), is_read and kind is not Kind.FRAMEWORK
                if key not in self._visited:
                    self._visited[key] = value
                    visits[kind](value, name, is_read)
        return self._found

    # Places

    def _visit(self, values: Iterable[Any], name: str, is_read: bool) -> None:
        self._todo += [(value, name, is_read) for value in values]

    def _watch_contents(self, owner: Any, name: str, is_read: bool) -> tuple[Any, ...]:
        self._found.read.update([(id(owner), None)] if is_read else ())
        return self._found.add_contents(owner, name)

    def _read(self, owner: Any, namespace: Mapping[str, Any], name: str) -> None:
        if (id(owner), name) not in self._found.read:
            self._found.read.add((id(owner), name))
            self._found.add_attributes(owner, namespace, [name])
            self._visit([namespace[name]], name, True)

    def _offer(self, owner: Any, namespace: Mapping[str, Any], offered: Iterable[str]) -> None:
        """Reads each of these attributes as soon as some code is seen to name it."""
        self._found.add_attributes(owner, namespace, [])
        for name in offered:
            keys = [name, names.ANY] if _is_data(owner, name, namespace[name]) else [name]
            if self._named.isdisjoint(keys):
                for key in keys:
                    self._waiting[key].append((owner, namespace, name))
            else:
                self._read(owner, namespace, name)

    def _name(self, attributes: set[str]) -> None:
        self._named |= attributes
        for name in attributes:
            for attribute in self._waiting.pop(name, ()):
                self._read(*attribute)

    def _check_stock(self, name: str) -> None:
        self._found.is_complete &= not kinds.is_changing(name)

    # Data

    def _array(self, array: np.ndarray, name: str, is_read: bool) -> None:
        if array.nbytes > _MOST_BYTES or array.dtype.hasobject:
            self._found.is_complete = False
        else:
            self._watch_contents(array, name, is_read)

    def _container(self, container: Any, name: str, is_read: bool) -> None:
        if isinstance(container, tuple | frozenset):
            self._visit(container, name, is_read)
        elif len(container) > _MOST_ITEMS:
            self._found.is_complete = False
        else:
            self._visit(self._watch_contents(container, name, is_read), name, is_read)
        if not kinds.is_stock_class(type(container)):
            self._attributes(container)

    def _object(self, owner: Any, name: str, is_read: bool) -> None:
        self._attributes(owner)
        if hasattr(type(owner), "__slots__"):
            self._visit(self._watch_contents(owner, name, True), name, True)

    def _attributes(self, owner: Any) -> None:
        self._class(type(owner))
        namespace = getattr(owner, "__dict__", {})
        self._offer(owner, namespace, namespace)

    def _framework(self, owner: Any, name: str, is_read: bool) -> None:
        namespace = getattr(owner, "__dict__", {})
        is_stock = kinds.is_stock_class(type(owner))
        settings = _settings(owner, namespace, is_stock)
        self._found.add_attributes(owner, namespace, settings)
        skipped = set(map(id, [None, *_shallow(owner)]))
        self._todo += [
            (namespace[k], k, False) for k in settings if id(namespace[k]) not in skipped
        ]
        self._visit(_parts(owner), name, False)
        if isinstance(owner, Settings):
            # A number is kept in a variable, so that it matters only to code that names it.
            self._offer(owner.values, owner.values, owner.values)
        elif is_stock:
            rest = namespace.keys() - private.BOOKKEEPING
            self._offer(owner, namespace, [key for key in rest if key[0] != "_"])
        else:
            # PyTorch's own `training` follows `fit` and `predict`.
            ignored = () if backend.compiler.compiles else private.BOOKKEEPING
            self._offer(owner, namespace, namespace.keys() - ignored)
            self._class(type(owner))

    # Code

    def _function(self, function: types.FunctionType, name: str, is_read: bool) -> None:
        code, scope = function.__code__, function.__globals__
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        if kinds.is_stock(scope.get("__name__")):
            self._check_stock(f"{function.__module__}.{function.__name__}")
            # A decorator's closure holds the function that it wraps, beside its own tools.
            held = (value for cell in cells.values() for value in contents(cell))
            self._visit(
                [f for f in held if callable(f) and kinds.of(f) != Kind.OPAQUE], name, False
            )
            return
        read = names.read_by(code)
        self._name(read.attributes)
        self._offer(function, vars(function), vars(function))
        self._visit(self._watch_contents(function, function.__name__, True)[1:], name, True)
        for first, *rest in read.globals:
            if first in scope and _is_stock_module(scope[first]):
                self._found.add_attributes(scope, scope, [first])
                self._path(scope[first], rest)
            elif first in scope:
                self._read(scope, scope, first)
            else:
                self._visit([getattr(builtins, first, None)], first, True)
        for first, *rest in read.cells:
            for value in self._watch_contents(cells[first], first, True) if first in cells else ():
                if _is_stock_module(value):
                    self._path(value, rest)
                else:
                    self._visit([value], first, True)
        for module in read.imports:
            homes = module, module.partition(".")[0], f"{scope.get('__package__')}.{module}"
            self._visit([sys.modules.get(home.rstrip(".")) for home in homes], module, True)

    def _path(self, module: types.ModuleType, attributes: list[str]) -> None:
        """The whole path tells `np.random` from `keras.random` in code that uses both modules."""
        if attributes:
            self._check_stock(".".join([module.__name__, *attributes]))
        else:
            self._visit([module], module.__name__, True)

    def _wrapper(self, wrapper: Any, name: str, is_read: bool) -> None:
        self._check_stock(
            f"{getattr(wrapper, '__module__', '')}.{getattr(wrapper, '__name__', '')}"
        )
        self._visit([getattr(wrapper, link, None) for link in _LINKS], name, is_read)

    def _module(self, module: types.ModuleType, name: str, is_read: bool) -> None:
        if module is np:
            self._offer(np, {"random": np.random}, ["random"])
        elif _is_stock_module(module):
            self._check_stock(module.__name__)
        else:
            self._offer(module, vars(module), list(vars(module)))

    def _constructor(self, cls: type, name: str, is_read: bool) -> None:
        """A class that the code names, unlike that of an object, may make new objects."""
        self._check_stock(f"{cls.__module__}.{cls.__name__}")
        self._class(cls)
        if not issubclass(cls, keras.Layer):
            own = [vars(base) for base in cls.__mro__ if not kinds.is_stock_class(base)]
            self._visit([base.get(method) for base in own for method in _CONSTRUCTORS], name, True)

    def _class(self, cls: type) -> None:
        if cls in self._classes:
            return
        self._classes.add(cls)
        bases = kinds.stock_bases(cls)
        for base in (base for base in cls.__mro__ if not kinds.is_stock_class(base)):
            namespace = vars(base)
            self._offer(base, namespace, [name for name in namespace if name[:2] != "__"])
            for name in namespace.keys() - _NOT_IN_PASSES:
                if name.startswith("__"):
                    is_called = isinstance(namespace[name], types.FunctionType)
                else:
                    is_called = name != "_abc_impl" and any(name in vars(b) for b in bases)
                if is_called:
                    self._read(base, namespace, name)


def _is_stock_module(value: Any) -> bool:
    return isinstance(value, types.ModuleType) and kinds.is_stock(value.__name__)


def _is_data(owner: Any, name: str, value: Any) -> bool:
    """Whether code that works out the name of an attribute as it runs may mean this one."""
    if kinds.of(owner) is Kind.FRAMEWORK and kinds.is_stock_class(type(owner)):
        return False
    is_public = not name.startswith("_") and name not in private.BOOKKEEPING
    is_code = kinds.of(value) in (Kind.FUNCTION, Kind.WRAPPER, Kind.MODULE, Kind.CLASS)
    return is_public and not is_code and not isinstance(value, keras.callbacks.History)


def _settings(owner: Any, namespace: Mapping[str, Any], is_stock: bool) -> list[str]:
    """The attributes of a framework's object that the framework's own code may compute with."""

    def counts(name: str, value: Any, kind: Kind) -> bool:
        if kind is Kind.ARRAY:
            return is_stock
        if kind is not Kind.CONTAINER:
            return isinstance(value, _HELD) or (callable(value) and not isinstance(value, _IDLE))
        if name == "loss" or isinstance(owner, keras.Loss):
            return True
        # Private containers are Keras's accounts, and long ones are vocabularies, kept in tables.
        is_given = name[0] != "_" and len(value) <= _MOST_ITEMS and not isinstance(owner, Settings)
        return is_given and (is_stock or isinstance(value, tuple))

    return [
        name
        for name, value in namespace.items()
        if name not in _IGNORED
        and ((kind := kinds.of(value)) is Kind.FIXED or counts(name, value, kind))
    ]


def _shallow(owner: Any) -> list[Any]:
    """The settings whose own state does not matter, as long as they are not replaced."""
    if isinstance(owner, keras.Model):
        # A call that needs the optimizer has it among its roots, and `loss` leads to the losses.
        return [getattr(owner, "optimizer", None), private.compiled_loss(owner)]
    # A hook's function on the host runs as plain Python in each call, compiled or not.
    return [getattr(owner, "fn", None)] if getattr(owner, "uses_host", False) else []


def _parts(owner: Any) -> list[Any]:
    """What a framework's object uses, and keeps in its private containers."""
    if isinstance(owner, Settings):
        return list(filter(callable, owner.values.values()))
    if not isinstance(owner, keras.Layer):
        return []
    parts = [*private.sublayers(owner), *private.own_variables(owner)]
    for node in private.nodes(owner) if isinstance(owner, keras.Function) else ():
        parts += [node.operation, *keras.tree.flatten((node.arguments.args, node.arguments.kwargs))]
    return parts
