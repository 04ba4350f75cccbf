import json
from pathlib import Path

import pytest
from cell_detector import write_cell_dataset, write_cell_detector, write_cell_image

from darknet_py import Darknet, DarknetError, Detector, convert, evaluate, open_model, train


@pytest.fixture
def run():
    """Return a run that was trained on 128x128 images at an input size of 64x64."""
    return train(write_cell_detector(), write_cell_dataset("data", cell_side=16), out="run").folder


def list_evaluated_images(model, **options):
    return [sample.image for sample in evaluate(model, "data", **options).samples]


@pytest.mark.parametrize("output", ["m.pt", "m.onnx", "m.weights"])
def test_convert_keeps_training_images_and_scale(run, output):
    expected = list_evaluated_images(run)
    assert len(expected) == len((run / "valid.txt").read_text().split()) < 24
    convert(Darknet(run), output)
    run.rename("moved")
    assert list_evaluated_images(output) == expected
    assert Detector(output).plan_tiling(True).size == (128, 128)
    assert str(Path.cwd()).encode() not in Path(output).read_bytes()


def test_convert_removes_metadata_of_overwritten_weights(run):
    convert(run, "m.weights")
    Path("m.cfg").unlink()
    convert("cells.cfg", "m.weights", force=True)
    assert len(list_evaluated_images("m.weights")) == 24


@pytest.mark.parametrize("parent", ["run", "parent.pt"])
def test_evaluate_excludes_training_images_of_ancestors(run, parent):
    convert(run, "parent.pt")
    child = train(parent, write_cell_dataset("second", seed=1), out="child").folder
    grandchild = train(child, write_cell_dataset("third", seed=2), out="grandchild").folder
    assert list_evaluated_images(grandchild) == list_evaluated_images(run)


def test_evaluate_excludes_training_images_of_baseline(run):
    assert list_evaluated_images("cells.cfg", baseline=run) == list_evaluated_images(run)


def test_train_warns_of_validation_images_that_parent_was_trained_on(run, caplog):
    Path("again").mkdir()
    Path("data").rename("again/valid")
    write_cell_dataset("again/train", seed=1)
    train(run, "again", out="child")
    training_count = len((run / "train.txt").read_text().split())
    assert f"{training_count} validation images were trained on before" in caplog.text


def test_run_without_metadata_file_derives_it_from_image_list(run):
    expected = open_model(run).training_metadata
    (run / "training.json").unlink()
    actual = open_model(run).training_metadata
    assert (actual.image_hashes, actual.scale) == (expected.image_hashes, (2, 2))


@pytest.mark.parametrize(
    ("change", "message"), [({"format": 2}, "format version 2"), ({"scale": [1]}, "corrupt")]
)
def test_open_model_rejects_invalid_metadata(run, change, message):
    path = run / "training.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(DarknetError, match=message):
        open_model(run)


def test_tile_without_size_uses_training_scale(run):
    write_cell_image("scan.png", [(9, 3, 0, 255, True)], grid=(14, 8), cell_side=16)
    assert Detector(run, size=32).plan_tiling(True).size == (64, 64)
    detections = Detector(run)("scan.png", tile=True)
    assert detections.xyxy.round().tolist() == [[144, 48, 160, 64]]


def test_tile_skips_full_image_for_model_of_small_objects(run):
    # In the full image, this 2x2 group of cells looks like one object.
    cells = [(column, row, 0, 255, False) for column in (0, 1) for row in (0, 1)]
    write_cell_image("scan.png", cells, grid=(14, 14), cell_side=16)
    detections = Detector(run)("scan.png", tile=128)
    assert (detections.xyxy[:, 2:] - detections.xyxy[:, :2]).round().tolist() == [[16, 16]] * 4


def test_tile_pads_narrow_strip(run):
    write_cell_image("strip.png", [(1, 0, 0, 255, True)], grid=(14, 1), cell_side=16)
    assert Detector(run)("strip.png", tile=True).xyxy.round().tolist() == [[16, 0, 32, 16]]


def test_save_weights_replaces_metadata_file(run):
    Darknet(run).save_weights("m.weights")
    assert open_model("cells.cfg", "m.weights").training_metadata.scale == (2, 2)
    Darknet("cells.weights").save_weights("m.weights")
    assert open_model("cells.cfg", "m.weights").training_metadata.scale is None


def test_run_without_metadata_file_includes_parent_and_skips_corrupt_image(run):
    child = train(run, write_cell_dataset("second", seed=1), out="child").folder
    (child / "training.json").unlink()
    Path((child / "train.txt").read_text().splitlines()[0]).write_text("corrupt")
    assert list_evaluated_images(child) == list_evaluated_images(run)
