import math
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from builders import SMALL_CFG_TEXT, write_random_image

from darknet_py import DarknetError, open_dataset, open_model, train
from darknet_py.network.config import Config
from darknet_py.network.config_edits import set_keys
from darknet_py.network.graph import build_graph
from darknet_py.network.training_config import read_plan
from darknet_py.training.left_right import find_left_right_name
from darknet_py.training.pretrained import measure_recall
from darknet_py.training.recipe import Conditions, fit_to_data
from darknet_py.training.trainer import Trainer


@pytest.fixture
def fit_plan(shapes_data):
    def fit_config(config, settings=None, names=None):
        samples, problems = open_dataset(shapes_data).split("valid").samples, []
        graph = build_graph(fit_to_data(config, samples, 3, 20, settings, names=names))
        return read_plan(graph, problems), [problem.message for problem in problems]

    return fit_config


@pytest.mark.parametrize(
    ("cfg_keys", "overrides", "expected_loss"),
    [
        ({}, {}, "aligned"),
        ({"iou_loss": "ciou", "iou_normalizer": 0.07, "max_delta": 5}, {}, "aligned"),
        ({"loss": "l1"}, {}, "l1"),
        ({"focal_loss": 1}, {}, "darknet"),
        ({}, {"iou_loss": "giou"}, "darknet"),
        ({}, {"6.ignore_thresh": 0.7}, "darknet"),
    ],
)
def test_fit_to_data_uses_aligned_loss_unless_another_is_set_or_tuned(
    fit_plan, cfg_keys, overrides, expected_loss
):
    plan, warnings = fit_plan(set_keys(Config(SMALL_CFG_TEXT), cfg_keys), overrides)
    assert (plan.schedule.loss, warnings) == (expected_loss, [])


def test_read_plan_warns_of_keys_that_aligned_loss_ignores(fit_plan):
    _, warnings = fit_plan(Config(SMALL_CFG_TEXT), {"loss": "aligned", "iou_normalizer": 2})
    assert set(warnings) == {"the aligned loss ignores iou_normalizer"}


@pytest.mark.parametrize(
    "names",
    [
        ("stop", "turn_left"),
        ("RightHand",),
        ("lefteye", "righteye"),
        ("L-hand", "R-hand"),
        ("linke Hand", "rechte Hand"),
        ("左手", "右手"),
    ],
)
def test_find_left_right_name_matches_directional_names(names):
    assert find_left_right_name(names) in names


def test_find_left_right_name_returns_none_for_nondirectional_names():
    assert (
        find_left_right_name(
            ("copyright", "upright", "leftovers", "chain link", "l", "r", "size L")
        )
        is None
    )
    assert find_left_right_name(open_model("yolov3").names) is None


def test_fit_to_data_disables_flip_for_left_right_names(fit_plan):
    names = ("left", "right", "ahead")
    assert fit_plan(Config(SMALL_CFG_TEXT))[0].augmentation.flip
    assert not fit_plan(Config(SMALL_CFG_TEXT), names=names)[0].augmentation.flip
    assert fit_plan(Config(SMALL_CFG_TEXT), {"flip": 1}, names)[0].augmentation.flip


def test_train_command_logs_keys_changed_by_epochs(run_cli, small_cfg, shapes_data):
    result = run_cli("train", small_cfg, shapes_data / "test", "--epochs", 1, "--set", "exposure=2")
    change_lines = [line.strip() for line in result.err.splitlines() if "(was " in line]
    assert {"hue=0.015 (was 0.1)", "loss=aligned (was not set)"} <= set(change_lines)
    assert not [line for line in change_lines if line.startswith(("exposure", "batch"))]
    assert "(was " not in run_cli("train", small_cfg, shapes_data / "test").err


def test_train_fits_step_count_to_minutes(small_cfg, shapes_data, monkeypatch):
    """Use a mock clock that advances by 1 second per step and is otherwise constant."""
    clock, original_train_step = SimpleNamespace(now=0), Trainer.train_step

    def run_timed_step(*arguments):
        clock.now += 1
        return original_train_step(*arguments)

    monkeypatch.setattr(Trainer, "train_step", run_timed_step)
    for module in ("train", "time_budget"):
        mock_time = SimpleNamespace(monotonic=lambda: clock.now)
        monkeypatch.setattr(f"darknet_py.training.{module}.time", mock_time)
    run_directory = train(small_cfg, shapes_data, minutes=2).folder
    step_count = read_plan(open_model(run_directory).graph, []).schedule.max_batches
    assert 100 <= clock.now <= 120 and 90 <= step_count < clock.now
    with pytest.raises(DarknetError, match="too short"):
        train(small_cfg, shapes_data, minutes=0.1)
    with pytest.raises(DarknetError, match="conflicts with --epochs"):
        train(small_cfg, shapes_data, minutes=1, epochs=1)


def test_train_increases_max_or_warns_when_box_count_exceeds_max(small_cfg, caplog):
    write_random_image(Path("d/a.png"), 256, 256)
    rows = (f"0 {x / 20} {y / 20} .04 .04\n" for x in range(1, 16) for y in range(1, 16))
    Path("d/a.txt").write_text("".join(rows))
    graph = open_model(train(small_cfg, "d", epochs=1).folder).graph
    assert read_plan(graph, []).augmentation.max == 225 and "background" not in caplog.text
    train(small_cfg, "d", settings={"max_batches": 1, "batch": 1})
    assert "225 boxes, and those past max=200" in caplog.text


def fit_tiny_model(samples, epochs=None, settings=None, **conditions):
    config = open_model("yolov3-tiny").graph.config
    config = fit_to_data(config, samples, 3, epochs, settings, Conditions(**conditions))
    return read_plan(build_graph(config), [])


@pytest.fixture
def samples(shapes_data):
    return open_dataset(shapes_data).split("train").samples  # 200


def test_fit_to_data_lowers_rate_and_regularizes_for_familiar_data(samples):
    unfamiliar, familiar = (fit_tiny_model(samples, initial_recall=recall) for recall in (0, 0.6))
    # 4.7 / sqrt(8.7 million parameters), and a fifth of that
    assert (unfamiliar.schedule.learning_rate, familiar.schedule.learning_rate) == (0.0016, 0.00032)
    assert (unfamiliar.augmentation.resize, familiar.augmentation.resize) == (1, 1.5)
    plan = fit_tiny_model(samples, 2, {"learning_rate": 0.01}, initial_recall=0.6)
    assert (plan.schedule.learning_rate, plan.augmentation.resize) == (0.01, 1)


@pytest.mark.parametrize(
    ("image_side", "box_side", "settings", "expected_side"),
    [
        (640, 36, {}, 576),
        (512, 8, {}, 512),
        (4000, 8, {}, 832),
        (640, 60, {}, 416),
        (200, 8, {}, 416),
        (640, 36, {"width": 416}, 416),
    ],
)
def test_fit_to_data_enlarges_input_for_small_objects(
    samples, image_side, box_side, settings, expected_side
):
    boxes = np.array([[0, 0, box_side, box_side]], np.float32)
    fields = {"width": image_side, "height": image_side}
    samples = [replace(x, boxes=boxes.repeat(len(x.boxes), 0), **fields) for x in samples]
    plan = fit_tiny_model(samples, settings=settings, should_fit_size=True)
    assert plan.graph.input.size == (expected_side, expected_side)
    epochs = plan.schedule.max_batches * plan.schedule.batch / len(samples)
    assert epochs == math.ceil(30 * (416 / expected_side) ** 2)


def test_fit_to_data_trains_longer_with_larger_batches_on_gpu(samples):
    schedule = fit_tiny_model(samples, has_gpu=True).schedule
    assert (schedule.batch, schedule.max_batches) == (16, 200 * 200 // 16)
    assert fit_tiny_model(samples, 3, has_gpu=True).schedule.batch == 4


def test_measure_recall_ignores_classes(trained_run, samples):
    samples = [replace(sample, class_id=(sample.class_id + 1) % 3) for sample in samples]
    assert measure_recall(open_model(trained_run), samples, "cpu") > 0.9
    blind_model = open_model(trained_run).load_into_memory()
    for head_index in blind_model.graph.heads:
        blind_model.weights.layers[head_index - 1]["bias"] = (
            blind_model.weights.layers[head_index - 1]["bias"] - 50
        )
    assert measure_recall(blind_model, samples, "cpu") == 0
