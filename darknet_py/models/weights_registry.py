"""The official weights of the bundled networks, downloaded once and verified by SHA-256."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from platformdirs import user_cache_path

from darknet_py.base.errors import DarknetError, Problem, collect_errors, log, suggest_match
from darknet_py.base.files import compute_sha256, reject_placeholder, translate_os_errors
from darknet_py.base.terminal import create_progress_bar

if TYPE_CHECKING:
    from requests.sessions import Session

_REDMON_URLS = ("https://data.pjreddie.com/files", "https://pjreddie.com/media/files")
_HANK_URL = "https://github.com/hank-ai/darknet/releases/download/v2.0"
_ALEXEY_URL = "https://github.com/AlexeyAB/darknet/releases/download"

TIMEOUT = 20.0  # seconds without data from a server
MAX_BYTES = 300_000_000  # the largest official file has 258 MB
MAX_ATTEMPTS = 5  # per mirror, to complete a response whose body is cut
MAX_RETRIES, BACKOFF_FACTOR = 3, 0.5  # per request, for a busy server or a closed connection


@dataclass(frozen=True)
class OfficialWeights:
    """A published .weights file: its SHA-256, and its mirrors' base URLs in order of preference."""

    sha256: str
    mirrors: tuple[str, ...]


OFFICIAL_WEIGHTS = {
    "yolov3": OfficialWeights(
        "523e4e69e1d015393a1b0a441cef1d9c7659e3eb2d7e15f793f060a21b32f297",
        (_HANK_URL, *_REDMON_URLS),
    ),
    "yolov3-tiny": OfficialWeights(
        "dccea06f59b781ec1234ddf8d1e94b9519a97f4245748a7d4db75d5b7080a42c",
        (_HANK_URL, *_REDMON_URLS),
    ),
    "yolov3-spp": OfficialWeights(
        "87a1e8c85c763316f34e428f2295e1db9ed4abcec59dd9544f8052f50de327b4", _REDMON_URLS
    ),
    "yolov4": OfficialWeights(
        "e8a4f6c62188738d86dc6898d82724ec0964d0eb9d2ae0f0a9d53d65d108d562",
        (f"{_ALEXEY_URL}/darknet_yolo_v3_optimal", f"{_ALEXEY_URL}/yolov4"),
    ),
    "yolov4-tiny": OfficialWeights(
        "cf9fbfd0f6d4869b35762f56100f50ed05268084078805f0e7989efe5bb8ca87",
        (f"{_ALEXEY_URL}/darknet_yolo_v4_pre", _HANK_URL),
    ),
}


def get_cache_directory() -> Path:
    return Path(os.environ.get("DARKNET_PY_CACHE") or user_cache_path("darknet_py", False))


def fetch_official_weights(name: str, verify: bool = False) -> Path:
    """Return the path of the official weights of network `name`, downloading them if missing.

    With `verify`, also check the SHA-256 of a cached file, and replace the file if it is corrupt.
    """
    if name not in OFFICIAL_WEIGHTS:
        hint = f"available: {', '.join(OFFICIAL_WEIGHTS)}; for others pass --weights FILE"
        raise DarknetError(
            name, "no official weights to download", suggest_match(name, OFFICIAL_WEIGHTS, hint)
        )
    path = get_cache_directory() / f"{name}.weights"
    if verify or not path.is_file():
        urls = [f"{mirror}/{path.name}" for mirror in OFFICIAL_WEIGHTS[name].mirrors]
        download_file(urls, path, OFFICIAL_WEIGHTS[name].sha256)
    return path


def download_file(urls: list[str], path: Path, sha256: str) -> None:
    """Try `urls` in order. Create `path` only from a complete download that matches `sha256`."""
    from filelock import FileLock

    partial_path = path.with_name(f"{path.name}.partial")
    failures: list[Problem] = []
    with translate_os_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_name(f"{path.name}.lock")):
            if _matches_sha256(path, sha256):  # the previous lock holder may have downloaded it
                return
            if _matches_sha256(partial_path, sha256):
                partial_path.replace(path)
                return
            for url in urls:
                with collect_errors(failures):
                    _fetch_verified_file(url, partial_path, sha256)
                    partial_path.replace(path)
                    return
    reasons = "".join(f"\n  {failure.where}: {failure.message}" for failure in failures)
    raise DarknetError(
        path.name,
        f"the download failed{reasons}",
        f"download {urls[0]} on another machine and save it as {path.absolute()}, "
        f"or pass --weights FILE; its SHA-256 is {sha256}",
    )


def _matches_sha256(path: Path, sha256: str) -> bool:
    return path.is_file() and compute_sha256(path) == sha256


def _fetch_verified_file(url: str, partial_path: Path, sha256: str) -> None:
    import requests

    log.info("downloading %s", url)
    partial_path.touch()
    for attempt in range(1, MAX_ATTEMPTS + 1):
        start_offset = partial_path.stat().st_size
        try:
            _fetch_remaining_bytes(url, partial_path, start_offset)
        except (requests.RequestException, ValueError) as error:  # ValueError: malformed redirect
            is_cut = isinstance(error, requests.exceptions.ChunkedEncodingError)
            has_progress = partial_path.stat().st_size > start_offset
            if not (is_cut or has_progress) or attempt == MAX_ATTEMPTS:
                response = getattr(error, "response", None)
                reason = getattr(response, "status_code", type(error).__name__)
                raise DarknetError(url, f"no complete response ({reason})") from error
            continue
        if _matches_sha256(partial_path, sha256):
            return
        partial_path.write_bytes(b"")
        if not start_offset:  # otherwise retry: the bytes before the offset may have been corrupt
            break
    raise DarknetError(url, f"SHA-256 mismatch: expected {sha256}")


def _create_session() -> Session:
    from requests.adapters import HTTPAdapter, Retry
    from requests.sessions import Session

    # Connecting is not retried, so that a user who is offline gets the answer at once.
    retry = Retry(
        MAX_RETRIES,
        connect=0,
        other=0,
        backoff_factor=BACKOFF_FACTOR,
        status_forcelist=(429, 500, 502, 503, 504),
        raise_on_status=False,
        respect_retry_after_header=False,  # the next mirror is faster than a long delay
    )
    session = Session()
    for scheme in ("http://", "https://"):
        session.mount(scheme, HTTPAdapter(max_retries=retry))
    return session


def _fetch_remaining_bytes(url: str, partial_path: Path, start_offset: int) -> None:
    import requests

    headers = {"Accept-Encoding": "identity"} | (
        {"Range": f"bytes={start_offset}-"} if start_offset else {}
    )
    with (
        _create_session() as session,
        session.get(url, headers=headers, stream=True, timeout=TIMEOUT) as response,
    ):
        if start_offset and response.status_code == requests.codes.range_not_satisfiable:
            return
        response.raise_for_status()
        byte_count = start_offset if response.status_code == requests.codes.partial_content else 0
        content_length = response.headers.get("Content-Length", "")
        total_bytes = byte_count + int(content_length) if content_length.isdecimal() else None
        with (
            partial_path.open("r+b") as file,
            create_progress_bar(total=total_bytes, initial=byte_count, unit="B") as progress_bar,
        ):
            for chunk in response.iter_content(1 << 16):
                if byte_count == 0:
                    reject_placeholder(url, chunk)
                    file.truncate(0)  # the server ignored the Range header
                file.seek(byte_count)
                byte_count += file.write(chunk)
                progress_bar.update(len(chunk))
                if byte_count > MAX_BYTES:
                    file.truncate(0)
                    raise DarknetError(url, f"the file exceeds the limit of {MAX_BYTES:,} bytes")
