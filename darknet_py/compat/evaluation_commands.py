"""Darknet's modes that read an image list: `map`, `recall`, `valid` and `calc_anchors`."""

import re
import sys
from argparse import Namespace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from darknet_py.base.atomic_write import write_files, write_text
from darknet_py.base.errors import DarknetError, log, report_problems
from darknet_py.base.files import read_text_prefix
from darknet_py.base.overwrite_policy import check_replaceable, reject_input_overwrite
from darknet_py.compat import formats
from darknet_py.compat.arguments import (
    can_show_window,
    get_device,
    get_label_format,
    list_input_paths,
    open_data_file,
    open_detector,
    read_data_directory,
    read_data_integer,
)
from darknet_py.compat.formats import format_map_report
from darknet_py.datasets.anchors import fit_anchors, plot_anchors
from darknet_py.datasets.factory import open_dataset
from darknet_py.datasets.holdout import choose_split
from darknet_py.datasets.layout.descriptors import PathEntry, read_data_values
from darknet_py.datasets.layout.lists import read_list
from darknet_py.datasets.samples import Sample
from darknet_py.evaluation.coco_results import COCO_IDS, parse_image_id, write_coco_results
from darknet_py.evaluation.evaluator import evaluate
from darknet_py.inference.detector import Detector
from darknet_py.media.drawing import show_image
from darknet_py.media.images import read_image
from darknet_py.media.resizing import prepare_network_input
from darknet_py.models.names import create_file_names
from darknet_py.yolo.box_coder import make_head_grids
from darknet_py.yolo.boxes import compute_iou
from darknet_py.yolo.candidates import find_candidates
from darknet_py.yolo.fast_nms import apply_fast_nms

ANCHOR_PLOT_PATH = Path("cloud.png")


def run_map(args: Namespace) -> None:
    print_map_report(open_detector(args), args, args.points)


def print_map_report(detector: Detector, args: Namespace, points: int) -> float:
    """Print the report of `detector map`, and return its mean average precision."""
    result = evaluate(detector, args.data, conf=0.005, iou=0.45, format=get_label_format(args.data))
    lines, mean_ap = format_map_report(result, args.thresh, args.iou_thresh, points)
    print(*lines, sep="\n")
    return mean_ap


def run_recall(args: Namespace) -> None:
    """Print running totals after each image, to stderr as Darknet does."""
    detector, (_, split) = (
        open_detector(args),
        choose_split(open_dataset(args.data, format=get_label_format(args.data)), None),
    )
    report_problems(split.problems)
    proposal_count = object_count = recalled_count = 0
    iou_sum = 0.0
    for image_index, sample in enumerate(split.samples):
        image_proposal_count, best_ious = compute_coverage(
            detector, sample, conf=0.001, nms_threshold=0.4
        )
        proposal_count, object_count = (
            proposal_count + image_proposal_count,
            object_count + len(best_ious),
        )
        recalled_count, iou_sum = (
            recalled_count + int((best_ious > 0.5).sum()),
            iou_sum + best_ious.sum(),
        )
        rates = (
            f"IOU: {iou_sum / max(object_count, 1):.2%}\t"
            f"Recall:{recalled_count / max(object_count, 1):.2%}"
        )
        totals = (
            f"{image_index:5} {recalled_count:5} {object_count:5}\t"
            f"RPs/Img: {proposal_count / (image_index + 1):.2f}"
        )
        print(totals, rates, sep="\t", file=sys.stderr)


def run_valid(args: Namespace) -> None:
    """Write detections for a benchmark's evaluation server. The images need no labels."""
    values = read_data_values(args.data)
    results_format, location = values.get("eval", PathEntry("voc", ""))
    if results_format not in ("voc", "coco"):
        raise DarknetError(location, f"eval={results_format} is not supported", "use voc or coco")
    if "valid" not in values:
        raise DarknetError(
            args.data, "the `valid` key is missing", "add a line such as valid = valid.txt"
        )
    detector, (descriptor, path_finder) = open_detector(args), open_data_file(args.data)
    image_list = read_list(
        descriptor.resolve_entry(values["valid"], path_finder),
        path_finder,
        descriptor.base_directories,
    )
    report_problems(image_list.problems)
    image_paths = [entry.image_path for entry in image_list.entries]
    stream = detector.stream(image_paths, conf=0.001, iou=0.6)
    results_directory = read_data_directory(args.data, "results")
    if results_format == "coco":
        if len(detector.names) > len(COCO_IDS):
            message = f"COCO has ids for {len(COCO_IDS)} classes, and the model has more"
            raise DarknetError(location, message, "use eval=voc, or `eval --out`")
        detections_by_image = (
            (parse_image_id(Path(detections.source)), detections) for detections in stream
        )
        output_path = results_directory / f"{args.out or 'coco_results'}.json"
        check_replaceable(output_path, _is_results_file, list_input_paths(args), args.force)
        write_coco_results(output_path, detections_by_image, COCO_IDS)
    else:
        prefix = args.out or "comp4_det_test_"
        output_paths = {
            name: results_directory / f"{prefix}{file_name}.txt"
            for name, file_name in create_file_names(detector.names).items()
        }
        rows_by_path: dict[Path, list[str]] = {path: [] for path in output_paths.values()}
        for output_path in rows_by_path:
            check_replaceable(output_path, _is_results_file, list_input_paths(args), args.force)
        # Darknet's txt labels count pixels from 0, and VOC from 1. XML labels are read as they are.
        has_xml_labels = get_label_format(args.data, "voc") and not get_label_format(args.data)
        for detections in stream:
            for class_id, row in formats.format_voc_rows(detections, 0 if has_xml_labels else 1):
                rows_by_path[output_paths[detector.names[class_id]]].append(row)
        write_files(
            {path: partial(write_text, text="".join(rows)) for path, rows in rows_by_path.items()}
        )
    log.info("saved in %s", results_directory)


def _is_results_file(path: Path) -> bool:
    """Return whether `path` holds COCO or Pascal VOC results, which scripts expect to overwrite."""
    prefix = read_text_prefix(path, 2000)
    return re.match(r'\s*\[\s*(\]|\{[^}]*"score")|.+( [\d.]+){5}\r?\n', prefix) is not None


def run_calc_anchors(args: Namespace) -> None:
    if not args.width or not args.height:
        raise DarknetError(
            "calc_anchors", "the input size is missing", "add -width 416 -height 416"
        )
    # Darknet treats a width <= 32 as a [region] head's grid size, whose anchors need decimals.
    scale = 1 if args.width > 32 else 100
    fit = fit_anchors(
        args.data,
        args.num_of_clusters,
        (scale * args.width, scale * args.height),
        format=get_label_format(args.data),
    )
    anchor_format = "{:3g},{:3g}" if scale == 1 else "{:2.4f},{:2.4f}"
    text = ", ".join(anchor_format.format(*anchor) for anchor in fit.anchors / scale)
    reject_input_overwrite(Path("anchors.txt"), list_input_paths(args))
    write_text("anchors.txt", text)
    print(f" avg IoU = {100 * fit.mean_iou:.2f} %\n\nSaving anchors to the file: anchors.txt")
    print(f"anchors = {text}")
    if args.show:
        plot_anchors(fit, ANCHOR_PLOT_PATH)
        log.info("saved a plot of the boxes and the anchors in %s", ANCHOR_PLOT_PATH)
        if can_show_window(args):
            show_image(read_image(ANCHOR_PLOT_PATH), wait=True)


class Coverage(NamedTuple):
    proposal_count: int
    best_ious: np.ndarray  # per object, the maximum IoU with a proposal


def compute_coverage(
    detector: Detector, sample: Sample, conf: float, nms_threshold: float
) -> Coverage:
    """Return the proposal count of `sample`, and each object's best IoU with a proposal.

    A proposal is a box with objectness > `conf` that NMS by objectness keeps at `nms_threshold`.
    """
    graph = detector.graph
    pixels, resize = prepare_network_input(read_image(sample.image, graph.input.c), graph)
    maps = [raw_map[0] for raw_map in detector.engine(pixels[None])]
    candidates = find_candidates(maps, make_head_grids(graph), conf)
    kept_indices, _ = apply_fast_nms(candidates.boxes, candidates.objectness, conf, nms_threshold)
    boxes = resize.map_boxes_to_source(candidates.boxes[kept_indices]) / (resize.source * 2)
    return Coverage(
        len(kept_indices), compute_iou(sample.get_objects()[0][:, None], boxes).max(1, initial=0)
    )


def run_classifier_valid(args: Namespace) -> None:
    """Print only the last line of the running totals that Darknet prints after each image."""
    result = evaluate(args.cfg, args.data, weights=args.weights, device=get_device(args))
    top_count = min(read_data_integer(args.data, "top", 1), len(result.detections[0]))
    accuracy = result.compute_accuracy(top_count)
    print(f"{len(result.samples) - 1}: top 1: {result.top1:f}, top {top_count}: {accuracy:f}")
