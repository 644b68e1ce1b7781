"""Every private JAX name that the package relies on.

`tests/compat/test_jax.py` uses each on the installed JAX.
"""

from types import CodeType
from typing import Any

import jax
from jax._src import core
from jax._src.interpreters import ad, batching, partial_eval
from jax.extend.core import primitives

from keras_extgrad.compat import code

# The code that is running while `jax.checkpoint` or a custom derivative calls its function.
replacers: frozenset[CodeType] = code.inside(jax.checkpoint) | code.of(
    jax.custom_jvp.__call__, jax.custom_vjp.__call__
)

_UNCOMPILED = (
    *(core.EvalTrace, batching.BatchTrace),
    *(partial_eval.JaxprTrace, ad.JVPTrace, ad.LinearizeTrace),
)


def is_compiling(trace: Any) -> bool:
    """False for the trace of eager code, and for those of `vmap` and of derivatives."""
    return type(trace) not in _UNCOMPILED


def backward_pass(jaxpr: Any, constants: list[Any], unknowns: list[Any], seeds: list[Any]) -> Any:
    """Transposes a linear jaxpr, whose inputs are the `UndefinedPrimal`s in `unknowns`."""
    return ad.backward_pass(jaxpr, True, constants, unknowns, seeds)


def type_of_one_step(length: int, stacked: Any) -> Any:
    """The type of one step's part of an output of `scan`. Only JAX 0.10 needs this."""
    return core.mapped_leading_aval(length, stacked)


def faulty_scan_places() -> list[tuple[dict[Any, Any], Any]]:
    """Where JAX keeps the transpose of `scan`, unless it is 0.11 or newer, which is right."""
    return [(ad.fancy_transposes, primitives.scan_p)] if jax.__version_info__ < (0, 11) else []
