"""The keys of a head that its loss reads. Field names are the keys; defaults are Darknet's."""

import math
from dataclasses import dataclass, fields
from typing import Self

from darknet_py.network.heads import GaussianYolo, Head, Region
from darknet_py.network.section_reader import SectionReader

IOU_LOSSES = ("iou", "giou", "diou", "ciou")


@dataclass(frozen=True)
class LossSettings:
    """The loss keys of a [yolo] or [Gaussian_yolo] section."""

    ignore_thresh: float = 0.5
    iou_thresh: float = 1.0
    iou_loss: str | None = None  # None for the cfg's "mse": a loss on the coordinates
    iou_normalizer: float = 1.0
    uc_normalizer: float = 1.0
    obj_normalizer: float = 1.0
    cls_normalizer: float = 1.0
    delta_normalizer: float = 1.0
    label_smooth_eps: float = 0.0
    objectness_smooth: bool = False
    focal_loss: bool = False
    counters_per_class: tuple[int, ...] = ()
    max_delta: float = math.inf
    # Not a cfg key. The original Darknet and AlexeyAB's fork differ on a plain YOLOv3 head, which
    # follows the original. A head that only the fork can train follows the fork.
    is_alexeyab: bool = False

    @property
    def coordinate_weight(self) -> float:
        """The weight of a coordinate loss: 1 if `iou_normalizer` was set for an IoU loss."""
        return 1.0 if self.iou_loss else self.iou_normalizer

    @property
    def class_weights(self) -> list[float]:
        """Each class's weight relative to the most frequent class; empty if all are equal."""
        counts = [max(count, 1) for count in self.counters_per_class]
        max_count = max(counts, default=1)
        return [min(max_count / count, self.max_delta) for count in counts]

    def get_non_default_keys(self) -> list[str]:
        """Return the keys whose values differ from the defaults."""
        return [key.name for key in fields(self) if getattr(self, key.name) != key.default]

    @classmethod
    def read(cls, reader: SectionReader, head: Head) -> Self:
        reader.reject_keys("map")
        reader.reject_keys("truth_thresh", neutral="1")
        reader.reject_keys("iou_thresh_kind", neutral="iou")
        is_gaussian = isinstance(head, GaussianYolo)
        if is_gaussian:
            reader.reject_keys("objectness_smooth", "focal_loss")
        iou_loss_name = reader.read_choice("iou_loss", "mse", ("mse", *IOU_LOSSES))
        iou_loss = iou_loss_name if iou_loss_name in IOU_LOSSES else None
        is_objectness_smooth, counters = (
            reader.read_flag("objectness_smooth"),
            reader.read_integers("counters_per_class"),
        )
        if counters and len(counters) != head.classes:
            message = f"expected {head.classes} numbers in counters_per_class, got {len(counters)}"
            raise reader.create_error(
                "counters_per_class", message, "list the box count of each class"
            )
        is_alexeyab_head = bool(iou_loss or is_objectness_smooth or is_gaussian or head.new_coords)
        return cls(
            ignore_thresh=reader.read_number("ignore_thresh", 0.5, minimum=0),
            iou_thresh=reader.read_number("iou_thresh", 1, minimum=0),
            iou_loss=iou_loss,
            iou_normalizer=reader.read_number(
                "iou_normalizer", 0.75 if is_alexeyab_head else 1, minimum=0
            ),
            uc_normalizer=reader.read_number("uc_normalizer", 1, minimum=0),
            obj_normalizer=reader.read_number("obj_normalizer", 1, minimum=0),
            cls_normalizer=reader.read_number("cls_normalizer", 1, minimum=0),
            delta_normalizer=reader.read_number("delta_normalizer", 1, minimum=0),
            label_smooth_eps=reader.read_number("label_smooth_eps", 0, minimum=0, maximum=1),
            objectness_smooth=is_objectness_smooth,
            focal_loss=reader.read_flag("focal_loss"),
            counters_per_class=counters,
            max_delta=reader.read_number("max_delta", 0, minimum=0) or math.inf,
            is_alexeyab=is_alexeyab_head,
        )


@dataclass(frozen=True)
class RegionSettings:
    """The loss keys of a [region] section."""

    thresh: float
    bias_match: bool
    rescore: bool
    focal_loss: bool
    coord_scale: float
    object_scale: float
    noobject_scale: float
    class_scale: float

    @classmethod
    def read(cls, reader: SectionReader) -> Self:
        reader.reject_keys("map")
        return cls(
            thresh=reader.read_number("thresh", 0.5, minimum=0),
            bias_match=reader.read_flag("bias_match"),
            rescore=reader.read_flag("rescore"),
            focal_loss=reader.read_flag("focal_loss"),
            coord_scale=reader.read_number("coord_scale", 1, minimum=0),
            object_scale=reader.read_number("object_scale", 1, minimum=0),
            noobject_scale=reader.read_number("noobject_scale", 1, minimum=0),
            class_scale=reader.read_number("class_scale", 1, minimum=0),
        )


def read_loss_settings(reader: SectionReader, head: Head) -> LossSettings | RegionSettings:
    return (
        RegionSettings.read(reader) if isinstance(head, Region) else LossSettings.read(reader, head)
    )
