"""Live capture from a loopback MJPEG server. A frame's gray level is its sequence number."""

import json
import threading
import time
from collections import Counter
from contextlib import closing, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import islice
from pathlib import Path
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
from builders import count_frames, create_image, write_video

from darknet_py import Detector
from darknet_py.media import live_capture


class CameraRequestHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        server, path = self.server, self.path.partition("?")[0]
        server.request_paths.append(path)
        if path == "/clip.mp4":
            return self.send_file()
        self.send_response(404 if path == "/missing" else 200)
        self.send_header("Content-Type", "multipart/x-mixed-replace; boundary=frame")
        if path == "/length":
            self.send_header("Content-Length", "2147483647")
        self.end_headers()
        should_fail = path in ("/drop", "/stall") and server.request_paths.count(path) == 1
        with suppress(OSError):
            for _ in range(30 if should_fail else 0 if path == "/missing" else 10_000):
                server.sent_frame_count += 1
                image = np.full((48, 64, 3), server.sent_frame_count % 256, np.uint8)
                jpeg_bytes = cv2.imencode(".jpg", image)[1].tobytes()
                part_header = (
                    "--frame\r\nContent-Type: image/jpeg\r\n"
                    f"Content-Length: {len(jpeg_bytes)}\r\n\r\n"
                )
                self.wfile.write(part_header.encode() + jpeg_bytes + b"\r\n")
                if server.stop_event.wait(0.02):
                    break
        if should_fail and path == "/stall":
            server.stop_event.wait(30)
        return None

    def send_file(self):
        self.send_response(200)
        self.send_header("Content-Length", str(len(self.server.video_bytes)))
        self.end_headers()
        self.wfile.write(self.server.video_bytes)

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr(live_capture, "TIMEOUT", 1)
    with ThreadingHTTPServer(("127.0.0.1", 0), CameraRequestHandler) as http_server:
        http_server.request_paths, http_server.sent_frame_count, http_server.stop_event = (
            [],
            0,
            threading.Event(),
        )
        http_server.url = f"http://me:SECRET@127.0.0.1:{http_server.server_port}"
        threading.Thread(target=http_server.serve_forever, args=(0.01,)).start()
        yield http_server
        http_server.stop_event.set()
        http_server.shutdown()


@pytest.mark.parametrize("path", ["cam", "length"])
def test_detector_stream_yields_latest_frame_to_slow_consumer(small_cfg, server, caplog, path):
    with closing(Detector(small_cfg).stream(f"{server.url}/{path}?key=SECRET")) as stream:
        first_result = next(stream)
        while server.sent_frame_count < first_result.image[0, 0, 0] + 60:
            time.sleep(0.05)
        second_result = next(stream)
    assert second_result.frame - first_result.frame > 30 and second_result.time > first_result.time
    assert server.request_paths == [f"/{path}"] and "frames were dropped" in caplog.text
    assert "SECRET" not in caplog.text + json.dumps(second_result.to_dict())


@pytest.mark.parametrize("failure_mode", ["drop", "stall"])
def test_detector_stream_logs_failure_and_reconnects(small_cfg, server, caplog, failure_mode):
    with closing(Detector(small_cfg).stream(f"{server.url}/{failure_mode}")) as stream:
        next(detections for detections in stream if detections.frame > 35)
    assert (
        len(server.request_paths) == 2
        and "reconnecting" in caplog.text
        and "reconnected" in caplog.text
    )


def test_detector_stream_reads_cameras_concurrently_and_reports_missing_camera(small_cfg, server):
    urls, errors = (
        [f"{server.url}/{path}" for path in ("missing?key=SECRET", "cam?id=1", "cam?id=2")],
        [],
    )
    with closing(Detector(small_cfg).stream(urls, on_error=errors.append)) as stream:
        frame_counts = Counter(
            detections.source.rpartition("/")[2] for detections in islice(stream, 60)
        )
    assert set(frame_counts) == {"cam", "cam (2)"}
    assert "/***: cannot open the video" in str(errors[0]) and "SECRET" not in str(errors[0])


def test_detect_reads_remote_file_completely_in_one_request(run_cli, small_cfg, server):
    server.video_bytes = write_video(Path("clip.mp4"), 40, movflags="faststart").read_bytes()
    for _ in range(2):
        result = run_cli("detect", small_cfg, f"{server.url}/clip.mp4", "--json", "--out", "o")
        assert (result.status, len(result.out.splitlines())) == (0, 40)
    assert server.request_paths == ["/clip.mp4"] * 2
    # The second run does not overwrite the first run's output.
    assert [count_frames(path) for path in Path("o").glob("*.mp4")] == [40, 40]
    assert "SECRET" not in str(list(Path("o").iterdir())) + Path("o/.darknet_py.jsonl").read_text()


def test_detector_stream_does_not_prefetch_from_generator(small_cfg):
    requested_indices = []
    stream = Detector(small_cfg).stream(
        requested_indices.append(index) or create_image() for index in range(100)
    )
    next(stream)
    assert requested_indices == [0]


@pytest.mark.parametrize(
    "url_template", ["me:SECRET@{}/cam?key=SECRET", '"http://me:SECRET@{}/SECRET"']
)
def test_detect_redacts_credentials_in_malformed_url(run_cli, small_cfg, server, url_template):
    result = run_cli("detect", small_cfg, url_template.format(f"127.0.0.1:{server.server_port}"))
    assert result.status == 1 and "127.0.0.1" in result.err and "SECRET" not in result.err


def test_detector_stream_opens_camera_in_calling_thread(small_cfg, monkeypatch):
    opening_threads = []

    def open_camera(_):
        opening_threads.append(threading.current_thread())
        return SimpleNamespace(
            isOpened=lambda: True, read=lambda: (True, create_image()), release=lambda: None
        )

    monkeypatch.setattr(cv2, "VideoCapture", open_camera)
    with closing(Detector(small_cfg).stream(0)) as stream:
        assert next(stream).source == "camera 0"
    assert opening_threads == [threading.main_thread()]
