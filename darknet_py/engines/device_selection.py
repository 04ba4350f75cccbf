"""Thresholding a batch's maps on their device, so that only candidates are copied to the host.

Asking a GPU how many there are would make the host wait twice. So a likely number of rows is
copied together with the true number, and only if that is larger are they copied again.
"""

import math

import numpy as np
import torch
from torch import Tensor

from darknet_py.network.heads import Head
from darknet_py.yolo.box_coder import Grid, flatten_predictions
from darknet_py.yolo.candidates import Selection, is_candidate

MIN_ROWS_PER_IMAGE = 16  # for each head
GROWTH_MARGIN = 1.5  # over the number of candidates in the previous batch


class DeviceSelector:
    def __init__(self, grids: list[tuple[Head, Grid]]) -> None:
        self._grids = grids
        self._previous_conf, self._expected_counts = math.nan, [0.0] * len(grids)  # per image

    def __call__(self, maps: list[Tensor], conf: float) -> list[tuple[Selection, ...]] | None:
        """Return each image's selection for each head, or None if a value is not finite."""
        image_count = len(maps[0])
        predictions = [
            flatten_predictions(raw, head, grid).flatten(0, 1)
            for raw, (head, grid) in zip(maps, self._grids, strict=True)
        ]
        masks = [
            is_candidate(rows[:, : head.layout.objectness + 1].float(), head, conf, torch)
            for rows, (head, _) in zip(predictions, self._grids, strict=True)
        ]
        is_finite = torch.stack([raw.isfinite().all() for raw in maps]).all()
        summary = torch.stack([is_finite.int(), *(mask.sum().int() for mask in masks)])
        expected_counts = self._expected_counts if conf == self._previous_conf else [0] * len(maps)
        capacities = [
            math.ceil(image_count * max(count, MIN_ROWS_PER_IMAGE)) for count in expected_counts
        ]
        (is_finite, *counts), heads = _copy_rows(summary, predictions, masks, capacities)
        if not is_finite:
            return None
        if any(np.greater(counts, capacities)):
            _, heads = _copy_rows(summary, predictions, masks, counts)
        self._previous_conf = conf
        self._expected_counts = [GROWTH_MARGIN * count / image_count for count in counts]
        selections_by_head = [
            _split_by_image(indices[:count], rows[:count], image_count, len(grid.cell))
            for (indices, rows), count, (_, grid) in zip(heads, counts, self._grids, strict=True)
        ]
        return list(zip(*selections_by_head, strict=True))


def _copy_rows(
    summary: Tensor, predictions: list[Tensor], masks: list[Tensor], capacities: list[int]
) -> tuple[np.ndarray, list[Selection]]:
    """In one transfer, copy `summary`, and each head's first rows with those of its mask first."""
    tensors = [summary]
    for rows, mask, capacity in zip(predictions, masks, capacities, strict=True):
        indices = (~mask).byte().argsort(stable=True)[:capacity]
        tensors += [indices.int(), rows[indices].float().view(torch.int32)]
    flat = torch.cat([tensor.flatten() for tensor in tensors]).cpu()
    host_summary, *arrays = (
        part.view(tensor.shape).numpy()
        for part, tensor in zip(flat.split([x.numel() for x in tensors]), tensors, strict=True)
    )
    pairs = zip(arrays[::2], arrays[1::2], strict=True)
    return host_summary, [Selection(indices, rows.view(np.float32)) for indices, rows in pairs]


def _split_by_image(
    indices: np.ndarray, rows: np.ndarray, image_count: int, prediction_count: int
) -> list[Selection]:
    """`indices` ascend through the predictions of all images."""
    starts = indices.searchsorted(np.arange(1, image_count) * prediction_count)
    parts = zip(np.split(indices % prediction_count, starts), np.split(rows, starts), strict=True)
    return [Selection(*part) for part in parts]
