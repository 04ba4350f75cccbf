"""keras-yolo3's list: one image path per row, followed by `x1,y1,x2,y2,class` for each box."""

import re
from pathlib import Path

from darknet_py.base.files import read_rows
from darknet_py.datasets.formats.annotation import Annotation, Box, Table, TableFormat

_BOX_PATTERN = r"[-.\d]+(?:,[-.\d]+){3},\d+"


def _matches_content(text: str) -> object:
    return re.search(rf"\.[A-Za-z]\w{{1,3}}[\"']?[ \t]+{_BOX_PATTERN}\b", text)


def _read_file(path: Path) -> Table:
    table = Table()
    for line_number, text in read_rows(path):
        # A path may contain spaces, so the boxes start at the first token of numbers and commas.
        image_path, *boxes = re.split(r"\s+(?=[-.\d]+,\S*(?:\s|$))", text)
        annotation = Annotation(f"{path}:", image_path=image_path, location=f"{path}:{line_number}")
        for box in boxes:
            try:
                x1, y1, x2, y2, class_id = box.split(",")
                corners = float(x1), float(y1), float(x2), float(y2)
                annotation.boxes.append(Box(line_number, int(class_id), corners))
            except ValueError:
                annotation.add_error(
                    line_number, f"expected x1,y1,x2,y2,class, got {box[:60]!r}", group_key="box"
                )
        table.annotations.append(annotation)
    return table


KERAS = TableFormat("Keras-style list", ".txt", _matches_content, _read_file)
