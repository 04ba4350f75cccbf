"""An offline example: draw labelled images, train on them, detect and evaluate."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np

from darknet_py.base.atomic_write import write_text
from darknet_py.base.errors import log
from darknet_py.base.files import PathLike
from darknet_py.base.overwrite_policy import check_empty_directory
from darknet_py.evaluation.evaluator import evaluate
from darknet_py.inference.detector import Detector
from darknet_py.media.images import write_image
from darknet_py.models.names import write_names
from darknet_py.models.run_directory import Run, reserve_run_directory
from darknet_py.network.config import get_bundled_path
from darknet_py.yolo.boxes import compute_intersection

CLASS_NAMES = ("circle", "square", "triangle")
IMAGE_SIZE = 256
IMAGE_COUNTS = {"train": 400, "valid": 40, "test": 40}


@dataclass(frozen=True)
class DemoResult:
    model: Path  # the run directory
    output_directory: Path  # holds the annotated test images
    ap50: float  # on the test images


def demo(out: PathLike | None = None) -> DemoResult:
    """Draw a synthetic data set, train a small detector on it, and evaluate it, all offline.

    Args:
        out: The output directory. The default is runs/demo.

    Returns:
        The run directory, the directory of annotated test images, and the AP50 on those images.

    Raises:
        DarknetError: `out` is not empty.
    """
    with reserve_run_directory(out, "demo") as directory:
        return _run_demo(directory)


def _run_demo(directory: Path) -> DemoResult:
    from darknet_py.training.train import train  # draw_shapes needs no torch

    log.info("1/3 drawing labelled images in %s", directory / "data")
    data_directory = draw_shapes(directory / "data")
    log.info("2/3 training a small YOLOv3 on them")
    run_directory = train(
        get_bundled_path("demo"), data_directory, scratch=True, out=directory / "run"
    ).folder
    log.info("3/3 loading %s, and detecting in unseen images", Run(run_directory).best)
    detector = Detector(run_directory)
    for detections in detector.stream(data_directory / "test"):
        detections.save(directory / "found" / Path(detections.source).name)
    return DemoResult(
        run_directory, directory / "found", evaluate(detector, data_directory, split="test").ap50
    )


def draw_shapes(folder: PathLike, counts: Mapping[str, int] = IMAGE_COUNTS, seed: int = 0) -> Path:
    """Draw a data set of circles, squares and triangles, with YOLO txt labels.

    Args:
        folder: A new or empty directory for SPLIT/N.jpg, SPLIT/N.txt and classes.txt.
        counts: The image count by split name.
        seed: The seed of the random generator.

    Returns:
        The data set's directory.

    Raises:
        DarknetError: `folder` is not empty.
    """
    directory = Path(folder)
    check_empty_directory(directory, "choose another directory")
    generator = np.random.default_rng(seed)
    for split, image_count in counts.items():
        for image_index in range(image_count):
            image, label_text = _draw_image(generator)
            write_image(directory / split / f"{image_index:03d}.jpg", image)
            write_text(directory / split / f"{image_index:03d}.txt", label_text, durable=False)
    write_names(directory / "classes.txt", CLASS_NAMES)
    return directory


def _draw_image(generator: np.random.Generator) -> tuple[np.ndarray, str]:
    image = cv2.resize(generator.integers(0, 110, (4, 4, 3), np.uint8), (IMAGE_SIZE, IMAGE_SIZE))
    drawn_boxes, label_text = np.zeros((0, 4)), ""
    for _ in range(5):
        class_id, radius = (
            int(generator.integers(len(CLASS_NAMES))),
            int(generator.integers(18, 56)),
        )
        x, y = generator.integers(radius, IMAGE_SIZE - radius, 2).tolist()
        box = np.array([x - radius, y - radius, x + radius, y + radius])
        if compute_intersection(box, drawn_boxes).any():
            continue
        drawn_boxes = np.vstack([drawn_boxes, box])
        colour = generator.permutation([255, *generator.integers(60, 256, 2)]).tolist()
        top_vertices = (
            [(x - radius, y - radius), (x + radius, y - radius)]
            if CLASS_NAMES[class_id] == "square"
            else [(x, y - radius)]
        )
        if CLASS_NAMES[class_id] == "circle":
            cv2.circle(image, (x, y), radius, colour, cv2.FILLED, cv2.LINE_AA)
        else:
            vertices = np.array([*top_vertices, (x + radius, y + radius), (x - radius, y + radius)])
            cv2.fillConvexPoly(image, vertices, colour, cv2.LINE_AA)
        label_text += (
            f"{class_id} {x / IMAGE_SIZE} {y / IMAGE_SIZE} "
            f"{2 * radius / IMAGE_SIZE} {2 * radius / IMAGE_SIZE}\n"
        )
    return image, label_text
