"""Allocation of output file names, so that no source overwrites the outputs of another.

All outputs of an image or a frame have one stem, which belongs to its source. A stem is reserved in
the manifest, so that a rerun gets it again, and no other source or concurrent process does.
"""

import filecmp
import hashlib
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator
from datetime import datetime
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from darknet_py.base.atomic_write import find_partial_files, generate_numbered_paths
from darknet_py.base.files import compute_sha256
from darknet_py.inference.detections import Detections
from darknet_py.media.directories import list_files
from darknet_py.media.images import IMAGE_SUFFIXES
from darknet_py.media.output_manifest import ManifestEntry, OutputDirectory
from darknet_py.media.sources import list_frame_paths

_PRESERVED_SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".bmp", ".tif", ".tiff")
_LIVE_PREFIX = "/live"  # prefix of `source` for a recording; no file name contains a slash
MAX_STEM_BYTES = 220  # a file name has at most 255, with its numbers and suffix


class OutputPaths(NamedTuple):
    """The output file names of one source."""

    source: str  # file name and SHA-256, which distinguishes two files named IMG_0001.jpg
    stem: str
    suffix: str

    @property
    def annotated_name(self) -> str:
        return self.stem + self.suffix

    @property
    def is_file(self) -> bool:
        return not self.source.startswith(_LIVE_PREFIX)

    @property
    def manifest_fields(self) -> dict[str, str]:
        return {"source": self.source, "stem": self.stem}


class OutputPathAllocator:
    def __init__(self, output: OutputDirectory, save_labels: bool, save_crops: bool) -> None:
        self._output, self._has_frame_files = output, save_labels or save_crops
        # These are keyed by `_normalize_stem`.
        self._sources: dict[str, set[str]] = defaultdict(set)  # that each stem belongs to
        self._assigned_stems = {"classes"} if save_labels else set()  # those of this process
        self._existing_paths: dict[str, list[Path]] = defaultdict(list)
        for name in ("", "images", "labels"):
            for path in list_files(output.directory / name, ""):
                self._existing_paths[_normalize_stem(path.stem)].append(path)
        self._previous_stems: dict[str, dict[str, None]] = defaultdict(dict)  # by source
        # The stem of deleted outputs is free again, unless another process is still writing them.
        is_busy = bool(find_partial_files(output.directory))
        self._add_entries(
            entry
            for entry in output.entries.values()
            if is_busy or not entry.sha256 or (output.directory / entry.file).exists()
        )
        self._paths_by_source: dict[str, OutputPaths] = {}
        self._last_frame_indices: dict[str, int] = {}  # detects a video that is passed twice
        self._numbered_stems: dict[str, Iterator[str]] = {}

    def assign_paths(self, detections: Detections) -> tuple[Detections, OutputPaths, str]:
        """Return `detections`, their OutputPaths, and the stem of their label and crop files."""
        source, frame_index = detections.source, detections.frame
        if not frame_index or frame_index <= self._last_frame_indices.get(source, frame_index):
            paths = _get_preferred_paths(detections)
            previous_stems = list(self._previous_stems[paths.source])
            stem = self._reserve_stem(paths, paths.stem, paths.suffix, Path(source), previous_stems)
            self._paths_by_source[source] = paths._replace(stem=stem)
        self._last_frame_indices[source], paths = frame_index or 0, self._paths_by_source[source]
        if frame_index is None:
            return detections, paths, paths.stem
        stem = f"{paths.stem}_{frame_index:06d}"
        if self._has_frame_files:
            stem = self._reserve_stem(paths, stem, ".jpg")
        return detections, paths, stem

    def has_image(self, stem: str) -> bool:
        """Return whether the data set had an image with `stem`, with any suffix, at the start."""
        paths = self._existing_paths.get(_normalize_stem(stem), [])
        return any(
            path.parent == self._output.directory / "images"
            and path.name.lower().endswith(IMAGE_SUFFIXES)
            for path in paths
        )

    def _reserve_stem(
        self,
        paths: OutputPaths,
        preferred_stem: str,
        suffix: str,
        source_path: Path | None = None,
        previous_stems: Iterable[str] = (),
    ) -> str:
        """Reserve the first available stem for a source, or without `source_path` for a frame."""
        numbered_stems = self._numbered_stems.setdefault(
            preferred_stem, (path.name for path in generate_numbered_paths(Path(preferred_stem)))
        )
        with self._output.lock_manifest():
            self._add_entries(self._output.new_entries)
            self._output.new_entries.clear()
            stem = next(
                stem
                for stem in chain(previous_stems, numbered_stems)
                if self._is_available(_normalize_stem(stem), paths.source, source_path)
            )
            self._assigned_stems.add(_normalize_stem(stem))
            if source_path:
                name, paths = stem + suffix, paths._replace(stem=stem)
            else:
                name = f"images/{stem}{suffix}"
            if paths.source not in self._sources[_normalize_stem(stem)]:
                fields = paths.manifest_fields
                self._output.record_file(name, None, is_data=not source_path, **fields)
        return stem

    def _is_available(self, stem: str, source: str, source_path: Path | None) -> bool:
        if stem in self._assigned_stems:
            return False
        existing_paths = self._existing_paths.get(stem, [])
        # The input may be an image of the data set in this directory, or a copy of one.
        if source in self._sources[stem] or any(
            _is_image_of(path, source_path) for path in existing_paths
        ):
            return True
        return not self._sources[stem] and not existing_paths

    def _add_entries(self, entries: Iterable[ManifestEntry]) -> None:
        for entry in entries:
            if entry.source:
                stem = Path(entry.file).stem if entry.is_data else entry.stem
                self._sources[_normalize_stem(stem)].add(entry.source)
                self._previous_stems[entry.source][entry.stem] = None


def _get_preferred_paths(detections: Detections) -> OutputPaths:
    path = Path(detections.source)
    if path.is_file():
        suffix = path.suffix if path.suffix.lower() in _PRESERVED_SUFFIXES else ".jpg"
        stem = path.stem.lstrip(".") or "_"  # a hidden file would not be read as data
        while len(os.fsencode(stem)) > MAX_STEM_BYTES:
            stem = stem[:-1]
        source = f"{path.name} {compute_sha256(path)}"
        return OutputPaths(source, stem, suffix if detections.frame is None else ".mp4")
    if frame_paths := list_frame_paths(path):
        hashes = "".join(map(compute_sha256, frame_paths[:: len(frame_paths) // 10 + 1]))
        stem = frame_paths[0].absolute().parent.name.lstrip(".")[:50] or "_"
        return OutputPaths(f"{stem} {hashlib.sha256(hashes.encode()).hexdigest()}", stem, ".mp4")
    # A recording is not reproducible, so each gets a unique source id.
    host = re.sub(r"\W+", "-", detections.source.rpartition("://")[2]).strip("-")[:50]
    stem = f"{host}_{datetime.now():%Y-%m-%d_%H-%M-%S}"
    return OutputPaths(f"{_LIVE_PREFIX} {os.urandom(8).hex()}", stem, ".mp4")


def _normalize_stem(stem: str) -> str:
    """Return a key that is equal for stems that Windows or macOS do not distinguish."""
    return unicodedata.normalize("NFC", stem.casefold())


def _is_image_of(path: Path, source_path: Path | None) -> bool:
    """Return whether `path` is a data set's image with the content of `source_path`."""
    if source_path is None or path.parent.name != "images" or not source_path.is_file():
        return False
    return filecmp.cmp(path, source_path, shallow=False)
