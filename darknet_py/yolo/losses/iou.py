"""The box term of YOLOv4 and later, which a cfg selects with `iou_loss`.

    box = Σ over positives [1 - measure(predicted box, object)]

That is its value. Its gradient is Darknet's, which is 5 to 24 times the true gradient, and which
the stock cfgs' `iou_normalizer` assumes. Darknet differentiates the measure with respect to the
box's centre and size, and applies the result to tx, ty, tw and th without the chain rule.
"""

from math import pi

import torch
from torch import Tensor

from darknet_py.network.heads import Head
from darknet_py.network.loss_settings import LossSettings
from darknet_py.yolo.assignment import Positives
from darknet_py.yolo.box_coder import decode_boxes
from darknet_py.yolo.boxes import EPSILON, IOU_MEASURES, to_corners
from darknet_py.yolo.losses.terms import attach_gradient, compute_class_weight, compute_match_weight


def compute_iou_term(head: Head, positives: Positives, settings: LossSettings) -> Tensor:
    measure_name, predictions = str(settings.iou_loss), positives.predictions
    centre, size = decode_boxes(predictions.detach(), positives.grid, head, torch)
    xy_gradient, wh_gradient = _compute_measure_gradients(
        measure_name, centre, size, positives.centre, positives.size
    )
    if not head.new_coords:
        wh_gradient = wh_gradient * size / positives.grid.anchor  # size / anchor is exp(twh)
    weight = settings.iou_normalizer * compute_class_weight(positives, settings)
    delta = (weight * torch.cat([xy_gradient, wh_gradient], 1)).nan_to_num(0, 0, 0)
    match_weight = compute_match_weight(head, positives, settings)
    delta = match_weight * delta.clamp(-settings.max_delta, settings.max_delta)

    boxes = to_corners(centre, size, torch), to_corners(positives.centre, positives.size, torch)
    value = (weight * match_weight)[:, 0] * (1 - IOU_MEASURES[measure_name](*boxes, torch))
    outputs = torch.cat([predictions[:, head.layout.xy], predictions[:, head.layout.wh]], 1)
    return attach_gradient(value.sum(), outputs, -delta)


def _compute_measure_gradients(
    measure_name: str, centre: Tensor, size: Tensor, target_centre: Tensor, target_size: Tensor
) -> tuple[Tensor, Tensor]:
    """Return Darknet's gradients of the measure with respect to `centre` and `size`, each (P, 2).

    A name that starts with d_ is (2, P, 2): the derivative as the left and top edges move outwards,
    and then as the right and bottom edges do.
    """
    edges = torch.stack([size / 2 - centre, size / 2 + centre])  # each measured outwards
    target_edges = torch.stack([target_size / 2 - target_centre, target_size / 2 + target_centre])
    inner_size, outer_size = edges.minimum(target_edges).sum(0), edges.maximum(target_edges).sum(0)
    is_inside, is_outside = edges < target_edges, edges > target_edges

    intersection, d_intersection = _compute_area(inner_size), is_inside * inner_size.flip(1)
    union = _compute_area(size) + _compute_area(target_size) - intersection
    d_union = size.flip(1) - d_intersection
    has_gradient = union > 0 if measure_name == "iou" else (inner_size > 0).all(1, keepdim=True)
    d_measure = torch.where(
        has_gradient, (union * d_intersection - intersection * d_union) / union**2, 0
    )
    if measure_name == "giou":
        enclosure, d_enclosure = _compute_area(outer_size), is_outside * outer_size.flip(1)
        d_measure = d_measure + (enclosure * d_union - union * d_enclosure) / enclosure**2
    # The derivative of an edge with respect to the size is ½. Darknet omits that factor.
    xy, wh = d_measure[1] - d_measure[0], d_measure[1] + d_measure[0]

    if measure_name in ("diou", "ciou"):
        offset = target_centre - centre
        diagonal, d_diagonal = (
            (outer_size**2).sum(1, keepdim=True) + EPSILON,
            2 * is_outside * outer_size,
        )
        d_penalty = d_diagonal * (offset**2).sum(1, keepdim=True) / diagonal**2
        xy = xy + 2 * offset / diagonal - (d_penalty[1] - d_penalty[0])  # the true sign is +
        wh = wh + (d_penalty[1] + d_penalty[0]) / 2
    if measure_name == "ciou":
        angle = (torch.atan2(*target_size.T) - torch.atan2(*size.T))[:, None]
        aspect = 4 / pi**2 * angle**2
        weight = aspect / (1 - intersection / union + aspect + 1e-6)
        # The true gradient is this divided by w² + h².
        angle_gradient = torch.stack([size[:, 1], -size[:, 0]], 1)
        wh = wh + weight * 8 / pi**2 * angle * angle_gradient
    return xy, wh


def _compute_area(size: Tensor) -> Tensor:
    return size.prod(1, keepdim=True)
