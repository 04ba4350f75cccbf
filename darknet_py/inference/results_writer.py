"""Saving detections: annotated images and videos, crops, and a pre-labelled dataset.

DIR/NAME.jpg               the annotated image, or NAME.mp4
DIR/crops/CLASS/NAME_N.jpg one crop per detection
DIR/images/NAME.jpg        the unannotated image
DIR/labels/NAME.txt        its YOLO labels, in the same directory as classes.txt

The data set belongs to the user once it is written, so only `force` replaces any of it. The other
outputs are replaced by a rerun, unless the user has modified them.
"""

from collections import defaultdict
from collections.abc import Generator, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from darknet_py.base.errors import DarknetError, Problem, log
from darknet_py.base.overwrite_policy import is_replaceable
from darknet_py.base.parallel import map_ordered
from darknet_py.inference.detections import Detections
from darknet_py.inference.output_paths import OutputPathAllocator, OutputPaths
from darknet_py.media.directories import is_output_file, list_files
from darknet_py.media.images import encode_image
from darknet_py.media.jpeg import add_frame_comment
from darknet_py.media.output_manifest import OutputDirectory, read_manifest
from darknet_py.media.sources import Video
from darknet_py.models.names import Names, create_file_names, read_names, write_names
from darknet_py.yolo.boxes import get_centres, get_sizes

if TYPE_CHECKING:
    from darknet_py.media.video_writer import VideoWriter

_CLASSES_FILES = ("classes.txt", "labels/classes.txt")  # for Label Studio, and for labelImg
_LABELLING_SUFFIXES = (".jpg", ".jpeg", ".png")  # Label Studio's converter skips other images
_OUTPUT_DIRECTORY_HINT = "pass a different directory to --out"


class ResultsWriter:
    def __init__(
        self, output_directory: Path, labels: bool = False, crops: bool = False, force: bool = False
    ) -> None:
        self._output = OutputDirectory(output_directory, force=force)
        self._should_save_labels, self._should_save_crops = labels, crops
        self._path_allocator = OutputPathAllocator(self._output, labels, crops)
        self._input_paths: set[Path] = set()
        self._kept_paths: list[Path] = []  # existing files that differ from this run's results
        self._saved_crops: dict[str, set[str]] = defaultdict(set)  # their names, by source

    def check_inputs(self, items: list[Any]) -> None:
        output_directory, resolve_path = self._output.directory.resolve(), cache(Path.resolve)
        load_manifest = cache(read_manifest)
        for item in items:
            path = item.address if isinstance(item, Video) else item
            if not isinstance(path, Path):
                continue
            input_directory = resolve_path(path.parent)
            if input_directory == output_directory or input_directory.is_relative_to(
                output_directory / "crops"
            ):
                raise DarknetError(
                    self._output.directory,
                    "the output directory contains the input files",
                    _OUTPUT_DIRECTORY_HINT,
                )
            if self._should_save_labels and is_output_file(path, load_manifest, path.parent):
                message = "cannot label an output file of `detect`"
                raise DarknetError(path, message, "pass the original image")
            self._input_paths.add(resolve_path(path))

    def write_class_names(self, names: Names) -> None:
        """Write the class lists that the output directory lacks.

        Raise DarknetError if an existing list does not start with `names`, since one class id
        would then have two meanings. The user may have appended classes.
        """
        output_directory = self._output.directory
        if not self._should_save_labels:
            return
        with self._output.lock_manifest():  # another process may write the list of another model
            names_paths = [output_directory / name for name in (*_CLASSES_FILES, "data.yaml")]
            names_paths += list_files(output_directory, ".names")
            names_paths = [path for path in names_paths if path.is_file()]
            for path in names_paths:
                if read_names(path, len(names))[: len(names)] != names:
                    raise DarknetError(
                        path, "the class names differ from the model's", _OUTPUT_DIRECTORY_HINT
                    )
            all_names = max(
                (read_names(path, len(names)) for path in names_paths), key=len, default=names
            )
            missing_files = [
                name for name in _CLASSES_FILES if not (output_directory / name).exists()
            ]
            writer = partial(write_names, names=all_names)
            self._output.write_files(dict.fromkeys(missing_files, writer), is_data=True)

    def save_results(self, results: Iterable[Detections], threads: int) -> Generator[Detections]:
        """Save each of `results`, and yield it."""
        assignments = map(self._path_allocator.assign_paths, results)
        writers: dict[OutputPaths, VideoWriter | None] = {}
        # Video files are processed sequentially, and live streams concurrently.
        with ExitStack() as stream_stack, ExitStack() as file_stack:
            for detections, paths, image in map_ordered(
                lambda assignment: self._save_result(*assignment), assignments, threads
            ):
                if detections.time is not None:
                    if paths not in writers:
                        file_stack.close()
                        exit_stack = file_stack if paths.is_file else stream_stack
                        writers[paths] = exit_stack.enter_context(
                            self._open_video_writer(detections, paths)
                        )
                    if writer := writers[paths]:
                        writer.write_frame(image, detections.time)
                yield detections
        self._delete_stale_crops()
        if self._kept_paths:
            first_path, *other_paths = map(str, sorted(self._kept_paths))
            message = "not overwritten, because the file may have your changes"
            hint = "add --force to replace such files with the new results"
            log.warning("%s", Problem(first_path, message, hint, repeats=tuple(other_paths)))

    @contextmanager
    def _open_video_writer(
        self, detections: Detections, paths: OutputPaths
    ) -> Iterator[VideoWriter | None]:
        """Yield the writer of the annotated video, or None if an existing file must be kept."""
        from darknet_py.media.video_reader import VideoInfo, read_video_info
        from darknet_py.media.video_writer import open_video_writer

        name = paths.annotated_name
        path, entry = self._output.directory / name, self._output.entries.get(name)
        is_unfinished = entry is not None and not (
            entry.sha256 or entry.previous_sha256
        )  # after SIGKILL
        if not self._can_replace(path, is_unfinished or self._output.is_unmodified_output(path)):
            yield None
            return
        info = read_video_info(Video(Path(detections.source))) if paths.is_file else VideoInfo()
        self._output.record_file(name, None, **paths.manifest_fields)
        is_written = not path.exists()  # a new file keeps its frames, even after an exception
        try:
            with open_video_writer(path, info, is_live=not paths.is_file) as writer:
                yield writer
            is_written = True
        finally:
            if is_written and paths.is_file and path.is_file():
                self._output.record_file(name, path, **paths.manifest_fields)

    def _save_result(
        self, detections: Detections, paths: OutputPaths, stem: str
    ) -> tuple[Detections, OutputPaths, np.ndarray]:
        image = detections.draw()
        if detections.frame is None:
            content = encode_image(image, paths.suffix.lower())
            self._write_outputs(paths, {paths.annotated_name: content})
        if self._should_save_labels:
            self._save_labelled_image(detections, paths, stem)
        if self._should_save_crops:
            self._save_crops(detections, paths, stem)
        return detections, paths, image

    def _save_labelled_image(self, detections: Detections, paths: OutputPaths, stem: str) -> None:
        contents = {f"labels/{stem}.txt": "".join(format_label_rows(detections)).encode()}
        if not self._path_allocator.has_image(stem):
            suffix, content = _encode_clean_image(detections, paths)
            contents = {f"images/{stem}{suffix}": content} | contents
        self._write_outputs(paths, contents, is_data=True)

    def _save_crops(self, detections: Detections, paths: OutputPaths, stem: str) -> None:
        image, contents = detections.get_image(), {}
        directory_names = create_file_names(tuple(detections.names))
        for index, (x1, y1, x2, y2) in enumerate(detections.xyxy.round().astype(int)):
            if x2 > x1 and y2 > y1:
                name = f"crops/{directory_names[detections.class_name[index]]}/{stem}_{index}.jpg"
                contents[name] = encode_image(image[y1:y2, x1:x2], ".jpg")
        self._write_outputs(paths, contents)
        self._saved_crops[paths.source].update(contents)

    def _delete_stale_crops(self) -> None:
        """Delete the unmodified crops that an earlier run saved for the sources of this one."""
        for name, entry in self._output.entries.items():
            is_stale = (
                entry.source in self._saved_crops and name not in self._saved_crops[entry.source]
            )
            path = self._output.directory / name
            if is_stale and name.startswith("crops/") and self._output.is_unmodified_output(path):
                path.unlink()

    def _write_outputs(
        self, paths: OutputPaths, contents: dict[str, bytes], is_data: bool = False
    ) -> None:
        """Write the files in `contents` together, apart from those that must be kept."""
        writers = {}
        for name, content in contents.items():
            path = self._output.directory / name
            if path.is_file() and path.read_bytes() == content:
                continue
            if self._can_replace(path, not is_data and self._output.is_unmodified_output(path)):
                writers[name] = partial(Path.write_bytes, data=content)
        self._output.write_files(writers, is_data=is_data, **paths.manifest_fields)

    def _can_replace(self, path: Path, is_reproducible: bool) -> bool:
        if is_replaceable(path):
            return True
        if path.resolve() not in self._input_paths and (is_reproducible or self._output.force):
            return True
        self._kept_paths.append(path)
        return False


def _encode_clean_image(detections: Detections, paths: OutputPaths) -> tuple[str, bytes]:
    """Return the suffix and the content of the image for the data set."""
    if detections.frame is not None:
        data, video_id = encode_image(detections.get_image(), ".jpg"), paths.source.split()[-1][:16]
        return ".jpg", add_frame_comment(data, video_id, detections.frame)
    path = Path(detections.source)
    if path.suffix.lower() in _LABELLING_SUFFIXES:
        return path.suffix.lower(), path.read_bytes()
    return ".png", encode_image(detections.get_image(), ".png")


def format_label_rows(detections: Detections, decimals: int = 6) -> Iterable[str]:
    """Yield one YOLO txt row per unique box, with its highest-scoring class."""
    detections = detections.keep_best_class()
    boxes = detections.xyxy / ((detections.width, detections.height) * 2)
    for class_id, centre, size in zip(
        detections.class_id, get_centres(boxes), get_sizes(boxes), strict=True
    ):
        if size.all():
            yield (
                f"{class_id} "
                + " ".join(f"{value:.{decimals}f}" for value in (*centre, *size))
                + "\n"
            )
