"""LabelMe: one JSON file per image. Each shape is converted to its bounding box."""

import math
import re
from contextlib import suppress
from pathlib import Path

from darknet_py.base.errors import DarknetError
from darknet_py.base.files import MALFORMED_JSON_ERRORS, read_json
from darknet_py.datasets.formats.annotation import (
    Annotation,
    Box,
    Corners,
    SidecarFormat,
    enclose_polygon,
    enclose_rectangle,
    parse_class_name,
)

_ZERO_AREA_SHAPE_TYPES = ("point", "points", "line", "linestrip")


def _matches_content(text: str) -> object:
    return re.search(r'"shapes"\s*:\s*\[', text)


def _read_file(path: Path) -> Annotation:
    document = read_json(path)
    if not isinstance(document, dict) or not isinstance(document.get("shapes"), list):
        raise DarknetError(path, 'this is not a LabelMe file: it has no "shapes" list')
    annotation = Annotation(f"{path}: shape ", image_path=str(document.get("imagePath") or ""))
    with suppress(*MALFORMED_JSON_ERRORS):
        annotation.size = float(document["imageWidth"]), float(document["imageHeight"])
    boxes_by_object: dict[object, Box] = {}
    for shape_number, shape in enumerate(document["shapes"], 1):
        try:
            shape_type = shape.get("shape_type") or "polygon"
            if shape_type in _ZERO_AREA_SHAPE_TYPES:
                annotation.add_warning(shape_number, f"a {shape_type} has no box; skipped")
                continue
            box = Box(
                shape_number,
                parse_class_name(shape["label"]),
                _parse_corners(shape_type, shape["points"]),
            )
            # Polygons with the same label and group_id are parts of one object.
            is_grouped = shape_type == "polygon" and shape.get("group_id") is not None
            key = (box.label, shape["group_id"]) if is_grouped else shape_number
            first_box = boxes_by_object.setdefault(key, box)
        except MALFORMED_JSON_ERRORS:
            annotation.add_error(shape_number, 'expected a UTF-8 "label", and "points" of x and y')
            continue
        coordinates = first_box.corners + box.corners
        boxes_by_object[key] = first_box._replace(
            corners=enclose_polygon(coordinates[0::2], coordinates[1::2])
        )
    annotation.boxes = list(boxes_by_object.values())
    return annotation


def _parse_corners(shape_type: str, points: list[list[float]]) -> Corners:
    xs, ys = zip(*((float(x), float(y)) for x, y in points), strict=True)
    if shape_type == "circle":  # its centre, and a point on its circumference
        diameter = 2 * math.dist(*zip(xs, ys, strict=True))
        return enclose_rectangle(xs[0], ys[0], diameter, diameter)
    return enclose_polygon(xs, ys)


LABELME = SidecarFormat(
    "LabelMe JSON", ".json", _matches_content, _read_file, follows_image_path=True
)
