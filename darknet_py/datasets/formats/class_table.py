"""A classifier's labels as a table: one class column, or a column of 0 and 1 for each class."""

import re
from pathlib import Path
from urllib.parse import unquote

from darknet_py.base.errors import DarknetError, Problem
from darknet_py.base.files import read_text
from darknet_py.datasets.formats.annotation import (
    Annotation,
    Box,
    Table,
    TableFormat,
    parse_class_name,
)
from darknet_py.datasets.formats.csv_table import CSV_NAME
from darknet_py.datasets.formats.table_text import (
    COMMON_ALIASES,
    SUFFIXES,
    TextTable,
    find_columns,
    find_table_start,
    match_columns,
    split_table,
)

_ALIASES = COMMON_ALIASES | {
    "image": f"{COMMON_ALIASES['image']} id",
    "label": f"{COMMON_ALIASES['label']} choice choices target tag",
}


def _is_header(cells: list[str]) -> bool:
    return len(cells) > 1 and "image" in match_columns(cells, _ALIASES)


def _find_start(text: str) -> tuple[int, str, bool] | None:
    return find_table_start(text, _is_header, lambda cells: len(cells) == 2)


def _read_file(path: Path) -> Table:
    text = read_text(path)
    if (start := _find_start(text)) is None:
        raise DarknetError(f"{path}:1", "expected an image and a class in each row")
    text_table, table = split_table(path, text, start), Table()
    columns = find_columns(text_table, _ALIASES)
    labels_by_row = _read_labels(text_table, columns, f"{path}:{start[0] + 1}")
    for (line_number, cells), labels in zip(text_table.rows, labels_by_row, strict=True):
        image_path = cells[columns["image"]]
        # Label Studio exports the URL at which it served the image.
        image_path = unquote(image_path.partition("?d=")[2]) or image_path
        annotation = Annotation(
            f"{path}:", [], image_path, f"{path}:{line_number}", is_normalized=True
        )
        annotation.split = cells[columns["split"]] if "split" in columns else ""
        if not labels:
            table.problems.append(Problem(annotation.location, "the image has no class; skipped"))
            continue
        try:
            if labels[1:] or labels[0].startswith(("{", "[")):
                raise ValueError("the image has several classes, and a classifier learns one")
            annotation.boxes.append(Box(line_number, parse_class_name(labels[0]), (0, 0, 1, 1)))
        except ValueError as error:
            annotation.add_error(line_number, str(error))
        table.annotations.append(annotation)
    return table


def _read_labels(table: TextTable, columns: dict[str, int], location: str) -> list[list[str]]:
    """Return the classes of each row."""
    headings = (table.header or table.rows[0]).cells
    indices = [
        index for index, text in enumerate(headings) if text and index not in columns.values()
    ]
    if "label" in columns or len(indices) == 1:
        label_index = columns["label"] if "label" in columns else indices[0]
        return [[cells[label_index]] if cells[label_index] else [] for _, cells in table.rows]
    flags = (cells[index] for _, cells in table.rows for index in indices)
    if not table.header or not all(re.fullmatch(r"[01](\.0)?", flag) for flag in flags):
        names = ", ".join(headings[index] for index in indices)
        message = f"the header has no class column, unless that is one of: {names}"
        raise DarknetError(location, message, "rename it to `class`")
    return [
        [headings[index] for index in indices if cells[index].startswith("1")]
        for _, cells in table.rows
    ]


CLASS_TABLE_FORMATS = tuple(
    TableFormat(CSV_NAME, suffix, _find_start, _read_file) for suffix in SUFFIXES
)
