"""The manifest of the output files in a directory.

It lets a rerun overwrite its outputs, and distinguishes them from the user's input images.
It is a hidden JSON Lines file. Each entry is appended before its file is created.
"""

import json
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from darknet_py.base.atomic_write import write_files
from darknet_py.base.errors import DarknetError
from darknet_py.base.files import (
    PathLike,
    check_format_version,
    compute_sha256,
    parse_record,
    translate_os_errors,
)
from darknet_py.base.overwrite_policy import check_replaceable

MANIFEST_NAME = ".darknet_py.jsonl"
LOCK_NAME = ".darknet_py.lock"
FORMAT_VERSION = 1


@dataclass(frozen=True)
class ManifestEntry:
    file: str  # path relative to the output directory
    sha256: str = ""  # empty until the file is complete
    size: int = 0
    is_data: bool = False  # an unannotated image or its labels, not an annotated image or a report
    source: str = ""  # identifies the input that produced the file
    stem: str = ""  # the file stem common to all outputs of `source`
    previous_sha256: str = ""  # of the output that stays in place if publishing this one fails


def read_manifest(directory: Path) -> dict[str, ManifestEntry]:
    return {entry.file: entry for entry in _read_entries(directory / MANIFEST_NAME, 0)[0]}


def _read_entries(path: Path, offset: int) -> tuple[list[ManifestEntry], int]:
    """Return the entries after the first `offset` bytes of a manifest, and its size."""
    if not path.is_file():
        return [], 0
    with translate_os_errors(path), path.open("rb") as file:
        file.seek(offset)
        data, entries = file.read(), []
    for line in data.splitlines():
        try:
            fields = json.loads(line)
        except ValueError:  # a line is truncated if its process was killed
            continue
        entries.append(parse_record(fields, ManifestEntry, path))
        check_format_version(path, fields.get("format"), FORMAT_VERSION)
    return entries, offset + len(data)


class OutputDirectory:
    """Writes files under the overwrite policy and records them in the manifest. Thread-safe."""

    def __init__(
        self, directory: PathLike, input_paths: Iterable[PathLike | None] = (), force: bool = False
    ) -> None:
        self.directory, self._input_paths, self.force = Path(directory), list(input_paths), force
        if self.directory.is_file():
            raise DarknetError(
                directory, "expected a directory, got a file", "pass a directory to --out"
            )
        entries, self._read_size = _read_entries(self.directory / MANIFEST_NAME, 0)
        self.entries = {entry.file: entry for entry in entries}
        self.new_entries: list[ManifestEntry] = []
        self._lock = threading.RLock()

    @cached_property
    def _process_lock(self) -> Any:
        from filelock import FileLock

        return FileLock(self.directory / LOCK_NAME)

    @contextmanager
    def lock_manifest(self) -> Iterator[None]:
        """Exclude other threads and processes, and append their entries to `new_entries`."""
        with translate_os_errors(self.directory), self._lock, self._process_lock:
            entries, self._read_size = _read_entries(
                self.directory / MANIFEST_NAME, self._read_size
            )
            self.entries.update((entry.file, entry) for entry in entries)
            self.new_entries += entries
            yield

    def is_unmodified_output(self, path: Path) -> bool:
        """Return whether `path` is in the manifest and its SHA-256 is unchanged."""
        entry = self.entries.get(path.relative_to(self.directory).as_posix())
        if entry is None or not path.is_file():
            return False
        return compute_sha256(path) in (entry.sha256, entry.previous_sha256)

    def write_files(
        self, writers: Mapping[str, Callable[[Path], object]], **entry_fields: Any
    ) -> list[Path]:
        """Call each of `writers` to write its named file. If one fails, no file is replaced."""
        paths = [self.directory / name for name in writers]
        for path in paths:
            check_replaceable(path, self.is_unmodified_output, self._input_paths, self.force)

        def write_file(name: str, temporary_path: Path) -> None:
            writers[name](temporary_path)
            self.record_file(name, temporary_path, **entry_fields)

        write_files(
            {path: partial(write_file, name) for path, name in zip(paths, writers, strict=True)},
            durable=False,
        )
        return paths

    def record_file(self, name: str, content_path: Path | None, **entry_fields: Any) -> None:
        """Append a manifest entry for `name`, with the SHA-256 and size of `content_path`.

        `content_path` is None for a file that is still being written.
        """
        entry = ManifestEntry(name, **entry_fields)
        if self.is_unmodified_output(self.directory / name):
            entry = replace(entry, previous_sha256=compute_sha256(self.directory / name))
        if content_path is not None:
            entry = replace(
                entry, sha256=compute_sha256(content_path), size=content_path.stat().st_size
            )
        with translate_os_errors(self.directory), self._lock, self._process_lock:
            if self.entries.get(name) != entry:
                with (self.directory / MANIFEST_NAME).open("a", encoding="ascii") as file:
                    file.write("\n" + json.dumps({"format": FORMAT_VERSION, **asdict(entry)}))
            self.entries[name] = entry
