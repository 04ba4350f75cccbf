"""Selecting among the readings of a table whose header does not say what its numbers mean."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from darknet_py.base.errors import DarknetError
from darknet_py.datasets.formats.annotation import Annotation, Table
from darknet_py.media.images import inspect_image

MAX_IMAGE_COUNT = 1000  # whose sizes are read
BORDER_TOLERANCE = 0.02  # the fraction of an image's side by which rounding may exceed it
MAX_OVERHANG = 0.3  # the fraction of its own side by which a plausible box may exceed the image
OVERHANG_WEIGHT = 0.25  # of a misfit; one or two overhanging boxes rule out no reading
MISFIT_TOLERANCE = 0.01  # the fraction of boxes by which a reading may trail the best


def select_reading(
    path: Path, readings: dict[str, Table], image_paths: Sequence[Path | None]
) -> str:
    """Return the key of the reading whose boxes fit `image_paths`, one for each annotation.

    Raise DarknetError if two readings fit equally well.
    """
    sizes = {}
    for index in range(0, len(image_paths), len(image_paths) // MAX_IMAGE_COUNT + 1):
        if image_path := image_paths[index]:
            with suppress(DarknetError):  # validation reports it
                sizes[index] = inspect_image(image_path).size
    misfit_counts = {
        name: sum(_count_misfits(table.annotations[index], size) for index, size in sizes.items())
        for name, table in readings.items()
    }
    best_table = readings[min(misfit_counts, key=misfit_counts.__getitem__)]
    box_count = sum(len(best_table.annotations[index].boxes) for index in sizes)
    limit = min(misfit_counts.values()) + max(MISFIT_TOLERANCE * box_count, 2 * OVERHANG_WEIGHT)
    names = [name for name, count in misfit_counts.items() if count <= limit]
    if names[1:] and box_count:
        message = f"the rows could be {' or '.join(names)}"
        hint = (
            "add that option, or a header such as filename,class,xmin,ymin,xmax,ymax"
            if "--format" in message
            else "add a header, and save the numbers without a thousands separator"
        )
        raise DarknetError(path, message, hint)
    return names[0]


def _count_misfits(annotation: Annotation, image_size: tuple[int, int]) -> float:
    """Return the number of rows that are invalid, or whose box is empty or leaves the image."""
    size = annotation.size if min(annotation.size) > 0 else image_size
    width, height = (1, 1) if annotation.is_normalized else size
    misfit_count = float(len(annotation.problems))
    for x1, y1, x2, y2 in (box.corners for box in annotation.boxes):
        excess_x, excess_y = max(-x1, x2 - width), max(-y1, y2 - height)
        if not (x1 < x2 and y1 < y2):
            misfit_count += 1
        elif max(excess_x / width, excess_y / height) > BORDER_TOLERANCE:
            overhang = max(excess_x / (x2 - x1), excess_y / (y2 - y1))
            misfit_count += OVERHANG_WEIGHT if overhang <= MAX_OVERHANG else 1
    return misfit_count
