"""Tiling, thresholds and comparisons of models, as an inspection line uses them."""

import shutil
import time
from dataclasses import replace
from itertools import batched
from pathlib import Path

import cv2
import numpy as np

from benchmarks import inputs
from darknet_py import Detections, Detector, evaluate, open_dataset, train
from darknet_py.datasets.checks import make_sample
from darknet_py.datasets.formats.annotation import Annotation, Box
from darknet_py.evaluation.detection import DetectorEvaluation
from darknet_py.yolo import CONF, EVAL_CONF
from darknet_py.yolo.boxes import to_corners

PCB_DIRECTORY = inputs.DATA_DIRECTORY / "pcb"
BOARD_SIDE, SCAN_COLUMNS, SCAN_ROWS = 640, 4, 3


@inputs.cache_on_disk
def make_pcb_model(directory):
    weights = inputs.get_cfg_path("yolov3-tiny").with_suffix(".weights")
    train("yolov3-tiny", PCB_DIRECTORY, weights=weights, size=320, epochs=15, out=directory / "run")


def _list_boards():
    image_paths = sorted(PCB_DIRECTORY.glob("images/val/*"))
    return [(path, PCB_DIRECTORY / f"labels/val/{path.stem}.txt") for path in image_paths]


def _write_class_names(directory):
    (directory / "classes.txt").write_text("\n".join(open_dataset(PCB_DIRECTORY).names))


@inputs.cache_on_disk
def make_boards(directory, start, stop, step):
    _write_class_names(directory)
    for paths in _list_boards()[start:stop:step]:
        for path in paths:
            shutil.copy(path, directory)


@inputs.cache_on_disk
def make_scans(directory):
    """Stitch the first 144 validation boards, 12 to an image."""
    _write_class_names(directory)
    for index, boards in enumerate(batched(_list_boards()[:144], 12, strict=True)):
        scan, rows = np.zeros((BOARD_SIDE * SCAN_ROWS, BOARD_SIDE * SCAN_COLUMNS, 3), np.uint8), []
        for (y, x), (image_path, label_path) in zip(
            np.ndindex(SCAN_ROWS, SCAN_COLUMNS), boards, strict=True
        ):
            scan[BOARD_SIDE * y :, BOARD_SIDE * x :][:BOARD_SIDE, :BOARD_SIDE] = cv2.imread(
                image_path
            )
            labels = np.loadtxt(label_path, ndmin=2) + np.array([0, x, y, 0, 0])
            rows.extend(labels / (1, *(SCAN_COLUMNS, SCAN_ROWS) * 2))
        cv2.imwrite(directory / f"{index}.png", scan)
        np.savetxt(directory / f"{index}.txt", rows)


def compare_stitched_boards():
    yield "", "AP50", "AP", f"false boxes above {CONF}", f"missed above {CONF}"
    detector = Detector(make_pcb_model() / "run", precision="fp32")
    tiled = evaluate(detector, make_scans(), tile=True)
    sliced = [_detect_with_supervision(detector, sample) for sample in tiled.samples]
    for label, result in {
        "single boards": evaluate(detector, make_boards(0, 144, 1)),
        "stitched, `--tile`": tiled,
        "stitched, supervision's slicer": replace(tiled, detections=sliced),
    }.items():
        true_count, false_count = result.curves[1].count_positives(CONF)
        missed_count = result.curves[1].object_count - true_count
        yield label, f"{result.ap50:.3f}", f"{result.ap:.3f}", str(false_count), str(missed_count)


def _detect_with_supervision(detector, sample):
    import supervision

    slicer = supervision.InferenceSlicer(
        lambda crop: supervision.Detections(**detector(crop, EVAL_CONF).to_arrays()),
        slice_wh=BOARD_SIDE,
    )
    result = slicer(cv2.imread(sample.image))
    detections = Detections(
        result.xyxy, result.confidence, result.class_id, detector.names, sample.width, sample.height
    )
    return detections[np.argsort(-detections.confidence)]


def check_thresholds():
    yield "class", "status", "threshold", "recall", "interval", "recall on the other half"
    detector = Detector(make_pcb_model() / "run", precision="fp32")
    result = evaluate(detector, make_boards(0, 150, 2), target_recall=0.8)
    other_result = evaluate(detector, make_boards(1, 150, 2), conf=result.thresholds)
    for row, other_row in zip(
        result.metrics["per_class"], other_result.metrics["per_class"], strict=True
    ):
        yield (
            row["name"],
            row["status"],
            f"{row['conf']:g}",
            f"{row['recall']:.2f}",
            "{:.2f} to {:.2f}".format(*row["recall_interval"]),
            f"{other_row['recall']:.2f}",
        )


def measure_interval_coverage():
    yield "images", "trials", "AP interval contains 0", "AP50 interval contains 0"
    rng, trial_count = np.random.default_rng(0), 1000
    for image_count in (20, 100):
        comparisons = [_compare_equal_detectors(rng, image_count) for _ in range(trial_count)]
        rates = (
            np.mean(
                [
                    entry[key]["interval"][0] <= 0 <= entry[key]["interval"][1]
                    for entry in comparisons
                ]
            )
            for key in ("ap", "ap50")
        )
        yield str(image_count), str(trial_count), *(f"{rate:.1%}" for rate in rates)


def _compare_equal_detectors(rng, image_count):
    """Return the comparison of two simulated detectors whose errors have the same distribution."""
    names, samples, detections = ("a", "b"), [], ([], [])
    for index in range(image_count):
        boxes = to_corners(rng.uniform(50, 550, (6, 2)), rng.uniform(30, 80, (6, 2)))
        class_ids, object_count = rng.integers(2, size=6), rng.integers(1, 6)
        labels = list(map(Box, range(6), class_ids, boxes, strict=True))[:object_count]
        samples.append(make_sample(Path(f"{index}.jpg"), (600, 600), labels, Annotation("")))
        difficulty = rng.uniform(1, 8)  # the error in pixels, which both detectors have
        for results in detections:
            scores = rng.uniform(0, 0.6, 6) + 0.4 * (np.arange(6) < object_count)
            corners = boxes + rng.normal(0, difficulty, (6, 4))
            results.append(
                Detections(corners, scores, class_ids, names, 600, 600)[np.argsort(-scores)[:5]]
            )
    result, baseline = (
        DetectorEvaluation(samples, results, names, [0, 1], "") for results in detections
    )
    return replace(result, baseline=baseline).comparison


def measure_comparison_cost():
    yield "images", "two evaluations, s", "comparison, s", "ratio with to without"
    directory = make_repeated_coco(5000)
    start_time = time.perf_counter()
    result = evaluate(
        inputs.get_cfg_path("yolo-fastest-xl"),
        directory,
        baseline=inputs.get_cfg_path("yolo-lite-coco"),
    )
    assert result.ap > 0 and result.baseline.ap > 0
    evaluation_seconds = time.perf_counter() - start_time
    assert result.comparison
    total_seconds = time.perf_counter() - start_time
    yield (
        "5,000",
        f"{evaluation_seconds:.0f}",
        f"{total_seconds - evaluation_seconds:.0f}",
        f"{total_seconds / evaluation_seconds:.2f}",
    )


@inputs.cache_on_disk
def make_repeated_coco(directory, image_count):
    shutil.copy(inputs.DATA_DIRECTORY / "coco-val/coco.names", directory)
    for index in range(image_count):
        path = inputs.COCO_IMAGE_PATHS[index % len(inputs.COCO_IMAGE_PATHS)]
        (directory / f"{index}.jpg").symlink_to(path)
        shutil.copy(
            inputs.DATA_DIRECTORY / f"coco-val/labels/{path.stem}.txt", directory / f"{index}.txt"
        )
