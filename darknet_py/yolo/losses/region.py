"""The loss of YOLOv2's [region], which consists of squared errors. With p = σ(objectness):

    box        = coord_scale·Σ over positives ½[(σ(txy) - xy*)² + (twh - wh*)²]
    objectness = object_scale·Σ over positives ½(p - 1)² + noobject_scale·Σ over negatives ½p²
    classes    = class_scale·Σ over positives the cross-entropy of the softmax

With `rescore`, the target of a positive's p is its box's IoU instead of 1. A prediction that is
matched with several objects is trained only on the last.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

from darknet_py.network.heads import Head
from darknet_py.network.loss_settings import RegionSettings
from darknet_py.yolo.assignment import Assignment, Positives, assign_in_region
from darknet_py.yolo.box_coder import decode_boxes, decode_scores, encode_boxes
from darknet_py.yolo.boxes import compute_iou, to_corners
from darknet_py.yolo.head_output import HeadOutput
from darknet_py.yolo.losses.terms import (
    LossTerms,
    binary_cross_entropy,
    compute_focal_weight,
    half_squared_error,
)
from darknet_py.yolo.targets import Targets

WARMUP_IMAGE_COUNT, ANCHOR_PRIOR_WEIGHT = 12_800, 0.01


def compute_region_loss(
    output: HeadOutput, targets: Targets, settings: RegionSettings
) -> LossTerms:
    assignment = assign_in_region(output, targets, settings)
    head, positives = output.head, assignment.positives
    is_last_match = positives.is_selected_match(positives.last_index)

    xy, wh = encode_boxes(positives.centre, positives.size, positives.grid, head, torch)
    box = (
        settings.coord_scale
        * (is_last_match * _compute_box_errors(head, positives.predictions, xy, wh)).sum()
    )
    if output.seen is not None and output.seen < WARMUP_IMAGE_COUNT:
        box = box + ANCHOR_PRIOR_WEIGHT * _compute_anchor_prior_term(output, positives)
    classes = (
        settings.class_scale
        * (is_last_match * _compute_class_errors(head, positives, settings)).sum()
    )
    return LossTerms(box, _compute_objectness_term(output, assignment, settings), classes)


def _compute_box_errors(head: Head, predictions: Tensor, xy: Tensor, wh: Tensor) -> Tensor:
    txy, twh = predictions[..., head.layout.xy], predictions[..., head.layout.wh]
    return (half_squared_error(txy.sigmoid(), xy) + half_squared_error(twh, wh)).sum(-1)


def _compute_anchor_prior_term(output: HeadOutput, positives: Positives) -> Tensor:
    """Return the squared error of each non-positive's box from its anchor at the cell centre."""
    zero = output.predictions.new_zeros(())
    errors = _compute_box_errors(output.head, output.predictions, zero + 0.5, zero)
    return errors.index_put(positives.index, zero).sum()


def _compute_objectness_term(
    output: HeadOutput, assignment: Assignment, settings: RegionSettings
) -> Tensor:
    head, positives = output.head, assignment.positives
    predicted = output.predictions[..., head.layout.objectness].sigmoid()
    target = torch.zeros_like(predicted)
    weight = settings.noobject_scale * (~(assignment.is_ignored | assignment.is_in_crowd)).float()
    weight[positives.index] = predicted.new_full((), settings.object_scale)
    if settings.rescore:
        boxes = to_corners(
            *decode_boxes(positives.predictions.detach(), positives.grid, head, torch), torch
        )
        iou = compute_iou(boxes, to_corners(positives.centre, positives.size, torch), torch)
        target[positives.index] = iou[positives.last_index]
    else:
        target[positives.index] = predicted.new_ones(())
    return (weight * half_squared_error(predicted, target)).sum()


def _compute_class_errors(head: Head, positives: Positives, settings: RegionSettings) -> Tensor:
    logits, class_id = positives.predictions[:, head.layout.classes], positives.class_id
    if head.softmax:
        errors = F.cross_entropy(logits, class_id, reduction="none")
    else:
        errors = binary_cross_entropy(logits, F.one_hot(class_id, head.classes).float()).sum(1)
    if settings.focal_loss:
        _, probabilities = decode_scores(positives.predictions, head, torch)
        errors = errors * compute_focal_weight(probabilities.gather(1, class_id[:, None]))[:, 0]
    return errors
