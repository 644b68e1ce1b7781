"""The values that some places held at one time, and whether they still do."""

import collections
import operator
import types
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from keras_extgrad.watch import kinds

# The `id` of an owner, and the name of its attribute, or `None` for its contents.
Place = tuple[int, str | None]


class Snapshot:
    """It holds each owner, so that no other object can take over its `id`.

    Attributes:
        roots: The objects from which all the rest was reached.
        values: What each place held.
        read: The places that the user's code names. Only a framework can read the others.
        is_complete: False if the code reads something whose changes cannot be seen.
        opaque: The objects of that kind.
    """

    def __init__(self, roots: list[Any]) -> None:
        self.roots, self.is_complete = roots, True
        self.values: dict[Place, Any] = {}
        self.read: set[Place] = set()
        self.opaque: list[Any] = []
        self._owners: dict[int, Any] = {}
        self._contents: dict[int, tuple[Any, str]] = {}
        # Parallel lists, which `is_current` runs through without a loop in Python.
        self._sized: tuple[list[Mapping[str, Any]], list[int]] = [], []
        self._items: tuple[list[Mapping[str, Any]], list[str], list[Any]] = [], [], []

    def add_attributes(self, owner: Any, namespace: Mapping[str, Any], names: list[str]) -> None:
        """Watches these entries of `namespace`, and its size, which tells of a new one."""
        if (key := id(owner)) not in self._owners:
            self._owners[key] = owner
            self._sized[0].append(namespace)
            self._sized[1].append(len(namespace))
        values = [namespace[name] for name in names]
        self.values.update(zip([(key, name) for name in names], values, strict=True))
        self._items[0].extend([namespace] * len(names))
        self._items[1].extend(names)
        self._items[2].extend(values)

    def add_contents(self, owner: Any, name: str) -> tuple[Any, ...]:
        """Watches what is in a container, array, cell or function that goes by `name`."""
        self._contents[id(owner)] = owner, name
        return self.values.setdefault((id(owner), None), contents(owner))

    def has_roots(self, roots: list[Any]) -> bool:
        return len(roots) == len(self.roots) and all(map(operator.is_, roots, self.roots))

    def is_current(self) -> bool:
        """A quick check. It is also false after some harmless changes, such as to equal values."""
        namespaces, names, values = self._items
        try:
            return (
                list(map(len, self._sized[0])) == self._sized[1]
                and all(map(operator.is_, map(operator.getitem, namespaces, names), values))
                and all(
                    same(contents(owner), self.values[key, None])
                    for key, (owner, _) in self._contents.items()
                )
            )
        except KeyError:
            return False

    def changes(self, later: "Snapshot") -> Iterator[Place]:
        """An owner that only one of the two has is left out: some change has led to it."""
        for place in () if later is self else self.values | later.values:
            if not same(self.values.get(place), later.values.get(place)):
                sides = (s._contents if place[1] is None else s._owners for s in (self, later))
                if all(place[0] in owners for owners in sides):
                    yield place

    def put_back(self, place: Place) -> None:
        """Gives an attribute, a container, an array or a cell its old value, if it had one."""
        if place not in self.values:
            return
        (key, name), old = place, self.values[place]
        owner = self._contents[key][0] if name is None else self._owners[key]
        if isinstance(owner, type) and name is not None:
            setattr(owner, name, old)
        elif name is not None:
            (owner if isinstance(owner, dict) else vars(owner))[name] = old
        elif isinstance(owner, np.ndarray):
            owner[...] = np.frombuffer(old[2], old[1]).reshape(old[0])
        elif isinstance(owner, dict):
            owner.clear()
            owner.update(zip(old[: len(old) // 2], old[len(old) // 2 :], strict=True))
        elif isinstance(owner, list | collections.deque):
            owner.clear()
            owner.extend(old)
        elif isinstance(owner, types.CellType) and old:
            owner.cell_contents = old[0]

    def describe(self, place: Place) -> str:
        key, name = place
        if name is None:
            return f"`{self._contents[key][1]}`"
        owner = getattr(self._owners[key], "name", None)
        return f"`{name.lstrip('_')}` of '{owner}'" if isinstance(owner, str) else f"`{name}`"


def same(a: Any, b: Any) -> bool:
    if a is b or type(a) is not type(b):
        return a is b
    if isinstance(a, tuple):
        return len(a) == len(b) and (all(map(operator.is_, a, b)) or all(map(same, a, b)))
    return isinstance(a, kinds.PLAIN) and bool(a == b)


def contents(owner: Any) -> tuple[Any, ...]:
    if isinstance(owner, np.ndarray):
        return owner.shape, owner.dtype.str, owner.tobytes()
    if isinstance(owner, dict | types.MappingProxyType):
        return *owner, *owner.values()
    if isinstance(owner, kinds.CONTAINERS):
        return tuple(owner)
    if isinstance(owner, types.FunctionType):
        return owner.__code__, *(owner.__defaults__ or ()), *(owner.__kwdefaults__ or {}).values()
    if isinstance(owner, types.CellType):
        return () if owner == types.CellType() else (owner.cell_contents,)
    members = [member for cls in type(owner).__mro__ for member in vars(cls).items()]
    slots = [name for name, member in members if isinstance(member, types.MemberDescriptorType)]
    return tuple(getattr(owner, name, None) for name in slots)
