"""The result of `apply_greedy_nms`, computed fast enough for thousands of candidates.

A box is often a candidate in many classes. So the overlap is computed once for each pair of boxes
and stored in bitsets: one AND then tests whether a box overlaps any kept box of its class.
"""

import warnings

import numpy as np

from darknet_py.network import limits
from darknet_py.yolo.boxes import compute_area, compute_iou
from darknet_py.yolo.nms import compute_overlap

BLOCK_SIZE = 64  # boxes compared with the rest at once; few enough to stay in the CPU cache


class CandidateLimitWarning(UserWarning):
    """The number of candidates above the confidence threshold exceeds the NMS limit."""


def apply_fast_nms(
    boxes: np.ndarray, scores: np.ndarray, conf: float, threshold: float, beta: float | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Return the box indices and class ids of the pairs that NMS keeps, by decreasing score.

    Non-finite boxes are dropped, and so are the lowest-scoring candidates beyond MAX_NMS_BOXES and
    MAX_NMS_SCORES.
    """
    max_scores = np.where(np.isfinite(boxes).all(1), scores.max(1), 0)
    candidates = _select_top_indices(max_scores, conf, limits.MAX_NMS_BOXES)
    candidates = candidates[np.argsort(compute_area(boxes[candidates]), kind="stable")]
    pairs = _select_top_indices(scores[candidates].ravel(), conf, limits.MAX_NMS_SCORES)
    box_indices, class_ids = np.divmod(pairs, scores.shape[1])

    overlap_bitsets = _compute_overlap_bitsets(boxes[candidates], threshold, beta)
    kept_bitsets = [0] * scores.shape[1]  # by class id
    kept_indices = []
    for pair_index, (box_index, class_id) in enumerate(
        zip(box_indices.tolist(), class_ids.tolist(), strict=True)
    ):
        if not overlap_bitsets[box_index] & kept_bitsets[class_id]:
            kept_bitsets[class_id] |= 1 << box_index
            kept_indices.append(pair_index)
    return candidates[box_indices[kept_indices]], class_ids[kept_indices]


def _select_top_indices(scores: np.ndarray, conf: float, limit: int) -> np.ndarray:
    """Return the indices of at most `limit` scores above `conf`, by decreasing score."""
    indices = np.flatnonzero(scores > conf)
    if len(indices) > limit:
        message = f"NMS uses only the {limit:,} highest-scoring candidates of an image; raise conf"
        warnings.warn(message, CandidateLimitWarning, stacklevel=1)
        indices = indices[np.argpartition(-scores[indices], limit)[:limit]]
    return indices[np.argsort(-scores[indices], kind="stable")]


def _compute_overlap_bitsets(boxes: np.ndarray, threshold: float, beta: float | None) -> list[int]:
    """Return an integer for each box, with bit j set if its overlap with box j is > `threshold`.

    `boxes` is sorted by increasing area. IoU is at most the ratio of the two areas, so each box is
    compared only with larger boxes of up to 1 / `threshold` times its area.
    """
    boxes = np.asfortranarray(boxes)  # each coordinate contiguous
    areas = compute_area(boxes)
    stop_indices = np.asarray(np.searchsorted(areas * threshold, areas, "right"))
    bitsets = np.zeros((len(boxes), (len(boxes) + 7) // 8), np.uint8)  # 8 boxes per byte
    for start in range(0, len(boxes), BLOCK_SIZE):
        rows = slice(start, min(start + BLOCK_SIZE, len(boxes)))
        columns = slice(start, stop_indices[rows.stop - 1])
        row_boxes, column_boxes = boxes[rows], boxes[columns]
        block = compute_iou(row_boxes[:, None], column_boxes) > threshold
        if beta is not None:  # DIoU <= IoU, so only these pairs can exceed the threshold
            i, j = np.divmod(np.flatnonzero(block), len(column_boxes))
            block[i, j] = compute_overlap(row_boxes[i], column_boxes[j], beta) > threshold
        for box_slice, bits in ((rows, block), (columns, block.T)):
            packed = np.packbits(bits, 1, "little")
            bitsets[box_slice, start // 8 :][:, : packed.shape[1]] |= packed
    return [int.from_bytes(row, "little") for row in bitsets]
