"""Task-aligned assignment, in which the predictions select the positives (TOOD, Feng et al., 2021).

candidates  An object's candidates are the predictions of all heads in the 3x3 cells around its
            centre whose anchor is within a factor of 4 of its width and of its height.
positives   They are its 4 candidates with the highest predicted score^0.5 · IoU^3. A prediction
            that two objects select is assigned to the object with the higher IoU.

So the prediction with the highest score is also trained on the box, and NMS keeps the best box.
"""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from darknet_py.yolo.assignment import get_anchor_sizes, get_prediction_index
from darknet_py.yolo.box_coder import decode_boxes, decode_scores
from darknet_py.yolo.boxes import compute_iou, to_corners
from darknet_py.yolo.head_output import HeadOutput
from darknet_py.yolo.targets import Targets

NEIGHBOUR_OFFSETS = np.array([(x, y) for y in (-1, 0, 1) for x in (-1, 0, 1)])
MAX_SIZE_RATIO = 4
POSITIVES_PER_OBJECT = 4
SCORE_POWER, IOU_POWER = 0.5, 3


@dataclass(frozen=True)
class Matches:
    """The pairs of each of N objects with each of its C candidates in one head."""

    index: tuple[Tensor, Tensor]  # image index and prediction index, each (N, C)
    predictions: Tensor  # (N, C, values) raw outputs
    boxes: Tensor  # (N, C, 4) decoded corners
    quality: Tensor  # (N, C) the IoU of a positive with its object, otherwise 0


def assign_by_alignment(outputs: list[HeadOutput], targets: Targets) -> list[Matches]:
    """Return each head's matches.

    Their shapes do not depend on the predicted values, so no step synchronizes with the GPU.
    """
    size_ratios = [_compute_size_ratios(output, targets) for output in outputs]
    # If no anchor is within MAX_SIZE_RATIO of an object, the nearest anchor is accepted.
    max_ratio = np.hstack(size_ratios).min(1, keepdims=True).clip(min=MAX_SIZE_RATIO)
    candidates = [
        _find_candidate_matches(output, targets, size_ratio <= max_ratio)
        for output, size_ratio in zip(outputs, size_ratios, strict=True)
    ]
    alignments = [
        _compute_alignment(output, matches, targets)
        for output, matches in zip(outputs, candidates, strict=True)
    ]
    alignment = torch.cat(alignments, 1)
    top_indices = alignment.topk(min(POSITIVES_PER_OBJECT, alignment.shape[1])).indices
    selection_mask = torch.zeros_like(alignment).scatter(1, top_indices, 1)
    head_masks = selection_mask.split([head_alignment.shape[1] for head_alignment in alignments], 1)
    return [
        _resolve_conflicts(output, replace(matches, quality=matches.quality * head_mask))
        for output, matches, head_mask in zip(outputs, candidates, head_masks, strict=True)
    ]


def compute_prediction_quality(output: HeadOutput, matches: Matches) -> Tensor:
    """Return (images, predictions): the maximum quality over each prediction's matches."""
    image_indices, prediction_indices = matches.index
    flat_indices = (image_indices * output.predictions.shape[1] + prediction_indices).flatten()
    zeros = matches.quality.new_zeros(output.predictions.shape[:2])
    return (
        zeros.flatten()
        .scatter_reduce(0, flat_indices, matches.quality.flatten(), "amax")
        .view_as(zeros)
    )


def _compute_size_ratios(output: HeadOutput, targets: Targets) -> np.ndarray:
    """Return (N, anchors): the larger of the factors by which the widths and the heights differ."""
    anchors = get_anchor_sizes(output)[list(output.head.mask)]
    ratio = targets.size[:, None] * output.input_shape.size / anchors
    return np.maximum(ratio, 1 / ratio).max(2)


def _find_candidate_matches(
    output: HeadOutput, targets: Targets, is_within_ratio: np.ndarray
) -> Matches:
    """Match each object with every anchor in the cells around it. Non-candidates have quality 0."""
    anchor_indices = np.arange(len(output.head.mask)).repeat(len(NEIGHBOUR_OFFSETS))
    offsets = np.tile(NEIGHBOUR_OFFSETS, (len(output.head.mask), 1)) / output.map_shape.size
    points = targets.centre.clip(max=1 - 1e-9)[:, None] + offsets
    is_candidate = is_within_ratio[:, anchor_indices] & ((points >= 0) & (points < 1)).all(2)
    prediction_indices = get_prediction_index(output, anchor_indices, points.clip(0, 1))
    index = (
        output.to_tensor(targets.image_index[:, None].repeat(len(anchor_indices), 1)),
        output.to_tensor(prediction_indices),
    )

    predictions = output.predictions[index]
    boxes = to_corners(
        *decode_boxes(predictions, output.grid.select_predictions(index[1]), output.head, torch),
        torch,
    )
    target_boxes = output.to_tensor(to_corners(targets.centre, targets.size))[:, None]
    quality = compute_iou(boxes.detach(), target_boxes, torch) * output.to_tensor(is_candidate)
    return Matches(index, predictions, boxes, quality)


def _compute_alignment(output: HeadOutput, matches: Matches, targets: Targets) -> Tensor:
    objectness, classes = decode_scores(matches.predictions.detach(), output.head, torch)
    class_probability = classes.take_along_dim(output.to_tensor(targets.class_id)[:, None, None], 2)
    # The epsilon ranks every candidate above every non-candidate.
    score = (objectness * class_probability)[..., 0] + 1e-9
    return score**SCORE_POWER * matches.quality**IOU_POWER


def _resolve_conflicts(output: HeadOutput, matches: Matches) -> Matches:
    """Keep each prediction's match of highest quality. Objects with identical boxes all keep it."""
    is_best_match = matches.quality == compute_prediction_quality(output, matches)[matches.index]
    return replace(matches, quality=matches.quality * is_best_match)
