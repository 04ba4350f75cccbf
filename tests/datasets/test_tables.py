"""Tables and class lists that resemble each other, and files that only resemble labels."""

from pathlib import Path

import pytest
from builders import write_random_image
from dataset_builders import get_boxes, get_split_sizes, write_file, write_voc_labels

from darknet_py import DarknetError, open_dataset

HEADER = "filename,class,xmin,ymin,xmax,ymax\n"
CENTRED_LABEL = "0 0.5 0.5 0.2 0.2"


def write_data(image_names, files):
    for seed, name in enumerate(image_names.split()):
        write_random_image(Path("d", name), 200, 100, seed)
    for name, text in files.items():
        write_file(f"d/{name}", text)


def test_images_option_does_not_match_label_to_same_name_in_other_directory():
    rows = "val/1.png,dog,1,1,20,20\nval/2.png,dog,1,1,20,20\ntrain/2.png,cat,5,5,50,50"
    write_data("i/train/1.png i/train/2.png i/val/2.png", {"l/boxes.csv": HEADER + rows})
    paths = open_dataset("d/l/boxes.csv", images="d/i").iterate_image_paths()
    assert [path.name for path in paths] == ["2.png", "2.png"]


def test_format_option_does_not_overrule_header():
    files = {"train.csv": "a.png,cat,10,10,50,40", "val.csv": HEADER + "b.png,cat,10,10,50,40"}
    write_data("a.png b.png", files)
    assert get_boxes("d", format="csv-xywh") == {
        "a.png": [("cat", 10, 10, 60, 50)],
        "b.png": [("cat", 10, 10, 50, 40)],
    }


def test_open_dataset_takes_splits_from_second_format():
    row = ".png,cat,10,10,50,50"
    write_data("a.png b.png", {"train.csv": f"{HEADER}a{row}", "test.csv": f"{HEADER}b{row}"})
    labels = (200, 100, [(0, 10, 10, 50, 50)])
    write_voc_labels("d", {"a.png": labels, "b.png": labels}, ["cat"])
    assert get_split_sizes("d") == {"train": 1, "test": 1}


@pytest.mark.parametrize(
    "text",
    [
        "name,xmin,ymin,xmax,ymax\na.png,170,60,190,90",
        "a.png,170,60,190,90,0.91",
        "file,bbox\na.png,\"[{'ymin': 60, 'xmin': 170, 'ymax': 90, 'xmax': 190}]\"",
    ],
)
def test_open_dataset_reads_table_without_classes_as_one_class(text):
    write_data("a.png", {"boxes.csv": text})
    assert get_boxes("d") == {"a.png": [("object", 170, 60, 190, 90)]}


def test_format_option_accepts_unknown_heading_in_table_of_one_class():
    write_data("a.png", {"boxes.csv": 'file,bbox,source\na.png,"[100,50,30,30]",farm'})
    with pytest.raises(DarknetError, match=r"(?s)one of: source.*--format csv-xywh"):
        open_dataset("d")
    assert get_boxes("d", format="csv-xywh") == {"a.png": [("object", 100, 50, 130, 80)]}


@pytest.mark.parametrize(
    "text",
    [
        "file,lat,lon,alt,heading\nb.png,48.1,11.5,120,90",
        "image,label,xmin,ymin,xmax,ymax,score\nb.png,cat,70,30,125,66,0.3",
    ],
)
def test_open_dataset_warns_of_table_that_has_no_labels(text):
    write_data("a.png b.png", {"a.txt": CENTRED_LABEL, "classes.txt": "cat", "other.csv": text})
    assert get_boxes("d") == {"a.png": [("cat", 80, 40, 120, 60)], "b.png": []}
    assert any("other.csv" in problem.where for problem in open_dataset("d").problems)


def test_open_dataset_names_classifier_for_one_hot_table():
    write_data("a.png b.png", {"t.csv": "filename,p,q,r,s\na.png,0,1,0,0\nb.png,0,0,0,1"})
    with pytest.raises(DarknetError, match="pass a classifier"):
        open_dataset("d")


def test_one_overhanging_box_does_not_decide_reading():
    write_data("a.png", {"t.csv": "file,class,x,y,w,h\na.png,c,100,50,40,30\na.png,c,170,60,40,30"})
    with pytest.raises(DarknetError, match=r"csv-xywh.*csv-cxcywh"):
        open_dataset("d")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("map.pbtxt", "item { id: 1 name: \"men's hat\" }\ritem { id: 2 name: 'dog' }"),
        ("map.pbtxt", "item { id: 1 name: \"men's hat\" }\nitem { id: 3 name: 'dog' }"),
        ("classes.csv", "name;id;\nmen's hat;1.0;\ndog;2.0;"),
        ("labels.txt", "__ignore__\n_background_\nmen's hat\ndog"),
    ],
)
def test_open_dataset_names_table_ids_from_tool_list(name, text):
    write_data("a.png", {"boxes.csv": HEADER + "a.png,1,10,10,50,50", name: text})
    assert get_boxes("d") == {"a.png": [("men's hat", 10, 10, 50, 50)]}


def test_open_dataset_rejects_yolo_ids_that_could_count_from_0_or_1():
    write_data("a.png", {"a.txt": "1 .5 .5 .2 .2", "labels.txt": "1 cat\n2 dog"})
    with pytest.raises(DarknetError, match="counts classes from 1"):
        open_dataset("d")


def test_names_option_takes_precedence_over_unrelated_tool_list():
    write_data("a.png", {"a.txt": CENTRED_LABEL, "labels.txt": "person\nbicycle"})
    assert open_dataset("d", ["cat", "dog"]).names == ("cat", "dog")


def test_rename_corrects_class_that_list_lacks():
    write_data("a.png", {"t.csv": HEADER + "a.png,kat,10,10,50,50", "classes.txt": "cat\ndog"})
    assert get_boxes("d", rename={"kat": "cat"}) == {"a.png": [("cat", 10, 10, 50, 50)]}


def test_rename_between_ids_keeps_data_without_names():
    write_data("a.png", {"a.txt": "0 .5 .5 .2 .2\n2 .2 .2 .1 .1"})
    dataset = open_dataset("d", rename={"2": "1"})
    assert (dataset.names, dataset.class_count) == (None, 2)
    assert dataset.split("all").samples[0].class_id.tolist() == [0, 1]


def test_valid_option_removes_its_images_from_training_split():
    write_data("a.png kept/b.png", {"a.txt": CENTRED_LABEL, "kept/b.txt": CENTRED_LABEL})
    dataset = open_dataset("d", valid="d/kept")
    assert [sample.image.name for sample in dataset.split("all").samples] == ["a.png"]
