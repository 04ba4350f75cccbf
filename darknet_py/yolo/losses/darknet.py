"""The loss whose gradient equals C Darknet's.

    box = Σ over positives s·[BCE(tx, x*) + BCE(ty, y*) + ½(tw - w*)² + ½(th - h*)²]
    s = 2 - width · height of the object

An object is assigned to the best of all anchors, and so to one head. A prediction is ignored if the
IoU of its box with any object exceeds `ignore_thresh`.
"""

import torch

from darknet_py.network.loss_settings import LossSettings
from darknet_py.yolo.assignment import assign_to_best_anchor
from darknet_py.yolo.box_coder import encode_boxes
from darknet_py.yolo.head_output import HeadOutput
from darknet_py.yolo.losses.iou import compute_iou_term
from darknet_py.yolo.losses.terms import (
    Criterion,
    LossTerms,
    binary_cross_entropy,
    compute_box_weight,
    compute_class_term,
    compute_objectness_term,
)
from darknet_py.yolo.targets import Targets


def compute_darknet_loss(
    output: HeadOutput,
    targets: Targets,
    settings: LossSettings,
    criterion: Criterion = binary_cross_entropy,
) -> LossTerms:
    assignment = assign_to_best_anchor(output, targets, settings)
    head, positives = output.head, assignment.positives

    if settings.iou_loss:
        box = compute_iou_term(head, positives, settings)
    else:
        txy, twh = (
            positives.predictions[:, head.layout.xy],
            positives.predictions[:, head.layout.wh],
        )
        xy, wh = encode_boxes(positives.centre, positives.size, positives.grid, head, torch)
        errors = head.scale_x_y * criterion(txy, xy) + (twh - wh) ** 2 / 2
        box = (compute_box_weight(head, positives, settings) * errors).sum()
    objectness = compute_objectness_term(output, assignment, settings, criterion)
    return LossTerms(box, objectness, compute_class_term(head, positives, settings, criterion))
