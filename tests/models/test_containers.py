"""The sound of M4A, AAC and video files."""

import socket
import sys

import numpy as np
import pytest
from encoders import movie
from tiny_media import samples_of, sound

import opwright as ow
from opwright.models.media import ffmpeg

MONO = sound(3, 48_000)[:, None]
STEREO = MONO * [0.8, 1.2]


@pytest.fixture
def heard(tmp_path):
    def read(data):
        (path := tmp_path / "mémo.bin").write_bytes(data)
        return samples_of(path)

    return read


def start_of(expected, found):
    """The second at which it is found. It must be there at its own level."""
    size = len(expected) + len(found)
    at = np.fft.irfft(np.fft.rfft(found, size) * np.fft.rfft(expected, size).conj(), size).argmax()
    assert np.std(found[at : at + len(expected)] - expected) < 0.15 * np.std(expected)
    return at / 16_000


@pytest.mark.parametrize(
    ("kind", "codec", "channels", "video_seconds"),
    [
        ("ipod", "aac", 2, 0),
        ("ipod", "alac", 1, 0),
        ("adts", "aac", 2, 0),
        ("webm", "libopus", 1, 0),
        ("webm", "libopus", 2, 3),
        ("mp4", "aac", 2, 3),
        ("mp4", "aac", 2, 6),
        ("mov", "aac", 1, 3),
        ("mov", "alac", 6, 3),
        ("matroska", "pcm_s24le", 8, 6),
        ("ogg", "flac", 1, 0),
        ("mpegts", "mp2", 1, 0),
    ],
)
def test_formats(heard, capfd, kind, codec, channels, video_seconds):
    found = heard(movie(kind, [(0, MONO.repeat(channels, 1))], codec=codec, video_seconds=video_seconds))
    assert 3 <= len(found) / 16_000 < 3.1 and start_of(sound(2.9), found) < 0.03
    assert not capfd.readouterr().err


@pytest.mark.parametrize(
    ("kind", "codec", "options"), [("webm", "libopus", {"live": "1"}), ("mp4", "aac", {"movflags": "empty_moov"})]
)
def test_a_browsers_recording_states_no_length(heard, kind, codec, options):
    assert start_of(sound(3), heard(movie(kind, [(0, MONO)], codec=codec, options=options))) < 0.03


def test_joined_aac_with_a_tag_and_a_change_of_format(heard):
    tag = b"ID3\3\0\0\0\0\1\0" + bytes(128)
    later = sound(5, 24_000)[3 * 24_000 :, None]
    found = heard(tag + movie("adts", [(0, STEREO)]) + movie("adts", [(0, later)], rate=24_000))
    assert start_of(sound(3), found) < 0.03 and 3 < start_of(sound(5)[3 * 16_000 :], found) < 3.1


def test_a_stream_that_was_stopped_is_heard_as_far_as_it_goes(heard):
    found = heard(movie("adts", [(0, MONO)])[:-3000])
    assert len(found) < 3 * 16_000 and start_of(sound(2), found) < 0.03


def test_the_sound_keeps_to_the_picture(heard):
    pieces = [(1, MONO[:48_000]), (4, MONO[48_000:])]
    found = heard(movie("matroska", pieces, codec="pcm_s16le", video_seconds=6))
    expected = np.concatenate([np.zeros(16_000), sound(1), np.zeros(32_000), sound(3)[16_000:]])
    assert np.abs(found - expected).mean() < 1e-4


def test_the_default_track_is_heard(heard):
    found = heard(movie("matroska", [(0, STEREO * 0)], [(0, MONO)], codec="flac", default=1))
    assert start_of(sound(3), found) == 0


def test_bad_files(heard):
    plain = movie("ipod", [(0, MONO)])
    streamable = movie("mp4", [(0, MONO)], options={"movflags": "empty_moov"})
    webm = movie("webm", [(0, MONO)], codec="libopus")
    for data, cause in [
        (movie("mp4", video_seconds=1), "has no sound track"),
        (plain[: len(plain) // 2], "is damaged, or is none of .*M4A"),
        (plain[:5000] + bytes(range(256)) * 8 + plain[5000 + 2048 :], "is damaged or cut off"),
        (streamable[: len(streamable) // 2], "is damaged or cut off"),
        (webm[: len(webm) // 2], "cut off: it ends after .* of 3.0 s"),
        (movie("mov", [(0, MONO[:9600])]).replace(b"stco", b"free"), "is damaged, or its sound track is empty"),
        (webm.replace(b"A_OPUS", b"A_NONE"), "codec that FFmpeg cannot decode"),
    ]:
        with pytest.raises(ow.Error, match=f"mémo.bin .*{cause}"):
            heard(data)


def test_a_file_cannot_name_another_file(heard, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "other.aac").write_bytes(movie("adts", [(0, MONO)]))
    script = b"ffconcat version 1.0\nfile other.aac\n"
    for guard in (ffmpeg._OPTIONS, *(dict([each]) for each in ffmpeg._OPTIONS.items())):  # either alone is enough
        monkeypatch.setattr(ffmpeg, "_OPTIONS", guard)
        with pytest.raises(ow.Error, match="none of"):
            heard(script)
    monkeypatch.setattr(ffmpeg, "_OPTIONS", {})
    assert len(heard(script)) >= 3 * 16_000


def test_a_playlist_cannot_name_a_url(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = f"http://127.0.0.1:{server.getsockname()[1]}/a.aac"
        path = tmp_path / "a.m3u8"
        path.write_text(f"#EXTM3U\n#EXT-X-TARGETDURATION:3\n#EXTINF:3,\n{url}\n#EXT-X-ENDLIST\n")
        with pytest.raises(ow.Error, match="none of"):
            samples_of(path)
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


def test_a_missing_library_names_its_extra(heard, monkeypatch):
    data = movie("ipod", [(0, MONO)])
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(ImportError, match=r'pip install "\.\[audio\]"'):
        heard(data)
