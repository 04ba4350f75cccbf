import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from builders import create_cfg_text, create_random_weights, parse_graph

from darknet_py import Darknet, DarknetError, Detector, evaluate, explain, open_model, resume, train
from darknet_py.network.graph import build_graph
from darknet_py.network.weights import Weights
from darknet_py.training.pretrained import append_branch, select_layers_to_copy, unfreeze_branches

CONV = "[convolutional] filters=6 activation=linear"
MULTI_BRANCH_CFG_TEXT = create_cfg_text(
    f"{CONV} {CONV} {CONV} [shortcut] from=-3 [route] layers=-1,1 groups=2 group_id=1 {CONV} "
    f"[sam] from=2 [maxpool] size=2 stride=2 {CONV} [yolo] classes=1 anchors=9,9 "
    f"[route] layers=-3 [upsample] [shortcut] from=3,-7 {CONV} [yolo] classes=1 anchors=4,4"
)


def copy_single_class(shapes_data, output_directory, old_name, new_name):
    """Copy `shapes_data` with only the labels of class `old_name`, renamed to `new_name`."""
    shutil.copytree(shapes_data, output_directory)
    (names_path,) = (path for path in Path(output_directory).iterdir() if path.is_file())
    old_id = names_path.read_text().split().index(old_name)
    names_path.write_text(f"{new_name}\n")
    for path in Path(output_directory).glob("*/*.txt"):
        class_rows = [row for row in path.read_text().splitlines() if row.startswith(f"{old_id} ")]
        path.write_text("".join(f"0{row[1:]}\n" for row in class_rows))
    return output_directory


def assert_same_detections(old_model, new_model, image_path):
    old_detector, new_detector = (
        Detector(model, precision="fp32") for model in (old_model, new_model)
    )
    expected = old_detector(image_path, conf=0.01)
    actual = new_detector(image_path, conf=0.01, classes=old_detector.names)
    assert len(expected) and expected.class_id.tolist() == actual.class_id.tolist()
    np.testing.assert_allclose(actual.xyxy, expected.xyxy, atol=1e-2)
    np.testing.assert_allclose(actual.confidence, expected.confidence, atol=1e-5)


def test_keep_classes_preserves_old_detections_after_two_additions(
    run_cli, trained_run, shapes_data
):
    ring_data, tile_data = (
        copy_single_class(shapes_data, "rings", "circle", "ring"),
        copy_single_class(shapes_data, "tiles", "square", "tile"),
    )
    result = run_cli("train", trained_run, ring_data, "--keep-classes", "--epochs", 4, "--out", "a")
    assert "keeping 3 classes, and adding 1" in result.err and "no examples" not in result.err
    assert open_model("a").names == (*open_model(trained_run).names, "ring")
    assert evaluate("a", ring_data, split="test").ap50 > 0.9
    assert_same_detections(trained_run, "a", shapes_data / "test/000.jpg")

    train("a", tile_data, keep_classes=True, epochs=1, out="b")
    assert_same_detections("a", "b", shapes_data / "test/000.jpg")
    layer_counts = [len(open_model(run).graph.nodes) for run in (trained_run, "a", "b")]
    assert layer_counts[2] - layer_counts[1] == layer_counts[1] - layer_counts[0]

    cfg_path = Path("b/model.cfg")
    cfg_path.write_text(cfg_path.read_text().replace("max_batches=50", "max_batches=60"))
    resume("b")
    assert open_model("b/last.weights").read_weights().header.seen == 60 * 4
    assert_same_detections("a", "b/last.weights", shapes_data / "test/000.jpg")
    origin = json.loads(Path("b/run.json").read_text())["started_from"]
    digest = open_model("a").read_weights().compute_sha256()
    assert origin == {"path": str(Path("a/best.weights").absolute()), "sha256": digest}


def test_keep_classes_rejects_arguments_that_would_lose_old_classes(trained_run, shapes_data):
    ring_data = copy_single_class(shapes_data, "rings", "circle", "ring")
    options_by_message = {
        "which --keep-classes freezes": {"settings": {"scale_x_y": 2}},
        "conflicts with": {"scratch": True},
        "freeze at most": {"freeze": 99},
    }
    for message, options in options_by_message.items():
        with pytest.raises(DarknetError, match=message):
            train(trained_run, ring_data, keep_classes=True, **options)
    with pytest.raises(DarknetError, match="do not match every layer"):
        train("yolov3-tiny", ring_data, weights=trained_run, keep_classes=True)
    with pytest.raises(DarknetError, match="no class names"):
        train(trained_run, shutil.copytree("rings/train", "other/images"), keep_classes=True)
    assert not Path("runs").exists()


@pytest.mark.parametrize("first_index", range(9))
def test_append_branch_reproduces_head_outputs_with_copied_weights(first_index):
    graph = parse_graph(MULTI_BRANCH_CFG_TEXT)
    config, copy_indices = append_branch(graph, select_layers_to_copy(graph, first_index))
    branched_graph = build_graph(config)
    assert not branched_graph.problems
    assert [*branched_graph.trainable_heads] == [copy_indices[index] for index in graph.heads]
    model, layers = Darknet(branched_graph).eval(), create_random_weights(graph).layers
    copied_layers = {
        copy_indices[index]: layers[index] for index in layers if index in copy_indices
    }
    model.set_weights(Weights(layers | copied_layers))
    maps = model(torch.rand(1, 3, 24, 32))
    torch.testing.assert_close(maps[:2], maps[2:])


def test_keep_classes_names_argument_persists_for_resume_and_evaluate(
    trained_run, shapes_data, caplog
):
    ring_data = copy_single_class(shapes_data, "rings", "circle", "ring")
    names_path = Path("rings/classes.txt").rename("new.names")
    train(
        trained_run,
        ring_data,
        names=names_path,
        keep_classes=True,
        settings={"max_batches": 2},
        out="a",
    )
    cfg_path = Path("a/model.cfg")
    cfg_path.write_text(cfg_path.read_text().replace("max_batches=2\n", "max_batches=3\n"))
    Path("a/model.names").write_text("circle\nsquare\ntriangle\nhoop\n")
    resume("a")
    assert evaluate("a", ring_data).names == ("hoop",)
    assert "matched by number" not in caplog.text


def test_keep_classes_model_can_be_explained_and_trained_again_unfrozen(trained_run, shapes_data):
    train(
        trained_run,
        copy_single_class(shapes_data, "rings", "circle", "ring"),
        keep_classes=True,
        epochs=1,
        out="a",
    )
    assert len(explain("a", "rings", out="figures")) == 3
    result = train("a", shapes_data, epochs=2, out="b")
    initial_kernel, trained_kernel = (
        open_model(run).read_weights().layers[0]["kernel"] for run in "ab"
    )
    assert not np.array_equal(initial_kernel, trained_kernel) and result.ap50 > 0.8


def test_unfreeze_branches_keeps_stopbackward_of_user():
    graph = parse_graph(MULTI_BRANCH_CFG_TEXT.replace("linear", "linear\nstopbackward=1", 1))
    config, _ = append_branch(graph, select_layers_to_copy(graph, 5))
    for cfg, expected in ((config, ["1", "1"]), (unfreeze_branches(config), ["1", "0"])):
        assert re.findall(r"stopbackward=(\d)", cfg.text) == expected
