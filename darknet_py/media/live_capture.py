"""Live capture from cameras and streams. One thread per source buffers its latest frame."""

import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from functools import partial

import av
import cv2
import numpy as np
from av.container import InputContainer

from darknet_py.base.errors import DarknetError, OnError, handle_errors, log, report_problems
from darknet_py.media.sources import Frame, Video
from darknet_py.media.tls import create_open_arguments
from darknet_py.media.video_frames import convert_frame_to_bgr
from darknet_py.media.video_reader import (
    decode_frames,
    get_video_stream,
    open_video,
)

TIMEOUT = 5.0  # seconds without data, after which a stream is reopened
RETRY_DELAYS = (0.2, 1, 2, 5)  # between reconnection attempts; the last repeats forever
_FAKE_LENGTHS = (2**31 - 1, 2**32 - 1, 2**63 - 1)  # the largest integers
_FFMPEG_OPTIONS = {"rtsp_flags": "prefer_tcp", "analyzeduration": "500000"}  # UDP drops packets


def read_live_frames(
    videos: Sequence[Video], frame_stride: int, on_error: OnError
) -> Generator[Frame]:
    """Yield the latest frame of each of `videos`, round-robin, until all have ended."""
    condition, occurrence_counts = threading.Condition(), Counter[str]()
    readers: deque[_CaptureThread] = deque()
    for video in videos:
        occurrence_counts[str(video)] += 1
        readers.append(
            _CaptureThread(
                replace(video, duplicate_number=occurrence_counts[str(video)]),
                frame_stride,
                condition,
            )
        )
    try:
        while readers:
            with condition:
                # Use a short timeout, because Windows delivers Ctrl-C only between waits.
                while not (ready_readers := [reader for reader in readers if reader.is_ready]):
                    condition.wait(0.1)
                reader = ready_readers[0]
                frame, reader.latest_frame = reader.latest_frame, None
                condition.notify_all()
            readers.remove(reader)
            if frame:
                readers.append(reader)  # requeue at the end, for round-robin order
                yield frame
            else:
                with handle_errors(on_error):
                    reader.future.result()
    finally:
        for reader in readers:
            reader.stop_capture()


class _CaptureThread:
    def __init__(self, video: Video, frame_stride: int, condition: threading.Condition) -> None:
        self.video, self._frame_stride, self._condition = video, frame_stride, condition
        self.latest_frame: Frame | None = None
        self.future: Future[None] = Future()
        self._received_count = self._dropped_count = 0
        self._start_time: float | None = None
        self._stop_event = threading.Event()
        # macOS asks the user for access to a camera only from the main thread.
        self._first_capture = (
            cv2.VideoCapture(video.address) if isinstance(video.address, int) else None
        )
        # A daemon thread, so that a blocked read cannot keep the process alive.
        self._thread = threading.Thread(target=self._run_capture, daemon=True)
        self._thread.start()

    @property
    def is_ready(self) -> bool:
        return self.latest_frame is not None or self.future.done()

    def stop_capture(self) -> None:
        self._stop_event.set()
        self._thread.join(0.5)
        if self._dropped_count:
            message = "%s: %d of %d frames were dropped to process the source in real time"
            log.warning(message, self.video, self._dropped_count, self._received_count)

    def _run_capture(self) -> None:
        try:
            self._read_until_stopped()
        except Exception as error:
            self.future.set_exception(error)
        else:
            self.future.set_result(None)

    def _read_until_stopped(self) -> None:
        """Read the source, reconnecting on failure. Raise DarknetError if no frame ever arrived."""
        failure_count = 0
        while not self._stop_event.is_set():
            previous_count, reason = self._received_count, "the stream ended"
            try:
                if self._read_connection():
                    return
            except DarknetError as error:
                if not self._received_count:
                    raise
                reason = error.problem.message
            if not self._received_count:
                raise DarknetError(self.video, "no frame could be read")
            failure_count = failure_count + 1 if self._received_count == previous_count else 0
            if not failure_count and not self._stop_event.is_set():
                log.warning("%s: %s; reconnecting", self.video, reason)
            self._stop_event.wait(RETRY_DELAYS[min(failure_count, len(RETRY_DELAYS) - 1)])

    def _read_connection(self) -> bool:
        """Read until the source ends or fails. Return True if it was a remote file: no retry."""
        if isinstance(self.video.address, int):
            capture = self._first_capture or cv2.VideoCapture(self.video.address)
            self._first_capture = None
            self._publish_live_frames(_read_camera_frames(capture, self.video))
            return False
        arguments = create_open_arguments(self.video, _FFMPEG_OPTIONS)
        with open_video(self.video, timeout=(2 * TIMEOUT, TIMEOUT), **arguments) as container:
            if _is_remote_file(container):
                self._publish_file_frames(container)
                return True
            self._publish_live_frames(_read_stream_frames(container, self.video))
        return False

    def _publish_live_frames(self, pixel_decoders: Iterator[Callable[[], np.ndarray]]) -> None:
        """Store every Nth frame in `latest_frame`, dropping the previous one if unconsumed."""
        for index, decode_pixels in enumerate(pixel_decoders):
            if self._stop_event.is_set():
                return
            if index == 0 and self._received_count:
                log.warning("%s: reconnected", self.video)
            now = time.monotonic()
            self._start_time = self._start_time or now
            frame_index, self._received_count = self._received_count, self._received_count + 1
            if frame_index % self._frame_stride == 0:
                with self._condition:
                    if self.latest_frame is not None:
                        self._dropped_count += 1
                    self.latest_frame = Frame(
                        self.video, frame_index, now - self._start_time, decode_pixels
                    )
                    self._condition.notify_all()

    def _publish_file_frames(self, container: InputContainer) -> None:
        """Publish the frames of a remote file, blocking until each is consumed: none is dropped."""
        corruption_errors: list[DarknetError] = []
        for frame in decode_frames(container, self.video, corruption_errors.append):
            with self._condition:
                while self.latest_frame is not None and not self._stop_event.is_set():
                    self._condition.wait(0.1)
                if self._stop_event.is_set():
                    return
                if frame.frame_index % self._frame_stride == 0:
                    self.latest_frame = frame
                    self._condition.notify_all()
        report_problems(error.problem for error in corruption_errors)


def _is_remote_file(container: InputContainer) -> bool:
    """Return whether a URL has a finished file. A camera may declare a huge length."""
    if container.format.name == "mpjpeg" or container.size in _FAKE_LENGTHS:
        return False
    return bool(container.duration) or (
        (container.size or 0) > 0 and container.format.name != "hls"
    )


def _read_stream_frames(
    container: InputContainer, video: Video
) -> Iterator[Callable[[], np.ndarray]]:
    stream = get_video_stream(container, video)
    try:
        for packet in container.demux(stream):
            with suppress(av.InvalidDataError):  # decoding recovers at the next keyframe
                yield from (partial(convert_frame_to_bgr, frame) for frame in packet.decode())
    except av.ExitError:
        raise DarknetError(video, f"timed out after {TIMEOUT:g} seconds without data") from None
    except av.FFmpegError as error:
        raise DarknetError(video, f"the stream was interrupted: {error.strerror}") from None


def _read_camera_frames(
    capture: cv2.VideoCapture, video: Video
) -> Iterator[Callable[[], np.ndarray]]:
    """Yield a pixel getter per frame. OpenCV opens cameras by index on every platform."""
    try:
        if not capture.isOpened():
            raise DarknetError(
                video,
                "cannot open the camera",
                "check that it is connected and not in use, and that this program may access it",
            )
        while (image := capture.read()[1]) is not None:
            yield image.view
    finally:
        capture.release()
