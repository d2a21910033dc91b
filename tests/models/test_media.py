"""Each file gives what its clean twin gives, or a message that names the cause."""

import io
import json
import os
import socket
import sys
import threading

import numpy as np
import pytest
import soundfile
import soxr
from PIL import Image, ImageCms
from tiny_media import oriented, photo, red_and_blue_swapped, samples_of, sound

import opwright as ow
from opwright import errors
from opwright.cli import main
from opwright.models.media.images import read_photo

CLEAN = photo()
GREY = CLEAN[..., 2]


def read_image(path):
    return read_photo(path, 518).image


def read_back(folder, image, suffix, **options):
    image.save(path := folder / f"café au lait.{suffix}", **options)
    return np.asarray(read_image(path)).astype(int)


def test_colour_modes(tmp_path):
    clean, grey = Image.fromarray(CLEAN), GREY[..., None].repeat(3, -1)
    palette = clean.quantize(200)
    twins = [
        (clean, "png", CLEAN),
        (clean, "bmp", CLEAN),
        (clean.convert("RGBA"), "png", CLEAN),
        (clean.convert("CMYK"), "tiff", CLEAN),
        (Image.fromarray(GREY), "png", grey),
        (Image.fromarray(GREY).convert("LA"), "png", grey),
        (Image.fromarray(GREY > 127), "png", (grey > 127) * 255),
        *((Image.fromarray(GREY.astype(np.uint16) * 257), suffix, grey) for suffix in ("png", "tiff", "pgm")),
        (palette, "png", np.reshape(palette.getpalette(), (-1, 3))[np.asarray(palette)]),
    ]
    for image, suffix, twin in twins:
        assert np.array_equal(read_back(tmp_path, image, suffix), twin), (image.mode, suffix)
    assert np.array_equal(read_back(tmp_path, clean, "webp", lossless=True), CLEAN)
    for image, suffix in ((clean, "jpg"), (clean.convert("CMYK"), "jpg"), (clean, "webp")):
        assert np.abs(read_back(tmp_path, image, suffix, quality=98) - CLEAN).mean() < 2


def test_what_is_transparent_is_white(tmp_path):
    alpha = CLEAN[..., :1]
    expected = CLEAN * (alpha / 255) + (255 - alpha)
    assert np.abs(read_back(tmp_path, Image.fromarray(np.dstack([CLEAN, alpha])), "png") - expected).max() <= 1
    levels = np.array([[0, 100, 200]], np.uint8)
    for image, key in ((Image.fromarray(levels).convert("P"), 100), (Image.fromarray(levels * np.uint16(257)), 25700)):
        assert read_back(tmp_path, image, "png", transparency=key)[0, :, 0].tolist() == [0, 255, 200]


@pytest.mark.parametrize("suffix", ["png", "jpg", "webp", "tiff"])
def test_every_exif_orientation(tmp_path, suffix):
    turned = CLEAN.transpose(1, 0, 2)
    stored = [CLEAN, CLEAN[:, ::-1], CLEAN[::-1, ::-1], CLEAN[::-1], turned, turned[::-1], turned[::-1, ::-1]]
    for orientation, levels in enumerate([*stored, turned[:, ::-1]], 1):
        exif = oriented(orientation)
        options = {"quality": 98} if suffix in ("jpg", "webp") else {}
        assert np.abs(read_back(tmp_path, Image.fromarray(levels), suffix, exif=exif, **options) - CLEAN).mean() < 2


def test_a_colour_profile_is_applied(tmp_path):
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = red_and_blue_swapped()
    for profile, twin, error in ((srgb, CLEAN, 0), (b"damaged", CLEAN, 0), (swapped, CLEAN[..., ::-1], 1)):
        assert np.abs(read_back(tmp_path, Image.fromarray(CLEAN), "png", icc_profile=profile) - twin).max() <= error


def encoded(image, kind):
    image.save(file := io.BytesIO(), kind)
    return file.getvalue()


@pytest.mark.parametrize("kind", ["PNG", "WEBP"])
def test_damaged_exif_data_is_ignored(tmp_path, kind):
    Image.fromarray(CLEAN).save(path := tmp_path / "photo", kind, lossless=True, exif=b"Exif\0\0" + b"junk" * 4)
    assert np.array_equal(read_image(path), CLEAN)


def test_bad_images(tmp_path):
    clean, path = Image.fromarray(CLEAN), tmp_path / "bad.png"
    for data, cause in [
        (b"", "is empty"),
        (b"Dear Sir", "none of JPEG, PNG, WEBP"),
        (encoded(clean, "EPS"), "none of JPEG"),
        (encoded(clean, "JPEG")[:-300], "truncated"),
        (encoded(clean, "PNG")[:-300], "truncated"),
        (encoded(clean, "WEBP")[:-100], "damaged"),
        (encoded(clean.convert("F"), "TIFF"), "holds floats"),
        (b"P6 60000 60000 255 ", "too large"),
    ]:
        path.write_bytes(data)
        with pytest.raises(ow.Error, match=f"bad.png .*{cause}"):
            read_image(path)
    for given, cause in ((tmp_path / "absent.png", "No such file"), (tmp_path, "directory"), (3, "must be a path")):
        with pytest.raises(ow.Error, match=cause):
            read_image(given)


@pytest.mark.parametrize(
    ("kind", "subtype", "rate", "channels"),
    [
        ("WAV", "FLOAT", 16_000, 1),
        ("WAV", "PCM_U8", 8_000, 1),
        ("WAV", "PCM_24", 96_000, 6),
        ("FLAC", "PCM_16", 44_100, 2),
        ("MP3", "MPEG_LAYER_III", 44_100, 2),
        ("OGG", "VORBIS", 22_050, 1),
        ("OGG", "OPUS", 48_000, 2),
    ],
)
def test_audio_formats(tmp_path, kind, subtype, rate, channels):
    """It is long enough for several blocks, and the name says nothing true of the format."""
    gains = np.linspace(0.5, 1.5, channels) if channels > 1 else [1]
    soundfile.write(
        path := tmp_path / "répétition 1.raw", np.outer(sound(6.5, rate), gains), rate, subtype, format=kind
    )
    found = samples_of(path)
    whole = soundfile.SoundFile(io.BytesIO(path.read_bytes())).read(always_2d=True).mean(1)
    assert np.abs(found - soxr.resample(whole, rate, 16_000)).max() < 1e-5
    assert np.corrcoef(found, sound(6.5))[0, 1] > 0.99


def recorded(samples, kind, rate=44_100):
    soundfile.write(file := io.BytesIO(), samples, rate, format=kind)
    return file.getvalue()


@pytest.mark.parametrize(
    ("kind", "before", "after"),
    [("OGG", b"", b""), ("MP3", b"", b""), ("MP3", b"ID3\3\0\0\0\0\1\0" + bytes(128 + 50), b"TAG" + b"x" * 125)],
    ids=["ogg", "mp3", "mp3 with tags and padding"],
)
def test_joined_files_are_heard_to_the_end(tmp_path, kind, before, after):
    parts, alone, path = [recorded(sound(2, rate), kind, rate) for rate in (44_100, 22_050)], [], tmp_path / "audio"
    for part in parts:
        path.write_bytes(part)
        alone.append(samples_of(path))
    path.write_bytes(b"".join(before + part + after for part in parts))
    assert np.array_equal(samples_of(path), np.concatenate(alone))


def test_an_mp3_without_its_length_is_heard_to_the_end(tmp_path):
    """It starts with noise, whose frames are large, so a guess from the first falls far short."""
    data = recorded(np.concatenate([np.random.default_rng(0).uniform(-0.5, 0.5, 44_100), sound(5, 44_100)]), "MP3")
    (path := tmp_path / "audio").write_bytes(data[data.index(data[:2], 200) :])
    assert soundfile.info(path).duration < 5
    assert abs(len(samples_of(path)) / 16_000 - 6) < 0.1


def test_audio_from_a_socket_as_standard_input():
    ours, theirs = socket.socketpair()
    with ours, theirs, open(os.dup(0), "rb") as usual:
        ours.sendall(recorded(sound(0.5), "WAV", 16_000))
        ours.close()
        os.dup2(theirs.fileno(), 0)
        try:
            assert len(samples_of("/dev/stdin")) == 8000
        finally:
            os.dup2(usual.fileno(), 0)


def test_audio_from_a_pipe(tmp_path):
    soundfile.write(file := io.BytesIO(), sound(3), 16_000, "FLOAT", format="WAV")
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=pipe.write_bytes, args=[file.getvalue()], daemon=True).start()
    assert np.array_equal(samples_of(pipe), sound(3))


def test_bad_audio(tmp_path):
    soundfile.write(flac := io.BytesIO(), sound(3), 16_000, format="FLAC")
    soundfile.write(nan := io.BytesIO(), [0, np.nan], 16_000, "FLOAT", format="WAV")
    for data, cause in [
        (b"", "is empty"),
        (b"Dear Sir" * 99, "none of WAV, FLAC, MP3, Ogg, M4A"),
        (flac.getvalue()[:9000], "cut off"),
        (nan.getvalue(), "NaN"),
        (recorded(sound(1), "WAV")[:40] + bytes(40_000), "header says that it holds no samples"),
    ]:
        (path := tmp_path / "bad.wav").write_bytes(data)
        with pytest.raises(ow.Error, match=f"bad.wav .*{cause}"):
            samples_of(path)
    for given, cause in (
        (np.zeros(9, np.int16), "int16"),
        (np.zeros((2, 900)), r"\[samples, channels\].*\(2, 900\)"),
        (np.zeros((9, 2, 1)), "has shape"),
        ([0.0], "must be a path"),
    ):
        with pytest.raises(ow.Error, match=cause):
            samples_of(given)


@pytest.mark.parametrize(("module", "extra"), [("PIL.Image", "images"), ("soundfile", "audio"), ("soxr", "audio")])
def test_a_missing_library_names_its_extra(monkeypatch, capsys, module, extra):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ImportError, match=rf'pip install "\.\[{extra}\]"') as caught:
        (read_image if extra == "images" else samples_of)(__file__)
    assert isinstance(caught.value, ow.Error)
    assert main(["embed" if extra == "images" else "transcribe", __file__, "--model", "absent.gguf"]) == 2
    assert f".[{extra}]" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("origin", "source"),
    [
        (
            {"url": "file:///clone", "vcs_info": {"vcs": "git", "commit_id": "c0"}},
            "opwright[audio] @ git+file://localhost/clone@c0",
        ),
        ({"url": "file:///built.whl", "archive_info": {}}, "opwright[audio] @ file:///built.whl"),
        ({"url": "file:///clone", "dir_info": {}}, ".[audio]"),
    ],
)
def test_an_extra_comes_from_where_opwright_came(tmp_path, monkeypatch, origin, source):
    (folder := tmp_path / "opwright-1.0.dist-info").mkdir()
    (folder / "direct_url.json").write_text(json.dumps(origin))
    monkeypatch.setattr(errors, "__file__", str(tmp_path / "opwright" / "errors.py"))
    assert errors.how_to_install("audio").endswith(f'pip install "{source}"')
