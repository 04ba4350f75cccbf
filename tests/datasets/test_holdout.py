import hashlib
import re
import shutil
from pathlib import Path

import pytest
from builders import create_image, write_random_image, write_video
from dataset_builders import (
    GROUND_TRUTH,
    format_problems,
    replace_in_file,
    write_file,
    write_images,
    write_voc_labels,
)

from darknet_py import Darknet, DarknetError, DetectionDataset, check, evaluate, open_dataset, train
from darknet_py.datasets.holdout import create_holdout, restore_holdout
from darknet_py.models.run_directory import Run


def write_labelled_images(directory, seeds):
    for image_index, seed in enumerate(seeds):
        write_random_image(Path(directory, f"{image_index}.png"), seed=seed)
        write_file(f"{directory}/{image_index}.txt", "0 .5 .5 .3 .3")


def read_image_contents(samples):
    return {sample.image.read_bytes() for sample in samples}


def test_create_holdout_selects_valid_images_by_content_hash():
    (
        write_labelled_images("d", range(100)),
        write_labelled_images("e", [*range(130, -1, -1), *range(50)]),
    )
    first_holdout, second_holdout = (create_holdout(open_dataset(directory)) for directory in "de")
    all_contents = read_image_contents(first_holdout.combined.samples)
    assert read_image_contents(first_holdout.valid.samples) == {
        content for content in all_contents if hashlib.sha256(content).digest() < b"\x26\x66"
    }
    assert read_image_contents(first_holdout.valid.samples) <= read_image_contents(
        second_holdout.valid.samples
    )
    assert read_image_contents(first_holdout.train.samples) <= read_image_contents(
        second_holdout.train.samples
    )
    assert read_image_contents(second_holdout.train.samples).isdisjoint(
        read_image_contents(second_holdout.valid.samples)
    )
    check(data="d", out="o")
    assert len(Path("o/valid.txt").read_text().splitlines()) == len(first_holdout.valid.samples)


def test_create_holdout_removes_duplicate_images_across_splits():
    (
        write_labelled_images("d/train", [0, 1, 2]),
        write_labelled_images("d/valid", [3, 1]),
        write_labelled_images("d/test", [2]),
    )
    holdout = create_holdout(open_dataset("d"))
    assert [sample.image.name for sample in holdout.train.samples] == ["0.png", "1.png"]
    assert [sample.image.name for sample in holdout.valid.samples] == ["0.png"]
    assert "d/test/0.png is in the test split, so it is not trained on" in format_problems("d")
    shutil.rmtree("d/train")
    with pytest.raises(DarknetError, match="expected a train split, got only a"):
        create_holdout(open_dataset("d"))


def test_train_command_does_not_report_training_metrics_as_validation(run_cli, small_cfg):
    write_labelled_images("d", range(4))
    result = run_cli("train", small_cfg, "d", "--set", "max_batches=2", "--out", "r")
    assert "on its training images" in result.out
    assert not re.search("validating|validation AP", result.out + result.err)
    assert "on its training images" in run_cli("train", "r", "--resume").out
    assert "4 of them training images" in run_cli("eval", "r", "d").out


@pytest.fixture
def run(small_cfg):
    write_labelled_images("d", range(40))
    return Run(train(small_cfg, "d", settings={"max_batches": 2}).folder)


def read_holdout_contents(run):
    return {Path(line).read_bytes() for line in run.image_lists[1].read_text().splitlines()}


def test_evaluate_and_restore_holdout_match_run_images_by_content(run):
    expected = read_holdout_contents(run)
    shutil.rmtree("d")
    write_labelled_images("renamed", range(39, -1, -1)), write_labelled_images("d", range(40, 80))
    assert read_image_contents(evaluate(run.directory, "renamed").samples) == expected
    assert (
        read_image_contents(restore_holdout([open_dataset("renamed")], run).valid.samples)
        == expected
    )
    assert len(evaluate(run.directory, "d").samples) == 40


def test_evaluate_and_restore_holdout_use_image_lists_without_hashes(run, caplog):
    run.image_hashes.unlink()
    run.training_metadata.unlink()
    rows = [f"{Path(f'd/{image_index}.png').absolute()}\n" for image_index in range(40)]
    for path, split_rows in zip(run.image_lists, (rows[:37], rows[37:]), strict=True):
        path.write_text("".join(split_rows))
    expected = read_holdout_contents(run)
    assert read_image_contents(evaluate(run.directory, "d", split="valid").samples) == expected
    Path("new").mkdir(), Path("d").rename("new/d")
    assert read_image_contents(evaluate(run.directory, "new/d").samples) == expected
    assert (
        read_image_contents(restore_holdout([open_dataset("new/d")], run).valid.samples) == expected
    )
    write_labelled_images("unrelated", range(40, 80))
    assert len(evaluate(run.directory, "unrelated").samples) == 40
    assert "lists 37 images of the same names" in caplog.text


def test_detection_dataset_returns_difficult_boxes_as_ignore_regions(small_cfg):
    write_images("d", GROUND_TRUTH), write_voc_labels("d", GROUND_TRUTH, ("circle", "square"))
    replace_in_file("d/a.b.xml", "<bndbox>", "<difficult>1</difficult><bndbox>")
    for augment in (False, True):
        _, labels = DetectionDataset("d", Darknet(small_cfg), augment=augment)[0]
        assert sorted(labels[:, 0].tolist()) == [-1, 1]
    assert "a.b.xml:2: a crowd or a difficult box" in format_problems("d")
    assert train(small_cfg, "d").folder.exists()


def test_evaluate_uses_all_images_when_only_train_split_exists(small_cfg):
    write_labelled_images("d/train", range(40))
    assert len(evaluate(small_cfg, "d", conf=0.9).samples) == 40


def test_create_holdout_selects_last_frames_of_prelabelled_video(run_cli, small_cfg):
    write_video(Path("clip.mp4"), 40, draw=lambda frame_index: create_image(seed=frame_index))
    run_cli("detect", small_cfg, "clip.mp4", "--out", "found", "--labels")
    shutil.copytree("found", "copy", ignore=shutil.ignore_patterns(".*"))
    valid_stems = [
        sample.image.stem for sample in create_holdout(open_dataset("copy")).valid.samples
    ]
    assert valid_stems == [
        f"clip_{frame_index:06}" for frame_index in range(34, 40)
    ]  # 15% of 40 is 6


def test_restore_holdout_preserves_train_images_after_splits_change(small_cfg):
    write_labelled_images("d/train", range(30))
    run = Run(train(small_cfg, "d", settings={"max_batches": 1}).folder)
    expected = read_image_contents(restore_holdout([open_dataset("d")], run).train.samples)
    Path("d/train").rename("d/test"), write_labelled_images("d/train", [99])
    assert read_image_contents(restore_holdout([open_dataset("d")], run).train.samples) == expected


def test_create_holdout_trains_on_every_class_and_validates_on_some_object():
    write_labelled_images("d", range(40))
    first_path, *other_paths = (
        sample.image for sample in create_holdout(open_dataset("d")).valid.samples
    )
    write_file(first_path.with_suffix(".txt"), "1 .5 .5 .3 .3")
    for path in other_paths:
        write_file(path.with_suffix(".txt"), "")
    holdout = create_holdout(open_dataset("d"))
    assert first_path in [sample.image for sample in holdout.train.samples]
    assert sum(len(sample.boxes) for sample in holdout.valid.samples) == 1
