import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from cell_detector import write_cell_dataset, write_cell_detector
from evaluation_builders import create_evaluation

from darknet_py import DarknetError, evaluate
from darknet_py.datasets.formats.annotation import Box
from darknet_py.datasets.samples import BoxType
from darknet_py.evaluation.classification import ClassifierEvaluation
from darknet_py.yolo.boxes import to_corners


def create_random_images(rng, image_count):
    images = []
    for _ in range(image_count):
        boxes = to_corners(rng.uniform(100, 300, (6, 2)), rng.uniform(30, 160, (6, 2)))
        class_ids, box_types = rng.integers(0, 2, 6), rng.choice([0, 0, 0, *BoxType], 6)
        indices = rng.integers(0, 6, 130)
        predicted_boxes = boxes[indices] + rng.normal(0, 6, (130, 4))
        rows = np.column_stack([predicted_boxes, rng.random(130), class_ids[indices]])
        labels = list(map(Box, range(6), class_ids, map(tuple, boxes), box_types, strict=True))
        images.append((labels, rows.tolist()))
    return images


@pytest.mark.parametrize("seed", range(4))
def test_resample_metrics_match_coco_metrics_of_repeated_images(seed):
    rng = np.random.default_rng(seed)
    images, weights = create_random_images(rng, 8), rng.integers(0, 4, (3, 8), np.uint8)
    resampled = create_evaluation(images).resample_metrics(weights)
    for index, counts in enumerate(weights):
        expected = create_evaluation([images[row] for row in np.repeat(range(8), counts)]).metrics
        for key in ("ap", "ap50"):
            assert resampled[None][key][index] == pytest.approx(expected[key], abs=1e-9)
            assert resampled[1][key][index] == pytest.approx(
                expected["per_class"][1][key], abs=1e-9
            )


def test_comparison_of_identical_detections_is_exactly_zero():
    result = create_evaluation(create_random_images(np.random.default_rng(0), 12))
    comparison = replace(result, baseline=result).comparison
    assert (comparison["ap"]["difference"], comparison["ap"]["interval"]) == (0, [0, 0])
    assert "AP is not clearly different and AP50 is not clearly" in comparison["verdict"]


def test_eval_command_reports_difference_from_baseline(run_cli):
    # A 10x10 box around an 8x8 label has an IoU of 0.64, which passes 3 of the 10 thresholds.
    model, baseline = write_cell_detector(), write_cell_detector("loose", box_side=10)
    write_cell_dataset("data", 64)
    for index in range(64):
        if index % 8 in (0, 7) or index // 8 in (0, 7):  # its box would be clipped
            Path(f"data/{index}.png").unlink()
            Path(f"data/{index}.txt").unlink()
    comparison = json.loads(run_cli("eval", model, "data", "--baseline", baseline, "--json").out)[
        "comparison"
    ]
    assert comparison["ap"]["difference"] == pytest.approx(0.7)
    assert comparison["per_class"][0]["ap"]["interval"] == pytest.approx([0.7, 0.7])
    assert comparison["ap50"]["interval"] == pytest.approx([0, 0])
    output = run_cli("eval", baseline, "data", "--baseline", model, "--out", "o").out
    assert "AP is clearly lower" in output and "not their recipes" in output
    assert "AP is clearly lower" in Path("o/report.html").read_text("utf-8")


def test_comparison_of_few_images_is_never_clear(run_cli):
    baseline = write_cell_detector("blind", objectness_bias=-40)
    output = run_cli(
        "eval", write_cell_detector(), write_cell_dataset("data", 3), "--baseline", baseline
    ).out
    assert "fewer than 10 labelled images, no difference is clear" in output


def test_comparison_of_classifiers_has_accuracy_interval():
    labels = [Box(1, 0, (0, 0, 400, 400))]
    results = []
    for correct_count in (75, 50):
        images = [(labels, [(0, 0, 400, 400, 0.9, index >= correct_count)]) for index in range(100)]
        result = create_evaluation(images)
        results.append(
            ClassifierEvaluation(result.samples, result.detections, result.names, [], "")
        )
    top1 = replace(results[0], baseline=results[1]).comparison["top1"]
    assert top1["difference"] == 0.25
    assert top1["interval"] == pytest.approx([0.164, 0.336], abs=0.011)  # 1.984 standard errors


def test_comparison_counts_only_images_with_objects():
    box = (0, 0, 10, 10)
    result, baseline = (
        create_evaluation([([Box(1, 0, box)], rows)] + [([], [])] * 20)
        for rows in ([(*box, 0.9, 0)], [])
    )
    assert replace(result, baseline=baseline).comparison["ap"]["interval"] == [-1, 1]


def test_evaluate_matches_baseline_classes_by_name():
    model, data = write_cell_detector(), write_cell_dataset("data", 2)
    baseline = write_cell_detector("swapped", ("green", "red"))
    result = evaluate(model, data, conf={0: 0.9, 1: 0.1}, baseline=baseline)
    assert result.baseline.thresholds == {"red": 0.9, "green": 0.1}
    with pytest.raises(DarknetError, match="--baseline: the model has no class red"):
        evaluate(model, data, baseline=write_cell_detector("other", ("a", "b")))
