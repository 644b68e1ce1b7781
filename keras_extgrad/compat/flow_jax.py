"""Reports the equations that JAX has traced so far. `privacy/flow/tracker.py` has the interface."""

import contextlib
import weakref
from collections.abc import Callable
from typing import Any

import jax
import keras
from jax.extend import core

from keras_extgrad.compat import keras as private

_CALLS = {"jit": "jaxpr", "pjit": "jaxpr", "custom_jvp_call": "call_jaxpr"}
_MOVES = {"convert_element_type", "copy", "stop_gradient", "sharding_constraint"}
_ENTRYWISE = {
    *("abs", "add", "and", "ceil", "clamp", "cos", "eq", "erf", "exp", "expm1", "floor"),
    *("ge", "gt", "integer_pow", "is_finite", "le", "log", "log1p", "logistic", "lt", "max", "min"),
    *("ne", "neg", "not", "or", "pow", "rem", "round", "rsqrt", "select_n", "sign", "sin", "sqrt"),
    *("square", "sub", "tanh"),
}
_REDUCTIONS = {"argmax", "argmin", *(f"reduce_{how}" for how in ("max", "min", "prod", "sum"))}


class Reader:
    needs_trace = True

    def __init__(self, tracker: Any) -> None:
        self._tracker, self._trace = tracker, core.find_top_trace(())
        self._equations = getattr(getattr(self._trace, "frame", None), "tracing_eqns", None)
        self._seen = len(self._equations or ())

    def reading(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def is_in_step(self) -> bool:
        return self._equations is not None and core.find_top_trace(()) is self._trace

    def catch_up(self) -> None:
        new = (self._equations or [])[self._seen :]
        self._seen += len(new)
        for entry in new:
            # An equation that nothing uses may be gone.
            if (equation := entry() if isinstance(entry, weakref.ref) else entry) is not None:
                atoms = [getattr(given, "val", given) for given in equation.invars]
                self._read(equation, list(map(_value, atoms)), _value)

    def value(self, tensor: Any) -> Any:
        return _value(getattr(tensor, "val", None) if isinstance(tensor, jax.core.Tracer) else None)

    def copy(self, tensor: Any) -> Any:
        return jax.lax.copy_p.bind(tensor)

    def values_of(self, variable: keras.Variable) -> list[Any]:
        scope = private.stateless_scope()
        return [] if scope is None else [self.value(scope.get_current_value(variable))]

    def assigned(self, but: list[keras.Variable]) -> list[Any]:
        scope, skipped = private.stateless_scope(), set(map(id, but))
        values = {} if scope is None else scope.state_mapping
        return [self.value(value) for key, value in values.items() if key not in skipped]

    def _read(self, equation: Any, operands: list[Any], value: Callable[[Any], Any]) -> None:
        if not self._tracker.follows(operands):
            return
        name, results = equation.primitive.name, list(map(value, equation.outvars))
        if name not in _CALLS:
            kind = _kind(name, equation.params, operands[0][2], results[0][2] if results else None)
            self._tracker.report(name, kind, operands, results, escapes=_calls_host(equation))
            return
        # Each call of a function has the same variables, but values of its own.
        jaxpr, call = equation.params[_CALLS[name]].jaxpr, object()
        given = dict(zip(jaxpr.invars, operands, strict=True))

        def inner(atom: Any) -> Any:
            return (
                given[atom] if isinstance(atom, core.Var) and atom in given else _value(atom, call)
            )

        for one in jaxpr.eqns:
            self._read(one, list(map(inner, one.invars)), inner)
        for found, result in zip(map(inner, jaxpr.outvars), results, strict=True):
            if label := self._tracker.label(found):
                self._tracker.mark(result, label)


def _value(atom: Any, call: object = None) -> Any:
    if not isinstance(atom, core.Var):
        return None, None, None
    return (call, atom), None, getattr(atom.aval, "shape", None)


def _kind(name: str, params: dict[str, Any], before: Any, after: Any) -> str:
    has_all_rows = bool(before and after and before[0] == after[0])
    if name in _ENTRYWISE:
        return "entrywise"
    if name in ("div", "mul"):
        return "divide" if name == "div" else "multiply"
    if name == "concatenate":
        return "within" if params["dimension"] else "join"
    if name == "stack":
        return "within" if params["axis"] else "other"
    if name == "squeeze" or (name == "reshape" and params["dimensions"] is None):
        return "reshape"
    if (
        name in _MOVES
        or (name in ("slice", "dynamic_slice") and has_all_rows)
        or (name == "broadcast_in_dim" and has_all_rows and params["broadcast_dimensions"][0] == 0)
        or (name == "transpose" and params["permutation"][0] == 0)
        or (name == "split" and params["axis"] != 0)
        or (name == "rev" and 0 not in params["dimensions"])
    ):
        return "move"
    return "within" if name in _REDUCTIONS and 0 not in params["axes"] else "other"


def _calls_host(equation: Any) -> bool:
    name = equation.primitive.name
    if inner := list(core.jaxprs_in_params(equation.params)):
        return any(_calls_host(one) for jaxpr in inner for one in jaxpr.eqns)
    return "callback" in name or (bool(equation.effects) and name != "debug_print")
