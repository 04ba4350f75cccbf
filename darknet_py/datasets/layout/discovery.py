"""Layout discovery for the DATA argument. If DATA is ambiguous, the error names both candidates."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NoReturn

from darknet_py.base.errors import DarknetError, Problem, collect_errors, report_problems
from darknet_py.base.yaml_files import has_key, read_yaml
from darknet_py.datasets.formats.annotation import SidecarFormat, TableFormat
from darknet_py.datasets.formats.registry import (
    FORMATS,
    Format,
    detect_table_format,
    is_in_format,
    select_formats,
)
from darknet_py.datasets.formats.yolo import YOLO, YOLO_POSE
from darknet_py.datasets.layout.class_lists import (
    DARKNET_DEFAULT_STEMS,
    ClassList,
    resolve_class_names,
)
from darknet_py.datasets.layout.conventions import (
    is_background_directory,
    list_enclosing_directories,
)
from darknet_py.datasets.layout.descriptors import (
    Descriptor,
    PathEntry,
    get_default_bases,
    read_data_file,
    read_data_yaml,
)
from darknet_py.datasets.layout.diagnostics import create_not_dataset_error, raise_missing_labels
from darknet_py.datasets.layout.format_merging import merge_layouts
from darknet_py.datasets.layout.image_directory import ImageDirectory
from darknet_py.datasets.layout.index import FileIndex
from darknet_py.datasets.layout.lists import (
    EMPTY_GROUP_KEY,
    find_split_lists,
    find_unused_lists,
    parse_image_set_name,
    read_list,
)
from darknet_py.datasets.layout.paths import PathFinder, find_search_root
from darknet_py.datasets.layout.schema import IMAGES_HINT, Entry, Layout, Listing
from darknet_py.datasets.layout.sidecars import build_sidecar_layout
from darknet_py.datasets.layout.tables import build_directory_table_layout, build_table_layout
from darknet_py.media.images import IMAGE_SUFFIXES
from darknet_py.media.output_manifest import read_manifest
from darknet_py.models.names import YAML_SUFFIXES, Names

_LIST_SUFFIXES = (".txt", ".list", ".part", "")


@dataclass(frozen=True)
class Search:
    """What the user has said about a data set, and the directory listings that have been read."""

    index: FileIndex
    names: Names | None  # used if the dataset has no class names, or has conflicting class lists
    formats: Sequence[Format]
    images: ImageDirectory | None

    def create_path_finder(self, root: Path) -> PathFinder:
        return PathFinder(self.index, root, [], self.images)


def find_layout(
    path: Path, names: Names | None = None, images: Path | None = None, format: str | None = None
) -> Layout:
    """Return the layout of the dataset at `path`, which is a file or a directory."""
    if not path.exists():
        raise DarknetError(path, "no such file or directory")
    index = FileIndex()
    search = Search(
        index, names, select_formats(format), ImageDirectory(images, index) if images else None
    )
    layout = (
        _build_directory_layout(path, search)
        if path.is_dir()
        else _build_file_layout(path, search, source_directory=None)
    )
    layout.report_unlabelled_images()
    return layout


def _build_directory_layout(directory: Path, search: Search) -> Layout:
    index = search.index
    has_sidecar_format = any(isinstance(format, SidecarFormat) for format in search.formats)
    if has_sidecar_format and (descriptors := _find_descriptors(directory, index)):
        layout, *other_layouts = (
            _build_file_layout(file, search, directory) for file in descriptors
        )
        for file, other_layout in zip(descriptors[1:], other_layouts, strict=True):
            if _summarize_layout(other_layout) != _summarize_layout(layout):
                message = f"both {descriptors[0]} and {file} describe this dataset, and they differ"
                raise DarknetError(directory, message, "pass one of them as DATA")
        return layout
    paths = search.create_path_finder(list_enclosing_directories(directory)[-1])
    listings = {
        name: read_list(file, paths, get_default_bases(directory))
        for name, file in (find_split_lists(directory, index) if has_sidecar_format else {}).items()
    }
    builders = [
        partial(build_sidecar_layout, directory, paths, format, listings, is_entire_directory=True)
        if isinstance(format, SidecarFormat)
        else partial(build_directory_table_layout, directory, paths, format)
        for format in search.formats
    ]
    finalize = partial(_finalize_layout, paths=paths, root=directory, fallback_names=search.names)
    layout = _select_layout(builders, finalize) or finalize(
        _build_background_layout(directory, index) or _raise_no_labels(directory, search, listings)
    )
    if isinstance(layout.format, SidecarFormat):
        layout.report_unused_files(
            find_unused_lists(directory, index),
            "this file is named like a split list, but is not used as one",
            "specify lists of image paths in a .data file, or pass one with --valid",
        )
    return layout


def _raise_no_labels(source: Path, search: Search, listings: dict[str, Listing]) -> NoReturn:
    if search.formats != FORMATS:
        message = f"no {search.formats[0].name} labels were found for its images"
        raise DarknetError(source, message, f"correct --format, or {IMAGES_HINT}")
    raise_missing_labels(source, search.index, listings)


def _build_background_layout(directory: Path, index: FileIndex) -> Layout | None:
    """Return the layout of a directory of images without labels, if it is named as background."""
    image_directories = index.list_image_directories(directory)
    if not image_directories or not all(map(is_background_directory, image_directories)):
        return None
    paths = [
        path for parent in image_directories for path in index.list_files(parent, *IMAGE_SUFFIXES)
    ]
    return Layout(directory, YOLO, {"all": Listing(list(map(Entry, paths)))})


def _build_file_layout(file: Path, search: Search, source_directory: Path | None) -> Layout:
    """Return the layout that `file` describes.

    `source_directory` is the directory passed as DATA, if `file` was discovered in it.
    """
    suffix, directory = file.suffix.lower(), file.parent
    if image_set_directories := [
        parent for parent in file.absolute().parents[:2] if parent.name.lower() == "imagesets"
    ]:
        layout = _build_directory_layout(image_set_directories[0].parent, search)
        if listing := layout.splits.get(parse_image_set_name(file)):
            return replace(layout, source=file, splits={"all": listing})
        listings = [layout.splits[name] for name in ("train", "valid") if name in layout.splits]
        if listings and file.stem.lower() == "trainval":  # it was split into train and valid
            listing = Listing(
                [entry for part in listings for entry in part.entries], listings[0].problems
            )
            return replace(layout, source=file, splits={"all": listing})
    if suffix in (".data", *YAML_SUFFIXES):
        paths = search.create_path_finder(directory)
        descriptor = read_data_file(file, paths) if suffix == ".data" else read_data_yaml(file)
        if not descriptor.path_entries:
            raise DarknetError(
                file, "no images are specified for training or evaluation", "add a train line"
            )
    else:
        paths = search.create_path_finder(find_search_root(directory, search.index))
        descriptor = Descriptor(
            file, get_default_bases(directory), {"all": [PathEntry(file.name, str(file))]}
        )
    finalize = partial(
        _finalize_layout,
        paths=paths,
        root=directory,
        fallback_names=search.names,
        declared_list=descriptor.class_list,
    )
    layout = _build_descriptor_layout(descriptor, paths, search, finalize, source_directory)
    layout.source, layout.class_count = file, descriptor.class_count
    layout.problems += descriptor.problems
    return layout


def _build_descriptor_layout(
    descriptor: Descriptor,
    paths: PathFinder,
    search: Search,
    finalize: Callable[[Layout], Layout],
    source_directory: Path | None,
) -> Layout:
    """Return the layout of the splits in `descriptor`.

    A split that is declared but missing causes an error only when that split is used.
    """
    source = source_directory or descriptor.file
    listings = {name: Listing() for name in descriptor.path_entries}
    tables: dict[TableFormat, dict[str, list[Path]]] = defaultdict(lambda: defaultdict(list))
    for name, listing in listings.items():
        for path_entry in descriptor.path_entries[name]:
            with collect_errors(listing.problems):
                path = descriptor.resolve_entry(path_entry, paths)
                if path.is_file() and (format := detect_table_format(path, search.formats)):
                    tables[format][name].append(path)
                else:
                    _add_images(path, name, listing, paths, descriptor.base_directories)
    if tables:
        (format, files), *other_tables = tables.items()
        if other_tables or any(listing.entries for listing in listings.values()):
            raise DarknetError(
                source,
                "its splits are in different formats",
                "pass one as DATA, and the other with --valid",
            )
        layout = build_table_layout(source, paths, format, files)
        layout.splits |= {name: listing for name, listing in listings.items() if listing.problems}
        return finalize(layout)
    formats = [format for format in search.formats if isinstance(format, SidecarFormat)]
    builders = [
        partial(
            build_sidecar_layout,
            source,
            paths,
            format,
            listings,
            is_entire_directory=bool(source_directory),
        )
        for format in ([YOLO_POSE] if descriptor.has_key_points and YOLO in formats else formats)
    ]
    return _select_layout(builders, finalize) or _raise_no_labels(source, search, listings)


def _add_images(
    path: Path, split: str, listing: Listing, paths: PathFinder, bases: list[Path]
) -> None:
    """Add to `listing` the images of `path`, which is a directory or a list file."""
    if path.is_dir():
        new_listing = _list_directory_images(path, split, paths.index)
    elif path.suffix.lower() in _LIST_SUFFIXES and not is_in_format(path, YOLO):
        new_listing = read_list(path, paths, bases)
    else:
        raise create_not_dataset_error(path)
    existing_paths = {entry.image_path for entry in listing.entries}
    listing.entries += [
        entry for entry in new_listing.entries if entry.image_path not in existing_paths
    ]
    listing.problems += new_listing.problems


def _list_directory_images(root: Path, split: str, index: FileIndex) -> Listing:
    listing = Listing()
    for directory in index.list_image_directories(root):
        if split == "train" and index.find_split_name(root, directory) in ("valid", "test"):
            message = "inside the train directory, but named as another split; not trained on"
            listing.problems.append(Problem(str(directory), message))
        else:
            listing.entries += map(Entry, index.list_files(directory, *IMAGE_SUFFIXES))
    if not listing.entries:
        listing.problems.append(
            Problem(str(root), "this directory has no images", group_key=EMPTY_GROUP_KEY)
        )
    return listing


def _find_descriptors(directory: Path, index: FileIndex) -> list[Path]:
    files = index.list_files(directory, ".data")
    files += [
        file
        for file in index.list_files(directory, *YAML_SUFFIXES)
        if has_key(file, "train") and _is_dataset_descriptor(file)
    ]
    return [file for file in files if file.stem not in DARKNET_DEFAULT_STEMS] or files


def _is_dataset_descriptor(file: Path) -> bool:
    """Return False for another tool's config, in which `train` is a mapping or a boolean."""
    train_value = read_yaml(file).get("train")
    return not isinstance(train_value, dict) and str(train_value).lower() not in ("true", "false")


def _summarize_layout(layout: Layout) -> object:
    image_paths_by_split = {
        name: {entry.image_path.resolve() for entry in listing.entries}
        for name, listing in layout.splits.items()
    }
    return layout.names, image_paths_by_split


def _select_layout(
    builders: Iterable[Callable[[], Layout | None]], finalize: Callable[[Layout], Layout]
) -> Layout | None:
    """Return the layouts from `builders` merged into one, or None if there is none."""
    layouts, errors = list[Layout](), list[Problem]()
    for build_layout in builders:
        with collect_errors(errors):
            layouts += filter(None, [build_layout()])
    if not layouts:
        report_problems(errors)
        return None
    layout = merge_layouts(list(map(finalize, layouts)))
    # An unrelated file that only resembles labels must not invalidate the dataset.
    layout.problems += [
        replace(error, message=f"{error.message}; not used", fatal=False) for error in errors
    ]
    return layout


def _finalize_layout(
    layout: Layout,
    paths: PathFinder,
    root: Path,
    fallback_names: Names | None,
    declared_list: ClassList | None = None,
) -> Layout:
    layout.notes += paths.notes
    for directory in paths.index.list_visited_directories():
        is_input = directory == root or (paths.images and directory == paths.images.root)
        if not is_input and any(entry.source for entry in read_manifest(directory).values()):
            message = "this directory contains results of `detect`, which are not used"
            hint = "to use its pre-labelled images, pass this directory as DATA"
            layout.problems.append(Problem(str(directory), message, hint))
    valid_listing = layout.splits.get("valid")
    if (
        valid_listing
        and not valid_listing.entries
        and all(problem.group_key == EMPTY_GROUP_KEY for problem in valid_listing.problems)
    ):
        # Without a valid split, training images are held out instead.
        layout.problems += layout.splits.pop("valid").problems
    if layout.names is None:
        entries = list(layout.iterate_entries())
        try:
            resolve_class_names(
                layout,
                entries,
                paths.index,
                root,
                declared_list,
                fallback_names,
            )
        except DarknetError as error:
            if fallback_names is None:
                raise
            layout.problems.append(
                replace(
                    error.problem, hint="the specified class names are used instead", fatal=False
                )
            )
    layout.names = layout.names or fallback_names
    return layout
