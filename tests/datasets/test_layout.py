import json
import re
import tempfile
from pathlib import Path
from random import Random

import numpy as np
import pytest
from builders import seeded_settings, write_random_image
from dataset_builders import (
    ALTERNATE_BOXES,
    ALTERNATE_LABELS,
    GROUND_TRUTH,
    NAMES,
    SINGLE_IMAGE_BOXES,
    SINGLE_IMAGE_LABELS,
    TILE_NAMES,
    build_dataset,
    format_problems,
    get_boxes,
    get_split_sizes,
    replace_in_file,
    write_coco_labels,
    write_csv_labels,
    write_cvat_labels,
    write_file,
    write_images,
    write_keras_labels,
    write_labelme_labels,
    write_polygon_labels,
    write_voc_labels,
    write_yolo_labels,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from darknet_py import DarknetError, check, open_dataset
from darknet_py.base.atomic_write import remove_path
from darknet_py.models.names import read_names


@pytest.mark.parametrize(
    "visualization_directory", ["AnnotationsVisualization", "SegmentationClass", "preview"]
)
def test_open_dataset_does_not_match_labels_to_visualizations(visualization_directory):
    (
        write_voc_labels(
            "d/Annotations",
            SINGLE_IMAGE_LABELS | {"b.png": SINGLE_IMAGE_LABELS["a.png"]},
            TILE_NAMES,
        ),
        write_images("d/JPEGImages", SINGLE_IMAGE_LABELS),
    )
    for name in ("a.png", "b.png"):  # JPEGImages/b.png does not exist
        write_random_image(Path("d", visualization_directory, name), 96, 64, seed=5)
    assert get_boxes("d") == {"JPEGImages/a.png": SINGLE_IMAGE_BOXES}
    assert f"{visualization_directory}: 2 of its images have no labels" in format_problems("d")
    assert "b.xml: this label file has no image" in format_problems("d")


@pytest.mark.parametrize(
    "directories",
    [
        ("IMAGES", "ANNOTATIONS", "Validation_Images", "Validation_Annotations"),
        ("trainImages", "train_xml", "valImages", "val_xml"),
        ("cats_train", "cats_train", "cats_val", "cats_val"),
        ("img/train2020", "ann/train2020", "img/val2020", "ann/val2020"),
    ],
)
def test_open_dataset_matches_labels_per_split_when_file_names_repeat(directories):
    train_images, train_labels, valid_images, valid_labels = (
        f"d/{directory}" for directory in directories
    )
    (
        write_images(train_images, SINGLE_IMAGE_LABELS),
        write_voc_labels(train_labels, SINGLE_IMAGE_LABELS, TILE_NAMES),
        write_voc_labels(valid_labels, ALTERNATE_LABELS, TILE_NAMES),
    )
    write_random_image(Path(valid_images, "a.png"), 96, 64, seed=5)
    assert get_split_sizes("d") == {"train": 1, "valid": 1}
    assert get_boxes("d") == {
        f"{directories[0]}/a.png": SINGLE_IMAGE_BOXES,
        f"{directories[2]}/a.png": ALTERNATE_BOXES,
    }


@pytest.mark.parametrize(
    ("write_labels", "file_name"),
    [(write_coco_labels, "t.json"), (write_csv_labels, "t.csv"), (write_cvat_labels, "t.xml")],
)
def test_open_dataset_does_not_resolve_missing_image_across_directories(write_labels, file_name):
    write_images("d/cam2", SINGLE_IMAGE_LABELS)
    ground_truth = {
        "cam1/a.png": ALTERNATE_LABELS["a.png"],
        "cam2/a.png": SINGLE_IMAGE_LABELS["a.png"],
    }
    table_path = write_labels(f"d/{file_name}", ground_truth, TILE_NAMES)
    assert get_boxes(table_path) == {"cam2/a.png": SINGLE_IMAGE_BOXES}
    assert "cam1/a.png was not found" in format_problems(table_path)
    write_labels(table_path, ALTERNATE_LABELS, TILE_NAMES, "cam1/")
    assert "error" in format_problems(table_path) and "--images d/cam2" in format_problems(
        table_path
    )


def test_open_dataset_remaps_stale_paths_with_single_prefix():
    for camera in ("cam1", "cam2"):
        (
            write_images(f"d/{camera}", SINGLE_IMAGE_LABELS),
            write_yolo_labels(f"d/{camera}", SINGLE_IMAGE_LABELS),
        )
    (
        write_images("d/spare", {"b.png": SINGLE_IMAGE_LABELS["a.png"]}),
        write_yolo_labels("d/spare", {"b.png": SINGLE_IMAGE_LABELS["a.png"]}),
    )
    list_path = write_file(
        "d/all.txt",
        "".join(f"E:\\old\\{row}\n" for row in ("cam1/A.PNG", "cam2/a.png", "cam2/b.png")),
    )
    assert list(get_boxes(list_path)) == ["cam1/a.png", "cam2/a.png"]
    assert "all.txt:3: E:" in format_problems(list_path)
    assert any("is read as d" in line for line in check(data=list_path).summary)


def test_check_reports_entries_that_resolve_to_same_file():
    (
        write_images("d", SINGLE_IMAGE_LABELS),
        write_yolo_labels("d", SINGLE_IMAGE_LABELS),
        write_random_image(Path("d/a.jpg"), 96, 64, seed=5),
    )
    assert re.search(r"error: d/a.txt: .* both d/a.jpg and d/a.png", format_problems("d"))
    assert get_boxes(write_file("d/chosen.txt", "a.png")) == {"a.png": [(0, 24, 16, 72, 48)]}
    table_path = write_coco_labels(
        "d/t.json", SINGLE_IMAGE_LABELS | {"./a.png": ALTERNATE_LABELS["a.png"]}, TILE_NAMES
    )
    assert "error: d/t.json: image 2: d/t.json: image 1 names the same" in format_problems(
        table_path
    )


def test_check_reports_conflicting_label_files_for_same_image():
    (
        write_images("d/images", SINGLE_IMAGE_LABELS),
        write_yolo_labels("d/labels", SINGLE_IMAGE_LABELS),
        write_yolo_labels("d/images", SINGLE_IMAGE_LABELS),
    )
    assert check(data="d").ok
    write_yolo_labels("d/images", ALTERNATE_LABELS)
    assert re.search(r"error: .*both d/labels/a.txt and d/images/a.txt", format_problems("d"))


def test_open_dataset_matches_renamed_voc_file_and_skips_duplicate():
    (
        write_images("d", SINGLE_IMAGE_LABELS),
        write_voc_labels("d", {"first.png": SINGLE_IMAGE_LABELS["a.png"]}, TILE_NAMES),
    )
    replace_in_file("d/first.xml", "old.jpg", "a.png")
    (
        write_images("d", {"b.png": SINGLE_IMAGE_LABELS["a.png"]}),
        write_voc_labels(
            "d",
            {"b.png": SINGLE_IMAGE_LABELS["a.png"], "b - Copy.png": ALTERNATE_LABELS["a.png"]},
            TILE_NAMES,
        ),
    )
    replace_in_file("d/b - Copy.xml", "old.jpg", "b.png")
    assert get_boxes("d") == {"a.png": SINGLE_IMAGE_BOXES, "b.png": SINGLE_IMAGE_BOXES}
    assert "b - Copy.xml: this label file has no image" in format_problems("d")


def test_check_applies_class_list_per_directory():
    for directory, names, class_id in (("mon", "nut\nbolt", 0), ("tue", "bolt\nwasher\nnut", 2)):
        (
            write_images(f"d/{directory}", SINGLE_IMAGE_LABELS),
            write_file(f"d/{directory}/classes.txt", names),
        )
        write_file(f"d/{directory}/a.txt", f"{class_id} .5 .5 .5 .5")
    assert check(data="d").parts["all"]["boxes"] == {"nut": 2, "bolt": 0, "washer": 0}
    write_file("d/obj.names", "nut\nbolt")
    assert re.search(
        r"error: d/tue/classes.txt: bolt is class 0 .* in d/obj.names", format_problems("d")
    )


def test_read_names_requires_class_count_to_resolve_blank_line():
    path = write_file("x.names", "nut\n\nbolt\nwasher\n\n")
    assert read_names(path, 4) == ("nut", "1", "bolt", "washer")
    assert read_names(path, 3) == ("nut", "bolt", "washer")
    with pytest.raises(DarknetError, match=r"x\.names:2: .* bolt is class 2 in Darknet"):
        read_names(path)


def write_two_splits():
    for seed, split in enumerate(("train", "valid")):
        (
            write_random_image(Path(f"d/{split}/a.png"), 96, 64, seed),
            write_yolo_labels(f"d/{split}", SINGLE_IMAGE_LABELS),
        )


def test_check_counts_unlisted_labelled_images():
    (
        write_two_splits(),
        write_file("d/train.txt", "train/a.png"),
        write_file("d/valid.txt", "valid/a.png"),
    )
    (
        write_images("d/new", GROUND_TRUTH),
        write_yolo_labels("d/new", GROUND_TRUTH),
        write_file("d/obj.data", "train=train.txt\nvalid=valid.txt"),
    )
    for data_path in ("d", "d/obj.data"):
        assert "is in no list and so is not used (3 times" in format_problems(data_path)
        assert check(data=data_path).ok


def test_check_reports_error_for_missing_declared_split(run_cli, small_cfg):
    write_two_splits(), write_file("d/data.yaml", "train: trian\nval: valid")
    assert "error: d/data.yaml: train: trian was not found" in format_problems("d")
    assert "trian was not found" in run_cli("train", small_cfg, "d").err
    assert run_cli("eval", small_cfg, "d").status == 0


def test_check_warns_about_empty_validation_list():
    write_two_splits(), write_file("d/train.txt", "train/a.png"), write_file("d/test.txt", "")
    data_path = write_file("d/obj.data", "train=D:/x/train.txt\nvalid=D:/x/test.txt")
    assert get_split_sizes(data_path) == {"train": 1}
    assert "warning: d/test.txt: this list is empty" in format_problems(data_path)


def test_check_reports_conflicting_descriptors():
    (
        write_two_splits(),
        write_file("d/a.yaml", "train: train\nval: valid"),
        write_file("d/b.yaml", "train: train\nval: valid"),
    )
    write_file("d/settings.yaml", "train:\n  epochs: 3")
    assert get_split_sizes("d") == {"train": 1, "valid": 1}
    write_file("d/b.yaml", "train: valid\nval: train")
    assert "both d/a.yaml and d/b.yaml" in format_problems("d")


def test_check_command_reports_detected_format_splits_and_names(run_cli, small_cfg):
    (
        write_two_splits(),
        write_images("d/originals", SINGLE_IMAGE_LABELS),
        write_file("n.txt", "tile\ntile\nnut"),
    )
    result = run_cli("check", "d", "--names", "n.txt", "--json")
    report = json.loads(result.out)
    assert (result.status, report["format"]) == (0, "YOLO txt")
    expected = {
        "images": 1,
        "boxes": {"tile": 1, "nut": 0},
        "picture_folders": [str(Path("d/valid"))],
    }
    assert expected.items() <= report["parts"]["valid"].items()
    assert "the name tile is repeated" in result.out and "originals" in result.out
    assert "matched by number to the model's circle" in run_cli("check", small_cfg, "d").out


def test_check_and_train_commands_reject_dataset_without_boxes(run_cli, small_cfg):
    write_images("d", SINGLE_IMAGE_LABELS), write_file("d/a.txt", "")
    for arguments in (["check", "d"], ["train", small_cfg, "d"]):
        result = run_cli(*arguments)
        assert result.status == 1 and "it has no boxes" in result.out + result.err
    result = run_cli("eval", small_cfg, "d")
    assert result.status == 0 and "it has no boxes" in result.err


def test_check_warns_about_exif_rotation_unless_labels_declare_size():
    exif = Image.Exif()
    exif[0x0112] = 6
    (
        Path("d").mkdir(),
        Image.new("RGB", (64, 96)).save("d/a.png", exif=exif),
        write_yolo_labels("d", SINGLE_IMAGE_LABELS),
    )
    assert "d/a.png: its EXIF data rotates or flips it" in format_problems("d")
    Path("d/a.txt").unlink(), write_voc_labels("d", SINGLE_IMAGE_LABELS, TILE_NAMES)
    assert format_problems("d") == ""


SIDECAR_WRITERS = {
    "txt": lambda directory, ground_truth, _: write_yolo_labels(directory, ground_truth),
    "polygons": lambda directory, ground_truth, _: write_polygon_labels(directory, ground_truth),
    "voc": write_voc_labels,
    "labelme": write_labelme_labels,
}
TABLE_WRITERS = {
    "t.json": write_coco_labels,
    "t.csv": write_csv_labels,
    "t.xml": write_cvat_labels,
    "t.txt": lambda path, ground_truth, _, prefix: write_keras_labels(path, ground_truth, prefix),
}
# Templates of (image directory, label directory); {} is the group name.
DIRECTORY_TEMPLATES = [
    ("{}", "{}"),
    ("{}/images", "{}/labels"),
    ("images/{}", "labels/{}"),
    ("{}_img", "{}_ann"),
]
GROUPS = [("train", "valid"), ("cam1", "cam2"), ("day", "night", "test")]
DATASET_ROOTS = ["e", "train", "数据 é/images", "x/labels/set 2"]


def write_groups(random, label_format, layout, groups, has_index_file):
    """Write `groups` of images that have identical file names and different boxes.

    Return the boxes keyed by image content, and the data path relative to the dataset root.
    """
    boxes_by_content, labels_by_path = {}, {}
    write_file("d/obj.names", "\n".join(NAMES))
    for group in groups:
        image_directory, label_directory = (part.format(group) for part in layout)
        group_labels = {}
        for name in ("1.png", "2.png", "3.png"):
            x, y = random.randrange(40), random.randrange(30)
            group_labels[name] = labels_by_path[f"{image_directory}/{name}"] = (
                80,
                60,
                [(random.randrange(2), x, y, x + 20, y + 10)],
            )
            path = write_random_image(Path("d", image_directory, name), seed=len(boxes_by_content))
            boxes_by_content[path.read_bytes()] = group_labels[name][2]
        if label_format in SIDECAR_WRITERS:
            SIDECAR_WRITERS[label_format](f"d/{label_directory}", group_labels, NAMES)
        elif not has_index_file:
            TABLE_WRITERS[label_format](
                f"d/{label_directory}/{label_format}", group_labels, NAMES, ""
            )
    prefix = random.choice(["", f"{Path('d').absolute()}/", "C:/work/d/", "data/"])
    if has_index_file and label_format in SIDECAR_WRITERS:
        write_file("d/all.txt", "".join(f"{prefix}{path}\n" for path in labels_by_path))
        return boxes_by_content, "all.txt"
    if has_index_file:
        TABLE_WRITERS[label_format](f"d/{label_format}", labels_by_path, NAMES, prefix)
    return boxes_by_content, random.choice([label_format, ""]) if has_index_file else ""


@settings(seeded_settings, max_examples=300)
@given(st.integers(0, 2**32))
def test_open_dataset_returns_correct_boxes_or_error_after_moves(tmp_path, monkeypatch, seed):
    random = Random(seed)
    monkeypatch.chdir(tempfile.mkdtemp(dir=tmp_path))
    choices = [*SIDECAR_WRITERS, *TABLE_WRITERS], DIRECTORY_TEMPLATES, GROUPS, [False, True]
    boxes_by_content, data_path = write_groups(random, *map(random.choice, choices))
    root = Path(random.choice(DATASET_ROOTS))
    root.parent.mkdir(parents=True, exist_ok=True)
    Path("d").rename(root)
    mutation_count = random.randrange(3)
    for mutation_index in range(mutation_count):
        paths = sorted(
            entry for entry in root.rglob("*") if entry.is_dir() or entry.suffix == ".png"
        )
        path = random.choice(paths or [root])
        if random.random() < 0.5:
            remove_path(path)
        else:
            path.rename(
                path.with_stem(
                    random.choice([f"{path.stem}_old", path.stem.upper(), f"x{mutation_index}"])
                )
            )
    report = check(data=root / data_path)
    assert report.ok or mutation_count, report.problems
    if not report.ok:
        return
    dataset = open_dataset(root / data_path)
    samples = [sample for name in dataset.split_names for sample in dataset.split(name).samples]
    assert len(samples) == len(boxes_by_content) or mutation_count
    for sample in samples:
        rows = np.column_stack([sample.class_id, sample.boxes]).round(6).tolist()
        is_unlabelled = not rows and "no label file" in str(report.problems)
        assert is_unlabelled or rows == [
            list(row) for row in boxes_by_content[sample.image.read_bytes()]
        ]


@pytest.mark.parametrize(
    "sibling_directories", [("old-labels", "old-labels"), ("images", "labels")]
)
def test_open_dataset_ignores_labels_of_sibling_dataset(sibling_directories):
    (
        write_images(sibling_directories[0], SINGLE_IMAGE_LABELS),
        write_yolo_labels(sibling_directories[1], ALTERNATE_LABELS),
    )
    (
        write_images("d", SINGLE_IMAGE_LABELS),
        write_labelme_labels("d", SINGLE_IMAGE_LABELS, TILE_NAMES),
    )
    assert (get_boxes("d"), format_problems("d")) == ({"a.png": SINGLE_IMAGE_BOXES}, "")


def test_open_dataset_excludes_splits_nested_in_train_directory():
    write_two_splits(), write_file("d/data.yaml", "train: .")
    assert list(get_boxes("d")) == ["train/a.png"]
    assert "d/valid: inside the train directory" in format_problems("d")


@pytest.mark.parametrize(
    ("directories", "expected_sizes"),
    [
        (["training_data/train", "training_data/test"], {"train": 1, "test": 1}),
        (["train/car", "valid/car", "valid/train"], {"train": 1, "valid": 2}),
        (["beaker", "test_tube"], {"all": 2}),
        (["cats", "cats_test"], {"train": 1, "test": 1}),
    ],
)
def test_open_dataset_infers_splits_from_directory_names(directories, expected_sizes):
    for directory in directories:
        (
            write_images(f"d/{directory}", SINGLE_IMAGE_LABELS),
            write_yolo_labels(f"d/{directory}", SINGLE_IMAGE_LABELS),
        )
    assert get_split_sizes("d") == expected_sizes


def test_open_dataset_assigns_nonstandard_voc_image_sets_to_train():
    build_dataset("voc sets"), Path("d/ImageSets/Main/train.txt").unlink()
    write_file("d/ImageSets/Main/day.txt", "a.b"), write_file("d/ImageSets/Main/night.txt", "图 2")
    assert get_split_sizes("d") == {
        "train": 2
    } and "empty.jpg: this image is labelled" in format_problems("d")


def test_open_dataset_does_not_resolve_stale_yaml_to_unrelated_dataset():
    (
        write_images("d/cars/images/train", SINGLE_IMAGE_LABELS),
        write_yolo_labels("d/cars/labels/train", SINGLE_IMAGE_LABELS),
    )
    data_path = write_file("d/pets.yaml", "path: /mnt/usb/pets\ntrain: images/train")
    assert "/mnt/usb/pets/images/train was not found" in format_problems(data_path)
    Path("d/cars").rename("d/pets")
    assert get_split_sizes(data_path) == {"train": 1}


def test_open_dataset_ignores_unrelated_json_and_unconverted_labels():
    (
        write_images("d/images", SINGLE_IMAGE_LABELS),
        write_yolo_labels("d/labels", SINGLE_IMAGE_LABELS),
        write_file("d/annotations/a.txt", "24,16,48,32,1,4,0,0"),
    )
    write_file("d/manifest.json", '{"images": ["a.png"]}')
    assert get_boxes("d") == {"images/a.png": [(0, 24, 16, 72, 48)]}
    assert "error" not in format_problems("d") and "manifest.json" in format_problems("d")


def test_open_dataset_accepts_distinct_valid_images_in_train_directory():
    valid_labels = {"b.png": ALTERNATE_LABELS["a.png"]}
    (
        write_images("d/train_images", SINGLE_IMAGE_LABELS | valid_labels),
        write_coco_labels("d/train.json", SINGLE_IMAGE_LABELS, TILE_NAMES),
        write_coco_labels("d/val.json", valid_labels, TILE_NAMES),
    )
    assert "add --images d/train_images" in format_problems("d")
    assert open_dataset("d", images="d/train_images").split_names == ["train", "valid"]
    # Different boxes for a train image imply that the valid split's images are missing.
    write_coco_labels("d/val.json", ALTERNATE_LABELS, TILE_NAMES)
    assert "has different boxes for the same image" in format_problems("d", images="d/train_images")


def test_open_dataset_prefers_custom_names_to_coco_names():
    (
        write_images("d/obj", SINGLE_IMAGE_LABELS),
        write_yolo_labels("d/obj", SINGLE_IMAGE_LABELS),
        write_file("d/coco.names", "person"),
    )
    assert open_dataset("d", ["cat"]).names == ("cat",)
    write_file("d/obj/classes.txt", "tile")
    assert open_dataset("d").names == TILE_NAMES
