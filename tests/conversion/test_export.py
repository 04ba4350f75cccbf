"""The correctness of exports in their runtimes, and the verification that guards it."""

import json
import shutil
from pathlib import Path

import cv2
import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from builders import (
    CONV_SECTION,
    REFERENCE_DIRECTORY,
    SMALL_CFG_TEXT,
    create_cfg_text,
    create_image,
    create_random_weights,
    parse_graph,
    write_model,
    write_random_image,
)

from darknet_py import Darknet, DarknetError, Detector, convert, decode, suppress
from darknet_py.conversion import layouts, onnx_nms
from darknet_py.engines import onnx_graph
from darknet_py.engines.onnx_builder import Builder
from darknet_py.engines.openvino_runtime import core
from darknet_py.network import layers

REGION_LAYERS = (
    f"{CONV_SECTION} stride=4 [reorg] stride=2 [maxpool] size=3 stride=2 [convolutional] "
    "filters=16 activation=linear [region] softmax=1 classes=3 num=2 anchors=1,2,2,1"
)
DIOU_CFG_TEXT = SMALL_CFG_TEXT.replace("[yolo]", "[yolo]\nnms_kind=greedynms")


def run_export(path, batch):
    if path.endswith(".xml"):
        return core.compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})(batch)[0]
    if path.endswith(".onnx"):
        return onnxruntime.InferenceSession(path).run(None, {"images": batch})[0]
    import ncnn

    with ncnn.Net() as network:
        network.load_param(path), network.load_model(path.replace(".param", ".bin"))
        with network.create_extractor() as extractor:
            extractor.input("in0", ncnn.Mat(batch[0]))
            return np.array(extractor.extract("out0")[1])[None]


def run_torch(cfg, shape):
    """Return a random batch of `shape`, the module and its maps."""
    network = Darknet(cfg.with_suffix(".weights")).eval()
    batch = np.random.default_rng(0).random(shape or (1, *network.graph.input), np.float32)
    with torch.no_grad():
        return batch, network, network(torch.tensor(batch))


def assert_matches_source(path, cfg, shape=None, tolerance=1e-3):
    batch, network, maps = run_torch(cfg, shape)
    actual = run_export(path, batch)
    if not network.graph.heads:
        np.testing.assert_allclose(actual.reshape(maps[0].shape), maps[0], atol=tolerance)
        return
    predictions, rows = decode(network, maps), actual.transpose(0, 2, 1)
    np.testing.assert_allclose(rows[..., 4:], predictions.scores, atol=tolerance)
    top_left = rows[..., :2] - rows[..., 2:4] / 2
    np.testing.assert_allclose(top_left, predictions.xyxy[..., :2], atol=64 * tolerance)


@pytest.mark.parametrize(
    "name", ["maxpool-odd-sizes", "reorg", "reorg3d", "shortcut-unequal-channels", "region"]
)
def test_convert_gives_source_outputs_in_ncnn(name):
    pytest.importorskip("pnnx")
    path = REFERENCE_DIRECTORY / f"corners/{name}.cfg"
    text = create_cfg_text(REGION_LAYERS, 64, 48) if name == "region" else path.read_text()
    cfg = write_model(Path("m.cfg"), text)
    convert(cfg, "m.param", precision="fp16")
    assert_matches_source("m.param", cfg, tolerance=0.01)


@pytest.mark.parametrize("layout", ["centres", "yolov5", "hank"])
@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8"])
def test_convert_rejects_error_in_scores_of_one_class(small_cfg, monkeypatch, layout, precision):
    decode_scores = layouts.decode_scores

    def add_error(predictions, head, xp):
        objectness, classes = decode_scores(predictions, head, xp)
        error = np.float32([0, 0.1 * isinstance(xp, Builder), 0])
        return objectness, classes + error

    monkeypatch.setattr(layouts, "decode_scores", add_error)
    images = write_random_image(Path("a.jpg")) if precision == "int8" else None
    with pytest.raises(DarknetError, match=r"differs from the source by .* in its scores"):
        convert(small_cfg, "m.onnx", layout=layout, precision=precision, images=images)
    assert not Path("m.onnx").exists()


def test_convert_names_line_of_layer_that_runtime_gets_wrong(monkeypatch):
    monkeypatch.setitem(onnx_graph.RULES, layers.Dropout, lambda layer, xs, shapes: xs[0] * 2)
    text = create_cfg_text(f"{CONV_SECTION} {CONV_SECTION} [dropout] {REGION_LAYERS}", 64, 48)
    line_number = text.splitlines().index("[dropout]") + 1
    with pytest.raises(DarknetError, match=rf"m\.cfg:{line_number}: m\.onnx is not written"):
        convert(write_model(Path("m.cfg"), text), "m.onnx")


@pytest.mark.parametrize("path", ["m.onnx", "m.xml"])
@pytest.mark.parametrize("text", [SMALL_CFG_TEXT, create_cfg_text(REGION_LAYERS, 64, 48)])
def test_convert_dynamic_accepts_any_batch_size_and_input_size(path, text):
    cfg = write_model(Path("m.cfg"), text)
    convert(cfg, path, dynamic=True)
    assert_matches_source(path, cfg, (3, 3, 32, 112))
    actual, expected = (
        Detector(model, size="96x32", precision="fp32")(create_image()) for model in (path, cfg)
    )
    np.testing.assert_allclose(actual.xyxy, expected.xyxy, atol=1e-2)


def test_convert_dynamic_keeps_input_size_of_connected_layer(caplog):
    cfg = write_model(Path("m.cfg"), create_cfg_text("[connected] output=4 [softmax]"))
    convert(cfg, "m.onnx", dynamic=True)
    assert "only the batch size is dynamic" in caplog.text
    assert_matches_source("m.onnx", cfg, (3, 3, 24, 32))


@pytest.mark.parametrize("path", ["m.onnx", "m.xml"])
@pytest.mark.parametrize("text", [SMALL_CFG_TEXT, DIOU_CFG_TEXT], ids=["iou", "diou"])
@pytest.mark.parametrize("conf", [0.2, 0.4, 1])
def test_convert_nms_gives_rows_of_suppress(path, text, conf):
    cfg = write_model(Path("m.cfg"), text)
    convert(cfg, path, nms=True, conf=conf, iou=0.3, dynamic=True)
    batch, network, maps = run_torch(cfg, (2, 3, 64, 96))
    output = run_export(path, batch)
    assert output.shape == (2, 300, 6)
    for rows, expected in zip(output, suppress(decode(network, maps), conf, 0.3), strict=True):
        expected, row_count = expected[:300], min(len(expected), 300)
        np.testing.assert_allclose(rows[:row_count, 4], expected.confidence, atol=1e-5)
        # Rows of nearly equal scores may be in either order.
        expected_rows = np.column_stack([expected.xyxy, expected.class_id])
        actual_rows = np.column_stack([rows[:, :4].clip(0, [96, 64] * 2), rows[:, 5]])[:row_count]
        assert (abs(expected_rows[:, None] - actual_rows).max(2).min(1, initial=1) < 1e-2).all()
        assert not rows[row_count:].any() and (row_count > 0) == (conf < 1)


def test_convert_fp16_writes_onnx_with_fp16_weights_and_fp32_outputs(small_cfg):
    convert(small_cfg, "m.onnx", precision="fp16")
    tensors = onnx.load("m.onnx").graph.initializer
    kernel_types = {tensor.data_type for tensor in tensors if tensor.name.endswith("kernel")}
    assert kernel_types == {onnx.TensorProto.FLOAT16}
    onnx.checker.check_model("m.onnx", full_check=True)
    assert_matches_source("m.onnx", small_cfg, tolerance=0.01)


def test_convert_int8_writes_onnx_that_opencv_runs():
    layer_text = f"{CONV_SECTION} [maxpool] size=2 stride=1 " * 6
    cfg = write_model(Path("m.cfg"), create_cfg_text(f"{layer_text} {CONV_SECTION}"))
    convert(cfg, "m.onnx", precision="int8", images=write_random_image(Path("a.jpg")))
    batch = cv2.dnn.blobFromImage(cv2.imread("a.jpg"), 1 / 255, (32, 24), swapRB=True)
    network = cv2.dnn.readNetFromONNX("m.onnx")
    network.setInput(batch)
    expected = run_export("m.onnx", batch)
    np.testing.assert_allclose(network.forward(), expected, atol=0.03 * expected.max())


@pytest.mark.parametrize("path", ["m.onnx", "m.xml"])
@pytest.mark.parametrize("nms", [False, True])
def test_detect_command_takes_export_with_its_class_names(run_cli, small_cfg, path, nms):
    names = ["a\"<&'b", "猫\x1b", "\x7f"]
    small_cfg.write_text(f"# \x1b <\n{SMALL_CFG_TEXT}")
    convert(small_cfg, Path("é", path), nms=nms, names=names)
    image_path = write_random_image(Path("a.jpg"))
    result = run_cli("detect", Path("é", path), image_path, "--json", "--precision", "fp32")
    actual = json.loads(result.out)["detections"]
    expected = Detector(small_cfg, names=names, precision="fp32")(image_path)
    assert [row["name"] for row in actual] == list(expected.class_name) != []


def test_detector_reads_external_data_from_directory_of_onnx_file(small_cfg):
    create_random_weights(parse_graph(SMALL_CFG_TEXT), seed=1).save("other.weights")
    for path, weights in (("a/m.onnx", None), ("m.onnx", "other.weights")):
        convert(small_cfg, path, weights=weights)
        onnx.save(onnx.load(path), path, save_as_external_data=True, location="m.data")
    actual, expected = (Detector(model)(create_image()) for model in ("a/m.onnx", small_cfg))
    np.testing.assert_allclose(actual.confidence, expected.confidence, atol=1e-2)


def test_detector_names_missing_bin_file(small_cfg):
    convert(small_cfg, "a/m.xml"), shutil.move("a/m.bin", ".")
    with pytest.raises(DarknetError, match=r"m\.bin: the weights file is missing"):
        Detector("a/m.xml")


@pytest.mark.parametrize("path", ["m.onnx", "m.xml"])
def test_convert_replaces_export_only_if_it_has_same_weights(small_cfg, path):
    create_random_weights(parse_graph(SMALL_CFG_TEXT), seed=1).save("other.weights")
    convert(small_cfg, path), convert(small_cfg, path, nms=True)
    content = Path(path).read_bytes()
    with pytest.raises(DarknetError, match="--force"):
        convert(small_cfg, path, weights="other.weights")
    assert Path(path).read_bytes() == content


def test_convert_and_detector_reject_bin_file_of_another_model(small_cfg):
    create_random_weights(parse_graph(SMALL_CFG_TEXT), seed=1).save("other.weights")
    convert(small_cfg, "a.xml"), convert(small_cfg, "b.xml", weights="other.weights")
    Path("b.bin").replace("a.bin")
    with pytest.raises(DarknetError, match="belongs to another model"):
        Detector("a.xml")
    with pytest.raises(DarknetError, match="--force"):
        convert(small_cfg, "a.xml")


def test_convert_rejects_nms_that_suppresses_nothing(small_cfg, monkeypatch):
    monkeypatch.setattr(onnx_nms, "_suppress_by_iou", lambda boxes, scores, *_: scores)
    with pytest.raises(DarknetError, match="rows of NMS"):
        convert(small_cfg, "m.onnx", nms=True, iou=0.1)


def test_convert_gives_source_scores_of_gaussian_head_in_ncnn():
    pytest.importorskip("pnnx")
    head = "[convolutional] filters=12 stride=8 activation=linear [Gaussian_yolo] classes=3"
    cfg = write_model(Path("m.cfg"), create_cfg_text(f"{head} anchors=9,9"))
    convert(cfg, "m.param")
    assert_matches_source("m.param", cfg, tolerance=0.01)


def test_convert_int8_writes_depthwise_network_that_onnx_runtime_runs():
    layer_text = f"{CONV_SECTION} {CONV_SECTION} groups=8 ".replace("leaky", "linear") * 4
    cfg = write_model(Path("m.cfg"), create_cfg_text(layer_text))
    convert(cfg, "m.onnx", precision="int8", images=write_random_image(Path("a.jpg")))
    assert run_export("m.onnx", np.ones((1, 3, 24, 32), np.float32)).shape == (1, 8, 24, 32)
