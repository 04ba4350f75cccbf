"""`Sample` and `Split`: labelled images, independent of the label format."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from enum import IntEnum
from pathlib import Path

import numpy as np

from darknet_py.base.errors import Problem
from darknet_py.models.names import Names
from darknet_py.yolo.targets import IGNORE_CLASS_ID

PER_BOX_FIELDS = ("boxes", "class_id", "box_type", "area", "lines")  # the arrays of a Sample


class BoxType(IntEnum):
    OBJECT = 0
    DIFFICULT = 1  # Pascal VOC: neither a detection of it nor a miss counts
    CROWD = 2  # COCO: a region of many objects, ignored in the same way


@dataclass(frozen=True, slots=True)
class Sample:
    """One image's path and validated labels. The pixels are not loaded."""

    image: Path
    width: int
    height: int
    boxes: np.ndarray  # (N, 4) corners in pixels
    class_id: np.ndarray  # (N,)
    box_type: np.ndarray  # (N,) of BoxType
    area: np.ndarray  # (N,) in square pixels
    lines: np.ndarray  # (N,); a box's location is `origin` followed by its line number
    origin: str
    id: int | str | None = None  # a COCO image id

    def get_objects(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the OBJECT boxes as (N, 4) corners in fractions of the image, and class ids."""
        boxes, class_id = self.get_targets()
        return boxes[class_id != IGNORE_CLASS_ID], class_id[class_id != IGNORE_CLASS_ID]

    def get_targets(self) -> tuple[np.ndarray, np.ndarray]:
        """Return `get_objects()` plus the crowds and difficult boxes, whose class is IGNORE."""
        class_id = np.where(self.box_type == BoxType.OBJECT, self.class_id, IGNORE_CLASS_ID)
        return self.boxes / ((self.width, self.height) * 2), class_id


@dataclass(frozen=True)
class Split:
    """Samples with their class names and problems, independent of the file layout."""

    source: Path
    samples: list[Sample] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)
    names: Names | None = None
    class_count: int | None = None  # as declared by a .data file without names
    has_class_order: bool = True  # False if the labels name their classes but do not order them
    category_ids: list[int] | None = None  # COCO's id of each class
    # The number of polygon rows, by whether they could be boxes with key points.
    polygon_counts: Counter[bool] = field(default_factory=Counter)

    def map_classes(self, new_ids: np.ndarray, names: Names | None) -> Split:
        """Return a split where class c has the id `new_ids[c]` in `names`; -1 drops its boxes."""
        samples = []
        for sample in self.samples:
            class_ids = new_ids[sample.class_id]
            arrays = {name: getattr(sample, name)[class_ids >= 0] for name in PER_BOX_FIELDS}
            samples.append(replace(sample, **arrays | {"class_id": class_ids[class_ids >= 0]}))
        return Split(self.source, samples, self.problems, names)


def has_objects(samples: Iterable[Sample]) -> bool:
    return any(BoxType.OBJECT in sample.box_type for sample in samples)
