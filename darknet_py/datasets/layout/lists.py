"""Image lists with one image per row: paths as in Darknet, or names as in Pascal VOC."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from darknet_py.base.errors import DarknetError, Problem
from darknet_py.base.files import read_rows, read_text_prefix
from darknet_py.datasets.formats.registry import is_in_format
from darknet_py.datasets.formats.yolo import YOLO
from darknet_py.datasets.layout.conventions import normalize_name, parse_split_name
from darknet_py.datasets.layout.index import FileIndex, get_stem
from darknet_py.datasets.layout.paths import PathFinder
from darknet_py.datasets.layout.schema import IMAGES_HINT, Entry, Listing
from darknet_py.media.images import IMAGE_SUFFIXES

EVALUATION_SPLITS = ("valid", "test")
EMPTY_GROUP_KEY = "empty"  # Problem.group_key for an empty list or image directory


def read_list(path: Path, paths: PathFinder, bases: Sequence[Path]) -> Listing:
    rows = [
        (f"{path}:{line_number}", text)
        for line_number, text in read_rows(path)
        if not text.startswith("#")
    ]
    resolved_paths = paths.locate_paths([text for _, text in rows], path, [path.parent, *bases])
    listing = Listing(
        problems=[]
        if rows
        else [Problem(str(path), "this list is empty", group_key=EMPTY_GROUP_KEY)]
    )
    listing.entries = [
        Entry(image_path)
        for _, image_path in filter_unique_images(rows, resolved_paths, listing.problems)
    ]
    return listing


def filter_unique_images(
    rows: Sequence[tuple[str, str]],
    resolved_paths: Sequence[Path | None],
    problems: list[Problem],
    is_duplicate_fatal: bool = False,
) -> Iterator[tuple[int, Path]]:
    """Yield (row index, image path) for the first row that refers to each existing image.

    Args:
        rows: The location and the unresolved path of each row.
        is_duplicate_fatal: Whether two rows that refer to one image are an error.
    """
    first_locations: dict[Path, str] = {}
    for row_index, ((location, raw_path), image_path) in enumerate(
        zip(rows, resolved_paths, strict=True)
    ):
        if image_path is None and re.search("[\ud800-\udfff]", raw_path):
            problems.append(
                Problem(location, "this path is not UTF-8 text", "save it as UTF-8", True)
            )
        elif image_path is None:
            problems.append(
                Problem(
                    location,
                    f"{raw_path[:200]} was not found; skipped",
                    IMAGES_HINT,
                    group_key="missing",
                )
            )
        elif image_path in first_locations:
            message = f"{first_locations[image_path]} names the same image, {image_path}"
            problems.append(
                Problem(
                    location, message, "delete one of them", is_duplicate_fatal, "duplicate image"
                )
            )
        else:
            first_locations[image_path] = location
            yield row_index, image_path


def find_split_lists(directory: Path, index: FileIndex) -> dict[str, Path]:
    """Return train.txt, valid.txt and test.txt in `directory`, or else similarly named lists."""
    candidates = defaultdict(list)
    for path in filter(_is_image_list, _find_split_named_files(directory, index)):
        candidates[str(parse_split_name(path.stem))].append(path)
    list_paths = {}
    for split, paths in candidates.items():
        first_path, *other_paths = [path for path in paths if path.stem.isalpha()] or paths
        if other_paths:
            hint = "pass the training list as DATA, and the validation list with --valid"
            raise DarknetError(
                directory, f"both {first_path} and {other_paths[0]} list the {split} images", hint
            )
        list_paths[split] = first_path
    return list_paths


def find_unused_lists(root: Path, index: FileIndex) -> list[Path]:
    """Return the text files named after a split that are neither labels nor lists in use."""
    used_paths = set(find_split_lists(root, index).values())
    for directory in _find_image_set_directories(index, root):
        if split_files := _list_image_set_files(
            index, directory
        ):  # its other files are per-class lists
            used_paths.update(index.list_files(split_files[0].parent, ".txt"))
    candidates = (
        path
        for directory in index.list_tree(root)
        for path in _find_split_named_files(directory, index)
    )
    return [
        path
        for path in candidates
        if path not in used_paths and path.stat().st_size and not is_in_format(path, YOLO)
    ]


def _find_split_named_files(directory: Path, index: FileIndex) -> Iterator[Path]:
    for name in index.list_names(directory, ".txt"):
        if re.search("train|val|test", name, re.IGNORECASE) and parse_split_name(get_stem(name)):
            # train.txt may be the label file of train.jpg.
            same_stem_path = index.find_entry(directory, get_stem(name))
            if not (same_stem_path and same_stem_path.is_file()):
                yield directory / name


def _is_image_list(path: Path) -> bool:
    rows = [row.strip(" \t\"'").lower() for row in read_text_prefix(path, 1 << 14).splitlines()]
    return not any(rows) or any(row.endswith(IMAGE_SUFFIXES) for row in rows)


def read_image_sets(index: FileIndex, root: Path, entries: Sequence[Entry]) -> dict[str, Listing]:
    """Return the splits of Pascal VOC's ImageSets, each limited to `entries` under its parent."""
    splits: dict[str, Listing] = defaultdict(Listing)
    for directory in _find_image_set_directories(index, root):
        images_by_stem = defaultdict(list)
        for entry in entries:
            if (entry.label_file or entry.image_path).is_relative_to(
                directory.parent
            ) or entry.image_path.is_relative_to(directory.parent):
                images_by_stem[normalize_name(entry.image_path.stem)].append(entry.image_path)
        listings = {
            parse_image_set_name(path): _read_image_set(path, images_by_stem)
            for path in _list_image_set_files(index, directory)
        }
        if "train" not in listings:  # train on the remainder of trainval, or of CVAT's default
            evaluation_paths = {
                entry.image_path
                for name in EVALUATION_SPLITS
                for entry in listings.get(name, Listing()).entries
            }
            training_listings = [
                listings.pop(name) for name in list(listings) if name not in EVALUATION_SPLITS
            ]
            image_paths = dict.fromkeys(
                entry.image_path for listing in training_listings for entry in listing.entries
            )
            problems = [problem for listing in training_listings for problem in listing.problems]
            if training_listings:
                listings["train"] = Listing(
                    [Entry(path) for path in image_paths if path not in evaluation_paths], problems
                )
        for name, listing in listings.items():
            splits[name].entries += listing.entries
            splits[name].problems += listing.problems
    return dict(splits)


def _find_image_set_directories(index: FileIndex, root: Path) -> list[Path]:
    return [
        directory for directory in index.list_tree(root) if directory.name.lower() == "imagesets"
    ]


def _list_image_set_files(index: FileIndex, directory: Path) -> list[Path]:
    files = index.list_files(directory / "Main", ".txt") or index.list_files(directory, ".txt")
    return [path for path in files if not re.search(r"_(train|val|trainval|test)$", path.stem)]


def parse_image_set_name(path: Path) -> str:
    return parse_split_name(path.stem) or path.stem.lower()


def _read_image_set(path: Path, images_by_stem: dict[str, list[Path]]) -> Listing:
    listing, rows = (
        Listing(),
        [(f"{path}:{line_number}", text) for line_number, text in read_rows(path)],
    )
    resolved_paths: list[Path | None] = []
    for location, text in rows:
        directory, _, name = normalize_name(text.replace("\\", "/")).rpartition("/")
        image_paths = images_by_stem.get(name) or images_by_stem.get(get_stem(name), [])
        if directory and len(image_paths) > 1:
            image_paths = [
                path
                for path in image_paths
                if normalize_name(path.parent.as_posix()).endswith(f"/{directory}")
            ]
        if len(image_paths) > 1:
            message = f"{text} matches both {image_paths[0]} and {image_paths[1]}"
            listing.problems.append(
                Problem(location, message, "rename one of them", True, "ambiguous image")
            )
        resolved_paths.append(image_paths[0] if image_paths else None)
    listing.entries = [
        Entry(image_path)
        for _, image_path in filter_unique_images(rows, resolved_paths, listing.problems)
    ]
    return listing
