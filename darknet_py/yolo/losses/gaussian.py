"""The loss of [Gaussian_yolo], in which each of x, y, w and h has an uncertainty u.

    box = Σ over positives and the four values -½·s·ln(density)
    density = exp(-error² / 2u²) / (√(2π)·(u + 0.3))

So an error is penalized less if the predicted uncertainty is high. Darknet applies this term's
gradients to the raw outputs, omitting the sigmoid's derivative. The rest is as in `darknet.py`.
"""

from math import pi, sqrt

import torch
from torch import Tensor

from darknet_py.network.heads import Head
from darknet_py.network.loss_settings import LossSettings
from darknet_py.yolo.assignment import Positives, assign_to_best_anchor
from darknet_py.yolo.box_coder import encode_boxes
from darknet_py.yolo.head_output import HeadOutput
from darknet_py.yolo.losses.iou import compute_iou_term
from darknet_py.yolo.losses.terms import (
    LossTerms,
    attach_gradient,
    binary_cross_entropy,
    compute_class_term,
    compute_class_weight,
    compute_match_weight,
    compute_objectness_term,
    compute_small_box_weight,
)
from darknet_py.yolo.targets import Targets

UNCERTAINTY_OFFSET = 0.3  # keeps the density finite as u approaches 0
MIN_DENSITY = 1e-9  # below this a value is an outlier, and its gradient vanishes


def compute_gaussian_loss(
    output: HeadOutput, targets: Targets, settings: LossSettings
) -> LossTerms:
    assignment = assign_to_best_anchor(output, targets, settings)
    head, positives = output.head, assignment.positives
    box = _compute_likelihood_term(head, positives, settings)
    if settings.iou_loss:
        box = box + compute_iou_term(head, positives, settings)
    objectness = compute_objectness_term(output, assignment, settings, binary_cross_entropy)
    return LossTerms(
        box, objectness, compute_class_term(head, positives, settings, binary_cross_entropy)
    )


def _compute_likelihood_term(head: Head, positives: Positives, settings: LossSettings) -> Tensor:
    layout, predictions = head.layout, positives.predictions
    txy, twh, tu = (
        predictions[:, layout.xy],
        predictions[:, layout.wh],
        predictions[:, layout.uncertainty],
    )
    xy, wh = encode_boxes(positives.centre, positives.size, positives.grid, head, torch)
    error, u = torch.cat([head.scale_x_y * (txy.sigmoid() - xy), twh - wh], 1), tu.sigmoid()
    density = torch.exp(-((error / u) ** 2) / 2) / (sqrt(2 * pi) * (u + UNCERTAINTY_OFFSET))
    weight, match_weight = (
        compute_small_box_weight(positives) / 2,
        compute_match_weight(head, positives, settings),
    )
    value = -(match_weight * weight * (density + MIN_DENSITY).log()).sum()

    weight = weight * density / (density + MIN_DENSITY)
    # With `iou_loss`, the IoU term trains the box, and this term only the uncertainties.
    box_weight = (
        0
        if settings.iou_loss
        else settings.iou_normalizer * compute_class_weight(positives, settings)
    )
    box_gradient = box_weight * weight * error / u**2
    u_gradient = settings.uc_normalizer * weight * (1 / (u + UNCERTAINTY_OFFSET) - error**2 / u**3)
    gradient = torch.cat([box_gradient, u_gradient], 1).nan_to_num(0, 0, 0)
    gradient = match_weight * gradient.clamp(-settings.max_delta, settings.max_delta)
    return attach_gradient(value, torch.cat([txy, twh, tu], 1), gradient)
