"""Builders that write small labelled datasets in each supported format and layout."""

import json
import os
from functools import partial
from pathlib import Path

import numpy as np
from builders import write_random_image

from darknet_py import check, open_dataset

NAMES = ("cat", "狗 é")


# Image file name -> (width, height, rows); a row is (class_id, x1, y1, x2, y2) in pixels.
GROUND_TRUTH = {
    "a.b.jpg": (80, 60, [(0, 8, 6, 40, 30), (1, 20, 15, 80, 60)]),
    "图 2.PNG": (80, 60, [(1, 0, 0, 16, 12)]),
    "empty.jpg": (80, 60, []),
}


def write_file(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text, "utf-8")
    return Path(path)


def write_images(image_directory, ground_truth):
    return [
        write_random_image(Path(image_directory, name), *ground_truth[name][:2], seed=image_index)
        for image_index, name in enumerate(ground_truth)
    ]


def write_yolo_labels(label_directory, ground_truth):
    for name, (width, height, rows) in ground_truth.items():
        lines = [
            f"{class_id} {(x1 + x2) / 2 / width} {(y1 + y2) / 2 / height} "
            f"{(x2 - x1) / width} {(y2 - y1) / height}\n"
            for class_id, x1, y1, x2, y2 in rows
        ]
        write_file(Path(label_directory, name).with_suffix(".txt"), "".join(lines))


def write_voc_labels(label_directory, ground_truth, names):
    box_template = "<bndbox><xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax></bndbox>"
    for name, (width, height, rows) in ground_truth.items():
        objects = [
            f"<object><name>{names[class_id]}</name>{box_template.format(*corners)}</object>\n"
            for class_id, *corners in rows
        ]
        size = f"<size><width>{width}</width><height>{height}</height></size>"
        text = f"<annotation><filename>old.jpg</filename>{size}\n{''.join(objects)}</annotation>\n"
        write_file(Path(label_directory, name).with_suffix(".xml"), text)


def write_coco_labels(path, ground_truth, names, prefix=""):
    images = [
        {"id": image_index + 5, "file_name": prefix + name, "width": entry[0], "height": entry[1]}
        for image_index, (name, entry) in enumerate(ground_truth.items())
    ]
    annotations = [
        {
            "image_id": image_index + 5,
            "category_id": 3 + 4 * class_id,
            "bbox": [x1, y1, x2 - x1, y2 - y1],
        }
        for image_index, (_, _, rows) in enumerate(ground_truth.values())
        for class_id, x1, y1, x2, y2 in rows
    ]
    categories = [{"id": 3 + 4 * class_id, "name": name} for class_id, name in enumerate(names)][
        ::-1
    ]
    document = {"images": images, "annotations": annotations, "categories": categories}
    return write_file(path, json.dumps(document, indent=1, ensure_ascii=False))


def write_polygon_labels(label_directory, ground_truth):
    for name, (width, height, rows) in ground_truth.items():
        polygons = [
            (
                class_id,
                x1 / width,
                y1 / height,
                x2 / width,
                y1 / height,
                (x1 + x2) / 2 / width,
                y2 / height,
            )
            for class_id, x1, y1, x2, y2 in rows
        ]
        write_file(
            Path(label_directory, name).with_suffix(".txt"),
            "".join(" ".join(map(str, row)) + "\n" for row in polygons),
        )


def write_labelme_labels(label_directory, ground_truth, names):
    for name, (width, height, rows) in ground_truth.items():
        shapes = [
            {"label": names[class_id], "points": [[x2, y2], [x1, y1]], "shape_type": "rectangle"}
            for class_id, x1, y1, x2, y2 in rows
        ]
        document = {"shapes": shapes, "imagePath": name, "imageWidth": width, "imageHeight": height}
        write_file(Path(label_directory, name).with_suffix(".json"), json.dumps(document, indent=1))


def write_csv_labels(path, ground_truth, names, prefix=""):
    lines = ["filename,width,height,class,xmin,ymin,xmax,ymax"]
    for name, (width, height, rows) in ground_truth.items():
        box_rows = [
            f"{names[class_id]},{x1},{y1},{x2},{y2}" for class_id, x1, y1, x2, y2 in rows
        ] or [",,,,"]
        lines += [f"{prefix}{name},{width},{height},{box_row}" for box_row in box_rows]
    return write_file(path, "\n".join(lines) + "\n")


def write_keras_labels(path, ground_truth, prefix=""):
    lines = [
        " ".join(
            [
                prefix + name,
                *(f"{x1},{y1},{x2},{y2},{class_id}" for class_id, x1, y1, x2, y2 in rows),
            ]
        )
        for name, (_, _, rows) in ground_truth.items()
    ]
    return write_file(path, "\n".join(lines) + "\n")


def write_cvat_labels(path, ground_truth, names, prefix=""):
    box_template = '<box label="{}" xtl="{}" ytl="{}" xbr="{}" ybr="{}"/>\n'
    images = [
        f'<image name="{prefix}{name}" width="{width}" height="{height}">\n'
        + "".join(box_template.format(names[class_id], *corners) for class_id, *corners in rows)
        + "</image>"
        for name, (width, height, rows) in ground_truth.items()
    ]
    return write_file(path, f"<annotations>{''.join(images)}</annotations>\n")


# Layout name -> (image directory, label directory, names file).
YOLO_LAYOUTS = {
    "flat": ("d", "d", "d/classes.txt"),
    "sibling": ("d/images", "d/labels", "d/x.names"),
    "split subdirectories": ("d/images/train", "d/labels/train", "d/data.yaml"),
    "split directories": ("d/train/images", "d/train/labels", "d/data.yaml"),
    "roboflow": ("d/train", "d/train", "d/train/_darknet.labels"),
    "labelimg": ("d/cat_images", "d/labels", "d/labels/classes.txt"),
    **dict.fromkeys(("data", "list", "stale list"), ("d/obj", "d/obj", "d/obj.names")),
    "yaml": ("d/train/images", "d/train/labels", "d/data.yaml"),
}


LAYOUT_WRITERS = {
    "polygons": lambda ground_truth, names: (
        write_polygon_labels("d/labels", ground_truth),
        write_file("d/x.names", "\n".join(names)),
    ),
    "labelme": partial(write_labelme_labels, "d/images"),
    "csv": partial(write_csv_labels, "d/boxes.csv"),
    "cvat": partial(write_cvat_labels, "d/annotations.xml"),
    "keras": lambda ground_truth, names: (
        write_keras_labels("d/all.txt", ground_truth, "/home/x/images/"),
        write_file("d/_classes.txt", "\n".join(names)),
    ),
}
LAYOUTS = [*YOLO_LAYOUTS, "voc", "voc sets", "coco", "coco directory", *LAYOUT_WRITERS]


def build_dataset(layout, ground_truth=GROUND_TRUTH, names=NAMES):
    if layout in LAYOUT_WRITERS:
        write_images("d/images", ground_truth)
        LAYOUT_WRITERS[layout](ground_truth, names)
        return Path("d")
    if layout in YOLO_LAYOUTS:
        image_directory, label_directory, names_file = YOLO_LAYOUTS[layout]
        write_images(image_directory, ground_truth)
        write_yolo_labels(label_directory, ground_truth)
        yaml_text = f"train: ../train/images\nnames: {json.dumps(names)}"
        write_file(
            names_file, yaml_text if names_file.endswith("yaml") else "\n".join(names) + "\n"
        )
        if "list" in layout or layout == "data":
            prefix = "C:\\Users\\x\\renamed\\" if layout == "stale list" else "obj/"
            list_path = write_file(
                "d/pictures.txt", "".join(f"{prefix}{name}\n" for name in ground_truth)
            )
            text = f"classes = {len(names)}\ntrain = data/pictures.txt\nnames = obj.names\n"
            return write_file("d/obj.data", text) if layout == "data" else list_path
        return Path(names_file if layout == "yaml" else "d")
    if layout.startswith("voc"):
        write_images("d/JPEGImages" if layout == "voc sets" else "d", ground_truth)
        write_voc_labels("d/Annotations" if layout == "voc sets" else "d", ground_truth, names)
        if layout == "voc sets":
            write_file(
                "d/ImageSets/Main/train.txt",
                "".join(f"{Path(name).stem}\n" for name in ground_truth),
            )
        return Path("d")
    write_images("d/train2017", ground_truth)
    path = write_coco_labels("d/annotations/instances_train2017.json", ground_truth, names)
    return path if layout == "coco" else Path("d")


def assert_dataset_equals(data_path, ground_truth=GROUND_TRUTH, names=NAMES):
    dataset = open_dataset(data_path)
    split = dataset.split(dataset.main_split)
    assert (dataset.names, dataset.problems + split.problems, len(split.samples)) == (
        names,
        [],
        len(ground_truth),
    )
    for sample in split.samples:
        expected_rows = np.reshape(ground_truth[sample.image.name][2], (-1, 5))
        np.testing.assert_allclose(
            np.column_stack([sample.class_id, sample.boxes]), expected_rows, atol=1e-6
        )


def replace_in_file(path, old_text, new_text):
    Path(path).write_text(Path(path).read_text("utf-8").replace(old_text, new_text, 1), "utf-8")


def get_split_sizes(data_path):
    dataset = open_dataset(data_path)
    return {name: len(dataset.split(name).samples) for name in dataset.split_names}


def format_problems(data_path, **options):
    report = check(data=data_path, **options)
    return "\n".join(
        f"{'error' if problem.fatal else 'warning'}: {problem}" for problem in report.problems
    ).replace(os.sep, "/")


def get_boxes(data_path, **options):
    """Return (class name, x1, y1, x2, y2) rows, keyed by image path relative to directory `d`."""
    dataset = open_dataset(data_path, **options)
    return {
        sample.image.absolute().relative_to(Path("d").absolute()).as_posix(): [
            (dataset.names[class_id] if dataset.names else class_id, *box)
            for class_id, box in zip(
                sample.class_id.tolist(), sample.boxes.round(3).tolist(), strict=True
            )
        ]
        for name in dataset.split_names
        for sample in dataset.split(name).samples
    }


SINGLE_IMAGE_LABELS = {"a.png": (96, 64, [(0, 24, 16, 72, 48)])}
ALTERNATE_LABELS = {"a.png": (96, 64, [(0, 2, 2, 12, 12)])}
SINGLE_IMAGE_BOXES, ALTERNATE_BOXES = [("tile", 24, 16, 72, 48)], [("tile", 2, 2, 12, 12)]
TILE_NAMES = ("tile",)
