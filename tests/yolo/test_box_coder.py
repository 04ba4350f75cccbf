import math

import numpy as np
import pytest
from builders import create_cfg_text, parse_graph, seeded_settings
from hypothesis import given
from hypothesis import strategies as st

from darknet_py.yolo.box_coder import decode_boxes, encode_boxes, make_head_grids
from darknet_py.yolo.boxes import to_corners
from darknet_py.yolo.candidates import find_candidates

LN3 = math.log(3)  # sigmoid(LN3) = 0.75


@pytest.mark.parametrize(
    ("head_section", "prediction", "expected_box", "expected_scores"),
    [
        ("[yolo]", [LN3, 0, LN3, 0, LN3, 0, LN3], [28, 8, 12, 6], [0.375, 0.5625]),
        ("[yolo] scale_x_y=2", [LN3, 0, 0, 0, LN3, 0, 0], [32, 8, 4, 6], [0.375, 0.375]),
        ("[yolo] new_coords=1", [0.25, 0.5, 1, 0.5, 0.8, 0.5, 1], [20, 8, 16, 6], [0.4, 0.8]),
        ("[region] softmax=1", [0, 0, 0, 0, LN3, 0, LN3], [24, 8, 64, 96], [0.1875, 0.5625]),
        ("[Gaussian_yolo]", [LN3, 0, 0, 0, LN3, 0, 0, 0, LN3, 0, 0], [28, 8, 12, 6], [0.1875] * 2),
    ],
)
def test_find_candidates_decodes_expected_box_and_scores_for_every_head_type(
    head_section, prediction, expected_box, expected_scores
):
    layers = (
        f"[convolutional] filters={len(prediction)} stride=16 {head_section} classes=2 anchors=4,6"
    )
    head_map = np.full((len(prediction), 2, 3), -9, np.float32)
    head_map[:, 0, 1] = prediction
    boxes, actual_scores, _ = find_candidates(
        [head_map], make_head_grids(parse_graph(create_cfg_text(layers, 48, 32))), 0.1
    )
    np.testing.assert_allclose(
        boxes * (48, 32, 48, 32), [to_corners(*np.reshape(expected_box, (2, 2)))], atol=1e-4
    )
    np.testing.assert_allclose(actual_scores, [expected_scores], atol=1e-6)


@seeded_settings
@given(
    st.sampled_from(
        ["[yolo]", "[yolo] scale_x_y=1.2", "[yolo] scale_x_y=2 new_coords=1", "[region]"]
    ),
    st.integers(0, 1000),
)
def test_encode_boxes_inverts_decode_boxes(section, seed):
    layers = f"[convolutional] filters=12 stride=16 {section} classes=1 num=2 anchors=4,6,9,5"
    ((head, grid),) = make_head_grids(parse_graph(create_cfg_text(layers, 48, 32)))
    predictions = np.random.default_rng(seed).uniform(0.05, 0.95, (len(grid.cell), 6))
    xy, wh = encode_boxes(*decode_boxes(predictions, grid, head), grid, head)
    expected_xy = predictions[:, :2] if head.new_coords else 1 / (1 + np.exp(-predictions[:, :2]))
    np.testing.assert_allclose(
        np.hstack([xy, wh]), np.hstack([expected_xy, predictions[:, 2:4]]), atol=1e-6
    )
