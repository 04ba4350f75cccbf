"""Splitting a CSV, TSV or text table into a header and rows of cells."""

import csv
import io
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from darknet_py.base.errors import DarknetError
from darknet_py.media.images import IMAGE_SUFFIXES

SUFFIXES = (".csv", ".tsv", ".txt")
MAX_HEADER_ROWS = 10  # rows searched for the header; a spreadsheet may have a title above it
# The aliases of each column in order of priority, in lower case without spaces or punctuation.
COMMON_ALIASES = {
    "image": "filename filepath imagepath imagename imgname imgpath imagefile file image img path "
    "imageid imgid frame fname",
    "label": "classname labelname categoryname class label category name classes labels "
    "classid categoryid",
    "split": "split subset set",
}
_SPACED_NUMBER = re.compile(r"^([1-9]\d?)\s(\d{3}(?:[.,]\d+)?)$")

type Columns = dict[str, int]  # the index of each column, by its meaning


class Row(NamedTuple):
    line: int
    cells: list[str]


class TextTable(NamedTuple):
    header: Row | None
    rows: list[Row]


def find_table_start(
    text: str, is_header: Callable[[list[str]], object], is_data: Callable[[list[str]], object]
) -> tuple[int, str, bool] | None:
    """Return the index of the table's first line, its separator and whether that is a header."""
    lines = text[:100_000].splitlines()[:MAX_HEADER_ROWS]
    for line_index, line in enumerate(lines):
        for separator in ",;\t ":
            cells = _clean_cells(next(_create_reader([line.replace("\0", "")], separator), []))
            if not any(map(is_image_name, cells)) and is_header(cells):
                return line_index, separator, True
            if any(map(is_image_name, cells)) and is_data(cells):
                # Rows above it are data too, unless they have other headings than those we know.
                while line_index and separator in lines[line_index - 1]:
                    line_index -= 1
                cells = _clean_cells(next(_create_reader([lines[line_index]], separator), []))
                return line_index, separator, not any(map(is_image_name, cells))
    return None


def split_table(path: Path, text: str, start: tuple[int, str, bool]) -> TextTable:
    """Return the rows of `text` that are not blank, padded to one length."""
    start_index, separator, has_header = start
    reader = _create_reader(io.StringIO(text, newline="").readlines()[start_index:], separator)
    rows, line_number = [], start_index + 1
    try:
        for cells in reader:
            if reader.line_num + start_index > line_number:
                _check_quotes(cells, separator, f"{path}:{line_number}")
            if any(cells := _clean_cells(cells)):
                rows.append(Row(line_number, cells))
            line_number = start_index + reader.line_num + 1
    except csv.Error as error:
        hint = "check that each quote is closed"
        raise DarknetError(f"{path}:{line_number}", f"invalid CSV: {error}", hint) from error
    column_count = max(len(row.cells) for row in rows)
    for row in rows:
        row.cells.extend([""] * (column_count - len(row.cells)))
    return TextTable(rows[0], rows[1:]) if has_header else TextTable(None, rows)


def _create_reader(lines: list[str], separator: str) -> Any:
    return csv.reader(lines, delimiter=separator, skipinitialspace=True)


def _clean_cells(cells: list[str]) -> list[str]:
    """Strip each cell, and remove the space after thousands from a number such as "1 100,5"."""
    return [_SPACED_NUMBER.sub(r"\1\2", cell.strip()) for cell in cells]


def _check_quotes(cells: list[str], separator: str, location: str) -> None:
    """Raise DarknetError if a cell of several lines has swallowed the rows that follow it."""
    lines = [line for cell in cells for line in cell.splitlines()[1:]]
    if any(
        line.count(separator) >= min(len(cells) - 1, 4) and re.search(r"\w", line) for line in lines
    ):
        message = "a quote is not closed, so the following rows are read as part of this one"
        raise DarknetError(location, message, "close the quote, or remove it")


def is_image_name(text: str) -> bool:
    return text.lower().endswith(IMAGE_SUFFIXES)


def match_columns(header: list[str], aliases_by_column: dict[str, str]) -> Columns:
    """Return the index in `header` of the first alias of each column that it has."""
    names, columns = list(map(normalize_heading, header)), {}
    for column, aliases in aliases_by_column.items():
        if indices := [names.index(alias) for alias in aliases.split() if alias in names]:
            columns[column] = indices[0]
    return columns


def normalize_heading(text: str) -> str:
    return re.sub(r"[\W_]", "", text).lower()


def find_columns(table: TextTable, aliases_by_column: dict[str, str]) -> Columns:
    """Return the columns that the header names. A column of image file names is "image"."""
    header = table.header.cells if table.header else []
    cells = table.rows[0].cells if table.rows else []
    indices = [index for index, cell in enumerate(cells) if is_image_name(cell)]
    index = match_columns(header, aliases_by_column).get("image")
    index = (index if index in indices or not indices else indices[0]) or 0
    other_headings = [heading if other != index else "" for other, heading in enumerate(header)]
    return match_columns(other_headings, aliases_by_column) | {"image": index}
