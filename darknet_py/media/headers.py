"""Reading an image's format, size and EXIF orientation from its header, without decoding it."""

import struct
from contextlib import suppress
from functools import lru_cache
from typing import IO, NamedTuple

import cv2
import numpy as np
from PIL import ExifTags, Image, ImageOps

from darknet_py.base.dependency_errors import require_modules
from darknet_py.base.errors import DarknetError, Problem, enforce_limit
from darknet_py.base.files import reject_placeholder
from darknet_py.network import limits

_FORMATS = ("JPEG", "PNG", "BMP", "PPM", "GIF", "WEBP", "TIFF", "AVIF", "JPEG2000")
# The exceptions that Pillow and its plugins raise for a corrupt file.
DECODING_ERRORS = (
    OSError,
    ValueError,
    SyntaxError,
    EOFError,
    TypeError,
    RuntimeError,
    struct.error,
)
_HEIC_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx")


class ExifTransform(NamedTuple):
    flip_vertically: bool
    flip_horizontally: bool
    transpose: bool  # after the flips

    def transform_image(self, image: np.ndarray) -> np.ndarray:
        if self.flip_vertically:
            image = cv2.flip(image, 0)
        if self.flip_horizontally:
            image = cv2.flip(image, 1)
        return cv2.transpose(image) if self.transpose else image


@lru_cache
def get_exif_transform(orientation: int) -> ExifTransform:
    """Derive the transform of an EXIF `orientation` from Pillow's result on a 3x2 image.

    Pillow defines the orientations. OpenCV applies them, because it is five times as fast.
    """
    stored = Image.fromarray(np.arange(6, dtype=np.uint8).reshape(2, 3))
    stored.getexif()[ExifTags.Base.Orientation] = orientation
    upright = ImageOps.exif_transpose(stored)
    row, column = divmod(int(np.asarray(upright)[0, 0]), stored.width)  # of the new top-left pixel
    return ExifTransform(row > 0, column > 0, upright.size != stored.size)


class ImageHeader(NamedTuple):
    format: str
    size: tuple[int, int]  # (width, height) after the EXIF transform
    transform: ExifTransform
    has_alpha: bool
    page_count: int


def read_header(file: IO[bytes], location: object) -> ImageHeader:
    hint = "downscale the image, or split it into tiles"
    try:
        image = open_pillow_image(file, location)
        is_jpeg = image.format in ("JPEG", "MPO")  # extra MPO frames are only previews
        page_count = 1 if is_jpeg else getattr(image, "n_frames", 1)
    except Image.DecompressionBombError as error:
        message = f"the image exceeds the limit of {limits.MAX_IMAGE_PIXELS:,} pixels"
        raise DarknetError(location, message, hint) from error
    except DECODING_ERRORS as error:
        hint = "save it as an 8-bit or 16-bit JPEG, PNG, WebP, BMP or TIFF"
        raise DarknetError(location, "invalid or unsupported image file", hint) from error
    enforce_limit(location, "pixels", image.width * image.height, limits.MAX_IMAGE_PIXELS, hint)
    transform, (width, height) = get_exif_transform(_read_orientation(image)), image.size
    size = (height, width) if transform.transpose else (width, height)
    image_format = "JPEG" if is_jpeg else image.format or ""
    return ImageHeader(image_format, size, transform, image.has_transparency_data, page_count)


def open_pillow_image(file: IO[bytes], location: object) -> Image.Image:
    file.seek(0)
    prefix = file.read(200)
    reject_placeholder(location, prefix)
    if prefix[4:8] != b"ftyp" or not any(brand in prefix[8:40] for brand in _HEIC_BRANDS):
        return Image.open(file, formats=_FORMATS)
    require_modules(location, "reading HEIC", "pillow_heif")
    from pillow_heif.as_plugin import HeifImageFile

    file.seek(0)
    return HeifImageFile(file)  # registering the plugin would change process-wide state


def create_multipage_problem(location: object, header: ImageHeader) -> Problem:
    message = f"only the first of its {header.page_count} pages is used"
    return Problem(str(location), message, "save each page as a separate file", group_key="pages")


def _read_orientation(image: Image.Image) -> int:
    """Return the EXIF orientation, or 1 if none. TIFF and HEIC decoders apply it themselves."""
    exif = Image.Exif()
    with suppress(*DECODING_ERRORS):
        exif.load(image.info.get("exif") or b"")
        if isinstance(orientation := exif.get(ExifTags.Base.Orientation), int):
            return orientation
    return 1
