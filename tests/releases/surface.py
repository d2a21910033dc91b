"""The public interface of the opwright that is imported, as plain data, and what one lacks of an earlier one."""

import dataclasses
import dis
import inspect
from argparse import SUPPRESS, ArgumentParser
from importlib import import_module
from types import GenericAlias

import opwright as ow
from opwright import cli

MODULES = ("opwright", "opwright.lang", "opwright.lang.math", "opwright.models", "opwright.check", "opwright.onnx")
MODULES += ("opwright.server", "opwright.ray")
#: Of these classes only the members that docs/architecture.md lists are public.
PARTLY_PUBLIC = {
    "Device": ("name", "backend", "description", "driver", "kind", "memory_bytes"),
    "DType": ("name", "itemsize"),
}
#: Users call these classes. They get the instances of all others from a function.
CONSTRUCTED = ("Accuracy", "State", "Variable", "Embedding", "Generation", "Segment", "Report", "Limits")
_NOT_BEHAVIOUR = ("__init__", "__post_init__", "__setattr__", "__delattr__", "__getnewargs__")
_POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")


def describe():
    """Each public name, with a function's parameters, a flag's settings, or None for any other value."""
    found = {}
    for path in MODULES:
        module = ow.lang.math if path == "opwright.lang.math" else import_module(path)
        for name in module.__all__:
            found |= _named(f"{path}.{name}", getattr(module, name))
    compiled = ow.compile(ow.negative)
    explanation = compiled.explain(ow.ones(4, device="cpu"))
    for result in (compiled, explanation, explanation.kernels[0]):
        found |= _members(type(result).__name__, type(result))
    for command in cli._COMMANDS:
        found |= _flags(command)
    return found


def _named(name, item):
    if isinstance(item, type):
        return {name: _parameters(item) if item.__name__ in CONSTRUCTED else None, **_members(name, item)}
    return {name: _parameters(item) if callable(item) and not isinstance(item, GenericAlias) else None}


def _members(name, kind):
    own = [base for base in kind.__mro__ if base.__module__.startswith("opwright")]
    names = {member for base in own for member in (*vars(base), *inspect.get_annotations(base))}
    if dataclasses.is_dataclass(kind):
        names |= {field.name for field in dataclasses.fields(kind)}
    names |= {member for base in own for member in _assigned_in_init(base)}
    found = {}
    for member in sorted(names & set(PARTLY_PUBLIC.get(kind.__name__, names))):
        item = getattr(kind, member, None)
        if not member.startswith("_"):
            found[f"{name}.{member}"] = _parameters(item) if inspect.isfunction(item) else None
        elif member.endswith("__") and member not in _NOT_BEHAVIOUR and inspect.isfunction(item):
            found[f"{name}.{member}"] = None
    return found


def _assigned_in_init(kind):
    init = vars(kind).get("__init__")
    steps = dis.get_instructions(init) if inspect.isfunction(init) else ()
    return [step.argval for step in steps if step.opname == "STORE_ATTR"]


def _parameters(function):
    """Each as "name kind" or "name kind default"."""

    def default(value):
        return getattr(value, "__name__", None) or repr(value)

    return [
        f"{x.name} {x.kind.name}" + ("" if x.default is x.empty else f" {default(x.default)}")
        for x in inspect.signature(function).parameters.values()
        if not x.name.startswith("_")
    ]


def _flags(command):
    parser = ArgumentParser()
    import_module(f"opwright.cli.{command}").add_arguments(parser)
    positional = [action for action in parser._actions if not action.option_strings]
    found = {}
    for action in parser._actions:
        for name in action.option_strings or [f"argument {positional.index(action) + 1}"]:
            found[f"opwright {command} {name}"] = {
                "values": action.nargs,
                "required": action.required,
                "choices": action.choices and sorted(map(str, action.choices)),
                "default": None if action.default in (None, SUPPRESS) else str(action.default),
            }
    return found


def breaks(old, new):
    """A line for each way in which a program that was written against `old` could fail on `new`."""
    for name, before in old.items():
        if name not in new:
            yield f"{name} is gone"
        elif isinstance(before, list):
            yield from (f"{name}: {fault}" for fault in _parameter_breaks(before, new[name] or []))
        elif before is not None:
            yield from (f"{name}: {fault}" for fault in _flag_breaks(before, new[name]))
    for name in new.keys() - old.keys():
        if isinstance(new[name], dict) and new[name]["required"] and f"{' '.join(name.split()[:2])} -h" in old:
            yield f"{name} is new and required"


def _parameter_breaks(before, after):
    old, new = ({name: rest for name, *rest in (text.split(" ", 2) for text in side)} for side in (before, after))
    ordered = [[name for name, (kind, *_) in side.items() if kind in _POSITIONAL] for side in (old, new)]
    if ordered[1][: len(ordered[0])] != ordered[0]:
        yield f"positional parameters {ordered[0]} became {ordered[1]}"
    for name, (kind, *default) in old.items():
        if name not in new:
            yield f"{name} is gone"
        elif new[name][0] not in (kind, "POSITIONAL_OR_KEYWORD"):
            yield f"{name} became {new[name][0]}"
        elif default and default != new[name][1:]:
            yield f"the default of {name} was {default[0]}"
    for name in new.keys() - old.keys():
        if len(new[name]) == 1 and not new[name][0].startswith("VAR_"):
            yield f"{name} is new and has no default"


def _flag_breaks(before, after):
    if after["values"] != before["values"] and (before["values"], after["values"]) not in ((None, "?"), ("+", "*")):
        yield "it takes another number of values"
    if after["required"] and not before["required"]:
        yield "it became required"
    if after["choices"] and not (before["choices"] and set(before["choices"]) <= set(after["choices"])):
        yield "it has fewer choices"
    if after["default"] != before["default"]:
        yield f"its default was {before['default']}"
