"""Matching the classes of a split to a model's, and to those of other splits."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from darknet_py.base.errors import DarknetError, Problem, report_problems
from darknet_py.datasets.checks import find_class_range_problems
from darknet_py.datasets.samples import PER_BOX_FIELDS, Sample, Split
from darknet_py.datasets.split_manifest import hash_samples
from darknet_py.models.names import Names, find_name, format_name_list, merge_names
from darknet_py.yolo.boxes import compute_iou

SAME_OBJECT_IOU = 0.5  # of the boxes that two data sets have on one image
_NAMES_HINT = (
    "pass the model's names with --names, merge or drop the data's classes with --rename OLD=NEW, "
    "or fit a cfg to the data with `cfg --data`"
)


def match_classes(
    split: Split, names: Names | None, class_count: int
) -> tuple[np.ndarray, list[Problem]]:
    """Return the model's class id (or -1) for each class of `split`, and any mismatches."""
    if names and split.names == names:  # the same name may occur twice
        return np.arange(class_count), []
    if names and split.names:
        used_ids = {class_id for sample in split.samples for class_id in sample.class_id.tolist()}
        return _match_by_name(str(split.source), split.names, used_ids, names)
    return np.arange(class_count), _check_match_by_id(split, names, class_count)


def convert_to_model_classes(split: Split, names: Names | None, class_count: int) -> Split:
    """Return `split` with a model's class ids. Raise DarknetError if the classes do not match."""
    mapping, problems = match_classes(split, names, class_count)
    report_problems(problems)
    return split.map_classes(mapping, names or split.names)


def _match_by_name(
    source: str, data_names: Names, used_ids: set[int], model_names: Names
) -> tuple[np.ndarray, list[Problem]]:
    model_ids = [find_name(name, model_names) for name in data_names]
    mapping = np.array([-1 if model_id is None else model_id for model_id in model_ids])
    match_counts = Counter(model_ids)
    # A class without boxes is unmapped if another class matches the same class of the model.
    mapping[
        [
            data_id
            for data_id, model_id in enumerate(model_ids)
            if data_id not in used_ids and match_counts[model_id] > 1
        ]
    ] = -1
    match_counts = Counter(mapping[mapping >= 0].tolist())
    if duplicate_names := [
        name
        for name, model_id in zip(data_names, model_ids, strict=True)
        if match_counts[model_id] > 1
    ]:
        message = f"{' and '.join(duplicate_names)} are spellings of the same class of the model"
        return mapping, [Problem(source, message, "merge them with --rename OLD=NEW", fatal=True)]
    if missing_names := [
        name
        for data_id, name in enumerate(data_names)
        if model_ids[data_id] is None and data_id in used_ids
    ]:
        message = (
            f"the model has no class {format_name_list(missing_names)}; "
            f"it has {format_name_list(model_names)}"
        )
        hint = f"{_NAMES_HINT}; `eval --classes` evaluates a subset of the classes"
        return mapping, [Problem(source, message, hint, fatal=True)]
    return mapping, []


def _check_match_by_id(split: Split, model_names: Names | None, class_count: int) -> list[Problem]:
    source, declared_count = str(split.source), len(split.names or ()) or split.class_count
    if declared_count and declared_count != class_count:
        message = f"the data has {declared_count} classes, but the model has {class_count}"
        return [Problem(source, message, _NAMES_HINT, fatal=True)]
    problems = list(find_class_range_problems(split.samples, class_count, "the model"))
    if model_names:
        message = (
            "the data has no class names, so its ids are matched by number to the model's "
            f"{format_name_list(model_names)}"
        )
        problems.append(Problem(source, message, "put its names in a classes.txt"))
    elif split.names and not split.has_class_order and class_count > 1:
        message = (
            f"the model has no names, so it is matched by number to {format_name_list(split.names)}"
        )
        problems.append(Problem(source, message, _NAMES_HINT))
    return problems


def concat_splits(splits: Sequence[Split]) -> Split:
    """Concatenate `splits`, joining their classes by name.

    An image that is in several splits is included once, with the objects that each of them labels.
    """
    if unnamed_sources := [split.source for split in splits if not split.names]:
        message = "the data set has no class names, which joining data sets requires"
        raise DarknetError(unnamed_sources[0], message, "put its names in a classes.txt")
    result = Split(splits[0].source, names=merge_names(split.names or () for split in splits))
    samples, index_by_hash = result.samples, dict[str, int]()
    for split in splits:
        mapping, problems = match_classes(split, result.names, len(result.names or ()))
        result.problems.extend(split.problems + problems)
        earlier_indices = dict(index_by_hash)
        for sample, digest in zip(
            split.map_classes(mapping, None).samples, hash_samples(split.samples), strict=True
        ):
            if (index := earlier_indices.get(digest)) is not None:
                samples[index] = _merge_duplicate_boxes(samples[index], sample)
            else:
                index_by_hash[digest] = len(samples)
                samples.append(sample)
    return result


def _merge_duplicate_boxes(sample: Sample, duplicate: Sample) -> Sample:
    """Return `sample` with the boxes of `duplicate` that mark other objects than its own."""
    is_same_object = compute_iou(duplicate.boxes[:, None], sample.boxes) > SAME_OBJECT_IOU
    is_new = ~(is_same_object & (duplicate.class_id[:, None] == sample.class_id)).any(1)
    arrays: dict[str, Any] = {
        name: np.concatenate([getattr(sample, name), getattr(duplicate, name)[is_new]])
        for name in PER_BOX_FIELDS
    }
    return replace(sample, **arrays)
