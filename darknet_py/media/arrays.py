"""In-memory images. The internal format is an upright (H, W, C) uint8 array in BGR order."""

import sys
from typing import Any

import cv2
import numpy as np
from PIL import Image, ImageOps

from darknet_py.base.errors import DarknetError, enforce_limit
from darknet_py.network import limits

_COLOR_CONVERSIONS = {(1, 3): cv2.COLOR_GRAY2BGR, (3, 1): cv2.COLOR_BGR2GRAY}

# The fractions of the dtype's range up to which values are fully stretched, and from which never.
STRETCHED_SPANS = (0.25, 0.45)  # 14-bit values in uint16 are just below the first
HIGHLIGHT_PERCENT, HIGHLIGHT_HEADROOM = 2, 1.25  # of the pixels; relative to the span of the others
MIN_SIGNAL_TO_NOISE = 25
LIGHT_FOREGROUND_THRESHOLD = 224  # a foreground entirely above this value is invisible on white


def convert_to_image(
    source: Any, channels: int = 3, rgb: bool = False, location: object = "image"
) -> np.ndarray:
    """Convert a PIL image, an array or a tensor to an (H, W, `channels`) uint8 BGR image.

    `rgb` marks an array as RGB. `location` identifies the image in error messages.
    """
    if isinstance(source, Image.Image):
        return normalize_pixels(get_pillow_pixels(source, channels), channels, location)
    if source is None:
        raise DarknetError(
            location,
            "expected an image, got None",
            "cv2.imread returns None for an unreadable file",
        )
    if isinstance(source, list | tuple):
        raise DarknetError(
            location,
            f"expected one image, got a {type(source).__name__}",
            "pass an array, or multiple images to stream()",
        )
    if is_tensor(source):
        source, rgb = _convert_tensor(source, location), True
    image = np.asarray(source)
    image = image[..., None] if image.ndim == 2 else image
    if image.ndim != 3 or image.size == 0 or image.shape[2] not in (1, 3, 4):
        message = f"expected an (H, W, 3) array or a PIL image, got {type(source).__name__}"
        hint = ""
        if image.ndim == 4:
            hint = "pass multiple images to stream()"
        elif image.ndim == 3 and len(image) in (1, 3, 4):
            hint = "for (C, H, W), pass image.transpose(1, 2, 0), and rgb=True if it is RGB"
        raise DarknetError(location, f"{message} of shape {image.shape}", hint)
    enforce_limit(location, "pixels", image.shape[0] * image.shape[1], limits.MAX_IMAGE_PIXELS)
    if image.dtype not in (np.uint8, np.uint16):
        image = _convert_numeric_array(image, location)
    return normalize_pixels(swap_red_and_blue(image) if rgb else image, channels, location)


def is_tensor(source: object) -> bool:
    """Return whether `source` is a torch tensor, without importing torch."""
    return isinstance(source, getattr(sys.modules.get("torch"), "Tensor", ()))


def _convert_tensor(tensor: Any, location: object) -> np.ndarray:
    """Convert a (C, H, W), (1, C, H, W) or (H, W) tensor to an (H, W, C) array."""
    shape = tuple(tensor.shape)
    if len(shape) == 4 and shape[0] > 1:
        raise DarknetError(
            location, f"expected one image, got shape {shape}", "pass a batch to stream()"
        )
    if len(shape) not in (2, 3, 4) or (len(shape) > 2 and shape[-3] not in (1, 3, 4)):
        hint = "for (H, W, C), pass tensor.permute(2, 0, 1), in RGB order"
        raise DarknetError(location, f"expected a (C, H, W) tensor, got shape {shape}", hint)
    tensor = tensor.float() if tensor.is_floating_point() else tensor  # NumPy has no bfloat16
    return tensor.reshape(-1, *shape[-2:]).permute(1, 2, 0).contiguous().numpy(force=True)


def normalize_pixels(pixels: np.ndarray, channels: int, location: object) -> np.ndarray:
    """Convert grayscale, BGR or BGRA `pixels` of any bit depth to (H, W, `channels`) uint8."""
    pixels = pixels.reshape(*pixels.shape[:2], -1)
    is_transparent = pixels.shape[2] == 4 and channels != 4
    image = composite_alpha(pixels) if is_transparent else convert_to_uint8(pixels)
    actual_channels = image.shape[2]
    if actual_channels != channels:
        if (actual_channels, channels) not in _COLOR_CONVERSIONS:
            raise DarknetError(
                location, f"the model expects {channels} channels, got {actual_channels}"
            )
        image = cv2.cvtColor(image, _COLOR_CONVERSIONS[actual_channels, channels])
    return image.reshape(*image.shape[:2], channels)


def get_pillow_pixels(pillow_image: Image.Image, channels: int) -> np.ndarray:
    pillow_image = ImageOps.exif_transpose(pillow_image)
    if pillow_image.mode.startswith(("I", "F")):  # 16/32-bit grayscale: convert() would clip at 255
        return np.asarray(pillow_image, np.uint16 if pillow_image.mode.startswith("I;16") else None)
    mode = "RGBA" if channels == 4 or pillow_image.has_transparency_data else "RGB"
    return swap_red_and_blue(np.asarray(pillow_image.convert(mode)))


def swap_red_and_blue(image: np.ndarray) -> np.ndarray:
    conversion_code = {3: cv2.COLOR_BGR2RGB, 4: cv2.COLOR_BGRA2RGBA}.get(image.shape[2])
    return image if conversion_code is None else cv2.cvtColor(image, conversion_code)


def _convert_numeric_array(image: np.ndarray, location: object) -> np.ndarray:
    """Convert a user-supplied float or integer array, in 0..1 or 0..255, to uint8."""
    if image.dtype.kind not in "fiub" or not 0 <= image.min() <= image.max() <= 255:
        hint = "pass uint8 or uint16 values, or floats in 0..1 or 0..255 with no mean subtracted"
        raise DarknetError(
            location,
            f"expected values in 0..255, got {image.dtype} values outside that range",
            hint,
        )
    is_normalized = image.dtype.kind in "fb" and image.max() < 1.5  # resampling can overshoot 1
    return np.rint(image * (255.0 if is_normalized else 1.0)).clip(0, 255).astype(np.uint8)


def convert_to_uint8(pixels: np.ndarray) -> np.ndarray:
    """Scale (H, W, C) `pixels` from the range of their dtype to uint8.

    An image that spans little of that range (10-bit, 12-bit, thermal) is min-max normalized.
    """
    if pixels.dtype == np.uint8:
        return pixels
    if pixels.dtype != np.uint16:
        pixels = pixels.astype(np.float32)
        finite = np.isfinite(pixels)
        pixels[~finite] = pixels[finite].min() if finite.any() else 0
    low, high = _estimate_value_range(pixels)
    full_scale = 65535 if pixels.dtype == np.uint16 else 1 if high < 1.5 else 255
    if low >= -0.01 * full_scale and high <= max(1.5, 1.01 * full_scale):
        low, high = _exclude_highlights(pixels, low, high)
        # The stretch fades out as the span grows, so that similar images look similar.
        weight = np.interp((high - low) / full_scale, STRETCHED_SPANS, (1, 0)) * (low < high)
        if not weight and pixels.dtype == np.uint16:
            return (pixels >> 8).astype(np.uint8)
        low, high = weight * low, weight * high + (1 - weight) * full_scale
    elif low == high:
        low, high = 0, full_scale
    scaled = (pixels - np.float32(low)) * np.float32(255 / (high - low))
    return np.rint(scaled, out=scaled).clip(0, 255).astype(np.uint8)


def _estimate_value_range(pixels: np.ndarray) -> tuple[float, float]:
    """Return the minimum and maximum, excluding isolated hot pixels and a no-data outlier."""
    filtered = cv2.medianBlur(np.ascontiguousarray(pixels), 3)
    low, high = float(filtered.min()), float(filtered.max())
    if low == high:
        return float(pixels.min()), float(pixels.max())
    interior_values = filtered[(filtered > low) & (filtered < high)]
    if interior_values.size and (
        span := float(interior_values.max()) - float(interior_values.min())
    ):
        low = float(interior_values.min()) if interior_values.min() - low > span else low
        high = float(interior_values.max()) if high - interior_values.max() > span else high
    return low, high


def _exclude_highlights(pixels: np.ndarray, low: float, high: float) -> tuple[float, float]:
    """Return the range `low` to `high`, without a small area that is far brighter than the rest.

    If the rest is only noise, the bright area is the subject, and the range keeps it.
    """
    step = max(pixels.shape[:2]) // 512 + 1
    rows = pixels[::step].astype(np.float32)
    if (span := float(np.percentile(rows[:, ::step], 100 - HIGHLIGHT_PERCENT)) - low) <= 0:
        return low, high
    noise = np.median(abs(np.diff(rows, axis=1, prepend=0)))
    return low, min(high, low + max(HIGHLIGHT_HEADROOM * span, MIN_SIGNAL_TO_NOISE * float(noise)))


def composite_alpha(pixels: np.ndarray) -> np.ndarray:
    """Composite BGRA `pixels` onto white (black for a white foreground) as 8-bit BGR."""
    bgr, alpha = convert_to_uint8(cv2.cvtColor(pixels, cv2.COLOR_BGRA2BGR)), pixels[..., 3]
    max_alpha = np.iinfo(alpha.dtype).max if alpha.dtype.kind == "u" else 1
    if alpha.min() == max_alpha or alpha.max() == 0:  # screenshots leave alpha at 0
        return bgr
    opacity = (alpha / np.float32(max_alpha)).clip(0, 1)
    foreground = bgr[opacity > opacity.max() / 2]
    background = np.full_like(
        bgr, 0 if np.percentile(foreground, 5) > LIGHT_FOREGROUND_THRESHOLD else 255
    )
    return cv2.blendLinear(bgr, background, opacity, 1 - opacity)
