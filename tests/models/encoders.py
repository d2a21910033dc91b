"""Writes M4A, video and HEIC files."""

import io
import struct

import av
import numpy as np


def movie(kind, *tracks, codec="aac", rate=48_000, video_seconds=0, default=0, options=None):
    """Each track is a list of (start in seconds, samples [length, channels])."""
    with av.open(file := io.BytesIO(), "w", kind, container_options=options or {}) as container:
        layouts = {1: "mono", 2: "stereo", 6: "5.1", 8: "7.1"}
        streams = [container.add_stream(codec, rate, layout=layouts[track[0][1].shape[1]]) for track in tracks]
        for number, stream in enumerate(streams):
            stream.disposition = av.stream.Disposition.default.value if number == default else 0
        packets = []
        if video_seconds:
            video = container.add_stream("libvpx" if kind == "webm" else "mpeg4", 5, width=32, height=32)
            for number in range(5 * video_seconds):
                frame = av.VideoFrame.from_ndarray(np.full((32, 32, 3), number, np.uint8))
                frame.pts = number
                packets += video.encode(frame)
            packets += video.encode()
        for stream, track in zip(streams, tracks):
            for start, samples in track:
                frame = av.AudioFrame.from_ndarray(samples.astype("f4").reshape(1, -1), "flt", stream.layout.name)
                frame.sample_rate = rate
                frame.pts = round(start * rate)
                packets += stream.encode(frame)
            packets += stream.encode()
        container.mux(sorted(packets, key=lambda packet: packet.dts * packet.time_base))
    return file.getvalue()


def box(kind, *parts):
    body = b"".join(parts)
    return struct.pack(">I4s", 8 + len(body), kind) + body


def full_box(kind, *parts, version=0):
    return box(kind, bytes([version, 0, 0, 0]), *parts)


def nclx(primaries=1, curve=13):
    """With the matrix and the full range that `heic` encodes in."""
    return box(b"colr", b"nclx", struct.pack(">HHHB", primaries, curve, 6, 128))


def _hevc(levels, bits):
    """The hvcC box and the bytes of one lossless frame."""
    pixel_format = "yuv444p" if bits == 8 else f"yuv444p{bits}le"
    options = {"x265-params": "lossless=1:log-level=none:pools=none:range=full:colormatrix=smpte170m"}
    with av.open(file := io.BytesIO(), "w", "mp4") as container:
        stream = container.add_stream("libx265", 1, options, height=len(levels), width=levels.shape[1])
        stream.pix_fmt = pixel_format
        frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(levels))
        (packet,) = stream.encode(frame.reformat(format=pixel_format, dst_color_range="JPEG")) + stream.encode()
        packet.pts = packet.dts = 0  # x265 leaves the decoding time of a lone frame uninitialised
        container.mux(packet)
    with av.open(io.BytesIO(file.getvalue())) as container:
        return box(b"hvcC", container.streams[0].codec_context.extradata), bytes(next(container.demux()))


def heic(levels, *properties, bits=8, grid=(1, 1), exif=None):
    """As a phone saves it: a grid of tiles, which here are all the same. `properties` are more boxes for the grid."""
    height, width = levels.shape[:2]
    configuration, tile = _hevc(levels, bits)
    size = struct.pack(">II", width * grid[1], height * grid[0])
    tile_properties = [configuration, full_box(b"ispe", struct.pack(">II", width, height)), nclx()]
    grid_properties = [full_box(b"ispe", size), *properties]
    # Each item's type, bytes and properties. Items and properties are numbered from 1.
    items = [(b"grid", bytes([0, 1, grid[0] - 1, grid[1] - 1]) + size, range(4, 4 + len(grid_properties)))]
    items += [(b"hvc1", tile, range(1, 4))] * (count := grid[0] * grid[1])
    references = [box(b"dimg", struct.pack(f">{count + 2}H", 1, count, *range(2, count + 2)))]
    if exif:
        items.append((b"Exif", struct.pack(">I", 6) + exif.tobytes(), []))
        references.append(box(b"cdsc", struct.pack(">3H", len(items), 1, 1)))
    head = box(b"ftyp", b"heic", bytes(4), b"mif1heic")
    at = len(head) + 8
    infos, locations, associations = [], [], []
    for number, (kind, data, indices) in enumerate(items, 1):
        infos.append(full_box(b"infe", struct.pack(">HH4sx", number, 0, kind), version=2))
        locations.append(struct.pack(">HHHII", number, 0, 1, at, len(data)))
        associations.append(struct.pack(">HB", number, len(indices)) + bytes(128 | index for index in indices))
        at += len(data)
    meta = [
        full_box(b"hdlr", bytes(4), b"pict", bytes(13)),
        full_box(b"pitm", struct.pack(">H", 1)),
        full_box(b"iinf", struct.pack(">H", len(items)), *infos),
        full_box(b"iref", *references),
        full_box(b"iloc", struct.pack(">BBH", 0x44, 0, len(items)), *locations),
        box(
            b"iprp",
            box(b"ipco", *tile_properties, *grid_properties),
            full_box(b"ipma", struct.pack(">I", len(items)), *associations),
        ),
    ]
    return head + box(b"mdat", *(data for _, data, _ in items)) + full_box(b"meta", *meta)
