import hashlib
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from darknet_py import DarknetError
from darknet_py.models import weights_registry
from darknet_py.models.weights_registry import OfficialWeights, download_file

BODY = bytes(range(256)) * 2000
BODY_SHA256 = hashlib.sha256(BODY).hexdigest()
OUTPUT_PATH = Path("cache/m.weights")


class MirrorHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        offset = int(self.headers.get("Range", "bytes=0-")[6:-1])
        self.server.requested_paths.append((self.path, offset))
        if self.path in ("/busy", "/closed", "/empty") and len(self.server.requested_paths) < 3:
            if self.path != "/closed":
                self.send_response(503 if self.path == "/busy" else 200)
                self.send_header("Content-Length", "100")
                self.end_headers()
            return
        offset = 0 if self.path == "/no-range" else offset
        body = {"/html": b"<!DOCTYPE html>", "/corrupt": BODY[::-1]}.get(self.path, BODY)[offset:]
        statuses = {"/redirect": 302, "/bad-redirect": 302, "/missing": 404}
        status = statuses.get(self.path, 206 if offset else 200)
        self.send_response(status if body else 416)
        location = "http://[127.0.0.1/" if self.path == "/bad-redirect" else "/valid"
        self.send_header("Location", location)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.path in ("/timeout", "/slow"):
            time.sleep(1)
        if self.path != "/timeout":
            self.wfile.write(body[:200_000] if self.path == "/truncated" else body)

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr(weights_registry, "TIMEOUT", 0.3)
    monkeypatch.setattr(weights_registry, "BACKOFF_FACTOR", 0, raising=False)
    with ThreadingHTTPServer(("127.0.0.1", 0), MirrorHandler) as http_server:
        http_server.requested_paths = []
        http_server.url = f"http://127.0.0.1:{http_server.server_port}"
        threading.Thread(target=http_server.serve_forever, args=(0.01,)).start()
        yield http_server
        http_server.shutdown()


@pytest.mark.parametrize(
    "first_path",
    ["valid", "redirect", "bad-redirect", "truncated", "timeout", "html", "missing", "corrupt"],
)
def test_download_file_uses_next_mirror_if_first_fails(server, first_path):
    download_file([f"{server.url}/{first_path}", f"{server.url}/valid"], OUTPUT_PATH, BODY_SHA256)
    assert OUTPUT_PATH.read_bytes() == BODY


@pytest.mark.parametrize("path", ["busy", "closed", "empty"])
def test_download_file_retries_temporary_failure(server, path):
    download_file([f"{server.url}/{path}"], OUTPUT_PATH, BODY_SHA256)
    assert OUTPUT_PATH.read_bytes() == BODY


def test_download_file_resumes_truncated_response(server):
    download_file([f"{server.url}/truncated"], OUTPUT_PATH, BODY_SHA256)
    assert [offset for _, offset in server.requested_paths] == [0, 196_608, 393_216]


@pytest.mark.parametrize("path", ["valid", "no-range"])
@pytest.mark.parametrize(
    "partial_content", [BODY[:1000], b"junk", BODY, BODY + b"more"], ids=range(4)
)
def test_download_file_completes_from_any_partial_file(server, path, partial_content):
    OUTPUT_PATH.parent.mkdir()
    Path(f"{OUTPUT_PATH}.partial").write_bytes(partial_content)
    download_file([f"{server.url}/{path}"], OUTPUT_PATH, BODY_SHA256)
    assert OUTPUT_PATH.read_bytes() == BODY


def test_download_file_accepts_complete_partial_file_if_url_is_missing(server):
    OUTPUT_PATH.parent.mkdir()
    Path(f"{OUTPUT_PATH}.partial").write_bytes(BODY)
    download_file([f"{server.url}/missing"], OUTPUT_PATH, BODY_SHA256)
    assert OUTPUT_PATH.read_bytes() == BODY


def test_download_command_replaces_corrupt_cached_file(run_cli, server, monkeypatch):
    monkeypatch.setitem(
        weights_registry.OFFICIAL_WEIGHTS, "m", OfficialWeights(BODY_SHA256, (server.url,))
    )
    OUTPUT_PATH.parent.mkdir()
    OUTPUT_PATH.write_bytes(BODY[:1000])
    assert [run_cli("download", "m").status for _ in range(2)] == [0, 0]
    assert (OUTPUT_PATH.read_bytes(), len(server.requested_paths)) == (BODY, 1)


def test_download_file_reports_errors_and_creates_no_file_if_all_mirrors_fail(server):
    urls = [f"{server.url}/{path}" for path in ("html", "corrupt", "missing")]
    with pytest.raises(DarknetError, match=r"(?s)HTML page.*SHA-256 mismatch.*404"):
        download_file(urls, OUTPUT_PATH, BODY_SHA256)
    assert not OUTPUT_PATH.exists()


def test_download_file_sends_single_request_for_concurrent_processes(server):
    code = (
        "from darknet_py.models.weights_registry import *;"
        f"download_file(['{server.url}/slow'], Path('{OUTPUT_PATH.as_posix()}'), '{BODY_SHA256}')"
    )
    processes = [subprocess.Popen([sys.executable, "-c", code]) for _ in range(2)]
    assert [process.wait() for process in processes] == [0, 0]
    assert (OUTPUT_PATH.read_bytes(), len(server.requested_paths)) == (BODY, 1)


def test_download_command_reports_url_and_cache_path_when_offline(run_cli, tmp_path):
    result = run_cli("download", "yolov3")
    assert result.status == 1
    assert "v2.0/yolov3.weights on another machine" in result.err
    assert "https://data.pjreddie.com/files/yolov3.weights" in result.err
    assert (tmp_path / "cache/yolov3.weights").as_posix() in result.err
