"""Detection heads: layers that interpret a feature map as boxes.

A prediction is one anchor in one grid cell. A head defines the layout of a prediction and the unit
of its anchors. `yolo/box_coder.py` needs nothing else to decode and encode boxes, so a new head
type takes one class here and one loss.
"""

from dataclasses import dataclass
from typing import ClassVar, Self

from darknet_py.network import limits
from darknet_py.network.layers import Layer, Shape
from darknet_py.network.section_reader import SectionReader

type Anchors = tuple[tuple[float, float], ...]


@dataclass(frozen=True)
class PredictionLayout:
    """The index of each value in a prediction. One value per class follows the objectness."""

    xy: slice
    wh: slice
    objectness: int
    uncertainty: slice | None = None

    @property
    def classes(self) -> slice:
        return slice(self.objectness + 1, None)


@dataclass(frozen=True)
class Head(Layer):
    """The base class of heads. The default layout is tx, ty, tw, th, objectness and classes."""

    layout: ClassVar = PredictionLayout(xy=slice(0, 2), wh=slice(2, 4), objectness=4)
    has_mask: ClassVar[bool] = True  # whether `mask` selects from anchors common to all heads

    classes: int
    anchors: Anchors  # (width, height) of all `num` anchors
    mask: tuple[int, ...]  # the indices of this head's anchors
    scale_x_y: float = 1.0  # above 1, a centre can reach the edge of its cell
    new_coords: bool = False  # the convolution before the head has applied the sigmoid
    softmax: bool = False  # the classes are mutually exclusive
    nms_beta: float | None = None  # the exponent of DIoU-NMS; None for plain IoU

    @property
    def values_per_prediction(self) -> int:
        return self.layout.classes.start + self.classes

    @property
    def channels(self) -> int:
        return len(self.mask) * self.values_per_prediction

    @property
    def input_activation(self) -> str:
        """The activation that the head requires of the preceding layer."""
        return "logistic" if self.new_coords else "linear"

    @property
    def masked_anchors(self) -> Anchors:
        return tuple(self.anchors[index] for index in self.mask)

    def get_anchor_unit(self, grid: Shape, input_shape: Shape) -> tuple[float, float]:
        """Return the width and height, in input pixels, of the cfg anchor 1,1."""
        return 1, 1


@dataclass(frozen=True)
class Yolo(Head):
    """YOLOv3 and later. Anchors are in input pixels."""

    section = "yolo"

    @classmethod
    def read(cls, reader: SectionReader) -> Self:
        reader.reject_keys("embedding_layer", neutral="")
        anchors = _read_anchors(reader)
        mask = reader.read_integers("mask") or tuple(range(len(anchors)))
        if invalid_indices := [index for index in mask if not 0 <= index < len(anchors)]:
            raise reader.create_error(
                "mask",
                f"mask has index {invalid_indices[0]}, "
                f"but num and anchors define only {len(anchors)} anchors",
                "mask indices start at 0, and num is the number of pairs in anchors",
            )
        # Despite its name, Darknet's greedynms is DIoU-NMS with a fixed exponent.
        betas = {
            "default": None,
            "greedynms": 0.6,
            "diounms": reader.read_number("beta_nms", 0.6, 0),
        }
        return cls(
            classes=reader.read_integer("classes", 20, minimum=1, maximum=limits.MAX_CLASSES),
            anchors=anchors,
            mask=mask,
            scale_x_y=reader.read_number("scale_x_y", 1, minimum=0.01),
            new_coords=reader.read_flag("new_coords"),
            nms_beta=betas[reader.read_choice("nms_kind", "default", betas)],
        )


@dataclass(frozen=True)
class GaussianYolo(Yolo):
    """A [yolo] in which an uncertainty follows each of the four box values."""

    section = "gaussian_yolo"
    layout = PredictionLayout(
        xy=slice(0, 4, 2), wh=slice(4, 8, 2), uncertainty=slice(1, 8, 2), objectness=8
    )

    @classmethod
    def read(cls, reader: SectionReader) -> Self:
        reader.reject_keys("new_coords")
        reader.reject_keys("yolo_point", neutral="center")
        return super().read(reader)


@dataclass(frozen=True)
class Region(Head):
    """YOLOv2. Anchors are in grid cells."""

    section = "region"
    has_mask = False

    @classmethod
    def read(cls, reader: SectionReader) -> Self:
        reader.reject_keys("tree", "background", "classfix")
        reader.reject_keys("coords", neutral="4")
        anchors = _read_anchors(reader)
        classes = reader.read_integer("classes", 20, minimum=1, maximum=limits.MAX_CLASSES)
        return cls(
            classes, anchors, tuple(range(len(anchors))), softmax=reader.read_flag("softmax")
        )

    def get_anchor_unit(self, grid: Shape, input_shape: Shape) -> tuple[float, float]:
        return input_shape.w / grid.w, input_shape.h / grid.h


HEAD_TYPES = (Yolo, GaussianYolo, Region)


def _read_anchors(reader: SectionReader) -> Anchors:
    anchor_count = reader.read_integer("num", 1, minimum=1, maximum=limits.MAX_ANCHORS)
    values = reader.read_numbers("anchors") or (0.5, 0.5) * anchor_count
    if len(values) % 2 or min(values) < 0:
        message = f"anchors has {len(values)} numbers; expected pairs of width and height >= 0"
        raise reader.create_error("anchors", message, "separate all numbers with commas")
    pairs = tuple(zip(values[::2], values[1::2], strict=True))
    if len(pairs) != anchor_count:
        reader.add_warning(
            "num",
            f"num={anchor_count}, but anchors has {len(pairs)} pairs",
            "set num to the number of pairs",
        )
    return pairs[:anchor_count]
