"""A table of boxes, with one row per box or per image. A row without a box is a background image.

A header may say what each column means. Whatever it leaves open gives several readings of the
table, of which `layout/table_readings.py` selects the one that fits the images.
"""

import re
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import NamedTuple

from darknet_py.base.errors import DarknetError, Problem
from darknet_py.base.files import read_text, read_text_prefix
from darknet_py.datasets.formats.annotation import (
    Annotation,
    Box,
    Corners,
    Table,
    TableFormat,
    enclose_polygon,
    enclose_rectangle,
    parse_class_name,
    parse_flag,
    parse_number,
)
from darknet_py.datasets.formats.table_text import (
    COMMON_ALIASES,
    SUFFIXES,
    Columns,
    Row,
    TextTable,
    find_columns,
    find_table_start,
    match_columns,
    normalize_heading,
    split_table,
)
from darknet_py.datasets.samples import BoxType

CSV_NAME = "CSV"
# What four numbers can mean, by the name that follows "csv-" in --format.
BOX_ENCODINGS = {
    "xyxy": "two corners",
    "xywh": "a corner and a size",
    "cxcywh": "a centre and a size",
}
_POLYGON_COLUMNS = ("left", "top", "right", "bottom", "x3", "y3", "x4", "y4")  # a rotated box
_ALIASES = COMMON_ALIASES | {
    "score": "score confidence conf probability",
    "crowd": "isgroupof iscrowd crowd",
    "difficult": "difficult",
    "left": "xmin x1 left bboxx minx xtl bboxleft",
    "top": "ymin y1 top bboxy miny ytl bboxtop",
    "right": "xmax x2 right maxx xbr",
    "bottom": "ymax y2 bottom maxy ybr",
    **{name: name for name in ("x", "y", *_POLYGON_COLUMNS[4:])},
    "centre_x": "xcenter centerx xcentre centrex cx",
    "centre_y": "ycenter centery ycentre centrey cy",
    "box_width": "bboxwidth boxwidth bboxw w",
    "box_height": "bboxheight boxheight bboxh h",
    "width": "imagewidth imgwidth width",
    "height": "imageheight imgheight height",
    "box": "xyxy xywh cxcywh bboxxyxy bboxxywh bboxcxcywh bbox box boundingbox bboxes boxes "
    "boxesstring bounds",
}
_NUMBER = r"-?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"
_BOX_PATTERN = re.compile(r"[\s,]+".join([f"({_NUMBER})"] * 4))
_EMPTY_BOX_PATTERN = re.compile(r"(?i)[\s\[\](),;]*|no_?box|nan|none|null")
_HEADER_HINT = "start it with a row such as: filename,class,xmin,ymin,xmax,ymax"


class _Reading(NamedTuple):
    box_columns: tuple[int, ...]  # one, if a cell has the entire box
    encoding: str  # a key of BOX_ENCODINGS, "polygon", or "cxcyxy" for a centre and a corner
    label_column: int | None
    thousands_separator: str = ""


def _is_header(cells: list[str]) -> bool:
    columns = match_columns(cells, _ALIASES)
    return "image" in columns and bool({"left", "centre_x", "x", "box"} & columns.keys())


def _is_data(cells: list[str]) -> bool:
    return sum(map(_is_number, cells)) >= 4 or any(map(_split_box_cell, cells))


def _is_number(cell: str) -> bool:
    return (
        re.fullmatch(r"-?[.,]?\d[\d.,]*([eE][-+]?\d+)?", cell) is not None and cell.count(",") < 3
    )


def _split_box_cell(cell: str) -> list[tuple[str, ...]]:
    """Return the boxes in a cell such as "[1, 2, 3, 4]" or "1 2 3 4;5 6 7 8", or else none."""
    if "{" in cell:
        return [values for values, _ in _read_keyed_boxes(cell)]
    parts = filter(None, (part.strip(" ,") for part in re.split(r"[;\[\]()]", cell)))
    matches = [_BOX_PATTERN.fullmatch(part) for part in parts]
    return [match.groups() for match in matches if match] if all(matches) else []


def _read_keyed_boxes(cell: str) -> list[tuple[tuple[str, ...], list[str]]]:
    """Return the numbers and possible encodings of each box in "[{'xmin': 1, ...}, ...]".

    Return none unless each object has exactly the four keys of a box.
    """
    boxes = []
    for text in re.findall(r"\{(.*?)\}", cell):
        keys, values = re.findall(r"(\w+)\W?\s*:", text), re.findall(rf":\s*({_NUMBER})", text)
        options = _find_box_columns(keys, match_columns(keys, _ALIASES), "")
        if not (len(keys) == len(values) == 4 and options):
            return []
        boxes.append((tuple(values[index] for index in options[0][0]), [x for _, x in options]))
    return boxes


def _find_start(text: str) -> tuple[int, str, bool] | None:
    return find_table_start(text, _is_header, _is_data)


def _read_file(path: Path, encoding: str = "") -> Table:
    """Read a table. `encoding` is the user's choice among BOX_ENCODINGS."""
    text = read_text(path)
    if (start := _find_start(text)) is None:
        raise DarknetError(f"{path}:1", "expected an image and a box in each row", _HEADER_HINT)
    table, location = split_table(path, text, start), f"{path}:{start[0] + 1}"
    columns = find_columns(table, _ALIASES)
    readings = _read_header(table, columns, location)
    if not readings:
        readings = _infer_readings(table, columns, location)
        if len(readings) > 1 and not encoding and _is_retinanet_file(path, table):
            encoding = "xyxy"
    problems = _check_class_column(table, columns, readings, location, encoding)
    # --format chooses among the readings, and does not overrule a header.
    readings = [reading for reading in readings if reading.encoding == encoding] or readings
    readings = [
        reading._replace(thousands_separator=separator)
        for reading in readings
        for separator in _list_thousands_separators(table.rows, reading.box_columns)
    ]
    result = (
        _parse_rows(path, table.rows, columns, readings[0])
        if len(readings) == 1
        else Table(
            readings={
                _describe_reading(reading, readings): _parse_rows(
                    path, table.rows, columns, reading
                )
                for reading in readings
            }
        )
    )
    # Open Images has a confidence of 1 for each label.
    has_scores = "score" in columns and any(
        re.match(r"0?[.,]\d*[1-9]", row.cells[columns["score"]]) for row in table.rows
    )
    return replace(result, problems=problems, has_scores=has_scores)


def _read_header(table: TextTable, columns: Columns, location: str) -> list[_Reading]:
    """Return the readings that the headings allow, or none if they name no box columns."""
    options = _find_box_columns(table.header.cells, columns, location) if table.header else []
    if options and options[0][0] == (columns.get("box"),):
        cells = (row.cells[columns["box"]] for row in table.rows[:1000])
        if boxes := next(filter(None, map(_read_keyed_boxes, cells)), None):
            options = [((columns["box"],), encoding) for encoding in boxes[0][1]]
    return [_Reading(*option, columns.get("label")) for option in options]


def _check_class_column(
    table: TextTable, columns: Columns, readings: list[_Reading], location: str, encoding: str
) -> list[Problem]:
    """Raise DarknetError if the header has no class column, and has headings that are unknown.

    Such a table may have its classes under one of them, or no boxes at all. With an `encoding`,
    the user has said that it has boxes, so return a warning.
    """
    headings = table.header.cells if table.header else []
    unknown_headings = [
        heading
        for index, heading in enumerate(headings)
        if heading and index not in columns.values()
    ]
    if readings[0].label_column is not None or not unknown_headings:
        return []
    message = (
        f"the header has no class column, unless that is one of: {', '.join(unknown_headings)}"
    )
    if encoding:
        return [Problem(location, message, "all boxes are read as one class")]
    options = dict.fromkeys(x.encoding for x in readings if x.encoding in BOX_ENCODINGS) or ["xyxy"]
    flags = " or ".join(f"--format csv-{option}" for option in options)
    hint = f"rename it to `class`; if the rows are boxes of a single class, add {flags}"
    raise DarknetError(location, message, hint)


def _find_box_columns(
    header: list[str], columns: Columns, location: str
) -> list[tuple[tuple[int, ...], str]]:
    # After xmin, x3 is a key point.
    if "x3" in columns and normalize_heading(header[columns.get("left", 0)]) == "x1":
        if not all(name in columns for name in _POLYGON_COLUMNS):
            raise DarknetError(location, "the header has x3, but not all of x1, y1 to x4, y4")
        return [(tuple(columns[name] for name in _POLYGON_COLUMNS), "polygon")]
    positions = {
        ("left", "top"): ["xy"],
        ("centre_x", "centre_y"): ["cxcy"],
        ("x", "y"): ["xy", "cxcy"],
    }
    extents = {
        ("right", "bottom"): "xy",
        ("box_width", "box_height"): "wh",
        ("width", "height"): "wh",
    }
    for position, extent in product(positions, extents):
        if all(name in columns for name in position + extent):
            indices = tuple(columns[name] for name in position + extent)
            return [(indices, prefix + extents[extent]) for prefix in positions[position]]
    if "box" not in columns:
        return []
    heading = normalize_heading(header[columns["box"]]).removeprefix("bbox")
    encodings = [heading] if heading in BOX_ENCODINGS else BOX_ENCODINGS
    return [((columns["box"],), encoding) for encoding in encodings]


def _infer_readings(table: TextTable, columns: Columns, location: str) -> list[_Reading]:
    """Return the readings that the types of the cells allow."""
    number_columns, text_columns, box_options = [], [], list[tuple[int, ...]]()
    for index, cells in enumerate(zip(*(row.cells for row in table.rows[:1000]), strict=True)):
        if index in columns.values() or not (values := list(filter(None, cells))):
            continue
        if 2 * sum(map(_is_number, values)) > len(values):  # an invalid row is reported later
            number_columns.append(index)
        elif any(map(_split_box_cell, values)):
            box_options.append((index,))
        else:
            text_columns.append(index)
    number_cells = {row.cells[index] for row in table.rows[:1000] for index in number_columns}
    if table.header and number_columns and number_cells <= {"0", "1", "0.0", "1.0"}:
        message = "the table has a column of 0 and 1 for each class, and no boxes"
        raise DarknetError(
            location, message, "pass a classifier, such as tiny-classifier, as MODEL"
        )
    integer_columns = [
        index
        for index in number_columns
        if not any(re.search(r"[.,]\d*[1-9]", row.cells[index]) for row in table.rows[:1000])
    ]
    windows = (tuple(range(index, index + 4)) for index in number_columns)
    readings = []
    for box_columns in box_options or [
        window for window in windows if {*window} <= {*number_columns}
    ]:
        other_numbers = [index for index in integer_columns if index not in box_columns]
        label_columns = [columns["label"]] if "label" in columns else text_columns or other_numbers
        if len(label_columns) > 1:
            numbers = " or ".join(str(index + 1) for index in label_columns)
            raise DarknetError(location, f"the class could be in column {numbers}", _HEADER_HINT)
        label_column = next(iter(label_columns), None)
        readings += [_Reading(box_columns, encoding, label_column) for encoding in BOX_ENCODINGS]
    if not readings:
        raise DarknetError(location, "expected four columns for the box, or one", _HEADER_HINT)
    return readings


def _is_retinanet_file(path: Path, table: TextTable) -> bool:
    """Return whether this is keras-retinanet's table of corners, which comes with a class list."""
    return (
        table.header is None
        and len(table.rows[0].cells) == 6
        and any(
            re.fullmatch(
                r"(\s*[^,\n]+,\d+)+\s*", read_text_prefix(sibling, 300).rpartition("\n")[0]
            )
            for sibling in path.parent.glob("*.[cC][sS][vV]")
        )
    )


def _list_thousands_separators(rows: list[Row], box_columns: tuple[int, ...]) -> list[str]:
    """Return "", and each mark that could separate thousands wherever it occurs, as in "1,100"."""
    cells, separators = {row.cells[index] for row in rows for index in box_columns}, [""]
    for mark, decimal_mark in (",.", ".,") if len(box_columns) > 1 else ():
        pattern = re.compile(rf"-?[1-9]\d{{0,2}}[{mark}]\d{{3}}([{decimal_mark}]\d+)?")
        marked_cells = [cell for cell in cells if mark in cell]
        if marked_cells and all(map(pattern.fullmatch, marked_cells)):
            separators.append(mark)
    return separators


def _describe_reading(reading: _Reading, readings: list[_Reading]) -> str:
    """Return what distinguishes `reading` among `readings`."""
    box_columns, encodings, _, separators = map(set, zip(*readings, strict=True))
    parts = []
    if len(encodings) > 1:
        meaning = BOX_ENCODINGS.get(reading.encoding)
        parts.append(
            f"{meaning} (--format csv-{reading.encoding})" if meaning else "a centre and a corner"
        )
    if len(box_columns) > 1:
        parts.append(f"boxes from column {reading.box_columns[0] + 1}")
    if len(separators) > 1:
        mark = reading.thousands_separator
        parts.append(f"numbers with {mark!r} after thousands" if mark else "numbers with decimals")
    return ", in ".join(parts)


def _parse_rows(path: Path, rows: list[Row], columns: Columns, reading: _Reading) -> Table:
    annotations: dict[str, Annotation] = {}
    for line_number, cells in rows:
        if (image_path := cells[columns["image"]]) not in annotations:
            location = f"{path}:{line_number}"
            annotations[image_path] = Annotation(
                f"{path}:", image_path=image_path, location=location
            )
        annotation = annotations[image_path]
        values = {name: cells[index] for name, index in columns.items()}
        annotation.split = values.get("split", "")
        if columns.get("width") not in reading.box_columns:
            with suppress(KeyError, ValueError):
                width, height = (_parse_size(values[name]) for name in ("width", "height"))
                annotation.size = width, height
        try:
            annotation.boxes += _parse_boxes(line_number, cells, values, reading)
        except ValueError as error:
            annotation.add_error(line_number, str(error))
    # If no coordinate exceeds 1.5, the boxes are fractions of the image size.
    is_normalized = all(
        max(box.corners) <= 1.5 for annotation in annotations.values() for box in annotation.boxes
    )
    return Table([replace(item, is_normalized=is_normalized) for item in annotations.values()])


def _parse_size(cell: str) -> float:
    """Parse an image's width or height, which is an integer, so that "1,920" is not 1.92."""
    return parse_number(re.sub(r"(?<=^\d)[.,](?=\d{3}$)", "", cell), "the size")


def _parse_boxes(
    line_number: int, cells: list[str], values: dict[str, str], reading: _Reading
) -> list[Box]:
    box_cells = tuple(cells[index] for index in reading.box_columns)
    if all(map(_EMPTY_BOX_PATTERN.fullmatch, box_cells)):
        return []
    if not (boxes := [box_cells] if box_cells[1:] else _split_box_cell(box_cells[0])):
        raise ValueError(f"expected four numbers for each box, got {box_cells[0][:60]!r}")
    label = "object" if reading.label_column is None else cells[reading.label_column]
    label = re.sub(r"^(\d+)\.0$", r"\1", parse_class_name(label))
    box_type = BoxType.OBJECT
    for name, flagged_type in (("difficult", BoxType.DIFFICULT), ("crowd", BoxType.CROWD)):
        box_type = flagged_type if name in values and parse_flag(values[name], name) else box_type
    return [Box(line_number, label, _parse_corners(box, reading), box_type) for box in boxes]


def _parse_corners(cells: tuple[str, ...], reading: _Reading) -> Corners:
    separator = reading.thousands_separator
    values = [parse_number(cell.replace(separator, ""), "the box") for cell in cells]
    x, y, extent_x, extent_y, *_ = values
    match reading.encoding:
        case "polygon":
            return enclose_polygon(values[0::2], values[1::2])
        case "xyxy":
            return x, y, extent_x, extent_y
        case "xywh":
            return x, y, x + extent_x, y + extent_y
        case "cxcyxy":
            return 2 * x - extent_x, 2 * y - extent_y, extent_x, extent_y
        case _:
            return enclose_rectangle(x, y, extent_x, extent_y)


def create_csv_formats(encoding: str = "") -> tuple[TableFormat, ...]:
    read_file = partial(_read_file, encoding=encoding)
    return tuple(TableFormat(CSV_NAME, suffix, _find_start, read_file) for suffix in SUFFIXES)
