"""The predictions of one head for a batch, as torch tensors."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from darknet_py.base.errors import DarknetError
from darknet_py.network.graph import Graph
from darknet_py.network.heads import Head
from darknet_py.network.layers import Shape
from darknet_py.yolo.box_coder import Grid, decode_boxes, flatten_predictions, make_grid
from darknet_py.yolo.boxes import to_corners


@dataclass(frozen=True)
class HeadOutput:
    head: Head
    predictions: Tensor  # (images, predictions, values) in float32
    grid: Grid
    map_shape: Shape  # of the head's map
    input_shape: Shape  # of the network's input
    seen: int | None = None  # Darknet's count of the images trained on, if available

    def decode_corners(self) -> Tensor:
        """Return (images, predictions, 4) corners in fractions of the input."""
        return to_corners(*decode_boxes(self.predictions, self.grid, self.head, torch), torch)

    def to_tensor(self, array: np.ndarray) -> Tensor:
        """Copy `array` to the device of `predictions`, as int64 (integers) or float32."""
        dtype = torch.int64 if array.dtype.kind == "i" else torch.float32
        device = self.predictions.device
        # Only CUDA keeps the source of a non-blocking copy alive until the copy completes.
        return torch.tensor(array, dtype=dtype).to(device, non_blocking=device.type == "cuda")


def read_head_outputs(
    graph: Graph, maps: list[Tensor], size: tuple[int, int] | None = None, seen: int | None = None
) -> list[HeadOutput]:
    """Return a HeadOutput for each of `maps`. Without `size`, infer it from the first map."""
    _check_maps(graph, maps)
    input_shape = graph.infer_input_shape(Shape(*maps[0].shape[1:]))
    if size is not None and size != input_shape.size:
        if graph.resize_input(*size).outputs[0].shape != maps[0].shape[1:]:
            message = f"an input of {size[0]}x{size[1]} does not produce maps of these shapes"
            raise DarknetError("size", message, "pass the width first; torch has the height first")
        input_shape = input_shape._replace(w=size[0], h=size[1])
    outputs = []
    for raw, head in zip(maps, graph.heads.values(), strict=True):
        map_shape = Shape(*raw.shape[1:])
        grid = _make_device_grid(raw.device, head, map_shape, input_shape)
        predictions = flatten_predictions(raw, head, grid).float()
        outputs.append(HeadOutput(head, predictions, grid, map_shape, input_shape, seen))
    return outputs


def _check_maps(graph: Graph, maps: list[Tensor]) -> None:
    if not graph.heads:
        raise DarknetError(graph.config.source, "the network has no detection head")
    expected_channels = [head.channels for head in graph.heads.values()]
    if [raw.shape[1] if raw.ndim == 4 else None for raw in maps] != expected_channels:
        expected = ", ".join(f"(N, {channel_count}, H, W)" for channel_count in expected_channels)
        actual = ", ".join(str(tuple(raw.shape)) for raw in maps)
        hint = "pass the list that the model returns"
        raise DarknetError("maps", f"expected {expected}, got {actual}", hint)


@lru_cache(256)
@torch.inference_mode(False)  # a grid that is cached during validation is also used in training
def _make_device_grid(
    device: torch.device, head: Head, map_shape: Shape, input_shape: Shape
) -> Grid:
    return Grid(
        *(torch.from_numpy(array).to(device) for array in make_grid(head, map_shape, input_shape))
    )
