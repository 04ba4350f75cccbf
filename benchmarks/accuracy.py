"""Accuracy of the faster code paths. Each public function yields the rows of one table."""

import tempfile
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import torch

from benchmarks import inputs
from benchmarks.timing import DARKNET_PY_CLI, make_process_timer
from darknet_py import Darknet, Detector, evaluate, open_model
from darknet_py.base.process import disable_telemetry
from darknet_py.conversion.layouts import arrange_outputs
from darknet_py.engines.engine import open_engine
from darknet_py.media.images import read_image
from darknet_py.media.resizing import prepare_network_input
from darknet_py.yolo.box_coder import make_head_grids
from darknet_py.yolo.candidates import find_candidates

TRAINED_MODEL_NAMES = ("yolov3-tiny", "yolo-fastest-xl")


def compare_precisions():
    yield "AP / AP50", "fp32", "default", "int8"
    dataset_path = inputs.DATA_DIRECTORY / "coco-val"
    for name in TRAINED_MODEL_NAMES:
        results = [
            evaluate(inputs.get_cfg_path(name), dataset_path, conf=0.005, precision=precision)
            for precision in ("fp32", "auto")
        ]
        # Each half is evaluated with the model that was calibrated on the other half.
        odd_result, even_result = (
            evaluate(
                inputs.make_int8_model(name, parity) / "model.onnx",
                inputs.make_coco_half(1 - parity),
                conf=0.005,
            )
            for parity in (0, 1)
        )
        results.append(
            replace(
                odd_result,
                samples=odd_result.samples + even_result.samples,
                detections=odd_result.detections + even_result.detections,
            )
        )
        yield name, *(f"{100 * result.ap:.1f} / {100 * result.ap50:.1f}" for result in results)


def compare_default_precision():
    yield "model", "default", "scores above 0.25", "within 0.03", "max difference", "AP change"
    for model_directory in sorted(inputs.DATA_DIRECTORY.glob("models/*")):
        fp32_detector = Detector(model_directory, precision="fp32")
        default_detector = Detector(model_directory)
        differences = []
        for image_path in inputs.COCO_IMAGE_PATHS:
            fp32_scores, default_scores = (
                _compute_all_scores(detector, image_path)
                for detector in (fp32_detector, default_detector)
            )
            is_above_threshold = np.maximum(fp32_scores, default_scores) > 0.25
            differences.extend(abs(default_scores - fp32_scores)[is_above_threshold])
        ap_change = "none (same precision)"
        if default_detector.engine.precision != "fp32":
            dataset_path = inputs.DATA_DIRECTORY / "coco-val"
            fp32_ap, default_ap = (
                evaluate(model_directory, dataset_path, precision=precision).ap
                for precision in ("fp32", "auto")
            )
            ap_change = f"{100 * (default_ap - fp32_ap):+.2f}"
        yield (
            model_directory.name,
            default_detector.engine.precision,
            f"{len(differences):,}",
            f"{np.mean(np.array(differences) <= 0.03):.1%}",
            f"{max(differences):.3f}",
            ap_change,
        )


def _compute_all_scores(detector, image_path):
    """Return the score of every prediction and class, before NMS."""
    graph = detector.graph
    batch = prepare_network_input(read_image(image_path, graph.input.c), graph)[0][None]
    maps = detector.engine(batch)
    return find_candidates([raw[0] for raw in maps], make_head_grids(graph), -1).scores


def compare_tiling():
    yield "AP50", "without tiling", "`--tile`"
    for name in TRAINED_MODEL_NAMES:
        results = (
            evaluate(inputs.get_cfg_path(name), inputs.make_mosaics(4), conf=0.005, tile=tile)
            for tile in (False, True)
        )
        yield name, *(f"{100 * result.ap50:.1f}" for result in results)


def compare_onnx_export():
    disable_telemetry()
    import onnxruntime

    yield "model", "seconds", "ONNX Runtime", "OpenCV 5"
    for name in ("yolov3", "yolov4-tiny", *TRAINED_MODEL_NAMES, "yolo-lite-coco"):
        cfg_path = inputs.get_cfg_path(name)
        model = open_model(cfg_path)
        network, graph = Darknet(model.graph).eval(), model.graph
        network.set_weights(model.read_weights())
        image = prepare_network_input(cv2.imread(inputs.IMAGE_PATH), graph)[0]
        batch = image.transpose(2, 0, 1)[None].astype("f") / 255
        with torch.no_grad():
            expected = arrange_outputs(
                [raw.numpy() for raw in network(torch.tensor(batch))], graph, "centres"
            )["output0"]
        with tempfile.TemporaryDirectory() as directory:
            onnx_path = f"{directory}/model.onnx"
            seconds = make_process_timer(*DARKNET_PY_CLI, "convert", cfg_path, onnx_path)()
            opencv_network = cv2.dnn.readNetFromONNX(onnx_path)
            opencv_network.setInput(np.ascontiguousarray(batch))
            actual_outputs = (
                onnxruntime.InferenceSession(onnx_path).run(None, {"images": batch})[0],
                opencv_network.forward(),
            )
        error_scale = np.ones_like(expected)
        error_scale[:, :4] = np.maximum(graph.input.w, expected[:, :4])
        yield (
            name,
            f"{seconds:.1f}",
            *(f"{(abs(actual - expected) / error_scale).max():.0e}" for actual in actual_outputs),
        )


def compare_engines():
    errors = {}
    for name, reference in inputs.load_conformance_references().items():
        if "outputs" not in reference:
            continue
        channel_count, height, width = reference["input"]
        cfg_path = inputs.DATA_DIRECTORY / "cfg" / name
        with tempfile.TemporaryDirectory() as directory:
            weights_path = Path(directory, "model.weights")
            inputs.write_synthetic_weights(reference, weights_path)
            model = open_model(cfg_path, weights_path, size=(width, height)).load_into_memory()
        batch_shape = 1, height, width, channel_count
        batch = np.random.default_rng(0).integers(0, 256, batch_shape, np.uint8)
        torch_maps, openvino_maps = (
            open_engine(model, engine, "cpu", "fp32")(batch) for engine in ("torch", "openvino")
        )
        errors[name] = max(
            np.linalg.norm(expected - actual) / np.linalg.norm(expected)
            for expected, actual in zip(torch_maps, openvino_maps, strict=True)
        )
    max_error_name = max(errors, key=errors.get)
    yield "networks", "within 1e-3", "max relative difference"
    yield (
        str(len(errors)),
        str(sum(error < 1e-3 for error in errors.values())),
        f"{errors[max_error_name]:.0e} ({max_error_name})",
    )
