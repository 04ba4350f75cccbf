import json
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from builders import SMALL_CFG_TEXT, create_cfg_text, parse_graph

from darknet_py import (
    Classifier,
    Darknet,
    DarknetError,
    convert,
    evaluate,
    open_dataset,
    resume,
    write_cfg,
)
from darknet_py.datasets.holdout import split_for_training
from darknet_py.network.training_config import read_plan
from darknet_py.training.augment.classification import ClassificationAugmenter
from darknet_py.training.callbacks import Callbacks
from darknet_py.training.distributed import ProcessGroup
from darknet_py.training.tasks import ClassificationTask

COLORS = {"blue": (220, 40, 40), "green": (40, 220, 40), "red": (40, 40, 220)}
BACKBONE_CFG_TEXT = SMALL_CFG_TEXT[: SMALL_CFG_TEXT.index("[dropout]")].replace("hue=0.1", "hue=0")
CLASSIFIER_CFG_TEXT = (
    f"{BACKBONE_CFG_TEXT}[avgpool]\n[connected]\noutput=10\nactivation=linear\n[softmax]\n[cost]\n"
)


def write_images(*directories, image_count=1):
    rng = np.random.default_rng(0)
    for directory in map(Path, directories):
        directory.mkdir(parents=True, exist_ok=True)
        color = next((COLORS[part] for part in directory.parts if part in COLORS), (99, 99, 99))
        for image_index in range(image_count):
            image = color + rng.integers(-30, 30, (40, 50, 3))
            cv2.imwrite(directory / f"{image_index}.png", image.astype(np.uint8))


def read_classes_by_split(path):
    dataset = open_dataset(path, for_classifier=True)
    classes_by_split = {}
    for name in dataset.split_names:
        split = dataset.split(name)
        assert not [problem for problem in split.problems if problem.fatal]
        classes_by_split[name] = sorted(
            dataset.names[sample.class_id[0]] for sample in split.samples
        )
    return classes_by_split


def test_classifier_trains_resumes_evaluates_and_converts_to_backbone(
    run_cli, small_cfg, shapes_data
):
    write_images(*(f"d/{name}" for name in COLORS), image_count=20)
    Path("c.cfg").write_text(CLASSIFIER_CFG_TEXT)
    result = run_cli(
        "train", "c.cfg", "d", "--epochs", 8, "--set", "learning_rate=0.01", "--out", "r"
    )
    assert "validation top-1 1.000" in result.out and "matched by number" not in result.err
    assert resume("r").top1 == 1
    assert Classifier("r")("d/green/0.png")[0].name == "green"

    Path("d/red/0.png").replace("d/blue/mislabelled.png")
    metrics = json.loads(run_cli("eval", "r", "d", "--split", "all", "--json", "--out", "e").out)
    assert (metrics["top1"], metrics["top5"], metrics["images"]) == (59 / 60, 1, 60)
    assert metrics["confusion"] == [[20, 0, 1], [0, 20, 0], [0, 0, 19]]
    assert Path("e/confusion.png").exists() and "as 2" in str(evaluate("r", "d", split="all"))
    assert "a folder for each class" in run_cli("check", "r", "d").out

    assert run_cli("check", "tiny-classifier", "d").status == 0
    assert "min_crop=128" in write_cfg("r", "large.cfg", size=128).text

    convert("r", "backbone.conv.4", layers=4)
    assert (
        "kept the weights of 3 layers"
        in run_cli("train", small_cfg, shapes_data, "--weights", "backbone.conv.4").err
    )
    assert "a directory of images for each class" in run_cli("train", "c.cfg", shapes_data).err


@pytest.mark.parametrize(
    ("directories", "expected"),
    [
        ("car train test_tube 猫", {"all": ["car", "test_tube", "train", "猫"]}),
        ("photos/a/x photos/a/y photos/b", {"all": ["a", "a", "b"]}),
        ("train/car train/train val/train test", {"train": ["car", "train"], "valid": ["train"]}),
        (
            "seg_train/seg_train/a seg_train/seg_train/b seg_test/seg_test/b",
            {"train": ["a", "b"], "test": ["b"]},
        ),
        ("train/a train/b test", {"train": ["a", "b"]}),
        ("train/a/images train/b/images val/images", {"train": ["a", "b"]}),
        ("a/train a/Val b/train", {"train": ["a", "b"], "valid": ["a"]}),
    ],
)
def test_open_dataset_reads_classes_and_splits_from_directories(directories, expected):
    write_images(*(f"d/{directory}" for directory in directories.split()))
    assert read_classes_by_split("d") == expected


@pytest.mark.parametrize(
    ("directories", "message"),
    [
        ("a", "a directory of images for each class"),
        ("train valid", "a directory of images for each class"),
        ("JPEGImages drawn", "a directory of images for each class"),
        ("car train/steam train/diesel", "could be a split, or a class"),
    ],
)
def test_open_dataset_rejects_directories_that_are_not_classes(directories, message):
    write_images(*(f"d/{directory}" for directory in directories.split()))
    with pytest.raises(DarknetError, match=message):
        open_dataset("d", for_classifier=True)


def test_open_dataset_parses_class_from_path_in_darknet_list():
    write_images(*(f"cat_and_dog/{name}" for name in ("cat", "wildcat", "dog", "cat_or_dog")))
    rows = [f"cat_and_dog/{name}/0.png" for name in ("cat", "wildcat", "dog", "cat_or_dog")]
    Path("train.list").write_bytes("\r\n".join(rows[:3]).encode("utf-8-sig"))
    Path("labels.txt").write_text("dog\nwildcat\ncat\n")
    Path("pets.data").write_text("classes=3\ntrain = train.list\nlabels=labels.txt\ntop=2\n")
    assert (
        read_classes_by_split("pets.data")
        == read_classes_by_split(".")
        == {"train": ["cat", "dog", "wildcat"]}
    )
    Path("train.list").write_text("\n".join(rows))
    problems = open_dataset("pets.data", for_classifier=True).split("train").problems
    assert "contains both dog and cat" in str(problems[0]) and problems[0].fatal


def create_classifier_plan(keys, class_count=3, softmax_keys=""):
    layers = (
        f"[avgpool] [convolutional] filters={class_count} activation=linear "
        f"[softmax] {softmax_keys}"
    )
    return read_plan(
        parse_graph(create_cfg_text(f"batch=2 max_batches=1 {keys} {layers}", 32, 32)), []
    )


def create_examples(keys, example_count=40):
    plan = create_classifier_plan(keys)
    samples = open_dataset("d", for_classifier=True).split("all").samples
    augmenter = ClassificationAugmenter(samples, plan.graph, plan.augmentation)
    return [augmenter(0, (32, 32), np.random.default_rng(seed)) for seed in range(example_count)]


@pytest.mark.parametrize("keys", ["mixup=1", "cutmix=1", "mosaic=1", "mixup=4"])
def test_classification_augmenter_weights_mixed_labels_by_pixel_fraction(keys):
    write_images(*(f"d/{name}" for name in COLORS))
    examples = create_examples(f"{keys} angle=20 aspect=1.3")
    for image, class_fractions in examples:
        np.testing.assert_allclose(
            (image.mean((0, 1))[::-1] - 40) / 180, class_fractions, atol=0.03
        )
    assert 0.2 < np.mean([class_fractions.max() < 1 for _, class_fractions in examples]) < 0.7


def test_classification_augmenter_scales_by_min_crop_and_max_crop():
    write_images("d/a", "d/b")
    cv2.imwrite("d/a/0.png", np.tile(np.arange(0, 256, 2, dtype=np.uint8), (64, 1)))
    # Scaling the image's 64 rows to `crop` leaves `column_count` of its 128 columns in the input.
    for crop, column_count in ((32, 64), (64, 32)):
        for image, _ in create_examples(f"min_crop={crop} max_crop={crop}", 5):
            assert np.ptp(image) == pytest.approx(2 * column_count * 31 / 32, abs=2)


def test_classification_task_gradient_is_probability_minus_target():
    write_images(*(f"d/{name}" for name in COLORS))
    plan = create_classifier_plan("label_smooth_eps=0.2", softmax_keys="temperature=3")
    network, holdout = (
        Darknet(plan.graph),
        split_for_training([open_dataset("d", for_classifier=True)]),
    )
    task = ClassificationTask(
        network, plan, holdout, ProcessGroup(torch.device("cpu")), Callbacks()
    )
    (batch,) = next(task.loader.iterate_batches(1))
    assert np.sort(batch.targets[0]).tolist() == pytest.approx([0.1, 0.1, 0.8])
    logits = torch.randn(2, 3, 1, 1, requires_grad=True)
    task.compute_loss([network.module_list[2](logits)], batch, 0).sum().backward()
    expected = (logits / 3).softmax(1).flatten(1) - torch.tensor(batch.targets)
    torch.testing.assert_close(logits.grad.flatten(1), expected)
