"""Non-maximum suppression (NMS): of several boxes on one object, keep the highest-scoring box.

This is the reference implementation. Detection runs `fast_nms.py`, which is tested against it.
"""

from typing import Any

import numpy as np

from darknet_py.yolo.boxes import Array, compute_centre_distance, compute_iou


def apply_greedy_nms(
    boxes: np.ndarray, scores: np.ndarray, conf: float, threshold: float, beta: float | None = None
) -> list[tuple[int, int]]:
    """Return the (box index, class id) pairs that NMS keeps, by decreasing score.

    Args:
        boxes: (N, 4) corners.
        scores: (N, classes) scores.
        conf: A box is a candidate in every class in which its score exceeds this value.
        threshold: The maximum overlap between two kept boxes of one class.
        beta: The exponent of DIoU-NMS, or None for plain IoU.
    """
    kept_pairs = []
    for class_id, class_scores in enumerate(scores.T):
        candidates = [index for index in np.argsort(-class_scores) if class_scores[index] > conf]
        while candidates:
            best_index, *remaining_indices = candidates
            kept_pairs.append((best_index, class_id))
            candidates = [
                index
                for index in remaining_indices
                if compute_overlap(boxes[best_index], boxes[index], beta) <= threshold
            ]
    return sorted(kept_pairs, key=lambda pair: scores[pair], reverse=True)


def compute_overlap(a: Array, b: Array, beta: float | None, xp: Any = np) -> Array:
    """Return the IoU. DIoU-NMS subtracts distance^`beta`, so that adjacent objects are kept."""
    iou = compute_iou(a, b, xp)
    return iou if beta is None else iou - compute_centre_distance(a, b, xp) ** beta
