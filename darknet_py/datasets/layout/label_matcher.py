"""Matching of sidecar label files to the images that they are named after.

Directories are matched first, and files only within a matched pair. So the labels of a missing
image are never assigned to a copy with drawn boxes, or to another camera's image of the same name.
"""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path

from darknet_py.base.errors import Problem
from darknet_py.datasets.formats.annotation import SidecarFormat
from darknet_py.datasets.formats.registry import is_in_format
from darknet_py.datasets.layout.conventions import (
    extract_group_tokens,
    get_parts_below,
    is_image_directory_name,
    is_label_directory_name,
    normalize_name,
    parse_split_name,
)
from darknet_py.datasets.layout.image_directory import ImageDirectory
from darknet_py.datasets.layout.index import FileIndex, get_stem
from darknet_py.datasets.layout.paths import has_same_content
from darknet_py.datasets.layout.schema import Entry, read_annotation
from darknet_py.media.images import IMAGE_SUFFIXES

type ImagesByName = dict[str, list[Path]]


@dataclass
class LabelMatches:
    labels: dict[Path, Path] = field(default_factory=dict)  # by image path
    conflicts: dict[Path, Problem] = field(default_factory=dict)  # by image path
    orphans: list[Path] = field(default_factory=list)  # label files without an image
    unreadable: list[Path] = field(default_factory=list)  # label files superseded by a readable one


def match_labels(
    index: FileIndex,
    image_directories: Sequence[Path],
    search_directories: Sequence[Path],
    format: SidecarFormat,
    listed_paths: Collection[Path] = (),
) -> LabelMatches:
    """Match the images in `image_directories` to label files in `format`.

    Args:
        search_directories: Directories to search for labels, in addition to `image_directories`
            and their conventional label directories.
        listed_paths: The images in a list file. They take priority if a label file matches two.
    """
    dataset_directories = [
        directory for directory in search_directories if index.list_names(directory, format.suffix)
    ]
    conventional_directories = _find_conventional_label_directories(index, image_directories)
    unique_directories = {
        directory.absolute(): directory
        for directory in (*conventional_directories, *image_directories, *dataset_directories)
    }
    label_directories = [
        directory
        for directory in unique_directories.values()
        if index.list_names(directory, format.suffix)
    ]
    if not label_directories:
        return LabelMatches()
    images_by_directory = {
        directory: _group_images_by_name(index.list_files(directory, *IMAGE_SUFFIXES))
        for directory in image_directories
    }
    directory_matches = _match_directories(
        index, label_directories, images_by_directory, format.suffix
    )

    matches, label_files_by_image = LabelMatches(), defaultdict(list)
    for directory in label_directories:
        image_lookups = [
            images_by_directory[image_directory]
            for image_directory in directory_matches.get(directory, ())
        ]
        unmatched_files = []
        for file in index.list_files(directory, format.suffix):
            candidates = _find_images_by_name(file.stem, image_lookups)
            if format.follows_image_path and (candidates or directory in dataset_directories):
                candidates = _follow_image_path(file, candidates, format, index, matches)
            for image_path in _resolve_images_for_label(
                file, candidates, format, listed_paths, matches
            ):
                label_files_by_image[image_path].append(file)
            if not candidates:
                unmatched_files.append(file)
        if not image_lookups and directory not in dataset_directories:  # part of another dataset
            continue
        for file in filter(partial(_is_label_file, format=format), unmatched_files):
            # A renamed file may still declare its image, but cannot replace a match by name.
            declared_images = _find_images_by_name(
                _read_declared_image_name(file, format), image_lookups
            )
            if len(declared_images) == 1 and declared_images[0] not in label_files_by_image:
                label_files_by_image[declared_images[0]].append(file)
            else:
                matches.orphans.append(file)
    return _select_label_files(matches, label_files_by_image, format)


def match_labels_in_directory(
    index: FileIndex,
    label_directories: Sequence[Path],
    images: ImageDirectory,
    format: SidecarFormat,
) -> LabelMatches:
    """Match each label file in `label_directories` to the image of its name under `images`."""
    matches, label_files_by_image = LabelMatches(), defaultdict(list)
    for directory in label_directories:
        for file in index.list_files(directory, format.suffix):
            find_image = partial(
                images.find_image, directory_names=directory.absolute().parts, location=file
            )
            if image_path := find_image(file.stem):
                label_files_by_image[image_path].append(file)
            elif _is_label_file(file, format):
                if image_path := find_image(_read_declared_image_name(file, format)):
                    label_files_by_image[image_path].append(file)
                else:
                    matches.orphans.append(file)
    return _select_label_files(matches, label_files_by_image, format)


def _follow_image_path(
    file: Path,
    candidates: list[Path],
    format: SidecarFormat,
    index: FileIndex,
    matches: LabelMatches,
) -> list[Path]:
    """Return `candidates`, which have the stem of `file`, or else the image that it names."""
    *directory_names, name = re.split(
        r"[/\\]", read_annotation(Entry(Path(), file), format).image_path
    )
    directory = index.find_directory(file.parent, directory_names) if name else None
    if not directory or not (image_path := index.find_entry(directory, name)):
        return candidates
    image_path = Path(os.path.normpath(image_path))
    if not image_path.is_file() or any(has_same_content(image_path, path) for path in candidates):
        return candidates
    for path in candidates:
        message = f"this label file is named after {path}, but says that it labels {image_path}"
        hint = "rename the file, or correct its imagePath"
        matches.conflicts[path] = Problem(str(file), message, hint, True, "ambiguous image")
    return candidates or [image_path]


def _select_label_files(
    matches: LabelMatches, label_files_by_image: dict[Path, list[Path]], format: SidecarFormat
) -> LabelMatches:
    for image_path, files in label_files_by_image.items():
        if len(files) > 1:  # a converted dataset may keep its original files, with the same suffix
            readable_files = [file for file in files if _is_readable(file, format)] or files
            matches.unreadable += [file for file in files if file not in readable_files]
            files = readable_files
        file, *other_files = files
        matches.labels[image_path] = file
        if conflicting_files := [
            other_file for other_file in other_files if not has_same_content(file, other_file)
        ]:
            message = f"both {file} and {conflicting_files[0]} label this image"
            matches.conflicts[image_path] = Problem(
                str(image_path),
                message,
                "delete one of them, or pass its directory as DATA with --images",
                True,
                "conflicting label files",
            )
    return matches


def _find_conventional_label_directories(
    index: FileIndex, image_directories: Sequence[Path]
) -> list[Path]:
    """Return the conventional label directories: subdirectories, siblings and mirrored trees.

    These may be outside DATA, so a directory that could belong to another dataset is excluded.
    """

    @cache
    def group_subdirectories(
        parent: Path, has_matching_name: Callable[[Path], bool]
    ) -> dict[tuple[str, ...], list[Path]]:
        directories_by_tokens = defaultdict(list)
        for directory in filter(has_matching_name, index.list_subdirectories(parent)):
            directories_by_tokens[extract_group_tokens(directory.name)].append(directory)
        return directories_by_tokens

    candidates = []
    for directory in map(Path.absolute, image_directories):
        candidates += group_subdirectories(directory, is_label_directory_name)[()]
        image_roots = [
            path for path in (directory, *directory.parents) if is_image_directory_name(path)
        ]
        for image_root in {directory, *image_roots[:1]}:
            siblings = group_subdirectories(image_root.parent, is_label_directory_name)
            has_generic_image_directory = bool(
                group_subdirectories(image_root.parent, is_image_directory_name)[()]
            )
            for sibling in siblings[extract_group_tokens(image_root.name)]:
                candidates += [sibling, sibling / directory.relative_to(image_root)]
            if not has_generic_image_directory:
                candidates += siblings[()] + [sibling / directory.name for sibling in siblings[()]]
    return sorted(path for path in set(candidates) if not index.list_names(path, *IMAGE_SUFFIXES))


def _match_directories(
    index: FileIndex,
    label_directories: list[Path],
    images_by_directory: dict[Path, ImagesByName],
    suffix: str,
) -> dict[Path, list[Path]]:
    """Return the image directories that each of `label_directories` annotates."""
    directories_by_tokens = defaultdict(list)
    for directory in images_by_directory:
        directories_by_tokens[_extract_path_tokens(directory)].append(directory)

    def filter_by_common_stems(label_directory: Path, directories: Iterable[Path]) -> list[Path]:
        stems = {
            normalize_name(get_stem(name)) for name in index.list_names(label_directory, suffix)
        }
        return [
            directory
            for directory in directories
            if not stems.isdisjoint(images_by_directory[directory])
        ]

    directory_matches = {}
    for label_directory in label_directories:
        mirrored_directories = directories_by_tokens[_extract_path_tokens(label_directory)]
        if candidates := filter_by_common_stems(label_directory, mirrored_directories):
            directory_matches[label_directory] = _select_nearest_directories(
                label_directory, candidates
            )
    matched_directories = {
        directory for candidates in directory_matches.values() for directory in candidates
    }
    unmatched_directories = [
        directory for directory in images_by_directory if directory not in matched_directories
    ]
    for label_directory in label_directories:
        if label_directory in directory_matches:
            continue
        compatible_directories = [
            directory
            for directory in unmatched_directories
            if _has_compatible_names(label_directory, directory)
        ]
        # Without a common stem, the label files may still declare images of the mirrored directory.
        directory_matches[label_directory] = (
            filter_by_common_stems(label_directory, compatible_directories)
            or directories_by_tokens[_extract_path_tokens(label_directory)]
        )
    return directory_matches


def _extract_path_tokens(directory: Path) -> tuple[str, ...]:
    return extract_group_tokens(*directory.absolute().parts)


def _select_nearest_directories(label_directory: Path, directories: list[Path]) -> list[Path]:
    """Return `label_directory` if in `directories`, or those with the longest common prefix."""
    if same_directories := [
        directory for directory in directories if directory.absolute() == label_directory.absolute()
    ]:
        return same_directories
    distances = {
        directory: len(get_parts_below(directory, label_directory)) for directory in directories
    }
    return [
        directory for directory in directories if distances[directory] == min(distances.values())
    ]


def _has_compatible_names(label_directory: Path, image_directory: Path) -> bool:
    """Return whether the paths of the two directories could refer to the same group of images."""
    label_tokens = set(extract_group_tokens(*get_parts_below(image_directory, label_directory)))
    image_tokens = set(extract_group_tokens(*get_parts_below(label_directory, image_directory)))
    return label_tokens <= image_tokens or label_tokens >= image_tokens


def _group_images_by_name(image_paths: list[Path]) -> ImagesByName:
    """Index `image_paths` by stem and by name: a.jpg is labelled by a.txt or by a.jpg.txt."""
    images_by_name = defaultdict(list)
    for image_path in image_paths:
        images_by_name[normalize_name(get_stem(image_path.name))].append(image_path)
        images_by_name[normalize_name(image_path.name)].append(image_path)
    return dict(images_by_name)


def _find_images_by_name(name: str, image_lookups: list[ImagesByName]) -> list[Path]:
    candidates = [
        image_path
        for lookup in image_lookups
        for image_path in lookup.get(normalize_name(name), ())
    ]
    if len(candidates) > 1:  # on Linux, A.jpg and a.jpg can be in the same directory
        return [image_path for image_path in candidates if image_path.stem == name] or candidates
    return candidates


def _resolve_images_for_label(
    file: Path,
    candidates: list[Path],
    format: SidecarFormat,
    listed_paths: Collection[Path],
    matches: LabelMatches,
) -> list[Path]:
    """Return the images that `file` labels among `candidates`, and record any conflict."""
    if len(candidates) < 2:
        return candidates
    candidates = [
        image_path for image_path in candidates if image_path in listed_paths
    ] or candidates
    declared_name = _read_declared_image_name(file, format)
    first_path, *other_paths = [
        image_path for image_path in candidates if image_path.name == declared_name
    ] or candidates
    if all(has_same_content(first_path, path) for path in other_paths):
        return [first_path, *(path for path in other_paths if path in listed_paths)]
    message = f"this label file matches both {first_path} and {other_paths[0]}"
    hint = "rename or remove one of the images, or pass the directory of one with --images"
    for image_path in (first_path, *other_paths):
        matches.conflicts[image_path] = Problem(str(file), message, hint, True, "ambiguous image")
    return [first_path, *other_paths]


def _read_declared_image_name(file: Path, format: SidecarFormat) -> str:
    declared_path = read_annotation(Entry(Path(), file), format).image_path
    return declared_path.replace("\\", "/").rpartition("/")[2]


def _is_readable(file: Path, format: SidecarFormat) -> bool:
    return not any(
        problem.fatal for problem in read_annotation(Entry(Path(), file), format).problems
    )


def _is_label_file(file: Path, format: SidecarFormat) -> bool:
    """Return False for a list, a README or another tool's file with the suffix of `format`."""
    if not file.exists() or file.stat().st_size == 0:  # a dangling symlink or an empty file
        return not parse_split_name(file.stem)
    return is_in_format(file, format)
