"""Reads a multipart form that is already in memory."""

import asyncio
from collections.abc import AsyncGenerator

from starlette.datastructures import Headers, UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser

from opwright.server.fields import Fields
from opwright.server.refusals import Refusal, invalid

_MOST_FIELDS = 64
_CHUNK_BYTES = 256 << 10


async def read_form(headers: Headers, body: bytes) -> tuple[Fields, bytes]:
    """Its fields, and the content of its `file`. A name that ends in [] has a list. An empty field is missing."""
    if not headers.get("content-type", "").lower().startswith("multipart/form-data"):
        raise Refusal(400, "the body must be multipart/form-data, with the recording as its file")
    try:
        form = await MultiPartParser(headers, _chunks(body), max_files=1, max_fields=_MOST_FIELDS).parse()
    except MultiPartException as error:
        raise Refusal(400, f"the form cannot be read: {error.message}") from None
    try:
        if not isinstance(file := form.get("file"), UploadFile):
            raise invalid("file", "must be an uploaded file")
        values = {
            key.removesuffix("[]"): form.getlist(key) if key.endswith("[]") else form[key] or None for key in form
        }
        return Fields(values), await file.read()
    finally:
        await form.close()


async def _chunks(body: bytes) -> AsyncGenerator[bytes, None]:
    """The parser runs on the event loop, so other streams get a turn between its chunks."""
    for start in range(0, len(body), _CHUNK_BYTES):
        yield body[start : start + _CHUNK_BYTES]
        await asyncio.sleep(0)
