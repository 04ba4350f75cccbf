"""Certificate verification for FFmpeg, whose build in PyAV trusts no authority by itself."""

import os
import socket
import ssl
import warnings
from functools import partial
from io import BytesIO
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import certifi

from darknet_py.base.errors import DarknetError, enforce_limit
from darknet_py.media.sources import Video

_DEFAULT_PORTS = {"https": 443, "rtmps": 443, "rtsps": 322}
_TIMEOUT = 5  # seconds
MAX_SEGMENT_BYTES = 200_000_000


def create_open_arguments(video: Video, options: dict[str, str]) -> dict[str, Any]:
    """Return arguments of `av.open`: FFmpeg's `options`, and what verifies certificates.

    A plain URL needs them too, as it may redirect to TLS.
    """
    url = urlsplit(str(video.address))
    if url.scheme == "https" and url.path.lower().endswith(".m3u8"):
        # FFmpeg does not pass its TLS options on to the segments of a playlist.
        options = options | {"http_persistent": "0", "http_multiple": "0"}
        return {"options": options, "io_open": partial(_fetch_playlist_file, video)}
    if not video.verifies_certificate:
        return {"options": options | {"tls_verify": "0"}}
    return {"options": options | {"tls_verify": "1", "ca_file": _get_authority_file()}}


def _fetch_playlist_file(video: Video, url: str, _flags: int, options: dict[str, str]) -> BytesIO:
    """Return an HLS playlist or segment. `options` may have its byte range."""
    import requests
    from urllib3.exceptions import HTTPError, InsecureRequestWarning

    verify = video.verifies_certificate and _get_authority_file()
    headers = {}
    if "end_offset" in options:
        headers["Range"] = f"bytes={options.get('offset', 0)}-{int(options['end_offset']) - 1}"
    if not verify:
        warnings.simplefilter("ignore", InsecureRequestWarning)
    try:
        with requests.get(
            url, headers=headers, verify=verify, stream=True, timeout=_TIMEOUT
        ) as response:
            response.raise_for_status()
            content = response.raw.read(MAX_SEGMENT_BYTES + 1, decode_content=True)
    except (OSError, HTTPError) as error:  # its text would expose the URL's password
        check_certificate(video)
        message = f"cannot read the playlist or a segment ({type(error).__name__})"
        raise DarknetError(video, message) from None
    enforce_limit(video, "bytes in a segment", len(content), MAX_SEGMENT_BYTES)
    return BytesIO(content)


def check_certificate(video: Video) -> None:
    """Raise DarknetError if the certificate is untrusted, which FFmpeg calls an I/O error."""
    url = urlsplit(str(video.address))
    if url.scheme not in _DEFAULT_PORTS or not video.verifies_certificate:
        return
    authority_file = _get_authority_file()
    if not Path(authority_file).is_file():
        raise DarknetError("SSL_CERT_FILE", f"no such file: {authority_file}")
    try:
        context = ssl.create_default_context(cafile=authority_file)
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT  # FFmpeg is not strict either
        address = url.hostname, url.port or _DEFAULT_PORTS[url.scheme]
        with socket.create_connection(address, _TIMEOUT) as connection:
            context.wrap_socket(connection, server_hostname=url.hostname).close()
    except ssl.SSLCertVerificationError as error:
        hint = (
            "set SSL_CERT_FILE to its authority's certificate, or add --insecure "
            "(in Python, verify_tls=False) for a camera on a network that you trust"
        )
        message = f"the server's TLS certificate is not trusted: {error.verify_message}"
        raise DarknetError(video, message, hint) from None
    except OSError, ValueError:
        return  # the caller reports FFmpeg's error


def _get_authority_file() -> str:
    return os.environ.get("SSL_CERT_FILE") or certifi.where()
