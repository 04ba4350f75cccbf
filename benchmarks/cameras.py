"""Latency of a slow consumer of loopback cameras, and its recovery time after camera failures.

Each frame encodes its capture time as black and white bars. The RTSP camera requires the
mediamtx executable, and is skipped without it.
"""

import shutil
import socket
import subprocess
import tempfile
import threading
import time
from contextlib import closing, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import av
import cv2
import numpy as np
import psutil

from benchmarks import inputs
from darknet_py import Detector

FRAME_RATE, WIDTH, HEIGHT = 30, 768, 432
TIMESTAMP_BIT_COUNT, BAR_SIZE = 24, 32
CONSUMER_DELAY_SECONDS = 0.1  # per result, in addition to detection
STALL_SECONDS = 8


class FrameSource:
    """Timestamped frames. Set `pending_failure` to "disconnect" or "stall" to fail once."""

    def __init__(self):
        self.start_time, self.pending_failure, self.is_stopped = time.monotonic(), None, False
        self._image = cv2.resize(cv2.imread(inputs.IMAGE_PATH), (WIDTH, HEIGHT))

    def get_elapsed_seconds(self):
        return time.monotonic() - self.start_time

    def iterate_frames(self):
        while not self.is_stopped and not self.pending_failure:
            time.sleep(-self.get_elapsed_seconds() % (1 / FRAME_RATE))
            bits = int(1000 * self.get_elapsed_seconds()) >> np.arange(TIMESTAMP_BIT_COUNT) & 1
            frame = self._image.copy()
            frame[:BAR_SIZE] = 255 * bits.repeat(BAR_SIZE)[:, None]
            yield frame
        failure, self.pending_failure = self.pending_failure, None
        time.sleep(STALL_SECONDS if failure == "stall" else 0)


def decode_timestamp(frame):
    bits = frame[BAR_SIZE // 2, BAR_SIZE // 2 :: BAR_SIZE, 1] > 127
    return int(bits @ 2 ** np.arange(TIMESTAMP_BIT_COUNT)) / 1000


@contextmanager
def serve_mjpeg(source):
    class MjpegHandler(BaseHTTPRequestHandler):
        def do_GET(self):
            with suppress(OSError):
                self.wfile.write(b"HTTP/1.0 200 OK\r\n")
                self.wfile.write(b"Content-Type: multipart/x-mixed-replace; boundary=f\r\n\r\n")
                for frame in source.iterate_frames():
                    jpeg = cv2.imencode(".jpg", frame)[1].tobytes()
                    header = (
                        f"--f\r\nContent-Type: image/jpeg\r\nContent-Length: {len(jpeg)}\r\n\r\n"
                    )
                    self.wfile.write(header.encode() + jpeg + b"\r\n")

    with ThreadingHTTPServer(("127.0.0.1", 0), MjpegHandler) as server:
        threading.Thread(target=server.serve_forever).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/cam"
        finally:
            source.is_stopped = True
            server.shutdown()


@contextmanager
def serve_rtsp(source):
    with socket.create_server(("127.0.0.1", 0)) as free_port_socket:
        address = f"127.0.0.1:{free_port_socket.getsockname()[1]}"
    url = f"rtsp://{address}/cam"
    settings = f"rtspAddress: {address}\nrtspTransports: [tcp]\npaths: {{cam: }}\n"
    settings += "".join(f"{protocol}: false\n" for protocol in ("rtmp", "hls", "webrtc", "srt"))
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "mediamtx.yml").write_text(settings)
        with subprocess.Popen("mediamtx", cwd=directory, stdout=subprocess.DEVNULL) as server:
            time.sleep(1)
            publisher = threading.Thread(target=_publish_frames, args=(source, url))
            publisher.start()
            time.sleep(1)
            try:
                yield url
            finally:
                source.is_stopped = True
                publisher.join()
                server.terminate()


def _publish_frames(source, url):
    encoder_options = {"preset": "ultrafast", "tune": "zerolatency", "g": str(FRAME_RATE)}
    while not source.is_stopped:
        with av.open(url, "w", format="rtsp", options={"rtsp_transport": "tcp"}) as output:
            stream = output.add_stream(
                "libx264", FRAME_RATE, dict(encoder_options), width=WIDTH, height=HEIGHT
            )
            for frame in source.iterate_frames():
                output.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "bgr24")))


def measure_cameras():
    yield (
        "camera",
        "latency after 60 s",
        "max latency",
        "MB after 15 s and 60 s",
        "gap after a disconnect",
        f"gap after a stall of {STALL_SECONDS} s",
    )
    detector = Detector(inputs.get_cfg_path("yolov3-tiny"))
    detector(inputs.IMAGE_PATH)
    yield "MJPEG", *_measure_stream(detector, serve_mjpeg)
    if shutil.which("mediamtx"):
        yield "RTSP", *_measure_stream(detector, serve_rtsp)


def _measure_stream(detector, serve_camera):
    source = FrameSource()
    with serve_camera(source) as url, closing(detector.stream(url)) as stream:

        def consume_results(seconds):
            """Return the arrival time, latency and RSS in MB of each result during `seconds`."""
            rows, end_time = [], source.get_elapsed_seconds() + seconds
            while not rows or rows[-1][0] < end_time:
                capture_time = decode_timestamp(next(stream).image)
                arrival_time = source.get_elapsed_seconds()
                rss_megabytes = psutil.Process().memory_info().rss / 1e6
                rows.append((arrival_time, arrival_time - capture_time, rss_megabytes))
                time.sleep(CONSUMER_DELAY_SECONDS)
            return np.array(rows).T

        _, latencies, rss_samples = consume_results(60)
        gaps = []
        for source.pending_failure in ("disconnect", "stall"):
            gaps.append(np.diff(consume_results(STALL_SECONDS + 5)[0]).max())
    return (
        f"{latencies[-1]:.2f} s",
        f"{latencies.max():.2f} s",
        f"{rss_samples[len(rss_samples) // 4]:.0f}, {rss_samples[-1]:.0f}",
        *(f"{gap:.1f} s" for gap in gaps),
    )
