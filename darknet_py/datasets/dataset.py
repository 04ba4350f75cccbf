"""`Dataset`, the common interface to all label formats."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from darknet_py.base.errors import DarknetError, suggest_match
from darknet_py.base.files import translate_os_errors
from darknet_py.datasets.checks import check_split, find_name_problems
from darknet_py.datasets.formats.annotation import PathFormat
from darknet_py.datasets.layout.conventions import parse_split_name
from darknet_py.datasets.layout.schema import Layout
from darknet_py.datasets.options import DataOptions
from darknet_py.datasets.renaming import apply_renames, rename_classes
from darknet_py.datasets.samples import Split
from darknet_py.models.names import create_numeric_names


class Dataset:
    """Labelled images in named splits. Each split is validated on first use."""

    def __init__(
        self, layout: Layout, options: DataOptions | None = None, decode: bool = False
    ) -> None:
        """`options` are those with which `layout` was found. Their renames are applied here."""
        self.layout, self.options, self._decode = layout, options or DataOptions(), decode
        self.source, self.format, self.names = layout.source, layout.format.name, layout.names
        rank_by_name = {"train": 0, "valid": 1, "test": 2}
        self.split_names = sorted(
            [*layout.splits, *layout.lazy_splits],
            key=lambda name: rank_by_name.get(name, len(rank_by_name)),
        )
        self._splits: dict[str, Split] = {}
        self.original_names, self._new_ids = layout.names, None
        if renames := self.options.get("rename"):
            self.original_names = layout.names or create_numeric_names(self.class_count)
            self._new_ids, self.names = rename_classes(self.original_names, renames)
            if not layout.names and all(name.isdecimal() for name in self.names):
                # The classes are still matched by id, so a new name is a new id.
                self._new_ids = np.array([*map(int, self.names), -1])[self._new_ids]
                self.names = None
            self._splits = {name: self._rename_split(split) for name, split in self._splits.items()}
        # The problems that are not specific to a split.
        self.problems = [*layout.problems, *find_name_problems(self.source, self.names)]

    def __repr__(self) -> str:
        return f"<Dataset {self.source}: {self.format}, splits {', '.join(self.split_names)}>"

    def split(self, name: str) -> Split:
        """Return a split, validating it on the first call.

        Args:
            name: One of `split_names`, or an alias such as "val".

        Returns:
            The split's samples, class names and problems.

        Raises:
            DarknetError: The data set has no such split.
        """
        name = name if name in self.split_names else parse_split_name(name) or name
        if name not in self.split_names:
            hint = suggest_match(
                name, self.split_names, f"available splits: {', '.join(self.split_names)}"
            )
            raise DarknetError(self.source, f"the data set has no split named {name}", hint)
        if name not in self._splits:
            layout = self.layout
            try:
                with translate_os_errors(self.source):
                    split = check_split(layout, name, self._decode)
            except DarknetError as error:
                split = Split(self.source, problems=[error.problem])
            split = replace(
                split,
                names=layout.names,
                class_count=layout.class_count,
                has_class_order=layout.has_class_order,
                category_ids=layout.category_ids,
            )
            self._splits[name] = self._rename_split(split)
        return self._splits[name]

    def _rename_split(self, split: Split) -> Split:
        if self._new_ids is None:
            return split
        is_classification = isinstance(self.layout.format, PathFormat)
        return apply_renames(split, self._new_ids, self.names, is_classification)

    def load_split(self, name: str) -> Split:
        """Return `split(name)` with the data set's `problems` prepended to the split's."""
        split = self.split(name)
        return replace(split, problems=self.problems + split.problems)

    def iterate_image_paths(self) -> Iterator[Path]:
        """Yield the image paths of the listed splits, without validating them."""
        return (entry.image_path for entry in self.layout.iterate_entries())

    @property
    def training_split(self) -> str | None:
        """The name of the split to train on, which is never "valid" or "test"."""
        return next((name for name in self.split_names if name not in ("valid", "test")), None)

    @property
    def main_split(self) -> str:
        return self.training_split or self.split_names[0]

    @property
    def class_count(self) -> int:
        if self._new_ids is not None and not self.names:
            return int(self._new_ids.max()) + 1
        if declared_count := len(self.names or ()) or self.layout.class_count:
            return declared_count
        samples = (sample for name in self.split_names for sample in self.split(name).samples)
        return 1 + max((int(sample.class_id.max(initial=0)) for sample in samples), default=0)
