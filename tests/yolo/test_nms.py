import cv2
import numpy as np
import pytest
from builders import seeded_settings
from hypothesis import given
from hypothesis import strategies as st

from darknet_py.network import limits
from darknet_py.yolo.boxes import get_sizes, to_corners
from darknet_py.yolo.fast_nms import CandidateLimitWarning, apply_fast_nms
from darknet_py.yolo.nms import apply_greedy_nms


def test_apply_greedy_nms_suppresses_per_class_by_iou_or_diou():
    # The IoU is 2/3 for boxes 0 and 1, 7/13 for boxes 1 and 2, and 1/3 for boxes 0 and 2.
    boxes = np.array([(0, 0, 10, 10), (2, 0, 12, 10), (5, 0, 15, 10)], float)
    scores = np.array([(0.9, 0.1), (0.8, 0.6), (0.7, 0.5)])
    assert apply_greedy_nms(boxes, scores, 0.25, 0.5) == [(0, 0), (2, 0), (1, 1)]
    # For boxes 0 and 1, DIoU subtracts (4 / 244) ** 0.6 = 0.085 from the IoU, which gives 0.582.
    kept_pairs = [
        apply_greedy_nms(boxes[:2], scores[:2, :1], 0.25, threshold, 0.6)
        for threshold in (0.58, 0.59)
    ]
    assert kept_pairs == [[(0, 0)], [(0, 0), (1, 0)]]


def create_random_candidates(box_count):
    rng = np.random.default_rng(box_count)
    boxes = to_corners(rng.uniform(0, 1, (box_count, 2)), rng.uniform(0.2, 0.6, (box_count, 2)))
    return boxes, rng.uniform(0, 1, (box_count, 3)) ** 4


def test_apply_greedy_nms_matches_opencv():
    boxes, scores = create_random_candidates(150)
    rectangles = np.hstack([boxes[:, :2], get_sizes(boxes)])
    expected_indices = cv2.dnn.NMSBoxes(rectangles, scores[:, 0], 0.1, 0.45)
    assert [
        box_index for box_index, _ in apply_greedy_nms(boxes, scores[:, :1], 0.1, 0.45)
    ] == list(expected_indices)


@seeded_settings
@given(st.integers(0, 200), st.sampled_from([None, 0.6]), st.floats(0.1, 0.9))
def test_apply_fast_nms_matches_greedy_nms(box_count, beta, threshold):
    arguments = *create_random_candidates(box_count), 0.4, threshold, beta
    assert list(zip(*apply_fast_nms(*arguments), strict=True)) == apply_greedy_nms(*arguments)


def test_apply_fast_nms_drops_non_finite_boxes_and_limits_candidate_count(monkeypatch):
    monkeypatch.setattr(limits, "MAX_NMS_BOXES", 3)
    boxes = to_corners(np.arange(12.0).reshape(6, 2), np.ones(2))
    boxes[5, 0] = np.nan
    with pytest.warns(CandidateLimitWarning):
        assert apply_fast_nms(boxes, np.linspace(0.5, 1, 6)[:, None], 0.1, 0.5)[0].tolist() == [
            4,
            3,
            2,
        ]
