"""Expansion of the SOURCE argument into images and videos."""

import glob
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from darknet_py.base.errors import DarknetError, OnError, handle_errors
from darknet_py.base.files import read_rows
from darknet_py.base.urls import is_url, redact_url
from darknet_py.media.arrays import is_tensor
from darknet_py.media.directories import is_output_file, list_files, walk_files
from darknet_py.media.images import BYTES_TYPES, IMAGE_SUFFIXES, is_open_file, read_open_file
from darknet_py.media.output_manifest import read_manifest

VIDEO_SUFFIXES = (
    *(".mp4", ".m4v", ".mov", ".qt", ".3gp", ".3g2", ".f4v", ".avi", ".mkv", ".webm", ".ogv"),
    *(".wmv", ".asf", ".flv", ".mxf", ".dav", ".dv", ".gif", ".nut", ".y4m", ".rm", ".rmvb"),
    *(".mpg", ".mpeg", ".vob", ".ts", ".mts", ".m2ts", ".m2t", ".m2v", ".tod"),
    *(".h264", ".264", ".h265", ".265", ".hevc", ".ivf", ".mjpeg", ".mjpg"),  # raw streams
)

_NUMBER_FIELD = re.compile(r"%0?(\d*)d")  # as in frames/%06d.jpg
_SCHEMES = ("rtsp", "rtsps", "rtmp", "rtmps", "http", "https", "udp")


@dataclass(frozen=True, repr=False)
class Video:
    """A video file, a camera index, a stream URL, or a directory or pattern of frames."""

    address: Path | int | str
    duplicate_number: int = 1  # distinguishes streams whose redacted URLs are equal
    verifies_certificate: bool = True

    def __repr__(self) -> str:
        if isinstance(self.address, Path):
            return str(self.address)
        name = (
            f"camera {self.address}" if isinstance(self.address, int) else redact_url(self.address)
        )
        return name if self.duplicate_number == 1 else f"{name} ({self.duplicate_number})"

    @property
    def is_live(self) -> bool:
        return not isinstance(self.address, Path)


class Frame(NamedTuple):
    video: Video
    frame_index: int  # zero-based; includes skipped, dropped and corrupt frames
    time: float  # seconds from the first frame
    decode_pixels: Callable[[], np.ndarray]  # returns the BGR image; lazy because it is slow


def expand_sources(source: Any, on_error: OnError = None) -> Iterator[Any]:
    """Yield a Path, a Video or an in-memory image for each item in `source`.

    The error for a name that matches nothing is passed to `on_error`, and iteration continues.
    """
    if isinstance(source, str | os.PathLike):
        with handle_errors(on_error):
            yield from _expand_name(os.fspath(source))
    elif isinstance(source, int):
        yield Video(source)
    elif isinstance(source, np.ndarray) or is_tensor(source):
        yield from source if source.ndim == 4 else [source]
    elif is_open_file(source):  # read now, before the caller closes it
        with handle_errors(on_error):
            yield read_open_file(source)
    elif isinstance(source, Iterable) and not isinstance(source, Image.Image | BYTES_TYPES):
        for item in source:
            yield from expand_sources(item, on_error)
    else:
        yield source


def _expand_name(name: str) -> list[Path | Video]:
    path, supported_suffixes = Path(name), IMAGE_SUFFIXES + VIDEO_SUFFIXES
    if is_url(name):
        return [_create_stream_source(name)]
    if camera_match := re.fullmatch(r"/dev/video(\d+)", name):
        return [Video(int(camera_match[1]))]
    if path.is_dir():
        paths = sorted(walk_files(path, supported_suffixes), key=_get_natural_sort_key)
    elif path.suffix.lower() == ".txt" and path.exists():
        return _read_source_list(path)
    elif path.exists():
        paths = [path]
    elif _NUMBER_FIELD.search(path.name):
        if not list_frame_paths(path):
            raise DarknetError(name, "no file matches this pattern")
        return [Video(path)]
    elif name.isdecimal():
        return [Video(int(name))]
    elif glob.has_magic(name):
        matches = sorted(glob.glob(name, recursive=True))  # noqa: PTH207 (it may be absolute)
        root_directory = next(parent for parent in path.parents if not glob.has_magic(str(parent)))
        load_manifest = cache(read_manifest)
        paths = [Path(match) for match in matches if match.lower().endswith(supported_suffixes)]
        paths = sorted(
            (
                file_path
                for file_path in paths
                if not is_output_file(file_path, load_manifest, root_directory)
            ),
            key=_get_natural_sort_key,
        )
    else:
        raise DarknetError(name, "no such file or directory")
    if not paths:
        raise DarknetError(name, "no images or videos found, excluding output files")
    return [_create_file_source(file_path) for file_path in paths]


def select_frames(sources: list[Any], frame_stride: int) -> list[Any]:
    """Return every `frame_stride`th image of each directory, if all `sources` are image files.

    The images are then frames. Next to a video, they are still images, and all are kept.
    """
    if not all(isinstance(source, Path) for source in sources):
        return sources
    indices: dict[Path, Iterator[int]] = defaultdict(count)
    return [path for path in sources if next(indices[path.parent]) % frame_stride == 0]


def list_frame_paths(path: Path) -> list[Path]:
    """Return the images of a directory, or of a pattern such as frames/%06d.jpg, in order."""
    if path.is_dir():
        return sorted(list_files(path, *IMAGE_SUFFIXES), key=_get_natural_sort_key)
    if path.exists() or not (field := _NUMBER_FIELD.search(path.name)):
        return []
    prefix, suffix = map(re.escape, (path.name[: field.start()], path.name[field.end() :]))
    pattern = re.compile(rf"{prefix}\d{{{field[1] or 1},}}{suffix}")
    return [frame for frame in list_frame_paths(path.parent) if pattern.fullmatch(frame.name)]


def _get_natural_sort_key(path: Path) -> list[list[tuple[str, int]]]:
    """Return a sort key that orders frame2 before frame10, since tracking assumes time order."""
    tokens_by_part = (
        re.findall(r"(\D*)(\d*)", str(part)) for part in (path.parent, path.stem, path.suffix)
    )
    return [[(text, int(digits or -1)) for text, digits in tokens] for tokens in tokens_by_part]


def _read_source_list(path: Path) -> list[Path | Video]:
    rows = [text.strip('"') for _, text in read_rows(path)]  # "Copy as path" adds the quotes
    rows = [row for row in rows if not row.startswith("#") or (path.parent / row).exists()]
    if not rows:
        raise DarknetError(path, "the list file is empty")
    # Relative paths all resolve against the list's directory, or all against the working directory.
    relative_rows = [row for row in rows if not is_url(row) and not Path(row).is_absolute()]
    base_directory = (
        path.parent if any((path.parent / row).exists() for row in relative_rows) else Path()
    )
    return [
        _create_stream_source(row) if is_url(row) else _create_file_source(base_directory / row)
        for row in rows
    ]


def _create_file_source(path: Path) -> Path | Video:
    """Return a Video or the path of an image. With an unknown suffix, the content decides."""
    if (suffix := path.suffix.lower()) in IMAGE_SUFFIXES + VIDEO_SUFFIXES or not path.is_file():
        return Video(path) if suffix in VIDEO_SUFFIXES else path
    import av

    with suppress(av.FFmpegError), av.open(str(path.absolute())) as container:
        # FFmpeg also opens images, and renders text files as video.
        if container.streams.video and not re.search(
            "_pipe|image2|tty|bin|heif", container.format.name
        ):
            stream = container.streams.video[0]
            return path if stream.frames == 1 else Video(path)
    return path


def _create_stream_source(url: str) -> Video:
    scheme, separator, remainder = url.partition("://")
    if scheme.lower() not in _SCHEMES:
        hint = f"use one of {', '.join(_SCHEMES)}"
        raise DarknetError(redact_url(url), "unsupported URL scheme", hint)
    return Video(scheme.lower() + separator + remainder)
