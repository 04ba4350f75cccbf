"""The labelled objects of a batch of images."""

from typing import NamedTuple, Self

import numpy as np

from darknet_py.base.errors import DarknetError
from darknet_py.yolo.boxes import to_corners

IGNORE_CLASS_ID = (
    -1
)  # the class id of a region, such as a crowd, that is neither an object nor background
ROW_FORMAT_HINT = "a row is image, class, cx, cy, w, h, with the box in fractions of the image"


class Targets(NamedTuple):
    """Objects sorted by image index. They stay on the host, to avoid synchronizing with a GPU."""

    image_index: np.ndarray  # (N,) the index of the object's image in the batch
    class_id: np.ndarray  # (N,)
    centre: np.ndarray  # (N, 2) in fractions of the input
    size: np.ndarray  # (N, 2)
    ignored_image_index: np.ndarray  # (M,) the image index of each ignore region
    ignored_box: np.ndarray  # (M, 4) corners

    @classmethod
    def from_rows(
        cls, rows: np.ndarray, image_count: int, class_count: int, location: str = "targets"
    ) -> Self:
        """Create targets from (N, 6) `rows`.

        Raises:
            DarknetError: A row is invalid. It would otherwise silently train an incorrect model.
        """
        if rows.size and (rows.ndim != 2 or rows.shape[1] != 6):
            raise DarknetError(
                location, f"expected shape (N, 6), got {rows.shape}", ROW_FORMAT_HINT
            )
        rows = rows.reshape(-1, 6).astype(float)
        rows = rows[np.argsort(rows[:, 0], kind="stable")]
        image_index, class_id, centre, size = rows[:, 0], rows[:, 1], rows[:, 2:4], rows[:, 4:]
        is_object = class_id != IGNORE_CLASS_ID
        checks = {
            f"an image index in 0..{image_count - 1}": _is_index(image_index, image_count),
            f"a class id in 0..{class_count - 1}": _is_index(class_id, class_count) | ~is_object,
            "a centre in 0..1": ((centre >= 0) & (centre <= 1)).all(1),
            "a size > 0 and < 1.5": ((size > 0) & (size < 1.5)).all(1),
        }
        for expected, is_valid in checks.items():
            if not is_valid.all():
                row = ", ".join(f"{value:g}" for value in rows[~is_valid][0])
                raise DarknetError(
                    location, f"expected {expected}, got the row [{row}]", ROW_FORMAT_HINT
                )
        image_index, class_id = image_index.astype(int), class_id.astype(int)
        return cls(
            image_index[is_object],
            class_id[is_object],
            centre[is_object],
            size[is_object],
            ignored_image_index=image_index[~is_object],
            ignored_box=to_corners(centre, size)[~is_object],
        )


def _is_index(values: np.ndarray, count: int) -> np.ndarray:
    return (values >= 0) & (values < count) & (values == values.round())
