"""Decoding and NMS on batched tensors, for programs that call the torch module directly."""

from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor, nn

from darknet_py.base.errors import DarknetError
from darknet_py.inference.class_options import Classes, Confidence
from darknet_py.inference.detection_filter import DetectionFilter
from darknet_py.inference.detections import Detections, ScoredBoxes
from darknet_py.models.names import Names, create_numeric_names
from darknet_py.network.sizes import Size, parse_size
from darknet_py.nn.darknet import unwrap_model
from darknet_py.yolo import CONF, IOU
from darknet_py.yolo.box_coder import decode_scores
from darknet_py.yolo.head_output import read_head_outputs


@dataclass(frozen=True)
class Predictions:
    """The box and class scores of every prediction, on the maps' device and with gradients."""

    xyxy: Tensor  # (images, predictions, 4) corners in input pixels
    scores: Tensor  # (images, predictions, classes) objectness times class probability
    size: tuple[int, int]  # the input's width and height
    names: Names = field(repr=False)
    nms_beta: float | None


def decode(model: nn.Module, maps: list[Tensor], size: Size | None = None) -> Predictions:
    """Decode the raw head outputs of a model into boxes and scores.

    Args:
        model: A `Darknet` module, which may be wrapped.
        maps: The list that `model` returned, one (N, C, H, W) tensor per head.
        size: The input size. Required only if it is neither the cfg's nor a multiple of the stride.

    Returns:
        The boxes and scores of every prediction, before thresholding and NMS.

    Raises:
        DarknetError: The model has no detection head, or `maps` does not match it or `size`.
    """
    network = unwrap_model(model)
    graph = network.graph
    outputs = read_head_outputs(graph, maps, None if size is None else parse_size(size))
    input_size = outputs[0].input_shape.size
    boxes = torch.cat([output.decode_corners() for output in outputs], 1)
    scores = torch.cat(
        [torch.mul(*decode_scores(output.predictions, output.head, torch)) for output in outputs], 1
    )
    names = network.names or create_numeric_names(graph.classes)
    return Predictions(
        boxes * boxes.new_tensor(input_size * 2), scores, input_size, names, graph.nms_beta
    )


def suppress(
    predictions: Predictions,
    conf: Confidence = CONF,
    iou: float = IOU,
    *,
    classes: Classes | None = None,
    agnostic: bool = False,
) -> list[Detections]:
    """Apply the confidence threshold and NMS to each image of a batch.

    Args:
        predictions: The result of `decode`.
        conf: The confidence threshold in 0..1, or one for each class, as for a `Detector` call.
        iou: The IoU threshold of NMS, in 0..1.
        classes: The class names or ids to keep. None keeps all.
        agnostic: Use class-agnostic NMS: one box per object, with its highest-scoring class.

    Returns:
        One `Detections` per image, in input pixels.

    Raises:
        DarknetError: `predictions` is not decoded or has non-finite values, or an option is
            invalid.
    """
    if not isinstance(predictions, Predictions):
        raise DarknetError(
            "predictions",
            f"expected Predictions, got {type(predictions).__name__}",
            "pass decode(model, maps)",
        )
    if not predictions.scores.isfinite().all() or predictions.xyxy.isnan().any():
        hint = "the weights have diverged, or 16-bit precision has overflowed"
        raise DarknetError("predictions", "the scores or boxes contain non-finite values", hint)
    detection_filter = DetectionFilter.from_options(predictions.names, conf, iou, classes, agnostic)
    scale = np.array(predictions.size * 2, np.float32)
    results = []
    for all_boxes, all_scores in zip(predictions.xyxy, predictions.scores, strict=True):
        mask = all_scores.amax(1) > detection_filter.conf  # copy only these rows to the CPU
        boxes, scores = (tensor[mask].numpy(force=True) for tensor in (all_boxes, all_scores))
        row_indices, class_id = detection_filter.select_detections(
            boxes / scale, scores, predictions.nms_beta
        )
        scored_boxes = ScoredBoxes(boxes[row_indices], scores[row_indices, class_id], class_id)
        results.append(Detections(*scored_boxes, predictions.names, *predictions.size))
    return results
