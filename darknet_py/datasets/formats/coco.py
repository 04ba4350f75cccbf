"""COCO JSON: one file with the images, the categories and all boxes."""

import re
from pathlib import Path
from typing import Any

from darknet_py.base.errors import DarknetError, Problem
from darknet_py.base.files import MALFORMED_JSON_ERRORS, read_json
from darknet_py.datasets.formats.annotation import (
    Annotation,
    Box,
    Table,
    TableFormat,
    parse_class_name,
    parse_flag,
)
from darknet_py.datasets.samples import BoxType

_MAX_BYTES = 4_000_000_000


def _matches_content(text: str) -> object:
    return text.lstrip().startswith("{") and re.search(r'"(images|annotations)"\s*:\s*\[', text)


def _read_file(path: Path) -> Table:
    """Read a COCO file. `Box.line` is the 1-based index of the box in "annotations"."""
    document = read_json(path, _MAX_BYTES, object_hook=_remove_segmentation)
    if isinstance(document, dict):
        document.setdefault("annotations", [])  # a test split often has none
    for key in ("images", "annotations", "categories"):
        if not isinstance(document, dict) or not isinstance(document.get(key), list):
            raise DarknetError(path, f'this is not a COCO label file: it has no "{key}" list')
    categories = _parse_categories(path, document)
    table = Table(names=tuple(categories.values()), category_ids=list(categories))
    annotations_by_id = _parse_images(path, document["images"], table.problems)
    class_ids = {category_id: index for index, category_id in enumerate(categories)}
    for annotation_number, entry in enumerate(document["annotations"], 1):
        location = f"{path}: annotation {annotation_number}"
        try:
            x, y, width, height = map(float, entry["bbox"])
            category_id, image_id = (
                int(entry["category_id"]),
                _normalize_image_id(entry["image_id"]),
            )
            area = float(entry.get("area") or 0) or None
        except MALFORMED_JSON_ERRORS:
            message = 'expected an "image_id", a "category_id" and a "bbox" of 4 numbers'
            table.problems.append(Problem(location, message, fatal=True))
            continue
        try:
            is_crowd = parse_flag(entry.get("iscrowd"), '"iscrowd"')
        except ValueError as error:
            table.problems.append(Problem(location, str(error), fatal=True))
            continue
        if category_id not in class_ids:
            table.problems.append(
                Problem(location, f"no category has the id {category_id}", fatal=True)
            )
        elif image_id not in annotations_by_id:
            table.problems.append(
                Problem(location, f"no image has the id {image_id}; skipped", group_key="image id")
            )
        else:
            annotations_by_id[image_id].boxes.append(
                Box(
                    annotation_number,
                    class_ids[category_id],
                    (x, y, x + width, y + height),
                    BoxType.CROWD if is_crowd else BoxType.OBJECT,
                    area,
                )
            )
    table.annotations = list(annotations_by_id.values())
    return table


def _remove_segmentation(entry: dict) -> dict:
    entry.pop("segmentation", None)  # unused, and the largest part of a COCO file
    return entry


def _parse_categories(path: Path, document: dict[str, Any]) -> dict[int, str]:
    try:
        entries = document["categories"]
        names = {int(entry["id"]): parse_class_name(entry["name"]) for entry in entries}
        # Roboflow adds the project itself as a category that is the parent of all others.
        parents = {entry.get("supercategory") for entry in entries if int(entry["id"]) != 0}
        if 0 in names and parents == {names[0]}:
            used_ids = {str(entry.get("category_id")) for entry in document["annotations"]}
            if "0" not in used_ids:
                del names[0]
    except MALFORMED_JSON_ERRORS as error:
        raise DarknetError(
            path, 'expected an integer "id" and a UTF-8 "name" in each category'
        ) from error
    return dict(sorted(names.items()))


def _parse_images(path: Path, entries: list[Any], problems: list[Problem]) -> dict[str, Annotation]:
    annotations_by_id: dict[str, Annotation] = {}
    for image_number, entry in enumerate(entries, 1):
        location = f"{path}: image {image_number}"
        try:
            image_id, file_name = entry["id"], str(entry["file_name"])
            size = float(entry.get("width") or 0), float(entry.get("height") or 0)
        except MALFORMED_JSON_ERRORS:
            message = 'expected an "id", a "file_name" and a numeric "width" and "height"'
            problems.append(Problem(location, message, fatal=True))
            continue
        annotation = Annotation(
            f"{path}: annotation ", image_path=file_name, location=location, size=size, id=image_id
        )
        if (
            annotations_by_id.setdefault(_normalize_image_id(image_id), annotation)
            is not annotation
        ):
            message = f"two images have the id {image_id}"
            problems.append(Problem(location, message, fatal=True, group_key="duplicate image id"))
    return annotations_by_id


def _normalize_image_id(image_id: Any) -> str:
    """Return `image_id` as a string, so that 7, 7.0 and "7" are equal."""
    return str(image_id).removesuffix(".0")


COCO = TableFormat("COCO JSON", ".json", _matches_content, _read_file)
