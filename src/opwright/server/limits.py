"""How much a request may ask for."""

from dataclasses import dataclass, field, fields
from typing import Any

from opwright.errors import require


def _limit(default: float, meaning: str) -> Any:
    return field(default=default, metadata={"meaning": meaning})


@dataclass(frozen=True)
class Limits:
    """Past these come a 400, 408, 413 or 429. `opwright serve` has a flag `--max-NAME` for each."""

    body_bytes: int = _limit(32 << 20, "bytes in a request's body")
    buffered_bytes: int = _limit(1 << 30, "bytes in the bodies of all requests under way")
    queue: int = _limit(512, "answers that wait for one model, beyond those that it runs")
    choices: int = _limit(128, "answers to one request: n times its prompts")
    images: int = _limit(16, "images in a request")
    image_pixels: int = _limit(64_000_000, "pixels in an image")
    schema_bytes: int = _limit(64 << 10, "bytes in a schema, a grammar or one tool")
    tools: int = _limit(128, "tools in a request")
    texts: int = _limit(2048, "texts to embed or to rerank in a request")
    scored_tokens: int = _limit(2048, "tokens in a prompt whose logprobs are echoed")
    audio_seconds: int = _limit(7200, "length of a recording")
    upload_seconds: float = _limit(30.0, "time to send a request, with a second more for each 16 KiB of its body")
    stall_seconds: float = _limit(300.0, "time for which a client may leave its answer unread")

    def __post_init__(self) -> None:
        for each in fields(self):
            value = getattr(self, each.name)
            valid = isinstance(value, int | float) and value >= 0
            require(valid, f"the limit {each.name} must be a number that is not negative, and is {value!r}")
