"""Figures of a detector: its network, one cell's anchors, and the target assignment."""

from collections.abc import Callable
from functools import partial
from itertools import cycle
from pathlib import Path
from typing import Any, Unpack

import numpy as np
import torch
from matplotlib.patches import FancyArrowPatch, Patch, Rectangle

from darknet_py.base.errors import DarknetError
from darknet_py.base.files import PathLike
from darknet_py.datasets.dataset import Dataset
from darknet_py.datasets.options import DataOptions
from darknet_py.datasets.samples import has_objects
from darknet_py.media.charts import create_chart
from darknet_py.media.output_manifest import OutputDirectory
from darknet_py.models.model import ModelLike, open_model
from darknet_py.network.graph import Graph
from darknet_py.network.heads import Head
from darknet_py.network.layers import Conv, Layer, Route, Shortcut, Upsample
from darknet_py.network.loss_settings import LossSettings, RegionSettings
from darknet_py.nn.darknet import Darknet
from darknet_py.nn.loss import Loss
from darknet_py.training.torch_dataset import DetectionDataset, collate
from darknet_py.yolo.assignment import (
    assign_in_region,
    assign_to_best_anchor,
    get_prediction_index,
)
from darknet_py.yolo.head_output import HeadOutput, read_head_outputs
from darknet_py.yolo.targets import Targets

POSITIVE_COLOUR, IGNORED_COLOUR, OBJECT_COLOUR = "#1b9e3e", "#f59e0b", "white"
ANCHOR_COLOURS = ("#00e5ff", "#ffea00", "#ff5cf0")

# Legend label, marker and colour by layer type. A layer gets the first type that it matches.
LAYER_STYLES: dict[type[Layer], tuple[str, str, str]] = {
    Conv: ("convolution", "s", "#3b75af"),
    Shortcut: ("shortcut (adds)", "P", "#8c8c8c"),
    Route: ("route (copies or concatenates)", "D", "#f59e0b"),
    Upsample: ("upsample", "^", "#1b9e3e"),
    Head: ("head", "*", "#d62728"),
    Layer: ("other", "o", "#9467bd"),
}


def explain(
    model: ModelLike,
    data: PathLike | Dataset | None = None,
    *,
    out: PathLike,
    force: bool = False,
    **data_options: Unpack[DataOptions],
) -> list[Path]:
    """Draw network.png and, with `data`, anchors.png and slots.png.

    Args:
        model: A bundled name, a model's file or a run directory.
        data: A data set. Its first image with objects shows the anchors and the target assignment.
        out: The output directory.
        force: Overwrite existing files in `out` that have other content.
        **data_options: `images`, `format`, `valid` and `rename`, as for `open_dataset`.

    Returns:
        The paths of the figures.

    Raises:
        DarknetError: The model or the data is invalid, `data` has no boxes, or a file in `out`
            would be overwritten without `force`.
    """
    model = open_model(model)
    writers: dict[str, Callable[[Path], None]] = {"network.png": partial(draw_network, model.graph)}
    if data is None:
        return OutputDirectory(out, force=force).write_files(writers)
    with torch.random.fork_rng([]):  # layer initialization must not change the RNG state
        network = Darknet(model.load_into_memory()).eval()
    loss, dataset = (
        Loss(network, "darknet"),
        DetectionDataset(data, network, augment=False, **data_options),
    )
    labelled_indices = [
        index for index, sample in enumerate(dataset.samples) if has_objects([sample])
    ]
    if not labelled_indices:
        raise DarknetError(data, "the data set has no boxes to draw")
    images, label_rows = collate([dataset[labelled_indices[0]]])
    with torch.no_grad():
        outputs = read_head_outputs(network.graph, network(images))
    targets = Targets.from_rows(label_rows.numpy(), 1, network.graph.classes)
    image = 0.6 * images[0].mean(0).numpy()  # dim and grey, so that the colours stand out
    writers["anchors.png"] = partial(_draw_anchors, image, outputs, targets)
    trainable_outputs = outputs[-len(loss.settings) :]  # frozen heads come first
    writers["slots.png"] = partial(
        _draw_assignment, image, trainable_outputs, targets, loss.settings
    )
    return OutputDirectory(out, (sample.image for sample in dataset.samples), force).write_files(
        writers
    )


def _draw_anchors(
    image: np.ndarray, outputs: list[HeadOutput], targets: Targets, path: Path
) -> None:
    """Draw, for each head, the anchors of the cell that contains the first object's centre."""
    with create_chart(path, 4 * len(outputs), 4.6) as figure:
        for axes, output in zip(_create_panels(figure, image, outputs), outputs, strict=True):
            _draw_box(axes, targets.centre[0], targets.size[0], OBJECT_COLOUR, "--")
            axes.plot(*targets.centre[0], "o", color=OBJECT_COLOUR, markersize=3)
            anchor_indices = np.arange(len(output.head.mask))
            grid = output.grid.select_predictions(
                get_prediction_index(output, anchor_indices, targets.centre[:1])
            )
            _fill_cell(axes, grid.cell[0].numpy(), output, OBJECT_COLOUR)
            centres = (grid.cell + 0.5) * grid.cell_size
            for centre, size, colour in zip(
                centres.numpy(), grid.anchor.numpy(), cycle(ANCHOR_COLOURS)
            ):
                _draw_box(axes, centre, size, colour)
        figure.suptitle(
            "An object (dashed), the cell that contains its centre, and that cell's anchors"
        )


def _draw_assignment(
    image: np.ndarray,
    outputs: list[HeadOutput],
    targets: Targets,
    settings: list[LossSettings | RegionSettings],
    path: Path,
) -> None:
    """Draw, for each head, the cells with a positive or ignored prediction in the darknet loss."""
    with create_chart(path, 4 * len(outputs), 4.8) as figure:
        panels = _create_panels(figure, image, outputs)
        for axes, output, head_settings in zip(panels, outputs, settings, strict=True):
            if isinstance(head_settings, RegionSettings):
                assignment = assign_in_region(output, targets, head_settings)
            else:
                assignment = assign_to_best_anchor(output, targets, head_settings)
            positives, (is_ignored,) = (
                assignment.positives,
                assignment.is_ignored | assignment.is_in_crowd,
            )
            colours = {
                tuple(cell): IGNORED_COLOUR for cell in output.grid.cell[is_ignored].tolist()
            }
            colours |= {tuple(cell): POSITIVE_COLOUR for cell in positives.grid.cell.tolist()}
            for cell, colour in colours.items():
                _fill_cell(axes, np.array(cell), output, colour)
            for centre, size in zip(targets.centre, targets.size, strict=True):
                _draw_box(axes, centre, size, OBJECT_COLOUR, "--")
        legend = [
            Patch(color=POSITIVE_COLOUR, label="has a positive prediction"),
            Patch(color=IGNORED_COLOUR, label="has an ignored prediction"),
            Patch(fill=False, label="all negative"),
        ]
        figure.legend(handles=legend, loc="outside lower center", ncols=3, frameon=False)
        figure.suptitle("The cells assigned to the objects (dashed)")


def _create_panels(figure: Any, image: np.ndarray, outputs: list[HeadOutput]) -> list[Any]:
    """Return one axes per head, with its grid over `image`, in normalized input coordinates."""
    panels = figure.subplots(1, len(outputs), squeeze=False)[0]
    height, width = image.shape
    for axes, output in zip(panels, outputs, strict=True):
        column_count, row_count = output.map_shape.size
        axes.imshow(image, "gray", vmin=0, vmax=1, extent=(0, 1, 1, 0), aspect=height / width)
        line_style = {"color": "white", "linewidth": 0.4, "alpha": 0.5}
        axes.vlines(np.arange(column_count) / column_count, 0, 1, **line_style)
        axes.hlines(np.arange(row_count) / row_count, 0, 1, **line_style)
        axes.set(xlim=(0, 1), ylim=(1, 0), xticks=[], yticks=[])
        axes.set_title(
            f"stride {width / column_count:.3g}: {column_count}x{row_count} cells", size=10
        )
    return list(panels)


def _draw_box(
    axes: Any, centre: np.ndarray, size: np.ndarray, colour: str, line_style: str = "-"
) -> None:
    (left, top), (width, height) = centre - size / 2, size
    axes.add_patch(
        Rectangle((left, top), width, height, fill=False, color=colour, linestyle=line_style)
    )


def _fill_cell(axes: Any, cell: np.ndarray, output: HeadOutput, colour: str) -> None:
    width, height = output.grid.cell_size.tolist()
    left, top = cell * (width, height)
    axes.add_patch(Rectangle((left, top), width, height, color=colour, alpha=0.75, linewidth=0))


def draw_network(graph: Graph, path: Path) -> None:
    map_sizes = sorted({node.shape.size for node in graph.nodes})
    positions = {node.index: (node.index, map_sizes.index(node.shape.size)) for node in graph.nodes}
    width = min(max(7, 2 + 0.1 * len(positions)), 40)
    with create_chart(path, width, 1.6 + 0.5 * len(map_sizes)) as figure:
        axes = figure.subplots()
        for node in graph.nodes[1:]:
            for input_index in node.inputs:
                curvature = (
                    0
                    if input_index == node.index - 1
                    else -min(0.5, 3 / (node.index - input_index))
                )
                connection_style = f"arc3,rad={curvature}"
                endpoints = positions[input_index], positions[node.index]
                axes.add_patch(
                    FancyArrowPatch(
                        *endpoints,
                        arrowstyle="-",
                        connectionstyle=connection_style,
                        color="#8c8c8c",
                        linewidth=0.7,
                    )
                )
        remaining_nodes = list(graph.nodes)
        for layer_type, (label, marker, colour) in LAYER_STYLES.items():
            points = [
                positions[node.index]
                for node in remaining_nodes
                if isinstance(node.layer, layer_type)
            ]
            remaining_nodes = [
                node for node in remaining_nodes if not isinstance(node.layer, layer_type)
            ]
            if points:
                x, y = zip(*points, strict=True)
                axes.scatter(
                    x,
                    y,
                    130 if layer_type is Head else 22,
                    colour,
                    marker=marker,
                    label=label,
                    zorder=3,
                )
        axes.set_yticks(range(len(map_sizes)), [f"{w}x{h}" for w, h in map_sizes])
        axes.set(xlabel="layer", ylabel="map size", ylim=(-0.5, len(map_sizes) - 0.5))
        axes.set_title(
            f"{Path(graph.config.source).stem} on a {graph.input.w}x{graph.input.h} input"
        )
        axes.spines[["top", "right"]].set_visible(False)
        figure.legend(
            loc="outside lower center", ncols=len(LAYER_STYLES), frameon=False, fontsize=9
        )
