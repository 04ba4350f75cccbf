from pathlib import Path

import cv2
import numpy as np
from builders import seeded_settings
from hypothesis import given
from hypothesis import strategies as st

from darknet_py import Detector, evaluate
from darknet_py.inference.tiling import merge_tile_boxes, plan_tiles


@seeded_settings
@given(st.integers(1, 400), st.integers(1, 400))
def test_plan_tiles_covers_entire_image(width, height):
    tiles, coverage_mask = plan_tiles(width, height, (64, 48)), np.zeros((height, width), bool)
    for x1, y1, x2, y2 in tiles[1:] if len(tiles) > 1 else tiles:
        assert 0 <= x1 < x2 <= min(x1 + 64, width) and 0 <= y1 < y2 <= min(y1 + 48, height)
        coverage_mask[y1:y2, x1:x2] = True
    assert coverage_mask.all()


def test_merge_tile_boxes_joins_split_object_and_keeps_nested_object():
    tiles = np.array([(0, 0, 175, 100), (0, 0, 100, 100), (75, 0, 175, 100)])
    boxes = np.float32([(50, 20, 100, 60), (75, 20, 130, 60), (110, 30, 120, 40)])
    scores, tile_indices = np.array([0.9, 0.8, 0.7]), np.array([1, 2, 2])
    _, merged_boxes = merge_tile_boxes(boxes, scores, np.zeros(3, int), tile_indices, tiles, 0.45)
    assert sorted(merged_boxes.tolist()) == [[50, 20, 130, 60], [110, 30, 120, 40]]


def test_merge_tile_boxes_discards_fragment_at_tile_edge():
    tiles = np.array([(0, 0, 175, 100), (0, 0, 100, 100), (75, 0, 175, 100)])
    boxes = np.float32([(20, 20, 90, 90), (75, 20, 88, 35)])
    scores, tile_indices = np.array([0.9, 0.8]), np.array([1, 2])
    _, merged_boxes = merge_tile_boxes(boxes, scores, np.zeros(2, int), tile_indices, tiles, 0.45)
    assert merged_boxes.tolist() == [[20, 20, 90, 90]]


def test_evaluate_with_tiling_raises_ap50_on_large_image(trained_run, shapes_data):
    mosaic, label_rows = np.zeros((1280, 1280, 3), np.uint8), []
    for image_index, path in enumerate(sorted(shapes_data.glob("train/*.jpg"))[:25]):
        row_index, column_index = divmod(image_index, 5)
        mosaic[
            row_index * 256 : row_index * 256 + 256, column_index * 256 : column_index * 256 + 256
        ] = cv2.imread(path)
        label_rows += list(
            (
                np.loadtxt(path.with_suffix(".txt"), ndmin=2)
                + np.array([0, column_index, row_index, 0, 0])
            )
            / (1, 5, 5, 5, 5)
        )
    Path("d").mkdir()
    cv2.imwrite("d/large.png", mosaic)
    np.savetxt("d/large.txt", label_rows)
    assert evaluate(trained_run, "d").ap50 < 0.4
    assert evaluate(trained_run, "d", tile=256).ap50 > 0.8


def test_detector_tiling_skips_full_image_pass_for_extreme_aspect_ratio(small_cfg):
    detector = Detector(small_cfg)
    for width, has_full_image_pass in ((256, True), (1280, False)):
        detections = detector(np.full((64, width, 3), 90, np.uint8), 0.01, iou=1, tile=True)
        assert (np.ptp(detections.xyxy[:, ::2], axis=1).max() > 64) == has_full_image_pass
