"""Resolution of the paths in a list, even if the dataset has moved since the list was written.

All paths of a list are resolved from one base directory. If they are stale, one prefix is replaced
in all of them. No file is searched for individually, so a missing file is never replaced by one
from another directory.
"""

import filecmp
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from darknet_py.base.errors import DarknetError
from darknet_py.datasets.layout.conventions import (
    count_common_parts,
    extract_group_tokens,
    get_parts_below,
    list_enclosing_directories,
    parse_split_name,
)
from darknet_py.datasets.layout.image_directory import ImageDirectory
from darknet_py.datasets.layout.index import FileIndex

type PathParts = tuple[str, ...]  # the components of an unresolved path
MAX_PROBE_COUNT = 50  # rows that are sampled to find the candidate directories of a list


type ResolvedPaths = list[Path | None]  # one item per row


@dataclass(frozen=True)
class PathFinder:
    index: FileIndex
    root: Path  # stale paths are searched for under this directory
    notes: list[str]  # receives one line per prefix replacement
    images: ImageDirectory | None = None  # replaces the search for images

    def locate_paths(
        self, raw_paths: Sequence[str], file: Path, bases: Sequence[Path], location: str = ""
    ) -> ResolvedPaths:
        """Resolve `raw_paths`, which are read from `file`. A missing path gives None.

        Args:
            bases: The candidate base directories, in order of priority.
            location: The location of the single path, if `file` is a .data file or a data.yaml.
        """
        rows = [_split_path(text) for text in raw_paths]
        if self.images and not location:
            # A bare file name takes its group from the table, as in val.json or val/boxes.csv.
            default_names = (*file.absolute().parent.parts, file.stem)
            return [
                self.images.find_image(row[-1], row[:-1] or default_names, file) if row else None
                for row in rows
            ]
        bases = [self.images.root, *bases] if self.images else bases
        resolved_paths = self._resolve_unmodified(rows, bases, location or file)
        if any(resolved_paths) or not rows:
            return resolved_paths
        common_prefix = rows[0][: count_common_parts([row[:-1] for row in rows])]
        unrelated_directories = []
        for prefix_length in range(len(common_prefix) + 1):
            old_prefix = tuple(common_prefix[:prefix_length])
            relative_rows = [row[prefix_length:] for row in rows]
            candidates = self._find_candidate_directories(old_prefix, relative_rows)
            new_prefixes = self._select_base_directory(
                candidates, bases
            ) or self._select_related_directories(
                candidates, old_prefix, file, is_strict=bool(location)
            )
            unrelated_directories += candidates
            if new_prefixes:
                description = (
                    f"{Path(*old_prefix)} is read as" if old_prefix else "its paths are relative to"
                )
                self.notes.append(
                    f"{location or file}: {description} {' and '.join(map(str, new_prefixes[:3]))}"
                )
                return _merge_resolved_paths(
                    [
                        self._resolve_from_base(candidate, relative_rows)
                        for candidate in new_prefixes
                    ],
                    location or file,
                )
        if unrelated_directories and not location:
            names = " and ".join(map(str, unrelated_directories[:2]))
            message = f"its images were not found; those of the same names in {names} may differ"
            hint = f"if they are the same, add --images {unrelated_directories[0]}"
            raise DarknetError(file, message, hint)
        return resolved_paths

    def _resolve_unmodified(
        self, rows: list[PathParts], bases: Sequence[Path], location: object
    ) -> ResolvedPaths:
        """Resolve `rows` from the first of `bases` that contains the largest number of them.

        Raise DarknetError if it and an earlier match resolve a row to different files.
        """
        best_paths: ResolvedPaths = [None] * len(rows)
        for base in dict.fromkeys(bases):
            if all(best_paths):
                break
            resolved_paths = self._resolve_from_base(base, rows)
            if _count_resolved_paths(resolved_paths) > _count_resolved_paths(best_paths):
                _merge_resolved_paths([best_paths, resolved_paths], location)
                best_paths = resolved_paths
        return best_paths

    def _resolve_from_base(self, base: Path, rows: list[PathParts]) -> ResolvedPaths:
        parents = {row[:-1] for row in rows}
        directories = {parent: self.index.find_directory(base, parent) for parent in parents}
        resolved_paths: ResolvedPaths = []
        for row in rows:
            if not row or row[-1] in ("/", ".."):
                resolved_paths.append(base.joinpath(*row))
            else:
                directory = directories[row[:-1]]
                resolved_paths.append(directory and self.index.find_entry(directory, row[-1]))
        return resolved_paths

    def _find_candidate_directories(
        self, old_prefix: PathParts, relative_rows: list[PathParts]
    ) -> list[Path]:
        """Return the directories under `root` that contain some of `relative_rows`.

        Other splits are excluded, so a missing valid/1.jpg does not resolve to train/1.jpg.
        """
        if "/" in relative_rows[0] or ".." in relative_rows[0]:
            return []
        probes = relative_rows[:: len(relative_rows) // MAX_PROBE_COUNT + 1]
        expected_split = parse_split_name(
            next((name for name in reversed(old_prefix) if extract_group_tokens(name)), "")
        )
        return [
            candidate
            for candidate in self.index.list_tree(self.root)
            if any(self._resolve_from_base(candidate, probes))
            and not _is_split_mismatch(expected_split, self._find_split_name(candidate))
        ]

    def _select_base_directory(self, candidates: list[Path], bases: Sequence[Path]) -> list[Path]:
        return [
            candidate
            for base in bases
            for candidate in candidates
            if candidate.resolve() == base.resolve()
        ][:1]

    def _select_related_directories(
        self, candidates: list[Path], old_prefix: PathParts, file: Path, is_strict: bool
    ) -> list[Path]:
        """Return the `candidates` whose tokens best match those of `file` and `old_prefix`."""
        file_tokens = set(extract_group_tokens(*get_parts_below(self.root, file.with_suffix(""))))
        expected_tokens = file_tokens | set(extract_group_tokens(*old_prefix))
        scores = {}
        for candidate in candidates:
            tokens = set(extract_group_tokens(*get_parts_below(self.root, candidate)))
            is_subdirectory = not old_prefix and not is_strict and tokens >= file_tokens
            if tokens <= expected_tokens or is_subdirectory:
                scores[candidate] = len(tokens & expected_tokens), -len(tokens - expected_tokens)
        return [candidate for candidate in scores if scores[candidate] == max(scores.values())]

    def _find_split_name(self, directory: Path) -> str | None:
        return self.index.find_split_name(self.root, directory)


def find_search_root(directory: Path, index: FileIndex) -> Path:
    """Return the directory under which the images of a list or table in `directory` may be."""
    root = list_enclosing_directories(directory)[-1]
    if extract_group_tokens(root.absolute().name) or index.list_image_directories(root):
        return root
    return root.absolute().parent  # as for data/boxes.csv next to images/


def _merge_resolved_paths(resolutions: list[ResolvedPaths], location: object) -> ResolvedPaths:
    """Return each row's file from `resolutions`. Raise DarknetError if two files differ."""
    merged_paths: ResolvedPaths = []
    for candidates in zip(*resolutions, strict=True):
        first_path, *other_paths = list(filter(None, candidates)) or [None]
        for other_path in other_paths:
            if (
                first_path
                and other_path
                and not first_path.samefile(other_path)
                and not has_same_content(first_path, other_path)
            ):
                message = f"a path matches both {first_path} and {other_path}"
                raise DarknetError(
                    location, message, "pass the correct one of the directories with --images"
                )
        merged_paths.append(first_path)
    return merged_paths


def _is_split_mismatch(split: str | None, other_split: str | None) -> bool:
    return bool(split and other_split and split != other_split)


def has_same_content(first_path: Path, second_path: Path) -> bool:
    return filecmp.cmp(first_path, second_path, shallow=False)


def _split_path(raw_path: str) -> PathParts:
    text = raw_path.strip("\"'").replace("\\", "/").replace("\0", "")
    parts = tuple(part for part in text.split("/") if part not in ("", "."))
    if re.match("[A-Za-z]:/", text):
        return (f"{parts[0]}/", *parts[1:])
    return ("/", *parts) if text.startswith("/") else parts


def _is_absolute(row: PathParts) -> bool:
    return row[0].endswith("/")


def _count_resolved_paths(resolved_paths: ResolvedPaths) -> int:
    return sum(path is not None for path in resolved_paths)
