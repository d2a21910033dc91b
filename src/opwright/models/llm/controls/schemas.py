"""Questions about JSON schemas, and the narrower schema that an answer is held to."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from opwright.models.llm.controls.lark import Schema

#: Keywords that rule out no value.
_ANNOTATIONS = {"title", "description", "default", "examples", "deprecated", "$schema", "$comment"}
_DEFINITIONS = {"$defs", "definitions"}
_TYPES = {bool: "boolean", int: "integer", float: "number", str: "string", list: "array", dict: "object"}
#: Keywords whose value is a schema or a list of them, and those whose value is a dict of them.
_NESTING = {"items", "prefixItems", "additionalItems", "additionalProperties", "anyOf", "oneOf", "allOf"}
_NAMING = {"properties", "patternProperties", *_DEFINITIONS}
_COMPOSING = {"$ref", "anyOf", "oneOf", "allOf"}
#: With one of these, an object's schema speaks of properties that it does not list.
_UNLISTED = {"additionalProperties", "patternProperties", "unevaluatedProperties", "minProperties"}
#: The other keywords that limit values.
_LIMITS = (
    "type enum const not if required maxProperties propertyNames dependencies dependentRequired dependentSchemas "
    "minItems maxItems uniqueItems contains unevaluatedItems minLength maxLength pattern format "
    "minimum maximum exclusiveMinimum exclusiveMaximum multipleOf $dynamicRef $recursiveRef"
)


def is_mistaken(schema: Schema) -> bool:
    """Whether it has unknown keys and none that limits a value, as an example of the answer or a wrapper has."""
    limits = {*_NESTING, *_NAMING, *_COMPOSING, *_UNLISTED, *_LIMITS.split()} - _DEFINITIONS
    return not schema.keys() & limits and not schema.keys() <= {*_ANNOTATIONS, *_DEFINITIONS, "$id"}


def closed(schema: Schema) -> Schema:
    """Objects that list properties get no others, unless they allow them, or a weak model invents more without end.

    Where schemas are merged, one may list what another does not, so then nothing changes.
    """
    result: Schema = json.loads(json.dumps(schema))
    parts = list(_subschemas(result))
    if any(map(_merges, parts)):
        return schema
    for part in parts:
        if part.get("properties") and lists_all(part):
            part["additionalProperties"] = False
    return result


def lists_all(schema: Schema) -> bool:
    """Whether it names no properties but those that it lists."""
    listed = schema.get("properties")
    required = schema.get("required", [])
    if not isinstance(listed, dict) or not isinstance(required, list) or schema.keys() & (_UNLISTED | _COMPOSING):
        return False
    return set(map(str, required)) <= listed.keys()


def has_one_of(schema: Schema) -> bool:
    return any("oneOf" in part for part in _subschemas(schema))


def _merges(schema: Schema) -> bool:
    sources = schema.keys() & {
        *_COMPOSING,
        *_UNLISTED,
        "properties",
        "required",
        "items",
        "prefixItems",
        "enum",
        "const",
    }
    several = isinstance(schema.get("allOf"), list) and len(schema["allOf"]) > 1
    return several or (len(sources) > 1 and bool(sources & _COMPOSING))


def _subschemas(schema: Any) -> Iterator[dict[str, Any]]:
    pending = [schema]
    while pending:
        part = pending.pop()
        if isinstance(part, list):
            pending += part
        elif isinstance(part, dict):
            yield part
            pending += [part[key] for key in part.keys() & _NESTING]
            pending += [list(part[key].values()) for key in part.keys() & _NAMING if isinstance(part[key], dict)]


def is_plain(schema: Any, kind: str, *keywords: str) -> bool:
    """Whether it has this type, and limits its values by no other keywords than these."""
    allowed = {"type", *keywords, *_ANNOTATIONS, *_DEFINITIONS}
    return isinstance(schema, Mapping) and schema.get("type") == kind and schema.keys() <= allowed


def choices(schema: Any) -> list[str]:
    """The strings of a plain enumeration, or none."""
    listed = schema.get("enum") if is_plain(schema, "string", "enum") else None
    return listed if isinstance(listed, list) and all(isinstance(item, str) for item in listed) else []


def fields(schema: Any) -> list[tuple[str, Schema, bool]] | None:
    """Each property's name and schema, and whether it is required. None if that is not all that the schema says."""
    if not is_plain(schema, "object", "properties", "required", "additionalProperties"):
        return None
    properties = schema.get("properties")
    required = schema.get("required", [])
    if not isinstance(properties, Mapping) or not isinstance(required, list) or schema.get("additionalProperties"):
        return None
    if not all(
        name.replace("-", "_").isidentifier() and isinstance(part, Mapping) for name, part in properties.items()
    ):
        return None
    if not all(isinstance(name, str) and name in properties for name in required):
        return None
    if not all(str(target).startswith(("#/$defs/", "#/definitions/")) for target in _references(schema)):
        return None  # cut loose from its root, a part would mean something else
    return [(name, part, name in required) for name, part in properties.items()]


def _references(value: Any) -> Iterator[Any]:
    if isinstance(value, Mapping) and "$ref" in value:
        yield value["$ref"]
    for part in value.values() if isinstance(value, Mapping) else value if isinstance(value, list) else ():
        yield from _references(part)


def types(schema: Any) -> set[str]:
    """The types that a schema names, itself or in its alternatives."""
    match schema:
        case {"type": str(kind)}:
            return {kind}
        case {"type": list(kinds)}:
            return set(map(str, kinds))
        case {"anyOf": list(options)} | {"oneOf": list(options)}:
            return set().union(*map(types, options))
        case {"enum": list(values)}:
            return set(map(_type_of, values))
    return set()


def has_type(value: Any, kinds: set[str]) -> bool:
    return _type_of(value) in kinds or (_type_of(value) == "integer" and "number" in kinds)


def _type_of(value: Any) -> str:
    return _TYPES.get(type(value), "null")
