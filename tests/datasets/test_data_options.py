"""--images, --format, --valid and --rename, and the refusals that name them."""

import json
from pathlib import Path

import pytest
from builders import write_random_image
from dataset_builders import (
    ALTERNATE_BOXES,
    ALTERNATE_LABELS,
    SINGLE_IMAGE_BOXES,
    SINGLE_IMAGE_LABELS,
    TILE_NAMES,
    format_problems,
    get_boxes,
    get_split_sizes,
    replace_in_file,
    write_coco_labels,
    write_csv_labels,
    write_file,
    write_images,
    write_labelme_labels,
    write_voc_labels,
    write_yolo_labels,
)

from darknet_py import DarknetError, check, evaluate, fit_anchors, open_dataset, open_model
from darknet_py.datasets.holdout import create_holdout

WRITERS = {
    "yolo": lambda directory, labels, names: (
        write_yolo_labels(directory, labels),
        write_file(f"{directory}/classes.txt", "\n".join(names)),
    ),
    "voc": write_voc_labels,
    "labelme": write_labelme_labels,
    "coco": lambda directory, *arguments: write_coco_labels(f"{directory}/t.json", *arguments),
    "csv": lambda directory, *arguments: write_csv_labels(f"{directory}/t.csv", *arguments),
}


def write_dataset(directory, names, seeds, label_format="voc", image_directory=None):
    """Write an image for each of `seeds`, with one box of each class."""
    rows = [(class_id, 8 * class_id, 8, 8 * class_id + 24, 40) for class_id in range(len(names))]
    for seed in seeds:
        write_random_image(Path(image_directory or directory, f"{seed}.png"), 96, 64, seed)
    WRITERS[label_format](directory, {f"{seed}.png": (96, 64, rows) for seed in seeds}, names)


@pytest.mark.parametrize("label_format", WRITERS)
def test_open_dataset_finds_images_in_subdirectories_of_images_option(label_format):
    write_images("d/photos/2024/may", SINGLE_IMAGE_LABELS)
    write_random_image(Path("d/photos/2024/may/other.png"))
    WRITERS[label_format]("project/work/marked", SINGLE_IMAGE_LABELS, TILE_NAMES)
    assert "--images" in format_problems("project/work/marked")
    assert get_boxes("project/work/marked", images="d/photos") == {
        "photos/2024/may/a.png": SINGLE_IMAGE_BOXES
    }
    write_images("d/photos/2024/june", SINGLE_IMAGE_LABELS)
    assert "matches both" in format_problems("project/work/marked", images="d/photos")


def test_open_dataset_pairs_equal_image_names_by_split_directory():
    for split, labels in (("train", SINGLE_IMAGE_LABELS), ("val", ALTERNATE_LABELS)):
        write_images(f"d/{split}", labels), write_voc_labels(f"e/{split}", labels, TILE_NAMES)
    expected = {"train/a.png": SINGLE_IMAGE_BOXES, "val/a.png": ALTERNATE_BOXES}
    assert get_boxes("e", images="d") == expected


@pytest.mark.parametrize("other_format", ["voc", "labelme", "coco", "csv"])
def test_check_requires_format_option_only_if_formats_disagree(other_format):
    write_images("d", SINGLE_IMAGE_LABELS)
    WRITERS["yolo"]("d", SINGLE_IMAGE_LABELS, TILE_NAMES)
    WRITERS[other_format]("d", SINGLE_IMAGE_LABELS, TILE_NAMES)
    assert format_problems("d") == ""
    for labels, names in ((SINGLE_IMAGE_LABELS, ["nut"]), (ALTERNATE_LABELS, TILE_NAMES)):
        WRITERS[other_format]("d", labels, names)
        assert not check(data="d").ok
        assert f"--format yolo or --format {other_format}" in format_problems("d")
    assert get_boxes("d", format="yolo") == {"a.png": SINGLE_IMAGE_BOXES}
    assert get_boxes("d", format=other_format) == {"a.png": ALTERNATE_BOXES}


@pytest.mark.parametrize("formats", [("yolo", "voc"), ("voc", "yolo"), ("coco", "labelme")])
def test_open_dataset_reads_stray_label_file_of_another_format(formats):
    (
        write_dataset("d", ["tile"], range(3), formats[0]),
        write_dataset("d", ["tile"], [3], formats[1]),
    )
    assert check(data="d").parts["all"]["boxes"] == {"tile": 4} and format_problems("d") == ""


def test_open_dataset_takes_valid_split_of_another_format_and_class_order():
    write_dataset("d", ["nut", "bolt"], range(3), "yolo")
    write_dataset("e", ["bolt"], [3, 4], "coco")
    holdout = create_holdout(open_dataset("d", valid="e/t.json"))
    assert (len(holdout.train.samples), holdout.valid.names) == (3, ("nut", "bolt"))
    assert [sample.class_id.tolist() for sample in holdout.valid.samples] == [[1], [1]]


def test_open_dataset_renames_merges_swaps_and_drops_classes():
    write_dataset("d", ["a", "b", "c", "d", "e"], [0])
    dataset = open_dataset("d", rename={"a": "b", "b": "a", "c": "", "e": "d"})
    assert dataset.names == ("b", "a", "d")
    assert dataset.split("all").samples[0].class_id.tolist() == [0, 1, 2, 2]
    assert len(fit_anchors("d", 1, rename={"c": ""}).shapes) == 4
    with pytest.raises(DarknetError, match="the data has no class x"):
        open_dataset("d", rename={"x": "y"})


def test_train_command_records_options_for_resume_and_eval(run_cli, small_cfg):
    write_dataset("d", ["cat", "kitten", "dog", "blur"], range(4), image_directory="photos")
    write_dataset("e", ["kitten"], [4, 5], "csv", "photos")
    write_yolo_labels("d", {"0.png": ALTERNATE_LABELS["a.png"]})
    options = "--images photos --format voc --valid e/t.csv --rename kitten=cat --rename blur="
    result = run_cli("train", small_cfg, "d", "--epochs", 1, "--out", "r", *options.split())
    assert "on 4 images, validating on 2" in result.err and open_model("r").names == ("cat", "dog")
    assert json.loads(Path("r/run.json").read_text())["format"] == 3
    assert "on 4 images, validating on 2" in run_cli("train", "r", "--resume").err
    for data in ("d", "e/t.csv"):
        assert json.loads(run_cli("eval", "r", data, "--json").out)["images"] == 2
    write_dataset("other", ["kitten", "dog"], [6])
    assert evaluate("r", "other").names == ("dog", "cat")


def test_train_command_renames_classes_that_names_option_gives(run_cli, small_cfg):
    write_dataset("d", ["a", "b"], range(3), "yolo"), Path("d/classes.txt").rename("n.txt")
    arguments = "--names", "n.txt", "--rename", "a=b", "--epochs", 1, "--out", "r"
    assert run_cli("train", small_cfg, "d", *arguments).status == 0
    assert open_model("r").names == ("b",) and run_cli("train", "r", "--resume").status == 0


def test_train_command_names_classes_that_names_option_lacks(run_cli, small_cfg):
    write_dataset("d", ["a", "b", "c"], range(3))
    result = run_cli("train", small_cfg, "d", "--names", write_file("n.txt", "a"), "--epochs", 1)
    assert "the model has no class b, c" in result.err and "--rename" in result.err


def test_resume_warns_about_images_added_since_run_began(run_cli, small_cfg):
    write_dataset("d", ["a"], range(3))
    run_cli("train", small_cfg, "d", "--epochs", 1, "--out", "r")
    assert "added after" not in run_cli("train", "r", "--resume").err
    write_dataset("d", ["a"], [7, 8])
    assert "2 images are not used, because they were added" in run_cli("train", "r", "--resume").err


def test_open_dataset_follows_labelme_image_path():
    write_images("d/photos/monday", SINGLE_IMAGE_LABELS)
    shape = {"label": "tile", "points": [[24, 16], [72, 48]], "shape_type": "rectangle"}
    document = {"shapes": [shape], "imagePath": "..\\photos\\monday\\a.png"}
    write_file("d/marked/b.json", json.dumps(document))
    assert get_boxes("d") == {"photos/monday/a.png": SINGLE_IMAGE_BOXES}
    write_random_image(Path("d/marked/b.png"), 96, 64, seed=9)
    assert "says that it labels d/photos/monday/a.png" in format_problems("d")


def test_open_dataset_finds_images_next_to_directory_of_table():
    write_images("d/images", SINGLE_IMAGE_LABELS)
    table_path = write_csv_labels("d/data/boxes.csv", SINGLE_IMAGE_LABELS, TILE_NAMES)
    assert get_split_sizes(table_path) == {"all": 1}


def test_check_reports_no_unused_images_for_absolute_yaml_path():
    write_dataset("d/train", ["a"], [0], "yolo"), write_dataset("d/valid", ["a"], [1], "yolo")
    write_file("d/data.yaml", f"path: {Path('d').absolute()}\ntrain: train\nval: valid")
    assert format_problems("d") == ""


def test_check_rejects_yaml_with_exponential_aliases():
    write_dataset("d", ["a"], [0], "yolo")
    rows = [f"a{level}: &a{level} [{f'*a{level - 1},' * 10}]" for level in range(1, 6)]
    write_file("d/data.yaml", "\n".join(["a0: &a0 x", *rows, "train: .", "path: *a5"]))
    assert "aliases" in format_problems("d") and len(format_problems("d")) < 500


def test_check_and_train_warn_about_boxes_that_vanish_at_input_size(run_cli, small_cfg):
    write_random_image(Path("d/a.png"), 960, 640), write_file("d/a.txt", "0 .5 .5 .03 .03")
    for command in ("check", "train"):
        result = run_cli(command, small_cfg, "d")
        assert "too small to detect: about 2 pixels" in result.out + result.err
    replace_in_file("d/a.txt", ".03 .03", ".1 .1")
    assert "too small" not in run_cli("check", small_cfg, "d").out


@pytest.mark.parametrize(
    ("file_name", "text"),
    [
        ("notes.json", '{"categories": [{"id": 1, "name": "nut"}, {"id": 0, "name": "tile"}]}'),
        ("label_map.pbtxt", "item {\n id: 1\n name: 'tile'\n}\nitem {\n name: 'nut'\n id: 2\n}"),
        ("classes.csv", "name,id\nnut,1\ntile,0"),
        ("labels.txt", "__ignore__\n_background_\ntile\nnut"),
        ("class_list.txt", "tile\nnut"),
        ("labelmap.txt", "0 tile\n1 nut"),
    ],
)
def test_open_dataset_reads_class_names_of_labelling_tool(file_name, text):
    (
        write_images("d/images", SINGLE_IMAGE_LABELS),
        write_yolo_labels("d/labels", SINGLE_IMAGE_LABELS),
    )
    write_file(f"d/{file_name}", text)
    assert open_dataset("d").names == ("tile", "nut")


@pytest.mark.parametrize(
    "text",
    [
        "filename, cat, dog\n0.png, 1, 0\n1.png, 0, 1",  # Roboflow
        "annotator,choice,id,image\n1,cat,7,/data/local-files/?d=images/0.png\n1,dog,8,images/1.png",
        "id,breed\n0,cat\n1,dog",  # Kaggle
        "0.png;cat\n1.png;dog",
    ],
)
def test_open_dataset_reads_classifier_labels_from_table(text):
    for seed in range(2):
        write_random_image(Path(f"d/images/{seed}.png"), seed=seed)
    write_file("d/labels.csv", text)
    split = open_dataset("d", for_classifier=True).split("all")
    actual = {sample.image.name: split.names[sample.class_id[0]] for sample in split.samples}
    assert actual == {"0.png": "cat", "1.png": "dog"}


def test_open_dataset_rejects_class_table_that_disagrees_with_directories():
    for seed in range(4):
        write_random_image(Path(f"d/batch{seed // 2}/{seed}.png"), seed=seed)
    write_file("d/labels.csv", "".join(f"batch{i // 2}/{i}.png,{'ab'[i % 2]}\n" for i in range(4)))
    with pytest.raises(DarknetError, match="--format csv or --format directories"):
        open_dataset("d", for_classifier=True)
    assert open_dataset("d", for_classifier=True, format="csv").names == ("a", "b")
