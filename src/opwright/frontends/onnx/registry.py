"""The table of translations from ONNX's operators to opwright's."""

import pkgutil
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from typing import Any, TypeVar

import onnx

_F = TypeVar("_F", bound=Callable[..., Any])
#: The opsets of the default domain that the translations are written for.
OLDEST_OPSET = 7
NEWEST_OPSET = 29


@dataclass(frozen=True)
class Translation:
    function: Callable[..., Any]
    since: int = 1
    until: int | None = None
    eager: bool = False
    random: bool = False
    keeps_type: bool = False


#: By domain and op type.
TRANSLATIONS: dict[tuple[str, str], list[Translation]] = defaultdict(list)
#: Shape arithmetic, by op type.
FOLDS: dict[str, Callable[..., Any]] = {}


def translates(
    *op_types: str,
    domain: str = "",
    since: int = 1,
    until: int | None = None,
    eager: bool = False,
    random: bool = False,
    keeps_type: bool = False,
) -> Callable[[_F], _F]:
    """Register a function of a `Node` for these operators, in the opsets from `since` to `until`, inclusive.

    It returns an output, or a tuple of them. Each is a tensor, a NumPy array, a `Value`, a list for a sequence, or
    None. `NotImplemented` asks for the function body in the operator's schema.

    - `eager`: it runs on every call, between segments, on tensors that have values.
    - `random`: it calls `Node.seed`, so its result is no constant even if its inputs are.
    - `keeps_type`: it only moves the elements of its first input, so codes keep their element type.
    """

    def register(function: _F) -> _F:
        for op_type in op_types:
            TRANSLATIONS[domain, op_type].append(Translation(function, since, until, eager, random, keeps_type))
        return function

    return register


def folds(*op_types: str) -> Callable[[_F], _F]:
    """Register an operator's form for small values on the host. It may return `NotImplemented`."""

    def register(function: _F) -> _F:
        FOLDS.update(dict.fromkeys(op_types, function))
        return function

    return register


@cache
def load_translations() -> None:
    package = import_module("opwright.frontends.onnx.operators")
    for module in pkgutil.iter_modules(package.__path__):
        import_module(f"{package.__name__}.{module.name}")


def find(domain: str, op_type: str, opset: int) -> Translation | None:
    load_translations()
    if not domain and not _means_the_same(op_type, opset, min(max(opset, OLDEST_OPSET), NEWEST_OPSET)):
        return None
    found = TRANSLATIONS.get((domain, op_type), ())
    return next((each for each in found if each.since <= opset <= (each.until or opset)), None)


def _means_the_same(op_type: str, opset: int, other: int) -> bool:
    """Whether an operator of the default domain is known not to change between two opsets."""
    if opset == other:
        return True
    schemas = [schema_of("", op_type, each) for each in (opset, other)]
    is_known = opset <= onnx.defs.onnx_opset_version() and None not in schemas
    return is_known and schemas[0].since_version == schemas[1].since_version


@cache
def schema_of(domain: str, op_type: str, opset: int) -> Any:
    """None for an operator that onnx does not define."""
    try:
        return onnx.defs.get_schema(op_type, min(max(opset, 0), 2**31 - 1), domain)
    except onnx.defs.SchemaError:
        return None


@cache
def required_attributes(domain: str, op_type: str, opset: int) -> list[str]:
    schema = schema_of(domain, op_type, opset)
    return [name for name, each in schema.attributes.items() if each.required] if schema else []


def has_body(domain: str, op_type: str, opset: int) -> bool:
    """Whether the standard defines it by other operators."""
    schema = schema_of(domain, op_type, opset)
    is_known = schema is not None and (bool(domain) or opset <= onnx.defs.onnx_opset_version())
    return is_known and bool(schema.has_function or schema.has_context_dependent_function)
