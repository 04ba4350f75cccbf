"""Darknet's loss with absolute errors for the size, which are less sensitive to outliers.

box = Σ over positives s·[BCE(tx, x*) + BCE(ty, y*) + |tw - w*| + |th - h*|]
s = 2 - width · height of the object
"""

import torch

from darknet_py.network.loss_settings import LossSettings
from darknet_py.yolo.assignment import assign_to_best_anchor
from darknet_py.yolo.box_coder import encode_boxes
from darknet_py.yolo.head_output import HeadOutput
from darknet_py.yolo.losses.terms import (
    Criterion,
    LossTerms,
    binary_cross_entropy,
    compute_box_weight,
    compute_class_term,
    compute_objectness_term,
)
from darknet_py.yolo.targets import Targets


def compute_l1_loss(
    output: HeadOutput,
    targets: Targets,
    settings: LossSettings,
    criterion: Criterion = binary_cross_entropy,
) -> LossTerms:
    assignment = assign_to_best_anchor(output, targets, settings)
    head, positives = output.head, assignment.positives

    txy, twh = positives.predictions[:, head.layout.xy], positives.predictions[:, head.layout.wh]
    xy, wh = encode_boxes(positives.centre, positives.size, positives.grid, head, torch)
    errors = head.scale_x_y * criterion(txy, xy) + (twh - wh).abs()
    box = (compute_box_weight(head, positives, settings) * errors).sum()
    objectness = compute_objectness_term(output, assignment, settings, criterion)
    return LossTerms(box, objectness, compute_class_term(head, positives, settings, criterion))
