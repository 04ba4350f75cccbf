"""Resizing an image to the network input as Darknet does, and mapping boxes between the two."""

from typing import Any, NamedTuple

import cv2
import numpy as np

from darknet_py.media.arrays import swap_red_and_blue
from darknet_py.network.graph import Graph

PADDING_VALUE = 128  # Darknet fills with 0.5
WARP_SIDE_LIMIT = 32_767  # cv2.warpAffine requires each source side to be smaller


def warp_image(
    image: np.ndarray, start: Any, step: Any, size: tuple[int, int], fill: Any = None
) -> np.ndarray:
    """Sample `image` bilinearly at start + step * (x, y), for an output of `size` (width, height).

    Samples outside the image are `fill`, or the edge pixel if `fill` is None.
    """
    stride = max(image.shape) // WARP_SIDE_LIMIT + 1
    matrix = np.array([[step[0], 0, start[0]], [0, step[1], start[1]]]) / stride
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    border = cv2.BORDER_REPLICATE if fill is None else cv2.BORDER_CONSTANT
    result = cv2.warpAffine(image[::stride, ::stride], matrix, size, None, flags, border, fill or 0)
    return result.reshape(size[1], size[0], -1)


class Resize(NamedTuple):
    """An image's source size, its scaled size, and the size of the input it is centered in."""

    source: tuple[int, int]  # all three are (width, height) in pixels
    scaled: tuple[int, int]
    canvas: tuple[int, int]

    @classmethod
    def from_sizes(
        cls, width: int, height: int, canvas: tuple[int, int], letter_box: bool
    ) -> Resize:
        scaled_width, scaled_height = canvas
        if letter_box and scaled_width * height < scaled_height * width:
            scaled_height = max(1, height * scaled_width // width)
        elif letter_box:
            scaled_width = max(1, width * scaled_height // height)
        return cls((width, height), (scaled_width, scaled_height), canvas)

    def resize_image(self, image: np.ndarray) -> np.ndarray:
        """Resize bilinearly with aligned corners, and pad. cv2.resize shifts scores by 0.04."""
        (scaled_width, scaled_height), (canvas_width, canvas_height) = self.scaled, self.canvas
        if self.scaled != self.source:
            steps = [
                (source_side - 1) / max(scaled_side - 1, 1)
                for source_side, scaled_side in zip(
                    self.source, (scaled_width, scaled_height), strict=True
                )
            ]
            image = warp_image(image, (0, 0), steps, (scaled_width, scaled_height))
        if self.scaled != self.canvas:
            left, top = (canvas_width - scaled_width) // 2, (canvas_height - scaled_height) // 2
            margins = (
                top,
                canvas_height - scaled_height - top,
                left,
                canvas_width - scaled_width - left,
            )
            image = cv2.copyMakeBorder(
                image, *margins, cv2.BORDER_CONSTANT, value=(PADDING_VALUE,) * 4
            )
        return image.reshape(canvas_height, canvas_width, -1)

    def map_boxes_to_input(self, boxes: np.ndarray) -> np.ndarray:
        """Convert (N, 4) xyxy `boxes` from normalized image coordinates to input pixels."""
        scaled, canvas = np.array(self.scaled * 2), np.array(self.canvas * 2)
        return boxes * scaled + (canvas - scaled) // 2

    def map_boxes_to_source(self, boxes: np.ndarray) -> np.ndarray:
        """Convert (N, 4) xyxy `boxes` from normalized input coordinates to image pixels."""
        source, scaled, canvas = np.array([size * 2 for size in self], np.float32)
        return (boxes * canvas - (canvas - scaled) / 2) * (source / scaled)


def prepare_network_input(image: np.ndarray, graph: Graph) -> tuple[np.ndarray, Resize]:
    """Convert a BGR `image` to an (H, W, C) uint8 RGB engine input. Also return its Resize."""
    resize = Resize.from_sizes(image.shape[1], image.shape[0], graph.input.size, graph.letter_box)
    return swap_red_and_blue(resize.resize_image(image)), resize


def downscale_to_fit(image: np.ndarray, max_side: int) -> tuple[np.ndarray, float]:
    """Return `image` downscaled to at most `max_side` pixels per side, and the scale factor."""
    height, width = image.shape[:2]
    scale = min(1, max_side / max(width, height))
    size = max(1, round(width * scale)), max(1, round(height * scale))
    return cv2.resize(image, size, interpolation=cv2.INTER_AREA), scale
