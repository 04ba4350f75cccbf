"""The common parts of the losses: the objectness and class terms, and the box term's weights."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from darknet_py.network.heads import Head
from darknet_py.network.loss_settings import LossSettings
from darknet_py.yolo.assignment import Assignment, Positives
from darknet_py.yolo.box_coder import to_probability
from darknet_py.yolo.head_output import HeadOutput

# An element-wise loss between a raw output and a target probability.
type Criterion = Callable[[Tensor, Tensor], Tensor]


class LossTerms(NamedTuple):
    box: Tensor
    objectness: Tensor
    classes: Tensor

    @property
    def total(self) -> Tensor:
        return self.box + self.objectness + self.classes


def binary_cross_entropy(logit: Tensor, target: Tensor) -> Tensor:
    """Return BCE(t, y) = -y·ln σ(t) - (1 - y)·ln(1 - σ(t)). Its gradient is σ(t) - y."""
    return F.binary_cross_entropy_with_logits(logit, target, reduction="none")


def half_squared_error(predicted: Tensor, target: Tensor) -> Tensor:
    """Return ½(p - y)². Its gradient is p - y."""
    return (predicted - target) ** 2 / 2


def compute_small_box_weight(positives: Positives) -> Tensor:
    """Return (P, 1) weights s = 2 - w·h, since the same error matters more in a small box."""
    return 2 - positives.size.prod(1, keepdim=True)


def compute_class_weight(positives: Positives, settings: LossSettings) -> Tensor:
    """Return (P, 1) weights: 1, or with `counters_per_class` larger values for rarer classes."""
    if not settings.counters_per_class:
        return positives.size.new_ones(len(positives.size), 1)
    return positives.size.new_tensor(settings.class_weights)[positives.class_id, None]


def compute_match_weight(head: Head, positives: Positives, settings: LossSettings) -> Tensor:
    """Return (P, 1) weights, by default 1: the gradients of a prediction's matches are summed.

    With `iou_thresh` < 1 many predictions have several matches, and Darknet divides by the number
    of their classes. In [Gaussian_yolo] it always does.
    """
    if settings.iou_thresh < 1 or head.layout.uncertainty:
        return 1 / positives.encode_classes(head.classes).sum(1, keepdim=True)
    return positives.size.new_ones(len(positives.size), 1)


def compute_box_weight(head: Head, positives: Positives, settings: LossSettings) -> Tensor:
    """Return the (P, 1) weights of a box term that is computed on coordinates."""
    weight = settings.coordinate_weight * compute_small_box_weight(positives)
    return (
        weight
        * compute_class_weight(positives, settings)
        * compute_match_weight(head, positives, settings)
    )


def attach_gradient(value: Tensor, outputs: Tensor, gradient: Tensor) -> Tensor:
    """Return a scalar equal to `value` whose gradient with respect to `outputs` is `gradient`.

    This reproduces the Darknet updates that are not the gradient of any function.
    """
    zero = outputs - outputs.detach()  # its value is 0, and its gradient is 1
    return value.detach() + (gradient.detach() * zero).sum()


def compute_focal_weight(true_class_probability: Tensor) -> Tensor:
    """Return Darknet's `focal_loss` weight: ½ at a probability of 0, and 0 at 1."""
    p = true_class_probability.detach() + 1e-15
    return (1 - p) * (1 - p - 2 * p * p.log()) / 2


def compute_objectness_term(
    output: HeadOutput,
    assignment: Assignment,
    settings: LossSettings,
    criterion: Criterion,
    negative_weight: float = 1.0,
) -> Tensor:
    """Return Σ over positives BCE(t, 1) + Σ over negatives BCE(t, 0)."""
    predicted = output.predictions[..., output.head.layout.objectness]
    positives, one = assignment.positives, predicted.new_ones(())
    if settings.objectness_smooth:  # a prediction above the ignore threshold has its IoU as target
        target = assignment.max_iou * assignment.is_ignored
        weight = (assignment.is_ignored | ~assignment.is_in_crowd).float()
        weight[positives.index] = one
    else:
        target = torch.zeros_like(predicted)
        target[positives.index] = one
        weight = negative_weight * ~(assignment.is_ignored | assignment.is_in_crowd)
        weight[positives.index] = compute_class_weight(positives, settings)[positives.last_index, 0]
    return settings.obj_normalizer * (weight * criterion(predicted, target)).sum()


def compute_class_term(
    head: Head, positives: Positives, settings: LossSettings, criterion: Criterion
) -> Tensor:
    """Return Σ over positives and classes BCE(t, 1 for its objects' classes and 0 for others)."""
    predicted, multi_hot = (
        positives.predictions[:, head.layout.classes],
        positives.encode_classes(head.classes),
    )
    smoothing = 0 if settings.focal_loss else settings.label_smooth_eps
    errors = criterion(predicted, multi_hot * (1 - smoothing) + smoothing / 2)
    if settings.focal_loss or settings.counters_per_class:
        errors = errors * _compute_class_term_weights(head, positives, settings)
    # Each prediction is counted once, at its first match.
    return (errors * positives.is_selected_match(positives.first_index)[:, None]).sum()


def _compute_class_term_weights(head: Head, positives: Positives, settings: LossSettings) -> Tensor:
    """Return (P, classes) weights.

    A prediction's first match sets all its weights. Each later match sets only that of its class.
    """
    is_true_class = F.one_hot(positives.class_id, head.classes).bool()
    class_weights = positives.size.new_tensor(settings.class_weights or 1)
    if settings.focal_loss:
        classes = to_probability(positives.predictions[:, head.layout.classes], head, torch)
        weights = compute_focal_weight(classes.gather(1, positives.class_id[:, None]))
    else:
        weights = torch.where(is_true_class, class_weights * settings.cls_normalizer, 1)
    later_classes = positives.encode_classes(
        head.classes, match_mask=~positives.is_selected_match(positives.first_index)
    )
    return torch.where(later_classes > 0, class_weights, weights)
