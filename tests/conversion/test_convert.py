import json
import shutil
import subprocess
import sys
from pathlib import Path

import cv2
import numpy as np
import onnx
import pytest
import torch
from builders import (
    SMALL_CFG_TEXT,
    create_cfg_text,
    create_image,
    create_random_weights,
    parse_graph,
    simulate_full_disk,
    write_model,
)

from darknet_py import Darknet, DarknetError, Detector, convert, evaluate, open_model
from darknet_py.engines import onnx_graph
from darknet_py.yolo.box_coder import make_head_grids
from darknet_py.yolo.candidates import find_candidates

MODEL_NAMES = [
    "yolov3-tiny",
    "yolo-fastest-xl",
    "yoloface-500k-v2",
    "himax-person-grey",
    "yolo-lite-coco",
]


def assert_round_trip(cfg):
    convert(cfg, "m.pt")
    convert("m.pt", "back/m.weights")
    for suffix in (".weights", ".cfg"):
        assert (
            Path("back/m").with_suffix(suffix).read_bytes() == cfg.with_suffix(suffix).read_bytes()
        )
    assert open_model("back/m.cfg").names == open_model(cfg).names


@pytest.mark.parametrize("name", MODEL_NAMES)
def test_convert_round_trips_published_models_through_pt_byte_for_byte(shared_directory, name):
    assert_round_trip(shared_directory / "models" / name / f"{name}.cfg")


def test_convert_writes_pt_with_plain_state_dict_and_format_version(small_cfg):
    small_cfg.write_bytes(b"\xef\xbb\xbf# \xe9\r\n" + small_cfg.read_bytes())
    assert_round_trip(small_cfg)
    content = torch.load("m.pt", weights_only=True)
    Darknet(small_cfg).load_state_dict(content["state_dict"])
    assert np.array_equal(
        Detector("m.pt")(create_image()).xyxy, Detector(small_cfg)(create_image()).xyxy
    )
    torch.save(content | {"darknet_py_format": 2}, "new.pt")
    with pytest.raises(DarknetError, match="format version 2"):
        open_model("new.pt")


def test_convert_script_accepts_pytorch_yolov3_state_dict(small_cfg):
    network = Darknet(small_cfg)
    network.load_weights(small_cfg.with_suffix(".weights"))
    source_state = {}
    for key, value in network.state_dict().items():
        _, index, submodule, name = key.split(".")
        source_state[
            f"module_list.{index}.{'conv' if submodule == 'conv' else 'batch_norm'}_{index}.{name}"
        ] = value
    torch.save(source_state, "ckpt.pth")
    script_path = Path(__file__).parents[2] / "tools/convert.py"
    subprocess.run(
        [sys.executable, script_path, small_cfg, "o.weights", "--weights", "ckpt.pth"], check=True
    )
    assert Path("o.weights").read_bytes() == small_cfg.with_suffix(".weights").read_bytes()
    with pytest.raises(DarknetError, match="the weights do not match"):
        convert("yolov3-tiny", "x.weights", weights="ckpt.pth")


def test_open_model_rejects_pickle_without_executing_code():
    class ExecutablePayload:
        def __reduce__(self):
            return Path("ran").touch, ()

    torch.save(ExecutablePayload(), "trap.pt", _use_new_zipfile_serialization=False)
    with pytest.raises(DarknetError, match="contains Python objects"):
        open_model("trap.pt")
    assert not Path("ran").exists()


def test_convert_preserves_existing_cfg_with_different_content(small_cfg):
    Path("o.cfg").write_text("# mine")
    with pytest.raises(DarknetError, match="differs from the model's cfg"):
        convert(small_cfg, "o.weights")
    assert Path("o.cfg").read_text() == "# mine" and not Path("o.weights").exists()


def run_onnx(path, batch):
    import onnxruntime

    session = onnxruntime.InferenceSession(path)
    results = session.run(None, {session.get_inputs()[0].name: batch})
    return dict(zip((port.name for port in session.get_outputs()), results, strict=True))


@pytest.mark.parametrize(
    "head", ["", "[region] softmax=1", "[Gaussian_yolo]", "[yolo] new_coords=1 scale_x_y=2"]
)
def test_convert_matches_torch_boxes_in_every_onnx_layout(small_cfg, head):
    if head:
        filter_count = 24 if "Gaussian" in head else 16
        layers = f"[convolutional] filters={filter_count} size=3 stride=8 {head} classes=3 num=2"
        layers += " anchors=3,4,5,6"
        write_model(small_cfg, create_cfg_text(layers, 64, 64))
    network = Darknet(small_cfg).eval()
    network.load_weights(small_cfg.with_suffix(".weights"))
    batch = np.random.default_rng(0).random((2, 3, 64, 64), np.float32)
    head_maps = [head_map.detach().numpy() for head_map in network(torch.tensor(batch))]
    boxes, scores, _ = find_candidates(
        [head_map[1] for head_map in head_maps], make_head_grids(network.graph), -1
    )
    cxcywh_boxes = 64 * np.hstack([(boxes[:, :2] + boxes[:, 2:]) / 2, boxes[:, 2:] - boxes[:, :2]])
    layout_outputs = {}
    for layout in ("centres", "yolov5", "hank", "raw"):
        convert(small_cfg, f"{layout}.onnx", layout=layout, dynamic=True)
        onnx.checker.check_model(f"{layout}.onnx", full_check=True)
        layout_outputs[layout] = run_onnx(f"{layout}.onnx", batch)
    rows = layout_outputs["yolov5"]["output0"][1]
    opencv_network = cv2.dnn.readNetFromONNX("centres.onnx")
    opencv_network.setInput(batch)
    for actual, expected in (
        (layout_outputs["centres"]["output0"][1].T, np.hstack([cxcywh_boxes, scores])),
        (opencv_network.forward()[1].T, np.hstack([cxcywh_boxes, scores])),
        (np.hstack([rows[:, :4], rows[:, 4:5] * rows[:, 5:]]), np.hstack([cxcywh_boxes, scores])),
        (layout_outputs["hank"]["boxes"][1], boxes[:, None]),
        (layout_outputs["hank"]["confs"][1], scores),
        (layout_outputs["raw"]["map0"], head_maps[0]),
    ):
        np.testing.assert_allclose(actual, expected, atol=1e-3)
    metadata = {entry.key: entry.value for entry in onnx.load("hank.onnx").metadata_props}
    assert (json.loads(metadata["names"])[0], metadata["width"], metadata["resize"]) == (
        "circle",
        "64",
        "stretch",
    )
    expected = Detector(small_cfg)(create_image()).xyxy
    np.testing.assert_allclose(Detector("hank.onnx")(create_image()).xyxy, expected, atol=1e-3)


def test_convert_writes_nothing_when_export_differs_from_source(small_cfg, monkeypatch):
    monkeypatch.setitem(onnx_graph.ACTIVATIONS, "leaky", onnx_graph.ACTIVATIONS["relu"])
    with pytest.raises(DarknetError, match="differs from the source"):
        convert(small_cfg, "o/m.onnx")
    assert not list(Path().glob("o/*"))


def test_convert_command_retains_accuracy_with_int8_precision(run_cli, trained_run, shapes_data):
    assert (
        "calibrated model" in run_cli("eval", trained_run, shapes_data, "--precision", "int8").err
    )
    assert (
        run_cli(
            "convert",
            trained_run,
            "q.onnx",
            "--precision",
            "int8",
            "--images",
            shapes_data / "valid",
        ).status
        == 0
    )
    result = evaluate("q.onnx", shapes_data, split="test")
    assert "int8" in result.protocol and result.ap50 > 0.9


@pytest.mark.parametrize("name", ["o.weights", "o.pt", "o.onnx"])
def test_convert_preserves_existing_files_when_disk_is_full(small_cfg, name):
    convert(small_cfg, name)
    original_content = {path: path.read_bytes() for path in Path().iterdir()}
    with simulate_full_disk(), pytest.raises(DarknetError, match=name):
        convert(small_cfg, name)
    assert {path: path.read_bytes() for path in Path().iterdir()} == original_content


def test_convert_command_overwrites_different_weights_only_with_force(run_cli, small_cfg):
    Path("final.weights").write_text("a week of training")
    assert "would be overwritten" in run_cli("convert", small_cfg, "final.weights").err
    assert Path("final.weights").read_text() == "a week of training"
    assert run_cli("convert", small_cfg, "final.weights", "--force").status == 0
    assert (
        "expected a file, got a directory" in run_cli("convert", small_cfg, ".", "--layers", 1).err
    )


@pytest.mark.parametrize(
    "arguments", [["o.pt"], ["o.backup", "--layers", 1], ["o.weights", "--layers", 1]]
)
def test_convert_command_overwrites_output_only_with_identical_weights(
    run_cli, small_cfg, arguments
):
    assert [run_cli("convert", small_cfg, *arguments).status for _ in range(2)] == [0, 0]
    original_content = Path(arguments[0]).read_bytes()
    create_random_weights(parse_graph(SMALL_CFG_TEXT), seed=1).save("other.weights")
    assert (
        "would be overwritten"
        in run_cli("convert", small_cfg, *arguments, "--weights", "other.weights").err
    )
    assert Path(arguments[0]).read_bytes() == original_content


def test_convert_command_rejects_overwriting_complete_model_with_backbone(run_cli, small_cfg):
    convert(small_cfg, "o.weights")
    assert "would be overwritten" in run_cli("convert", small_cfg, "o.weights", "--layers", 1).err


def test_convert_retains_yolov3_tiny_confidence_with_int8_precision(shared_directory, tiny_weights):
    convert(tiny_weights, "q.onnx", precision="int8", images=shared_directory / "photos")
    detections = Detector("q.onnx")(shared_directory / "photos/dog.jpg")
    assert detections[detections.class_name == "dog"].confidence[0] == pytest.approx(0.81, abs=0.1)


def test_check_command_rejects_onnx_weights_converted_from_different_cfg(run_cli, small_cfg):
    convert(small_cfg, "o.onnx")
    Path("other.cfg").write_text(SMALL_CFG_TEXT.replace("26,26", "30,30"))
    assert run_cli("check", small_cfg, "--weights", "o.onnx").status == 0
    assert (
        "not converted from other.cfg" in run_cli("check", "other.cfg", "--weights", "o.onnx").out
    )


def test_detector_runs_onnx_file_converted_to_fp16_by_onnxruntime(monkeypatch):
    from onnxruntime.transformers.float16 import convert_float_to_float16

    monkeypatch.setattr("darknet_py.engines.winograd.MIN_FLOPS", 0)
    layers = "[convolutional] filters=96 [convolutional] filters=96 size=3 pad=1 [convolutional]"
    cfg = write_model(
        Path("m.cfg"), create_cfg_text(f"{layers} filters=6 [yolo] classes=1 anchors=9,9")
    )
    convert(cfg, "m.onnx")
    onnx.save(convert_float_to_float16(onnx.load("m.onnx"), keep_io_types=True), "half.onnx")
    fp16_outputs, fp32_outputs = (
        Detector(path, precision="fp32").engine(create_image(32, 24)[None])
        for path in ("half.onnx", cfg)
    )
    np.testing.assert_allclose(
        fp16_outputs, fp32_outputs, atol=0.005
    )  # fp16 has an 11-bit significand


@pytest.mark.parametrize(("eps", "arguments"), [(1e-4, []), (1e-5, ["--batch-norm-eps", "1e-5"])])
def test_convert_command_preserves_outputs_of_ultralytics_checkpoint(
    run_cli, small_cfg, eps, arguments
):
    source_network, batch = (
        Darknet(small_cfg.with_suffix(".weights")).eval(),
        torch.rand(1, 3, 64, 64),
    )
    for module in source_network.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.eps, module.running_var[0] = eps, 1e-4
    state = {
        key.replace(".conv.", ".Conv2d.").replace(".norm.", ".BatchNorm2d."): value
        for key, value in source_network.state_dict().items()
    }
    torch.save({"epoch": 9, "best_fitness": np.array([0.5]), "model": state}, "best.t7")
    assert (
        run_cli("convert", small_cfg, "o.weights", "--weights", "best.t7", *arguments).status == 0
    )
    torch.testing.assert_close(
        Darknet("o.weights").eval()(batch), source_network(batch), rtol=1e-4, atol=1e-3
    )


def run_ncnn(path, batch):
    ncnn = pytest.importorskip("ncnn")
    with ncnn.Net() as network:
        network.load_param(str(path))
        network.load_model(str(Path(path).with_suffix(".bin")))
        with network.create_extractor() as extractor:
            extractor.input("in0", ncnn.Mat(batch[0]))
            return np.array(extractor.extract("out0")[1])


def run_openvino(path, batch):
    from darknet_py.engines.openvino_runtime import core

    return core.compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})(batch)[0][0]


@pytest.mark.parametrize(("suffix", "run_model"), [(".param", run_ncnn), (".xml", run_openvino)])
def test_convert_matches_onnx_outputs_in_ncnn_and_openvino(small_cfg, suffix, run_model):
    pytest.importorskip("pnnx" if suffix == ".param" else "openvino")
    batch = np.random.default_rng(0).random((1, 3, 64, 64), np.float32)
    convert(small_cfg, "m.onnx")
    expected = run_onnx("m.onnx", batch)["output0"][0]
    for precision, tolerance in (("fp32", 1e-3), ("fp16", 0.05)):
        output = Path(f"a=b, é/{precision}{suffix}")
        assert convert(small_cfg, output, precision=precision).files == [
            output,
            output.with_suffix(".bin"),
        ]
        copy_path = shutil.copytree(output.parent, precision) / Path(output.name)
        np.testing.assert_allclose(
            run_model(copy_path, batch), expected, rtol=tolerance, atol=tolerance
        )
    assert Path("fp16/fp16.bin").stat().st_size < 0.7 * Path("fp16/fp32.bin").stat().st_size


def test_convert_rejects_existing_bin_file_and_tflite_output(small_cfg):
    Path("m.bin").write_text("the weights of m.param")
    with pytest.raises(DarknetError, match=r"m\.bin: the file has other content"):
        convert(small_cfg, "m.xml")
    assert not Path("m.xml").exists()
    with pytest.raises(DarknetError, match="onnx2tf"):
        convert(small_cfg, "m.tflite")


def test_convert_writes_ultralytics_metadata_keys_in_default_layout(small_cfg):
    convert(small_cfg, "m.onnx", size="96x48")
    metadata = {entry.key: entry.value for entry in onnx.load("m.onnx").metadata_props}
    keys = ("imgsz", "stride", "task", "batch", "channels")
    assert [metadata[key] for key in keys] == ["[48, 96]", "16", "detect", "1", "3"]
