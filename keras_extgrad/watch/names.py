"""Finds in a function's bytecode the names that it reads.

A name that the code only writes to, as in `calls += 1` or `seen.append(x)`, is left out. Any other
use counts as a reading, which at worst has something watched in vain.
"""

import dis
import functools
import types
from typing import NamedTuple

# Stands among the attributes for those whose names the code works out as it runs.
ANY = "*"

_BY_STRING = {"getattr", "hasattr", "vars", "__dict__", "asdict", "astuple", "attrgetter"}
_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM")
_CONSTANTS = ("LOAD_CONST", "LOAD_SMALL_INT")


class Names(NamedTuple):
    """What a function reads, with the functions and comprehensions that it defines.

    Attributes:
        globals: Each global with the attributes that follow it, as in `("np", "random", "rand")`.
        cells: The same for the variables of enclosing functions.
        attributes: The attributes, of whatever object.
        imports: The modules that it imports.
    """

    globals: list[tuple[str, ...]]
    cells: list[tuple[str, ...]]
    attributes: set[str]
    imports: list[str]


class _Term(NamedTuple):
    """An instruction, with the attributes that are then looked up on its result."""

    instruction: dis.Instruction
    attributes: list[str]


@functools.lru_cache(maxsize=4096)
def read_by(code: types.CodeType) -> Names:
    names, terms = Names([], [], set(), []), _terms(code)
    for index, (instruction, attributes) in enumerate(terms):
        kind, path = instruction.opname, (instruction.argval, *attributes)
        if path[-1] == "append" and attributes:
            path = path[:-2]
        elif _is_target(terms[index : index + 4]):
            path = path[:-1]
        names.attributes.update(path[1:])
        if path and kind in ("LOAD_GLOBAL", "LOAD_NAME"):
            names.globals.append(path)
        elif path and kind.endswith("DEREF") and kind.startswith("LOAD"):
            names.cells.append(path)
        elif kind == "IMPORT_NAME":
            names.imports.append(instruction.argval)
    if _BY_STRING & {*code.co_names}:
        names.attributes.update([ANY], (c for c in code.co_consts if isinstance(c, str)))
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            inner = read_by(constant)
            names.globals.extend(inner.globals)
            names.cells.extend(inner.cells)
            names.attributes.update(inner.attributes)
            names.imports.extend(inner.imports)
    return names


def _terms(code: types.CodeType) -> list[_Term]:
    terms: list[_Term] = []
    for instruction in dis.get_instructions(code):
        if instruction.opname not in _ATTRIBUTES:
            terms += [] if instruction.opname == "EXTENDED_ARG" else [_Term(instruction, [])]
        elif instruction.is_jump_target:  # As in `(a if flag else b).weight`.
            terms.append(_Term(instruction, [instruction.argval]))
        else:
            terms[-1].attributes.append(instruction.argval)
    return terms


def _is_target(terms: list[_Term]) -> bool:
    """Whether the first term is the `a` of `a[key] = b`, `a[key] += b` or `a += 1`."""
    if len(terms) < 4 or not terms[1].instruction.opname.startswith("LOAD"):
        return False
    first, operand, operation, last = (term.instruction for term in terms)
    if operation.opname == "STORE_SUBSCR" or (operation.opname, operation.arg) == ("COPY", 2):
        return not isinstance(operand.argval, tuple)  # One instruction may load two variables.
    is_stored = last.opname.startswith("STORE") or (first.opname, last.opname) == ("COPY", "SWAP")
    return operand.opname in _CONSTANTS and operation.argrepr == "+=" and is_stored
