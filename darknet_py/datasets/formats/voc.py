"""Pascal VOC: one XML file per image, with axis-aligned or (from roLabelImg) rotated boxes."""

import re
from contextlib import suppress
from pathlib import Path

from darknet_py.base.errors import DarknetError
from darknet_py.datasets.formats.annotation import (
    Annotation,
    Box,
    Corners,
    SidecarFormat,
    enclose_rectangle,
    parse_class_name,
    parse_number,
)
from darknet_py.datasets.formats.xml_files import Element, read_xml
from darknet_py.datasets.samples import BoxType


def _matches_content(text: str) -> object:
    return re.search(r"<annotation[\s/>]", text)


def _read_file(path: Path) -> Annotation:
    root = read_xml(path)
    if root.tag != "annotation":
        raise DarknetError(path, "this XML file is not a Pascal VOC <annotation>")
    annotation = Annotation(f"{path}:", image_path=(root.findtext("filename") or "").strip())
    with suppress(ValueError):  # <size> is optional: the image header also has it
        width, height = _parse_numbers(root.find("size"), "width", "height")
        annotation.size = width, height
    for element in root.iter("object"):
        line_number = element.sourceline or 0
        is_difficult = (element.findtext("difficult") or "").strip().lower() in ("1", "1.0", "true")
        try:
            name, corners = parse_class_name(element.findtext("name")), _parse_corners(element)
        except ValueError as error:
            annotation.add_error(line_number, str(error))
        else:
            box_type = BoxType.DIFFICULT if is_difficult else BoxType.OBJECT
            annotation.boxes.append(Box(line_number, name, corners, box_type))
    return annotation


def _parse_corners(element: Element) -> Corners:
    if (box := element.find("bndbox")) is not None:
        x1, y1, x2, y2 = _parse_numbers(box, "xmin", "ymin", "xmax", "ymax")
        return x1, y1, x2, y2
    if (box := element.find("robndbox")) is not None:
        return enclose_rectangle(*_parse_numbers(box, "cx", "cy", "w", "h", "angle"))
    tags = ", ".join(f"<{child.tag!s}>" for child in element.iterchildren("*"))
    raise ValueError(f"the object has no <bndbox>, only {tags}")


def _parse_numbers(parent: Element | None, *tags: str) -> list[float]:
    return [
        parse_number(None if parent is None else parent.findtext(tag), f"<{tag}>") for tag in tags
    ]


VOC = SidecarFormat("Pascal VOC", ".xml", _matches_content, _read_file)
