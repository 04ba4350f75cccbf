import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from builders import create_cfg_text, draw_moving_shapes, parse_graph, write_video

from darknet_py import Darknet, DarknetError, Detector, evaluate, open_model, resume, shrink, train
from darknet_py.compression import search, stages
from darknet_py.compression.distillation import (
    compute_distillation_loss,
    create_distillation_targets,
)
from darknet_py.compression.importance import ChannelGates, CostModel, Pruner
from darknet_py.compression.search import Outcome, Stage, plan_next_stage, select_best_stage
from darknet_py.yolo.head_output import read_head_outputs


@pytest.fixture
def single_stage_search(monkeypatch):
    """Limit the search to one stage that halves the prunable cost, and accept any AP loss."""
    monkeypatch.setattr(search, "MAX_AP_LOSS", 1)
    monkeypatch.setattr(
        stages, "plan_next_stage", lambda outcomes, _: None if outcomes[1:] else Stage(0, 0.5)
    )


def simulate_search(get_ap_loss, speedup=None):
    """Simulate a search. Return the cost fraction of every stage, and of the selected stage."""
    outcomes, fractions = [Outcome(Stage(0, 1), 0, 1)], [1]
    while stage := plan_next_stage(outcomes, speedup):
        fractions.append(fraction := fractions[stage.start] * stage.share)
        outcomes.append(
            Outcome(stage, get_ap_loss(fraction, stage.share == 1), fraction**-0.8, fraction < 0.02)
        )
    return [round(fraction, 3) for fraction in fractions[1:]], round(
        fractions[select_best_stage(outcomes, speedup)], 3
    )


def test_plan_next_stage_converges_to_smallest_model_within_ap_loss_limit():
    assert simulate_search(lambda fraction, _: 0.02 * (fraction < 0.08)) == (
        [0.25, 0.125, 0.062, 0.062, 0.088, 0.088],
        0.088,
    )
    assert simulate_search(lambda fraction, _: 0.5) == ([0.25, 0.5, 0.707], 1)
    assert simulate_search(lambda fraction, _: 0.5 * (fraction < 0.4)) == (
        [0.25, 0.5, 0.354, 0.5],
        0.5,
    )
    assert simulate_search(lambda fraction, is_retraining: 0 if is_retraining else 0.02)[1] == 0.016


def test_plan_next_stage_reaches_requested_speedup_regardless_of_ap_loss():
    fractions, final_fraction = simulate_search(lambda fraction, _: 0.5, speedup=4)
    assert 4 <= final_fraction**-0.8 < 5 and fractions[-1] == fractions[-2]


def create_head_outputs(class_count, *values):
    layers = f"[convolutional] filters={5 + class_count} [yolo] classes={class_count} anchors=1,1"
    head_map = torch.tensor(values, dtype=torch.float32).view(1, -1, 1, 1)
    return read_head_outputs(parse_graph(create_cfg_text(layers, 1, 1)), [head_map])


def test_compute_distillation_loss_matches_analytic_values():
    # The teacher's score is 1. The student's box has the same centre and a quarter of the area.
    teacher, log_half = create_head_outputs(1, 0, 0, 0, 0, 30, 30), np.log(0.5)
    terms = compute_distillation_loss(
        create_head_outputs(1, 0, 0, log_half, log_half, 0, -np.log(3)),
        [create_distillation_targets(teacher[0], [0])],
    )
    assert torch.stack(terms).tolist() == pytest.approx([5 * 0.75, np.log(2), np.log(4)], abs=1e-3)
    assert compute_distillation_loss(
        teacher, [create_distillation_targets(teacher[0], [0])]
    ).total == pytest.approx(0, abs=1e-4)


def test_create_distillation_targets_treats_dropped_class_as_background():
    teacher = create_head_outputs(2, 0, 0, 0, 0, 30, 30, -30)
    assert (
        compute_distillation_loss(
            create_head_outputs(1, 1, 1, 1, 1, -30, 0),
            [create_distillation_targets(teacher[0], [1])],
        ).total
        < 1e-4
    )
    assert (
        compute_distillation_loss(
            create_head_outputs(1, 0, 0, 0, 0, 30, 30),
            [create_distillation_targets(teacher[0], [1])],
        ).total
        > 10
    )


def test_shrink_command_writes_run_usable_by_evaluate_resume_and_train(
    run_cli, trained_run, shapes_data, single_stage_search
):
    result = run_cli("shrink", trained_run, shapes_data, "--out", "small", "--steps", 120)
    assert "x smaller" in result.out and "fitted to images like these" in result.out
    original_graph, pruned_graph = (open_model(path).graph for path in (trained_run, "small"))
    # Which channels are removed depends on rounding. The removed fraction of the cost does not.
    original_cost, min_cost = (
        CostModel(original_graph).compute_total(),
        Pruner(original_graph)._min_cost,
    )
    assert (
        0.4
        < (CostModel(pruned_graph).compute_total() - min_cost) / (original_cost - min_cost)
        <= 0.5
    )
    assert (
        pruned_graph.float_count < original_graph.float_count and not Path("small/stages").exists()
    )
    non_filter_lines = [
        [line for line in graph.config.lines if "filters" not in line]
        for graph in (original_graph, pruned_graph)
    ]
    assert set(non_filter_lines[1]) <= set(non_filter_lines[0])
    assert evaluate("small", shapes_data, split="test").ap50 > 0.85
    assert resume("small").ap == pytest.approx(evaluate("small", shapes_data).ap)
    training_result = train("small", shapes_data, epochs=1, out="more")
    assert (
        open_model(training_result.folder).graph.float_count == pruned_graph.float_count
        and training_result.ap50 > 0.5
    )


def test_resume_reproduces_weights_after_interrupted_shrink(
    trained_run, shapes_data, single_stage_search, monkeypatch
):
    shutil.copytree(trained_run, "original")
    expected = shrink("original", shapes_data, out="whole", steps=20)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):

        def raise_interrupt(*_):
            raise KeyboardInterrupt

        patch.setattr(stages.Trainer, "fit", raise_interrupt)
        shrink("original", shapes_data, out="broken", steps=20)
    assert Detector("broken").graph.float_count == open_model(trained_run).graph.float_count
    shutil.rmtree("original")
    assert resume(Path("broken").rename("moved")).ap == expected.ap
    assert Path("moved/best.weights").read_bytes() == Path("whole/best.weights").read_bytes()


def test_shrink_holds_out_segments_and_reports_agreement_for_video(
    trained_run, single_stage_search
):
    video_path = write_video(
        Path("a.mp4"),
        200,
        size=(256, 256),
        draw=lambda index: np.maximum(
            draw_moving_shapes(index % 43), 50 + index // 43 * 9 + index % 3 * 3
        ),
    )
    result = shrink(trained_run, video_path, out="small", classes=["square", "circle"], steps=20)
    assert result.is_agreement and "agreement with the original" in repr(result)
    # The validation split has 4 segments of 10 frames, excluding their boundary frames.
    assert 4 * 7 <= result.images <= 4 * 9
    assert len(list(Path("small/model-labelled/train").glob("*.jpg"))) == 160
    assert Detector("small").names == ("square", "circle")
    # The circle's centre is at y=60. Labels are predicted on an image shifted down by 4%
    # (SHIFT_FRACTION), so the shift must be reversed.
    texts = (path.read_text() for path in Path("small/model-labelled/train").glob("*.txt"))
    rows = np.array("".join(texts).split(), float).reshape(-1, 5)
    assert np.median(rows[rows[:, 0] == 1, 2]) == pytest.approx(60 / 256, abs=0.02)
    assert json.loads(Path("small/run.json").read_text())["data"] is None


def test_shrink_preserves_detections_of_selected_classes(
    trained_run, shapes_data, monkeypatch, caplog
):
    monkeypatch.setattr(stages, "plan_next_stage", lambda *_: None)
    result = shrink(trained_run, shapes_data, out="two", classes=[2, "circle"])
    assert result.after.ap == pytest.approx(result.before.ap) and "nothing could" in caplog.text
    expected = Detector(trained_run, precision="fp32")(
        shapes_data / "test/000.jpg", 0.01, classes=[0, 2]
    )
    actual = Detector("two", precision="fp32")(shapes_data / "test/000.jpg", 0.01)
    assert len(expected) and actual.class_name.tolist() == expected.class_name.tolist()
    np.testing.assert_allclose(actual.xyxy, expected.xyxy, atol=1e-2)


@pytest.mark.parametrize("classes", [[2, 0, 1], [2]])
def test_shrink_selects_classes_by_id_when_model_has_no_names(
    trained_run, shapes_data, monkeypatch, classes
):
    monkeypatch.setattr(stages, "plan_next_stage", lambda *_: None)
    shutil.copytree(trained_run, "nameless", ignore=shutil.ignore_patterns("*.names"))
    result = shrink("nameless", shapes_data, classes=classes)
    assert result.before.ap == pytest.approx(result.after.ap) and result.before.ap50 > 0.9
    assert Detector("runs/nameless-shrunk").names == tuple(map(str, classes))


def test_shrink_command_never_resumes_training_run_of_original_model(
    run_cli, trained_run, shapes_data, monkeypatch
):
    monkeypatch.setattr(stages, "plan_next_stage", lambda *_: None)
    assert "not a run of `shrink`" in run_cli("shrink", trained_run, shapes_data, "--resume").err
    table = run_cli("shrink", trained_run, shapes_data).out
    assert run_cli("shrink", trained_run, shapes_data, "--resume").out == table


def test_shrink_creates_no_output_directory_for_invalid_input(trained_run, shapes_data):
    shutil.copytree(shapes_data / "test", "bare", ignore=shutil.ignore_patterns("*.txt", "01*"))
    shutil.copytree(shapes_data, "faulty")
    Path("faulty/train/000.txt").write_text("0 93 100 60 70")
    for data, options, message in (
        ("bare", {}, "10 distinct images are too few"),
        ([shapes_data, "bare"], {}, "this data set has labels, but bare has none"),
        ("faulty", {}, "expected fractions, got pixels"),
        ("gone.mp4", {}, "no such file"),
        (shapes_data, {"classes": "dog"}, "no class 'dog'"),
        (shapes_data, {"speedup": 0.5}, "above 1"),
    ):
        with pytest.raises(DarknetError, match=message):
            shrink(trained_run, data, out="small", **options)
        assert not Path("small").exists()


@pytest.mark.parametrize(
    ("ap50", "ap", "is_accepted"),
    [(0.891, 0.591, True), (0.889, 0.65, False), (0.95, 0.589, False)],
)
def test_shrink_accepts_stage_only_within_one_point_of_both_metrics(
    trained_run, shapes_data, monkeypatch, ap50, ap, is_accepted
):
    original_float_count = open_model(trained_run).graph.float_count

    def get_scores(_, model):
        return (0.9, 0.6) if model.graph.float_count == original_float_count else (ap50, ap)

    monkeypatch.setattr(stages.StageRunner, "_evaluate_model", get_scores)
    monkeypatch.setattr(
        stages, "plan_next_stage", lambda outcomes, _: None if outcomes[1:] else Stage(0, 0.5)
    )
    result = shrink(trained_run, shapes_data / "test", steps=2)
    assert (open_model(result.folder).graph.float_count < original_float_count) == is_accepted


def test_channel_gates_accumulate_squared_first_order_loss_change_as_importance():
    layers = "[convolutional] filters=48 batch_normalize=1 activation=leaky "
    graph = parse_graph(
        create_cfg_text(f"{layers}[convolutional] filters=6 [yolo] classes=1 anchors=4,4")
    )
    network, pruner = Darknet(graph), Pruner(graph)
    gates, norm = ChannelGates(network, pruner), network.module_list[0].norm
    norm.weight.data.fill_(2), norm.bias.data.fill_(-3)
    # The terms of channels 16 to 31 are the largest, and cancel: 2 * 30 - 3 * 20 = 0.
    norm.weight.grad = torch.tensor([1.0, 30, -4]).repeat_interleave(16)
    norm.bias.grad = torch.tensor([0.0, 20, 1]).repeat_interleave(16)
    gates.accumulate_importance(), gates.accumulate_importance()
    expected = [2 * 2**2] * 16 + [0] * 16 + [2 * 11**2] * 16
    assert gates._importance[pruner.channel_groups.by_layer[0]].tolist() == expected
    gates.drop_channels(0.6), gates.zero_dropped_channels()
    assert norm.weight.tolist() == [2] * 16 + [0] * 16 + [2] * 16


def test_shrink_ignores_stray_metadata_file_but_rejects_unsupported_labels(
    trained_run, shapes_data, monkeypatch
):
    monkeypatch.setattr(stages, "plan_next_stage", lambda *_: None)
    shutil.copytree(shapes_data / "train", "photos", ignore=shutil.ignore_patterns("*.txt", "1*"))
    Path("photos/metadata.json").write_text('{"title": "Trip", "images": 100}')
    assert shrink(trained_run, "photos").is_agreement
    Path("photos/export.json").write_text('[{"rectanglelabels": ["circle"]}]')
    with pytest.raises(DarknetError, match="a Label Studio export"):
        shrink(trained_run, "photos")
