"""Dataset descriptor files: Darknet's .data and Ultralytics' data.yaml."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from darknet_py.base.errors import DarknetError, Problem
from darknet_py.base.files import read_rows
from darknet_py.base.yaml_files import read_yaml
from darknet_py.datasets.layout.class_lists import ClassList
from darknet_py.datasets.layout.conventions import parse_split_name
from darknet_py.datasets.layout.paths import PathFinder
from darknet_py.models.names import read_names
from darknet_py.network import limits

ROBOFLOW_PATH = re.compile(r"\.\./(train|valid|test)/images")


class PathEntry(NamedTuple):
    """A descriptor's unresolved path to a list, table or image directory, with its location."""

    text: str
    location: str


@dataclass
class Descriptor:
    file: Path
    base_directories: list[Path]  # base directories for its relative paths
    path_entries: dict[str, list[PathEntry]] = field(default_factory=dict)  # by split
    class_list: ClassList | None = None
    class_count: int | None = None
    has_key_points: bool = False
    problems: list[Problem] = field(default_factory=list)

    def resolve_entry(self, path_entry: PathEntry, paths: PathFinder) -> Path:
        # Roboflow writes ../train/images for train/images in the descriptor's directory.
        sibling_path = self.file.parent / path_entry.text.removeprefix("../")
        if ROBOFLOW_PATH.fullmatch(path_entry.text) and sibling_path.is_dir():
            return sibling_path
        (resolved_path,) = paths.locate_paths(
            [path_entry.text], self.file, self.base_directories, path_entry.location
        )
        if resolved_path is None:
            hint = "use a path relative to this file's directory, or delete the line"
            raise DarknetError(path_entry.location, f"{path_entry.text[:300]} was not found", hint)
        return resolved_path


def get_default_bases(directory: Path) -> list[Path]:
    """Return the base directories for the relative paths of a file in `directory`.

    Darknet and YOLOv5 resolve paths from the working directory, usually the parent of `data`.
    """
    return [directory, Path(), directory.absolute().parent]


def read_data_values(path: Path) -> dict[str, PathEntry]:
    """Return the values of a .data file by key, each with its location.

    As in Darknet, the first occurrence of a duplicate key is used.
    """
    values: dict[str, PathEntry] = {}
    for line_number, text in read_rows(path, limits.MAX_CFG_BYTES):
        key, separator, value = re.sub(r"(^|\s)[#;].*", "", text).partition("=")
        if key and not separator:
            raise DarknetError(f"{path}:{line_number}", f"expected key = value, got {text[:60]!r}")
        if value.strip():
            values.setdefault(
                key.strip().lower(), PathEntry(value.strip(), f"{path}:{line_number}")
            )
    return values


def read_data_file(path: Path, paths: PathFinder) -> Descriptor:
    values = read_data_values(path)
    descriptor = Descriptor(path, get_default_bases(path.parent))
    descriptor.path_entries = {
        split: [values[key]] for key in values if (split := _parse_split_key(key))
    }
    if "classes" in values:
        text, location = values["classes"]
        if not re.fullmatch(r"[1-9][0-9]{0,4}(\.0*)?", text):
            raise DarknetError(location, f"expected an integer > 0 for classes, got {text[:40]!r}")
        descriptor.class_count = int(float(text))
    if "names" in values:
        file, class_count = descriptor.resolve_entry(values["names"], paths), descriptor.class_count
        descriptor.class_list = ClassList(read_names(file, class_count), file)
        if class_count not in (None, len(descriptor.class_list.names)):
            message = (
                f"classes={class_count}, but {file} has {len(descriptor.class_list.names)} names"
            )
            raise DarknetError(
                values["classes"].location, message, "set classes to the number of names"
            )
    return descriptor


def read_data_yaml(path: Path) -> Descriptor:
    document = read_yaml(path)
    root_path = str(document.get("path") or "")
    descriptor = Descriptor(
        path, get_default_bases(path.parent), has_key_points="kpt_shape" in document
    )
    for key, value in document.items():
        if value and value not in ("null", "~") and (split := _parse_split_key(key)):
            entries = value if isinstance(value, list) else [value]
            descriptor.path_entries[split] = [
                PathEntry(_join_root_path(root_path, str(entry)), f"{path}: {key}")
                for entry in entries
            ]
    # Roboflow declares a test split even if the export has none.
    if document.get("test") == "../test/images" and not (path.parent / "test").exists():
        descriptor.problems.append(Problem(f"{path}: test", "this export has no test split"))
        del descriptor.path_entries["test"]
    if "names" in document:
        descriptor.class_list = ClassList(read_names(path), path)
    return descriptor


def _join_root_path(root_path: str, entry: str) -> str:
    is_absolute = re.match(r"[/\\]|[A-Za-z]:", entry)
    return entry if is_absolute or not root_path else f"{root_path}/{entry}"


def _parse_split_key(key: str) -> str | None:
    """Return the split that `key` names, or None: `val` is a split, and `val_ratio` is not."""
    return parse_split_name(key) if key.isalpha() else None
