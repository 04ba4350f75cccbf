"""Classification datasets: a directory per class, a table, or Darknet's lists with a `labels` file.

Each image gets one full-image box, so validation, holdout and class matching by name work as
they do for a detector.
"""

import os
from collections import defaultdict
from pathlib import Path

from darknet_py.base.errors import DarknetError, Problem, collect_errors, report_problems
from darknet_py.datasets.formats.annotation import Annotation, Box, PathFormat
from darknet_py.datasets.layout.class_tables import find_class_table_layout
from darknet_py.datasets.layout.conventions import (
    count_common_parts,
    extract_group_tokens,
    extract_non_split_tokens,
    get_parts_below,
    parse_split_name,
)
from darknet_py.datasets.layout.descriptors import read_data_file, read_data_values
from darknet_py.datasets.layout.image_directory import ImageDirectory
from darknet_py.datasets.layout.index import FileIndex
from darknet_py.datasets.layout.lists import read_list
from darknet_py.datasets.layout.paths import PathFinder
from darknet_py.datasets.layout.schema import Entry, Layout, Listing, read_annotation
from darknet_py.media.images import IMAGE_SUFFIXES
from darknet_py.models.names import Names, read_names

CLASS_DIRECTORIES = PathFormat("a folder for each class")
LABELS_IN_PATHS = PathFormat("Darknet's classifier lists")
_LAYOUT_HINT = (
    "a classifier needs DATA/CLASS/*.jpg, DATA/train/CLASS/*.jpg, a table of classes, "
    "or a .data file with `labels`"
)

# For each image directory, its path components relative to the root or the split directory.
type ClassDirectories = dict[Path, tuple[str, ...]]


def find_class_layout(
    path: Path, names: Names | None = None, images: Path | None = None, format: str | None = None
) -> Layout:
    if not path.exists():
        raise DarknetError(path, "no such file or directory")
    if format not in (None, "csv", "directories"):
        raise DarknetError(
            "--format", f"expected csv or directories for a classifier, got {format!r}"
        )
    index = FileIndex()
    image_directory = ImageDirectory(images, index) if images else None
    if path.is_file() and path.suffix.lower() == ".data":
        return _build_list_layout(path, index, image_directory)
    descriptor_paths = [
        file for file in index.list_files(path, ".data") if "labels" in read_data_values(file)
    ]
    if descriptor_paths[1:]:
        message = f"both {descriptor_paths[0]} and {descriptor_paths[1]} describe this dataset"
        raise DarknetError(path, message, "pass one of them as DATA")
    if descriptor_paths and not format:
        return _build_list_layout(descriptor_paths[0], index, image_directory)
    layouts, errors = list[Layout](), list[Problem]()
    with collect_errors(errors):
        if format != "directories":
            layouts += filter(None, [find_class_table_layout(path, index, image_directory, names)])
    with collect_errors(errors):
        if format != "csv" and path.is_dir():
            layouts.append(_build_directory_layout(path, index))
    if not layouts:
        report_problems(errors[:1])
        raise DarknetError(path, "expected a directory, a .data file or a table", _LAYOUT_HINT)
    if layouts[1:]:
        _check_same_classes(*layouts)
    return layouts[-1]


def _check_same_classes(table_layout: Layout, directory_layout: Layout) -> None:
    """Raise DarknetError unless the table groups the images as their directories do."""
    labels, other_labels = (
        {
            entry.image_path.absolute(): box.label
            for entry in layout.iterate_entries()
            for box in read_annotation(entry, layout.format).boxes
        }
        for layout in (table_layout, directory_layout)
    )
    pairs = {(labels[path], other_labels[path]) for path in labels.keys() & other_labels.keys()}
    if not len(pairs) == len({label for label, _ in pairs}) == len({label for _, label in pairs}):
        table_path = next(table_layout.iterate_entries()).label_file
        message = "this table and the directories give the images different classes"
        hint = "choose the labels that count with --format csv or --format directories"
        raise DarknetError(table_path, message, hint)


def _create_entry(image_path: Path, class_id: int, origin: object) -> Entry:
    full_image_box = Box(0, class_id, (0, 0, 1, 1))
    return Entry(
        image_path, annotation=Annotation(f"{origin}:", [full_image_box], is_normalized=True)
    )


def _build_directory_layout(root: Path, index: FileIndex) -> Layout:
    layout, splits = Layout(root, CLASS_DIRECTORIES), _group_directories_by_split(root, index)
    if len(splits) > 1 and (unassigned_directories := splits.pop("all", None)):
        if list(splits) == ["train"] and any(
            names and not parse_split_name(names[0]) for names in unassigned_directories.values()
        ):
            message = f"train could be a split, or a class like {max(unassigned_directories)}"
            raise DarknetError(root, message, "move all class directories into one train directory")
        layout.report_unused_files(
            list(unassigned_directories), "this directory is in no split, and is not used"
        )
    classes_by_split = {
        split: _assign_class_names(directories) for split, directories in splits.items()
    }
    training_classes = classes_by_split.get("train") or next(iter(classes_by_split.values()), {})
    names = layout.names = tuple(sorted(set(training_classes.values()) - {""}))
    layout.has_class_order = False
    if (
        len(names) < 2
        or any(map(_is_generic_directory_name, names))
        or all(map(parse_split_name, names))
    ):
        raise DarknetError(root, "expected a directory of images for each class", _LAYOUT_HINT)
    class_ids = {name: class_id for class_id, name in enumerate(names)}
    for split, class_by_directory in classes_by_split.items():
        listing = Listing()
        for directory, name in class_by_directory.items():
            if name in class_ids:
                image_paths = index.list_files(directory, *IMAGE_SUFFIXES)
                listing.entries += (
                    _create_entry(image_path, class_ids[name], directory)
                    for image_path in image_paths
                )
            elif name and not _is_generic_directory_name(name):
                message = f"the class {name} has no directory in the training data"
                listing.problems.append(
                    Problem(
                        str(directory), message, "use the same directory name in each split", True
                    )
                )
            else:
                layout.report_unused_files(
                    [directory], "images directly in this directory have no class, and are not used"
                )
        if listing.entries or listing.problems:
            layout.splits[split] = listing
    return layout


def _is_generic_directory_name(name: str) -> bool:
    """Return whether `name` is a detection dataset's image directory, such as JPEGImages."""
    return name.lower().endswith(("images", "imgs")) and not extract_group_tokens(name)


def _group_directories_by_split(root: Path, index: FileIndex) -> dict[str, ClassDirectories]:
    """Return the image directories under `root`, grouped by split.

    A split directory contains class directories. A `train` directory that directly contains
    images is a class.
    """
    directories = {
        directory: get_parts_below(root, directory)
        for directory in index.list_image_directories(root)
    }
    splits: dict[str, ClassDirectories] = defaultdict(dict)
    has_trailing_splits = all(
        len(parts) > 1 and parse_split_name(parts[-1]) and not extract_non_split_tokens(parts[-1])
        for parts in directories.values()
    )
    for directory, parts in directories.items():
        if has_trailing_splits:  # as in cats/train and cats/val
            splits[str(parse_split_name(parts[-1]))][directory] = parts[:-1]
            continue
        for depth in range(1, len(parts)):
            if split := index.find_split_name(root, root.joinpath(*parts[:depth])):
                splits[split][directory] = parts[depth:]
                break
        else:
            splits["all"][directory] = parts
    return dict(splits)


def _assign_class_names(directories: ClassDirectories) -> dict[Path, str]:
    """Return each directory's class name: the first path component in which `directories` differ.

    A directory above that depth has no class, and maps to "".
    """
    nested_parts = [parts for parts in directories.values() if parts]
    depth = min(count_common_parts(nested_parts), max(map(len, nested_parts), default=1) - 1)
    return {
        directory: "".join(parts[depth : depth + 1]) for directory, parts in directories.items()
    }


def _build_list_layout(file: Path, index: FileIndex, images: ImageDirectory | None) -> Layout:
    paths, values = PathFinder(index, file.parent, [], images), read_data_values(file)
    descriptor, layout = read_data_file(file, paths), Layout(file, LABELS_IN_PATHS)
    if "labels" not in values or not descriptor.path_entries:
        raise DarknetError(
            file, "expected a `labels` line, and a `train` or `valid` line", _LAYOUT_HINT
        )
    labels_file = descriptor.resolve_entry(values["labels"], paths)
    labels = read_names(labels_file, descriptor.class_count)
    layout.names = descriptor.class_list.names if descriptor.class_list else labels
    if (class_count := descriptor.class_count or len(layout.names)) != len(labels):
        message = f"this file has {class_count} classes, but {labels_file} has {len(labels)} labels"
        raise DarknetError(file, message, "list one label for each class")
    for split, (path_entry,) in descriptor.path_entries.items():
        layout.splits[split] = listing = Listing()
        with collect_errors(listing.problems):
            layout.splits[split] = read_list(
                descriptor.resolve_entry(path_entry, paths), paths, descriptor.base_directories
            )
    image_paths = [
        entry.image_path for listing in layout.splits.values() for entry in listing.entries
    ]
    # Darknet searches the full path for labels. The prefix common to all images, such as
    # cats_and_dogs, cannot distinguish classes, so it is excluded.
    common_directory = Path(
        os.path.commonpath({path.absolute().parent for path in image_paths} or {file})
    )
    for listing in layout.splits.values():
        listed_entries, listing.entries = listing.entries, []
        for entry in listed_entries:
            with collect_errors(listing.problems):
                class_id = _parse_class_id(entry.image_path, common_directory, labels, labels_file)
                listing.entries.append(_create_entry(entry.image_path, class_id, labels_file))
    layout.notes += paths.notes
    return layout


def _parse_class_id(
    image_path: Path, common_directory: Path, labels: Names, labels_file: Path
) -> int:
    text = "/".join(get_parts_below(common_directory, image_path))
    matches = [label for label in labels if label in text]
    for label in sorted(matches, key=len, reverse=True):  # "wildcat" must not also match "cat"
        if label in text:
            text = text.replace(label, "/")
        else:
            matches.remove(label)
    if len(matches) != 1:
        description = (
            f"both {matches[0]} and {matches[1]}"
            if matches
            else f"none of the labels in {labels_file}"
        )
        raise DarknetError(
            image_path, f"its path contains {description}", "a path must contain exactly one label"
        )
    return labels.index(matches[0])
