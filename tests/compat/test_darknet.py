from pathlib import Path

import cv2
import numpy as np
import pytest
from builders import DOG_DETECTIONS, assert_same_rows, create_image

from darknet_py import DarknetError, Detector, write_cfg
from darknet_py.compat import darknet, original_darknet


@pytest.fixture
def loaded_network(trained_run):
    Path("obj.data").write_text(f"classes=3\nnames={trained_run / 'model.names'}")
    return darknet.load_network(
        str(trained_run / "model.cfg"), "obj.data", str(trained_run / "best.weights")
    )


def test_detect_image_and_detect_match_darknet_for_yolov3_tiny(shared_directory, tiny_weights):
    Path("coco.data").write_text(f"classes=80\nnames={tiny_weights.with_suffix('.names')}")
    network, names, _ = darknet.load_network(
        tiny_weights.with_suffix(".cfg"), "coco.data", tiny_weights
    )
    image_path = bytes(shared_directory / "photos/dog.jpg")
    detections = darknet.detect_image(
        network, names, darknet.load_image(image_path, 0, 0), thresh=0.25
    )
    assert [name for name, _, _ in detections] == ["bicycle", "truck", "car", "dog"]
    for name, percent, box in detections:
        score, left, top, width, height = DOG_DETECTIONS[name]
        assert isinstance(percent, str) and float(percent) == pytest.approx(100 * score, abs=2)
        assert darknet.bbox2points(box) == pytest.approx(
            (left, top, left + width, top + height), abs=3
        )
    name, score, _ = darknet.detect(network, darknet.load_meta(b"coco.data"), image_path)[0]
    assert (name, score) == (b"dog", pytest.approx(0.81, abs=0.02))


def test_detect_image_and_network_predict_batch_match_detector(
    loaded_network, trained_run, shapes_data
):
    network, names, colours = loaded_network
    input_size = darknet.network_width(network)
    image = darknet.load_image(shapes_data / "test/000.jpg", input_size, input_size)
    planes = np.ctypeslib.as_array(image.data, (3, input_size, input_size))
    pixels = np.rint(255 * planes.transpose(1, 2, 0)).astype(np.uint8).copy()
    expected = Detector(trained_run, precision="fp32")(pixels, 0.5, rgb=True)

    darknet.copy_image_from_bytes(image, pixels.tobytes())
    detections = darknet.detect_image(network, names, image)
    assert len(detections) and sorted(detection[0] for detection in detections) == sorted(
        expected.class_name
    )
    batch_pointer = np.stack([0 * planes, planes]).ctypes.data_as(darknet.POINTER(darknet.c_float))
    batch = darknet.IMAGE(input_size, input_size, 3, batch_pointer)
    _, (candidate_count, candidates) = darknet.network_predict_batch(
        network, batch, 2, input_size, input_size, 0.5, 0.5, None, 0, 0
    )
    darknet.do_nms_sort(candidates, candidate_count, len(names), 0.45)
    boxes = [
        darknet.bbox2points(box)
        for _, _, box in darknet.remove_negatives(candidates, names, candidate_count)
    ]
    assert_same_rows(boxes, expected.unclipped, atol=0.51)
    assert (darknet.draw_boxes(detections, pixels.copy(), colours) != pixels).any()


def test_do_nms_obj_suppresses_by_objectness_across_classes():
    detections = [
        darknet.DETECTION(darknet.BOX(x, 5, 10, 10), np.array(class_scores), objectness)
        for x, class_scores, objectness in (
            (5, [0.7, 0], 0.7),
            (6, [0, 0.6], 0.9),
            (30, [0.5, 0], 0.5),
        )
    ]
    darknet.do_nms_obj(detections, 3, 2, 0.45)
    assert [detection[:2] for detection in darknet.remove_negatives(detections, "ab", 3)] == [
        ("b", 0.6),
        ("a", 0.5),
    ]


def test_print_detections_uses_darknet_format_with_coordinates(capsys):
    darknet.print_detections([("dog", "81.5", (10.2, 20, 30, 40))], True)
    expected_line = "dog: 81.5%    (left_x: 10   top_y:  20   width:   30   height:  40)"
    assert capsys.readouterr().out == f"\nObjects:\n{expected_line}\n"


def test_copy_image_from_bytes_rejects_mismatched_byte_count():
    with pytest.raises(DarknetError, match="expected 32x32x3 bytes in `data`"):
        darknet.copy_image_from_bytes(darknet.make_image(32, 32, 3), create_image().tobytes())


def test_make_image_allocates_separate_buffer_per_image():
    images = [darknet.make_image(8, 8, 3) for _ in range(50)]
    for image_index, image in enumerate(images):
        darknet.copy_image_from_bytes(image, bytes([image_index]) * 192)
    assert [round(255 * image.data[191]) for image in images] == list(range(50))


def test_original_darknet_letterboxes_where_darknet_warns_of_stretching(
    trained_run, shapes_data, caplog
):
    cfg, weights = trained_run / "model.cfg", trained_run / "best.weights"
    cv2.imwrite("wide.png", cv2.imread(shapes_data / "test/000.jpg")[16:-16])
    Path("obj.data").write_text(f"names={trained_run / 'model.names'}")
    write_cfg(cfg, "padded.cfg", settings={"letter_box": 1})
    expected = Detector("padded.cfg", weights, precision="fp32")("wide.png", 0.3, agnostic=True)
    arguments = darknet.load_meta(b"obj.data"), b"wide.png", 0.3
    actual = original_darknet.detect(original_darknet.load_net(cfg, weights, 0), *arguments)
    assert actual[0][1] == pytest.approx(expected.confidence[0], abs=0.01)
    assert darknet.bbox2points(actual[0][2]) == pytest.approx(expected.unclipped[0], abs=1)
    assert "stretched" not in caplog.text
    darknet.detect(darknet.load_net(cfg, weights, 0), *arguments)
    assert "stretched" in caplog.text


def test_functions_of_earlier_versions_agree_with_detect_image(
    loaded_network, trained_run, shapes_data
):
    (network, names, _), path = loaded_network, shapes_data / "test/000.jpg"
    expected = darknet.detect_image(network, names, darknet.load_image(path), debug=False)
    image, values = darknet.array_to_image(cv2.imread(path)[..., ::-1])
    copied_image = darknet.IMAGE(image.w, image.h, 3, darknet.c_array(darknet.c_float, values))
    assert expected and darknet.detect_image(network, names, copied_image) == expected
    model_paths = trained_run / "model.cfg", trained_run / "best.weights"
    result = darknet.performDetect(path, 0.5, *model_paths, "obj.data", makeImageOnly=True)
    assert sorted(darknet.decode_detection(result["detections"])) == sorted(expected)
    with pytest.raises(DarknetError, match="reset_rnn: this is not supported"):
        darknet.reset_rnn(network)
