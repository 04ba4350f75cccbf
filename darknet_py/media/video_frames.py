"""Conversion of a decoded video frame to the BGR image that a player would show."""

import threading
from functools import cache

import av
import cv2
import numpy as np
from av.video.reformatter import ColorRange, VideoReformatter

from darknet_py.base.errors import DarknetError
from darknet_py.media.arrays import normalize_pixels

# FFmpeg's ids, from ITU-T H.273.
_BT709, _BT601, _YCGCO, _BT2020 = 1, 6, 8, 9  # matrices; the last is also a set of primaries
_UNSPECIFIED, _BT2020_VARIANTS = (2, 3, 12), (10, 13)  # matrices; 12 follows from the primaries
_PQ, _HLG = 16, 18  # transfer functions
_MAX_SD_WIDTH, _MAX_SD_HEIGHT = 1279, 576  # players assume BT.709 for a larger untagged video
# Linear BT.2020 to linear BT.709 (ITU-R BT.2407), in BGR order.
_GAMUT_MATRIX = np.array(
    [[1.1187, -0.1006, -0.0182], [-0.0083, 1.1329, -0.1246], [-0.0728, -0.5876, 1.6605]], np.float32
)
_HDR_WHITE = 203  # the nits of diffuse white (ITU-R BT.2408)
_KNEE = 0.5  # of diffuse white; brighter light is compressed

_thread_state = threading.local()  # a VideoReformatter is slow to create and not thread-safe


def convert_frame_to_bgr(frame: av.VideoFrame) -> np.ndarray:
    """Apply the frame's colour signalling, bit depth and display matrix."""
    bit_depth = max(component.bits for component in frame.format.components)
    if frame.colorspace == _YCGCO:
        image = _convert_ycgco(frame)
    elif frame.color_trc in (_PQ, _HLG) or frame.color_primaries == _BT2020:
        image = _convert_to_standard_range(_reformat_frame(frame, "rgb48le")[..., ::-1], frame)
    elif bit_depth > 8 and (frame.format.name.startswith("gray") or frame.format.is_rgb):
        # As in a 16-bit image, a sensor's values may fill only a small part of the range.
        pixels = _reformat_frame(frame, "rgb48le")[..., ::-1]
        image = normalize_pixels(np.ascontiguousarray(pixels), 3, "video")
    else:
        image = _reformat_frame(frame, "bgr24")
    return np.ascontiguousarray(_apply_display_matrix(image, frame))


def _reformat_frame(frame: av.VideoFrame, pixel_format: str) -> np.ndarray:
    if not hasattr(_thread_state, "reformatter"):
        _thread_state.reformatter = VideoReformatter()
    frame.colorspace = _choose_matrix(frame)
    try:
        return _thread_state.reformatter.reformat(
            frame, format=pixel_format, threads=1
        ).to_ndarray()
    except av.FFmpegError as error:
        message = f"unsupported colour matrix {frame.colorspace} for {frame.format.name}"
        raise DarknetError("video", message, "encode the video as BT.709") from error


def _choose_matrix(frame: av.VideoFrame) -> int:
    """Return the frame's colour matrix, or the nearest one that FFmpeg converts."""
    if frame.colorspace in _BT2020_VARIANTS:
        return _BT2020
    if frame.colorspace not in _UNSPECIFIED or frame.format.name.startswith("yuvj"):  # JPEG's
        return frame.colorspace
    if frame.color_primaries == _BT2020:
        return _BT2020
    return _BT709 if frame.width > _MAX_SD_WIDTH or frame.height > _MAX_SD_HEIGHT else _BT601


def _convert_ycgco(frame: av.VideoFrame) -> np.ndarray:
    frame.colorspace = _BT709  # so that FFmpeg only resamples the planes
    planes = frame.reformat(format="yuv444p", dst_color_range=ColorRange.JPEG).to_ndarray()
    luma, green, orange = planes.astype(np.int16) - np.array([0, 128, 128])[:, None, None]
    channels = luma - green - orange, luma + green, luma - green + orange
    return np.dstack(channels).clip(0, 255).astype(np.uint8)


def _convert_to_standard_range(pixels: np.ndarray, frame: av.VideoFrame) -> np.ndarray:
    """Map 16-bit HDR or wide-gamut `pixels` to 8-bit sRGB."""
    light = _create_light_table(frame.color_trc)[pixels]
    if frame.color_primaries == _BT2020:
        light = cv2.transform(light, _GAMUT_MATRIX)
    if frame.color_trc in (_PQ, _HLG):
        excess = np.maximum(light - _KNEE, 0)
        light += excess * (1 - _KNEE) / (excess + 1 - _KNEE) - excess
    return cv2.convertScaleAbs(cv2.pow(light.clip(0, 1), 1 / 2.2), alpha=255)


@cache
def _create_light_table(transfer: int) -> np.ndarray:
    """Return the linear light of each 16-bit value, where 1 is diffuse white (ITU-R BT.2100)."""
    signal = np.linspace(0, 1, 2**16)
    if transfer == _PQ:
        power = signal ** (1 / 78.84375)
        ratio = np.maximum(power - 0.8359375, 0) / (18.8515625 - 18.6875 * power)
        light = 10_000 * ratio ** (1 / 0.1593017578125) / _HDR_WHITE
    elif transfer == _HLG:
        highlights = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
        light = 1000 * np.where(signal <= 0.5, signal**2 / 3, highlights) ** 1.2 / _HDR_WHITE
    else:
        light = signal**2.2
    return light.astype(np.float32)


def _apply_display_matrix(image: np.ndarray, frame: av.VideoFrame) -> np.ndarray:
    """Rotate and mirror `image`. The matrix maps (x, y) to (a x + c y, b x + d y)."""
    if (side_data := frame.side_data.get("DISPLAYMATRIX")) is None:
        return image
    a, b, _, c, d, *_ = np.frombuffer(bytes(side_data), np.int32).tolist()
    if abs(b) > abs(a):
        image, a, d = image.swapaxes(0, 1), c, b
    return image[:: -1 if d < 0 else 1, :: -1 if a < 0 else 1]
