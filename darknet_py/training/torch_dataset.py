"""Any DATA as a torch Dataset, for programs that have a custom training loop."""

from collections.abc import Sequence
from typing import Unpack

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils import data as torch_data

from darknet_py.base.errors import DarknetError, report_problems
from darknet_py.base.files import PathLike
from darknet_py.datasets.class_mapping import convert_to_model_classes
from darknet_py.datasets.dataset import Dataset
from darknet_py.datasets.factory import open_dataset_for_graph
from darknet_py.datasets.holdout import choose_split
from darknet_py.datasets.layout.conventions import parse_split_name
from darknet_py.datasets.options import DataOptions
from darknet_py.media.images import read_image
from darknet_py.media.resizing import prepare_network_input
from darknet_py.network.settings import Augmentation
from darknet_py.nn.darknet import unwrap_model
from darknet_py.training.augment.detection import BoxedImage, DetectionAugmenter, concat_labels
from darknet_py.training.callbacks import Transform


class DetectionDataset(torch_data.Dataset):
    """One split's images at a model's input size, with labels in the model's classes.

    An item is a (C, H, W) RGB image in 0..1, and (N, 5) rows of class, cx, cy, w, h in fractions.
    A crowd or a difficult box has the class -1, which `Loss` takes as a region to ignore.

    Args:
        data: A data set or its path.
        model: The `Darknet` module.
        split: The split's name.
        augment: Whether to augment with the cfg's settings; by default, only for the train split.
            A function, like `train`'s `transform`, replaces that augmentation.
        **data_options: `images`, `format`, `valid` and `rename`, as for `open_dataset`.

    Raises:
        DarknetError: The data is invalid, or its classes do not match the model's.
    """

    def __init__(
        self,
        data: PathLike | Dataset,
        model: nn.Module,
        split: str = "train",
        *,
        augment: bool | Transform | None = None,
        **data_options: Unpack[DataOptions],
    ) -> None:
        network = unwrap_model(model)
        graph = self.graph = network.graph
        if not graph.heads:
            raise DarknetError(graph.config.source, "the model has no detection head")
        _, data_split = choose_split(open_dataset_for_graph(graph, data, **data_options), split)
        report_problems(data_split.problems)
        data_split = convert_to_model_classes(data_split, network.names, graph.classes)
        self.names, self.samples = data_split.names, data_split.samples
        self._augment = parse_split_name(split) == "train" if augment is None else augment
        settings = Augmentation.read(
            graph.get_section_reader(), graph.get_section_reader(max(graph.heads))
        )
        self._augmenter = DetectionAugmenter(self.samples, graph, settings)

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        sample = self.samples[index]  # raises the IndexError that ends a for loop
        transform = self._augment if callable(self._augment) else None
        if transform is None and self._augment:
            # The seed is drawn from torch, which a DataLoader seeds for each worker and epoch.
            rng = np.random.default_rng(int(torch.randint(2**62, ())))
            example = self._augmenter(index, self.graph.input.size, rng)
        else:
            image, resize = prepare_network_input(
                read_image(sample.image, self.graph.input.c), self.graph
            )
            boxes, class_id = sample.get_targets()
            example = BoxedImage(image, resize.map_boxes_to_input(boxes), class_id).to_example()
        image, labels = self._augmenter.apply_transform(example, transform)
        image_tensor = torch.from_numpy(image).permute(2, 0, 1).contiguous() / 255
        return image_tensor, torch.from_numpy(labels).float()


def collate(items: Sequence[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
    """Combine items into a batch. Pass this to a DataLoader as `collate_fn`.

    Args:
        items: (image, labels) pairs of a `DetectionDataset`.

    Returns:
        (N, C, H, W) images, and the (M, 6) targets that `Loss` takes.
    """
    images, labels = zip(*items, strict=True)
    targets = concat_labels([np.asarray(rows) for rows in labels])
    return torch.stack(images), torch.from_numpy(targets).float()
