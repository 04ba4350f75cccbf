"""Video decoding with PyAV that continues after corrupt segments."""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from fractions import Fraction
from functools import partial
from numbers import Rational
from pathlib import Path
from typing import Any, NamedTuple, cast

import av
from av import VideoStream
from av.container import InputContainer

from darknet_py.base.errors import DarknetError, enforce_limit
from darknet_py.media.images import read_image
from darknet_py.media.sources import Frame, Video, list_frame_paths
from darknet_py.media.tls import check_certificate
from darknet_py.media.video_frames import convert_frame_to_bgr
from darknet_py.network import limits

DEFAULT_FRAME_RATE = 25
MAX_CONSECUTIVE_ERRORS = 100  # demuxer errors, after which the rest of the file is skipped
DURATION_TOLERANCE = 0.3  # seconds by which a valid file may be shorter than declared
_EXACT_DURATION_FORMATS = {"mov", "matroska", "avi"}  # other formats estimate it
_MAX_PACKET_GAP = 256  # bytes; more than Matroska's headers between two packets
_TS_PACKET_LAYOUTS = ((188, 0), (192, 0), (192, 4), (204, 0))  # size, sync byte offset

_CORRUPTION_HINT = (
    "the decodable frames were used; those just after the corruption may have artifacts"
)


class VideoInfo(NamedTuple):
    rate: Fraction = Fraction(DEFAULT_FRAME_RATE)  # frames per second
    frame_count: int | None = None
    pixel_aspect: Fraction | None = None


class _Corruption(NamedTuple):
    timestamp: float  # of the last frame before the corruption, in seconds


def open_video(video: Video, **options: Any) -> InputContainer:
    # FFmpeg would read a relative name such as "cam:1.mp4" as a protocol.
    address = str(video.address.absolute() if isinstance(video.address, Path) else video.address)
    try:
        container = av.open(address, "r", **options)
    except av.FFmpegError as error:
        if video.is_live:
            check_certificate(video)
        hint = (
            "check the address, and that the device is on"
            if video.is_live
            else "check that the file is a complete video"
        )
        # str(error), and so a chained traceback, would expose the URL's password.
        raise DarknetError(video, f"cannot open the video: {error.strerror}", hint) from None
    if not container.streams.video or container.streams.video[0].codec_context is None:
        container.close()
        raise DarknetError(video, "no decodable video stream found")
    return container


def read_video_info(video: Video) -> VideoInfo:
    """Return the metadata of a video file. A live source is not opened, and gets the defaults."""
    if isinstance(video.address, Path) and (frame_paths := list_frame_paths(video.address)):
        return VideoInfo(frame_count=len(frame_paths))
    if not video.is_live:
        with suppress(DarknetError), open_video(video) as container:  # read_frames reports it
            stream = container.streams.video[0]
            rate = Fraction(cast(Rational, stream.guessed_rate or DEFAULT_FRAME_RATE))
            aspect = Fraction(cast(Rational, stream.sample_aspect_ratio or 1))
            with suppress(av.FFmpegError, StopIteration):
                if aspect != 1 and round(next(container.decode(stream)).rotation / 90) % 2:
                    aspect = 1 / aspect
            return VideoInfo(rate, stream.frames or None, aspect)
    return VideoInfo()


def read_frames(video: Video, on_corruption: Callable[[DarknetError], None]) -> Iterator[Frame]:
    if isinstance(video.address, Path) and (frame_paths := list_frame_paths(video.address)):
        for index, path in enumerate(frame_paths):
            yield Frame(video, index, index / DEFAULT_FRAME_RATE, partial(read_image, path))
        return
    with open_video(video) as container:
        yield from decode_frames(container, video, on_corruption)


def get_video_stream(container: InputContainer, video: Video) -> VideoStream:
    """Return the first video stream. Raise DarknetError if a frame exceeds MAX_IMAGE_PIXELS."""
    stream = container.streams.video[0]
    codec = stream.codec_context
    enforce_limit(video, "pixels", codec.width * codec.height, limits.MAX_IMAGE_PIXELS)
    return stream


def decode_frames(
    container: InputContainer, video: Video, on_corruption: Callable[[DarknetError], None]
) -> Iterator[Frame]:
    """Yield every decodable frame. Call `on_corruption` once for each corrupt segment."""
    stream = get_video_stream(container, video)
    stream.codec_context.thread_type = "AUTO"
    clock = _FrameClock(1 / float(stream.guessed_rate or DEFAULT_FRAME_RATE))
    frame_index = -1
    corruptions: list[_Corruption] = []  # not yet reported
    for frame in _decode_packets(container):
        if isinstance(frame, _Corruption):
            corruptions.append(frame)
            continue
        # AVI stores only the decoding order, in which B-frames are out of presentation order.
        ticks = frame.dts if container.format.name == "avi" else frame.pts
        timestamp = (
            None if ticks is None or not stream.time_base else float(ticks * stream.time_base)
        )
        previous_time, time = clock.time, clock.advance_frame(timestamp)
        # The decoder buffers frames, so this frame may precede a pending corruption.
        pending = [
            corruption
            for corruption in corruptions
            if timestamp is not None and timestamp <= corruption.timestamp
        ]
        if frame.is_corrupt:
            corruptions.append(_Corruption(-math.inf))
        elif len(pending) < len(corruptions):
            lost_count = max(round((time - previous_time) / clock.interval) - 1, 0)
            message = f"the video is corrupt between {max(previous_time, 0):.2f} s and {time:.2f} s"
            on_corruption(
                DarknetError(video, f"{message}; {lost_count} frames are lost", _CORRUPTION_HINT)
            )
            frame_index, corruptions = frame_index + lost_count, pending
        frame_index += 1
        yield Frame(video, frame_index, time, partial(convert_frame_to_bgr, frame))
    if frame_index < 0:
        hint = (
            "if the server does not support range requests, download the file first"
            if video.is_live
            else ""
        )
        raise DarknetError(video, "no frame could be read", hint)
    if corruptions:
        message = f"the end of the video is corrupt or truncated, at {clock.time:.2f} s"
        on_corruption(DarknetError(video, message, _CORRUPTION_HINT))


class _FrameClock:
    """Monotonic time in seconds since the first frame."""

    def __init__(self, interval: float) -> None:
        self.interval, self.time = interval, -interval
        self._offset: float | None = None

    def advance_frame(self, timestamp: float | None) -> float:
        """Advance to `timestamp`, and return the time since the first frame.

        A raw stream has no timestamps, and those of concatenated recordings jump backward.
        In both cases, advance by one frame interval.
        """
        if timestamp is None:
            self.time += self.interval
            return self.time
        if self._offset is None or timestamp - self._offset <= self.time:
            self._offset = timestamp - (self.time + self.interval)
        self.time = timestamp - self._offset
        return self.time


def _decode_packets(container: InputContainer) -> Iterator[av.VideoFrame | _Corruption]:
    stream, max_timestamp = container.streams.video[0], -math.inf
    for packet in _demux_packets(container):
        if packet is None or packet.is_corrupt:
            yield _Corruption(max_timestamp)
        if packet is not None and packet.stream is stream:
            max_timestamp = max(max_timestamp, _convert_to_seconds(packet, packet.pts))
            try:
                yield from cast(list[av.VideoFrame], packet.decode())
            except av.FFmpegError:
                yield _Corruption(-math.inf)
    with suppress(av.FFmpegError):
        yield from stream.decode(None)  # flush the buffered frames


def _convert_to_seconds(packet: av.Packet, ticks: int | None) -> float:
    return float((ticks or 0) * packet.time_base)


def _has_sync_error(path: Path, start: int | None, stop: int) -> bool:
    """Return whether the bytes `start:stop` of an MPEG-TS file lack a sync byte.

    Each fixed-size TS packet starts with one, and the demuxer skips the packets that do not.
    """
    if start is None or stop <= start or not path.is_file():
        return False
    with path.open("rb") as file:
        file.seek(start)
        data = file.read(stop - start)
    return not any(
        set(data[sync_offset::packet_size]) <= {0x47}
        for packet_size, sync_offset in _TS_PACKET_LAYOUTS
    )


def _has_partial_packet(path: Path, packet_offset: int | None) -> bool:
    """Return whether an MPEG-TS file ends inside a TS packet. One starts at `packet_offset`."""
    if packet_offset is None or not path.is_file():
        return False
    with path.open("rb") as file:
        file.seek(packet_offset)
        data = file.read()
    return not any(
        len(data) % packet_size == 0 and set(data[sync_offset::packet_size]) <= {0x47}
        for packet_size, sync_offset in _TS_PACKET_LAYOUTS
    )


def _demux_packets(container: InputContainer) -> Iterator[av.Packet | None]:
    """Yield the packets of all streams, as audio may outlast video, and None for lost packets."""
    formats = set(container.format.name.split(","))
    error_count, end_time = 0, 0.0
    end_offset: int | None = None  # byte offset of the end of the last packet
    last_video_offset: int | None = None  # byte offset of the last video packet
    while error_count < MAX_CONSECUTIVE_ERRORS:
        try:
            for packet in container.demux():
                if not packet.size:
                    continue
                start_time = _convert_to_seconds(packet, packet.pts or packet.dts)
                # The Matroska demuxer silently skips corrupt data, which leaves a gap.
                has_gap = end_offset and packet.pos and packet.pos - end_offset > _MAX_PACKET_GAP
                if "matroska" in formats and has_gap and start_time > end_time:
                    yield None
                if "mpegts" in formats and packet.pos and isinstance(packet.stream, VideoStream):
                    if _has_sync_error(Path(container.name), last_video_offset, packet.pos):
                        yield None
                    last_video_offset = packet.pos
                end_offset = packet.pos + packet.size if packet.pos else None
                error_count, end_time = (
                    0,
                    max(end_time, start_time + _convert_to_seconds(packet, packet.duration)),
                )
                yield packet
            break
        except av.FFmpegError:
            error_count += 1
            yield None
    if "mpegts" in formats and _has_partial_packet(Path(container.name), last_video_offset):
        yield None
    if (
        formats & _EXACT_DURATION_FORMATS
        and end_time < (container.duration or 0) / av.time_base - DURATION_TOLERANCE
    ):
        yield None
