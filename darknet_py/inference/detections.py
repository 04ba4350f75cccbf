"""The detections of one image."""

import csv
import io
import re
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from darknet_py.base.errors import DarknetError
from darknet_py.base.files import PathLike
from darknet_py.base.overwrite_policy import reject_input_overwrite
from darknet_py.media.drawing import draw_boxes
from darknet_py.media.images import encode_image, read_image, write_image
from darknet_py.media.resizing import downscale_to_fit
from darknet_py.models.names import Names

MAX_NOTEBOOK_SIDE = 960  # pixels; a notebook stores every image that it displays
CORNER_NAMES = ("x1", "y1", "x2", "y2")
CSV_COLUMNS = (
    "source",
    "frame",
    "time",
    "class_id",
    "name",
    "confidence",
    *CORNER_NAMES,
    "tracker_id",
)
# A formula, or a number or a date other than a plain integer, such as 007, 1e5 or 1-2.
_SPREADSHEET_VALUE = re.compile(
    r"\s*[=+\-@]|[\t\r\n]|(?!(0|[1-9]\d{0,10})$)[.$(]?\d[\d .,:/%)eE-]*$"
)


class ScoredBoxes(NamedTuple):
    boxes: np.ndarray  # (N, 4) corners in pixels
    confidence: np.ndarray
    class_id: np.ndarray

    def select_rows(self, index: np.ndarray | slice) -> ScoredBoxes:
        return ScoredBoxes(*(array[index] for array in self))


@dataclass(frozen=True, eq=False, repr=False)
class Detections:
    """Parallel arrays in descending order of confidence. Filter with a mask, a slice or indices."""

    unclipped: np.ndarray  # (N, 4) corners in pixels, which may extend outside the image
    confidence: np.ndarray  # (N,)
    class_id: np.ndarray  # (N,)
    names: Names  # of all the model's classes
    width: int
    height: int
    source: str = ""
    frame: int | None = None  # zero-based frame index in a video
    image: np.ndarray | None = None
    time: float | None = None  # seconds from the start of a video
    tracker_id: np.ndarray | None = None  # (N,) when tracking

    def __post_init__(self) -> None:
        row_count = len(self.confidence)
        if self.unclipped.shape != (row_count, 4) or self.class_id.shape != (row_count,):
            shapes = self.unclipped.shape, self.confidence.shape, self.class_id.shape
            raise ValueError(f"expected shapes (N, 4), (N,) and (N,), got {shapes}")

    @cached_property
    def xyxy(self) -> np.ndarray:
        """The (N, 4) left, top, right and bottom in pixels, clipped to the image."""
        return self.unclipped.clip(0, np.array([self.width, self.height] * 2, np.float32))

    @property
    def class_name(self) -> np.ndarray:
        return np.array([self.names[index] for index in self.class_id], str)

    def __len__(self) -> int:
        return len(self.confidence)

    def __getitem__(self, index: Any) -> Detections:
        row_indices = np.atleast_1d(np.arange(len(self))[index])
        return replace(
            self,
            unclipped=self.unclipped[row_indices],
            confidence=self.confidence[row_indices],
            class_id=self.class_id[row_indices],
            tracker_id=None if self.tracker_id is None else self.tracker_id[row_indices],
        )

    def keep_best_class(self) -> Detections:
        """Remove duplicate boxes.

        Returns:
            Detections that contain each box once, with its highest-scoring class.
        """
        return self[np.sort(np.unique(self.unclipped, axis=0, return_index=True)[1])]

    def get_image(self) -> np.ndarray:
        """Return `image`, or read it from `source` if it was not kept.

        Returns:
            An (H, W, C) uint8 BGR array.

        Raises:
            DarknetError: The image is not in memory, and `source` is empty or unreadable.
        """
        if self.image is None and not self.source:
            raise DarknetError("draw", "these detections have no image", "pass an image to draw()")
        return read_image(self.source) if self.image is None else self.image

    def draw(self, image: np.ndarray | None = None) -> np.ndarray:
        """Draw the boxes and their labels.

        Args:
            image: The BGR image to draw on. The default is `get_image()`.

        Returns:
            An annotated (H, W, 3) BGR copy of the image.

        Raises:
            DarknetError: The image is not in memory, and `source` is empty or unreadable.
        """
        image = self.get_image() if image is None else image
        return draw_boxes(
            image, self.xyxy, self.class_id, self.names, self.confidence, self.tracker_id
        )

    def save(self, path: PathLike) -> None:
        """Write the annotated image to a file.

        Args:
            path: The output path. Its suffix selects the format.

        Raises:
            DarknetError: `path` is the source file or cannot be written, or there is no image.
        """
        reject_input_overwrite(Path(path), [self.source])
        write_image(path, self.draw())

    def to_dict(self) -> dict[str, Any]:
        """Convert to JSON-serializable values.

        Returns:
            "source", "width", "height" and "detections", plus "frame" and "time" for a video.
        """
        boxes = self.xyxy.astype(float).round(2).tolist()
        rows = zip(self.class_id.tolist(), self.confidence.tolist(), boxes, strict=True)
        detections = [
            {
                "class_id": class_id,
                "name": self.names[class_id],
                "confidence": round(score, 6),
                "xyxy": box,
            }
            for class_id, score, box in rows
        ]
        if self.tracker_id is not None:
            for detection, tracker_id in zip(detections, self.tracker_id.tolist(), strict=True):
                detection["tracker_id"] = tracker_id
        frame_fields = (
            {} if self.frame is None else {"frame": self.frame, "time": round(self.time or 0.0, 6)}
        )
        size_fields = {"width": self.width, "height": self.height}
        return {"source": self.source, **frame_fields, **size_fields, "detections": detections}

    def to_columns(self) -> dict[str, np.ndarray]:
        """Convert to the columns of a `pandas.DataFrame`.

        Returns:
            (N,) arrays: "name", "class_id", "confidence", "x1", "y1", "x2", "y2" and, when
            tracking, "tracker_id".
        """
        columns = {
            "name": self.class_name,
            "class_id": self.class_id,
            "confidence": self.confidence,
        }
        if self.tracker_id is not None:
            columns["tracker_id"] = self.tracker_id
        return columns | dict(zip(CORNER_NAMES, self.xyxy.T, strict=True))

    def to_csv(self, header: bool = True) -> str:
        """Convert to CSV.

        Args:
            header: Start with the row of column names.

        Returns:
            A row for each detection. A source or a name that a spreadsheet would evaluate or
            reformat starts with an apostrophe.
        """
        document, buffer = self.to_dict(), io.StringIO()
        writer = csv.writer(buffer, quoting=csv.QUOTE_STRINGS, lineterminator="\n")
        buffer.write(",".join(CSV_COLUMNS) + "\n" if header else "")
        for detection in document["detections"]:
            row = document | detection | dict(zip(CORNER_NAMES, detection["xyxy"], strict=True))
            for column in ("source", "name"):
                row[column] = "'" * bool(_SPREADSHEET_VALUE.match(row[column])) + row[column]
            writer.writerow(row.get(column) for column in CSV_COLUMNS)
        return buffer.getvalue()

    def to_arrays(self) -> dict[str, Any]:
        """Convert for the supervision library.

        Returns:
            The keyword arguments of `supervision.Detections`.
        """
        arrays = {"xyxy": self.xyxy, "confidence": self.confidence, "class_id": self.class_id}
        return {**arrays, "tracker_id": self.tracker_id, "data": {"class_name": self.class_name}}

    def _repr_png_(self) -> bytes | None:
        """Return a PNG for notebooks, or None without an image, so that they display the repr."""
        try:
            image = self.get_image()
        except DarknetError:
            return None
        image, scale = downscale_to_fit(image, MAX_NOTEBOOK_SIDE)
        annotated_image = replace(self, unclipped=self.xyxy * scale).draw(image)
        return encode_image(annotated_image, ".png")

    def __repr__(self) -> str:
        title = self.source or "image"
        title += "" if self.frame is None else f" frame {self.frame}"
        title += "" if self.time is None else f" at {self.time:.2f} s"
        count_text = {0: "no objects", 1: "1 object"}.get(len(self), f"{len(self)} objects")
        lines = [f"{title} ({self.width}x{self.height}): {count_text}"]
        name_width = max(map(len, self.class_name), default=0)
        for row_index, (name, score, box) in enumerate(
            zip(self.class_name, self.confidence, self.xyxy, strict=True)
        ):
            coordinates = "({:.0f}, {:.0f}) to ({:.0f}, {:.0f})".format(*box)
            lines.append(f"  {name:<{name_width}} {score:4.0%}  {coordinates}")
            if self.tracker_id is not None:
                lines[-1] += f"  #{self.tracker_id[row_index]}"
        return "\n".join(lines)
