"""Converts an image's colours to 8-bit sRGB over white."""

import io
import os
from typing import Any

import numpy as np
from numpy.typing import NDArray

from opwright.errors import require
from opwright.models.media.opening import pillow

#: Code points of ITU-T H.273, by which a HEIC file without an ICC profile names its colour space. These primaries are
#: sRGB's or unspecified, and these transfer curves are those that viewers show as sRGB's. PQ and HLG are not.
_SRGB_PRIMARIES = (1, 2)
_SRGB_CURVES = (1, 2, 6, 13, 14, 15)
#: The chromaticities (x, y) of sRGB's red, green, blue and white.
_SRGB = [(0.64, 0.33), (0.3, 0.6), (0.15, 0.06), (0.3127, 0.329)]


def in_srgb(image: Any, path: str | os.PathLike[str]) -> Any:
    """An RGB image."""
    require(image.mode != "F", f"{path} holds floats, whose white level is unknown; save it with 8 or 16 bits")
    profile = image.info.get("icc_profile")
    nclx = image.info.get("nclx_profile")
    image = _in_8_bits(image, path)
    alpha = None
    plain = "L" if image.mode in ("1", "L", "LA") else "CMYK" if image.mode == "CMYK" else "RGB"
    if image.has_transparency_data:
        image = image.convert("RGBA")
        alpha = image.getchannel("A")
    image = image if image.mode == plain else image.convert(plain)
    image = _by_profile(image, profile) if profile else image
    image = image if image.mode == "RGB" else image.convert("RGB")
    image = _by_nclx(image, nclx, path) if nclx else image
    return image if alpha is None else pillow().composite(image, pillow().new("RGB", image.size, "white"), alpha)


def _in_8_bits(image: Any, path: str | os.PathLike[str]) -> Any:
    """Pillow narrows 16-bit colour as it reads, but would clip 16-bit grey at 255."""
    if not image.mode.startswith("I"):
        return image
    levels = np.asarray(image)
    require(levels.min() >= 0 and levels.max() < 1 << 16, f"{path} has levels outside 0 to 65535")
    grey = pillow().fromarray((levels >> 8).astype(np.uint8))
    if "transparency" in image.info:
        grey.putalpha(pillow().fromarray(levels != image.info["transparency"]))
    return grey


def _by_profile(image: Any, profile: bytes) -> Any:
    colours = pillow("ImageCms")
    try:
        source = colours.getOpenProfile(io.BytesIO(profile))
        if "sRGB" in colours.getProfileDescription(source):  # converting would only add rounding
            return image
        return colours.profileToProfile(image, source, colours.createProfile("sRGB"), outputMode="RGB")
    except colours.PyCMSError:  # viewers too ignore a profile that is damaged or is for other channels
        return image


def _by_nclx(image: Any, nclx: dict[str, Any], path: str | os.PathLike[str]) -> Any:
    """Convert from other primaries, such as Display P3's. libheif leaves that to its caller."""
    curve = nclx["transfer_characteristics"]
    require(curve in _SRGB_CURVES, f"{path} is HDR or has an unusual transfer curve ({curve}); export it as SDR")
    primaries = [[nclx[f"color_primary_{name}_{axis}"] for axis in "xy"] for name in ("red", "green", "blue", "white")]
    if nclx["color_primaries"] in _SRGB_PRIMARIES or not np.any(primaries):
        return image
    matrix = np.linalg.solve(_to_xyz(_SRGB), _to_xyz(primaries)).astype(np.float32)
    levels = np.arange(256, dtype=np.float32) / 255
    light = np.where(levels < 0.04045, levels / 12.92, ((levels + 0.055) / 1.055) ** 2.4)
    nearest_level = np.rint(np.interp(np.linspace(0, 1, 1 << 16), light, np.arange(256))).astype(np.uint8)
    converted = np.array(image)
    for row in converted:
        row[:] = nearest_level[(np.clip(light[row] @ matrix.T, 0, 1) * 65535).astype(np.uint16)]
    return pillow().fromarray(converted)


def _to_xyz(chromaticities: Any) -> NDArray[Any]:
    """The matrix from linear RGB to CIE XYZ, given red, green, blue and white."""
    x, y = np.transpose(chromaticities)
    xyz = np.stack([x, y, 1 - x - y])
    return np.asarray(xyz[:, :3] * np.linalg.solve(xyz[:, :3], xyz[:, 3] / y[3]))
