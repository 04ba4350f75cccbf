"""The expected values are outputs of OpenCV 4.14, or are derived from its formulas."""

import math
import pickle
from pathlib import Path

import cv2
import numpy as np
import pytest
from builders import create_cfg_text, parse_graph

from darknet_py import DarknetError
from darknet_py.compat import dnn
from darknet_py.network.weights import Weights


def write_constant_model(head, *predictions):
    """Write a model that outputs `predictions` in every 8x8 cell. Return its file paths."""
    bias = np.array(predictions, "f").ravel()
    conv_section = f"[convolutional] filters={len(bias)} stride=8 activation=linear"
    Path("c.cfg").write_text(text := create_cfg_text(f"{conv_section} {head}", 16, 16))
    kernel = np.zeros(parse_graph(text).nodes[0].arrays["kernel"], "f")
    Weights({0: {"bias": bias, "kernel": kernel}}).save("c.weights")
    return "c.cfg", "c.weights"


YOLO_SECTION = "[yolo] classes=2 num=2 anchors=4,8,6,6"
HIGH_OBJECTNESS, LOW_OBJECTNESS = (0, 0, 0, 0, 30, 0, -1.5), (0, 0, math.log(2), 0, -1.5, 30, 30)


def test_net_forward_orders_rows_by_cell_and_zeroes_low_scores():
    model = dnn.readNet(
        *reversed(write_constant_model(YOLO_SECTION, HIGH_OBJECTNESS, LOW_OBJECTNESS))
    )
    model.setInput(np.zeros((1, 3, 16, 32), "f"))
    (rows,) = model.forward(model.getUnconnectedOutLayersNames())
    expected = [
        [1 / 8, 1 / 4, 4 / 32, 8 / 16, 1, 0.5, 0],
        [1 / 8, 1 / 4, 12 / 32, 6 / 16, 0.18243, 0, 0],
        [3 / 8, 1 / 4, 4 / 32, 8 / 16, 1, 0.5, 0],
    ]
    np.testing.assert_allclose(rows[:3], expected, atol=1e-5)
    assert rows.shape == (16, 7) and rows[8, 1] == 3 / 4 and model.getPerfProfile()[0] > 0
    unpickled_model = pickle.loads(pickle.dumps(model))
    unpickled_model.setInput(np.zeros((2, 3, 8, 8), np.uint8), scalefactor=1 / 255, mean=(1, 2, 3))
    assert unpickled_model.forward().shape == (2, 2, 7)


def test_net_forward_applies_nms_to_region_head_but_detection_model_does_not():
    model_paths = write_constant_model(
        "[region] classes=1 num=2 softmax=1 anchors=1,1,1,1", (0, 0, 0, 0, 1, 0), (0,) * 6
    )
    model = dnn.readNetFromDarknet(*(Path(path).read_bytes() for path in model_paths))
    model.setInput(np.zeros((1, 3, 8, 8), "f"))
    assert model.forward("detection_out")[:, 5] == pytest.approx([0.73106, 0], abs=1e-5)
    assert len(dnn.DetectionModel(model).detect(np.zeros((9, 9, 3), np.uint8), 0.4)[0]) == 8


def test_detection_model_returns_integer_pixel_boxes():
    model = dnn.DetectionModel(
        *write_constant_model(YOLO_SECTION, HIGH_OBJECTNESS, HIGH_OBJECTNESS)
    ).setInputSize(16, 16)
    frame = np.zeros((50, 100, 3), np.uint8)
    class_ids, scores, boxes = model.detect(frame, 0.4, 0.3)
    assert (class_ids.dtype, scores.dtype, boxes.dtype) == (np.int32, np.float32, np.int32)
    assert boxes.tolist() == [[13, 0, 25, 25], [63, 0, 25, 25], [13, 25, 25, 25], [63, 25, 25, 25]]
    assert len(model.detect(frame, 0.4)[0]) == 8 and model.detect(frame, 0.9) == ((), (), ())


def test_read_net_from_darknet_matches_opencv_for_yolov3_tiny(shared_directory, tiny_weights):
    model = dnn.readNetFromDarknet(str(tiny_weights.with_suffix(".cfg")), str(tiny_weights))
    model.setPreferableBackend(dnn.DNN_BACKEND_OPENCV)
    model.setPreferableTarget(dnn.DNN_TARGET_CPU)
    layer_names = model.getLayerNames()
    assert layer_names[:4] == ("conv_0", "bn_0", "leaky_1", "pool_1") and len(layer_names) == 48
    assert [layer_names[layer_id - 1] for layer_id in model.getUnconnectedOutLayers()] == [
        "yolo_16",
        "yolo_23",
    ]
    assert model.getLayer(model.getLayerId(layer_names[-1])).type == "Region"
    detector = dnn.DetectionModel(model)
    detector.setInputParams(1 / 255, (416, 416), swapRB=True)
    class_ids, scores, boxes = detector.detect(
        cv2.imread(shared_directory / "photos/dog.jpg"), 0.5, 0.45
    )
    assert class_ids.tolist() == [2, 7, 16]
    np.testing.assert_allclose(scores, [0.7252, 0.5822, 0.8289], atol=2e-3)
    np.testing.assert_allclose(
        boxes, [[466, 83, 220, 89], [471, 80, 218, 95], [125, 219, 257, 299]], atol=1
    )


def test_net_forward_rejects_missing_input_unknown_output_and_invalid_shape():
    model = dnn.readNet(*write_constant_model(YOLO_SECTION, HIGH_OBJECTNESS, LOW_OBJECTNESS))
    with pytest.raises(DarknetError, match="call setInput"):
        model.forward()
    model.setInput(np.zeros((1, 16, 16, 3), "f"))
    for name, message in (
        ("conv_0", "not one of the outputs"),
        ("", r"expected an input of shape \(N, 3, H, W\)"),
    ):
        with pytest.raises(DarknetError, match=message):
            model.forward(name)
    assert dnn.NMSBoxes is cv2.dnn.NMSBoxes


def test_model_predicts_rows_and_applies_thresh_without_warning(caplog):
    paths = write_constant_model(f"{YOLO_SECTION} thresh=0.1", HIGH_OBJECTNESS, LOW_OBJECTNESS)
    model = dnn.Model(*paths).enableWinograd(False).setInputSize(width=8, height=8)
    (rows,) = pickle.loads(pickle.dumps(model)).predict(np.zeros((8, 8, 3), np.uint8))
    np.testing.assert_allclose(rows[:, 5:], [[0.5, 0.18243], [0.18243, 0.18243]], atol=1e-5)
    assert not caplog.text


def test_classification_model_returns_best_class():
    model = dnn.ClassificationModel(*write_constant_model("[avgpool] [softmax]", (0, math.log(3))))
    assert model.classify(np.zeros((16, 16, 3), np.uint8)) == (1, pytest.approx(0.75))


def test_net_counts_flops_as_opencv_does(tiny_weights):
    net = dnn.readNet(tiny_weights, tiny_weights.with_suffix(".cfg"))
    net.enableFusion(False)
    assert net.getFLOPS((1, 3, 416, 416)) == 5_675_860_775
    assert net.getFLOPS(1, [(1, 3, 416, 416)]) == 152_289_280
    assert net.getLayersCount("Convolution") == 13


def test_net_rejects_unsupported_method_by_name():
    cfg, weights = write_constant_model(YOLO_SECTION, HIGH_OBJECTNESS, LOW_OBJECTNESS)
    net = dnn.readNet("darknet", Path(weights).read_bytes(), Path(cfg).read_bytes())
    with pytest.raises(DarknetError, match=r"Net\.getParam: this is not supported"):
        net.getParam(1)
