"""Training data for `shrink`: data sets, or images and videos that the original model labels."""

import hashlib
import math
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from darknet_py.base.atomic_write import write_bytes, write_text
from darknet_py.base.errors import DarknetError, handle_errors, log, log_as_warning
from darknet_py.base.terminal import create_progress_bar
from darknet_py.datasets.dataset import Dataset
from darknet_py.datasets.factory import DataSources, list_sources, open_dataset, open_datasets
from darknet_py.datasets.holdout import (
    MIN_IMAGES_TO_SPLIT,
    assign_video_frame,
    select_holdout_hashes,
)
from darknet_py.datasets.layout.diagnostics import NoLabelsError
from darknet_py.datasets.options import DataOptions, restore_options
from darknet_py.datasets.split_manifest import hash_files
from darknet_py.inference.detections import Detections
from darknet_py.inference.detector import Detector
from darknet_py.inference.results_writer import format_label_rows
from darknet_py.media.images import IMAGE_SUFFIXES, encode_image, read_image
from darknet_py.media.sources import VIDEO_SUFFIXES, Frame, Video, expand_sources
from darknet_py.models.model import Model
from darknet_py.models.names import Names, write_names
from darknet_py.yolo.boxes import get_sizes

MAX_IMAGE_COUNT = 2000
SHIFT_FRACTION = 0.04  # of an image's width and height: about half a coarse grid cell

type Source = Path | Video


def open_labelled_or_unlabelled(
    model: Model, data: DataSources, options: DataOptions
) -> tuple[list[Dataset], list[Source]]:
    """Return the data sets in `data`, or if it has no labels, its images and videos."""
    items = list_sources(data)
    datasets = [
        _open_if_labelled(*restore_options(model.run, item, model.names, options)) for item in items
    ]
    labelled = [dataset for dataset in datasets if dataset]
    if len(labelled) == len(items):
        return open_datasets(model.graph, [*labelled]), []
    if labelled:
        message = f"this data set has labels, but {items[datasets.index(None)]} has none"
        raise DarknetError(
            labelled[0].source, message, "pass only data sets, or only images and videos"
        )
    sources = list(expand_sources(items))
    if not all(
        isinstance(source, Path) or (isinstance(source, Video) and not source.is_live)
        for source in sources
    ):
        hint = "save images or a video from the source, and pass those"
        raise DarknetError("shrink", "expected files, got a live source", hint)
    return [], sources


def _open_if_labelled(item: Any, names: Names | None, options: DataOptions) -> Dataset | None:
    if isinstance(item, Dataset):
        return open_dataset(item, **options)
    path = Path(str(item))
    if not path.exists() or path.suffix.lower() in IMAGE_SUFFIXES + VIDEO_SUFFIXES:
        return None
    try:
        return open_dataset(path, names, **options)
    except NoLabelsError as error:
        if options.keys() - {"rename"}:  # the user says that there are labels
            raise
        if error.problem.where != str(path):  # a file in an unsupported format
            log.warning("%s", replace(error.problem, hint=""))
        return None


def write_pseudo_labels(
    sources: list[Source],
    original: Detector,
    class_ids: list[int],
    names: Names,
    output_directory: Path,
) -> None:
    """Save up to MAX_IMAGE_COUNT images as a data set, labelled with `original`'s detections."""
    log.info("there are no labels, so the original model labels the images")
    image_counts, object_counts = {"train": 0, "valid": 0}, {"train": 0, "valid": 0}
    saved_digests = set[bytes]()
    for image, is_held_out in create_progress_bar(
        _sample_images(sources), unit="image", desc="labelling"
    ):
        split, image = "valid" if is_held_out else "train", _downscale_image(image, original.size)
        image_path = output_directory / split / f"{image_counts[split]:05}.jpg"
        jpeg_bytes = encode_image(image, ".jpg")
        if (digest := hashlib.sha256(jpeg_bytes).digest()) in saved_digests:  # e.g. a static scene
            continue
        saved_digests.add(digest)
        detections = _predict_labels(image, original, class_ids)
        write_bytes(image_path, jpeg_bytes, durable=False)
        write_text(
            image_path.with_suffix(".txt"), "".join(format_label_rows(detections)), durable=False
        )
        image_counts[split] += 1
        object_counts[split] += len(detections)
    if sum(image_counts.values()) < MIN_IMAGES_TO_SPLIT or not all(image_counts.values()):
        message = f"{sum(image_counts.values())} distinct images are too few for a validation split"
        raise DarknetError(
            "shrink", message, "pass a few hundred images that represent the model's input"
        )
    if not all(object_counts.values()):
        split_name = "validation" if object_counts["train"] else "training"
        hint = "pass more images in which it detects its classes"
        raise DarknetError(
            "shrink", f"the model has no detections in the {split_name} images", hint
        )
    write_names(output_directory / "classes.txt", names)


def _sample_images(sources: list[Source]) -> Iterator[tuple[np.ndarray, bool]]:
    """Yield (image, is_held_out) for images sampled at a constant stride from `sources`."""
    image_paths = [source for source in sources if isinstance(source, Path)]
    frame_counts = {
        video: sum(1 for _ in _read_video_frames(video))
        for video in sources
        if isinstance(video, Video)
    }
    stride = math.ceil((len(image_paths) + sum(frame_counts.values())) / MAX_IMAGE_COUNT) or 1
    image_paths = image_paths[::stride]
    digests = hash_files(image_paths)
    holdout_digests = select_holdout_hashes(set(digests))
    for digest, image_path in dict(zip(digests, image_paths, strict=True)).items():
        with handle_errors(log_as_warning):
            yield read_image(image_path), digest in holdout_digests
    for video, frame_count in frame_counts.items():
        for index, frame in enumerate(_read_video_frames(video)):
            if index % stride == 0 and (split := assign_video_frame(index, frame_count)):
                yield frame.decode_pixels(), split == "valid"


def _read_video_frames(video: Video) -> Iterator[Frame]:
    from darknet_py.media.video_reader import read_frames

    return read_frames(video, log_as_warning)


def _downscale_image(image: np.ndarray, input_size: tuple[int, int]) -> np.ndarray:
    """Return `image` reduced to cover 1.5 times `input_size`, which is enough for any crop.

    It is resampled like the network's input, without antialiasing.
    """
    height, width = image.shape[:2]
    scale = 1.5 * max(input_size[0] / width, input_size[1] / height)
    return cv2.resize(image, None, fx=scale, fy=scale) if scale < 1 else image


def _predict_labels(image: np.ndarray, original: Detector, class_ids: list[int]) -> Detections:
    """Return `original`'s detections in a shifted copy of `image`, with the student's class ids.

    Against its unshifted detections the original would score AP 1, which no other model could
    approach. Against these, it scores the same as any equally accurate model.
    """
    height, width = image.shape[:2]
    dx, dy = round(SHIFT_FRACTION * width), round(SHIFT_FRACTION * height)
    detections = original(
        cv2.copyMakeBorder(image, dy, 0, dx, 0, cv2.BORDER_REPLICATE), classes=class_ids
    )
    student_ids = np.array([class_ids.index(class_id) for class_id in detections.class_id], int)
    boxes = detections.unclipped - (dx, dy, dx, dy)
    detections = replace(
        detections, unclipped=boxes, class_id=student_ids, width=width, height=height
    )
    return detections[(get_sizes(detections.xyxy) >= 1).all(1)]
