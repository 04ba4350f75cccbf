"""Resolution of the class list that the class ids in each label file refer to."""

import re
from collections.abc import Sequence
from functools import cache, partial
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from darknet_py.base.errors import DarknetError, Problem
from darknet_py.base.yaml_files import has_key
from darknet_py.datasets.formats.csv_table import CSV_NAME
from darknet_py.datasets.formats.names_files import TOOL_FILE_PATTERN, read_tool_names
from darknet_py.datasets.formats.yolo import YOLO, YOLO_POSE
from darknet_py.datasets.layout.conventions import list_enclosing_directories
from darknet_py.datasets.layout.index import FileIndex
from darknet_py.datasets.layout.schema import Entry, Layout, read_annotation
from darknet_py.models.names import YAML_SUFFIXES, Names, find_name, merge_names, read_names

_NAMES_FILE_SUFFIXES = (".names", "classes.txt", "_darknet.labels", ".yaml", ".yml")
# Stems of the .names and .data files that ship with Darknet.
DARKNET_DEFAULT_STEMS = ("coco", "voc", "9k", "openimages", "imagenet1k", "combine9k")


class ClassList(NamedTuple):
    names: Names
    file: Path
    first_id: int = 0  # as the file states it

    @property
    def is_darknet_default(self) -> bool:
        return self.file.stem in DARKNET_DEFAULT_STEMS


def resolve_class_names(
    layout: Layout,
    entries: Sequence[Entry],
    index: FileIndex,
    root: Path,
    declared_list: ClassList | None,
    requested_names: Names | None,
) -> None:
    """Set `layout.names`, and each entry's `names` if the class lists are per directory.

    Args:
        declared_list: The class list that a .data file or a data.yaml specifies.
        requested_names: The names that the user has passed. They take precedence over a list
            that ships with Darknet, such as coco.names, and over an unrelated list of a tool.
    """
    # The lists of labelling tools only translate ids. They do not reorder named classes.
    has_ids = not any(
        isinstance(box.label, str) and not box.label.isdecimal()
        for entry in entries
        if entry.annotation
        for box in entry.annotation.boxes
    )
    read_class_list = cache(partial(_read_directory_class_list, index, has_ids, requested_names))
    root_lists = [
        class_list
        for class_list in map(read_class_list, list_enclosing_directories(root))
        if class_list
    ]
    primary_list = declared_list or next(
        (class_list for class_list in root_lists if not class_list.is_darknet_default), None
    )
    label_names = _collect_label_names(layout, entries, primary_list)
    if label_names:
        covering_list = next(
            (class_list for class_list in root_lists if set(label_names) <= set(class_list.names)),
            None,
        )
        selected_list = primary_list or covering_list
        layout.names, layout.has_class_order = (
            selected_list.names if selected_list else label_names,
            selected_list is not None,
        )
        return

    @cache
    def find_nearby_lists(label_directory: Path, image_directory: Path) -> list[ClassList]:
        directories = [
            label_directory,
            image_directory,
            *_list_parent_directories(root, label_directory),
        ]
        return [class_list for class_list in map(read_class_list, directories) if class_list]

    nearby_lists = [
        (entry, find_nearby_lists(entry.label_file.parent, entry.image_path.parent))
        for entry in entries
        if entry.label_file
    ]
    entry_lists = [
        next((class_list for class_list in candidates if not class_list.is_darknet_default), None)
        for _, candidates in nearby_lists
    ]
    unique_lists = list(dict.fromkeys(filter(None, entry_lists)))
    if not primary_list and not unique_lists and not requested_names:
        primary_list = next(
            chain(root_lists, *(candidates for _, candidates in nearby_lists[:1])), None
        )
    if layout.format is YOLO:
        _check_first_id(primary_list or next(iter(unique_lists), None), entries)
    if primary_list:
        for class_list in unique_lists:  # labelImg appends new classes to the list in labels/
            if (
                not declared_list
                and class_list.names[: len(primary_list.names)] == primary_list.names
            ):
                primary_list = primary_list._replace(names=class_list.names)
            _check_class_list(class_list, primary_list, layout)
        layout.names = primary_list.names
        if (
            layout.format is YOLO
            and primary_list.file.suffix in YAML_SUFFIXES
            and has_key(primary_list.file, "kpt_shape")
        ):
            layout.format = YOLO_POSE
    elif unique_lists:
        layout.names = merge_names(class_list.names for class_list in unique_lists)
        has_conflict = len({class_list.names for class_list in unique_lists}) > 1
        for (entry, _), entry_list in zip(nearby_lists, entry_lists, strict=True):
            if entry_list is None and has_conflict:
                message = (
                    "no class list for this label file, "
                    f"and {unique_lists[0].file} and {unique_lists[-1].file} differ"
                )
                raise DarknetError(entry.label_file, message, "add a classes.txt to its directory")
            entry.names = entry_list.names if entry_list else None


def _collect_label_names(
    layout: Layout, entries: Sequence[Entry], primary_list: ClassList | None
) -> Names:
    """Return the sorted class names that the annotations of `entries` contain.

    If all labels of a CSV file are small integers, convert them to class ids and return ().
    """
    annotations = [entry.annotation for entry in entries if entry.annotation]
    names = {
        box.label
        for annotation in annotations
        for box in annotation.boxes
        if isinstance(box.label, str)
    }
    is_numeric = bool(names) and all(
        re.fullmatch(r"[0-9]{1,5}" if primary_list else r"[0-9]{1,2}", name) for name in names
    )
    if (
        layout.format.name == CSV_NAME
        and is_numeric
        and not (primary_list and names <= set(primary_list.names))
    ):
        first_id = primary_list.first_id if primary_list else 0
        for annotation in annotations:
            annotation.boxes = [
                box._replace(label=int(box.label) - first_id) for box in annotation.boxes
            ]
        return ()
    return tuple(sorted(names))


def _check_first_id(class_list: ClassList | None, entries: Sequence[Entry]) -> None:
    """Raise DarknetError if YOLO's ids could count from 0, as usual, or as `class_list` does."""
    boxes = (box for entry in entries for box in read_annotation(entry, YOLO).boxes)
    if class_list and class_list.first_id and all(box.label != 0 for box in boxes):
        message = (
            f"it counts classes from {class_list.first_id} and no label has the id 0, so the id "
            f"{class_list.first_id} could be its first class or, as usual in YOLO, a later one"
        )
        raise DarknetError(class_list.file, message, "list the names from id 0 in a classes.txt")


def _list_parent_directories(root: Path, directory: Path) -> list[Path]:
    """Return the parents of `directory` up to `root`, or else up to the root of its dataset."""
    parents = [
        parent for parent in directory.absolute().parents if parent.is_relative_to(root.absolute())
    ]
    return parents or list_enclosing_directories(directory)


def _read_directory_class_list(
    index: FileIndex, has_ids: bool, requested_names: Names | None, directory: Path
) -> ClassList | None:
    """Return the class list in `directory`, or None. Raise DarknetError if its lists differ."""
    files = index.list_files(directory, *_NAMES_FILE_SUFFIXES)
    files = [
        file for file in files if file.suffix.lower() not in YAML_SUFFIXES or has_key(file, "names")
    ]
    files = [file for file in files if file.stem not in DARKNET_DEFAULT_STEMS] or files
    class_lists = [ClassList(read_names(file), file) for file in files]
    if has_ids and all(class_list.is_darknet_default for class_list in class_lists):
        tool_files = [
            directory / name
            for name in index.list_names(directory, "")
            if TOOL_FILE_PATTERN.fullmatch(name)
        ]
        class_lists = [
            ClassList(result[0], file, result[1])
            for file in tool_files
            if (result := read_tool_names(file))
            and not (requested_names and set(result[0]).isdisjoint(requested_names))
        ] or class_lists
    for class_list in class_lists[1:]:
        if class_list.names != class_lists[0].names:
            message = f"class names differ from those in {class_list.file}"
            hint = "remove the class list that does not match the labels, or pass one with --names"
            raise DarknetError(class_lists[0].file, message, hint)
    return next(iter(class_lists), None)


def _check_class_list(local_list: ClassList, primary_list: ClassList, layout: Layout) -> None:
    """Raise DarknetError if a class has different ids in `local_list` and `primary_list`.

    Other differences cause at most a warning, because `local_list` may be older or translated.
    """
    if local_list.names == primary_list.names[: len(local_list.names)]:
        return
    for class_id, name in enumerate(local_list.names):
        if (primary_id := find_name(name, primary_list.names)) not in (None, class_id):
            message = (
                f"{name} is class {class_id} here, and class {primary_id} in {primary_list.file}"
            )
            raise DarknetError(
                local_list.file, message, "delete the class list that does not match the labels"
            )
    layout.problems.append(
        Problem(
            str(local_list.file),
            f"class names differ from those in {primary_list.file}, which are used",
        )
    )
