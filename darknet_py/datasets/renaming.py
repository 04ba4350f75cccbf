"""`--rename`: renaming, merging and dropping the classes of a data set."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

import numpy as np

from darknet_py.base.errors import DarknetError, suggest_match
from darknet_py.datasets.samples import PER_BOX_FIELDS, Sample, Split
from darknet_py.models.names import Names, clean_names, find_name, format_name_list


def rename_classes(names: Names, renames: Mapping[str, str]) -> tuple[np.ndarray, Names]:
    """Return the new id of each of `names`, or -1 if it is dropped, and the new names.

    All renames apply at once, so two classes can be swapped. A merged class takes the first id.
    """
    new_names = list(names)
    for old_name, new_name in renames.items():
        if (class_id := find_name(str(old_name), names)) is not None:
            for index in (index for index, name in enumerate(names) if name == names[class_id]):
                new_names[index] = clean_names([new_name])[0] if str(new_name or "").strip() else ""
    class_ids = {name: index for index, name in enumerate(dict.fromkeys(filter(None, new_names)))}
    if not class_ids:
        raise DarknetError("--rename", "every class would be dropped", "keep at least one")
    return np.array([class_ids.get(name, -1) for name in new_names]), tuple(class_ids)


def check_old_names(renames: Iterable[str], names: Names) -> None:
    for old_name in map(str, renames):
        if find_name(old_name, names) is None:
            hint = suggest_match(old_name, names, f"its classes are {format_name_list(names)}")
            raise DarknetError("--rename", f"the data has no class {old_name}", hint)


def apply_renames(
    split: Split, new_ids: np.ndarray, names: Names | None, is_classification: bool
) -> Split:
    samples = split.map_classes(new_ids, names).samples
    samples = [sample for sample in samples if len(sample.boxes) or not is_classification]
    return replace(
        split,
        samples=list(map(_remove_duplicate_boxes, samples)),
        names=names,
        class_count=None,
        category_ids=None,
    )


def _remove_duplicate_boxes(sample: Sample) -> Sample:
    """Keep one of the boxes that differed only in classes that have been merged."""
    rows = map(tuple, np.column_stack([sample.boxes, sample.class_id]).tolist())
    indices = sorted({row: index for index, row in enumerate(rows)}.values())
    if len(indices) == len(sample.boxes):
        return sample
    return replace(sample, **{name: getattr(sample, name)[indices] for name in PER_BOX_FIELDS})
