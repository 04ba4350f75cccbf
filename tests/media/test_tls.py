"""HTTPS videos and TLS cameras on loopback, with a certificate authority of the test's own."""

import re
import socketserver
import ssl
import struct
import threading
import time
from contextlib import closing, suppress
from itertools import count
from pathlib import Path

import av
import cv2
import pytest
import trustme
from builders import create_image, write_video

from darknet_py import DarknetError, Detector

SESSION_DESCRIPTION = (
    "v=0\r\no=- 0 0 IN IP4 127.0.0.1\r\ns=camera\r\nt=0 0\r\n"
    "m=video 0 RTP/AVP 33\r\na=control:track\r\n"  # 33 is MPEG-TS
)
TS_PACKET_SIZE = 188


class CameraHandler(socketserver.StreamRequestHandler):
    """Serves the files of `server.directory` over HTTP, an MJPEG camera, and an RTSP camera."""

    def handle(self):
        with suppress(OSError):
            while request := self.read_request():
                method, path, *_ = request.split()
                if method == "GET":
                    return self.send_http_response(path)
                self.send_rtsp_response(method, re.search(r"CSeq: (\d+)", request)[1])
        return None

    def read_request(self):
        return b"".join(iter(lambda: self.rfile.readline().removeprefix(b"\r\n"), b"")).decode()

    def send_http_response(self, path):
        if path != "/camera":
            body = (self.server.directory / path[1:]).read_bytes()
            self.wfile.write(b"HTTP/1.0 200 OK\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body))
            return
        self.wfile.write(
            b"HTTP/1.0 200 OK\r\nContent-Type: multipart/x-mixed-replace; boundary=f\r\n\r\n"
        )
        jpeg = cv2.imencode(".jpg", create_image())[1].tobytes()
        part = b"--f\r\nContent-Type: image/jpeg\r\nContent-Length: %d\r\n\r\n%b\r\n"
        for _ in range(500):
            self.wfile.write(part % (len(jpeg), jpeg))
            time.sleep(0.01)

    def send_rtsp_response(self, method, sequence_number):
        body = SESSION_DESCRIPTION if method == "DESCRIBE" else ""
        transport = "Transport: RTP/AVP/TCP;unicast;interleaved=0-1\r\n" * (method == "SETUP")
        self.wfile.write(
            f"RTSP/1.0 200 OK\r\nCSeq: {sequence_number}\r\nSession: 1\r\n{transport}"
            f"Content-Length: {len(body)}\r\n\r\n{body}".encode()
        )
        data = (self.server.directory / "clip.ts").read_bytes() if method == "PLAY" else b""
        for index, start in zip(count(), range(0, len(data), TS_PACKET_SIZE), strict=False):
            packet = struct.pack(">BBHII", 0x80, 33, index, 900 * index, 1)
            packet += data[start : start + TS_PACKET_SIZE]
            self.wfile.write(b"$\0" + struct.pack(">H", len(packet)) + packet)

    def finish(self):
        with suppress(OSError):
            super().finish()


@pytest.fixture
def address(tmp_path, monkeypatch):
    """Return the host and port of a TLS server, whose authority's certificate is ca.pem."""
    monkeypatch.delenv("SSL_CERT_FILE", raising=False)
    authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path("ca.pem")
    write_video(Path("clip.mp4"), 40, movflags="faststart")
    with av.open("clip.mp4") as source, av.open("clip.ts", "w") as target:
        stream = target.add_stream_from_template(source.streams.video[0])
        for packet in filter(lambda packet: packet.size, source.demux()):
            packet.stream = stream
            target.mux(packet)
    Path("list.m3u8").write_text(
        "#EXTM3U\n#EXT-X-TARGETDURATION:4\n#EXTINF:3.2,\nclip.ts\n#EXT-X-ENDLIST\n"
    )
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), CameraHandler) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        server.directory, server.daemon_threads = tmp_path, True
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield f"127.0.0.1:{server.server_address[1]}"
        server.shutdown()


URLS = ["https://{}/clip.mp4", "https://{}/list.m3u8", "https://{}/camera", "rtsps://{}/live"]


def read_first_size(cfg, url, **options):
    with closing(Detector(cfg).stream(url, **options)) as stream:
        detections = next(stream)
    return detections.width, detections.height


@pytest.mark.parametrize("url", URLS)
def test_detector_stream_reads_source_with_trusted_certificate(
    small_cfg, address, monkeypatch, url
):
    monkeypatch.setenv("SSL_CERT_FILE", "ca.pem")
    assert read_first_size(small_cfg, url.format(address)) == (80, 60)


def test_detector_stream_trusts_certifi_by_default(small_cfg, address, monkeypatch):
    monkeypatch.setattr("certifi.where", lambda: "ca.pem")
    assert read_first_size(small_cfg, URLS[0].format(address)) == (80, 60)


@pytest.mark.parametrize("url", URLS)
def test_detector_stream_reads_untrusted_source_only_without_verification(small_cfg, address, url):
    with pytest.raises(DarknetError, match=r"(?s)certificate is not trusted.*--insecure"):
        read_first_size(small_cfg, url.format(address))
    assert read_first_size(small_cfg, url.format(address), verify_tls=False) == (80, 60)


def test_detect_rejects_certificate_of_other_host(run_cli, small_cfg, address, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", "ca.pem")
    url = f"https://{address}/clip.mp4".replace("127.0.0.1", "localhost")
    assert "certificate is not trusted" in run_cli("detect", small_cfg, url).err
    assert len(run_cli("detect", small_cfg, url, "--insecure", "--json").out.splitlines()) == 40


def test_detect_rejects_srt_by_name(run_cli, small_cfg):
    assert "unsupported URL scheme" in run_cli("detect", small_cfg, "srt://127.0.0.1:9").err
