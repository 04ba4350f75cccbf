"""Drawing boxes and contact sheets, and showing images in a window."""

import colorsys
import math
import os
import sys
from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np

from darknet_py.base.errors import DarknetError
from darknet_py.media.arrays import convert_to_image
from darknet_py.media.text_rendering import DEFAULT_FONT, find_font, find_name_font, render_text

SHEET_IMAGE_COUNT = 12
CAPTION_HEIGHT, MIN_CAPTION_WIDTH = 20, 160  # pixels
_LABEL_OFFSETS = (0, 1, -1, 2, -2, 3, -3, 4, -4, 5, 6, 7, 8, 9, 10)  # in half label heights, down


def get_class_color(class_id: int) -> tuple[int, ...]:
    """Return a BGR color. Golden-ratio hue steps keep consecutive class ids distinct."""
    rgb = colorsys.hsv_to_rgb((0.3 + class_id * 0.618034) % 1, 0.7, 1)
    return tuple(round(255 * value) for value in reversed(rgb))


def draw_boxes(
    image: np.ndarray,
    xyxy: np.ndarray,
    class_id: np.ndarray,
    names: Sequence[str],
    confidence: np.ndarray | None = None,
    tracker_id: np.ndarray | None = None,
) -> np.ndarray:
    """Return a BGR copy of `image` with the (N, 4) `xyxy` pixel boxes drawn, the first on top."""
    canvas = convert_to_image(image).copy()
    height, width = canvas.shape[:2]
    font_size = max(11, round((width * height) ** 0.5 / 42))
    thickness = max(1, round(font_size / 7))
    boxes, class_ids = np.rint(xyxy).astype(int).tolist(), class_id.tolist()
    for (x1, y1, x2, y2), box_class_id in zip(reversed(boxes), reversed(class_ids), strict=True):
        cv2.rectangle(canvas, (x1, y1), (x2, y2), get_class_color(box_class_id), thickness)
    occupied = np.zeros((height, width), bool)
    for index, ((left, top, _, _), box_class_id) in enumerate(zip(boxes, class_ids, strict=True)):
        font = find_name_font(names[box_class_id][:60])
        text = names[box_class_id][:60] if font else f"#{box_class_id}"
        text += "" if tracker_id is None else f" #{tracker_id[index]}"
        text += "" if confidence is None else f" {confidence[index]:.0%}"
        color = get_class_color(box_class_id)
        label = render_text(text, font or DEFAULT_FONT, font_size, color, thickness)[
            :height, :width
        ]
        label_height, label_width, _ = label.shape
        x = max(0, min(left - thickness // 2, width - label_width))
        y = _find_label_y(occupied[:, x : x + label_width], top - label_height, label_height)
        if y is not None:  # omit a label that would overlap; the box color still shows the class
            occupied[y : y + label_height, x : x + label_width] = True
            canvas[y : y + label_height, x : x + label_width] = label
    return canvas


def _find_label_y(occupied: np.ndarray, preferred_y: int, height: int) -> int | None:
    """Return the nearest y to `preferred_y` where a label `height` pixels high overlaps no other.

    Return None if every offset in _LABEL_OFFSETS overlaps the `occupied` mask.
    """
    start_y = max(0, min(preferred_y, len(occupied) - height))
    for offset in _LABEL_OFFSETS:
        y = start_y + offset * height // 2
        is_in_bounds = y == start_y or 0 <= y <= len(occupied) - height
        if is_in_bounds and not occupied[y : y + height].any():
            return y
    return None


def create_contact_sheet(
    images: Sequence[np.ndarray], image_paths: Sequence[Path], column_count: int = 4
) -> np.ndarray:
    """Return a grid of the BGR `images`, each captioned with the end of its path."""
    height, width = np.max([image.shape[:2] for image in images], axis=0).tolist()
    cell_height, cell_width = height + CAPTION_HEIGHT + 4, max(width, MIN_CAPTION_WIDTH) + 4
    column_count = min(column_count, len(images))
    sheet = np.full(
        (math.ceil(len(images) / column_count) * cell_height, column_count * cell_width, 3),
        255,
        np.uint8,
    )
    for index, (image, image_path) in enumerate(zip(images, image_paths, strict=True)):
        top, left = (
            index // column_count * cell_height + CAPTION_HEIGHT,
            index % column_count * cell_width + 2,
        )
        sheet[top : top + image.shape[0], left : left + image.shape[1]] = image
        caption = _render_caption(Path(*image_path.parts[-2:]).as_posix(), cell_width - 4)
        sheet[top - len(caption) : top, left : left + caption.shape[1]] = caption
    return sheet


def _render_caption(text: str, width: int) -> np.ndarray:
    font = find_font(text)
    text, font_size = text if font else ascii(text)[1:-1], CAPTION_HEIGHT - 7
    font, white = font or DEFAULT_FONT, (255, 255, 255)
    while (caption := render_text(text, font, font_size, white)).shape[1] > width:
        text = f"...{text[4:]}"  # keep the end, where file names differ
    return caption


def require_display() -> None:
    """Raise DarknetError if no window can be opened. Without a display, Qt aborts the process."""
    has_display = sys.platform != "linux" or {"DISPLAY", "WAYLAND_DISPLAY"} & {*os.environ}
    if not has_display or not cv2.currentUIFramework():
        message = "OpenCV was built without GUI support" if has_display else "there is no display"
        raise DarknetError("--show", message, "save the results with --out DIR instead")


def show_image(image: np.ndarray, wait: bool, title: str = "darknet_py") -> None:
    """Show `image`, blocking until a key press if `wait`. Q or Escape raises KeyboardInterrupt."""
    cv2.imshow(title, image)
    if cv2.waitKey(0 if wait else 1) in (ord("q"), 27):
        raise KeyboardInterrupt
