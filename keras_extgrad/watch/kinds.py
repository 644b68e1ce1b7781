"""Sorts classes and modules by how their state can be watched."""

import argparse
import collections
import enum
import functools
import logging
import numbers
import re
import sys
import types
from typing import Any

import keras
import numpy as np

from keras_extgrad.values import structure

PLAIN = (numbers.Number, str, bytes, np.generic, type(None))
CONTAINERS = (list, tuple, dict, set, frozenset, collections.deque, types.MappingProxyType)

# The packages that keep their state in variables, which a compiled function reads as it runs.
_COMPILABLE = {"keras", "keras_extgrad", "keras_hub", "tensorflow", "jax", "jaxlib"}
_STOCK = {*_COMPILABLE, "ml_dtypes", "numpy", "optree", "torch", *sys.stdlib_module_names}
# Random generators, clocks, and the world outside the process.
_CHANGING = re.compile(
    r"(_?random|numpy\.random|secrets|uuid|time|_?datetime|os|posix|nt|_?io|pathlib|subprocess"
    r"|_?socket|numpy\.(load|loadtxt|fromfile)|builtins\.(input|eval|exec|globals)"
    r"|torch\.(rand\w*|normal|bernoulli|multinomial))(\.|$)"
)
_FIXED = (*PLAIN, enum.Enum, range, slice, type(...), np.dtype, re.Pattern, logging.Logger)
_WRAPPERS = (
    *(types.MethodType, types.BuiltinFunctionType, staticmethod, classmethod, property),
    *(functools.partial, functools.partialmethod, functools.cached_property, np.ufunc),
    *(types.MemberDescriptorType, types.GetSetDescriptorType, types.MethodDescriptorType),
)
# Base classes that add no state which their subclass's own code does not name.
_NEUTRAL = (object, types.SimpleNamespace, argparse.Namespace, keras.callbacks.Callback)


class Kind(enum.Enum):
    FIXED = "it never changes, or a compiled function follows it"
    ARRAY = "a NumPy array"
    CONTAINER = "a list, a dict or their like"
    FUNCTION = "a function written in Python"
    WRAPPER = "a method, a partial or their like, which leads to other values"
    MODULE = "a module"
    CLASS = "a class"
    FRAMEWORK = "a layer, a loss or another object whose attributes a framework reads"
    OBJECT = "an object whose attributes only the user's code reads"
    OPAQUE = "its state cannot be seen"


def is_stock(module: Any) -> bool:
    """Whether the module of this name belongs to a framework or to the standard library."""
    return str(module).partition(".")[0] in _STOCK


def is_stock_class(cls: type) -> bool:
    """A class that was made by a call, such as `make_dataclass`, has the module that made it."""
    if cls.__module__ in ("abc", "types"):
        return hasattr(sys.modules[cls.__module__], cls.__name__)
    return is_stock(cls.__module__)


def is_changing(name: str) -> bool:
    """Whether the module or function of this dotted name may give something new in each call."""
    return bool(_CHANGING.match(name))


@functools.lru_cache(maxsize=1024)
def stock_bases(cls: type) -> list[type]:
    """The classes that `cls` is or inherits from, whose code is a framework's and holds state."""
    return [
        base
        for base in cls.__mro__
        if is_stock_class(base)
        and base.__module__ not in ("abc", "collections.abc", "typing")
        and not any(base in neutral.__mro__ for neutral in _NEUTRAL)
    ]


_kinds: dict[type, Kind] = {}


def of(value: Any) -> Kind:
    cls = type(value)
    if cls not in _kinds:
        _kinds[cls] = _kind(value)
    return _kinds[cls]


def _kind(value: Any) -> Kind:
    for classes, kind in (
        (_FIXED, Kind.FIXED),
        (np.ndarray, Kind.ARRAY),
        (CONTAINERS, Kind.CONTAINER),
        (types.FunctionType, Kind.FUNCTION),
        (_WRAPPERS, Kind.WRAPPER),
        (types.ModuleType, Kind.MODULE),
        (type, Kind.CLASS),
    ):
        if isinstance(value, classes):
            return kind
    cls: Any = type(value)
    if structure.is_tensor(value) or cls is object:
        return Kind.FIXED
    homes = {base.__module__.partition(".")[0] for base in stock_bases(cls)}
    if homes & _COMPILABLE:
        return Kind.FRAMEWORK
    if homes:
        return Kind.WRAPPER if hasattr(value, "__wrapped__") else Kind.OPAQUE
    is_python = hasattr(value, "__dict__") or hasattr(value, "__slots__")
    return Kind.OBJECT if is_python else Kind.OPAQUE
