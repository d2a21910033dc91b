"""Strict JSON, within bounds. What passes can be written as JSON and as UTF-8 again, and walked by recursion."""

import json
import math
import re
from typing import Any

from opwright.server.fields import Fields
from opwright.server.refusals import Refusal

MOST_DEPTH = 64
#: The parser holds the GIL, and so all streams, for a time that grows with the number of values.
MOST_VALUES = 1_000_000
_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")


def parse_json(body: bytes) -> Fields:
    containers = body.count(b"[") + body.count(b"{")
    if containers + body.count(b",") > MOST_VALUES:
        raise Refusal(413, f"the body has over {MOST_VALUES:,} commas and brackets", code="limit_exceeded")
    try:
        text = body.decode("utf-8-sig")
        value = _DECODER.decode(text)
        if containers > MOST_DEPTH and _is_too_deep(value):
            raise RecursionError
        if _SURROGATE.search(text):
            json.dumps(value, ensure_ascii=False).encode()
    except RecursionError:
        raise _bad(f"it is nested over {MOST_DEPTH} deep") from None
    except UnicodeEncodeError:
        raise _bad("it has a lone surrogate, which is no character") from None
    except ValueError as error:
        raise _bad(str(error)) from None
    return Fields(value)


def _bad(fault: str) -> Refusal:
    return Refusal(400, f"the body is not valid JSON: {fault}", code="invalid_json")


def _finite(text: str) -> float:
    if not math.isfinite(value := float(text)):
        raise ValueError(f"{text:.40} is not a finite number")
    return value


def _is_too_deep(value: Any) -> bool:
    level = [value] if isinstance(value, dict | list) else []
    for _ in range(MOST_DEPTH):
        items = (item for each in level for item in (each.values() if isinstance(each, dict) else each))
        if not (level := [item for item in items if isinstance(item, (dict, list))]):
            return False
    return True


_DECODER = json.JSONDecoder(parse_float=_finite, parse_constant=_finite)
