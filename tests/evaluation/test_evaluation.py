import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from evaluation_builders import compute_pycocotools_metrics, create_evaluation
from pycocotools.coco import COCO

from darknet_py import DarknetError, evaluate
from darknet_py.datasets.formats.annotation import Box
from darknet_py.datasets.samples import BoxType
from darknet_py.evaluation.coco_metrics import COCO_METRICS
from darknet_py.evaluation.metrics import BACKGROUND, count_confusions
from darknet_py.models.names import find_name, read_names
from darknet_py.yolo.boxes import to_corners


def test_evaluation_metrics_match_manual_calculation():
    boxes = [(x, 0, x + 10, 10) for x in range(0, 100, 20)]
    labels = [Box(1, 0, box) for box in boxes[:3]] + [Box(1, 0, boxes[3], BoxType.DIFFICULT)]
    # In order: true positive, duplicate, ignored (difficult label), false positive, true positive.
    rows = [
        (*boxes[index], score, 0)
        for index, score in ((0, 0.9), (0, 0.8), (3, 0.7), (4, 0.6), (1, 0.5))
    ]
    result = create_evaluation([(labels, rows)])
    metrics = result.figures
    assert metrics["per_class"][0]["voc_ap"] == pytest.approx(1 / 3 + 1 / 3 * 2 / 4)
    assert metrics["voc_map"] == pytest.approx(0.5 / 3)  # absent classes count as 0
    assert metrics["voc07_map"] == pytest.approx((4 + 3 * 0.5) / 11 / 3)
    assert metrics["ap50"] == pytest.approx((34 + 33 * 0.5) / 101)
    assert (metrics["best_conf"], metrics["precision"], metrics["f1"]) == pytest.approx(
        (0.25, 0.5, 4 / 7)  # best_conf is midway between the last score and 0.001
    )
    confusions = count_confusions(result.samples, result.detections, 0.25)
    assert confusions == {(0, 0): 2, (0, BACKGROUND): 1, (BACKGROUND, 0): 1}


@pytest.mark.parametrize("seed", range(3))
def test_evaluation_coco_metrics_match_pycocotools_on_random_boxes(seed):
    random, images = np.random.default_rng(seed), []
    for _ in range(12):
        boxes = to_corners(random.uniform(100, 300, (8, 2)), random.uniform(5, 160, (8, 2)))
        class_ids = random.integers(0, 2, 8)
        box_types = random.choice([0, 0, 0, BoxType.CROWD], 8)
        label_indices = random.integers(0, 8, 250)
        predicted_boxes = boxes[label_indices] + np.tile(random.normal(0, 8, (250, 2)), 2)
        rows = np.column_stack(
            [predicted_boxes, random.random(250), class_ids[label_indices] + (label_indices == 0)]
        )
        labels = list(map(Box, range(8), class_ids, map(tuple, boxes), box_types, strict=True))
        images.append((labels, rows.tolist()))
    result, ground_truth = create_evaluation(images), COCO()
    rows = [
        (image_id, *label[1:4]) for image_id, (labels, _) in enumerate(images) for label in labels
    ]
    ground_truth.dataset = {
        "info": {},
        "images": [{"id": image_id} for image_id in range(12)],
        "categories": [{"id": class_id} for class_id in range(3)],
        "annotations": [
            {
                "id": annotation_id,
                "image_id": image_id,
                "category_id": class_id,
                "iscrowd": int(box_type > 0),
            }
            | {"bbox": [x1, y1, x2 - x1, y2 - y1], "area": (x2 - x1) * (y2 - y1)}
            for annotation_id, (image_id, class_id, (x1, y1, x2, y2), box_type) in enumerate(
                rows, 1
            )
        ],
    }
    ground_truth.createIndex()
    result.get_file_writers()["detections.json"](Path("r.json"))
    expected = compute_pycocotools_metrics(ground_truth, "r.json")
    assert [result.figures[name] for name in COCO_METRICS] == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(
    ("name", "ap50", "voc_map"), [("yolov3-tiny", 41.6, 40.92), ("yolo-fastest-xl", 39.5, 38.76)]
)
def test_evaluate_matches_reference_metrics_on_coco(shared_directory, name, ap50, voc_map):
    model_directory = shared_directory / "models" / name
    labels_path = shared_directory / "coco-val/instances_val2017.json"
    result = evaluate(model_directory, labels_path, conf=0.005)
    assert 100 * result.ap50 == pytest.approx(ap50, abs=0.5)
    result.get_file_writers()["detections.json"](Path("r.json"))
    expected = compute_pycocotools_metrics(COCO(labels_path), "r.json")
    assert [result.figures[name] for name in COCO_METRICS] == pytest.approx(expected, abs=1e-6)
    assert 100 * evaluate(model_directory, labels_path.parent, conf=0.005).voc_map == pytest.approx(
        voc_map, abs=0.5
    )


def test_eval_command_selects_split_and_writes_output_files(run_cli, trained_run, shapes_data):
    metrics = json.loads(
        run_cli("eval", trained_run, shapes_data, "--split", "test", "--json", "--out", "o").out
    )
    assert metrics["images"] == 20 and metrics["ap50"] > 0.9 and len(metrics["per_class"]) == 3
    assert {path.name for path in Path("o").glob("[!.]*")} == {
        "detections.json",
        "ground_truth.json",
        "report.html",
        "pr_curves.png",
        "confusion.png",
        "confidence_curves.png",
        "thresholds.json",
    }
    assert "20 images of the valid split" in run_cli("eval", trained_run, shapes_data).out
    assert "did you mean test?" in run_cli("eval", trained_run, shapes_data, "--split", "tests").err


def test_evaluate_matches_classes_by_name(trained_run, shapes_data):
    shutil.copytree(shapes_data / "test", "d")
    for path in Path("d").glob("*.txt"):
        np.savetxt(path, np.loadtxt(path, ndmin=2) * (-1, 1, 1, 1, 1) + (2, 0, 0, 0, 0))
    Path("d/classes.txt").write_text("Triangle\nSquare\nCircle\n")
    assert evaluate(trained_run, "d").ap == pytest.approx(
        evaluate(trained_run, shapes_data, split="test").ap
    )
    Path("d/classes.txt").write_text("triangle\nsquare\nring\n")
    with pytest.raises(DarknetError, match="the model has no class ring"):
        evaluate(trained_run, "d")
    spellings = ("motorcycle", "airplane", "couch", "potted plant", "dining table", "tv")
    assert [find_name(name, read_names("coco")) for name in spellings] == [3, 4, 57, 58, 60, 62]


@pytest.mark.parametrize("engine", ["openvino", "torch"])
def test_evaluate_preserves_ap_at_16_bit_precision(trained_run, shapes_data, engine, monkeypatch):
    monkeypatch.setattr("darknet_py.nn.devices.MIN_BFLOPS_FOR_16_BITS", {"inference": 0})
    # torch computes bf16 on any CPU; OpenVINO only on those where it is the default.
    reduced_precision = "bf16" if engine == "torch" else "auto"
    expected, actual = (
        evaluate(trained_run, shapes_data, split="test", engine=engine, precision=precision)
        for precision in ("fp32", reduced_precision)
    )
    assert (actual.ap50, actual.ap) == pytest.approx((expected.ap50, expected.ap), abs=0.02)


def test_evaluate_matches_reference_ap_at_auto_precision(shared_directory, tiny_weights):
    result = evaluate(
        tiny_weights,
        shared_directory / "coco-val/instances_val2017.json",
        conf=0.005,
        precision="auto",
    )
    assert (100 * result.ap, 100 * result.ap50) == pytest.approx((19.3, 41.6), abs=0.5)


def test_evaluation_repr_renders_text_and_escaped_html_tables():
    result = create_evaluation([([Box(1, 0, (0, 0, 10, 10))], [(0, 0, 10, 10, 0.9, 0)])])
    assert repr(result).splitlines()[1].split() == ["a", "1", *["1.000"] * 5, "0", "0.45"]
    html = replace(result, names=("<b>", "b", "c"))._repr_html_()
    assert "<td>&lt;b&gt;</td><td>1</td><td>1.000</td>" in html.replace(" ", "")


def test_eval_command_preserves_class_ap_with_class_filter(run_cli, trained_run, shapes_data):
    def evaluate_class_aps(*arguments):
        metrics = json.loads(run_cli("eval", trained_run, shapes_data, "--json", *arguments).out)
        return {entry["name"]: entry["ap"] for entry in metrics["per_class"]}

    unfiltered_aps = evaluate_class_aps()
    assert evaluate_class_aps("--classes", "triangle,circle") == {
        name: unfiltered_aps[name] for name in ("circle", "triangle")
    }
