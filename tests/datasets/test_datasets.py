import shutil
from pathlib import Path

import numpy as np
import pytest
from builders import seeded_settings, write_random_image
from dataset_builders import (
    GROUND_TRUTH,
    LAYOUTS,
    NAMES,
    assert_dataset_equals,
    build_dataset,
    format_problems,
    get_split_sizes,
    replace_in_file,
    write_coco_labels,
    write_file,
    write_images,
    write_yolo_labels,
)
from hypothesis import given
from hypothesis import strategies as st

from darknet_py import DarknetError, check, open_dataset
from darknet_py.datasets.samples import BoxType
from darknet_py.models.names import read_names

TEXT_ENCODERS = {
    "clean": lambda text: text.encode(),
    "windows": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "extra whitespace": lambda text: ("\n" + text.replace("\n", "  \n\n")).rstrip().encode(),
}


@pytest.mark.parametrize("text_encoding", TEXT_ENCODERS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_open_dataset_reads_same_boxes_in_every_layout_and_encoding(layout, text_encoding):
    data_path = build_dataset(layout)
    for path in Path("d").rglob("*.*"):
        if path.name not in GROUND_TRUTH:
            path.write_bytes(TEXT_ENCODERS[text_encoding](path.read_text("utf-8")))
    assert_dataset_equals(data_path)


@pytest.mark.parametrize("layout", ["flat", "data", "split subdirectories", "voc", "coco"])
def test_open_dataset_reads_same_bccd_boxes_in_every_layout(shared_directory, layout):
    bccd = open_dataset(shared_directory / "bccd")
    ground_truth = {
        sample.image.name: (
            sample.width,
            sample.height,
            np.column_stack([sample.class_id, sample.boxes]).astype(int).tolist(),
        )
        for sample in bccd.split("test").samples
    }
    assert (len(ground_truth), sum(len(entry[2]) for entry in ground_truth.values())) == (72, 945)
    assert_dataset_equals(build_dataset(layout, ground_truth, bccd.names), ground_truth, bccd.names)


def test_check_and_open_dataset_read_bccd_and_roboflow_datasets(shared_directory):
    (problem,) = check(data=shared_directory / "bccd").problems
    locations = sorted(Path(location).name for location in (problem.where, *problem.repeats))
    assert locations == ["BloodImage_00338.xml:158", "BloodImage_00343.xml:50"]
    mushrooms = open_dataset(shared_directory / "roboflow-mushrooms")
    assert (mushrooms.names, len(mushrooms.split("train").samples)) == (("CoW", "chanterelle"), 49)


@pytest.mark.parametrize(
    "row",
    [
        "1.0\t0.1\t0.1\t0.2\t0.2",
        "1 1e-1 1E-01 .2 +0.2",
        "1 0.1 0.1 0.2 0.2 0.93",
        "1 0,1 0,1 0,2 0,2",
        "1;0,1;0,1;0,2;0,2",
        "1,0.1,0.1,0.2,0.2",
        "1, 0.1, 0.1, 0.2, 0.2",
        "# r\udce9sum\udce9\n1 0.1 0.1 0.2 0.2 # by hand",
    ],
)
def test_open_dataset_accepts_yolo_row_syntax_variants(row):
    data_path = build_dataset("flat")
    Path("d/图 2.txt").unlink()
    Path("d/图 2.TXT").write_bytes(row.encode("utf-8", "surrogateescape"))
    assert_dataset_equals(data_path)


def test_check_command_reports_all_problems_in_single_pass(run_cli, small_cfg):
    build_dataset("split subdirectories")
    rows = [
        "0 40 30 10 10",
        "2 .5 .5 .1 .1",
        "0 .5 .5 0 .1",
        *["0 .5 .5 .1 .1"] * 2,
        "cat .5 .5 .1 .1",
    ]
    write_file(
        "d/labels/train/empty.txt",
        "\n".join([*rows, "0 .1 .1 .2", "0 1.3 .5 .1 .1", "0 1 .5 .4 .1"]),
    )
    write_file("d/images/train/bad.jpg", "x")
    write_random_image(Path("d/images/train/bare.jpg"), seed=9)
    for subdirectory, name in (("images", "a.b.jpg"), ("labels", "a.b.txt")):
        Path(f"d/{subdirectory}/val").mkdir()
        shutil.copy(f"d/{subdirectory}/train/{name}", f"d/{subdirectory}/val")
    replace_in_file("d/data.yaml", "../train/images", "images/train\nval: images/val")
    small_cfg.write_text(small_cfg.read_text().replace("filters=16\nsize=1", "filters=255\nsize=1"))
    result = run_cli("check", small_cfg, "d", "--out", "o")
    assert result.status == 1 and Path("o/samples.jpg").is_file()
    for expected_message in (
        *(
            "empty.txt:1: expected fractions, got pixels",
            "empty.txt:2: class 2",
            "empty.txt:3: the box has no area",
        ),
        *(
            "empty.txt:5: the same box",
            "empty.txt:6: expected numbers",
            "empty.txt:7: expected 5",
        ),
        *(
            "empty.txt:8: the box is outside",
            "empty.txt:9: the box exceeds the image bounds",
            "bad.jpg: invalid or unsupported image file",
        ),
        "bare.jpg: the image has no label file",
        "all its validation images are trained on",
        "no class cat, 狗 é",
        "small.cfg:41: layer 5 outputs 255",
        "small.cfg:60: layer 10 outputs 255",
    ):
        assert expected_message in result.out
    assert "empty.txt:1" in run_cli("train", "yolov3-tiny", "d", "--scratch").err


def test_open_dataset_rejects_missing_labels_and_ambiguous_paths():
    write_images("d/x", GROUND_TRUTH)
    with pytest.raises(DarknetError, match="no labels were found for its 3 images"):
        open_dataset("d")
    write_images("d/y", GROUND_TRUTH)
    (problem,) = check(data=write_file("d/list.txt", "/content/gone/a.b.jpg\n")).problems
    assert problem.fatal and f"{Path('d/x')} and {Path('d/y')}" in problem.message
    assert Path(problem.where) == Path("d/list.txt")


def test_open_dataset_reads_difficult_and_crowd_flags():
    build_dataset("voc")
    replace_in_file("d/a.b.xml", "<bndbox>", "<difficult>1</difficult><bndbox>")
    assert open_dataset("d").split("all").samples[0].box_type.tolist() == [
        BoxType.DIFFICULT,
        BoxType.OBJECT,
    ]
    replace_in_file(
        write_coco_labels("d/c.json", GROUND_TRUTH, NAMES), '"bbox"', '"iscrowd": 1, "bbox"'
    )
    dataset = open_dataset("d/c.json")
    assert dataset.layout.category_ids == [3, 7]
    assert dataset.split("all").samples[0].get_objects()[1].tolist() == [1]


@pytest.mark.parametrize(
    ("old_text", "new_text", "expected_pattern"),
    [
        (
            "80</width><height>60",
            "60</width><height>80",
            "declares the size 60x80, but a.b.jpg is 80x60; skipped\nhint: .*EXIF",
        ),
        ("80</width><height>60", "160</width><height>120", "scaled to it"),
        ("<xmin>8", "<xmin>x", "a.b.xml:2: expected a number for <xmin>"),
        ("cat", "R&D", "a.b.xml:2: invalid XML"),
        (
            "<annotation>",
            '<!DOCTYPE a [<!ENTITY a "aa"><!ENTITY b "&a;&a;">]><annotation>&b;',
            "entities",
        ),
    ],
)
def test_check_reports_invalid_voc_xml(old_text, new_text, expected_pattern):
    build_dataset("voc")
    replace_in_file("d/a.b.xml", old_text, new_text)
    with pytest.raises(DarknetError, match=expected_pattern):
        raise DarknetError("", "\n".join(map(str, check(data="d").problems)))


def test_open_dataset_decodes_xml_with_declared_encoding():
    build_dataset("voc", names=("cat", "狗"))
    for path in Path("d").glob("*.xml"):
        path.write_bytes(
            ('<?xml version="1.0" encoding="GBK"?>' + path.read_text("utf-8")).encode("gbk")
        )
    assert_dataset_equals("d", names=("cat", "狗"))


@pytest.mark.parametrize(
    ("layout", "file_name"),
    [
        *(
            ("data", "obj.data"),
            ("data", "pictures.txt"),
            ("flat", "a.b.txt"),
            ("voc", "a.b.xml"),
        ),
        *(("labelme", "images/a.b.json"), ("csv", "boxes.csv")),
        *(("keras", "all.txt"), ("cvat", "annotations.xml")),
        *(("coco", "annotations/instances_train2017.json"), ("yaml", "data.yaml")),
    ],
)
def test_check_returns_report_for_corrupt_files(layout, file_name):
    data_path, path = build_dataset(layout), Path("d", file_name)
    original_bytes = path.read_bytes()
    edge_case_bytes = st.sampled_from(
        [b"nan", b"1e999", b"-1", b"null", b"[]", b"\0", b"9" * 400, b"\xff\xfe", b""]
    )

    @seeded_settings
    @given(
        st.integers(0, len(original_bytes)),
        st.integers(0, 9),
        edge_case_bytes | st.binary(max_size=5),
    )
    def check_corrupt_file(start, length, replacement):
        path.write_bytes(original_bytes[:start] + replacement + original_bytes[start + length :])
        report = check(data=data_path)
        assert report.summary or not report.ok

    check_corrupt_file()


@pytest.mark.parametrize(
    "path_entry", ["/content/d/train/images", "d/train/images", "[train/images]", r"train\images"]
)
def test_open_dataset_resolves_yaml_path_variants(path_entry):
    build_dataset("yaml").unlink()
    write_file("d/pets.yaml", f"train: {path_entry}\nnames:\n  0: cat\n  1: 狗 é\n")
    assert_dataset_equals("d")


def test_check_reports_unused_files_outside_split_directories():
    for directory in ("d/train_images", "d/val_images", "d/batch2"):
        write_images(directory, GROUND_TRUTH), write_yolo_labels(directory, GROUND_TRUTH)
    write_file("d/batch2/gone.txt", ""), write_file("d/batch2/phone.heic", "x")
    assert get_split_sizes("d") == {"train": 3, "valid": 3}
    messages = "\n".join(map(str, check(data="d").problems))
    assert all(
        expected in messages for expected in ("is not used (4 times", "gone.txt", "phone.heic")
    )


def test_open_dataset_does_not_resolve_missing_image_across_splits():
    for split in ("train", "val"):
        write_images(f"d/{split}", GROUND_TRUTH), write_yolo_labels(f"d/{split}", GROUND_TRUTH)
    write_coco_labels("d/annotations/instances_val.json", GROUND_TRUTH, NAMES)
    Path("d/val/a.b.jpg").unlink()
    list_path = write_file("d/l.txt", "".join(f"val/{name}\n" for name in GROUND_TRUTH))
    assert (
        get_split_sizes(list_path)
        == get_split_sizes("d/annotations/instances_val.json")
        == {"all": 2}
    )


def test_open_dataset_prefers_voc_splits_to_txt_labels_and_custom_names_to_coco_names():
    build_dataset("voc sets"), write_yolo_labels("d/labels", GROUND_TRUTH)
    write_file("d/coco.names", "person\n"), write_file("d/obj.names", "\n".join(NAMES))
    assert open_dataset("d").names == NAMES
    assert get_split_sizes("d") == {"train": 3}
    assert format_problems("d") == ""


def test_open_dataset_merges_coco_categories_across_splits():
    valid_labels = {"a.jpg": (80, 60, [(0, 1, 1, 9, 9)])}
    (
        write_images("d/train", GROUND_TRUTH),
        write_images("d/validation", valid_labels),
        write_file("d/notes.xml", "<notes/>"),
    )
    (
        write_coco_labels("d/train/labels.json", GROUND_TRUTH, NAMES),
        write_coco_labels("d/validation/labels.json", valid_labels, NAMES[:1]),
    )
    assert_dataset_equals("d")
    assert get_split_sizes("d") == {"train": 3, "valid": 1}


def test_check_reports_mixed_formats_and_class_name_spellings(small_cfg):
    build_dataset("voc", names=("circle", "Circle"))
    assert "spellings of the same class" in str(check(small_cfg, "d").problems)
    Path("d/empty.xml").unlink(), write_file("d/empty.txt", "0 .5 .5 .1 .1")
    assert "--format voc or --format yolo" in str(check(data="d").problems)


def test_check_command_does_not_overwrite_input_list(run_cli, shapes_data):
    original_text = write_file(
        "train.txt", "".join(f"{image_path}\n" for image_path in shapes_data.glob("train/*.jpg"))
    ).read_text()
    assert run_cli("check", "train.txt", "--out", ".").status == 0
    assert Path("train.txt").read_text() == original_text


@pytest.mark.parametrize(
    ("text", "expected_pattern"),
    [("names:\n\t0: cat", r"d\.yaml:2: invalid YAML"), ("names:\n  0:", "is empty")],
)
def test_read_names_rejects_invalid_yaml(text, expected_pattern):
    Path("d.yaml").write_text(text)
    with pytest.raises(DarknetError, match=expected_pattern):
        read_names("d.yaml")
