"""The assignment of objects to predictions. Every prediction is in one of three categories:

positive  It is in the cell of an object's centre, and its anchor best matches the object's shape.
          It is trained on the box, the class and an objectness of 1.
ignored   It is not positive, but its IoU with an object is too high for a negative. Or it lies in
          a crowd region, whose objects have no boxes. It adds nothing to the loss.
negative  Any other prediction. It is trained on an objectness of 0.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from darknet_py.network.loss_settings import LossSettings, RegionSettings
from darknet_py.yolo.box_coder import Grid, to_probability
from darknet_py.yolo.boxes import compute_iou, compute_shape_iou, get_sizes, to_corners
from darknet_py.yolo.head_output import HeadOutput
from darknet_py.yolo.targets import Targets

IGNORE_ANCHOR_IOU_THRESHOLD = 0.5
IGNORE_CLASS_PROBABILITY_THRESHOLD = 0.25
# The number of IoUs computed at once: it fits a CPU's cache, or a fraction of a GPU's memory.
CPU_CHUNK_SIZE, GPU_CHUNK_SIZE = 2**18, 2**25


@dataclass(frozen=True)
class Positives:
    """A head's P matches of a prediction with an object. A prediction can be in several matches."""

    index: tuple[Tensor, Tensor]  # image index and prediction index, each (P,)
    predictions: Tensor  # (P, values) raw outputs
    grid: Grid  # the cells and anchors of the predictions
    centre: Tensor  # (P, 2) of the object, in fractions of the input
    size: Tensor  # (P, 2)
    class_id: Tensor  # (P,)
    first_index: Tensor  # (P,) the index of the first match that has the same prediction
    last_index: Tensor  # (P,) the index of the last such match

    def is_selected_match(self, match_indices: Tensor) -> Tensor:
        """Return (P,): whether match_indices[i] == i, for `first_index` or `last_index`."""
        return match_indices == torch.arange(len(match_indices), device=match_indices.device)

    def encode_classes(self, class_count: int, match_mask: Tensor | None = None) -> Tensor:
        """Return (P, class_count): the multi-hot classes of all matches with the same prediction.

        With the (P,) `match_mask`, only the matches that it selects contribute.
        """
        one_hot = F.one_hot(self.class_id, class_count).float()
        one_hot = one_hot if match_mask is None else one_hot * match_mask[:, None]
        class_counts = torch.zeros_like(one_hot).index_add(0, self.first_index, one_hot)
        return class_counts[self.first_index].clamp(max=1)


@dataclass(frozen=True)
class Assignment:
    positives: Positives
    max_iou: Tensor  # (images, predictions) each prediction's maximum IoU with an object
    is_ignored: Tensor  # (images, predictions) whether that IoU is too high for a negative
    is_in_crowd: Tensor  # (images, predictions)


def assign_to_best_anchor(
    output: HeadOutput, targets: Targets, settings: LossSettings
) -> Assignment:
    """Apply Darknet's rule: assign each object to the best anchor of all heads, so to one head."""
    anchor_indices, shape_iou = (
        range(len(output.head.anchors)),
        _compute_anchor_shape_iou(output, targets),
    )
    positives = _select_positives(output, targets, shape_iou, anchor_indices, settings.iou_thresh)
    max_iou = _compute_max_box_iou(output, targets)
    is_ignored = max_iou > settings.ignore_thresh
    if settings.is_alexeyab:
        max_class_output = output.predictions[..., output.head.layout.classes].detach().amax(-1)
        is_ignored &= (
            to_probability(max_class_output, output.head, torch)
            > IGNORE_CLASS_PROBABILITY_THRESHOLD
        )
    return Assignment(positives, max_iou, is_ignored, find_crowd_predictions(output, targets))


def assign_in_region(output: HeadOutput, targets: Targets, settings: RegionSettings) -> Assignment:
    """Apply YOLOv2's rule. Without `bias_match`, match on predicted shapes instead of anchors."""
    shape_iou = (
        _compute_anchor_shape_iou if settings.bias_match else _compute_predicted_shape_iou
    )(output, targets)
    positives = _select_positives(output, targets, shape_iou, output.head.mask, math.inf)
    max_iou = _compute_max_box_iou(output, targets)
    return Assignment(
        positives, max_iou, max_iou > settings.thresh, find_crowd_predictions(output, targets)
    )


def assign_in_every_head(
    output: HeadOutput, targets: Targets, settings: LossSettings
) -> Assignment:
    """Apply the early PyTorch ports' rule: assign each object to the best anchor of every head."""
    shape_iou = _compute_anchor_shape_iou(output, targets)
    positives = _select_positives(output, targets, shape_iou, output.head.mask, settings.iou_thresh)
    max_iou = _compute_max_anchor_iou(output, targets, shape_iou)
    return Assignment(
        positives,
        max_iou,
        max_iou >= IGNORE_ANCHOR_IOU_THRESHOLD,
        find_crowd_predictions(output, targets),
    )


def _select_positives(
    output: HeadOutput,
    targets: Targets,
    shape_iou: np.ndarray,
    candidate_anchors: Sequence[int],
    iou_threshold: float,
) -> Positives:
    """Match each object with the best of `candidate_anchors`, and any above `iou_threshold`."""
    mask = np.array(output.head.mask)
    best_anchors = np.array(candidate_anchors)[shape_iou[:, candidate_anchors].argmax(1)]
    # A match is an object's index, and the index of an anchor within this head's mask.
    object_indices, anchor_indices = np.nonzero(
        (mask == best_anchors[:, None]) | (shape_iou[:, mask] > iou_threshold)
    )
    image_indices, prediction_indices = (
        targets.image_index[object_indices],
        get_prediction_index(output, anchor_indices, targets.centre[object_indices]),
    )

    # A stable sort makes the matches of one prediction adjacent, and keeps them in object order.
    flat_indices = image_indices * output.predictions.shape[1] + prediction_indices
    order = np.argsort(flat_indices, kind="stable")
    object_indices, flat_indices = object_indices[order], flat_indices[order]
    index = output.to_tensor(image_indices[order]), output.to_tensor(prediction_indices[order])
    return Positives(
        index=index,
        predictions=output.predictions[index],
        grid=output.grid.select_predictions(index[1]),
        centre=output.to_tensor(targets.centre[object_indices]),
        size=output.to_tensor(targets.size[object_indices]),
        class_id=output.to_tensor(targets.class_id[object_indices]),
        first_index=output.to_tensor(np.searchsorted(flat_indices, flat_indices, "left")),
        last_index=output.to_tensor(np.searchsorted(flat_indices, flat_indices, "right") - 1),
    )


@torch.no_grad()
def _compute_max_box_iou(output: HeadOutput, targets: Targets) -> Tensor:
    """Return (images, predictions): each decoded box's maximum IoU with an object in its image."""
    # Each coordinate is made contiguous in memory.
    boxes = output.decode_corners().movedim(2, 0).contiguous().movedim(0, 2)
    target_boxes = output.to_tensor(_group_boxes_by_image(targets, len(boxes)))
    max_iou = boxes.new_zeros(boxes.shape[:2])
    chunk_size = CPU_CHUNK_SIZE if boxes.is_cpu else GPU_CHUNK_SIZE
    for chunk in target_boxes.split(max(1, chunk_size // max_iou.numel()), dim=1):
        max_iou = max_iou.maximum(compute_iou(boxes[:, None], chunk[:, :, None], torch).amax(1))
    return max_iou


def _compute_max_anchor_iou(output: HeadOutput, targets: Targets, shape_iou: np.ndarray) -> Tensor:
    """Return (images, predictions): each anchor's max IoU with an object centred in its cell."""
    max_iou = np.zeros(output.predictions.shape[:2])
    for mask_index, anchor_index in enumerate(output.head.mask):
        prediction_indices = get_prediction_index(output, mask_index, targets.centre)
        np.maximum.at(
            max_iou, (targets.image_index, prediction_indices), shape_iou[:, anchor_index]
        )
    return output.to_tensor(max_iou)


def find_crowd_predictions(output: HeadOutput, targets: Targets) -> Tensor:
    """Return (images, predictions): whether the cell overlaps an ignore region, such as a crowd."""
    column_count, row_count = output.map_shape.size
    crowd_mask = np.zeros(
        (len(output.predictions), len(output.head.mask), row_count, column_count), np.float32
    )
    cell_boxes = targets.ignored_box.clip(0, 1) * (column_count, row_count, column_count, row_count)
    for image_index, (x1, y1, x2, y2) in zip(targets.ignored_image_index, cell_boxes, strict=True):
        crowd_mask[image_index, :, int(y1) : math.ceil(y2), int(x1) : math.ceil(x2)] = 1
    return output.to_tensor(crowd_mask).flatten(1) > 0


def _compute_anchor_shape_iou(output: HeadOutput, targets: Targets) -> np.ndarray:
    """Return (objects, anchors): the shape IoU with every anchor in `head.anchors`."""
    return compute_shape_iou(
        targets.size[:, None] * output.input_shape.size, get_anchor_sizes(output)
    )


def get_anchor_sizes(output: HeadOutput) -> np.ndarray:
    """Return (anchors, 2) widths and heights in input pixels, for all of `head.anchors`."""
    return np.array(output.head.anchors) * output.head.get_anchor_unit(
        output.map_shape, output.input_shape
    )


@torch.no_grad()
def _compute_predicted_shape_iou(output: HeadOutput, targets: Targets) -> np.ndarray:
    """Return (objects, anchors): the shape IoU with the boxes predicted in the object's cell."""
    anchor_indices = np.arange(len(output.head.mask))[:, None]
    prediction_indices, image_indices = (
        get_prediction_index(output, anchor_indices, targets.centre).T,
        targets.image_index[:, None],
    )
    boxes = output.decode_corners()[
        output.to_tensor(image_indices), output.to_tensor(prediction_indices)
    ]
    return compute_shape_iou(targets.size[:, None], get_sizes(boxes).cpu().numpy())


def get_prediction_index(
    output: HeadOutput, anchor_index: np.ndarray | int, centre: np.ndarray
) -> np.ndarray:
    """Return the index of the prediction for `anchor_index` in the cell that contains `centre`.

    `anchor_index` counts within the head's mask. `centre` is (..., 2), in fractions of the input.
    """
    column_count, row_count = output.map_shape.size
    cell = np.minimum(centre * (column_count, row_count), (column_count - 1, row_count - 1)).astype(
        int
    )
    return (anchor_index * row_count + cell[..., 1]) * column_count + cell[..., 0]


def _group_boxes_by_image(targets: Targets, image_count: int) -> np.ndarray:
    """Return (image_count, max objects per image, 4) corners, padded with zero-area boxes."""
    box_indices = np.arange(len(targets.image_index)) - np.searchsorted(
        targets.image_index, targets.image_index
    )
    boxes = np.zeros((image_count, box_indices.max(initial=0) + 1, 4))
    boxes[targets.image_index, box_indices] = to_corners(targets.centre, targets.size)
    return boxes
