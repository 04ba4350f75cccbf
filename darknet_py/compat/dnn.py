"""A drop-in replacement for `cv2.dnn`, for programs that read Darknet's files with OpenCV 4.

Names that are not defined here, such as `blobFromImage` and `NMSBoxes`, come from `cv2.dnn`.
"""

from typing import Any

import cv2

from darknet_py.compat.opencv_models import ClassificationModel, DetectionModel, Model
from darknet_py.compat.opencv_net import Net, readNet, readNetFromDarknet

__all__ = ["ClassificationModel", "DetectionModel", "Model", "Net", "readNet", "readNetFromDarknet"]

DNN_BACKEND_HALIDE = 1  # removed in OpenCV 5, but scripts still list it as a backend


def __getattr__(name: str) -> Any:
    return getattr(cv2.dnn, name)
