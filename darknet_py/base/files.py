"""Reading of user files, with errors that name the path."""

import hashlib
import json
import os
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import webencodings

from darknet_py.base.errors import DarknetError, enforce_limit

MAX_TEXT_BYTES = 200_000_000
PADDING = " \t\v\f\xa0\ufeff"  # the characters that are removed from both ends of a row

type PathLike = str | os.PathLike[str]


@contextmanager
def translate_os_errors(path: PathLike) -> Iterator[None]:
    """Convert an OSError in the block to a DarknetError that names `path`."""
    try:
        yield
    except OSError as error:
        raise DarknetError(path, error.strerror or str(error)) from error


def reject_placeholder(path: object, prefix: bytes) -> None:
    """Raise DarknetError if `prefix` starts a failed download: HTML or a Git LFS pointer."""
    prefix = prefix[:1000].lstrip(b"\xef\xbb\xbf \t\r\n").lower()
    if re.match(
        rb"(?s)<!doctype html|<(html|head)\b([^>]*=|.*(</|><))", prefix
    ):  # not a class <head>
        raise DarknetError(path, "the file is an HTML page", "download the file from its raw URL")
    if prefix.startswith(b"version https://git-lfs"):
        raise DarknetError(
            path, "the file is a Git LFS pointer", "run `git lfs pull` to download it"
        )


def read_bytes(path: Path, limit: int) -> bytes:
    """Return a text file's bytes, rejecting more than `limit` bytes or a failed download."""
    with translate_os_errors(path), path.open("rb") as file:
        enforce_limit(path, "bytes", os.fstat(file.fileno()).st_size, limit)
        data = file.read()
    reject_placeholder(path, data)
    return data


def decode_text(data: bytes, location: object) -> tuple[str, str]:
    """Return the text of `data` and its encoding: UTF-8, unless a byte order mark sets another.

    Invalid UTF-8 bytes are preserved as surrogates, so that a comment may be in any encoding.
    """
    try:
        text, encoding = webencodings.decode(data, "utf-8", "surrogateescape")
    except UnicodeDecodeError as error:
        raise DarknetError(location, "not a text file", "save it as UTF-8") from error
    if "\0" in text[:2]:
        message = "the file is binary, UTF-32, or UTF-16 without a byte order mark"
        raise DarknetError(location, message, "save it as UTF-8")
    return text, encoding.codec_info.name


def read_text(path: Path, limit: int = MAX_TEXT_BYTES) -> str:
    return decode_text(read_bytes(path, limit), path)[0]


def read_rows(path: Path, limit: int = MAX_TEXT_BYTES) -> list[tuple[int, str]]:
    """Return (line number, stripped text) for each line that is not blank."""
    # str.splitlines would also split at characters that may be in a file name, such as U+2028.
    lines = enumerate(re.split("\r\n?|\n", read_text(path, limit)), 1)
    return [(line_number, text) for line_number, line in lines if (text := line.strip(PADDING))]


def compute_sha256(path: Path) -> str:
    with translate_os_errors(path), path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def prefetch_files(paths: Iterable[Path]) -> None:
    """Request readahead of the first 16 KiB of each of `paths`, so the disk reads overlap."""
    if sys.platform != "linux":
        return
    for path in paths:
        with suppress(OSError):  # the later read reports the error
            descriptor = os.open(path, os.O_RDONLY)
            try:
                os.posix_fadvise(descriptor, 0, 1 << 14, os.POSIX_FADV_WILLNEED)
            finally:
                os.close(descriptor)


def check_format_version(path: PathLike, version: object, supported_version: int) -> None:
    """Raise DarknetError if `version`, that of the file `path`, is not `supported_version`."""
    if version != supported_version:
        raise DarknetError(
            path,
            f"unsupported format version {version}; this release reads version {supported_version}",
            "upgrade darknet_py",
        )


# The exceptions raised by accessing a JSON document that has an unexpected structure.
MALFORMED_JSON_ERRORS = (LookupError, TypeError, ValueError, AttributeError, OverflowError)


def read_json(path: Path, limit: int = MAX_TEXT_BYTES, **options: Any) -> Any:
    try:
        return json.loads(read_text(path, limit), **options)
    except (ValueError, RecursionError) as error:
        location = f"{path}:{getattr(error, 'lineno', 1)}"
        raise DarknetError(location, f"invalid JSON: {getattr(error, 'msg', error)}") from error


def parse_record[T](document: object, record_type: type[T], path: PathLike) -> T:
    """Convert `document`, which was stored in `path`, to the dataclass or TypedDict `record_type`.

    Raise DarknetError for a field that is missing or has another type.
    """
    import msgspec

    try:
        return msgspec.convert(document, record_type)
    except msgspec.ValidationError as error:
        hint = "undo the edit, or restore the file from a backup"
        raise DarknetError(path, f"the file is corrupt: {error}", hint) from error


def read_text_prefix(path: Path, size: int) -> str:
    """Return the first `size` bytes of `path` as text, for type detection. It may be binary."""
    with translate_os_errors(path), path.open("rb") as file:
        return webencodings.decode(file.read(size), "utf-8")[0]
