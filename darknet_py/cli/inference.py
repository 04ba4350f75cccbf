"""The `detect` and `classify` commands."""

import math
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Generator
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Any

from darknet_py.base.errors import DarknetError, ErrorCounter, handle_errors, log
from darknet_py.base.terminal import create_progress_bar, parse_positive_integer
from darknet_py.cli import options
from darknet_py.yolo import CONF

if TYPE_CHECKING:
    from darknet_py.inference.detections import Detections


def add_detect_arguments(parser: ArgumentParser) -> None:
    options.add_model_arguments(parser)
    sources_help = "images, videos, directories, globs, .txt lists, a camera index or a stream URL"
    parser.add_argument("sources", metavar="SOURCE", nargs="+", help=sources_help)
    options.add_threshold_options(parser, CONF)
    options.add_classes_option(parser)
    agnostic_help = "class-agnostic NMS: one box per object, with its highest-scoring class"
    parser.add_argument("--agnostic", action="store_true", help=agnostic_help)
    parser.add_argument("--track", action="store_true", help="track and count objects in video")
    parser.add_argument(
        "--every",
        type=parse_positive_integer,
        default=1,
        metavar="N",
        help="process every Nth frame",
    )
    parser.add_argument(
        "--insecure", action="store_true", help="accept a camera's self-signed TLS certificate"
    )
    parser.add_argument("--out", metavar="DIR", type=Path, help="directory for annotated copies")
    parser.add_argument(
        "--labels", action="store_true", help="save a data set in DIR/images and DIR/labels"
    )
    parser.add_argument("--crops", action="store_true", help="save each object in DIR/crops")
    options.add_force_option(parser)
    parser.add_argument("--show", action="store_true", help="show the results in a window")
    options.add_json_option(parser)
    parser.add_argument("--csv", action="store_true", help="print a CSV row for each detection")
    options.add_engine_options(parser)


def run_detect(args: Namespace) -> int:
    from darknet_py.base.parallel import get_core_count
    from darknet_py.inference.detector import Detector
    from darknet_py.inference.results_writer import ResultsWriter
    from darknet_py.media.drawing import require_display
    from darknet_py.media.sources import Video, expand_sources

    if (args.labels or args.crops) and not args.out:
        raise DarknetError(
            "--labels and --crops", "an output directory is required", "add --out DIR"
        )
    if args.json and args.csv:
        raise DarknetError("--csv", "cannot be combined with --json", "remove one of them")
    results_writer = (
        ResultsWriter(args.out, args.labels, args.crops, args.force) if args.out else None
    )
    if args.show:
        require_display()
    if len(args.sources) > 1 and Path(args.sources[0]).suffix.lower() == ".weights":
        if args.weights:
            message = f"expected one weights file, got {args.sources[0]} and {args.weights}"
            raise DarknetError("--weights", message, "remove one of them")
        args.weights = args.sources.pop(0)  # Darknet's order: CFG WEIGHTS IMAGE
    error_counter = ErrorCounter()
    sources = list(expand_sources(args.sources, error_counter))
    if not sources:  # return before loading the model
        return error_counter.exit_status
    if results_writer:
        results_writer.check_inputs(sources)
    detector = Detector(options.open_model_from_args(args), **options.get_engine_options(args))
    stream = detector.stream(
        sources,
        CONF if args.conf is None else args.conf,
        args.iou,
        classes=args.classes or None,
        agnostic=args.agnostic,
        tile=args.tile,
        tile_overlap=args.tile_overlap,
        every=args.every,
        track=args.track,
        keep_images=bool(results_writer or args.show),
        on_error=error_counter,
        verify_tls=not args.insecure,
    )
    total_count = _count_results(sources, args.every)
    with closing(stream):
        results = stream
        if results_writer:
            results_writer.write_class_names(detector.names)
            is_synchronous = total_count == 1 or any(
                isinstance(source, Video) and source.is_live for source in sources
            )
            results = results_writer.save_results(
                stream, threads=0 if is_synchronous else get_core_count()
            )
        if _report_results(results, total_count, args) and results_writer:
            log.info("saved in %s", args.out)
    return error_counter.exit_status


def _count_results(sources: list[Any], frame_stride: int) -> int | None:
    from darknet_py.media.sources import Video, select_frames

    videos = [source for source in sources if isinstance(source, Video)]
    if not videos:
        return len(select_frames(sources, frame_stride))
    from darknet_py.media.video_reader import read_video_info

    frame_counts = [read_video_info(video).frame_count or 0 for video in videos]
    sampled_count = sum(math.ceil(frame_count / frame_stride) for frame_count in frame_counts)
    return len(sources) - len(videos) + sampled_count if all(frame_counts) else None


def _report_results(
    results: Generator[Detections], total_count: int | None, args: Namespace
) -> int:
    """Print and show each result in order, and return the result count."""
    from darknet_py.inference.tracking import TrackCounter
    from darknet_py.media.drawing import show_image

    is_machine_readable = args.json or args.csv
    should_print_frames = is_machine_readable or not args.out
    result_count, track_counter = 0, TrackCounter()
    try:
        for detections in create_progress_bar(
            results, total=total_count, unit="image", is_printing_results=should_print_frames
        ):
            result_count += 1
            track_counter.add_detections(detections)
            if args.json:
                options.print_json(detections.to_dict())
            elif args.csv:
                print(detections.to_csv(header=result_count == 1), end="", flush=True)
            elif detections.frame is None or should_print_frames:
                print(detections, flush=True)
            if args.show:
                title = "darknet_py" if detections.frame is None else detections.source
                show_image(detections.draw(), wait=detections.frame is None, title=title)
    finally:  # a camera stream ends only with Ctrl-C
        results.close()
        if args.track and result_count:
            counts = ", ".join(
                f"{name} {count}" for name, count in track_counter.count_by_class().items()
            )
            print(
                f"tracked: {counts or 'nothing'}",
                file=sys.stderr if is_machine_readable else sys.stdout,
            )
    return result_count


def add_classify_arguments(parser: ArgumentParser) -> None:
    options.add_model_arguments(parser)
    parser.add_argument("sources", metavar="SOURCE", nargs="+", help="images, directories or globs")
    parser.add_argument(
        "--top", type=parse_positive_integer, default=5, help="number of classes to list (5)"
    )
    options.add_json_option(parser)
    options.add_engine_options(parser)


def run_classify(args: Namespace) -> int:
    from darknet_py.inference.classifier import Classifier
    from darknet_py.media.sources import expand_sources

    classifier = Classifier(options.open_model_from_args(args), **options.get_engine_options(args))
    error_counter = ErrorCounter()
    for source in expand_sources(args.sources, error_counter):
        with handle_errors(error_counter):
            if not isinstance(source, Path):
                raise DarknetError(source, "classify supports only images")
            top_classes = classifier(source, args.top)
            if args.json:
                options.print_json(
                    {
                        "source": str(source),
                        "classes": [prediction._asdict() for prediction in top_classes],
                    }
                )
            else:
                print(
                    source,
                    *(
                        f"  {prediction.confidence:6.1%}  {prediction.name}"
                        for prediction in top_classes
                    ),
                    sep="\n",
                )
    return error_counter.exit_status
