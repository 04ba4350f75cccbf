"""Box geometry. Boxes are (..., 4) corners, x1 y1 x2 y2, and pairs of them broadcast.

`xp` is the arrays' module, numpy or torch, so that detection and the loss use the same formulas.
"""

from math import pi
from typing import Any

import numpy as np

type Array = Any
EPSILON = 1e-12


def to_corners(centre: Array, size: Array, xp: Any = np) -> Array:
    return xp.concatenate([centre - size / 2, centre + size / 2], -1)


def get_centres(boxes: Array) -> Array:
    return (boxes[..., :2] + boxes[..., 2:]) / 2


def get_sizes(boxes: Array) -> Array:
    return boxes[..., 2:] - boxes[..., :2]


def compute_area(boxes: Array) -> Array:
    return (boxes[..., 2] - boxes[..., 0]) * (boxes[..., 3] - boxes[..., 1])


def compute_intersection(a: Array, b: Array, xp: Any = np) -> Array:
    width = xp.minimum(a[..., 2], b[..., 2]) - xp.maximum(a[..., 0], b[..., 0])
    height = xp.minimum(a[..., 3], b[..., 3]) - xp.maximum(a[..., 1], b[..., 1])
    return width.clip(min=0) * height.clip(min=0)


def compute_iou(a: Array, b: Array, xp: Any = np) -> Array:
    """Return the intersection over union: 1 for equal boxes, and 0 for disjoint boxes."""
    intersection = compute_intersection(a, b, xp)
    return intersection / (compute_area(a) + EPSILON + compute_area(b) - intersection)


def compute_shape_iou(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Return the IoU of (..., 2) widths and heights, with the boxes aligned at one corner."""
    intersection = np.minimum(a[..., 0], b[..., 0]) * np.minimum(a[..., 1], b[..., 1])
    return intersection / (a[..., 0] * a[..., 1] + EPSILON + b[..., 0] * b[..., 1] - intersection)


def compute_enclosing_box(a: Array, b: Array, xp: Any = np) -> Array:
    """Return the smallest box that contains both `a` and `b`."""
    top_left, bottom_right = xp.minimum(a[..., :2], b[..., :2]), xp.maximum(a[..., 2:], b[..., 2:])
    return xp.concatenate([top_left, bottom_right], -1)


def compute_centre_distance(a: Array, b: Array, xp: Any = np) -> Array:
    """Return the squared centre distance divided by the squared diagonal of the enclosing box."""
    distance = diagonal = 0
    for start, end in ((0, 2), (1, 3)):  # x, then y
        distance += (a[..., start] + a[..., end] - b[..., start] - b[..., end]) ** 2 / 4
        extent = xp.maximum(a[..., end], b[..., end]) - xp.minimum(a[..., start], b[..., start])
        diagonal += extent**2
    return distance / (diagonal + EPSILON)


def compute_giou(a: Array, b: Array, xp: Any = np) -> Array:
    """Return generalised IoU: IoU minus the fraction of the enclosing box outside the union."""
    union = compute_area(a) + compute_area(b) - compute_intersection(a, b, xp)
    return compute_iou(a, b, xp) - (
        1 - union / (compute_area(compute_enclosing_box(a, b, xp)) + EPSILON)
    )


def compute_diou(a: Array, b: Array, xp: Any = np) -> Array:
    """Return distance IoU: IoU minus the normalized squared distance between the centres."""
    return compute_iou(a, b, xp) - compute_centre_distance(a, b, xp)


def compute_ciou(a: Array, b: Array, xp: Any = np) -> Array:
    """Return complete IoU: DIoU minus a penalty for different aspect ratios."""
    angle_a, angle_b = (
        xp.arctan2(size[..., 0], size[..., 1]) for size in (get_sizes(a), get_sizes(b))
    )
    aspect = 4 / pi**2 * (angle_a - angle_b) ** 2
    weight = aspect / (1 - compute_iou(a, b, xp) + aspect + 1e-7)
    return compute_diou(a, b, xp) - weight * aspect


IOU_MEASURES = {
    "iou": compute_iou,
    "giou": compute_giou,
    "diou": compute_diou,
    "ciou": compute_ciou,
}
