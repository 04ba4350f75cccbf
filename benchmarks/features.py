"""Run time of each feature through the Python API and the CLI, at 1x and 10x the input size."""

import tempfile
import time
from collections import deque
from contextlib import chdir

from benchmarks import inputs
from benchmarks.timing import DARKNET_PY_CLI, make_process_timer
from darknet_py import Detector, check, convert, evaluate, shrink, train
from darknet_py.base.errors import suppress_logging


def measure_features():
    yield "seconds", "input", "Python", "CLI", "10x input: Python", "CLI", "scaling factor"
    for title, unit, base_count, make_case in FEATURES:
        _time_python_call(make_case(base_count)[0])  # warm-up: triggers the lazy imports
        small_times, large_times = (
            _time_python_and_cli(*make_case(count)) for count in (base_count, 10 * base_count)
        )
        scaling_factor = max(
            large_seconds / small_seconds
            for small_seconds, large_seconds in zip(small_times, large_times, strict=True)
        )
        cells = (f"{seconds:.2f}" for seconds in small_times + large_times)
        yield title, f"{base_count:,} {unit}", *cells, f"{scaling_factor:.1f}x"


def measure_exports():
    yield "seconds", "yolov3-tiny (35 MB): Python", "CLI", "yolov3 (248 MB): Python", "CLI"
    for title, output_path in (("OpenVINO IR", "model.xml"), ("NCNN", "model.param")):
        _time_python_call(_make_export_case(inputs.make_demo_model() / "run", output_path)[0])
        model_times = (
            _time_python_and_cli(*_make_export_case(inputs.get_cfg_path(name), output_path))
            for name in ("yolov3-tiny", "yolov3")
        )
        yield title, *(f"{seconds:.1f}" for times in model_times for seconds in times)


def _time_python_and_cli(function, arguments):
    with tempfile.TemporaryDirectory() as directory, chdir(directory):
        return _time_python_call(function), make_process_timer(*DARKNET_PY_CLI, *arguments)()


def _time_python_call(function):
    with tempfile.TemporaryDirectory() as directory, chdir(directory), suppress_logging():
        start_time = time.perf_counter()
        function()
        return time.perf_counter() - start_time


# Each function below returns a Python callable and the equivalent CLI arguments.


def _make_export_case(model, output_path):
    return lambda: convert(model, output_path), ["convert", model, output_path]


def _make_tiling_case(image_count):
    model = inputs.make_demo_model() / "run"
    image_path = inputs.make_shapes_mosaic(image_count) / "mosaic.jpg"
    return (
        lambda: Detector(model)(image_path, 0.01, tile=256),
        ["detect", model, image_path, "--tile", 256, "--conf", 0.01, "--json"],
    )


def _make_tracking_case(frame_count):
    model = inputs.get_cfg_path("yolo-fastest-xl")
    video_path = inputs.make_video(frame_count, 640, 360) / "clip.mp4"
    return (
        lambda: deque(Detector(model).stream(video_path, track=True), 0),
        ["detect", model, video_path, "--track"],
    )


def _make_report_case(image_count):
    model, data = inputs.make_demo_model() / "run", inputs.make_shapes_dataset(image_count)
    return (
        lambda: evaluate(model, data).save("scores"),
        ["eval", model, data, "--out", "scores"],
    )


def _make_detector_map_case(image_count):
    run_directory = inputs.make_demo_model() / "run"
    data = inputs.make_shapes_dataset(image_count) / "shapes.data"
    return (
        lambda: evaluate(run_directory, data, conf=0.005).voc_map,
        ["detector", "map", data, run_directory / "model.cfg", run_directory / "best.weights"],
    )


def _make_csv_check_case(image_count):
    data = inputs.make_csv_dataset(image_count)
    return lambda: check(data=data), ["check", data]


def _make_keep_classes_case(image_count):
    model, data = inputs.make_demo_model() / "run", inputs.make_shapes_dataset(image_count)
    return (
        lambda: train(model, data, keep_classes=True, epochs=1),
        ["train", model, data, "--keep-classes", "--epochs", 1],
    )


def _make_classifier_case(image_count):
    data = inputs.make_classification_dataset(image_count)
    weights = inputs.get_cfg_path("yolov3-tiny").with_suffix(".weights")
    return (
        lambda: train("tiny-classifier", data, weights=weights, size=64, epochs=1),
        ["train", "tiny-classifier", data, "--weights", weights, "--size", 64, "--epochs", 1],
    )


def _make_shrink_case(image_count):
    model = inputs.make_demo_model() / "run"
    image_directory = inputs.make_shapes_dataset(image_count) / "train"
    return (
        lambda: shrink(model, [*image_directory.glob("*.jpg")], steps=20),
        ["shrink", model, image_directory / "*.jpg", "--steps", 20],
    )


FEATURES = (
    ("`detect --tile`", "images in a mosaic", 40, _make_tiling_case),
    ("`detect --track`", "frames", 60, _make_tracking_case),
    ("`eval --out`, with its report", "images", 200, _make_report_case),
    ("`detector map`", "images", 200, _make_detector_map_case),
    ("`check`, CSV", "images", 1000, _make_csv_check_case),
    ("`train --keep-classes`, one epoch", "images", 100, _make_keep_classes_case),
    ("`train` a classifier, one epoch", "images", 60, _make_classifier_case),
    ("`shrink --steps 20`, no labels", "images", 100, _make_shrink_case),
)
