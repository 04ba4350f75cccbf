import json
import math
from pathlib import Path

import pytest
from builders import write_random_image
from dataset_builders import (
    ALTERNATE_BOXES,
    SINGLE_IMAGE_BOXES,
    SINGLE_IMAGE_LABELS,
    build_dataset,
    format_problems,
    get_boxes,
    get_split_sizes,
    write_coco_labels,
    write_csv_labels,
    write_file,
    write_images,
)

from darknet_py import check, open_dataset


def read_yolo_row(row, extra_yaml=""):
    write_images("d/train", SINGLE_IMAGE_LABELS), write_file("d/train/a.txt", row)
    write_file("d/data.yaml", f"train: train\nnames: [tile]\n{extra_yaml}")
    return get_boxes("d")["train/a.png"]


@pytest.mark.parametrize(
    ("row", "extra_yaml"),
    [
        ("0 .25 .5 .5 .25 .75 .5 .5 .75", ""),  # the 4 corners of a rotated box
        ("0 .25 .25 .75 .25 .75 .75 .5 .7 .25 .75", ""),
        ("0 .5 .5 .5 .5 .3 .3 2 0 0 0", ""),  # keypoints with visibility flags
        ("0 .5 .5 .5 .5 .3 .3 .6 .6", "kpt_shape: [2, 2]"),
    ],
)
def test_open_dataset_reads_boxes_from_polygon_and_keypoint_rows(row, extra_yaml):
    assert read_yolo_row(row, extra_yaml) == SINGLE_IMAGE_BOXES


def test_open_dataset_rejects_yolo_row_with_ambiguous_sixth_value():
    assert read_yolo_row("0 .5 .5 .5 .5 30") == []
    assert "error: d/train/a.txt:1: the sixth number" in format_problems("d")


def test_open_dataset_converts_rotated_xml_boxes_to_bounding_boxes():
    write_images("d", SINGLE_IMAGE_LABELS)
    rotated_box_xml = f"<cx>48</cx><cy>32</cy><w>32</w><h>48</h><angle>{math.pi / 2}</angle>"
    write_file(
        "d/a.xml",
        f"<annotation><object><name>tile</name><robndbox>{rotated_box_xml}</robndbox></object></annotation>",
    )
    assert get_boxes("d") == {"a.png": SINGLE_IMAGE_BOXES}
    cvat_box_xml = '<box label="tile" xtl="32" ytl="8" xbr="64" ybr="56" rotation="90"/>'
    assert get_boxes(
        write_file(
            "d/cvat.xml", f'<annotations><image name="a.png">{cvat_box_xml}</image></annotations>'
        )
    ) == {"a.png": SINGLE_IMAGE_BOXES}


def test_open_dataset_converts_labelme_shapes_to_boxes():
    write_images("d", SINGLE_IMAGE_LABELS)
    shapes = [
        {"label": "tile", "points": [[24, 16], [30, 16], [30, 20]], "group_id": 1},
        {"label": "tile", "points": [[72, 48], [60, 48], [60, 40]], "group_id": 1},
        {"label": "tile", "points": [[7, 7], [10, 11]], "shape_type": "circle"},
        {"label": "tile", "points": [[5, 5]], "shape_type": "point"},
    ]
    write_file("d/a.json", json.dumps({"shapes": shapes}))
    assert get_boxes("d") == {"a.png": SINGLE_IMAGE_BOXES + ALTERNATE_BOXES}
    assert "a.json: shape 4: a point has no box" in format_problems("d")


@pytest.mark.parametrize(
    "text",
    [
        "Export of 3 May\n\nImage;Label;X1;Y1;X2;Y2\na.png;tile;24,0;16;72;48",
        "label_name,bbox_x,bbox_y,bbox_width,bbox_height,image_name\ntile,24,16,48,32,a.png",
        "file,class,x_center,y_center,xmax,ymax\na.png,tile,48,32,72,48",
        "ImageID,LabelName,XMin,XMax,YMin,YMax\na,tile,.25,.75,.25,.75",
        'file\tclass\tx_center\ty_center\twidth\theight\n"a.png"\ttile\t48\t32\t48\t32',
    ],
)
def test_open_dataset_accepts_csv_header_and_delimiter_variants(text):
    write_images("d", SINGLE_IMAGE_LABELS), write_file("d/boxes.csv", text)
    assert get_boxes("d") == {"a.png": SINGLE_IMAGE_BOXES}


@pytest.mark.parametrize(
    ("file_name", "text", "expected_message"),
    [
        (
            "t.csv",
            "file,class,x,y,w,h\na.png,tile,9,9,5,5",
            "(--format csv-xywh) or a centre and a size",
        ),
        ("t.csv", "a.png,1,1,5,5,tile", "two corners (--format csv-xyxy) or a corner"),
        ("t.csv", 'file,x1,y1,x2,y2,class\na.png,1,1,5,5,"x\na.png,1,1,6,6,x', "t.csv:2: a quote"),
        ("a.txt", "24,16,48,32,1,4,0,0", "VisDrone"),
        ("a.txt", "gsd:0.25\n24 16 72 16 72 48 24 48 tile 0", "DOTA"),
        ("labels.zip", "PK", "unpack it"),
        ("a.txt", "Car" + " 0.5" * 14, "KITTI"),
        ("a.txt", "tile .5 .5 .1 .1", "a.txt:1: expected numbers"),
        ("t.json", '[{"annotations": [{"coordinates": {"x": 1}}]}]', "Create ML"),
        ("a.json", '{"objects": []}', "neither COCO's nor LabelMe's"),
        ("t.xml", "<annotations><track/></annotations>", "CVAT for images"),
    ],
)
def test_check_identifies_unsupported_label_formats(file_name, text, expected_message):
    write_images("d", SINGLE_IMAGE_LABELS), write_file(f"d/{file_name}", text)
    assert expected_message in format_problems("d") and not check(data="d").ok


def test_check_identifies_file_type_of_non_dataset_file():
    build_dataset("voc")
    assert "the Pascal VOC labels of one image" in format_problems("d/a.b.xml")
    assert "an archive" in format_problems(write_file("d.tar.gz", "x"))


def test_open_dataset_maps_numeric_csv_classes_consistently_across_splits():
    three_class_labels = {"a.png": (96, 64, [(class_id, 24, 16, 72, 48) for class_id in range(3)])}
    (
        write_images("d/train", SINGLE_IMAGE_LABELS),
        write_random_image(Path("d/valid/a.png"), 96, 64, seed=5),
    )
    (
        write_csv_labels("d/train/t.csv", three_class_labels, "12A"),
        write_csv_labels("d/valid/t.csv", SINGLE_IMAGE_LABELS, "12A"),
    )
    assert get_boxes("d")["valid/a.png"] == [("1", 24, 16, 72, 48)]


def test_open_dataset_uses_csv_split_column_and_reports_unrecognized_columns():
    write_images(
        "d", {"a.png": SINGLE_IMAGE_LABELS["a.png"], "b.png": SINGLE_IMAGE_LABELS["a.png"]}
    )
    rows = "a.png,1,1,9,9,cat,TRAIN\nb.png,1,1,9,9,dog,test"
    write_file("d/t.csv", f"file,x1,y1,x2,y2,labels,split\n{rows}")
    assert get_split_sizes("d") == {"train": 1, "test": 1}
    write_file("d/t.csv", f"file,x1,y1,x2,y2,species,split\n{rows}")
    assert "no class column, unless that is one of: species" in format_problems("d")


def test_check_reports_polygon_rows_that_may_be_keypoints():
    read_yolo_row("0 .5 .5 .5 .5 .4 .4 .98 .6 .6 .97")
    assert "could all be boxes with key points" in format_problems("d")
    read_yolo_row("0 .5 .5 .5 .5 .4 .4 .98 .6 .6 .97", "kpt_shape: [2, 3]")
    assert get_boxes("d/train") == {"train/a.png": SINGLE_IMAGE_BOXES}


def test_open_dataset_converts_four_corner_csv_row_to_bounding_box():
    write_images("d", SINGLE_IMAGE_LABELS)
    write_file(
        "d/boxes.csv", "file,class,x1,y1,x2,y2,x3,y3,x4,y4\na.png,tile,30,16,72,20,66,48,24,44"
    )
    assert get_boxes("d") == {"a.png": SINGLE_IMAGE_BOXES}


def test_open_dataset_splits_single_table_by_directory_or_split_field():
    rows, images_xml = "file,class,xmin,ymin,xmax,ymax,split\n", ""
    for seed, split in enumerate(("train", "valid", "test")):
        write_random_image(Path(f"d/{split}/a.png"), seed=seed)
        write_random_image(Path(f"e/{seed}.png"), seed=seed)
        rows += f"{split}/a.png,tile,2,2,12,12,\n"
        box_xml = '<box label="tile" xtl="2" ytl="2" xbr="12" ybr="12"/>'
        images_xml += f'<image name="{seed}.png" subset="{split.title()}">{box_xml}</image>'
    (
        write_file("d/labels.csv", rows),
        write_file("e/annotations.xml", f"<annotations>{images_xml}</annotations>"),
    )
    assert get_split_sizes("d") == get_split_sizes("e") == {"train": 1, "valid": 1, "test": 1}
    rows = "file,class,x1,y1,x2,y2,split\n0.png,tile,2,2,12,12,train\n1.png,tile,2,2,12,12,dev"
    assert "1.png: this image is in no split" in format_problems(write_file("e/more.csv", rows))


def test_open_dataset_ignores_csv_keypoint_columns_when_box_columns_exist():
    write_images("d", SINGLE_IMAGE_LABELS)
    header = "file,class,xmin,ymin,xmax,ymax,x1,y1,x2,y2,x3,y3,x4,y4"
    write_file("d/boxes.csv", f"{header}\na.png,tile,24,16,72,48,30,20,40,20,0,0,0,0")
    assert get_boxes("d") == {"a.png": SINGLE_IMAGE_BOXES}


@pytest.mark.parametrize(
    "text",
    [
        "a.png,24,16,72,48,tile\na.png,80,50,90,60,tile",
        "a.png\ttile\t24\t16\t48\t32\na.png\ttile\t0\t0\t9\t9\na.png\ttile\t9\t9\t5\t5",
        "a.png .5 .5 .5 .5 tile\na.png .9 .9 .2 .2 tile",
        "a.png,96,64,tile,24,16,72,48\na.png,96,64,tile,80,50,90,60",
        'image_id,bbox,class\na,"[24, 16, 48, 32]",tile\na,"[0, 5, 8, 4]",tile',
        "image,xyxy,class\na.png,24 16 72 48;1 1 9 9,tile",
        "Bild;Klasse;links;oben;rechts;unten\na.png;tile;24;16;72;48\na.png;tile;80;50;90;60",
    ],
)
def test_open_dataset_selects_only_reading_of_table_that_fits_images(text):
    write_images("d", SINGLE_IMAGE_LABELS), write_file("d/boxes.csv", text)
    assert get_boxes("d")["a.png"][:1] == SINGLE_IMAGE_BOXES and check(data="d").ok


def test_open_dataset_reads_ambiguous_table_as_format_option_or_retinanet_class_list_says():
    write_images("d", SINGLE_IMAGE_LABELS), write_file("d/boxes.csv", "a.png,24,16,48,32,tile")
    assert get_boxes("d", format="csv-xywh") == {"a.png": SINGLE_IMAGE_BOXES}
    write_file("d/classes.csv", "tile,0\n")
    assert get_boxes("d") == {"a.png": [("tile", 24, 16, 48, 32)]}


def test_open_dataset_reads_thousands_separator_and_boolean_crowd_flag():
    write_random_image(Path("d/a.png"), 1200, 64)
    write_file("d/t.csv", 'file,class,xmin,ymin,xmax,ymax,iscrowd\na.png,x,900,1,"1,100",9,True')
    (sample,) = open_dataset("d").split("all").samples
    assert (sample.boxes.tolist(), sample.box_type.tolist()) == ([[900, 1, 1100, 9]], [2])


@pytest.mark.parametrize(("flag", "box_type"), [("True", 2), ("false", 0), (True, 2)])
def test_open_dataset_reads_coco_crowd_flag_of_any_type(flag, box_type):
    write_images("d", SINGLE_IMAGE_LABELS)
    path = write_coco_labels("d/t.json", SINGLE_IMAGE_LABELS, ["tile"])
    document = json.loads(path.read_text())
    document["annotations"][0]["iscrowd"] = flag
    path.write_text(json.dumps(document))
    assert open_dataset("d").split("all").samples[0].box_type.tolist() == [box_type]


@pytest.mark.parametrize(
    "shape",
    [
        # 2 rows of 100 pixels are empty. The runs then cover row 2 from column 4, and row 33.
        'mask left="20" top="14" width="100" height="40" rle="204, 1, 3146, 1, 648"',
        'ellipse cx="48" cy="32" rx="16" ry="24" rotation="90"',
    ],
)
def test_open_dataset_converts_cvat_mask_and_ellipse_to_box(shape):
    write_images("d", SINGLE_IMAGE_LABELS)
    image_xml = f'<image name="a.png"><{shape} label="tile"/></image>'
    write_file("d/t.xml", f"<annotations>{image_xml}</annotations>")
    assert get_boxes("d") == {"a.png": SINGLE_IMAGE_BOXES}
