"""JPEG decoding that detects corruption, which OpenCV and Pillow silently conceal."""

import re
from contextlib import suppress
from pathlib import Path

import numpy as np
import simplejpeg

from darknet_py.base.errors import DarknetError
from darknet_py.base.files import translate_os_errors

END_MARKER = b"\xff\xd9"
_SCAN_MARKER, _ADOBE_MARKER, _SEQUENTIAL_MARKERS = 0xDA, 0xEE, (0xC0, 0xC1)
# Padding bytes that cameras leave before a marker. A desynchronized decoder leaves more.
_MAX_END_PADDING, _MAX_SEGMENT_PADDING = 32, 4
_SEGMENT_HEADER = re.compile(rb"\xff([\xc0-\xcf\xda-\xfe])(..)", re.DOTALL)  # marker, length
_UNSUPPORTED_FEATURE_ERROR = re.compile(
    "Adobe|subsampling level|precision|color conversion|lossless", re.I
)


def decode_jpeg(data: bytes, location: object, validate_only: bool = False) -> np.ndarray | None:
    """Return (H, W, 3) BGR pixels, or None for a valid file that needs a more lenient decoder.

    With `validate_only`, decode at 1/8 scale, which detects the same corruption in half the time.
    """
    size_options = {"min_width": 1, "min_height": 1} if validate_only else {}
    with suppress(ValueError):
        return simplejpeg.decode_jpeg(data, "BGR", **size_options)
    # The decoder stops at its first warning, so a harmless one could mask corruption. Some cameras
    # omit the end marker; appending one does not mask missing pixel data.
    data = _normalize_header(data) + END_MARKER
    try:
        return simplejpeg.decode_jpeg(data, "BGR", **size_options)
    except ValueError as error:
        if _UNSUPPORTED_FEATURE_ERROR.search(str(error)) or _is_padding_error(str(error), data):
            return None
        message, hint = "the image is corrupt or truncated", f"copy or export it again ({error})"
        raise DarknetError(location, message, hint) from error


def _normalize_header(data: bytes) -> bytes:
    """Return `data` without header metadata, extraneous bytes and nonstandard scan parameters."""
    segments, offset, is_sequential = [data[:2]], 2, False
    while marker := _SEGMENT_HEADER.search(data, offset):
        marker_type, offset = marker[1][0], marker.start(2) + int.from_bytes(marker[2])
        segment = data[marker.start() : offset]
        is_sequential |= marker_type in _SEQUENTIAL_MARKERS
        if marker_type == _SCAN_MARKER:  # the last 3 bytes select the coefficients: here, all
            segments += [
                segment[:-3] + bytes([0, 63, 0]) if is_sequential else segment,
                data[offset:],
            ]
            break
        if marker_type < 0xE0 or marker_type == _ADOBE_MARKER:  # APP14 specifies the color space
            segments.append(segment)
    return b"".join(segments)


def _is_padding_error(error_message: str, data: bytes) -> bool:
    if not (match := re.search(r"(\d+) extraneous bytes before marker 0x(..)", error_message)):
        return False
    byte_count = int(match[1])
    if match[2] == "d9":
        return byte_count <= _MAX_END_PADDING or bytes(byte_count) + END_MARKER in data
    return byte_count <= _MAX_SEGMENT_PADDING


def add_frame_comment(data: bytes, video_id: str, frame_index: int) -> bytes:
    """Return the JPEG `data` with a comment that identifies it as a frame, even in a copy."""
    comment = f"darknet_py frame {frame_index} of {video_id}\n".encode()
    offset = 4 + int.from_bytes(data[4:6])  # after the JFIF segment, which must come first
    return data[:offset] + b"\xff\xfe" + (len(comment) + 2).to_bytes(2) + comment + data[offset:]


def read_frame_comment(path: Path) -> tuple[str, int] | None:
    """Return the video id and the frame index that `add_frame_comment` stored in `path`."""
    with translate_os_errors(path), path.open("rb") as file:
        match = re.search(rb"darknet_py frame (\d+) of (\w+)\n", file.read(128))
    return match and (match[2].decode(), int(match[1]))
