"""Fitting anchors to a data set's boxes, and comparing them with a model's anchors."""

from pathlib import Path
from typing import Unpack

import numpy as np

from darknet_py.base.errors import DarknetError, report_problems
from darknet_py.base.files import PathLike
from darknet_py.datasets.dataset import Dataset
from darknet_py.datasets.factory import open_dataset
from darknet_py.datasets.options import DataOptions
from darknet_py.datasets.samples import Sample
from darknet_py.media.resizing import Resize
from darknet_py.models.model import ModelLike, open_model
from darknet_py.network.config import Config
from darknet_py.network.config_edits import set_anchors
from darknet_py.network.graph import Graph
from darknet_py.network.sizes import Size, parse_size
from darknet_py.yolo.anchors import AnchorFit, cluster_anchors, compute_mean_iou
from darknet_py.yolo.boxes import get_sizes


def fit_anchors(
    data: PathLike | Dataset,
    count: int = 9,
    size: Size = 416,
    *,
    split: str | None = None,
    letter_box: bool = False,
    seed: int = 0,
    **data_options: Unpack[DataOptions],
) -> AnchorFit:
    """Fit anchors to the boxes of a data set.

    Args:
        data: A data set or its path.
        count: The number of anchors.
        size: The network's input size in pixels.
        split: The split's name. The default is the training split.
        letter_box: Whether images are letterboxed to `size` instead of stretched.
        seed: The random seed of the clustering.
        **data_options: `images`, `format`, `valid` and `rename`, as for `open_dataset`.

    Returns:
        An `AnchorFit` with the anchors in input pixels and their mean IoU with the boxes.

    Raises:
        DarknetError: The data or an argument is invalid.
    """
    dataset = open_dataset(data, **data_options)
    labels = dataset.load_split(split or dataset.main_split)
    report_problems(labels.problems)
    return cluster_anchors(
        compute_box_shapes(labels.samples, parse_size(size), letter_box), count, seed
    )


def refit_anchors(
    model: ModelLike,
    data: PathLike | Dataset,
    *,
    split: str | None = None,
    seed: int = 0,
    **data_options: Unpack[DataOptions],
) -> tuple[AnchorFit, AnchorFit, Config]:
    """Fit new anchors for a model's heads, at its input size.

    Args:
        model: Any MODEL.
        data: A data set or its path.
        split: The split's name. The default is the training split.
        seed: The random seed of the clustering.
        **data_options: `images`, `format`, `valid` and `rename`, as for `open_dataset`.

    Returns:
        The fit of the current anchors, the fit of the new ones, and the cfg with the new ones.

    Raises:
        DarknetError: The model or the data is invalid, or the model has no detection head.
    """
    graph = open_model(model).graph
    if not graph.heads:
        raise DarknetError(graph.config.source, "the cfg has no detection head, and so no anchors")
    anchor_count, size = count_anchors(graph), graph.input.size
    new_fit = fit_anchors(
        data,
        anchor_count,
        size,
        split=split,
        letter_box=graph.letter_box,
        seed=seed,
        **data_options,
    )
    old_anchors = get_active_anchors(graph)
    old_fit = AnchorFit(old_anchors, compute_mean_iou(new_fit.shapes, old_anchors), new_fit.shapes)
    return old_fit, new_fit, set_anchors(graph, new_fit.anchors.tolist())


def get_active_anchors(graph: Graph) -> np.ndarray:
    """Return (N, 2) anchors in input pixels, one for each `mask` entry of each trainable head."""
    heads = graph.trainable_heads.items()
    return np.array(
        [
            graph.get_pixel_anchors(layer_index)[anchor_index]
            for layer_index, head in heads
            for anchor_index in head.mask
        ]
    )


def count_anchors(graph: Graph) -> int:
    """Return the total length of the trainable heads' masks."""
    return sum(len(head.mask) for head in graph.trainable_heads.values())


def compute_box_shapes(
    samples: list[Sample], size: tuple[int, int], letter_box: bool
) -> np.ndarray:
    """Return (N, 2) box widths and heights in pixels of a network input of `size`."""
    return np.concatenate(
        [
            get_sizes(sample.get_objects()[0])
            * Resize.from_sizes(sample.width, sample.height, size, letter_box).scaled
            for sample in samples
        ]
    )


def plot_anchors(fit: AnchorFit, path: Path) -> None:
    from darknet_py.media.charts import create_chart

    with create_chart(path, 6, 6) as figure:
        axes = figure.subplots()
        shapes = fit.shapes[:: len(fit.shapes) // 20_000 + 1]
        axes.scatter(shapes[:, 0], shapes[:, 1], s=5, alpha=0.3, linewidths=0, label="boxes")
        axes.scatter(*fit.anchors.T, marker="x", color="crimson", label="anchors")
        axes.set(xlabel="width in input pixels", ylabel="height", xlim=0, ylim=0)
        axes.set_title(f"Mean IoU {fit.mean_iou:.3f}")
        axes.legend()
