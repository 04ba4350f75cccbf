"""The task-aligned loss. Darknet lacks it, but the weights it trains run in any Darknet tool.

    box        = 12·Σ over positives q·(1 - CIoU)
    objectness = Σ over all predictions BCE(t, q)
    class      = Σ over positives and classes q·BCE(t, 1 for its object's class and 0 for others)
    q = the IoU of a positive's predicted box with its object, and 0 for every other prediction

Each term is divided by Σq. Since q is the objectness target, a score reflects the box's IoU.
"""

import numpy as np
import torch
from torch import Tensor

from darknet_py.network.heads import Head
from darknet_py.yolo.aligned_assignment import (
    Matches,
    assign_by_alignment,
    compute_prediction_quality,
)
from darknet_py.yolo.assignment import find_crowd_predictions
from darknet_py.yolo.boxes import compute_ciou, to_corners
from darknet_py.yolo.head_output import HeadOutput
from darknet_py.yolo.losses.terms import LossTerms, binary_cross_entropy
from darknet_py.yolo.targets import Targets

BOX_WEIGHT = 12


def compute_aligned_loss(outputs: list[HeadOutput], targets: Targets) -> LossTerms:
    """Return the terms summed over all heads, since positives are selected across heads."""
    matches = assign_by_alignment(outputs, targets)
    terms = [_compute_head_terms(*pair, targets) for pair in zip(outputs, matches, strict=True)]
    total_quality = torch.stack([head_matches.quality.sum() for head_matches in matches]).sum()
    return LossTerms(*torch.stack(terms).sum(0) / total_quality.clamp(min=1))


def _compute_head_terms(output: HeadOutput, matches: Matches, targets: Targets) -> Tensor:
    head, q = output.head, matches.quality

    target_boxes = output.to_tensor(to_corners(targets.centre, targets.size))[:, None]
    box = BOX_WEIGHT * (q * (1 - compute_ciou(matches.boxes, target_boxes, torch))).sum()

    target = compute_prediction_quality(output, matches)
    errors = binary_cross_entropy(
        _convert_to_logit(output.predictions[..., head.layout.objectness], head), target
    )
    objectness = (errors * ((target > 0) | ~find_crowd_predictions(output, targets))).sum()

    logits = _convert_to_logit(matches.predictions[..., head.layout.classes], head)
    multi_hot = output.to_tensor(_encode_classes(targets, head.classes))[:, None].expand_as(logits)
    classes = (q[..., None] * binary_cross_entropy(logits, multi_hot)).sum()
    return torch.stack([box, objectness, classes])


def _convert_to_logit(raw: Tensor, head: Head) -> Tensor:
    return raw.logit(eps=1e-7) if head.new_coords else raw  # with new_coords, raw is a probability


def _encode_classes(targets: Targets, class_count: int) -> np.ndarray:
    """Return (N, class_count): the multi-hot classes of all objects with the same image and box."""
    boxes = np.column_stack([targets.image_index, targets.centre, targets.size])
    box_indices = np.unique(boxes, axis=0, return_inverse=True)[1].ravel()
    multi_hot = np.zeros((len(boxes), class_count))
    multi_hot[box_indices, targets.class_id] = 1
    return multi_hot[box_indices]
