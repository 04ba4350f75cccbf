"""Reading and writing image files."""

import io
import os
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import IO, Any

import cv2
import numpy as np
from PIL import Image

from darknet_py.base.atomic_write import write_bytes
from darknet_py.base.errors import DarknetError, Problem, log
from darknet_py.base.files import PathLike, translate_os_errors
from darknet_py.base.native_threads import serialize_first_call
from darknet_py.media.arrays import (
    convert_to_image,
    get_pillow_pixels,
    normalize_pixels,
    swap_red_and_blue,
)
from darknet_py.media.headers import (
    DECODING_ERRORS,
    ImageHeader,
    create_multipage_problem,
    open_pillow_image,
    read_header,
)
from darknet_py.media.jpeg import END_MARKER, decode_jpeg

IMAGE_SUFFIXES = (
    ".jpg",
    ".jpeg",
    ".jfif",
    ".png",
    ".webp",
    ".bmp",
    ".tif",
    ".tiff",
    ".avif",
    ".jp2",
    ".ppm",
    ".pgm",
    ".pnm",
    ".heic",
    ".heif",
)
BYTES_TYPES = bytes | bytearray | memoryview
_END_MARKERS = {"JPEG": b"\xff\xd9", "PNG": b"IEND\xaeB`\x82"}


def read_image(path: PathLike, channels: int = 3) -> np.ndarray:
    """Read an (H, W, `channels`) uint8 BGR image, with its EXIF orientation applied."""
    with translate_os_errors(path), Path(path).open("rb") as file:
        return _read_image_file(file, channels, path)


def inspect_image(path: Path, decode: bool = False) -> ImageHeader:
    """Validate an image file and return its header.

    A JPEG or PNG that has its end marker is decoded only if `decode` is set.
    """
    with translate_os_errors(path), path.open("rb") as file:
        header = read_header(file, path)
        if decode or not _has_end_marker(file, header.format):
            _decode_pixels(file, header, header.has_alpha, path, validate_only=True)
    return header


def _read_image_file(file: IO[bytes], channels: int, location: object) -> np.ndarray:
    header = read_header(file, location)
    if header.page_count > 1:
        _warn_once(create_multipage_problem(location, header))
    pixels = _decode_pixels(file, header, header.has_alpha or channels == 4, location)
    return normalize_pixels(header.transform.transform_image(pixels), channels, location)


@serialize_first_call
def _decode_pixels(
    file: IO[bytes],
    header: ImageHeader,
    keep_alpha: bool,
    location: object,
    validate_only: bool = False,
) -> np.ndarray:
    """Return the pixels in their stored orientation.

    With `validate_only`, a JPEG is decoded at reduced size, which is enough to detect corruption.
    """
    pixels = None
    if header.format == "HEIF":
        with suppress(*DECODING_ERRORS):
            pixels = get_pillow_pixels(open_pillow_image(file, location), 3)
    else:
        file.seek(0)
        data = file.read()
        if (
            header.format == "JPEG"
            and (pixels := decode_jpeg(data, location, validate_only)) is None
        ):
            data += END_MARKER
        if pixels is None:
            opaque_flags = cv2.IMREAD_ANYDEPTH | cv2.IMREAD_ANYCOLOR | cv2.IMREAD_IGNORE_ORIENTATION
            flags = cv2.IMREAD_UNCHANGED if keep_alpha else opaque_flags
            pixels = cv2.imdecode(np.frombuffer(data, np.uint8), flags)
        if header.has_alpha and pixels is not None and pixels.shape[2:] != (4,):
            with suppress(*DECODING_ERRORS):  # OpenCV drops the alpha of some grayscale images
                pixels = swap_red_and_blue(
                    np.asarray(open_pillow_image(file, location).convert("RGBA"))
                )
    if pixels is None:
        raise DarknetError(location, "the image is corrupt or truncated", "copy or export it again")
    return pixels


def _has_end_marker(file: IO[bytes], image_format: str) -> bool:
    file.seek(max(0, os.fstat(file.fileno()).st_size - 8))
    return image_format in _END_MARKERS and file.read().endswith(_END_MARKERS[image_format])


@lru_cache(1024)  # training reads each image once per epoch
def _warn_once(problem: Problem) -> None:
    log.warning("%s", problem)


def load_image(source: Any, channels: int = 3, rgb: bool = False) -> np.ndarray:
    """Return an image from a path, encoded bytes, an open file, an array or a PIL image."""
    if isinstance(source, str | os.PathLike):
        return read_image(source, channels)
    if is_open_file(source):
        source = read_open_file(source)
    if isinstance(source, BYTES_TYPES):
        return _read_image_file(io.BytesIO(source), channels, "image")
    return convert_to_image(source, channels, rgb)


def is_open_file(source: object) -> bool:
    return hasattr(source, "read") and not isinstance(source, Image.Image)


def read_open_file(file: IO[bytes]) -> bytes:
    if isinstance(file, io.TextIOBase):
        raise DarknetError("image", "the file is open in text mode", 'open it with mode "rb"')
    data = file.read()
    if not isinstance(data, BYTES_TYPES):
        message = f"expected bytes from {type(file).__name__}.read(), got {type(data).__name__}"
        raise DarknetError("image", message, "pass its frames or pixels as arrays")
    if not data:
        raise DarknetError("image", "the file is empty or at EOF", "seek to 0 first")
    return data


def encode_image(image: np.ndarray, suffix: str, location: object = "image") -> bytes:
    if not cv2.haveImageWriter(f"x{suffix}"):
        raise DarknetError(location, f"unsupported image suffix {suffix!r}", "use .jpg or .png")
    is_encoded, data = cv2.imencode(suffix, image)
    if not is_encoded:
        height, width = image.shape[:2]
        raise DarknetError(location, f"cannot encode a {width}x{height} image as {suffix}")
    return data.tobytes()


def write_image(path: PathLike, image: np.ndarray) -> None:
    write_bytes(path, encode_image(image, Path(path).suffix.lower(), path), durable=False)
