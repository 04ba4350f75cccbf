"""CVAT for images: one XML file, in which each <image> contains its boxes and other shapes."""

import math
import re
from contextlib import suppress
from itertools import accumulate
from pathlib import Path

from darknet_py.base.errors import DarknetError
from darknet_py.datasets.formats.annotation import (
    Annotation,
    Box,
    Corners,
    Table,
    TableFormat,
    enclose_polygon,
    enclose_rectangle,
    parse_class_name,
    parse_number,
)
from darknet_py.datasets.formats.xml_files import Element, read_xml


def _matches_content(text: str) -> object:
    return re.search(r"<annotations[\s>]", text)


def _read_file(path: Path) -> Table:
    root, table = read_xml(path), Table()
    if root.find("track") is not None:
        hint = 'export the task as "CVAT for images" or as COCO, with its images'
        raise DarknetError(path, "this is CVAT's XML for video, which has no image names", hint)
    # A single subset may be a default value, so the file or directory name then sets the split.
    has_multiple_subsets = len({image.get("subset") for image in root.iterchildren("image")}) > 1
    for image in root.iterchildren("image"):
        location = f"{path}:{image.sourceline}"
        annotation = Annotation(f"{path}:", image_path=image.get("name", ""), location=location)
        annotation.split = image.get("subset", "") if has_multiple_subsets else ""
        with suppress(ValueError):
            width, height = _parse_numbers(image, "width", "height")
            annotation.size = width, height
        for shape in image.iterchildren("*"):
            line_number = shape.sourceline or 0
            if shape.tag not in ("box", "polygon", "mask", "ellipse"):
                annotation.add_warning(line_number, f"unsupported shape <{shape.tag!s}>; skipped")
                continue
            try:
                annotation.boxes.append(
                    Box(line_number, parse_class_name(shape.get("label")), _parse_corners(shape))
                )
            except ValueError as error:
                annotation.add_error(line_number, str(error))
        table.annotations.append(annotation)
    return table


def _parse_corners(shape: Element) -> Corners:
    if shape.tag == "polygon":
        values = [
            parse_number(value, "points") for value in re.split("[,;]", shape.get("points", ""))
        ]
        return enclose_polygon(values[0::2], values[1::2])
    if shape.tag == "mask":
        return _enclose_mask(shape)
    angle = math.radians(parse_number(shape.get("rotation", "0"), "rotation"))
    if shape.tag == "ellipse":
        x, y, radius_x, radius_y = _parse_numbers(shape, "cx", "cy", "rx", "ry")
        cos, sin = math.cos(angle), math.sin(angle)
        width = 2 * math.hypot(radius_x * cos, radius_y * sin)
        return enclose_rectangle(x, y, width, 2 * math.hypot(radius_x * sin, radius_y * cos))
    x1, y1, x2, y2 = _parse_numbers(shape, "xtl", "ytl", "xbr", "ybr")
    return enclose_rectangle((x1 + x2) / 2, (y1 + y2) / 2, x2 - x1, y2 - y1, angle)


def _enclose_mask(shape: Element) -> Corners:
    """Return the box around a mask's pixels. Its runs alternate, and start with the background."""
    left, top, width = _parse_numbers(shape, "left", "top", "width")
    run_ends = list(accumulate(parse_number(run, "rle") for run in shape.get("rle", "").split(",")))
    xs, ys = [], []
    for start, stop in zip(run_ends[0::2], run_ends[1::2], strict=False):
        if stop > start and width > 0:
            (first_row, first_column), (row, column) = divmod(start, width), divmod(stop - 1, width)
            xs += [first_column, column + 1] if first_row == row else [0, width]
            ys += [first_row, row + 1]
    if not xs:  # it is then skipped, as any box without area is
        return left, top, left, top
    return left + min(xs), top + min(ys), left + max(xs), top + max(ys)


def _parse_numbers(element: Element, *attributes: str) -> list[float]:
    return [parse_number(element.get(name), name) for name in attributes]


CVAT = TableFormat("CVAT XML", ".xml", _matches_content, _read_file)
