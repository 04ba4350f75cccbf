"""Tiled detection: the layout of overlapping tiles, and merging of boxes across tile edges."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from numbers import Real
from typing import Self

import numpy as np

from darknet_py.base.errors import DarknetError
from darknet_py.inference.detections import ScoredBoxes
from darknet_py.media.resizing import PADDING_VALUE
from darknet_py.models.training_metadata import TrainingMetadata
from darknet_py.yolo import TILE_OVERLAP
from darknet_py.yolo.boxes import (
    compute_area,
    compute_enclosing_box,
    compute_intersection,
    compute_iou,
    get_sizes,
)

MIN_TILE_SIDE, MAX_OVERLAP = 32, 0.9
OBJECT_SIZE_MARGIN = 1.5  # a model recognizes objects up to this many times as large as it has seen
MAX_ASPECT_DISTORTION = 5
EDGE_MARGIN = 0.02  # in tile sides; a box this close to an inner tile edge is truncated
MIN_CONTAINMENT = 0.8  # area fraction of a truncated box inside a complete box to merge them


@dataclass(frozen=True)
class Tiling:
    size: tuple[int, int]  # a tile's width and height in image pixels
    overlap: float  # a fraction of `size`
    max_object_size: float  # the longest side in image pixels that the model can recognize

    @classmethod
    def from_options(
        cls,
        size: tuple[int, int] | None,
        overlap: float,
        input_size: tuple[int, int],
        metadata: TrainingMetadata,
    ) -> Self:
        """Without `size`, a tile is resized by the same factors as the training images were."""
        if size and min(size) < MIN_TILE_SIDE:
            message = f"expected width and height >= {MIN_TILE_SIDE}, got {size[0]}x{size[1]}"
            raise DarknetError("tile", message)
        if not (isinstance(overlap, Real) and 0 <= overlap <= MAX_OVERLAP):
            message = f"expected a fraction between 0 and {MAX_OVERLAP}, got {overlap!r}"
            raise DarknetError("--tile-overlap", message, "write 25% as 0.25")
        width, height = (
            max(round(side * factor), MIN_TILE_SIDE)
            for side, factor in zip(input_size, metadata.scale or (1, 1), strict=True)
        )
        # Objects that filled half of a training image may fill a larger image too.
        object_size = metadata.large_object_size or math.inf
        if object_size >= min(width, height) / 2:
            object_size = math.inf
        return cls(size or (width, height), overlap, OBJECT_SIZE_MARGIN * object_size)

    @property
    def has_large_objects(self) -> bool:
        """Whether the model knows objects larger than the overlap, which no tile may contain."""
        return self.max_object_size / OBJECT_SIZE_MARGIN > self.overlap * min(self.size)

    def crop_tile(self, image: np.ndarray, tile: np.ndarray) -> np.ndarray:
        """Return the pixels of `tile`. A narrow strip is padded, which keeps its scale."""
        x1, y1, x2, y2 = tile
        padding = (0, self.size[1] - (y2 - y1)), (0, self.size[0] - (x2 - x1)), (0, 0)
        crop = image[y1:y2, x1:x2]
        return np.pad(crop, padding, constant_values=PADDING_VALUE) if np.any(padding) else crop

    def needs_full_pass(self, boxes: np.ndarray, tiles: np.ndarray) -> np.ndarray:
        """Return which `boxes` of the full image fit in no tile, and have a size that is known.

        In the full image, objects are smaller than in training, so other boxes are mostly false.
        """
        boxes = _clip_to_tiles(boxes, tiles[0])
        is_inside_tile = np.zeros(len(boxes), bool)
        for tile in tiles[1:]:
            is_inside_tile |= (boxes == _clip_to_tiles(boxes, tile)).all(1)
        return ~is_inside_tile & (get_sizes(boxes).max(1) <= self.max_object_size)


def plan_tiles(
    width: int, height: int, tile_size: tuple[int, int], overlap: float = TILE_OVERLAP
) -> np.ndarray:
    """Return (N, 4) integer xyxy regions: the full image, then its tiles if it exceeds one tile."""

    def compute_offsets(length: int, tile_side: int) -> np.ndarray:
        tile_count = int(np.ceil(max(0, length - tile_side) / (tile_side * (1 - overlap)))) + 1
        return np.linspace(0, max(0, length - tile_side), tile_count).round().astype(int)

    tile_width, tile_height = min(tile_size[0], width), min(tile_size[1], height)
    tiles = [
        (x, y, x + tile_width, y + tile_height)
        for y in compute_offsets(height, tile_height)
        for x in compute_offsets(width, tile_width)
    ]
    full_image = (0, 0, width, height)
    return np.array([full_image, *tiles] if len(tiles) > 1 else [full_image])


def has_extreme_aspect_ratio(width: int, height: int, input_size: tuple[int, int]) -> bool:
    """Return whether resizing to `input_size` distorts the image enough for false positives."""
    distortion = width / height * input_size[1] / input_size[0]
    return max(distortion, 1 / distortion) > MAX_ASPECT_DISTORTION


def merge_tile_detections(
    tile_detections: list[ScoredBoxes], tiles: np.ndarray, iou_threshold: float, agnostic: bool
) -> ScoredBoxes:
    """Merge `tile_detections`, in tile pixels, into image pixels, in descending order of score."""
    tile_detections = [
        detections.select_rows(~_has_better_tile(detections.boxes, tile, tiles))
        for detections, tile in zip(tile_detections, tiles, strict=True)
    ]
    boxes, scores, class_id = map(np.concatenate, zip(*tile_detections, strict=True))
    tile_indices = np.repeat(
        np.arange(len(tiles)), [len(detections.boxes) for detections in tile_detections]
    )
    boxes += tiles[tile_indices][:, [0, 1, 0, 1]]
    group_ids = np.zeros_like(class_id) if agnostic else class_id
    kept_indices, boxes = merge_tile_boxes(
        boxes, scores, group_ids, tile_indices, tiles, iou_threshold
    )
    order = np.argsort(-scores[kept_indices], kind="stable")
    return ScoredBoxes(boxes[order], scores[kept_indices[order]], class_id[kept_indices[order]])


def _has_better_tile(boxes: np.ndarray, tile: np.ndarray, tiles: np.ndarray) -> np.ndarray:
    """Return which `boxes` are near an inner edge of their `tile`, and well inside another tile."""
    boxes = _clip_to_tiles(boxes + tile[[0, 1, 0, 1]], tile)
    candidate_tiles = np.vstack([tile, tiles[1:][compute_intersection(tile, tiles[1:]) > 0]])
    # (boxes, tiles, 4) distances to each edge, in tile sides
    distances = (boxes[:, None] - candidate_tiles) * (1, 1, -1, -1) / np.tile(get_sizes(tile), 2)
    margins = np.where(candidate_tiles == tiles[0], np.inf, distances).min(2)
    # With the factor 2, two tiles whose boxes differ slightly cannot both defer to the other.
    return (margins[:, 0] < EDGE_MARGIN) & (margins.max(1) > 2 * EDGE_MARGIN)


def merge_tile_boxes(
    boxes: np.ndarray,
    scores: np.ndarray,
    class_id: np.ndarray,
    tile_indices: np.ndarray,
    tiles: np.ndarray,
    iou_threshold: float,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices of the detections that are kept, and their merged boxes.

    Args:
        boxes: (N, 4) corners in pixels of the full image.
        scores: (N,) confidences.
        class_id: (N,) class ids. Only boxes of the same class are merged.
        tile_indices: (N,) the index in `tiles` of the tile in which each box was detected.
        tiles: (T, 4) corners, from `plan_tiles`.
        iou_threshold: The IoU above which two boxes are the same object.
    """
    tile_boxes = tiles[tile_indices].astype(np.float32)
    boxes = boxes.clip(tile_boxes[:, [0, 1, 0, 1]], tile_boxes[:, [2, 3, 2, 3]])
    margins = EDGE_MARGIN * np.tile(tile_boxes[:, 2:] - tile_boxes[:, :2], 2)
    is_truncated = ((abs(boxes - tile_boxes) < margins) & (tile_boxes != tiles[0])).any(1)
    scores = np.where(is_truncated, scores / 2, scores)  # prefer complete boxes
    kept_indices, is_pending = [], np.ones(len(boxes), bool)
    get_neighbor_indices = _create_neighbor_lookup(tile_indices, tiles)
    for best_index in np.argsort(-scores, kind="stable").tolist():
        if not is_pending[best_index]:
            continue
        kept_indices.append(best_index)
        is_pending[best_index] = False
        candidate_indices = get_neighbor_indices(tile_indices[best_index])
        candidate_indices = candidate_indices[
            is_pending[candidate_indices] & (class_id[candidate_indices] == class_id[best_index])
        ]
        overlap_indices = candidate_indices[
            compute_intersection(boxes[best_index], boxes[candidate_indices]) > 0
        ]
        if not len(overlap_indices):
            continue
        # Two boxes are the same object if they match within the overlap of their tiles.
        clipped_iou = compute_iou(
            _clip_to_tiles(boxes[best_index], tile_boxes[overlap_indices]),
            _clip_to_tiles(boxes[overlap_indices], tile_boxes[best_index]),
        )
        full_iou = compute_iou(boxes[best_index], boxes[overlap_indices])
        match_iou = np.asarray(
            np.where(
                is_truncated[best_index] | is_truncated[overlap_indices], clipped_iou, full_iou
            )
        )
        # A small truncated object is complete in another tile, so its fragment can be discarded.
        intersections = compute_intersection(boxes[best_index], boxes[overlap_indices])
        is_contained = intersections > MIN_CONTAINMENT * compute_area(boxes[overlap_indices])
        duplicate_indices = overlap_indices[
            (match_iou > iou_threshold)
            | (is_contained & is_truncated[overlap_indices] & ~is_truncated[best_index])
        ]
        if is_truncated[best_index]:
            for fragment_index in duplicate_indices[
                scores[duplicate_indices] > scores[best_index] / 2
            ]:
                boxes[best_index] = compute_enclosing_box(boxes[best_index], boxes[fragment_index])
        is_pending[duplicate_indices] = False
    order = np.array(kept_indices, int)
    order = order[compute_area(boxes[order]) > 0]
    return order, boxes[order]


def _create_neighbor_lookup(
    tile_indices: np.ndarray, tiles: np.ndarray
) -> Callable[[int], np.ndarray]:
    """Return a function from a tile index to the box indices of the tiles that overlap it."""
    box_counts = np.bincount(tile_indices, minlength=len(tiles))
    box_indices_by_tile = np.split(
        np.argsort(tile_indices, kind="stable"), np.cumsum(box_counts)[:-1]
    )

    @cache
    def get_neighbor_indices(tile_index: int) -> np.ndarray:
        overlapping_tiles = np.flatnonzero(compute_intersection(tiles[tile_index], tiles) > 0)
        return np.concatenate(
            [
                box_indices_by_tile[neighbor_index]
                if neighbor_index != tile_index
                else tile_indices[:0]
                for neighbor_index in overlapping_tiles
            ]
        )

    return get_neighbor_indices


def _clip_to_tiles(boxes: np.ndarray, tile_boxes: np.ndarray) -> np.ndarray:
    return np.clip(boxes, tile_boxes[..., [0, 1, 0, 1]], tile_boxes[..., [2, 3, 2, 3]])
