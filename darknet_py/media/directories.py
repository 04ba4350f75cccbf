"""Listing the files in user directories."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path

from darknet_py.base.files import compute_sha256, translate_os_errors
from darknet_py.media.output_manifest import MANIFEST_NAME, ManifestEntry, read_manifest

RUN_METADATA_NAME = "run.json"


def is_run_directory(directory: Path) -> bool:
    """Return whether `train` created `directory`. An unrelated run.json has no sibling cfg."""
    return (directory / RUN_METADATA_NAME).is_file() and bool(list_files(directory, ".cfg"))


def list_files(directory: Path, *suffixes: str) -> list[Path]:
    """Return the non-hidden files in `directory` that match `suffixes`, case-insensitively."""
    if not directory.is_dir():
        return []
    with translate_os_errors(directory):
        names = sorted(entry.name for entry in os.scandir(directory) if not entry.is_dir())
    return [
        directory / name for name in names if name.lower().endswith(suffixes) and name[0] != "."
    ]


def walk_directories(root_directory: Path) -> Iterator[tuple[Path, list[str], list[str]]]:
    """Yield (directory, subdirectory names, file names) recursively, in sorted order.

    Hidden files are skipped. So are run directories and output files, which are not input images.
    """
    visited_paths: set[str] = set()
    entries_by_directory: dict[Path, dict[str, ManifestEntry]] = defaultdict(dict)
    for directory_name, subdirectory_names, file_names in os.walk(root_directory, followlinks=True):
        directory, real_path = Path(directory_name), os.path.realpath(directory_name)
        # A symlink may lead back to a visited directory.
        if real_path in visited_paths or (visited_paths and is_run_directory(directory)):
            subdirectory_names.clear()
            continue
        if MANIFEST_NAME in file_names:
            for entry in read_manifest(directory).values():
                # A pre-labelled dataset is included if it is `root_directory`.
                if visited_paths or not entry.is_data:
                    path = directory / entry.file
                    entries_by_directory[path.parent][path.name] = entry
        visited_paths.add(real_path)
        subdirectory_names[:] = sorted(
            name for name in subdirectory_names if name[0] != "." and name != "__MACOSX"
        )
        entries = entries_by_directory.pop(directory, {})
        output_names = {
            name
            for name in file_names
            if name in entries and _matches_manifest_entry(directory / name, entries[name])
        }
        yield (
            directory,
            subdirectory_names,
            sorted(name for name in file_names if name[0] != "." and name not in output_names),
        )


def is_output_file(
    path: Path, load_manifest: Callable[[Path], dict[str, ManifestEntry]], root_directory: Path
) -> bool:
    """Return whether `walk_directories(root_directory)` would skip `path` as an output file.

    `load_manifest` returns the manifest entries of a directory.
    """
    for directory in path.parents[:3]:  # the deepest output files are in DIR/crops/CLASS
        entry = load_manifest(directory).get(path.relative_to(directory).as_posix())
        if entry and _matches_manifest_entry(path, entry):
            return not (entry.is_data and root_directory.is_relative_to(directory))
    return False


def _matches_manifest_entry(path: Path, entry: ManifestEntry) -> bool:
    """Return whether `path` is still the output file that `entry` records.

    An edited label file still matches, and so does an unfinished video. An image with a different
    file size does not.
    """
    if entry.is_data or (not entry.sha256 and path.suffix == ".mp4"):
        return True
    return path.is_file() and (
        path.stat().st_size == entry.size or compute_sha256(path) == entry.previous_sha256
    )


def walk_files(root_directory: Path, suffixes: tuple[str, ...]) -> Iterator[Path]:
    """Yield the files under `root_directory`, recursively, that match `suffixes`."""
    for directory, _, file_names in walk_directories(root_directory):
        yield from (directory / name for name in file_names if name.lower().endswith(suffixes))
