import math

import numpy as np
import pytest
import torch

from darknet_py.yolo.boxes import IOU_MEASURES


@pytest.mark.parametrize("xp", [np, torch])
def test_iou_measures_match_closed_form_values_for_numpy_and_torch(xp):
    box_a, box_b = xp.asarray([0.0, 0, 2, 2]), xp.asarray([1.0, 1, 5, 3])
    aspect_penalty = 4 / math.pi**2 * (math.atan(2) - math.atan(1)) ** 2
    diou = 1 / 11 - 5 / 34
    expected = {"iou": 1 / 11, "giou": 1 / 11 - 4 / 15, "diou": diou}
    expected["ciou"] = diou - aspect_penalty**2 / (10 / 11 + aspect_penalty)
    assert {
        name: float(IOU_MEASURES[name](box_a, box_b, xp)) for name in expected
    } == pytest.approx(expected, abs=1e-6)
