"""The forms in which a message may hold an image."""

import base64
import hashlib
import io
import mimetypes
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any
from urllib.parse import unquote_to_bytes, urlsplit
from urllib.request import url2pathname

import numpy as np
from numpy.typing import NDArray

from opwright.errors import ArgumentError, ArgumentTypeError, require, type_name
from opwright.models.media.images import decode_photo, photo_of
from opwright.models.media.opening import open_media, pillow

Levels = NDArray[np.uint8]
_URL = re.compile(r"[a-z][a-z0-9+.-]+://", re.IGNORECASE)
_DETAILS = ("auto", "low", "high")
#: No family needs much more than this side. A photo of many times that is shrunk as it is read.
_LONGEST_SIDE = 2048
_MOST_FILE_BYTES = 1 << 30


@dataclass(frozen=True, eq=False)
class Picture:
    """An image as it was when the message came. A file is decoded only if its embeddings are not known."""

    #: What messages call it.
    name: str
    #: A file's bytes, or RGB levels as [height, width, 3].
    content: bytes | Levels = field(repr=False)
    #: OpenAI's `detail`. "low" asks for few tokens.
    detail: str = "auto"
    media_type: str = "application/octet-stream"

    @cached_property
    def key(self) -> bytes:
        """Equal for equal images."""
        header = repr((getattr(self.content, "shape", None), self.detail == "low"))
        digest = hashlib.sha256(header.encode())
        digest.update(self.content if isinstance(self.content, bytes) else self.content.data)
        return digest.digest()

    def decoded(self) -> tuple[Levels, tuple[int, int]]:
        """The levels, and the photo's full height and width. A very large photo's levels are smaller."""
        if not isinstance(self.content, bytes):
            return self.content, (self.content.shape[0], self.content.shape[1])
        image, shape = decode_photo(io.BytesIO(self.content), self.name, _LONGEST_SIDE)
        return np.asarray(image), shape

    def part(self) -> dict[str, Any]:
        """A content part that holds the image itself, and so outlives its file."""
        if not isinstance(self.content, bytes):
            return {"type": "image", "image": self.content, "detail": self.detail}
        url = f"data:{self.media_type};base64,{base64.b64encode(self.content).decode()}"
        return {"type": "image_url", "image_url": {"url": url, "detail": self.detail}}


def is_image(part: object) -> bool:
    return isinstance(part, Mapping) and part.get("type") in ("image_url", "image")


def picture_of(part: Mapping[str, Any], name: str, local_files: bool) -> Picture:
    """From OpenAI's `image_url` part, or transformers' `image` part."""
    holder = part["image_url"] if isinstance(part.get("image_url"), Mapping) else part
    source = next((holder[key] for key in ("image_url", "url", "image", "path") if holder.get(key) is not None), None)
    if source is None:
        raise ArgumentTypeError(f"{name} holds no image: write {{'type': 'image_url', 'image_url': {{'url': ...}}}}")
    if isinstance(source, Picture):
        return source
    detail = holder.get("detail") or "auto"
    require(detail in _DETAILS, f"{name} has the detail {detail!r:.40}, which must be one of {', '.join(_DETAILS)}")
    if isinstance(source, str) and source[:5].lower() == "data:":
        return _from_data_url(source, name, detail)
    if isinstance(source, str | os.PathLike):
        return _from_file(source, name, detail, local_files)
    if isinstance(source, bytes | bytearray | memoryview):
        return Picture(name, bytes(source), detail)
    image = source if isinstance(source, pillow().Image) else _from_array(source, name)
    require(image.width and image.height, f"{name} has no pixels: it is {image.width} x {image.height}")
    return Picture(name, np.asarray(photo_of(image, name, _LONGEST_SIDE).image), detail)


def _from_data_url(url: str, name: str, detail: str) -> Picture:
    header, comma, payload = url[len("data:") :].partition(",")
    require(comma, f"{name} must be like 'data:image/png;base64,...', and is {url!r:.40}")
    try:
        data = unquote_to_bytes(payload)
        if header.lower().endswith(";base64"):
            # Encoders differ in their line breaks, their padding and their last two digits.
            digits = b"".join(data.split()).rstrip(b"=")
            data = base64.b64decode(digits + b"=" * (-len(digits) % 4), altchars=b"-_", validate=True)
    except ValueError as error:
        raise ArgumentError(f"{name} has a data URL that does not decode: {error}") from None
    return Picture(name, data, detail, header.partition(";")[0])


def _from_file(path: str | os.PathLike[str], name: str, detail: str, allowed: bool) -> Picture:
    is_url = isinstance(path, str) and _URL.match(path)
    shown = f"{os.fspath(path)!r:.80}"
    if is_url and not os.fspath(path).lower().startswith(("file:///", "file://localhost/")):
        raise ArgumentError(f"{name} is the URL {shown}, and none is ever fetched: give the image as a data URL")
    require(allowed, f"{name} must be a data URL, not {shown}: local files are switched off")
    require(len(os.fspath(path)) < 4096, f"{name} is too long for a path, and has no 'data:' before it: {shown}")
    path = url2pathname(urlsplit(os.fspath(path)).path) if is_url else path
    with open_media(name, path) as file:
        require(file.seek(0, os.SEEK_END) <= _MOST_FILE_BYTES, f"{path} is too large for an image: it is over 1 GiB")
        file.seek(0)
        data = file.read()
    return Picture(os.fsdecode(path), data, detail, mimetypes.guess_type(os.fsdecode(path))[0] or Picture.media_type)


def _from_array(source: Any, name: str) -> Any:
    """A Pillow image of grey, RGB or RGBA values: 8 or 16 bits, or floats from 0 to 1."""
    if not hasattr(source, "__array__"):
        forms = "a data URL, a path, bytes, a Pillow image or an array"
        raise ArgumentTypeError(f"{name} must hold {forms}, not {type_name(source)}")
    array = np.asarray(source)
    if array.ndim == 3 and array.shape[2] > 4 and array.shape[0] <= 4:
        array = array.transpose(1, 2, 0)  # PyTorch puts the channels first
    fits = array.size > 0 and (array.ndim == 2 or (array.ndim == 3 and array.shape[2] <= 4))
    require(fits, f"{name} has shape {array.shape}, and must be [height, width] or [height, width, 1 to 4 channels]")
    if array.dtype.kind in "fb":
        low, high = array.min(), array.max()
        require(low >= 0 and high <= 1, f"{name} holds floats from {low} to {high}, which must lie from 0 to 1")
        array = np.rint(array * np.float32(255))
    elif array.dtype.name == "uint16":
        array = array >> 8
    elif array.dtype != np.uint8:
        raise ArgumentTypeError(f"{name} has dtype {array.dtype}, and must have uint8, uint16 or floats")
    return pillow().fromarray(array.astype(np.uint8).squeeze(2 if array.shape[2:] == (1,) else ()))
