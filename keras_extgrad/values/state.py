"""Holds back assignments to variables, so that a step can apply them once, or not at all."""

import collections
from collections.abc import Iterable

import keras

from keras_extgrad.compat import keras as private
from keras_extgrad.values.types import Tensor

# From the `id` of a variable to the variable and its new value.
Updates = dict[int, tuple[keras.Variable, Tensor]]

Values = list[tuple[keras.Variable, Tensor]]


def current(variable: keras.Variable) -> Tensor:
    """The value that `variable` has in the scope in progress, without autocasting."""
    scope = private.stateless_scope()
    value = None if scope is None else scope.get_current_value(variable)
    return private.stored_value(variable) if value is None else value


def by_path(variables: Iterable[keras.Variable]) -> dict[str, keras.Variable]:
    """Each variable under its path, with a number behind one that is taken."""
    found, seen = {}, collections.Counter[str]()
    for variable in variables:
        count = seen[variable.path]
        found[f"{variable.path}_{count}" if count else variable.path] = variable
        seen[variable.path] += 1
    return found


def commit(updates: Updates) -> None:
    for variable, value in updates.values():
        variable.assign(value)


class Scope(keras.StatelessScope):
    """Overrides the values of some variables, and collects assignments and added losses.

    Unlike its base class it nests: other variables read as they do where the scope was made.
    """

    def __init__(self, values: Iterable[tuple[keras.Variable, Tensor]] = ()) -> None:
        super().__init__(collect_losses=True)
        self.parent = private.stateless_scope()
        self.state_mapping = {id(variable): value for variable, value in values}
        self.updates: Updates = {}

    def get_current_value(self, variable: keras.Variable) -> Tensor:
        value = self.state_mapping.get(id(variable))
        if value is None and self.parent is not None:
            value = self.parent.get_current_value(variable)
        return private.stored_value(variable) if value is None else value

    def add_update(self, update: tuple[keras.Variable, Tensor]) -> None:
        super().add_update(update)
        self.updates[id(update[0])] = update

    def decides(self, variable: keras.Variable) -> bool:
        """Whether the value of `variable` comes from this scope, and not from one around it."""
        return id(variable) in self.state_mapping


class Tracking(Scope):
    """Notes each variable that is read or assigned."""

    def __init__(self) -> None:
        super().__init__()
        self.used: dict[int, keras.Variable] = {}

    def get_current_value(self, variable: keras.Variable) -> Tensor:
        self.used[id(variable)] = variable
        return super().get_current_value(variable)

    def add_update(self, update: tuple[keras.Variable, Tensor]) -> None:
        self.used[id(update[0])] = update[0]
        super().add_update(update)


class Rewound(Scope):
    """Gives some variables values that they had earlier. An assignment goes through."""

    def add_update(self, update: tuple[keras.Variable, Tensor]) -> None:
        variable, value = update
        self.state_mapping.pop(id(variable), None)
        with private.in_scope(self.parent):
            variable.assign(value)
