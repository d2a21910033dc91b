"""Reads an image file as a viewer would show it: upright, in 8-bit sRGB, over white."""

import math
import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from opwright.errors import ArgumentError, Error, OutOfMemoryError, require
from opwright.models.media.colour import in_srgb
from opwright.models.media.opening import library, open_media, pillow

#: Pillow knows many more, and hands some of them to other programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "TIFF", "GIF", "BMP", "PPM")
#: Bytes 4 to 12 of a HEIC file are "ftyp" and one of these brands.
_HEIC_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"hevm", b"hevs", b"mif1", b"msf1")
#: A small file can claim any size, and Pillow holds 4 bytes for each pixel.
_MOST_PIXELS = 300_000_000
_PILLOWS_DEFAULT_LIMIT = 89_478_485
#: A photo with more pixels is shrunk as it is read, and its colours are converted a strip at a time.
_LARGE_PIXELS = 1 << 26
_STRIP_PIXELS = 1 << 22
#: It keeps this many times the wanted size, so that the last resize still decides the result.
_OVERSAMPLING = 3
_TIFF_WIDTH = 0x0100
_TIFF_HEIGHT = 0x0101
_ORIENTATION = 0x0112
#: For each EXIF orientation, what undoes it.
_TURNS = {
    2: "FLIP_LEFT_RIGHT", 3: "ROTATE_180", 4: "FLIP_TOP_BOTTOM", 5: "TRANSPOSE",
    6: "ROTATE_270", 7: "TRANSVERSE", 8: "ROTATE_90",
}  # fmt: skip
_QUARTER_TURNS = ("TRANSPOSE", "ROTATE_270", "TRANSVERSE", "ROTATE_90")


class Photo(NamedTuple):
    #: An RGB Pillow image. Of an animation it is the first frame.
    image: Any
    #: The full height and width, upright. A large photo's image is smaller.
    shape: tuple[int, int]


def read_photo(path: str | os.PathLike[str], size: int) -> Photo:
    """`size` is the length that the caller will scale the longer side down to."""
    with open_media("photo", path) as file:
        return decode_photo(file, path, size)


def decode_photo(file: IO[bytes], name: str | os.PathLike[str], size: int) -> Photo:
    """As `read_photo`, from an open file that messages call `name`."""
    with _decoding(name):
        image = _open(file, name)
        width, height = image.size
        limit = _most_pixels()
        require(width * height <= limit, f"{_too_large(name, limit)}, and has {width} x {height} pixels")
        if width * height > _LARGE_PIXELS:
            factor = max(1, min(max(width, height) // (_OVERSAMPLING * size), width, height))
            image.draft(None, (width // factor, height // factor))  # a JPEG is then decoded at down to 1/8 of its size
        if image.format == "TIFF":  # its reader applies Pillow's limit unless it is given the memory to decode into
            image.im = pillow().new(image.mode, (image.tag_v2[_TIFF_WIDTH], image.tag_v2[_TIFF_HEIGHT]), None).im
        return _as_shown(image, name, size, height, width)


def photo_of(image: Any, name: str, size: int) -> Photo:
    """As `read_photo`, from a Pillow image, which is left as it is. Of an animation it takes the current frame."""
    with _decoding(name):
        return _as_shown(image, name, size, image.height, image.width)


@contextmanager
def _decoding(path: str | os.PathLike[str]) -> Iterator[None]:
    images = pillow()
    try:
        yield
    except Error:
        raise
    except images.DecompressionBombError:  # the WebP and GIF readers apply Pillow's limit themselves
        raise ArgumentError(_too_large(path, 2 * images.MAX_IMAGE_PIXELS)) from None
    except MemoryError as error:
        raise OutOfMemoryError(f"the host cannot hold the pixels of {path}") from error
    except Exception as error:  # each of Pillow's decoders has its own
        raise ArgumentError(f"{path} is damaged: {' '.join(str(error).split())}") from error


def _open(file: IO[bytes], path: str | os.PathLike[str]) -> Any:
    """Read the header. `Image.open` would apply Pillow's limit on pixels, which only the whole process can raise."""
    images = pillow()
    images.init()
    head = file.read(16)
    readers = {name: images.OPEN[name] for name in _FORMATS if name in images.OPEN}
    readers["HEIC"] = (_open_heic, lambda head: head[4:8] == b"ftyp" and head[8:12] in _HEIC_BRANDS)
    for reader, accepts in readers.values():
        if accepts(head) is True:  # it gives a string if Pillow was built without the format
            file.seek(0)
            with suppress(SyntaxError, IndexError, TypeError, struct.error):  # a reader's ways to say "not my format"
                return reader(file)
    raise ArgumentError(f"{path} is damaged, or is none of {', '.join(readers)}")


def _open_heic(file: IO[bytes]) -> Any:
    """libheif applies the file's rotation, and pi-heif resets the EXIF tag that repeats it."""
    return library("pi_heif", "images").HeifImageFile(file)


def _as_shown(image: Any, path: str | os.PathLike[str], size: int, height: int, width: int) -> Photo:
    """`height` and `width` are those of the file, which may have been decoded at a smaller size."""
    large = width * height > _LARGE_PIXELS
    image.load()
    turn = _turn(image)
    image = _shrunk(image, path, size) if large else in_srgb(image, path)
    image = image.transpose(pillow().Transpose[turn]) if turn else image
    return Photo(image, (width, height) if turn in _QUARTER_TURNS else (height, width))


def _most_pixels() -> float:
    """A program that has set Pillow's limit gets that one. Pillow refuses from twice its number."""
    limit = pillow().MAX_IMAGE_PIXELS
    return _MOST_PIXELS if limit == _PILLOWS_DEFAULT_LIMIT else math.inf if limit is None else 2 * limit


def _too_large(path: str | os.PathLike[str], limit: float) -> str:
    return f"{path} is too large: it is over the limit of {limit / 1e6:.4g} megapixels"


def _shrunk(image: Any, path: str | os.PathLike[str], size: int) -> Any:
    """In sRGB and smaller by a whole factor, with no second copy at full size."""
    factor = max(1, max(image.size) // (_OVERSAMPLING * size))
    rows = factor * max(1, _STRIP_PIXELS // (factor * image.width))
    result = pillow().new("RGB", (math.ceil(image.width / factor), math.ceil(image.height / factor)))
    for top in range(0, image.height, rows):
        strip = image.crop((0, top, image.width, min(top + rows, image.height)))
        result.paste(in_srgb(strip, path).reduce(factor), (0, top // factor))
    return result


def enlarged(levels: NDArray[np.uint8], shape: tuple[int, int]) -> Any:
    return pillow().fromarray(levels).resize(shape[::-1], pillow().Resampling.BILINEAR)


def _turn(image: Any) -> str | None:
    try:
        return _TURNS.get(image.getexif().get(_ORIENTATION))
    except (SyntaxError, ValueError, struct.error):  # viewers too ignore damaged EXIF data
        return None
