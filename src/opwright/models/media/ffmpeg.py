"""Decodes the sound of M4A, AAC and video files with FFmpeg, through PyAV."""

from collections.abc import Iterator
from itertools import groupby
from typing import IO, Any

import numpy as np

from opwright.errors import ArgumentError, require
from opwright.models.media.channels import Samples
from opwright.models.media.opening import FileSlice, library

FORMATS = "WAV, FLAC, MP3, Ogg, M4A, AAC, WebM, MP4 and MOV"
#: FFmpeg also reads playlists and scripts, which name other files and URLs. So it gets only the demuxers of
#: self-contained formats, and no protocol to open anything with.
_OPTIONS = {
    "format_whitelist": "mov,matroska,aac,ogg,wav,caf,amr,asf,avi,flv,mpeg,mpegts,ac3,eac3",
    "protocol_whitelist": "none",
}
#: The demuxers that read a duration from the file. The others estimate it.
_STATE_DURATION = ("mov", "matroska")
#: In seconds. A shorter jump of the timestamps is jitter, and a longer one is a clock that was reset.
_SHORTEST_GAP = 0.1
_LONGEST_GAP = 600


def streams(file: IO[bytes], name: str) -> Iterator[tuple[int, Iterator[Samples]]]:
    """The rate and the blocks [samples, channels] of each stretch of the sound track that has one format."""
    av = library("av", "audio")
    try:
        container = av.open(FileSlice(file), "r", container_options=_OPTIONS, metadata_errors="ignore")
    except av.FFmpegError:
        raise ArgumentError(f"{name} is damaged, or is none of {FORMATS}") from None
    with container:
        for (rate, _), blocks in groupby(_blocks(av, container, name), lambda each: (each[0], each[1].shape[1])):
            yield rate, (block for _, block in blocks)


def _blocks(av: Any, container: Any, name: str) -> Iterator[tuple[int, Samples]]:
    """Each block with its rate. A late start and gaps become silence, so that subtitles keep to the picture."""
    expected = (container.start_time or 0) / av.time_base
    try:
        for frame in _frames(av, container, name):
            rate = frame.sample_rate
            block = _floats(av, frame)
            start = expected if frame.time is None else frame.time
            if _SHORTEST_GAP < start - expected < _LONGEST_GAP:
                for left in range(round((start - expected) * rate), 0, -rate):
                    yield rate, np.zeros((min(left, rate), block.shape[1]), np.float32)
            yield rate, block
            expected = start + len(block) / rate
    except av.FFmpegError as error:
        raise ArgumentError(f"{name} is damaged or cut off: {error.strerror}") from None


def _frames(av: Any, container: Any, name: str) -> Iterator[Any]:
    """A recording that was stopped may end in part of a packet, so only the last one may fail to decode."""
    failure = None
    decoded = False
    for packet in _packets(av, container, name):
        if failure and packet.size:  # an empty packet flushes the decoder
            raise failure
        try:
            frames = packet.decode()
        except av.FFmpegError as error:
            failure = error
        else:
            decoded = decoded or bool(frames)
            yield from frames
    require(decoded, f"{name} is damaged, or its sound track is empty")


def _packets(av: Any, container: Any, name: str) -> Iterator[Any]:
    """Those of the sound track. The other tracks are read too, since the stated duration is that of the longest."""
    track = _sound_track(av, container, name)
    reached = 0.0
    for packet in container.demux():
        if packet.pts is not None:
            reached = max(reached, float((packet.pts + (packet.duration or 0)) * packet.time_base))
        if packet.stream is track:
            yield packet
    if container.format.name.startswith(_STATE_DURATION):
        stated = (container.duration or 0) / av.time_base
        require(reached > stated - 1, f"{name} is damaged or cut off: it ends after {reached:.1f} of {stated:.1f} s")


def _sound_track(av: Any, container: Any, name: str) -> Any:
    """The one that a player would pick: of those that can be decoded, the default or else the first."""
    require(container.streams.audio, f"{name} has no sound track")
    tracks = [track for track in container.streams.audio if track.codec_context is not None]
    require(tracks, f"{name} has sound in a codec that FFmpeg cannot decode")
    return max(tracks, key=lambda track: av.stream.Disposition.default in track.disposition)


def _floats(av: Any, frame: Any) -> Samples:
    (interleaved,) = av.AudioResampler("flt").resample(frame)
    return np.asarray(interleaved.to_ndarray()).reshape(frame.samples, -1)
