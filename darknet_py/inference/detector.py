"""The engine-independent detection pipeline: resizing, inference, decoding and NMS."""

import os
from collections.abc import Generator, Sequence
from contextlib import closing
from functools import cached_property
from itertools import batched, chain
from numbers import Integral
from typing import Any, NamedTuple, cast

import numpy as np

from darknet_py.base.errors import DarknetError, OnError
from darknet_py.base.parallel import get_core_count, map_ordered
from darknet_py.engines.engine import DeviceEngine, create_not_finite_error, require_finite
from darknet_py.inference.class_options import Classes, Confidence
from darknet_py.inference.detection_filter import DetectionFilter
from darknet_py.inference.detections import Detections, ScoredBoxes
from darknet_py.inference.runner import Runner
from darknet_py.inference.streaming import OVERLAPPING_BATCH_COUNT, Pipeline, map_sources
from darknet_py.inference.tiling import (
    Tiling,
    has_extreme_aspect_ratio,
    merge_tile_detections,
    plan_tiles,
)
from darknet_py.inference.tracking import MIN_TRACKED_CONF, Tracker
from darknet_py.media.arrays import convert_to_image
from darknet_py.media.images import load_image
from darknet_py.media.resizing import Resize, prepare_network_input
from darknet_py.media.sources import Frame
from darknet_py.network.graph import Graph
from darknet_py.network.heads import Head
from darknet_py.network.sizes import Size, parse_size
from darknet_py.yolo import CONF, IOU, TILE_OVERLAP
from darknet_py.yolo.box_coder import Grid, make_head_grids
from darknet_py.yolo.candidates import Candidates, decode_candidates, find_candidates

TILE_BATCH_SIZE = 4


class _Input(NamedTuple):
    content: Any  # the resized pixels and their Resize; with tiling, the pixels as they are
    fields: dict[str, Any]  # those of Detections that describe the image


class Detector(Runner):
    """An object detector. Instances are thread-safe and picklable."""

    def _check_graph(self, graph: Graph) -> None:
        if not graph.heads:
            hint = "use `classify` for a network that ends in [softmax]"
            raise DarknetError(graph.config.source, "the network has no detection head", hint)

    @cached_property
    def _grids(self) -> list[tuple[Head, Grid]]:
        return make_head_grids(self.graph)

    @property
    def size(self) -> tuple[int, int]:
        """The (width, height) of the network input, to which images are resized."""
        return self.graph.input.size

    def __repr__(self) -> str:
        return (
            f"<Detector {self.graph.config.source}: {len(self.names)} classes, "
            f"input {self.size[0]}x{self.size[1]}, {self.engine.name} in {self.engine.precision}>"
        )

    def __call__(
        self,
        image: Any,
        conf: Confidence = CONF,
        iou: float = IOU,
        *,
        classes: Classes | None = None,
        agnostic: bool = False,
        tile: bool | Size = False,
        tile_overlap: float = TILE_OVERLAP,
        rgb: bool = False,
    ) -> Detections:
        """Detect objects in one image.

        Args:
            image: A path, an open file, encoded bytes, a BGR or grayscale array, an RGB tensor or
                a PIL image.
            conf: The confidence threshold in 0..1, a dict of them by class name or id, or the path
                of a thresholds.json.
            iou: The IoU threshold of NMS, in 0..1.
            classes: The class names or ids to keep. None keeps all.
            agnostic: Use class-agnostic NMS: one box per object, with its highest-scoring class.
            tile: Detect in overlapping tiles of this size. True selects the size at which objects
                have the scale that the model was trained at.
            tile_overlap: The minimum overlap of adjacent tiles, as a fraction of their side.
            rgb: Whether an array is in RGB order instead of BGR.

        Returns:
            The detections, in pixels of `image`.

        Raises:
            DarknetError: `image` or an option is invalid, or the output is not finite.
        """
        detection_filter = DetectionFilter.from_options(self.names, conf, iou, classes, agnostic)
        tiling = self.plan_tiling(tile, tile_overlap)
        return self._detect_in_inputs(
            [self._prepare_input(image, tiling, rgb)], detection_filter, tiling, False
        )[0]

    def stream(
        self,
        source: Any,
        conf: Confidence = CONF,
        iou: float = IOU,
        *,
        classes: Classes | None = None,
        agnostic: bool = False,
        tile: bool | Size = False,
        tile_overlap: float = TILE_OVERLAP,
        rgb: bool = False,
        every: int = 1,
        track: bool = False,
        keep_images: bool = False,
        on_error: OnError = None,
        verify_tls: bool = True,
    ) -> Generator[Detections]:
        """Detect objects in every image and video frame of `source`.

        Args:
            source: A directory, a glob, a video, a camera index, a stream URL, an image, or an
                iterable of these.
            conf: The confidence threshold in 0..1, a dict of them by class name or id, or the path
                of a thresholds.json.
            iou: The IoU threshold of NMS, in 0..1.
            classes: The class names or ids to keep. None keeps all.
            agnostic: Use class-agnostic NMS: one box per object, with its highest-scoring class.
            tile: Detect in overlapping tiles of this size. True selects the size at which objects
                have the scale that the model was trained at.
            tile_overlap: The minimum overlap of adjacent tiles, as a fraction of their side.
            rgb: Whether an array is in RGB order instead of BGR.
            every: Process only every Nth frame of a video.
            track: Assign each object one box and a persistent `tracker_id`.
            keep_images: Keep the pixels of image files, so that drawing does not reread them.
            on_error: Called with the error of an unreadable source or a corrupt video, after which
                processing continues.
            verify_tls: False accepts any certificate, such as a camera's self-signed one.

        Yields:
            One `Detections` per image or frame, in input order. Live sources come last.

        Raises:
            DarknetError: An option is invalid, or a source is unreadable and `on_error` is None.
        """
        detection_filter = DetectionFilter.from_options(self.names, conf, iou, classes, agnostic)
        tiling = self.plan_tiling(tile, tile_overlap)
        if not isinstance(every, Integral) or every < 1:
            raise DarknetError("every", f"expected an integer >= 1, got {every!r}")
        tracker = Tracker(detection_filter.thresholds) if track else None
        if track:
            thresholds = detection_filter.thresholds
            thresholds = np.where(thresholds <= 1, thresholds.clip(max=MIN_TRACKED_CONF), np.inf)
            detection_filter = DetectionFilter(thresholds, iou, agnostic=True)

        def prepare_item(item: Any) -> _Input:
            if isinstance(item, Frame):
                prepared = self._prepare_input(item.decode_pixels(), tiling, rgb=False)
                prepared.fields.update(
                    source=str(item.video), frame=item.frame_index, time=item.time
                )
                return prepared
            prepared = self._prepare_input(item, tiling, rgb)
            if prepared.fields["source"] and not keep_images:
                prepared.fields["image"] = None
            return prepared

        def process_batch(inputs: Sequence[_Input], throughput: bool) -> list[Detections]:
            return self._detect_in_inputs(inputs, detection_filter, tiling, throughput)

        # The tiles of one image already fill the batches, and use all cores.
        batch_size, thread_count = (
            (1, 2) if tiling else (self.engine.batch_size, get_core_count() + 1)
        )
        pipeline = Pipeline(prepare_item, process_batch, batch_size, thread_count)
        with closing(map_sources(pipeline, source, every, on_error, verify_tls)) as results:
            for detections in results:
                yield tracker(detections) if tracker else detections

    def plan_tiling(self, tile: bool | Size, overlap: float = TILE_OVERLAP) -> Tiling | None:
        """Return the tiling that the options `tile` and `tile_overlap` select for this model."""
        if not tile and overlap != TILE_OVERLAP:
            raise DarknetError("--tile-overlap", "the option requires tiling", "add --tile")
        if not tile:
            return None
        size = None if tile is True else parse_size(tile)
        return Tiling.from_options(size, overlap, self.size, self.model.training_metadata)

    def _prepare_input(self, source: Any, tiling: Tiling | None, rgb: bool) -> _Input:
        channels = self.graph.input.c
        image = load_image(source, max(channels, 3), rgb)  # in color, for drawing
        height, width, _ = image.shape
        source_path = os.fspath(source) if isinstance(source, str | os.PathLike) else ""
        fields = {"width": width, "height": height, "source": source_path, "image": image}
        pixels = convert_to_image(image, channels)
        return _Input(pixels if tiling else prepare_network_input(pixels, self.graph), fields)

    def _detect_in_inputs(
        self,
        inputs: Sequence[_Input],
        detection_filter: DetectionFilter,
        tiling: Tiling | None,
        throughput: bool,
    ) -> list[Detections]:
        contents = [content for content, _ in inputs]
        if tiling:
            results = [self._detect_in_tiles(image, detection_filter, tiling) for image in contents]
        else:
            results = self._detect_in_batch(contents, detection_filter, throughput)
        return [
            Detections(*scored_boxes, self.names, **fields)
            for scored_boxes, (_, fields) in zip(results, inputs, strict=True)
        ]

    def _detect_in_batch(
        self,
        resized_images: Sequence[tuple[np.ndarray, Resize]],
        detection_filter: DetectionFilter,
        throughput: bool,
    ) -> list[ScoredBoxes]:
        inputs, resizes = zip(*resized_images, strict=True)
        batch = inputs[0][None] if len(inputs) == 1 else np.stack(inputs)  # a view avoids a copy
        candidates = self._find_candidates(batch, detection_filter.conf, throughput)
        results = []
        for (boxes, scores, _), resize in zip(candidates, resizes, strict=True):
            boxes = resize.map_boxes_to_source(boxes)
            normalized_boxes = boxes / np.array(resize.source * 2, np.float32)
            row_indices, class_id = detection_filter.select_detections(
                normalized_boxes, scores, self.graph.nms_beta
            )
            results.append(ScoredBoxes(boxes[row_indices], scores[row_indices, class_id], class_id))
        return results

    def _find_candidates(
        self, batch: np.ndarray, conf: float, throughput: bool
    ) -> list[Candidates]:
        if self.engine.batch_size > 1:
            selections = cast(DeviceEngine, self.engine).select_predictions(batch, conf)
            if selections is None:
                raise create_not_finite_error(self.graph, self.engine.precision)
            return [decode_candidates(selection, self._grids) for selection in selections]
        maps = self.engine(batch, throughput)
        require_finite(maps, self.graph, self.engine.precision)
        return [
            find_candidates([head_map[index] for head_map in maps], self._grids, conf)
            for index in range(len(batch))
        ]

    def _detect_in_tiles(
        self, image: np.ndarray, detection_filter: DetectionFilter, tiling: Tiling
    ) -> ScoredBoxes:
        height, width, _ = image.shape
        tiles = plan_tiles(width, height, tiling.size, tiling.overlap)

        def detect_in_crops(crops: Sequence[np.ndarray]) -> list[ScoredBoxes]:
            resized_crops = [prepare_network_input(crop, self.graph) for crop in crops]
            return self._detect_in_batch(resized_crops, detection_filter, len(tiles) > 1)

        if len(tiles) == 1:
            return detect_in_crops([image])[0]
        has_full_pass = tiling.has_large_objects and (
            self.graph.letter_box or not has_extreme_aspect_ratio(width, height, self.size)
        )
        crops = [image] if has_full_pass else []
        crops += [tiling.crop_tile(image, tile) for tile in tiles[1:]]
        batches = batched(crops, max(TILE_BATCH_SIZE, self.engine.batch_size), strict=False)
        thread_count = get_core_count() if self.engine.batch_size == 1 else OVERLAPPING_BATCH_COUNT
        results = list(chain.from_iterable(map_ordered(detect_in_crops, batches, thread_count)))
        if has_full_pass:
            results[0] = results[0].select_rows(tiling.needs_full_pass(results[0].boxes, tiles))
        else:
            results.insert(0, results[0].select_rows(slice(0)))
        return merge_tile_detections(
            results, tiles, detection_filter.iou, detection_filter.agnostic
        )
