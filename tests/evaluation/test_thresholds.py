import json
import re
import tracemalloc
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from builders import simulate_full_disk
from cell_detector import write_cell_dataset, write_cell_detector, write_cell_image
from evaluation_builders import create_evaluation

from darknet_py import DarknetError, Detector, evaluate
from darknet_py.datasets.formats.annotation import Box

BOX, OTHER_BOX = (0, 0, 10, 10), (50, 50, 60, 60)


def create_ranked_evaluation(true_scores, false_scores=(), missed_count=0, **target):
    from darknet_py.evaluation.thresholds import Target

    label = [Box(1, 0, BOX)]
    images = [(label, [(*BOX, score, 0)]) for score in true_scores] + [(label, [])] * missed_count
    images += [([], [(*OTHER_BOX, score, 0)]) for score in false_scores]
    return replace(create_evaluation(images), target=Target(*target.popitem()) if target else None)


@pytest.mark.parametrize(
    ("target", "expected"),
    [
        ({"recall": 0.5}, (0.6, 0.5, 1, "reached")),
        ({"recall": 0.8}, (0.3, 0.8, 32 / 42, "reached")),
        ({"recall": 0.9}, (0.3, 0.8, 32 / 42, "unreachable")),
        ({"precision": 0.75}, (0.3, 0.8, 32 / 42, "reached")),
        ({"precision": 0.8}, (0.6, 0.5, 1, "reached")),
        ({"precision": 0.95}, (0.6, 0.5, 1, "too few boxes")),  # 0.95 ** 20 > 0.05
    ],
)
def test_target_selects_threshold_and_status(target, expected):
    result = create_ranked_evaluation([0.7] * 20 + [0.4] * 12, [0.5] * 10 + [0.2], 8, **target)
    row, absent_row, _ = result.figures["per_class"]
    assert (row["conf"], row["recall"], row["precision"], row["status"]) == expected
    assert absent_row["status"] == "too few boxes"
    assert expected[3] in repr(result)


def test_recall_interval_is_wilson_interval_of_half_the_boxes():
    row = create_ranked_evaluation([0.9] * 16, missed_count=4).metrics["per_class"][0]
    assert row["recall_interval"] == pytest.approx([0.4697, 0.9475], abs=1e-4)  # 8 of 10, t=2.093


@pytest.mark.parametrize("image_deviation", [0, 1.5])
def test_recall_interval_contains_recall_of_another_set(image_deviation):
    from darknet_py.evaluation.metrics import PrecisionRecallCurve
    from darknet_py.evaluation.thresholds import Target, compute_intervals

    rng, hit_count, image_index = np.random.default_rng(0), 0, np.arange(160) // 4
    for _ in range(300):
        logits = rng.normal(size=(2, 160)) + rng.normal(0, image_deviation, (2, 40))[:, image_index]
        scores, other_scores = 1 / (1 + np.exp(-logits))
        curve = PrecisionRecallCurve.from_matches(scores, np.ones(160), image_index, image_index)
        conf = Target("recall", 0.85).choose_threshold(curve, 0)
        low, high = compute_intervals(curve, conf)["recall"]
        hit_count += low <= (other_scores > conf).mean() <= high
    assert 0.9 <= hit_count / 300 <= 0.99


def test_confidence_curves_match_manual_calculation():
    curve = create_ranked_evaluation([0.8, 0.4], [0.6], missed_count=2).confidence_curves["a"]
    indices = np.searchsorted(curve["confidence"], [0.3, 0.4, 0.7, 0.8])
    np.testing.assert_allclose(curve["precision"][indices], [2 / 3, 1 / 2, 1, np.nan])
    np.testing.assert_allclose(curve["recall"][indices], [0.5, 0.25, 0.25, 0])


@pytest.fixture
def dim_cells():
    """Return a detector for 3 red objects of score 0.7311, 1 of 0.1192, and 2 false of 0.2689."""
    write_cell_image("data/a.png", [(index, 0, 0, 144, True) for index in (0, 2, 4)])
    write_cell_image("data/b.png", [(0, 0, 0, 96, True)])
    write_cell_image("data/c.png", [(index, 0, 0, 112, False) for index in (0, 2)])
    write_cell_image("data/d.png", [])
    Path("data/classes.txt").write_text("Red\nGreen")
    return write_cell_detector()


def test_eval_command_advises_conf_that_keeps_its_detections(run_cli, dim_cells):
    conf = re.search(r"best F1 .* --conf ([\d.]+)", run_cli("eval", dim_cells, "data").out)[1]
    assert len(Detector(dim_cells, precision="fp32")("data/a.png", float(conf))) == 3
    assert 0.3 < float(conf) < 0.7


def test_eval_command_measures_at_requested_conf(run_cli, dim_cells):
    output = run_cli("eval", dim_cells, "data", "--conf", 0.1).out
    assert "at --conf 0.1: precision 0.667, recall 1.000" in output
    metrics = evaluate(dim_cells, "data", conf=0.2).figures
    assert (metrics["conf"], metrics["precision"], metrics["recall"]) == (0.2, 0.6, 0.75)
    assert list(metrics["image_level"].values()) == [2, 1, 0.5, 2, 1, 0.5]


def test_detect_command_uses_thresholds_that_eval_saved(run_cli, dim_cells):
    assert run_cli("eval", dim_cells, "data", "--target-recall", 1, "--out", "o").status == 0
    assert (
        "1 object" in run_cli("detect", dim_cells, "data/b.png", "--conf", "o/thresholds.json").out
    )
    assert evaluate(dim_cells, "data", conf="o/thresholds.json").figures["recall"] == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target_recall": 95}, "write 95% as 0.95"),
        ({"target_recall": 0.9, "target_precision": 0.9}, "cannot be combined"),
        ({"tile_overlap": 0.5}, "add --tile"),
        ({"tile": True, "tile_overlap": 1}, "between 0 and 0.9"),
    ],
)
def test_evaluate_rejects_invalid_options(dim_cells, options, message):
    with pytest.raises(DarknetError, match=message):
        evaluate(dim_cells, "data", **options)


@pytest.mark.parametrize("directory", ["clean", "Background"])
def test_eval_command_counts_false_alarms_in_background_images(run_cli, directory):
    write_cell_image(f"{directory}/a.png", [(0, 0, 1, 255, False)])
    write_cell_image(f"{directory}/b.png", [])
    for path in Path("Background").glob("*.txt"):  # this name needs no empty label files
        path.unlink()
    Path("clean").mkdir(exist_ok=True)
    Path("clean/classes.txt").write_text("red")  # the false alarm is of another class
    arguments = "eval", write_cell_detector(), directory, "--out", "o"
    assert "1 of 2 background images have a detection" in run_cli(*arguments).out
    metrics = json.loads(run_cli(*arguments, "--json").out)
    assert (metrics["ap"], metrics["image_level"]["false_alarm_rate"]) == (None, 0.5)


def test_evaluate_counts_detections_of_classes_that_data_lacks():
    write_cell_image("data/a.png", [(0, 0, 0, 255, True), (2, 2, 1, 255, False)])
    Path("data/classes.txt").write_text("red")
    result = evaluate(write_cell_detector(), "data")
    assert "1 green above 0.25" in repr(result) and result.figures["precision"] == 1
    assert "green" not in repr(evaluate("cells.cfg", "data", classes=["red"]))


def test_recall_counts_object_at_image_edge():
    metrics = create_evaluation([([Box(1, 0, BOX)], [(-20, 0, 10, 10, 0.9, 0)])]).figures
    assert (metrics["precision"], metrics["recall"]) == (1, 1)
    assert metrics["voc_map"] == 0  # Darknet does not clip


def test_evaluate_raises_detection_limit_for_dense_image():
    cells = [(column, row, 0, 255, True) for column in range(16) for row in range(16)]
    write_cell_image("data/a.png", cells, grid=(16, 16))
    result = evaluate(write_cell_detector(), "data", size=128)
    assert result.ap50 == pytest.approx(1)
    assert "limit of 100 detections raised to 768" in result.protocol


def test_save_keeps_all_previous_files_if_one_fails():
    write_cell_dataset("data", 3)
    evaluate(write_cell_detector(), "data").save("o")
    expected = {path: path.read_bytes() for path in Path("o").iterdir()}
    result = evaluate(write_cell_detector("blind", objectness_bias=-40), "data")
    with simulate_full_disk(), pytest.raises(DarknetError):
        result.save("o")
    assert {path: path.read_bytes() for path in Path("o").glob("[!.]*")}.items() <= expected.items()
    assert set(Path("o").iterdir()) == set(expected)


def test_file_writers_use_little_memory_for_many_classes():
    names = tuple(map(str, range(5000)))
    result = create_evaluation([([Box(1, 4999, BOX)], [(*BOX, 0.9, 4999)])])
    result = replace(result, names=names, category_ids=list(range(5000)))
    create_evaluation([([Box(1, 0, BOX)], [])]).get_file_writers()  # imports are not measured
    assert result.ap50 == pytest.approx(1)
    tracemalloc.start()
    result.get_file_writers()
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 20e6  # a dense matrix has 200 MB


def test_target_is_not_shown_by_many_boxes_of_few_images():
    for name in "ab":
        write_cell_image(
            f"data/{name}.png", [(*divmod(index, 8), 0, 255, True) for index in range(64)]
        )
    row, _ = evaluate(write_cell_detector(), "data", target_recall=0.9).metrics["per_class"]
    assert row["status"] == "too few boxes" and row["recall_interval"][0] < 0.1


def test_thresholds_of_repeated_class_name_are_keyed_by_id():
    write_cell_image("data/a.png", [(0, 0, 0, 144, True), (2, 2, 1, 96, True)])
    model = write_cell_detector(names=("a", "a"))
    thresholds = evaluate(model, "data", target_recall=1).thresholds
    assert thresholds == {"0": 0.37, "1": 0.06}  # half of the scores 0.731 and 0.119


def test_evaluate_rejects_classes_that_data_lacks():
    with pytest.raises(DarknetError, match="the data has none of these classes"):
        evaluate(write_cell_detector(), write_cell_dataset("data", 2, ["red"]), classes=["green"])
