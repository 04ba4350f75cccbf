"""The paper's "sum of squared error", as early PyTorch ports implement it.

    box = 2.5·Σ over positives s·[(σ(tx) - x*)² + (σ(ty) - y*)² + (tw - w*)² + (th - h*)²]
    s = 2 - width · height of the object

An object is assigned to the best anchor of every head. A prediction is ignored if its anchor has an
IoU >= 0.5 with an object in its cell. In the objectness term, negatives have a weight of 0.5.
"""

import torch

from darknet_py.network.loss_settings import LossSettings
from darknet_py.yolo.assignment import assign_in_every_head
from darknet_py.yolo.box_coder import encode_boxes, to_probability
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

BOX_WEIGHT = 2.5
NEGATIVE_WEIGHT = 0.5


def compute_mse_loss(
    output: HeadOutput,
    targets: Targets,
    settings: LossSettings,
    criterion: Criterion = binary_cross_entropy,
) -> LossTerms:
    assignment = assign_in_every_head(output, targets, settings)
    head, positives = output.head, assignment.positives

    txy, twh = positives.predictions[:, head.layout.xy], positives.predictions[:, head.layout.wh]
    xy, wh = encode_boxes(positives.centre, positives.size, positives.grid, head, torch)
    errors = (head.scale_x_y * (to_probability(txy, head, torch) - xy)) ** 2 + (twh - wh) ** 2
    box = BOX_WEIGHT * (compute_box_weight(head, positives, settings) * errors).sum()
    objectness = compute_objectness_term(output, assignment, settings, criterion, NEGATIVE_WEIGHT)
    return LossTerms(box, objectness, compute_class_term(head, positives, settings, criterion))
