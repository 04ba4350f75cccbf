"""A cache of directory listings, which reads each directory once."""

import os
from collections import defaultdict
from collections.abc import Sequence
from itertools import chain
from pathlib import Path

from darknet_py.datasets.layout.conventions import (
    extract_non_split_tokens,
    get_parts_below,
    normalize_name,
    parse_split_name,
)
from darknet_py.media.directories import walk_directories
from darknet_py.media.images import IMAGE_SUFFIXES


class FileIndex:
    def __init__(self) -> None:
        self._contents: dict[Path, tuple[list[str], list[str]]] = {}
        self._lookups: dict[Path, dict[str, list[str]]] = {}
        self._files: dict[tuple[Path, tuple[str, ...]], list[Path]] = {}
        self._trees: dict[Path, list[Path]] = {}

    def list_names(self, directory: Path, *suffixes: str) -> list[str]:
        """Return the file names in `directory` that end in one of `suffixes`, in any case."""
        return [
            name for name in self._read_directory(directory)[1] if name.lower().endswith(suffixes)
        ]

    def list_files(self, directory: Path, *suffixes: str) -> list[Path]:
        # Cached, because constructing a Path and hashing a new one are slow.
        if (directory, suffixes) not in self._files:
            self._files[directory, suffixes] = [
                directory / name for name in self.list_names(directory, *suffixes)
            ]
        return list(self._files[directory, suffixes])

    def list_subdirectories(self, directory: Path) -> list[Path]:
        return [directory / name for name in self._read_directory(directory)[0]]

    def list_tree(self, root: Path) -> list[Path]:
        """Return `root` and all directories under it."""
        if root not in self._trees:
            self._trees[root] = []
            for directory, subdirectories, files in walk_directories(root):
                self._trees[root].append(directory)
                self._contents[directory] = subdirectories, files
        return self._trees[root]

    def list_visited_directories(self) -> list[Path]:
        return list(dict.fromkeys(chain(*self._trees.values())))

    def list_image_directories(self, root: Path) -> list[Path]:
        return [
            directory
            for directory in self.list_tree(root)
            if self.list_names(directory, *IMAGE_SUFFIXES)
        ]

    def find_split_name(self, root: Path, directory: Path) -> str | None:
        """Return the split that the path components from `root` to `directory` identify, or None.

        A component with a sibling of another split takes priority, so training_data/test is a test
        split. A name such as test_tube counts only if a sibling has the same non-split tokens.
        """
        innermost_split, parts = None, get_parts_below(root, directory)
        for depth, name in enumerate(parts):
            if split := parse_split_name(name):
                parent = directory.absolute().parents[len(parts) - depth - 1]
                similar_names = [
                    sibling
                    for sibling in self._read_directory(parent)[0]
                    if extract_non_split_tokens(sibling) == extract_non_split_tokens(name)
                ]
                sibling_splits = {parse_split_name(sibling) for sibling in similar_names} - {split}
                if sibling_splits - {None}:
                    return split
                if sibling_splits or not extract_non_split_tokens(name):
                    innermost_split = split
        return innermost_split

    def find_entry(self, directory: Path, name: str) -> Path | None:
        """Return the unique case-insensitive match for `name` in `directory`, or None.

        The suffix of an image is optional.
        """
        if directory not in self._lookups:
            lookup = self._lookups[directory] = defaultdict[str, list[str]](list)
            for actual_name in chain(*self._read_directory(directory)):
                lookup[normalize_name(actual_name)].append(actual_name)
                if actual_name.lower().endswith(IMAGE_SUFFIXES):
                    lookup[normalize_name(get_stem(actual_name))].append(actual_name)
        matches = self._lookups[directory].get(normalize_name(name), [])
        if name in matches:
            return directory / name
        return directory / matches[0] if len(matches) == 1 else None

    def find_directory(self, base: Path, names: Sequence[str]) -> Path | None:
        if os.path.isdir(exact_path := base.joinpath(*names)):  # noqa: PTH112 (it never raises)
            return exact_path
        directory: Path | None = base
        for name in names:
            if directory is not None:
                directory = (
                    directory / name if name in ("/", "..") else self.find_entry(directory, name)
                )
        return directory

    def _read_directory(self, directory: Path) -> tuple[list[str], list[str]]:
        if directory not in self._contents:
            _, subdirectories, files = next(walk_directories(directory), (directory, [], []))
            self._contents[directory] = subdirectories, files
        return self._contents[directory]


def get_stem(name: str) -> str:
    """Return the stem of `name`, without the cost of a Path for each of 100,000 files."""
    return name.rpartition(".")[0]
