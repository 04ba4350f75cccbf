"""Atomic writes of files and directories."""

import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from itertools import count
from pathlib import Path

from darknet_py.base.errors import DarknetError
from darknet_py.base.files import PathLike, translate_os_errors

TEMPORARY_PREFIX = ".partial-"  # the name prefix of temporary files and directories


@contextmanager
def write_atomically(path: PathLike, durable: bool = True) -> Iterator[Path]:
    """Yield a temporary path whose content replaces that of `path` only if the block succeeds.

    A symbolic link is followed, a pipe or a device is written to, and a file keeps its mode. Other
    hard links, such as those of backup tools, keep the old content. With `durable`, the file is
    synced to disk, so that a power failure cannot leave it empty.
    """
    with write_together([Path(path)], durable) as (temporary_path,):
        yield temporary_path


@contextmanager
def write_together(paths: Sequence[Path], durable: bool = True) -> Iterator[list[Path]]:
    """Like `write_atomically`, but either all of `paths` are replaced or none.

    The files are published in order, so list a file after those that it depends on. A path whose
    temporary file is not created is removed.
    """
    with ExitStack() as stack:
        temporary_paths = []
        for path in paths:
            if path.is_dir():
                raise DarknetError(path, "expected a file, got a directory", "specify a file name")
            directory = Path(tempfile.gettempdir()) if is_stream(path) else _resolve(path).parent
            temporary_paths.append(
                stack.enter_context(_reserve_temporary_path(path, directory, path.suffix))
            )
        yield temporary_paths
        replacements = {}
        for path, temporary_path in zip(paths, temporary_paths, strict=True):
            if is_stream(path):
                with temporary_path.open("rb") as content, path.open("ab") as stream:
                    shutil.copyfileobj(content, stream)
                continue
            replacements[_resolve(path)] = temporary_path
            if temporary_path.exists() and durable:
                with temporary_path.open("rb+") as file:
                    os.fsync(file.fileno())
            if temporary_path.exists() and path.exists():
                shutil.copymode(path, temporary_path)
        _replace_files(replacements)


def write_files(writers: Mapping[Path, Callable[[Path], object]], durable: bool = True) -> None:
    """Call each of `writers` with a temporary path, and publish them as `write_together` does."""
    with write_together(list(writers), durable) as temporary_paths:
        for (path, writer), temporary_path in zip(writers.items(), temporary_paths, strict=True):
            with translate_os_errors(path):
                writer(temporary_path)


def _replace_files(replacements: dict[Path, Path]) -> None:
    """Rename each temporary path to its target path. On an exception, restore the old files.

    No file system renames several files atomically. So that a killed process never leaves old
    files next to new ones, all old files but the first are first renamed to backups.
    """
    old_paths = [path for path in replacements if path.exists()]
    backup_paths = {path: _get_temporary_path(path.parent, path.suffix) for path in old_paths}

    def restore_file(path: Path) -> None:
        if path not in backup_paths:
            remove_path(path)
        elif backup_paths[path].exists():
            backup_paths[path].replace(path)

    with ExitStack() as rollback:
        for path in reversed(old_paths) if len(replacements) > 1 else ():
            if path == old_paths[0]:
                with write_atomically(backup_paths[path], durable=False) as copy_path:
                    path.copy(copy_path, preserve_metadata=True)
                rollback.callback(restore_file, path)
            else:
                rollback.callback(restore_file, path)
                path.replace(backup_paths[path])
        for path, temporary_path in replacements.items():
            if len(replacements) > 1:
                rollback.callback(restore_file, path)
            with translate_os_errors(path):
                if temporary_path.exists():
                    temporary_path.replace(path)
                else:
                    path.unlink(missing_ok=True)
        rollback.pop_all()
    for backup_path in backup_paths.values():
        remove_path(backup_path)


def _resolve(path: Path) -> Path:
    return Path(os.path.realpath(path))


def _get_temporary_path(directory: Path, suffix: str) -> Path:
    return directory / f"{TEMPORARY_PREFIX}{os.urandom(6).hex()}{suffix}"


def is_stream(path: Path) -> bool:
    """Return whether `path` is a pipe, a device or a descriptor, and so has no content to lose.

    /dev/stdout counts even if it is redirected to a regular file.
    """
    is_descriptor = re.match(r"/dev/(std|fd/)|/proc/", path.absolute().as_posix())
    return bool(is_descriptor) or (path.exists() and not path.is_file() and not path.is_dir())


@contextmanager
def write_directory_atomically(directory: Path, marker_name: str) -> Iterator[Path]:
    """Yield a temporary directory whose files move to `directory` only if the block succeeds.

    An existing `directory` may be a mount point or the working directory, so it is kept and the
    files are moved individually. The file `marker_name` is then moved last, to mark completion.
    """
    target_directory = directory.resolve()
    is_existing = target_directory.exists()
    with _reserve_temporary_path(
        directory, target_directory if is_existing else target_directory.parent
    ) as temporary_directory:
        temporary_directory.mkdir()
        yield temporary_directory
        if is_existing:
            paths = sorted(temporary_directory.iterdir(), key=lambda path: path.name == marker_name)
            _replace_files({target_directory / path.name: path for path in paths})
        else:
            temporary_directory.rename(target_directory)


def write_bytes(path: PathLike, data: bytes, durable: bool = True) -> None:
    with write_atomically(path, durable) as temporary_path:
        temporary_path.write_bytes(data)


def write_text(path: PathLike, text: str, durable: bool = True) -> None:
    write_bytes(path, text.encode("utf-8", "surrogateescape"), durable)


def find_partial_files(directory: Path) -> list[Path]:
    """Return the temporary paths that a killed process left in `directory`."""
    return list(directory.glob(f"{TEMPORARY_PREFIX}*"))


def remove_path(path: Path) -> None:
    """Remove the file or directory at `path`, if it exists."""
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


@contextmanager
def _reserve_temporary_path(
    target_path: Path, parent_directory: Path, suffix: str = ""
) -> Iterator[Path]:
    """Yield an unused path in `parent_directory`, then remove it. Errors name `target_path`."""
    temporary_path = _get_temporary_path(parent_directory, suffix)
    with translate_os_errors(target_path):
        parent_directory.mkdir(parents=True, exist_ok=True)
        try:
            yield temporary_path
        except DarknetError as error:
            location = error.problem.where.replace(str(temporary_path), str(target_path))
            cause = error.__cause__ or error
            raise DarknetError(location, error.problem.message, error.problem.hint) from cause
        finally:
            remove_path(temporary_path)


def generate_numbered_paths(path: Path, keep_suffix: bool = False) -> Iterator[Path]:
    """Yield `path` as NAME, then NAME-2, NAME-3 and so on."""
    stem, suffix = (path.stem, path.suffix) if keep_suffix else (path.name, "")
    yield path
    for number in count(2):
        yield path.with_name(f"{stem}-{number}{suffix}")


def create_unique_directory(base_path: Path) -> Path:
    """Create `base_path` or its first unused numbered variant, atomically across processes."""
    for directory in generate_numbered_paths(base_path):
        with translate_os_errors(directory):
            directory.parent.mkdir(parents=True, exist_ok=True)
            with suppress(FileExistsError):
                directory.mkdir()
                break
    return directory
