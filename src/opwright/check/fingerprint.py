"""A digest of one operator's own definition, by which a record knows that it is stale.

It covers the operator's code, reference, bound and cases, with the helpers and constants in its own package that these
reach, and a built-in operator's schedule and thresholds. It leaves out comments, docstrings, layout, other operators,
the shared argument rules, and the compiler with its general templates.
"""

import ast
import copy
import dataclasses
import hashlib
import inspect
import re
from collections.abc import Iterator, Mapping
from functools import cache, partial
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

from opwright.ir import DType
from opwright.ops.definition import Accuracy, Array, Definition, Operator
from opwright.quant.formats import Format
from opwright.runtime.compiled import Compiled

#: Of these modules' functions only the closures count.
_SHARED = ("opwright.ops.definition", "opwright.ops.helpers.rules", "opwright.kernels.core.formula")
#: Packages and modules outside `ops` that hold parts of particular operators.
_SCHEDULES = (
    "opwright.schedules",
    *(f"opwright.kernels.{name}" for name in ("tuning", "conv", "sort", "reduce.scan_blocked", "recurrence.dispatch")),
)


def fingerprint(operator: Operator[..., Any]) -> str:
    walk = _Walk(operator._function.__module__.rpartition(".")[0] or operator._function.__module__)
    text = " ".join(walk.words((operator._function, operator.definition)))
    return hashlib.sha256(text.encode()).hexdigest()[:10]


class _Walk:
    def __init__(self, package: str) -> None:
        self._packages = (package, *_SCHEDULES, *_SHARED) if package == "opwright.ops" else (package,)
        self._seen: set[FunctionType] = set()

    def words(self, item: Any) -> Iterator[str]:
        if isinstance(item, float):
            yield f"{item:.10g}"  # a constant that is computed may differ in its last bits between machines
        elif isinstance(item, type(None) | int | str | bytes | range | slice | DType | Format):
            yield repr(item)
        elif isinstance(item, np.ndarray | np.generic):
            yield from self.words(item.tolist())
        elif item is Array:  # a variable's annotation, whose name depends on NumPy's version
            yield "NDArray"
        elif isinstance(item, FunctionType):
            yield from self._function(item)
        elif (parts := self._parts(item)) is not None:
            yield "("
            for part in parts:
                yield from self.words(part)
            yield ")"
        else:
            yield getattr(item, "__name__", type(item).__name__)

    def _parts(self, item: Any) -> Any:
        if isinstance(item, tuple | list):
            return item
        if isinstance(item, Mapping):
            return item.items()
        if isinstance(item, set | frozenset):
            return sorted(item, key=repr)
        if isinstance(item, partial):
            return item.func, item.args, item.keywords
        if isinstance(item, np.vectorize):
            return (item.pyfunc,)
        if isinstance(item, type) and _within(item.__module__, _SCHEDULES):
            return [part for name, part in vars(item).items() if name[:2] != "__" and isinstance(part, FunctionType)]
        if isinstance(item, Compiled) and not isinstance(item, Operator):
            return (item._function,)
        if dataclasses.is_dataclass(item) and not isinstance(item, type):
            prose = "text" if isinstance(item, Accuracy) else "ggml" if isinstance(item, Definition) else ""
            fields = [(x, getattr(item, x.name)) for x in dataclasses.fields(item) if x.name != prose]
            return [(field.name, value) for field, value in fields if value is not field.default]
        return None

    def _function(self, function: FunctionType) -> Iterator[str]:
        module = function.__module__ or ""
        yield function.__name__
        if function in self._seen or not _within(module, self._packages):
            return
        self._seen.add(function)
        yield from self.words([cell.cell_contents for cell in function.__closure__ or ()])
        if module in _SHARED:
            return
        yield from self.words((function.__defaults__, function.__kwdefaults__))
        for text, names, attributes in map(_text_and_names, _nodes(function)):
            yield text
            yield from self.words([function.__globals__[name] for name in names if name in function.__globals__])
            for name, attribute in attributes:  # such as `tuning.SCAN_COLUMN_BLOCK`
                owner = function.__globals__.get(name)
                if isinstance(owner, ModuleType) and _within(owner.__name__, _SCHEDULES):
                    yield from self.words(getattr(owner, attribute, None))


def _within(module: str, packages: tuple[str, ...]) -> bool:
    return any(f"{module}.".startswith(f"{package}.") for package in packages)


def _nodes(function: FunctionType) -> list[ast.AST]:
    """Its syntax tree. A lambda comes with any others that start on its line."""
    file = inspect.getsourcefile(function)
    found = _functions_in(Path(file).read_text(encoding="utf-8")) if file else {}
    return found.get((function.__code__.co_firstlineno, function.__code__.co_name), [])


@cache
def _functions_in(source: str) -> dict[tuple[int, str], list[ast.AST]]:
    found: dict[tuple[int, str], list[ast.AST]] = {}
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Lambda):
            found.setdefault((node.lineno, "<lambda>"), []).append(node)
        elif isinstance(node, ast.FunctionDef):
            first = min([node.lineno, *(part.lineno for part in node.decorator_list)])
            found.setdefault((first, node.name), []).append(node)
    return found


@cache
def _text_and_names(node: ast.AST) -> tuple[str, list[str], list[tuple[str, str]]]:
    """Its text, the names that it uses, and each `name.attribute`."""
    if isinstance(node, ast.FunctionDef):
        node = _Bare().visit(copy.deepcopy(node))
    text = re.sub(r"[\s'\"]", "", ast.unparse(node))  # which is all that differs between Python's versions
    names = {x.id for x in ast.walk(node) if isinstance(x, ast.Name)}
    dotted = (x for x in ast.walk(node) if isinstance(x, ast.Attribute))
    return text, sorted(names), sorted({(x.value.id, x.attr) for x in dotted if isinstance(x.value, ast.Name)})


class _Bare(ast.NodeTransformer):
    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        node.body = node.body[ast.get_docstring(node) is not None :] or [ast.Pass()]
        node.returns, node.decorator_list = None, [] if node.col_offset == 0 else node.decorator_list
        return self.generic_visit(node)

    def visit_arg(self, node: ast.arg) -> ast.AST:
        node.annotation = None
        return node
