import io
import json
import math
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from builders import (
    DOG_DETECTIONS,
    create_cfg_text,
    create_image,
    parse_graph,
    write_model,
    write_random_image,
)

from darknet_py import Darknet, DarknetError, Detector, decode, open_model, suppress


@pytest.mark.parametrize("cfg", ["yolov3-tiny", "cfg/original/yolov3-tiny.cfg"])
@pytest.mark.parametrize(
    ("precision", "score_tolerance", "pixel_tolerance"), [("fp32", 0.015, 2), ("auto", 0.05, 5)]
)
@pytest.mark.parametrize("engine", ["openvino", "torch"])
def test_detector_matches_reference_detections_on_dog_image(
    shared_directory, tiny_weights, cfg, precision, score_tolerance, pixel_tolerance, engine, caplog
):
    model = shared_directory / cfg if "/" in cfg else cfg
    detections = Detector(model, tiny_weights, precision=precision, engine=engine)(
        shared_directory / "photos/dog.jpg"
    )
    assert detections.class_name.tolist() == list(DOG_DETECTIONS)
    expected = np.array(list(DOG_DETECTIONS.values()))
    assert abs(detections.confidence - expected[:, 0]).max() < score_tolerance
    sizes = detections.xyxy[:, 2:] - detections.xyxy[:, :2]
    assert abs(np.hstack([detections.xyxy[:, :2], sizes]) - expected[:, 1:]).max() < pixel_tolerance
    assert ("using mask=1,2,3" in caplog.text) == ("/" in cfg)


def test_load_into_memory_keeps_cfg_mask_for_unofficial_weights(shared_directory, tiny_weights):
    Path("modified.weights").write_bytes(tiny_weights.read_bytes()[:-4] + bytes(4))
    graph = (
        open_model(shared_directory / "cfg/original/yolov3-tiny.cfg", "modified.weights")
        .load_into_memory()
        .graph
    )
    assert graph.heads[23].mask == (0, 1, 2)


def test_detector_returns_sorted_filterable_detections_and_validates_options(
    trained_run, shapes_data
):
    detector, path = Detector(trained_run), shapes_data / "test/000.jpg"
    detections = detector(path)
    assert len(detections) >= 2 and (np.diff(detections.confidence) <= 0).all()
    assert (
        len(detections[detections.confidence > detections.confidence[1]]) == len(detections[0]) == 1
    )
    class_detections = detector(path, classes=[detections.class_name[0].upper()])
    assert np.array_equal(
        class_detections.xyxy, detections[detections.class_id == detections.class_id[0]].xyxy
    )
    assert np.array_equal(detector(cv2.imread(path)[..., ::-1], rgb=True).xyxy, detections.xyxy)
    assert (detections.draw() != cv2.imread(path)).any()
    empty_detections = detector(path, conf=1)
    assert (
        empty_detections.xyxy.shape,
        empty_detections.to_dict()["detections"],
        len(empty_detections[empty_detections.class_id > 0]),
    ) == (
        (0, 4),
        [],
        0,
    )
    assert np.array_equal(empty_detections.draw(), cv2.imread(path))
    with pytest.raises(DarknetError, match="did you mean circle"):
        detector(path, classes=["circel"])
    with pytest.raises(DarknetError, match="between 0 and 1"):
        detector(path, conf=25)


@pytest.mark.parametrize("engine", ["openvino", "torch"])
def test_detector_matches_sequential_results_in_threads_and_streams(small_cfg, engine):
    detector = Detector(small_cfg, engine=engine, precision="fp32")
    images = [create_image(seed=seed) for seed in range(40)]
    expected_confidences = [detector(image).confidence for image in images]
    with ThreadPoolExecutor(8) as pool:
        for results in (pool.map(detector, images), detector.stream(images)):
            for detections, expected in zip(results, expected_confidences, strict=True):
                np.testing.assert_allclose(detections.confidence, expected, atol=1e-5)


def test_detector_stream_limits_prefetching(small_cfg):
    consumed_files = []

    class RecordingFile(io.BytesIO):
        def read(self):
            consumed_files.append(self)
            return super().read()

    jpeg_bytes = write_random_image(Path("a.jpg")).read_bytes()
    next(Detector(small_cfg).stream([RecordingFile(jpeg_bytes) for _ in range(1000)]))
    assert len(consumed_files) < 300


def test_detector_with_grayscale_network_accepts_color_and_grayscale_images():
    cfg = write_model(
        Path("g.cfg"),
        create_cfg_text("[convolutional] filters=6 stride=8 [yolo] classes=1", channels=1),
    )
    detector, image = Detector(cfg), create_image()
    detections = detector(image, 0.1)
    assert len(detections) and detections.draw().shape == image.shape
    assert np.array_equal(
        detections.xyxy, detector(cv2.cvtColor(image, cv2.COLOR_BGR2GRAY), 0.1).xyxy
    )


def test_detector_applies_valid_arguments_and_rejects_invalid_arguments(small_cfg):
    detector = Detector(small_cfg, names={2: "c", 0: "a", 1: "b"})
    assert set(detector(create_image(), 0.01, classes=np.int64(2), tile=None).class_name) == {"c"}
    for invalid_call, expected_message in [
        (lambda: Detector(small_cfg, names={"a", "b", "c"}), "names must be a list"),
        (lambda: Detector(open_model(small_cfg), size=96), "already open"),
        (lambda: detector(None), "cv2.imread"),
        (lambda: detector([create_image(), create_image(9)]), "stream"),
    ]:
        with pytest.raises(DarknetError, match=expected_message):
            invalid_call()


def test_detector_accepts_encoded_bytes_and_binary_files(small_cfg):
    detector, path = Detector(small_cfg), write_random_image(Path("a.jpg"))
    expected_boxes, jpeg_bytes = detector(path).xyxy, path.read_bytes()
    with path.open("rb") as file:
        for source in (jpeg_bytes, bytearray(jpeg_bytes), io.BytesIO(jpeg_bytes), file):
            assert np.array_equal(detector(source).xyxy, expected_boxes)
        with pytest.raises(DarknetError, match="empty or at EOF"):
            detector(file)
    stream = detector.stream([jpeg_bytes, io.BytesIO(jpeg_bytes)])
    assert [np.array_equal(detections.xyxy, expected_boxes) for detections in stream] == [
        True,
        True,
    ]
    with pytest.raises(DarknetError, match="invalid or unsupported image file"):
        detector(b"not an image")
    with path.open() as file, pytest.raises(DarknetError, match='mode "rb"'):
        detector(file)


def test_detector_reports_input_size_in_attribute_and_repr(small_cfg):
    detector = Detector(small_cfg, size="96x64")
    assert detector.size == (96, 64) and "input 96x64" in repr(detector)


def test_detector_stream_yields_results_before_error_of_later_source(small_cfg):
    detector, valid_path = Detector(small_cfg), write_random_image(Path("a.jpg"))
    Path("invalid.jpg").write_text("x")
    for invalid_path in ("missing.jpg", "invalid.jpg"):
        stream, errors = detector.stream([valid_path, invalid_path, valid_path]), []
        assert next(stream).source == "a.jpg"
        with pytest.raises(DarknetError, match=invalid_path):
            next(stream)
        assert (
            len(
                list(
                    detector.stream([valid_path, invalid_path, valid_path], on_error=errors.append)
                )
            )
            == 2
        )
        assert [error.problem.where for error in errors] == [invalid_path]


def create_constant_model(raw_predictions, head_options=""):
    """Return a 64x32 model with one grid cell that outputs `raw_predictions` for any image."""
    layers = "[avgpool] [convolutional] filters=14 activation=linear [yolo] classes=2 num=2"
    layers += f" anchors=32,16,32,16 {head_options}"
    model = Darknet(parse_graph(create_cfg_text(layers, 64, 32)))
    conv = model.module_list[1].conv
    conv.weight.data.zero_()
    conv.bias.data.copy_(torch.tensor(raw_predictions).ravel())
    return model


@pytest.mark.parametrize(
    ("head_options", "expected_count"),
    [
        ("", 1),
        ("nms_kind=greedynms", 2),
        ("nms_kind=diounms", 2),
        ("nms_kind=diounms beta_nms=2", 1),
    ],
)
def test_detector_and_suppress_apply_nms_kind_from_cfg(head_options, expected_count):
    # The boxes are 1/2 of the image width wide and 1/8 apart, so the IoU is 0.6 and the
    # distance penalty is (1/41) ** 0.6 = 0.11.
    model = create_constant_model(
        [[0, 0, 0, 0, 9, 2, -9], [math.log(5 / 3), 0, 0, 0, 9, 1, -9]], head_options
    )
    assert len(Detector(model)(create_image(), iou=0.55)) == expected_count
    assert (
        len(suppress(decode(model, model(torch.rand(1, 3, 32, 64))), iou=0.55)[0]) == expected_count
    )


@pytest.mark.parametrize("tile", [False, 64])
def test_detector_agnostic_returns_one_box_with_highest_scoring_class(tile):
    detector = Detector(create_constant_model([[0, 0, 0, 0, 9, 1, 2], [0.1, 0, 0, 0, 9, 1.5, -9]]))
    assert set(detector(create_image(), tile=tile).class_id) == {0, 1}
    assert set(detector(create_image(), tile=tile, agnostic=True).class_id) == {1}
    assert set(detector(create_image(), tile=tile, agnostic=True, classes=[0]).class_id) == {0}


def test_detect_agnostic_returns_one_box_for_truck_in_dog_image(
    run_cli, shared_directory, tiny_weights
):
    result = run_cli(
        "detect", tiny_weights, shared_directory / "photos/dog.jpg", "--agnostic", "--json"
    )
    assert [detection["name"] for detection in json.loads(result.out)["detections"]] == [
        "dog",
        "car",
        "bicycle",
    ]
