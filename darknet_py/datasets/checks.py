"""Validation of a split's images and boxes, shared by all label formats and all commands."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import batched
from pathlib import Path

import numpy as np

from darknet_py.base.errors import DarknetError, Problem, group_problems
from darknet_py.base.files import prefetch_files
from darknet_py.base.parallel import get_core_count, map_ordered
from darknet_py.datasets.formats.annotation import Annotation, Box
from darknet_py.datasets.layout.conventions import is_background_directory
from darknet_py.datasets.layout.format_merging import are_same_labels, suggest_formats
from darknet_py.datasets.layout.schema import Entry, Layout, read_annotation
from darknet_py.datasets.samples import BoxType, Sample, Split, has_objects
from darknet_py.media.headers import ImageHeader, create_multipage_problem
from darknet_py.media.images import inspect_image
from darknet_py.models.names import Names, find_name, normalize_class_name
from darknet_py.network import limits
from darknet_py.network.graph import Graph
from darknet_py.yolo.boxes import get_sizes

CHUNK_SIZE = 256  # images per task of a thread
LARGE_IMAGE_BYTES = 20_000
MIN_OBJECT_SIZE, MAX_SMALL_FRACTION = 4, 0.25  # the longer side in input pixels; of the boxes
MAX_MEASURED_IMAGES = 2000
CLIP_TOLERANCE = 0.02  # the fraction of an image's side that a box may exceed without a warning


class NoBoxesProblem(Problem):
    """A split has only background images. It can be evaluated, but not trained or validated on."""


def check_split(layout: Layout, name: str, decode: bool) -> Split:
    """Validate the images and labels of a split. `decode` also detects corrupt pixel data."""
    listing = layout.load_listing(name)
    split = Split(layout.source, problems=list(listing.problems))
    chunks = batched(listing.entries, CHUNK_SIZE, strict=False)
    thread_count = get_core_count() if decode and _has_large_images(listing.entries) else 0
    for chunk in map_ordered(partial(_check_entries, layout, decode), chunks, thread_count):
        split.samples.extend(chunk.samples)
        split.problems.extend(chunk.problems)
        split.polygon_counts.update(chunk.polygon_counts)
    return replace(
        split,
        problems=group_problems([*split.problems, *_find_split_problems(layout, name, split)]),
    )


def _has_large_images(entries: list[Entry]) -> bool:
    """Return whether decoding takes longer than the Python code, which the GIL serializes."""
    paths = [entry.image_path for entry in entries[:: len(entries) // 16 + 1]]
    return sum(path.stat().st_size for path in paths if path.is_file()) > LARGE_IMAGE_BYTES * len(
        paths
    )


def _check_entries(layout: Layout, decode: bool, entries: Sequence[Entry]) -> Split:
    prefetch_files(
        path for entry in entries for path in (entry.image_path, entry.label_file) if path
    )
    chunk = Split(layout.source)
    for entry in entries:
        try:
            header = inspect_image(entry.image_path, decode)
        except DarknetError as error:
            chunk.problems.append(
                replace(error.problem, message=f"{error.problem.message}; skipped", fatal=False)
            )
            continue
        annotation = read_annotation(entry, layout.format)
        chunk.problems.extend(
            annotation.problems + _find_image_problems(entry.image_path, header, annotation)
        )
        chunk.polygon_counts.update(annotation.ambiguous_polygon_flags)
        boxes = _read_pixel_boxes(entry, annotation, header.size, layout.names, chunk.problems)
        if boxes is not None:
            chunk.samples.append(make_sample(entry.image_path, header.size, boxes, annotation))
            chunk.problems.extend(_find_disagreements(entry, boxes, header.size, layout))
    return chunk


def _read_pixel_boxes(
    entry: Entry,
    annotation: Annotation,
    size: tuple[int, int],
    names: Names | None,
    problems: list[Problem],
) -> list[Box] | None:
    """Return the valid boxes with ids in `names`, or None if the labels are for another shape."""
    if (scale := _compute_pixel_scale(entry, size, annotation, problems)) is None:
        return None
    boxes = _assign_class_ids(annotation, entry.names, names, problems)
    return _filter_valid_boxes(boxes, scale, size, annotation.origin, problems)


def _find_disagreements(
    entry: Entry, boxes: list[Box], size: tuple[int, int], layout: Layout
) -> Iterator[Problem]:
    """Yield an error for each other format in which the image has other boxes than `boxes`."""
    for other_entry, other_layout in entry.alternatives:
        annotation = read_annotation(other_entry, other_layout.format)
        other_boxes = _read_pixel_boxes(other_entry, annotation, size, other_layout.names, [])
        if not are_same_labels(boxes, layout.names, other_boxes or [], other_layout.names, size):
            message = (
                f"{entry.label_file} and {other_entry.label_file} label this image differently"
            )
            hint = suggest_formats(layout, other_layout)
            yield Problem(str(entry.image_path), message, hint, True, hint)


def _find_image_problems(
    image_path: Path, header: ImageHeader, annotation: Annotation
) -> list[Problem]:
    problems = []
    if header.page_count > 1:
        problems.append(create_multipage_problem(image_path, header))
    width, height = header.size
    # The size in the annotation shows whether it was made for the transposed image.
    is_verifiable = min(annotation.size) > 0 and header.transform.transpose and width != height
    if any(header.transform) and annotation.boxes and not is_verifiable:
        message = "its EXIF data rotates or flips it; the labels are assumed to match the result"
        hint = "some labelling tools ignore EXIF; `check --out DIR` draws the boxes for inspection"
        problems.append(Problem(str(image_path), message, hint))
    return problems


def _compute_pixel_scale(
    entry: Entry, size: tuple[int, int], annotation: Annotation, problems: list[Problem]
) -> tuple[float, float] | None:
    """Return the x and y factors from label units to pixels, or None if aspect ratios differ."""
    declared_size, location = annotation.size, annotation.location or str(entry.label_file)
    if annotation.is_normalized:
        return size
    if declared_size == size or not min(declared_size) > 0:
        return 1, 1
    message = (
        f"it declares the size {declared_size[0]:g}x{declared_size[1]:g}, "
        f"but {entry.image_path.name} is {size[0]}x{size[1]}"
    )
    scale = size[0] / declared_size[0]
    if abs(declared_size[1] * scale - size[1]) <= max(1, scale):
        problems.append(
            Problem(location, f"{message}; the boxes were scaled to it", group_key="scaled")
        )
        return scale, scale
    hint = "correct the size, or label the image again"
    if declared_size == (size[1], size[0]):
        hint = "images are rotated by their EXIF orientation, but these labels were made without it"
    problems.append(Problem(location, f"{message}; skipped", hint, group_key=hint))
    return None


def _assign_class_ids(
    annotation: Annotation,
    annotation_names: Names | None,
    dataset_names: Names | None,
    problems: list[Problem],
) -> list[Box]:
    """Return the boxes with ids in `dataset_names`. The file's ids index `annotation_names`."""
    boxes = []
    for box in annotation.boxes:
        label, location = box.label, f"{annotation.origin}{box.line}"
        if isinstance(label, int):
            class_count = len(annotation_names or dataset_names or ()) or limits.MAX_CLASSES
            if not 0 <= label < class_count:
                problems.append(
                    create_class_range_problem(location, label, class_count, "its class list")
                )
                continue
            label = (
                annotation_names[label]
                if annotation_names and annotation_names != dataset_names
                else label
            )
        class_id = find_name(label, dataset_names or ()) if isinstance(label, str) else label
        if class_id is None:
            message = f"the class {label} is not in the data set's list of names"
            problems.append(
                Problem(
                    location,
                    message,
                    "add it to that list, or correct it with --rename OLD=NEW",
                    fatal=True,
                )
            )
        else:
            boxes.append(box if class_id == box.label else box._replace(label=class_id))
    return boxes


def _filter_valid_boxes(
    boxes: list[Box],
    scale: tuple[float, float],
    size: tuple[int, int],
    origin: str,
    problems: list[Problem],
) -> list[Box]:
    """Return the valid boxes, multiplied by `scale` and clipped to the image's `size` in pixels."""
    (width, height), (scale_x, scale_y) = size, scale
    valid_boxes: dict[tuple, Box] = {}
    for line, label, (x1, y1, x2, y2), box_type, area in boxes:
        x1, y1, x2, y2 = x1 * scale_x, y1 * scale_y, x2 * scale_x, y2 * scale_y
        left, top, right, bottom = corners = max(x1, 0), max(y1, 0), min(x2, width), min(y2, height)
        if not math.isfinite(x1 + y1 + x2 + y2) or x2 < x1 or y2 < y1:
            problems.append(
                Problem(
                    f"{origin}{line}",
                    "the box's width or height is negative or not finite",
                    fatal=True,
                )
            )
        elif x1 == x2 or y1 == y2:
            problems.append(Problem(f"{origin}{line}", "the box has no area; skipped"))
        elif left >= right or top >= bottom:
            problems.append(
                Problem(
                    f"{origin}{line}",
                    f"the box is outside the {width}x{height} image",
                    fatal=True,
                    group_key="outside",
                )
            )
        elif (label, corners) in valid_boxes:
            problems.append(Problem(f"{origin}{line}", "the same box is listed twice; skipped"))
        else:
            if (
                max(-x1, x2 - width) > 1 + CLIP_TOLERANCE * width
                or max(-y1, y2 - height) > 1 + CLIP_TOLERANCE * height
            ):
                problems.append(
                    Problem(f"{origin}{line}", "the box exceeds the image bounds; clipped")
                )
            valid_boxes[label, corners] = Box(
                line, label, corners, box_type, area and area * scale_x * scale_y
            )
    return list(valid_boxes.values())


def make_sample(
    image_path: Path, size: tuple[int, int], boxes: list[Box], annotation: Annotation
) -> Sample:
    areas = [
        box.area or (box.corners[2] - box.corners[0]) * (box.corners[3] - box.corners[1])
        for box in boxes
    ]
    return Sample(
        image_path,
        *size,
        boxes=np.array([box.corners for box in boxes], float).reshape(-1, 4),
        class_id=np.array([box.label for box in boxes], np.int64),
        box_type=np.array([box.type for box in boxes], np.int8),
        area=np.array(areas, float),
        lines=np.array([box.line for box in boxes], np.int64),
        origin=annotation.origin,
        id=annotation.id,
    )


def _find_split_problems(layout: Layout, name: str, split: Split) -> Iterator[Problem]:
    """Yield the split-level problems. A test split often has no labels, so that is not fatal."""
    source, samples, is_fatal = str(layout.source), split.samples, name != "test"
    prefix = "it has" if name == "all" else f"its {name} split has"
    has_fatal_problem = any(problem.fatal for problem in split.problems)
    if not samples:
        if not has_fatal_problem:
            suffix = f"; the first problem: {split.problems[0]}" if split.problems else ""
            yield Problem(source, f"{prefix} no usable images{suffix}", fatal=is_fatal)
        return
    unlabelled_paths = [str(sample.image) for sample in samples if not sample.origin]
    if all(is_background_directory(sample.image.parent) for sample in samples):
        unlabelled_paths = []  # the directory's name states that they have no objects
    if len(unlabelled_paths) == len(samples):
        hint = "put NAME.txt in each image's directory, or in a `labels` directory next to `images`"
        hint += "; or pass the labels as DATA, and the images with --images"
        yield Problem(source, f"{prefix} no label files", hint, is_fatal)
        return
    if unlabelled_paths:
        message, hint = (
            "the image has no label file, and counts as background",
            "add an empty label file if this is intended",
        )
        yield Problem(unlabelled_paths[0], message, hint, repeats=tuple(unlabelled_paths[1:]))
    if not has_objects(samples) and not has_fatal_problem:
        yield NoBoxesProblem(
            source, f"{prefix} no boxes", "are these the correct label files?", is_fatal
        )
    if max(sample.boxes.max(initial=0) for sample in samples) <= 1.5 and has_objects(samples):
        message = "expected box coordinates in pixels for this format, got fractions"
        yield Problem(source, message, "multiply them by the image size", fatal=True)
    if split.polygon_counts[True] and not split.polygon_counts[False]:
        message = (
            f"{prefix} long rows that are read as polygons, but could all be boxes with key points"
        )
        yield Problem(source, message, "if they are, add kpt_shape to a data.yaml")
    if layout.class_count and not layout.names:
        yield from find_class_range_problems(samples, layout.class_count, "the data set")
    for sample in samples:
        for line in sample.lines[sample.box_type != BoxType.OBJECT].tolist():
            message = "a crowd or a difficult box: it is ignored in training and evaluation"
            yield Problem(f"{sample.origin}{line}", message)


def find_name_problems(source: Path, names: Names | None) -> Iterator[Problem]:
    first_ids: dict[str, int] = {}
    for class_id, name in enumerate(names or ()):
        first_id = first_ids.setdefault(
            normalize_class_name(name) if len(name) > 1 else name, class_id
        )
        if first_id != class_id and names:
            message = (
                f"the name {name} is repeated: classes {first_id} and {class_id} stay separate"
            )
            if names[first_id] != name:
                message = f"{names[first_id]} and {name} are two classes"
            yield Problem(str(source), message, "to merge two classes, add --rename OLD=NEW")


def find_small_box_problems(split: Split, graph: Graph) -> Iterator[Problem]:
    """Yield a warning if many objects are too small to be detected at the input size of `graph`."""
    sizes = [np.empty(0)]
    for sample in split.samples[:: len(split.samples) // MAX_MEASURED_IMAGES + 1]:
        scale = np.divide(graph.input.size, (sample.width, sample.height))
        boxes = sample.boxes[sample.box_type == BoxType.OBJECT]
        sizes.append((get_sizes(boxes) * (scale.min() if graph.letter_box else scale)).max(1))
    all_sizes = np.concatenate(sizes)
    small_sizes = all_sizes[all_sizes < MIN_OBJECT_SIZE]
    if graph.heads and len(small_sizes) > MAX_SMALL_FRACTION * len(all_sizes):
        message = (
            f"{len(small_sizes) / len(all_sizes):.0%} of the boxes are too small to detect: about "
            f"{np.median(small_sizes):.0f} pixels at the input size {graph.input.w}x{graph.input.h}"
        )
        hint = "raise --size, or train on crops of the images and detect with --tile"
        yield Problem(str(split.source), message, hint)


def create_class_range_problem(
    location: str, class_id: int, class_count: int, subject: str
) -> Problem:
    """Return a fatal problem. `subject`, such as "the model", is what has `class_count` classes."""
    hint = f"ids count from 0, so the maximum is {class_count - 1}"
    return Problem(
        location, f"class {class_id}, but {subject} has {class_count} classes", hint, True, subject
    )


def find_class_range_problems(
    samples: list[Sample], class_count: int, subject: str
) -> Iterator[Problem]:
    for sample in samples:
        for line, class_id in zip(sample.lines.tolist(), sample.class_id.tolist(), strict=True):
            if class_id >= class_count:
                yield create_class_range_problem(
                    f"{sample.origin}{line}", class_id, class_count, subject
                )
