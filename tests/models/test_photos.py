"""What phones save: HEIC, and photos of 200 megapixels."""

import struct
import subprocess
import sys
import warnings
import zlib

import numpy as np
import pytest
from encoders import box, heic, nclx
from PIL import Image
from tiny_media import oriented, photo, red_and_blue_swapped

import opwright as ow
from opwright.models.media import images
from opwright.models.media.images import read_photo

CLEAN = photo(64, 96)


@pytest.fixture
def seen(tmp_path):
    def read(data):
        (path := tmp_path / "IMG 1.bin").write_bytes(data)
        image, shape = read_photo(path, 518)
        assert shape == image.size[::-1]
        return np.asarray(image).astype(int)

    return read


@pytest.mark.parametrize("bits", [8, 10])
def test_heic(seen, bits):
    assert np.abs(seen(heic(CLEAN, bits=bits, grid=(2, 3))) - np.tile(CLEAN, (2, 3, 1))).max() <= 3
    assert "HEIF" not in Image.OPEN


@pytest.mark.parametrize(
    ("transform", "orientation", "upright"),
    [
        (box(b"irot", b"\3"), 6, np.rot90(CLEAN, 3)),
        (box(b"irot", b"\2"), 3, np.rot90(CLEAN, 2)),
        (box(b"irot", b"\1"), 8, np.rot90(CLEAN, 1)),
        (box(b"imir", b"\1"), 2, CLEAN[:, ::-1]),
    ],
    ids=["270", "180", "90", "mirror"],
)
def test_heic_is_turned_once(seen, transform, orientation, upright):
    """A phone gives the turn both in a box and in EXIF."""
    assert np.abs(seen(heic(CLEAN, transform, exif=oriented(orientation))) - upright).max() <= 3


def test_heic_colours(seen):
    assert np.abs(seen(heic(CLEAN, box(b"colr", b"prof", red_and_blue_swapped()))) - CLEAN[..., ::-1]).max() <= 3
    # sRGB's red and green are (234, 51, 35) and (117, 251, 76) in Display P3. Grey is the same in both.
    display_p3 = np.array([[[234, 51, 35], [117, 251, 76], [90, 90, 90]]], np.uint8).repeat(64, 0).repeat(32, 1)
    found = seen(heic(display_p3, nclx(primaries=12)))[0, ::32]
    assert np.abs(found - [[255, 0, 0], [0, 255, 0], [90, 90, 90]]).max() <= 8


def test_bad_heic(seen, monkeypatch):
    data = heic(CLEAN)
    for bad, cause in [
        (data[: len(data) // 2], "is damaged, or is none of .*HEIC"),
        (data[:40] + bytes(len(data) // 2) + data[40 + len(data) // 2 :], "is damaged"),
        (heic(CLEAN, nclx(primaries=9, curve=16), bits=10), "is HDR"),
    ]:
        with pytest.raises(ow.Error, match=f"IMG 1.bin {cause}"):
            seen(bad)
    monkeypatch.setitem(sys.modules, "pi_heif", None)
    with pytest.raises(ImportError, match=r'pip install "\.\[images\]"'):
        seen(data)


@pytest.mark.parametrize("kind", ["JPEG", "TIFF", pytest.param("PNG", marks=pytest.mark.slow)])
def test_200_megapixels(tmp_path, kind):
    """It is grey or black and white, which is quicker to make."""
    small = Image.fromarray((photo(306, 408)[..., 2] > 127) * np.uint8(255)).convert("L" if kind == "JPEG" else "1")
    options = {"compression": "packbits"} if kind == "TIFF" else {}
    small.resize((16_320, 12_240), Image.Resampling.NEAREST).save(tmp_path / "a", kind, exif=oriented(6), **options)
    limit = Image.MAX_IMAGE_PIXELS
    with warnings.catch_warnings(action="error"):
        image, shape = read_photo(tmp_path / "a", 518)
    assert shape == (16_320, 12_240) and 3 * 518 <= image.height < 6 * 518 and limit == Image.MAX_IMAGE_PIXELS
    found = np.asarray(image.resize((306, 408), Image.Resampling.BOX)).astype(int)
    assert np.abs(found - np.rot90(np.asarray(small.convert("RGB")), 3)).mean() < 1


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory from /proc")
def test_a_large_jpeg_is_never_held_whole(tmp_path):
    Image.new("L", (16_320, 12_240), 99).save(tmp_path / "a.jpg")
    program = r"""if True:
        import re, sys, PIL.Image
        from opwright.models.media.images import read_photo
        def peak():
            return int(re.search(r"VmHWM:\s*(\d+)", open("/proc/self/status").read())[1]) << 10
        before = peak()
        read_photo(sys.argv[1], 518)
        print(peak() - before)"""
    assert int(subprocess.check_output([sys.executable, "-c", program, tmp_path / "a.jpg"])) < 80e6


@pytest.mark.parametrize(("mode", "suffix"), [("RGB", "jpg"), ("RGBA", "png"), ("P", "png"), ("I;16", "png")])
def test_shrinking_keeps_the_colours(tmp_path, monkeypatch, mode, suffix):
    levels = photo(601, 903)
    image = Image.fromarray(levels[..., 2] * np.uint16(257) if mode == "I;16" else np.dstack([levels, levels[..., 0]]))
    image.convert(mode).save(path := tmp_path / f"a.{suffix}", exif=oriented(8), icc_profile=red_and_blue_swapped())
    whole = read_photo(path, 100)
    monkeypatch.setattr(images, "_LARGE_PIXELS", 1000)
    monkeypatch.setattr(images, "_STRIP_PIXELS", 50_000)
    shrunk = read_photo(path, 100)
    assert shrunk.shape == whole.shape == (903, 601) and shrunk.image.height < 600
    assert np.abs(np.subtract(shrunk.image.resize((20, 30)), whole.image.resize((20, 30)), dtype=int)).mean() < 2


def png_header(width, height):
    chunk = b"IHDR" + struct.pack(">IIB4x", width, height, 8)
    return b"\x89PNG\r\n\x1a\n\0\0\0\r" + chunk + struct.pack(">I", zlib.crc32(chunk)) + b"\0\0\0\0IDAT"


def test_the_limit(seen, monkeypatch):
    with pytest.raises(ow.Error, match="too large: it is over the limit of 300 megapixels, and has 20000 x 15001"):
        seen(png_header(20_000, 15_001))
    with pytest.raises(ow.Error, match=r"too large: it is over the limit of 179 megapixels$"):
        seen(b"GIF89a\1\0\1\0\0\0\0," + struct.pack("<4H", 0, 0, 16_000, 16_000) + b"\0\2")
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 1_000_000)
    with pytest.raises(ow.Error, match="limit of 2 megapixels"):
        seen(png_header(2000, 1001))
