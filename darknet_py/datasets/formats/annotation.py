"""Reader output: unvalidated boxes as the label file stores them, with their locations."""

import math
import re
import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from darknet_py.base.errors import Problem
from darknet_py.datasets.samples import BoxType
from darknet_py.models.names import Names, clean_names

type Corners = tuple[float, float, float, float]


class Box(NamedTuple):
    line: int
    label: int | str  # a class id, or a class name
    corners: Corners
    type: BoxType = BoxType.OBJECT
    area: float | None = None  # of the object's segmentation, if the format stores it


@dataclass(slots=True)
class Annotation:
    """The labels of one image."""

    origin: str  # location prefix: the location of a box is origin + Box.line
    boxes: list[Box] = field(default_factory=list)
    image_path: str = ""  # unresolved, as in the label file
    location: str = ""  # location of the image's entry in a table
    size: tuple[float, float] = (0, 0)  # (width, height) of the labelled image, if declared
    is_normalized: bool = False  # whether boxes are fractions of the image size, not pixels
    id: int | str | None = None
    split: str = ""  # set if the table has a column for it
    ambiguous_polygon_flags: list[bool] = field(
        default_factory=list
    )  # whether each polygon could be key points
    problems: list[Problem] = field(default_factory=list)

    def add_error(self, line: int, message: str, hint: str = "", group_key: str = "") -> None:
        self.problems.append(Problem(f"{self.origin}{line}", message, hint, True, group_key))

    def add_warning(self, line: int, message: str, hint: str = "") -> None:
        self.problems.append(Problem(f"{self.origin}{line}", message, hint))


@dataclass
class Table:
    """The annotations of many images, from one file."""

    annotations: list[Annotation] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)
    names: Names | None = None  # names of its class ids, if the file declares them
    category_ids: list[int] | None = None  # the file's category id for each of `names`
    # If the file does not say what its numbers mean: each possible table, by its description.
    readings: dict[str, Table] = field(default_factory=dict)
    has_scores: bool = False  # then its boxes are a model's detections


@dataclass(frozen=True)
class SidecarFormat:
    """A format with one label file per image, named after that image."""

    name: str
    suffix: str
    matches_content: Callable[[str], object]  # tests a prefix of the file's text
    read: Callable[[Path], Annotation]
    has_class_names: bool = True  # False if the labels are class ids
    # Whether the tool opens the image that the file names, rather than the one of the same stem.
    follows_image_path: bool = False


@dataclass(frozen=True)
class TableFormat:
    """A format in which one file lists many images and their boxes."""

    name: str
    suffix: str
    matches_content: Callable[[str], object]
    read: Callable[[Path], Table]


@dataclass(frozen=True)
class PathFormat:
    """A classification format, in which a path or a table gives each image one class."""

    name: str


def enclose_polygon(xs: Sequence[float], ys: Sequence[float]) -> Corners:
    """Return the xyxy bounding box of the polygon with vertex coordinates `xs` and `ys`."""
    if any(map(math.isnan, (*xs, *ys))):  # min and max would not propagate NaN
        return math.nan, math.nan, math.nan, math.nan
    return min(xs), min(ys), max(xs), max(ys)


def enclose_rectangle(x: float, y: float, width: float, height: float, angle: float = 0) -> Corners:
    """Return the xyxy bounding box of a rectangle centred at (x, y), with `angle` in radians."""
    if angle:
        cos, sin = abs(math.cos(angle)), abs(math.sin(angle))
        width, height = width * cos + height * sin, width * sin + height * cos
    return x - width / 2, y - height / 2, x + width / 2, y + height / 2


def parse_number(text: str | None, field_name: str) -> float:
    """Parse `text` as a number with a decimal point or comma.

    Raise ValueError, with a user-facing message that names `field_name`, if it is not a number.
    """
    try:
        return float((text or "").replace(",", "."))
    except ValueError:
        raise ValueError(f"expected a number for {field_name}, got {(text or '')[:40]!r}") from None


def parse_class_name(text: object) -> str:
    """Return `text` stripped. Raise a user-facing ValueError if it is empty or not UTF-8."""
    name = "" if text is None else str(text).strip(" \t\r\n\0")
    if not name:
        raise ValueError("the class name is empty")
    if re.search("[\ud800-\udfff\ufffd]", name):
        raise ValueError("the class name is not UTF-8 text")
    return clean_names([unicodedata.normalize("NFC", name)])[0]


def parse_flag(value: object, field_name: str) -> bool:
    """Parse a boolean as JSON, XML or a spreadsheet has it. Raise a user-facing ValueError."""
    text = str(value).strip().lower().removesuffix(".0")
    if text not in ("1", "true", "yes", "0", "false", "no", "none", "", "-1"):
        raise ValueError(f"expected 0, 1, true or false for {field_name}, got {str(value)[:40]!r}")
    return text in ("1", "true", "yes")
