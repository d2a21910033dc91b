"""Reads an image file as a viewer would show it: upright, in 8-bit sRGB, over white."""

import io
import os
import struct
from typing import Any

import numpy as np
from numpy.typing import NDArray

from opwright.errors import ArgumentError, Error, OutOfMemoryError, require
from opwright.models.media.opening import library, open_media

#: Pillow knows many more, and hands some of them to other programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "TIFF", "GIF", "BMP", "PPM")
_ORIENTATION = 0x0112
#: For each EXIF orientation, what undoes it.
_TURNS = {
    2: "FLIP_LEFT_RIGHT", 3: "ROTATE_180", 4: "FLIP_TOP_BOTTOM", 5: "TRANSPOSE",
    6: "ROTATE_270", 7: "TRANSVERSE", 8: "ROTATE_90",
}  # fmt: skip


def pillow(module: str = "Image") -> Any:
    return library(f"PIL.{module}", "images")


def read_image(path: str | os.PathLike[str]) -> Any:
    """An RGB Pillow image. Of an animation it is the first frame."""
    images = pillow()
    images.init()
    formats = [name for name in _FORMATS if name in images.OPEN]
    with open_media("photo", path) as file:
        try:
            image = images.open(file, formats=formats)
            image.load()
            require(image.mode != "F", f"{path} holds floats, whose white level is unknown; save it with 8 or 16 bits")
            turn = _turn(image)
            image = _in_srgb(_in_8_bits(image, path))
            return image.transpose(images.Transpose[turn]) if turn else image
        except Error:
            raise
        except images.UnidentifiedImageError:
            raise ArgumentError(f"{path} is damaged, or is none of {', '.join(formats)}") from None
        except images.DecompressionBombError as error:
            raise ArgumentError(f"{path} is too large: {error}") from None
        except MemoryError as error:
            raise OutOfMemoryError(f"the host cannot hold the pixels of {path}") from error
        except Exception as error:  # each of Pillow's decoders has its own
            raise ArgumentError(f"{path} is damaged: {error}") from error


def resized(image: Any, shape: tuple[int, int]) -> NDArray[np.uint8]:
    """The levels as [height, width, 3]."""
    return np.asarray(image.resize(shape[::-1], pillow().Resampling.BICUBIC))


def enlarged(levels: NDArray[np.uint8], shape: tuple[int, int]) -> Any:
    return pillow().fromarray(levels).resize(shape[::-1], pillow().Resampling.BILINEAR)


def _turn(image: Any) -> str | None:
    try:
        return _TURNS.get(image.getexif().get(_ORIENTATION))
    except (SyntaxError, ValueError, struct.error):  # viewers too ignore damaged EXIF data
        return None


def _in_8_bits(image: Any, path: str | os.PathLike[str]) -> Any:
    """Pillow narrows 16-bit colour as it reads, but would clip 16-bit grey at 255."""
    if not image.mode.startswith("I"):
        return image
    levels = np.asarray(image)
    require(levels.min() >= 0 and levels.max() < 1 << 16, f"{path} has levels outside 0 to 65535")
    grey = pillow().fromarray((levels >> 8).astype(np.uint8))
    if "transparency" in image.info:
        grey.putalpha(pillow().fromarray(levels != image.info["transparency"]))
    grey.info["icc_profile"] = image.info.get("icc_profile")
    return grey


def _in_srgb(image: Any) -> Any:
    profile = image.info.get("icc_profile")
    alpha = None
    plain = "L" if image.mode in ("1", "L", "LA") else "CMYK" if image.mode == "CMYK" else "RGB"
    if image.has_transparency_data:
        image = image.convert("RGBA")
        alpha = image.getchannel("A")
    image = image if image.mode == plain else image.convert(plain)
    image = _by_profile(image, profile) if profile else image
    image = image if image.mode == "RGB" else image.convert("RGB")
    return image if alpha is None else pillow().composite(image, pillow().new("RGB", image.size, "white"), alpha)


def _by_profile(image: Any, profile: bytes) -> Any:
    colours = pillow("ImageCms")
    try:
        source = colours.getOpenProfile(io.BytesIO(profile))
        if "sRGB" in colours.getProfileDescription(source):  # converting would only add rounding
            return image
        return colours.profileToProfile(image, source, colours.createProfile("sRGB"), outputMode="RGB")
    except colours.PyCMSError:  # viewers too ignore a profile that is damaged or is for other channels
        return image
