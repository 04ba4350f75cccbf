"""Combining the layouts of a data set that has labels in several formats."""

from functools import cache
from pathlib import Path

import numpy as np

from darknet_py.base.errors import DarknetError
from darknet_py.datasets.formats.annotation import Box
from darknet_py.datasets.formats.registry import get_format_option
from darknet_py.datasets.layout.schema import Entry, Layout, Listing, read_annotation
from darknet_py.datasets.samples import BoxType
from darknet_py.models.names import Names, normalize_class_name

# Between equal corners: in pixels, as Pascal VOC counts from 1; and of the image's longer side.
MIN_TOLERANCE, RELATIVE_TOLERANCE = 2, 0.002


def merge_layouts(layouts: list[Layout]) -> Layout:
    """Return the layout that labels the most images, with the labels of the others added.

    Where two label the same image, validation later checks that they agree.
    """
    scored_tables = [path for layout in layouts for path in layout.scored_tables]
    layouts = [layout for layout in layouts if not layout.scored_tables] or layouts
    layout = max(layouts, key=lambda layout: (len(layout.labelled_paths), bool(layout.names)))
    if not layout.scored_tables:
        message = "this table has scores, so it holds a model's detections, and is not used"
        layout.report_unused_files(scored_tables, message, "select it with --format csv")
    if len(layouts) == 1:
        return layout
    resolve_directory = cache(Path.resolve)

    def get_key(image_path: Path) -> Path:
        return resolve_directory(image_path.parent) / image_path.name

    entries = {get_key(entry.image_path): entry for entry in layout.iterate_entries()}
    unlabelled_paths = {get_key(path): path for path in layout.unlabelled_paths}
    for other_layout in layouts:
        for split, listing in other_layout.splits.items() if other_layout is not layout else ():
            for other_entry in listing.entries:
                key = get_key(other_entry.image_path)
                if other_entry.label_file is None:
                    continue
                if key not in entries and key in unlabelled_paths and not layout.has_image_lists:
                    entries[key] = Entry(unlabelled_paths.pop(key))
                    _get_listing(layout, split).entries.append(entries[key])
                if key in entries and entries[key].label_file:
                    entries[key].alternatives += ((other_entry, other_layout),)
                elif key in entries:
                    _copy_labels(other_entry, other_layout, entries[key], layout)
    layout.unlabelled_paths = list(unlabelled_paths.values())
    split_names = {
        get_key(entry.image_path): split
        for other_layout in layouts
        for split in other_layout.splits.keys() & {"valid", "test"}
        for entry in other_layout.splits[split].entries
    }
    if split_names and "all" in layout.splits:  # only another format has splits
        listing = layout.splits.pop("all")
        layout.splits["train"] = Listing([], listing.problems)
        for entry in listing.entries:
            split = split_names.get(get_key(entry.image_path), "train")
            _get_listing(layout, split).entries.append(entry)
    return layout


def _get_listing(layout: Layout, split: str) -> Listing:
    if split not in ("valid", "test"):
        split = "all" if "all" in layout.splits else "train"
    return layout.splits.setdefault(split, Listing())


def _copy_labels(source: Entry, source_layout: Layout, target: Entry, layout: Layout) -> None:
    annotation = read_annotation(source, source_layout.format)
    if annotation.boxes and not (layout.names and source_layout.names):
        message = (
            f"this is {source_layout.format.name}, and other images have {layout.format.name}; "
            "without a list of class names, their classes cannot be matched"
        )
        hint = f"add a classes.txt, or {suggest_formats(layout, source_layout)}"
        raise DarknetError(source.label_file, message, hint)
    target.label_file, target.annotation = source.label_file, annotation
    target.names = source.names or source_layout.names
    if annotation.boxes and layout.names and source_layout.names:
        layout.add_names(source_layout.names)


def suggest_formats(*layouts: Layout) -> str:
    options = (f"--format {get_format_option(layout.format.name)}" for layout in layouts)
    return f"choose the labels that count with {' or '.join(options)}"


def are_same_labels(
    boxes: list[Box],
    names: Names | None,
    other_boxes: list[Box],
    other_names: Names | None,
    image_size: tuple[int, int],
) -> bool:
    """Return whether two lists of boxes in pixels differ only as a conversion makes them differ.

    A conversion rounds the corners, and may drop crowds and difficult boxes.
    """
    if not boxes or not other_boxes:
        return all(box.type != BoxType.OBJECT for box in boxes + other_boxes)
    corners, other_corners = (np.array([box.corners for box in x]) for x in (boxes, other_boxes))
    tolerance = max(MIN_TOLERANCE, RELATIVE_TOLERANCE * max(image_size))
    matches = abs(corners[:, None] - other_corners).max(2) <= tolerance
    if names and other_names:
        keys, other_keys = (
            np.array([normalize_class_name(x_names[int(box.label)]) for box in x])
            for x, x_names in ((boxes, names), (other_boxes, other_names))
        )
        matches &= keys[:, None] == other_keys
    return all(
        is_matched or box.type != BoxType.OBJECT
        for box, is_matched in zip(
            boxes + other_boxes, [*matches.any(1), *matches.any(0)], strict=True
        )
    )
