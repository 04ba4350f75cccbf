"""The policy for overwriting files. Callers supply only the predicate for a reproducible file.

An input is never replaced. Another file is replaced only if it is reproducible, or with `force`.
"""

import os
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from itertools import count
from pathlib import Path

from darknet_py.base.atomic_write import is_stream, write_bytes
from darknet_py.base.errors import DarknetError
from darknet_py.base.files import PathLike


def reject_input_overwrite(output_path: Path, inputs: Iterable[PathLike | int | None]) -> None:
    """Raise DarknetError if `output_path` is the same file as one of `inputs`.

    Files are compared by device and inode, not by name. An integer is a file descriptor.
    """
    if not output_path.is_file():
        return
    for source in inputs:
        with suppress(OSError, ValueError):  # an input that is not a file cannot match
            if source is not None and os.path.samestat(
                os.stat(source),  # noqa: PTH116
                output_path.stat(),
            ):
                raise DarknetError(
                    output_path, "the output is also an input", "choose another name for the output"
                )


def is_replaceable(path: Path, is_reproducible: Callable[[Path], bool] | None = None) -> bool:
    """Return whether writing `path` loses nothing: it is absent, a stream, or reproducible."""
    return not path.exists() or is_stream(path) or bool(is_reproducible and is_reproducible(path))


def has_content(path: Path) -> bool:
    return path.is_file() and path.stat().st_size > 0


def check_replaceable(
    output_path: Path,
    is_reproducible: Callable[[Path], bool],
    inputs: Iterable[PathLike | int | None] = (),
    force: bool = False,
    message: str = "the file has other content, which would be overwritten",
    hint: str = "choose another name for the output, or add --force",
) -> None:
    """Raise DarknetError if `output_path` is one of `inputs`, or has content that would be lost."""
    reject_input_overwrite(output_path, inputs)
    if has_content(output_path) and not force and not is_replaceable(output_path, is_reproducible):
        raise DarknetError(output_path, message, hint)


def check_empty_directory(directory: Path, hint: str, ignored: Collection[Path] = ()) -> None:
    """Raise DarknetError if `directory` exists and has entries other than `ignored`."""
    if directory.exists() and (not directory.is_dir() or set(directory.iterdir()) - {*ignored}):
        raise DarknetError(directory, "the path exists and is not an empty directory", hint)


def back_up_file(path: Path, replacement: bytes) -> Path | None:
    """Copy `path` to a new NAME.N.bak, unless it is absent or equals `replacement`."""
    if is_replaceable(path, lambda existing: existing.read_bytes() == replacement):
        return None
    candidates = (path.with_name(f"{path.name}.{number}.bak") for number in count(1))
    backup_path = next(filter(is_replaceable, candidates))
    write_bytes(backup_path, path.read_bytes())
    return backup_path
