"""Recognition of the label formats that are not read, so that an error can name them."""

import re
from pathlib import Path

from darknet_py.base.errors import DarknetError
from darknet_py.base.files import read_text_prefix

_EXPORT_HINT = "export the labels as YOLO txt, Pascal VOC, COCO JSON, LabelMe JSON or CSV"
_HEADER_HINT = "start it with a row such as: filename,class,xmin,ymin,xmax,ymax"
_ARCHIVE_SUFFIXES = (".zip", ".tar", ".gz", ".tgz", ".bz2", ".xz", ".7z", ".rar")
_DESCRIPTION_AND_HINT_BY_SUFFIX = {
    **dict.fromkeys(_ARCHIVE_SUFFIXES, ("an archive", "unpack it, and pass the directory")),
    **dict.fromkeys((".tfrecord", ".record"), ("a TFRecord file", _EXPORT_HINT)),
    **dict.fromkeys((".xlsx", ".xls", ".ods"), ("a spreadsheet", "save it as CSV")),
    **dict.fromkeys((".jsonl", ".ndjson", ".manifest"), ("a JSON Lines file", _EXPORT_HINT)),
    ".parquet": ("a Parquet file", _EXPORT_HINT),
    ".mat": ("a MATLAB file", _EXPORT_HINT),
    **dict.fromkeys((".csv", ".tsv"), ("a table without an image column and a box", _HEADER_HINT)),
    ".json": ("JSON that is neither COCO's nor LabelMe's", _EXPORT_HINT),
    ".xml": ("XML that is neither Pascal VOC's nor CVAT's", _EXPORT_HINT),
}
_DESCRIPTION_BY_PATTERN = {
    r'"(_via_img_metadata|shape_attributes)"': "a VGG Image Annotator file",
    r'"(rectanglelabels|polygonlabels)"': "a Label Studio export",
    r'"coordinates"\s*:\s*\{': "a Create ML file",
    r'"classTitle"': "a Supervisely file",
    r'"boundingBox"': "a VoTT export",
    r"\A\s*[A-Za-z][\w-]*( +[-+.\de]+){14}": "a KITTI label file",
    r"\A\s*(-?\d+,){4}[01],\d+,-?\d,-?\d,?\s*(\n|$)": "a VisDrone label file",
    r"\A\s*(imagesource:|gsd:|([-.\d]+ +){8}[^\W\d]\S*( +\d)?\s*(\n|$))": "a DOTA label file",
    r"\A\s*[A-Za-z][A-Za-z_ ]*( +[\d.]+){3} +\d\d[\d.]*\s*(\n|$)": "an OIDv4 Toolkit label file",
}
_TEXT_SUFFIXES = (".json", ".txt")


def identify_foreign_format(text: str) -> str | None:
    """Return the description of the unsupported format that the start of a file, `text`, has."""
    patterns = _DESCRIPTION_BY_PATTERN.items()
    return next(
        (description for pattern, description in patterns if re.search(pattern, text)), None
    )


def detect_unsupported_labels(path: Path) -> DarknetError | None:
    """Return an error that names the format of `path`, or None if it is unlikely to be labels."""
    suffix = path.suffix.lower()
    description, hint = _DESCRIPTION_AND_HINT_BY_SUFFIX.get(suffix, (None, _EXPORT_HINT))
    if suffix in _TEXT_SUFFIXES:
        description = identify_foreign_format(read_text_prefix(path, 1 << 16)) or description
    return (
        DarknetError(path, f"this is {description}, which is unsupported as labels", hint)
        if description
        else None
    )


def has_box_keywords(path: Path) -> bool:
    """Return whether the first 64 KiB of `path` have a key or column name used for boxes."""
    pattern = "|".join(
        [*_DESCRIPTION_BY_PATTERN, r"(?i:b(ou)?n?d(ing)?_?box|bbox|\bx_?min\b|annotations?\b)"]
    )
    return re.search(pattern, read_text_prefix(path, 1 << 16)) is not None
