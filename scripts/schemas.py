"""Sample answers under JSON schemas: count those that fit, and compare their speed with that of free text.

Each answer is followed by a free one to the same prompt, with the same seed and as many tokens. A rate is tokens over
the whole time of the calls, so it includes compiling the schema and reading the prompt. The exit status is 1 if an
answer does not fit.
"""

import argparse
import json
import time
from collections import Counter
from itertools import cycle
from typing import Any

import jsonschema

import opwright as ow


def record(**properties: Any) -> dict[str, Any]:
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


def some(item: Any, most: int) -> dict[str, Any]:
    return {"type": "array", "items": item, "minItems": 1, "maxItems": most}


TEXT = {"type": "string", "maxLength": 80}
TASKS = [
    ("Invent a person.", record(name=TEXT, age={"type": "integer", "minimum": 0, "maximum": 120}, city=TEXT)),
    ("List some fruits.", record(fruits=some(TEXT, 8))),
    (
        "Classify this review: 'The soup was cold and late.'",
        record(
            sentiment={"enum": ["positive", "neutral", "negative"]},
            score={"type": "number", "minimum": 0, "maximum": 1},
        ),
    ),
    (
        "Give a recipe for pancakes.",
        record(title=TEXT, ingredients=some(record(name=TEXT, grams={"type": "integer"}), 5)),
    ),
    (
        "Plan a meeting with Ada on 3 May 2027.",
        record(date={"type": "string", "format": "date"}, topic=TEXT, online={"type": "boolean"}),
    ),
    (
        "Describe a product.",
        record(
            code={"type": "string", "pattern": "^[A-Z]{3}-[0-9]{4}$"}, name=TEXT, price={"type": ["number", "null"]}
        ),
    ),
    ("Name three capitals and their countries.", some(record(capital=TEXT, country=TEXT), 3)),
    (
        "Give the ends of a line.",
        record(start={"$ref": "#/$defs/point"}, end={"$ref": "#/$defs/point"})
        | {"$defs": {"point": record(x={"type": "integer"}, y={"type": "integer"})}},
    ),
    ("Why is the sky blue?", record(answer={"type": "string", "maxLength": 200}, keywords=some(TEXT, 4))),
    (
        "Turn the kitchen lamp on.",
        {
            "anyOf": [
                record(action={"const": "on"}, room=TEXT),
                record(action={"const": "dim"}, level={"type": "integer"}),
            ]
        },
    ),
]


def unbounded(schema: Any) -> Any:
    if schema is TEXT:
        return {"type": "string"}
    if isinstance(schema, dict):
        return {key: unbounded(value) for key, value in schema.items()}
    return list(map(unbounded, schema)) if isinstance(schema, list) else schema


def fits(text: str, schema: dict[str, Any]) -> bool:
    try:
        jsonschema.validate(json.loads(text), schema, format_checker=jsonschema.FormatChecker())
    except (ValueError, jsonschema.ValidationError):
        return False
    return True


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--answers", type=int, default=100)
    parser.add_argument("--temperature", type=float, default=0.8)
    parser.add_argument("--max-tokens", type=int, default=1024)
    parser.add_argument("--unbounded", action="store_true", help="lift the limit of 80 characters on strings")
    args = parser.parse_args()
    tasks = [(prompt, unbounded(schema) if args.unbounded else schema) for prompt, schema in TASKS]
    model = ow.models.load(args.model, args.device, "auto", args.threads)
    totals = {"schema": Counter[str](), "free": Counter[str]()}

    def ask(kind: str, prompt: str, most: int, **options: Any) -> tuple[str, int]:
        start = time.perf_counter()
        answer = model.generate(f"{prompt} Answer in JSON.", most, args.temperature, **options)
        text = "".join(answer)
        seconds = time.perf_counter() - start
        counts = {"tokens": len(answer.tokens), "decoded": answer.decoded_tokens, "decoding": answer.decode_seconds}
        totals[kind].update({**counts, "seconds": seconds})
        return text, len(answer.tokens)

    for prompt, schema in tasks:  # to compile the plans
        ask("schema", prompt, 4, json_schema=schema)
        ask("free", prompt, 4, ignore_eos=True)
    for total in totals.values():
        total.clear()
    good = 0
    for seed, (prompt, schema) in zip(range(args.answers), cycle(tasks)):
        text, count = ask("schema", prompt, args.max_tokens, json_schema=schema, seed=seed)
        ask("free", prompt, count, ignore_eos=True, seed=seed)
        good += (fit := fits(text, schema))
        if not fit:
            print(f"seed {seed} does not fit, after {count} tokens: {text!r:.200}")
    print(
        f"{good} of {args.answers} answers fit, with {totals['schema']['tokens']} tokens, on {model.device.description}"
    )
    for name, tokens, seconds in (("whole calls", "tokens", "seconds"), ("decoding alone", "decoded", "decoding")):
        held, free = (total[tokens] / total[seconds] for total in totals.values())
        print(f"{name}: {held:.1f} tokens/s with a schema and {free:.1f} without, which is {held / free:.1%}")
    return good < args.answers


if __name__ == "__main__":
    raise SystemExit(main())
