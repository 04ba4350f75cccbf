"""Inference on preprocessed arrays of any input size."""

from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from darknet_py.base.errors import DarknetError, report_problems
from darknet_py.base.files import PathLike
from darknet_py.engines.engine import Engine, open_engine, require_finite
from darknet_py.models.model import Model
from darknet_py.network.config import Config
from darknet_py.network.graph import build_graph
from darknet_py.network.heads import Head
from darknet_py.yolo.box_coder import Grid, make_head_grids

MAX_CACHED_ENGINES = 3  # one per input size; each engine holds a copy of the weights


class NetworkOutput(NamedTuple):
    maps: list[np.ndarray]
    grids: list[tuple[Head, Grid]]


class DynamicShapeModel:
    """An fp32 model with an unmodified cfg. It creates an engine per input size on first use."""

    def __init__(self, model: Model, device: str) -> None:
        self.model, self.device = model, device
        self._get_engine = lru_cache(MAX_CACHED_ENGINES)(self._create_engine)

    def __reduce__(self) -> tuple:
        return DynamicShapeModel, (self.model, self.device)

    def __call__(self, batch: np.ndarray) -> NetworkOutput:
        """Run the network on `batch`, which is (N, C, H, W) RGB in 0..1."""
        graph = self.model.graph
        if batch.ndim != 4 or batch.shape[1] != graph.input.c or not len(batch):
            message = f"expected an input of shape (N, {graph.input.c}, H, W), got {batch.shape}"
            raise DarknetError(graph.config.source, message)
        engine, grids = self._get_engine(batch.shape[3], batch.shape[2])
        maps = engine(np.ascontiguousarray(batch, np.float32))
        require_finite(maps, graph, engine.precision)
        return NetworkOutput(maps, grids)

    def _create_engine(self, width: int, height: int) -> tuple[Engine, list[tuple[Head, Grid]]]:
        graph = self.model.graph.resize_input(width, height)
        model = Model(graph, weights=self.model.weights)
        return open_engine(
            model, "auto", self.device, "fp32", has_uint8_input=False
        ), make_head_grids(graph)


def open_cfg_and_weights(cfg: PathLike, weights: PathLike, extra_keys: Iterable[str] = ()) -> Model:
    """Load only `cfg` and `weights`. Like Darknet and OpenCV, do not correct the anchor mask.

    `extra_keys` are keys of [yolo] that the caller reads, so they are not reported as unknown.
    """
    graph = build_graph(Config.read(cfg))
    prefixes = tuple(f"unknown key {key} in [yolo]" for key in extra_keys)
    report_problems(x for x in graph.problems if not x.message.startswith(prefixes))
    return Model(graph, weights=Path(weights).absolute()).load_into_memory(correct_mask=False)
