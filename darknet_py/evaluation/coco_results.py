"""Detections and labels in COCO's JSON formats."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path

from darknet_py.base.atomic_write import write_atomically, write_text
from darknet_py.datasets.samples import Sample
from darknet_py.evaluation.coco_metrics import convert_to_coco_boxes, create_label_records
from darknet_py.inference.detections import Detections
from darknet_py.models.names import Names, normalize_class_name, read_names

# COCO numbers its 80 classes from 1 to 90, with gaps.
COCO_IDS = [id for id in range(1, 91) if id not in (12, 26, 29, 30, 45, 66, 68, 69, 71, 83)]


def get_category_ids(names: Names) -> list[int]:
    """Return COCO_IDS if `names` are COCO's 80 classes, and otherwise the class ids."""
    is_coco = list(map(normalize_class_name, names)) == list(
        map(normalize_class_name, read_names("coco"))
    )
    return COCO_IDS if is_coco else list(range(len(names)))


def parse_image_id(path: Path) -> int | str:
    """Return the number in a numeric or COCO-style file name, and otherwise the stem."""
    number = path.stem.rpartition("_")[2] if path.stem.startswith("COCO_") else path.stem
    return int(number) if number.isdecimal() else path.stem


def write_coco_results(
    path: Path, results: Iterable[tuple[int | str, Detections]], category_ids: list[int]
) -> None:
    with (
        write_atomically(path) as temporary_path,
        temporary_path.open("w", encoding="ascii") as file,
    ):
        separator = ""
        file.write("[")
        for image_id, detections in results:
            columns = (
                detections.class_id,
                convert_to_coco_boxes(detections.xyxy).tolist(),
                detections.confidence.tolist(),
            )
            for class_id, box, score in zip(*columns, strict=True):
                row = {
                    "image_id": image_id,
                    "category_id": category_ids[class_id],
                    "bbox": box,
                    "score": score,
                }
                file.write(f"{separator}\n{json.dumps(row)}")
                separator = ","
        file.write("\n]\n")


def assign_image_ids(samples: Sequence[Sample]) -> list[int | str]:
    """Return each `sample.id` or file name id; or 1, 2, 3... if they repeat or mix types."""
    ids = [parse_image_id(sample.image) if sample.id is None else sample.id for sample in samples]
    is_valid = len(set(ids)) == len(ids) and len(set(map(type, ids))) == 1  # COCO's tools sort ids
    return ids if is_valid else list(range(1, len(ids) + 1))


def write_coco_labels(
    path: Path, samples: Sequence[Sample], names: Names, category_ids: list[int]
) -> None:
    """Write the labels as they were evaluated, so that COCO's tools compute the same metrics."""
    images, annotations = [], list[dict[str, object]]()
    for image_id, sample in zip(assign_image_ids(samples), samples, strict=True):
        size = {"width": sample.width, "height": sample.height}
        images.append({"id": image_id, "file_name": str(sample.image.absolute()), **size})
        for label in create_label_records(0, sample):
            annotations.append(
                {
                    "id": len(annotations) + 1,
                    "image_id": image_id,
                    "category_id": category_ids[label["class_id"]],
                    **{key: label[key].tolist() for key in ("bbox", "area", "iscrowd")},
                }
            )
    categories = [
        {"id": category_ids[class_id], "name": name} for class_id, name in enumerate(names)
    ]
    document = {"info": {}, "images": images, "annotations": annotations, "categories": categories}
    write_text(path, json.dumps(document))
