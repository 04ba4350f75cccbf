"""The `Model` classes of `cv2.dnn`, which add preprocessing and decoding to a `Net`."""

import os
from collections.abc import Sequence
from typing import Any, Self

import cv2
import numpy as np

from darknet_py.base.errors import DarknetError
from darknet_py.compat.opencv_net import Net, readNet


class Model:
    _suppresses = True  # whether a head applies its own NMS

    def __new__(cls, model: Any = None, config: Any = "", *, network: Any = None) -> Any:
        """Return OpenCV's own class for a network that is not Darknet's."""
        net = readNet(model, config) if isinstance(model, str | os.PathLike) else model or network
        if net is not None and not isinstance(net, Net):
            return getattr(cv2.dnn, cls.__name__)(net)
        instance = super().__new__(cls)
        instance._net = net  # None while it is unpickled
        return instance

    def __init__(self, model: Any = None, config: Any = "", *, network: Any = None) -> None:
        self._net: Any
        self._output_names = self._net.getUnconnectedOutLayersNames()
        self.setInputParams()

    def setInputParams(
        self,
        scale: Any = 1,
        size: Any = (),
        mean: Any = (),
        swapRB: bool = False,
        crop: bool = False,
    ) -> None:
        self._scale, self._size = scale, tuple(size) or self._net.graph.input.size
        self._mean, self._swap_rb, self._crop = mean, swapRB, crop

    def setInputSize(self, width: Any = None, height: Any = None, *, size: Any = None) -> Self:
        """Set the input size from a width and a height, or from one (width, height) pair."""
        self._size = (width, height) if height else tuple(size or width)
        return self

    def setInputScale(self, scale: Any) -> Self:
        self._scale = scale
        return self

    def setInputMean(self, mean: Any) -> Self:
        self._mean = mean
        return self

    def setInputSwapRB(self, swapRB: bool) -> Self:
        self._swap_rb = swapRB
        return self

    def setInputCrop(self, crop: bool) -> Self:
        self._crop = crop
        return self

    def setPreferableBackend(self, backendId: int) -> Self:
        return self

    def setPreferableTarget(self, targetId: int) -> Self:
        self._net.setPreferableTarget(targetId)
        return self

    def enableWinograd(self, useWinograd: bool) -> Self:
        return self

    def setOutputNames(self, outNames: Sequence[str]) -> Self:
        self._output_names = tuple(outNames)
        return self

    def predict(self, frame: np.ndarray) -> tuple[np.ndarray, ...]:
        blob = cv2.dnn.blobFromImage(
            frame, 1, self._size, self._mean, bool(self._swap_rb), bool(self._crop)
        )
        scale = np.array(self._scale, np.float32).reshape(-1, 1, 1)[: blob.shape[1]]
        return self._net.compute_outputs(blob * scale, self._output_names, self._suppresses)


class ClassificationModel(Model):
    _applies_softmax = False

    def setEnableSoftmaxPostProcessing(self, enable: bool) -> Self:
        self._applies_softmax = enable
        return self

    def getEnableSoftmaxPostProcessing(self) -> bool:
        return self._applies_softmax

    def classify(self, frame: np.ndarray) -> tuple[int, float]:
        """Return the id and the score of the best class."""
        if self._net.graph.heads:
            raise DarknetError("ClassificationModel", "the network is a detector")
        scores = self.predict(frame)[0].ravel()
        if self._applies_softmax:
            scores = np.exp(scores - scores.max())
            scores /= scores.sum()
        return int(scores.argmax()), float(scores.max())


class DetectionModel(Model):
    _suppresses = _is_class_agnostic = False

    def setNmsAcrossClasses(self, value: bool) -> Self:
        self._is_class_agnostic = value
        return self

    def getNmsAcrossClasses(self) -> bool:
        return self._is_class_agnostic

    def detect(
        self, frame: np.ndarray, confThreshold: float = 0.5, nmsThreshold: float = 0
    ) -> tuple:
        """Return class ids, scores and (left, top, width, height) boxes in integer pixels.

        Without detections, return three empty tuples.
        """
        if not self._net.graph.heads:
            raise DarknetError("DetectionModel", "the network is not a detector")
        rows = np.vstack(self.predict(frame))
        rows = rows[rows[:, 5:].max(1) >= np.float32(confThreshold)]
        class_ids, scores = rows[:, 5:].argmax(1).astype(np.int32), rows[:, 5:].max(1)
        boxes = _convert_to_pixel_boxes(rows[:, :4], np.array(frame.shape[1::-1], np.int32))
        kept_indices = np.arange(len(rows))
        if nmsThreshold:
            groups = np.zeros_like(class_ids) if self._is_class_agnostic else class_ids
            nms_indices: list[int] = []
            for group_indices in (kept_indices[groups == group] for group in np.unique(groups)):
                nms_arguments: Any = (
                    boxes[group_indices],
                    scores[group_indices],
                    confThreshold,
                    nmsThreshold,
                )
                nms_indices += group_indices[list(cv2.dnn.NMSBoxes(*nms_arguments))].tolist()
            kept_indices = np.array(nms_indices, int)
        return (
            (class_ids[kept_indices], scores[kept_indices], boxes[kept_indices])
            if len(kept_indices)
            else ((), (), ())
        )


def _convert_to_pixel_boxes(boxes: np.ndarray, image_size: np.ndarray) -> np.ndarray:
    """Convert normalized cxcywh `boxes` to integer (left, top, width, height) pixels.

    As in OpenCV, values are truncated first, and a box that starts outside the image is shifted
    inside instead of cropped.
    """
    pixels = (
        (boxes * np.tile(image_size, 2).astype(np.float32)).clip(-(2**30), 2**30).astype(np.int32)
    )
    top_left = (pixels[:, :2] - pixels[:, 2:] // 2).clip(0, image_size - 1)
    return np.hstack([top_left, pixels[:, 2:].clip(1, image_size - top_left)])
