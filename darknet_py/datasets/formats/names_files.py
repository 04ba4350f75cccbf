"""The files in which labelling tools leave class names, other than a plain names file."""

import csv
import re
from contextlib import suppress
from pathlib import Path

from darknet_py.base.files import MALFORMED_JSON_ERRORS, read_json, read_rows, read_text
from darknet_py.models.names import Names, clean_names, read_names
from darknet_py.network.file_types import FileType, detect_file_type

TOOL_FILE_PATTERN = re.compile(
    r"notes\.json|.*\.pbtxt"
    r"|_?(class(es)?|labels?|names|categories)([ _-]?(names?|list|map|mapping|ids))?\.(txt|csv)",
    re.IGNORECASE,
)
MAX_ID_RANGE_FACTOR = 2  # sparser numbers are counts or keys, and not class ids
_PBTXT_FIELD = re.compile(r"""(\w+)\s*:\s*(?:"(.*?)"|'(.*?)'|([^\s,]+))""")


def read_tool_names(path: Path) -> tuple[Names, int] | None:
    """Return the class names in `path` and the id of the first, or None if it has other content."""
    with suppress(*MALFORMED_JSON_ERRORS):
        names_by_id = _read_names_by_id(path)
        first_id = min(names_by_id)
        class_ids = range(first_id, max(names_by_id) + 1)  # an unused id is its own name
        if len(class_ids) <= MAX_ID_RANGE_FACTOR * len(names_by_id):
            names = [names_by_id.get(class_id, str(class_id)) for class_id in class_ids]
            return clean_names(names), first_id
    return None


def _read_names_by_id(path: Path) -> dict[int, str]:
    suffix = path.suffix.lower()
    if suffix == ".json":  # Label Studio
        return {int(entry["id"]): entry["name"] for entry in read_json(path)["categories"]}
    if suffix == ".pbtxt":  # TensorFlow's label map
        items = re.findall(r"(?s)item\s*:?\s*\{(.*?)\}", read_text(path))
        fields = [
            {key: "".join(values) for key, *values in _PBTXT_FIELD.findall(item)} for item in items
        ]
        return {int(item["id"]): item.get("display_name") or item["name"] for item in fields}
    if detect_file_type(path) != FileType.TEXT:
        return {}
    lines = [text for _, text in read_rows(path)]
    if any(re.search(r"(?i)\.(jpe?g|png|bmp|tiff?|webp)\b", line) for line in lines[:10]):
        return {}
    if suffix == ".csv":  # keras-retinanet has name,id; either order is read
        separator = max(",;\t", key="".join(lines).count)
        rows = [
            sorted((cell.strip().removesuffix(".0") for cell in row if cell), key=str.isdecimal)
            for row in csv.reader(lines, delimiter=separator)
        ]
        return {int(row[1]): row[0] for row in rows if len(row) == 2 and row[1].isdecimal()}
    if all(matches := [re.fullmatch(r"(\d+)[\s:,]+(\D.*)", line) for line in lines]):
        return {int(match[1]): match[2] for match in matches if match}
    if lines[0].startswith("# label:"):  # CVAT's colours, which it sorts by name
        return {}
    # LabelMe's list starts with two entries that are not classes; the second has the id 0.
    names = [name for name in read_names(path) if name not in ("__ignore__", "_background_")]
    return dict(enumerate(names, start="_background_" in lines))
