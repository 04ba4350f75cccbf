"""Saving a video as H.264, which browsers, notebooks and phones play."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from fractions import Fraction
from pathlib import Path
from typing import Any

import av
import cv2
import numpy as np

from darknet_py.base.atomic_write import write_atomically
from darknet_py.base.errors import DarknetError
from darknet_py.base.files import translate_os_errors
from darknet_py.base.overwrite_policy import has_content
from darknet_py.media.sources import Video
from darknet_py.media.video_reader import VideoInfo, open_video

TICKS_PER_SECOND = 90_000  # every common frame interval is an integer number of ticks
# The fastest preset, since encoding competes with detection for CPU. It buffers no frames.
_ENCODER_OPTIONS = {"preset": "ultrafast", "tune": "zerolatency", "crf": "23"}
# Each 1-second fragment is playable without later ones, so a killed process loses only the last
# fragment. On close, the file is converted to a non-fragmented MP4.
_MP4_OPTIONS = {
    "movflags": "hybrid_fragmented+delay_moov",
    "frag_duration": "1000000",
    "flush_packets": "1",
}
_COPY_COMMENT, _RECORDING_COMMENT = "darknet_py: annotated copy", "darknet_py: recording"
_BT601 = 6  # FFmpeg's id of the color matrix that OpenCV uses


def is_annotated_copy(path: Path) -> bool:
    """Return whether `path` is an annotated copy of a video file, which can be regenerated."""
    with suppress(DarknetError), open_video(Video(path)) as container:
        metadata = {key.lower(): text for key, text in container.metadata.items()}
        return metadata.get("comment") == _COPY_COMMENT
    return False


@contextmanager
def open_video_writer(path: Path, info: VideoInfo, is_live: bool) -> Iterator[VideoWriter]:
    """Yield a writer of `path`. An existing file is replaced only if the block succeeds.

    A new file is written directly, so that its frames survive a killed process.
    """
    with ExitStack() as stack:
        with translate_os_errors(path), suppress(FileExistsError):
            is_new = False
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch(exist_ok=False)
            is_new = True
        if is_new:
            stack.callback(_remove_if_empty, path)
        else:
            path = stack.enter_context(write_atomically(path))
        with closing(VideoWriter(path, info, is_live)) as writer:
            yield writer
        if not has_content(path):  # so that an existing file is kept
            raise DarknetError(path, "not written, because the video has no frames")


def _remove_if_empty(path: Path) -> None:
    if not has_content(path):
        path.unlink(missing_ok=True)


class VideoWriter:
    """An encoder that creates `path` at the first frame."""

    def __init__(self, path: Path, info: VideoInfo, is_live: bool = False) -> None:
        self.path, self._info, self._is_live = path, info, is_live
        self._container: Any = None
        self._stream: Any = None
        self._last_tick = -1

    def write_frame(self, image: np.ndarray, time: float) -> None:
        """Append a BGR `image` with the presentation time `time`, in seconds."""
        with self._translate_errors():
            if self._container is None:
                self._open_container(image)
            frame = av.VideoFrame.from_numpy_buffer(self._convert_to_yuv(image), format="yuv420p")
            frame.time_base = self._stream.codec_context.time_base
            frame.pts = self._last_tick = max(round(time / frame.time_base), self._last_tick + 1)
            self._mux_packets(self._stream.encode(frame))

    def close(self) -> None:
        container, self._container = self._container, None
        if container is not None:
            with self._translate_errors(), container:
                for packet in self._stream.encode(None):
                    container.mux(packet)

    def _open_container(self, image: np.ndarray) -> None:
        suffix = self.path.suffix.lower()
        if suffix not in (".mp4", ".m4v", ".mov", ".mkv", ".avi"):
            raise DarknetError(self.path, f"unsupported video suffix {suffix!r}", "use .mp4")
        options = {"flush_packets": "1"} if suffix in (".mkv", ".avi") else _MP4_OPTIONS
        self._container = av.open(str(self.path.absolute()), "w", container_options=dict(options))
        self._container.metadata["comment"] = _RECORDING_COMMENT if self._is_live else _COPY_COMMENT
        self._stream = self._container.add_stream(
            "libx264", self._info.rate, dict(_ENCODER_OPTIONS)
        )
        height, width, _ = image.shape
        codec = self._stream.codec_context
        # yuv420p has one chroma sample per 2x2 pixels, so width and height must be even.
        codec.width, codec.height = width + width % 2, height + height % 2
        codec.pix_fmt, codec.colorspace = "yuv420p", _BT601
        codec.gop_size = max(1, round(2 * self._info.rate))
        # AVI has no timestamps, and stores an empty frame for every tick without one.
        codec.time_base = 1 / self._info.rate if suffix == ".avi" else Fraction(1, TICKS_PER_SECOND)
        if self._info.pixel_aspect:
            codec.sample_aspect_ratio = self._info.pixel_aspect

    def _convert_to_yuv(self, image: np.ndarray) -> np.ndarray:
        height, width, _ = image.shape
        if height % 2 or width % 2:
            image = cv2.copyMakeBorder(image, 0, height % 2, 0, width % 2, cv2.BORDER_REPLICATE)
        size = self._stream.codec_context.width, self._stream.codec_context.height
        if (image.shape[1], image.shape[0]) != size:  # the size may change on reconnection
            image = cv2.resize(image, size)
        return cv2.cvtColor(image, cv2.COLOR_BGR2YUV_I420)

    def _mux_packets(self, packets: list[Any]) -> None:
        for packet in packets:
            packet.duration = round(1 / self._info.rate / packet.time_base)
            self._container.mux(packet)

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except (av.FFmpegError, OSError) as error:
            raise DarknetError(self.path, f"cannot write the video: {error.strerror}") from error
