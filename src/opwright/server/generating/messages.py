"""Checks a conversation, and keeps of it only what a chat template should see."""

import io
from typing import Any

from opwright.models.llm.vision.pictures import picture_of
from opwright.models.media.images import _decoding, _open
from opwright.server.fields import Fields
from opwright.server.limits import Limits
from opwright.server.refusals import invalid, require_at_most, unsupported

Message = dict[str, Any]
#: No other may pass, since a template may make a control token of a role.
ROLES = ("system", "developer", "user", "assistant", "tool")
#: Of messages in a request, and of parts or calls in a message.
MOST_ITEMS = 4096
_TEXT_PARTS = ("text", "input_text", "output_text")
_IMAGE_PARTS = ("image_url", "input_image")
_UNSUPPORTED = {"function_call": ("use tool_calls", ()), "audio": ("a chat takes only text and images", ())}


class Reader:
    """Reads the messages of one request, and counts their images."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._images = 0

    def message(self, given: Fields) -> Message:
        given.refuse(_UNSUPPORTED)
        role = given.one_of("role", ROLES)
        message: Message = {"role": role, "content": self.content(given, "content")}
        if message["content"] is None and role != "assistant":
            raise invalid(given.name("content"), "is missing")
        for key in ("name", "tool_call_id"):
            if (value := given.get(key, str)) is not None:
                message[key] = value
        if role == "assistant":
            message["reasoning_content"] = given.get("reasoning_content", str) or given.get("reasoning", str)
            calls = given.children("tool_calls", MOST_ITEMS)
            message["tool_calls"] = [tool_call(call.get("id", str), call.child("function")) for call in calls]
        return message

    def content(self, holder: Fields, key: str) -> str | list[Message] | None:
        if not isinstance(holder.raw(key), list):
            return holder.get(key, str)
        return [self._part(part) for part in holder.children(key, MOST_ITEMS)] or ""

    def _part(self, part: Fields) -> Message:
        kind = part.required("type", str)
        if kind in _IMAGE_PARTS:
            return self._image(part)
        if kind not in (*_TEXT_PARTS, "refusal"):
            raise unsupported(part.name("type"), f"a chat takes only text and images, not {kind!r:.60}")
        return {"type": "text", "text": part.required("refusal" if kind == "refusal" else "text", str)}

    def _image(self, part: Fields) -> Message:
        """Only the file's header is decoded here."""
        self._images += 1
        require_at_most("the request", self._images, self._limits.images, "images")
        is_nested = isinstance(part.raw("image_url"), dict)
        holder = part.child("image_url") if is_nested else part
        key = "url" if is_nested else "image_url"
        url = holder.get(key, str, "")
        if url[:5].lower() != "data:":
            raise invalid(holder.name(key), "must be a data URL: the server fetches no URL and opens no file")
        detail = holder.one_of("detail", ("auto", "low", "high", "original"), "auto").replace("original", "high")
        picture = picture_of({"url": url, "detail": detail}, part.path, local_files=False)
        assert isinstance(picture.content, bytes)
        with _decoding(part.path):
            width, height = _open(io.BytesIO(picture.content), part.path).size
        require_at_most(part.path, width * height, self._limits.image_pixels, "pixels")
        return {"type": "image", "image": picture}


def tool_call(call_id: str | None, function: Fields) -> Message:
    arguments = function.raw("arguments")
    return {
        "id": call_id,
        "type": "function",
        "function": {"name": function.required("name", str), "arguments": arguments},
    }
