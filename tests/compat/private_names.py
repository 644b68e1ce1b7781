"""Finds the uses of a framework's private names in Python source.

Source does not say what type an object has. So a name with a leading underscore counts as a
framework's unless the package defines it. A name that both define, such as `_losses`, counts as the
package's only on `self`, in a class that has no such attribute from a framework.
"""

import ast
import re

FRAMEWORKS = {"jax", "jaxlib", "keras", "tensorflow", "torch"}
_PRIVATE_MODULE = re.compile(
    r"keras\.src\b|tensorflow\.(python|compiler|core|__internal__)\b|.*\._[A-Za-z]"
)
_OF_PYTHON = {"_abc_impl", "_asdict", "_fields", "_make", "_replace"}
_TAKING_NAMES = {"attrgetter", "delattr", "getattr", "hasattr", "methodcaller", "setattr"}
_TAKING_NAMES |= {"__getattribute__", "__setattr__"}


def is_private(name):
    return isinstance(name, str) and bool(re.fullmatch(r"_[A-Za-z]\w*|__internal__", name))


def _is_self(node):
    is_super = isinstance(node, ast.Call) and getattr(node.func, "id", None) == "super"
    return is_super or getattr(node, "id", None) in ("self", "cls")


def _is_attribute_table(node):
    is_vars = isinstance(node, ast.Call) and getattr(node.func, "id", None) == "vars"
    return is_vars or getattr(node, "attr", None) == "__dict__"


def _owner_of_table(node):
    return node.value if isinstance(node, ast.Attribute) else next(iter(node.args), None)


def _uses(tree):
    """Each attribute that is named: its line, its name, its owner, and whether it is assigned."""
    constants = {
        target.id: node.value.value
        for node in ast.walk(tree)
        if isinstance(node, ast.Assign) and isinstance(node.value, ast.Constant)
        for target in node.targets
        if isinstance(target, ast.Name)
    }

    def texts(node):
        if isinstance(node, ast.Dict):
            return [text for key in node.keys for text in texts(key)]
        value = node.value if isinstance(node, ast.Constant) else None
        value = constants.get(node.id) if isinstance(node, ast.Name) else value
        return value.split(".") if isinstance(value, str) else []

    for node in ast.walk(tree):
        names, owner, assigns = [], None, False
        if isinstance(node, ast.Attribute):
            names, owner = [node.attr], node.value
            assigns = isinstance(node.ctx, ast.Store) and _is_self(owner)
        elif isinstance(node, ast.Subscript) and _is_attribute_table(node.value):
            names, owner = texts(node.slice), _owner_of_table(node.value)
            assigns = isinstance(node.ctx, ast.Store)
        elif isinstance(node, ast.Compare) and _is_attribute_table(node.comparators[0]):
            names, owner = texts(node.left), _owner_of_table(node.comparators[0])
        elif isinstance(node, ast.Call):
            function = getattr(node.func, "id", None) or getattr(node.func, "attr", None)
            owner = next(iter(node.args), None)
            for keyword in node.keywords:
                names += [keyword.arg] if keyword.arg else texts(keyword.value)
            if _is_attribute_table(getattr(node.func, "value", None)):
                names += texts(node.args[0]) if node.args else []
                owner = _owner_of_table(node.func.value)
                assigns = function in ("setdefault", "update")
            elif function in _TAKING_NAMES:
                names += [text for argument in node.args[:2] for text in texts(argument)]
        yield from ((node.lineno, name, owner, assigns) for name in names if is_private(name))


def _members(kind):
    """The line and the name of each private method and class attribute."""
    for statement in kind.body:
        targets = getattr(statement, "targets", [getattr(statement, "target", None)])
        parts = (part for target in filter(None, targets) for part in ast.walk(target))
        names = [getattr(statement, "name", None), *(getattr(part, "id", None) for part in parts)]
        yield from ((statement.lineno, name) for name in names if is_private(name))


def _classes(tree):
    return [node for node in ast.walk(tree) if isinstance(node, ast.ClassDef)]


def _last_name(node):
    return ast.unparse(node).partition("[")[0].rpartition(".")[2]


def _imports(tree):
    """For each import from a framework: its line, the full name, and the name that it binds."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom) and not getattr(node, "level", 0):
            for alias in node.names:
                path = ".".join(filter(None, [getattr(node, "module", None), alias.name]))
                yield node.lineno, path, alias.asname or alias.name.partition(".")[0]
        elif isinstance(node, ast.Call) and _last_name(node.func) == "import_module":
            yield node.lineno, str(getattr(node.args[0], "value", "")), None


class Checker:
    """Knows the private names of one package.

    Args:
        sources: The text of each of the package's modules.
        attributes: For the name of each of some classes of the frameworks, the private attributes
            of an object of it.
    """

    def __init__(self, sources, attributes):
        trees = list(map(ast.parse, sources))
        self._attributes = attributes
        # The package subclasses callbacks, but is given none whose `_model` it could read.
        self._theirs = set().union(*(attributes[kind] for kind in attributes if kind != "Callback"))
        self._own, self._bases = set(_OF_PYTHON), {}
        for tree in trees:
            self._own.update(name for _, name, _, assigns in _uses(tree) if assigns)
            for kind in _classes(tree):
                self._own.update(name for _, name in _members(kind))
                self._bases.setdefault(kind.name, set()).update(map(_last_name, kind.bases))

    def _inherited(self, kind):
        """The private attributes that a class has from a framework."""
        seen, waiting = set(), list(map(_last_name, kind.bases))
        while waiting:
            if (name := waiting.pop()) not in seen:
                seen.add(name)
                waiting += self._bases.get(name, ())
        return set().union(*(self._attributes.get(name, ()) for name in seen))

    def offences(self, source):
        """The line and the name of each private name of a framework that `source` uses."""
        tree = ast.parse(source)
        imports = [item for item in _imports(tree) if item[1].partition(".")[0] in FRAMEWORKS]
        found = {(line, path) for line, path, _ in imports if _PRIVATE_MODULE.match(path)}
        paths = {
            bound: bound if path.startswith(f"{bound}.") else path for _, path, bound in imports
        }
        for node in ast.walk(tree):
            module = isinstance(node, ast.Attribute) and paths.get(getattr(node.value, "id", None))
            if module and _PRIVATE_MODULE.match(f"{module}.{node.attr}"):
                found.add((node.lineno, node.attr))
        for line, name, owner, _ in _uses(tree):
            root = re.match(r"\w*", ast.unparse(owner) if owner else "")[0]
            is_shared = name in self._theirs and not _is_self(owner)
            is_own = name.startswith("_extgrad") or (name in self._own and not is_shared)
            if not is_own or (root in paths and isinstance(owner, ast.Name | ast.Attribute)):
                found.add((line, name))
        for kind in _classes(tree):
            on_self = [(line, name) for line, name, owner, _ in _uses(kind) if _is_self(owner)]
            inherited = self._inherited(kind)
            found.update(pair for pair in (*on_self, *_members(kind)) if pair[1] in inherited)
        return sorted(found)
