"""`detector test`, `detector demo` and `classifier predict`."""

import json
import re
import sys
import time
from argparse import Namespace
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import cache, partial
from itertools import count
from pathlib import Path

import numpy as np

from darknet_py.base.atomic_write import generate_numbered_paths, write_atomically, write_text
from darknet_py.base.errors import (
    DarknetError,
    ErrorCounter,
    OnError,
    handle_errors,
    log,
    log_as_warning,
    report_problems,
)
from darknet_py.base.files import read_text_prefix
from darknet_py.base.overwrite_policy import (
    check_replaceable,
    is_replaceable,
    reject_input_overwrite,
)
from darknet_py.compat import formats
from darknet_py.compat.arguments import (
    can_show_window,
    get_device,
    open_detector,
    read_data_integer,
    read_data_names,
)
from darknet_py.datasets.formats.yolo import YOLO
from darknet_py.datasets.layout.index import FileIndex
from darknet_py.datasets.layout.label_matcher import match_labels
from darknet_py.inference.classifier import Classifier
from darknet_py.inference.detections import Detections
from darknet_py.inference.results_writer import format_label_rows
from darknet_py.media.drawing import show_image
from darknet_py.media.sources import Video, expand_sources, list_frame_paths

PREDICTIONS_PATH = Path("predictions.jpg")


def run_test(args: Namespace) -> int:
    detector, has_window, error_counter = open_detector(args), can_show_window(args), ErrorCounter()
    find_label_paths = cache(partial(_find_label_paths, FileIndex()))
    can_save_predictions = _can_overwrite(
        PREDICTIONS_PATH, peek_stdin_paths() if not args.input else []
    )
    with _open_json_writer(args.out, args.force) as write_frame:
        for image_path, all_detections in generate_predictions(
            partial(detector, conf=args.thresh), args.input, error_counter
        ):
            detections = _remove_hidden_classes(all_detections)
            write_frame(detections, image_path)
            for line in formats.format_detection_lines(detections, args.ext_output):
                print(line, flush=True)
            can_save_predictions = can_save_predictions and _can_overwrite(
                PREDICTIONS_PATH, [image_path]
            )
            if can_save_predictions:
                detections.save(PREDICTIONS_PATH)
            if args.save_labels:
                _save_labels(
                    all_detections, find_label_paths(Path(image_path).parent).get(Path(image_path))
                )
            if has_window:
                show_image(detections.draw(), wait=True)
    return error_counter.exit_status


def _remove_hidden_classes(detections: Detections) -> Detections:
    """Omit the classes whose line in the names file starts with `dont_show`, as Darknet does."""
    return detections[~np.strings.startswith(detections.class_name.astype(str), "dont_show")]


@contextmanager
def _open_json_writer(out: str | None, force: bool) -> Iterator[Callable[[Detections, str], None]]:
    """Yield a function that appends a frame to a JSON array in the file `out`.

    On KeyboardInterrupt the array is closed and the file is kept.
    """
    if out is None:
        yield lambda detections, filename: None
        return
    check_replaceable(Path(out), _is_json_array, force=force)
    frame_ids, pending_interrupt = count(1), None
    with write_atomically(out) as temporary_path, temporary_path.open("w") as file:

        def write_frame(detections: Detections, filename: str) -> None:
            reject_input_overwrite(Path(out), [filename])
            frame = formats.create_json_frame(detections, frame_id := next(frame_ids), filename)
            file.write(("\n" if frame_id == 1 else ",\n") + json.dumps(frame, indent=1))

        file.write("[")
        try:
            yield write_frame
        except KeyboardInterrupt as interrupt:
            pending_interrupt = interrupt
        file.write("\n]\n")
    if pending_interrupt:
        raise pending_interrupt


def _is_json_array(path: Path) -> bool:
    """Return whether `path` has the format of Darknet's -out, which scripts expect to overwrite."""
    return re.match(r'\s*\[\s*(\{\s*"frame_id"|\]|$)', read_text_prefix(path, 200)) is not None


def _can_overwrite(output_path: Path, input_paths: Iterable[str]) -> bool:
    with handle_errors(log_as_warning):
        reject_input_overwrite(output_path, input_paths)
        return True
    return False


def _find_label_paths(file_index: FileIndex, directory: Path) -> dict[Path, Path]:
    return match_labels(file_index, [directory], [], YOLO).labels


def _save_labels(detections: Detections, existing_path: Path | None) -> None:
    """Write a label file where Darknet looks for it. Keep existing labels, which may be manual."""
    image_path = Path(detections.source)
    label_directory = (
        image_path.parent.with_name("labels")
        if image_path.parent.name == "JPEGImages"
        else image_path.parent
    )
    label_path = existing_path or label_directory / f"{image_path.stem}.txt"
    if not is_replaceable(label_path):
        log.warning("%s: the label file already exists, and was not overwritten", label_path)
    else:
        write_text(label_path, "".join(format_label_rows(detections, decimals=4)), durable=False)


def run_demo(args: Namespace) -> int:
    from darknet_py.media.video_reader import read_video_info
    from darknet_py.media.video_writer import open_video_writer

    has_frames = args.input and list_frame_paths(Path(args.input))
    source = Video(Path(args.input)) if has_frames else next(expand_sources(args.input or args.c))
    if not isinstance(source, Video):
        raise DarknetError(source, "not a video", "use `detector test` for images")
    detector, stream_errors = open_detector(args), list[DarknetError]()
    has_window, fps_meter = can_show_window(args), formats.FpsMeter()
    with ExitStack() as stack:
        write_frame, writer = (
            stack.enter_context(_open_json_writer(args.json_file_output, args.force)),
            None,
        )
        if args.out_filename:
            output_path = _choose_video_output_path(args.out_filename, source, args.force)
            writer = stack.enter_context(
                open_video_writer(output_path, read_video_info(source), source.is_live)
            )
        stream = detector.stream(
            source, args.thresh, on_error=stream_errors.append, verify_tls=not args.insecure
        )
        for detections in map(_remove_hidden_classes, stack.enter_context(closing(stream))):
            write_frame(detections, "")
            if not args.benchmark:
                print(
                    "\nObjects:\n",
                    *formats.format_detection_lines(detections, args.ext_output),
                    sep="\n",
                )
            print(fps_meter.record_frame())
            if writer or has_window:
                annotated_frame = detections.draw()
                if writer:
                    writer.write_frame(annotated_frame, detections.time or 0.0)
                if has_window:
                    show_image(annotated_frame, wait=False)
    report_problems(error.problem for error in stream_errors)
    return 0


def _choose_video_output_path(path: Path, source: Video, force: bool) -> Path:
    """Return the output path for the annotated video of `source`.

    An earlier result is overwritten, as scripts expect. A live source cannot be recorded again,
    so it gets a numbered path if `path` exists.
    """
    from darknet_py.media.video_writer import is_annotated_copy

    if source.is_live and path.is_file():
        path = next(
            numbered_path
            for numbered_path in generate_numbered_paths(path, keep_suffix=True)
            if not numbered_path.exists()
        )
        log.warning("the previous recording is kept; the new one is saved as %s", path)
    check_replaceable(path, is_annotated_copy, [None if source.is_live else source.address], force)
    return path


def run_predict(args: Namespace) -> int:
    names, device = read_data_names(args.data), get_device(args)
    classifier = Classifier(args.cfg, args.weights, names=names, device=device, precision="fp32")
    top_count, error_counter = args.t or read_data_integer(args.data, "top", 1), ErrorCounter()
    for _, top_classes in generate_predictions(
        lambda image_path: classifier(image_path, top_count), args.input, error_counter
    ):
        print(
            *(f"{prediction.name}: {prediction.confidence:f}" for prediction in top_classes),
            sep="\n",
            flush=True,
        )
    return error_counter.exit_status


def generate_predictions[R](
    predict: Callable[[str], R], input_path: str | None, on_error: OnError
) -> Iterator[tuple[str, R]]:
    """Yield (path, result) for `input_path`, or else for each path on stdin. Print the time."""
    for image_path in [input_path] if input_path else prompt_for_paths():
        with handle_errors(on_error):
            start_time = time.perf_counter()
            result = predict(image_path)
            print(
                f"{image_path}: Predicted in "
                f"{1000 * (time.perf_counter() - start_time):f} milli-seconds."
            )
            yield image_path, result


def prompt_for_paths() -> Iterator[str]:
    while True:
        print("Enter Image Path: ", end="", flush=True)
        if not (line := sys.stdin.readline()):
            print()
            return
        if image_path := _strip_quotes(line):
            yield image_path


def peek_stdin_paths() -> list[str]:
    """Return the unread paths if stdin is a file, so that none is overwritten before it is read."""
    if not sys.stdin.seekable() or sys.stdin.isatty():
        return []
    offset, lines = sys.stdin.tell(), sys.stdin.readlines()
    sys.stdin.seek(offset)
    return [_strip_quotes(line) for line in lines]


def _strip_quotes(line: str) -> str:
    return line.strip().strip('"\ufeff')
