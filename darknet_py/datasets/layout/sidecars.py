"""The layout of a dataset that has one label file per image."""

from collections import defaultdict
from functools import cache, partial
from itertools import islice
from pathlib import Path

from darknet_py.datasets.formats.annotation import SidecarFormat
from darknet_py.datasets.formats.registry import is_in_format
from darknet_py.datasets.layout.conventions import is_background_directory
from darknet_py.datasets.layout.index import FileIndex
from darknet_py.datasets.layout.label_matcher import match_labels, match_labels_in_directory
from darknet_py.datasets.layout.lists import read_image_sets
from darknet_py.datasets.layout.paths import PathFinder
from darknet_py.datasets.layout.schema import IMAGES_HINT, Entry, Layout, Listing, read_annotation
from darknet_py.media.images import IMAGE_SUFFIXES

_MAX_PROBE_COUNT = 200  # label files to test; a format is used if one of them matches


def build_sidecar_layout(
    source: Path,
    paths: PathFinder,
    format: SidecarFormat,
    listings: dict[str, Listing],
    *,
    is_entire_directory: bool,
) -> Layout | None:
    """Return the layout of `source` in `format`, or None if no image has labels in that format.

    Args:
        listings: The splits, if list files or a descriptor define them.
        is_entire_directory: Whether `source` is a directory whose entire tree is the dataset.
    """
    index, images = paths.index, paths.images
    listed_paths = {entry.image_path for listing in listings.values() for entry in listing.entries}
    tree = index.list_tree(source) if is_entire_directory else []
    if images:
        directories = index.list_image_directories(images.root)
        matches = match_labels_in_directory(
            index, tree or index.list_tree(paths.root), images, format
        )
    else:
        listed_directories = sorted({image_path.parent for image_path in listed_paths})
        other_directories = (
            index.list_image_directories(source)
            if is_entire_directory
            else _list_sibling_image_directories(index, listed_directories, source.parent)
        )
        # A list may spell a directory differently, as with an absolute path or a symbolic link.
        resolved_directories = {directory.resolve() for directory in listed_directories}
        directories = listed_directories + [
            directory
            for directory in other_directories
            if directory.resolve() not in resolved_directories
        ]
        matches = match_labels(index, directories, tree, format, listed_paths)
    if not _is_format_used(format, list(matches.labels.values())):
        return None
    layout = Layout(source, format, labelled_paths=set(matches.labels))
    layout.report_unused_files(
        matches.orphans, "this label file has no image, and is not used", IMAGES_HINT
    )
    layout.report_unused_files(
        matches.unreadable,
        "its image has another label file that is readable, so this one is not used",
    )
    image_paths = [
        path for directory in directories for path in index.list_files(directory, *IMAGE_SUFFIXES)
    ]
    entries = {
        path: Entry(path, matches.labels.get(path)) for path in (*image_paths, *matches.labels)
    }
    if is_entire_directory and not listings:
        labelled_directories = {image_path.parent for image_path in matches.labels}
        candidate_entries = [
            entry for entry in entries.values() if entry.image_path.parent in labelled_directories
        ]
        listings = read_image_sets(index, source, candidate_entries)
    splits = {
        name: Listing(
            [entries.get(entry.image_path, entry) for entry in listing.entries],
            list(listing.problems),
        )
        for name, listing in listings.items()
    }
    used_paths = {entry.image_path for listing in splits.values() for entry in listing.entries}
    remaining_entries = [entry for entry in entries.values() if entry.image_path not in used_paths]
    layout.has_image_lists = "train" in splits or not is_entire_directory
    if not layout.has_image_lists:
        if images:  # its other images may belong to other data, so they are not background
            layout.unlabelled_paths = [
                entry.image_path for entry in remaining_entries if not entry.label_file
            ]
            remaining_entries = [entry for entry in remaining_entries if entry.label_file]
        _split_by_directory(source, index, remaining_entries, splits, layout)
    elif "train" in splits and splits["train"].entries:
        unlisted_paths = [entry.image_path for entry in remaining_entries if entry.label_file]
        layout.report_unused_files(
            unlisted_paths, "this image is labelled, but is in no list and so is not used"
        )
        if is_entire_directory:
            layout.unlabelled_paths = [
                entry.image_path for entry in remaining_entries if not entry.label_file
            ]
    for name, listing in splits.items():
        for entry in listing.entries:
            if entry.image_path in matches.conflicts:
                listing.problems.append(matches.conflicts[entry.image_path])
            if format.has_class_names and entry.label_file:  # class names come from all splits
                entry.annotation = read_annotation(entry, format)
        layout.splits[name] = listing
    return layout


def _list_sibling_image_directories(
    index: FileIndex, directories: list[Path], root: Path
) -> list[Path]:
    """Return the sibling image directories under `root`, which may contain unlisted images."""
    parents = {
        directory.parent
        for directory in directories
        if root.absolute() in directory.absolute().parents
    }
    siblings = (
        sibling for parent in sorted(parents) for sibling in index.list_subdirectories(parent)
    )
    return [directory for directory in siblings if index.list_names(directory, *IMAGE_SUFFIXES)]


def _is_format_used(format: SidecarFormat, files: list[Path]) -> bool:
    """Return whether `files` are in `format`, not captions or other files with its suffix."""
    non_empty_files = (file for file in files if file.exists() and file.stat().st_size > 2)
    probe_files = list(islice(non_empty_files, _MAX_PROBE_COUNT))
    return any(is_in_format(file, format) for file in probe_files) if probe_files else bool(files)


def _split_by_directory(
    root: Path, index: FileIndex, entries: list[Entry], splits: dict[str, Listing], layout: Layout
) -> None:
    """Add `entries` to the splits that their directory names identify.

    The remaining entries are used for training, or are excluded if there is a train split.
    """
    find_split_name = cache(partial(index.find_split_name, root))
    labelled_directories = {entry.image_path.parent for entry in entries if entry.label_file}
    groups: dict[str | None, list[Entry]] = defaultdict(list)
    unlabelled_entries = []
    for entry in entries:
        directory = entry.image_path.parent
        if directory not in labelled_directories and not is_background_directory(directory):
            unlabelled_entries.append(entry)
        else:
            label_split = find_split_name(entry.label_file.parent) if entry.label_file else None
            groups[find_split_name(entry.image_path.parent) or label_split].append(entry)
    unassigned_entries = groups.pop(None, [])
    for name, group in groups.items():
        splits.setdefault(str(name), Listing()).entries.extend(group)
    if unassigned_entries and "train" in splits:
        message = "this image is outside the train, valid and test directories, and is not used"
        layout.report_unused_files(
            [entry.image_path for entry in unassigned_entries], message, "move it into one of them"
        )
    elif unassigned_entries:
        splits["train" if splits else "all"] = Listing(unassigned_entries)
    layout.unlabelled_paths += [entry.image_path for entry in unlabelled_entries]
