"""The calls of Qwen3.5 and Qwen3-Coder: a tag for each argument, in which a string is written bare.

<tool_call>
<function=weather>
<parameter=city>
Paris
</parameter>
</function>
</tool_call>
"""

from collections.abc import Iterator
from typing import Any

from opwright.models.llm.controls import schemas
from opwright.models.llm.controls.lark import Lark, Schema, quoted
from opwright.models.llm.controls.notations import HERMES, Call, Notation, Tools, json_calls
from opwright.models.llm.controls.scanner import DECODER, Scanner

#: The template writes these as Python does, so the models do too.
_PYTHON_CONSTANTS = {"True": "true", "False": "false", "None": "null"}


def _parse(scanner: Scanner, tools: Tools) -> Iterator[Call]:
    scanner.expect("<tool_call>")
    if not scanner.sees("<function="):
        yield from json_calls(scanner)
    while scanner.take("<function="):
        name = scanner.until(">").strip()
        properties = tools.get(name, {}).get("properties")
        arguments = {}
        while scanner.take("<parameter="):
            key = scanner.until(">").strip()
            text = scanner.until("</parameter>").removeprefix("\n").removesuffix("\n")
            arguments[key] = _value(text, properties.get(key) if isinstance(properties, dict) else None)
        scanner.expect("</function>")
        yield Call(name, arguments)
    scanner.close("</tool_call>")


def _value(text: str, schema: Any) -> Any:
    """Only the schema tells the string "42" from the number."""
    if schemas.is_plain(schema, "string", "enum"):
        return text
    try:
        value = DECODER.decode(_PYTHON_CONSTANTS.get(text.strip(), text))
    except ValueError:
        return text
    kinds = schemas.types(schema)
    return text if "string" in kinds and not schemas.has_type(value, kinds) else value


def _arguments(lark: Lark, schema: Schema) -> str | None:
    fields = schemas.fields(schema)
    if fields is None:
        return None
    tags = []
    for name, part, required in fields:
        tag = f"{quoted(f'<parameter={name}>')} {_closed_value(lark, part, schema)} /\\n/"
        tags.append(tag if required else f"({tag})?")
    return " ".join(tags)


def _closed_value(lark: Lark, schema: Schema, root: Schema) -> str:
    """A string with limits, such as a pattern, is written as JSON, where they can be enforced."""
    if schemas.is_plain(schema, "string"):
        return lark.text_until("</parameter>")
    value = " | ".join(map(quoted, schemas.choices(schema))) or lark.json(schema, root)
    return f'"\\n" ({value}) "\\n</parameter>"'


QWEN = Notation(
    head="<tool_call>\n<function=NAME>\n",
    tail="</function>\n</tool_call>",
    parse=_parse,
    openers=("<tool_call>",),
    closer="</tool_call>",
    arguments=_arguments,
    substitute=HERMES,
)
