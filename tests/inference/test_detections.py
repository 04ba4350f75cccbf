from dataclasses import replace

import cv2
import numpy as np
import pandas as pd
import pytest
import supervision as sv
from builders import create_image

from darknet_py import Detections
from darknet_py.media.drawing import get_class_color


@pytest.fixture
def detections():
    boxes, image = np.float32([(-5, 10, 30, 40), (100, 200, 900, 800)]), create_image(1920, 1080)
    return Detections(
        boxes, np.float32([0.9, 0.5]), np.array([1, 0]), ("cat", "狗"), 1920, 1080, image=image
    )


def test_detections_to_columns_is_accepted_by_pandas(detections):
    table = pd.DataFrame(detections.to_columns())
    assert table.iloc[0].tolist() == ["狗", 1, pytest.approx(0.9), 0, 10, 30, 40]
    assert list(pd.DataFrame(detections[:0].to_columns())) == list(table)


def test_detections_to_arrays_is_accepted_by_supervision(detections):
    sv_detections = sv.Detections(**detections.to_arrays())
    assert (sv_detections.area.tolist(), sv_detections["class_name"].tolist()) == (
        [900, 480_000],
        ["狗", "cat"],
    )
    assert sv.Detections(**detections[:0].to_arrays()).is_empty()


def test_detections_repr_png_renders_image_with_boxes(detections):
    rendered_image = cv2.imdecode(
        np.frombuffer(detections._repr_png_(), np.uint8), cv2.IMREAD_COLOR
    )
    assert rendered_image.shape == (540, 960, 3)
    assert tuple(rendered_image[250, 450]) == get_class_color(0)  # on the second box's right edge
    assert replace(detections, image=None)._repr_png_() is None
    assert repr(detections).startswith("image (1920x1080): 2 objects")
