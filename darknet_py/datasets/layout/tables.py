"""The layout of a dataset whose labels are in tables: files that each annotate many images."""

from collections import defaultdict
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path

from darknet_py.base.errors import Problem
from darknet_py.datasets.formats.annotation import Annotation, Corners, Table, TableFormat
from darknet_py.datasets.formats.registry import is_in_format
from darknet_py.datasets.layout.conventions import (
    extract_group_tokens,
    normalize_name,
    parse_split_name,
)
from darknet_py.datasets.layout.index import FileIndex, get_stem
from darknet_py.datasets.layout.lists import filter_unique_images
from darknet_py.datasets.layout.paths import PathFinder
from darknet_py.datasets.layout.schema import Entry, Layout, Listing, read_annotation
from darknet_py.datasets.layout.table_readings import select_reading
from darknet_py.media.images import IMAGE_SUFFIXES

_LAZY_LOAD_BYTES = 100_000_000  # so that evaluation on COCO does not read its training table
# COCO's other files, and Kaggle's sample of results.
_NON_BOX_TOKENS = {"captions", "keypoints", "info", "stuff", "panoptic", "submission"}


def _find_tables(
    directory: Path, paths: PathFinder, format: TableFormat
) -> dict[str | None, list[Path]]:
    """Return the files in `format` under `directory`, by the split that their paths identify."""
    index = paths.index
    if not any(
        index.list_names(subdirectory, format.suffix) for subdirectory in index.list_tree(directory)
    ):
        return {}
    image_stems = {
        normalize_name(get_stem(name))
        for subdirectory in index.list_tree(paths.images.root if paths.images else directory)
        for name in index.list_names(subdirectory, *IMAGE_SUFFIXES)
    }
    tables = defaultdict(list)
    for subdirectory in index.list_tree(directory):
        for name in index.list_names(subdirectory, format.suffix):
            stem = get_stem(name)
            is_sidecar = normalize_name(stem) in image_stems and not parse_split_name(stem)
            if is_sidecar or _NON_BOX_TOKENS.intersection(extract_group_tokens(stem)):
                continue
            if is_in_format(subdirectory / name, format):
                tables[
                    parse_split_name(stem) or index.find_split_name(directory, subdirectory)
                ].append(subdirectory / name)
    return tables


def build_directory_table_layout(
    directory: Path, paths: PathFinder, format: TableFormat
) -> Layout | None:
    tables_by_split = _find_tables(directory, paths, format)
    if not tables_by_split:
        return None
    unassigned_tables = tables_by_split.pop(None, [])
    files = {str(name): tables for name, tables in tables_by_split.items()}
    if unassigned_tables and "train" not in files:
        files["train" if files else "all"], unassigned_tables = unassigned_tables, []
    layout = build_table_layout(directory, paths, format, files)
    layout.report_unused_files(
        unassigned_tables,
        "this file is in no split, and is not used",
        "pass it as DATA or with --valid",
    )
    if all(path.stat().st_size < _LAZY_LOAD_BYTES for tables in files.values() for path in tables):
        index = paths.index
        used_paths = {
            entry.image_path.absolute()
            for listing in layout.splits.values()
            for entry in listing.entries
        }
        image_paths = (
            path
            for subdirectory in index.list_tree(paths.images.root if paths.images else directory)
            for path in index.list_files(subdirectory, *IMAGE_SUFFIXES)
        )
        layout.unlabelled_paths = [
            path for path in image_paths if path.absolute() not in used_paths
        ]
    return layout


def build_table_layout(
    source: Path, paths: PathFinder, format: TableFormat, files: dict[str, list[Path]]
) -> Layout:
    """Return the layout of `files`, which maps each split name to its table paths."""
    paths_by_size = sorted(chain(*files.values()), key=lambda path: path.stat().st_size)
    eager_paths = paths_by_size[:1] + [
        path for path in paths_by_size[1:] if path.stat().st_size < _LAZY_LOAD_BYTES
    ]
    tables = {path: format.read(path) for path in eager_paths}
    layout = Layout(source, format)
    layout.scored_tables = [path for path, table in tables.items() if table.has_scores]
    paths = replace(paths, notes=layout.notes)
    _merge_categories(list(tables.values()), layout)

    def load_listing(table_paths: list[Path]) -> Listing:
        return _build_listing(
            {path: tables.get(path) or format.read(path) for path in table_paths}, paths
        )

    for name, table_paths in files.items():
        if all(path in tables for path in table_paths):
            _add_listing(layout, name, load_listing(table_paths), paths.index)
        else:
            layout.lazy_splits[name] = partial(load_listing, table_paths)
    if "train" in layout.splits and (unassigned_listing := layout.splits.pop("all", None)):
        layout.problems += unassigned_listing.problems
        message, hint = (
            "this image is in no split, and is not used",
            "assign it to train, valid or test",
        )
        layout.report_unused_files(
            [entry.image_path for entry in unassigned_listing.entries], message, hint
        )
    return layout


def _add_listing(layout: Layout, name: str, listing: Listing, index: FileIndex) -> None:
    """Add `listing` to the split `name`, or to the splits of its split column or directories."""
    existing_entries = {
        entry.image_path: entry
        for split_listing in layout.splits.values()
        for entry in split_listing.entries
    }
    splits_by_directory = _find_directory_splits(listing, index) if name == "all" else {}
    splits = []
    for entry in listing.entries:
        annotation = read_annotation(entry, layout.format)
        duplicate_entry = existing_entries.get(entry.image_path)
        if duplicate_entry and _read_box_corners(duplicate_entry, layout) != _read_box_corners(
            entry, layout
        ):
            message = (
                f"{duplicate_entry.label_file} has different boxes for the same image, "
                f"{entry.image_path}"
            )
            hint = "are this split's images missing?"
            listing.problems.append(
                Problem(annotation.location, message, hint, True, "conflicting tables")
            )
        splits.append(
            parse_split_name(annotation.split)
            or splits_by_directory.get(entry.image_path.parent)
            or name
        )
        layout.splits.setdefault(splits[-1], Listing()).entries.append(entry)
        if annotation.boxes:
            layout.labelled_paths.add(entry.image_path)
    if listing.problems or not listing.entries:
        layout.splits.setdefault(next(iter(splits), name), Listing()).problems += listing.problems


def _find_directory_splits(listing: Listing, index: FileIndex) -> dict[Path, str | None]:
    """Return the split of each image directory, or {} if all have the same split."""
    tables_by_directory = {
        entry.image_path.parent: entry.label_file or entry.image_path for entry in listing.entries
    }
    splits = {
        directory: index.find_split_name(table_path.parent, directory)
        for directory, table_path in tables_by_directory.items()
    }
    return splits if len(set(splits.values())) > 1 else {}


def _read_box_corners(entry: Entry, layout: Layout) -> set[Corners]:
    return {box.corners for box in read_annotation(entry, layout.format).boxes}


def _merge_categories(tables: list[Table], layout: Layout) -> None:
    """Set `layout.names` and `layout.category_ids` from all `tables`, in order of category id."""
    categories: list[tuple[int, str]] = []
    for table in tables:
        existing_names = {name for _, name in categories}
        pairs = zip(table.category_ids or (), table.names or (), strict=True)
        categories += [
            (category_id, name) for category_id, name in pairs if name not in existing_names
        ]
    if categories:
        layout.category_ids = [category_id for category_id, _ in sorted(categories)]
        layout.names = tuple(name for _, name in sorted(categories))


def _build_listing(tables: dict[Path, Table], paths: PathFinder) -> Listing:
    listing = Listing()
    labels: list[tuple[Path, Annotation]] = []
    resolved_paths: list[Path | None] = []
    for path, table in tables.items():
        annotations = next(iter(table.readings.values()), table).annotations
        raw_paths = [annotation.image_path for annotation in annotations]
        bases = [path.parent, paths.root]
        # In the working directory, a bare file name could match an unrelated image.
        if any("/" in image_path for image_path in raw_paths):
            bases.append(Path())
        resolved_paths += (image_paths := paths.locate_paths(raw_paths, path, bases))
        listing.problems += table.problems
        if table.readings:
            reading = select_reading(path, table.readings, image_paths)
            paths.notes.append(f"{path}: the rows are read as {reading}, which fits the images")
            table = table.readings[reading]
        labels += [(path, annotation) for annotation in table.annotations]
    rows = [(annotation.location, annotation.image_path) for _, annotation in labels]
    for row_index, image_path in filter_unique_images(
        rows, resolved_paths, listing.problems, is_duplicate_fatal=True
    ):
        path, annotation = labels[row_index]
        listing.entries.append(Entry(image_path, path, annotation, tables[path].names))
    return listing
