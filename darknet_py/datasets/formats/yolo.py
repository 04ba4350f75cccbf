"""YOLO txt: one row per object, with a class id and coordinates in fractions of the image size."""

import re
from dataclasses import replace
from functools import partial
from pathlib import Path

from darknet_py.base.files import read_rows
from darknet_py.datasets.formats.annotation import (
    Annotation,
    Box,
    Corners,
    SidecarFormat,
    enclose_polygon,
    enclose_rectangle,
)
from darknet_py.datasets.formats.unsupported import identify_foreign_format
from darknet_py.network import limits

_ROW_HINT = "a row is `class centre_x centre_y width height`, in fractions of the image size"
_BOX_VALUE_COUNT = 4
_VISIBILITY_FLAGS = {0, 1, 2}


def _matches_content(text: str) -> object:
    return not identify_foreign_format(text) and re.search(
        r"^\s*-?\d[-+.\deE]*([ \t,;]+[-+.\d][-+.\deE]*){4}", text, re.MULTILINE
    )


def _read_file(path: Path, has_key_points: bool = False) -> Annotation:
    annotation = Annotation(f"{path}:", is_normalized=True)
    for line_number, text in read_rows(path):
        if not (fields := _split_fields(text)):
            continue
        try:
            class_id, *values = map(float, fields)
        except ValueError:
            actual = identify_foreign_format(text) or repr(text[:60])
            annotation.add_error(
                line_number, f"expected numbers, got {actual}", _ROW_HINT, "non-numeric value"
            )
            continue
        if not (class_id.is_integer() and 0 <= class_id < limits.MAX_CLASSES):
            annotation.add_error(
                line_number, f"{fields[0][:20]} is not a class id", _ROW_HINT, "invalid class id"
            )
            continue
        try:
            corners = _parse_corners(values[:_BOX_VALUE_COUNT] if has_key_points else values)
        except ValueError as error:
            annotation.add_error(line_number, str(error), _ROW_HINT)
        else:
            annotation.boxes.append(Box(line_number, int(class_id), corners))
            if len(values) > _BOX_VALUE_COUNT + 1 and corners != enclose_rectangle(
                *values[:_BOX_VALUE_COUNT]
            ):
                annotation.ambiguous_polygon_flags.append(_is_ambiguous_polygon(values))
    return annotation


def _split_fields(text: str) -> list[str]:
    fields = text.partition("#")[0].replace(";", " ").split()
    if "," not in text:
        return fields
    if len(fields) > _BOX_VALUE_COUNT:  # separated by spaces or semicolons, so commas are decimal
        return [field.strip(",").replace(",", ".") for field in fields if field != ","]
    return " ".join(fields).replace(",", " ").split()


def _parse_corners(values: list[float]) -> Corners:
    """Return the xyxy box of `values`: a cxcywh box, or a polygon such as a rotated box."""
    box, extra_values = values[:_BOX_VALUE_COUNT], values[_BOX_VALUE_COUNT:]
    is_box = len(box) == _BOX_VALUE_COUNT and (
        len(extra_values) <= 1 or _is_key_point_list(extra_values)
    )
    if not is_box and (len(values) < 6 or len(values) % 2):
        raise ValueError(f"expected 5 numbers or a polygon, got {len(values) + 1}")
    if max(box if is_box else values) > 1.5:
        raise ValueError("expected fractions, got pixels: divide by the image size")
    if len(extra_values) == 1 and not 0 <= extra_values[0] <= 1:
        raise ValueError(
            "the sixth number is not a confidence in 0..1; if it is an angle, its unit is unknown, "
            "so export rotated boxes as their four corners"
        )
    return enclose_rectangle(*box) if is_box else enclose_polygon(values[0::2], values[1::2])


def _is_key_point_list(values: list[float]) -> bool:
    """Return whether `values` are (x, y, visibility) triples."""
    flags = values[2::3]
    if len(values) % 3 or not _VISIBILITY_FLAGS.issuperset(flags):
        return False
    return len(flags) != 2 or 2 in flags  # otherwise it may be a pentagon that touches two edges


def _is_ambiguous_polygon(values: list[float]) -> bool:
    """Return whether `values` also parse as a box that contains key points, scored or not."""
    left, top, right, bottom = enclose_rectangle(*values[:_BOX_VALUE_COUNT])
    extra_values = values[_BOX_VALUE_COUNT:]
    for stride in (2, 3):
        points = zip(extra_values[0::stride], extra_values[1::stride], strict=False)
        is_inside = all(
            x == y == 0 or (left <= x <= right and top <= y <= bottom) for x, y in points
        )
        if len(extra_values) % stride == 0 and is_inside and min(left, top) > -0.01:
            return True
    return False


YOLO = SidecarFormat("YOLO txt", ".txt", _matches_content, _read_file, has_class_names=False)
# For a data.yaml with `kpt_shape`: points without visibility flags are ambiguous with a polygon.
YOLO_POSE = replace(
    YOLO, name="YOLO txt with key points", read=partial(_read_file, has_key_points=True)
)
