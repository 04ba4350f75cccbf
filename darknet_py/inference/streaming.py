"""Processing many images and videos in order, on all cores, and in constant memory."""

from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from darknet_py.base.errors import OnError, handle_errors, log_as_warning
from darknet_py.base.parallel import submit_ordered
from darknet_py.media.arrays import is_tensor
from darknet_py.media.images import is_open_file
from darknet_py.media.sources import Video, expand_sources, select_frames

MIN_THROUGHPUT_IMAGE_COUNT = 16  # from this count, the engine's throughput mode is faster
OVERLAPPING_BATCH_COUNT = 2


class Pipeline[P, R](NamedTuple):
    """The stages in which an image becomes a result."""

    prepare_item: Callable[[Any], P]  # from an image or a Frame to the network's input
    process_batch: Callable[[Sequence[P], bool], list[R]]  # takes the engine's `throughput` too
    batch_size: int
    thread_count: int

    def process_item(self, item: Any, throughput: bool = False) -> R:
        return self.process_batch([self.prepare_item(item)], throughput)[0]


def map_sources[R](
    pipeline: Pipeline[Any, R],
    source: Any,
    frame_stride: int,
    on_error: OnError,
    verify_tls: bool = True,
) -> Generator[R]:
    """Yield the result of each image or Frame of `source`.

    Cameras and streams never end, so they are processed last, interleaved, and never in batches.
    """
    live_videos: list[Video] = []
    # An iterator may block on its next item, as a camera does, so its items are not prefetched.
    parts = source if isinstance(source, Iterator) and not is_open_file(source) else [source]
    for part in parts:
        items: Iterable[Any] = expand_sources(part, on_error)
        items = select_frames(list(items), frame_stride) if frame_stride > 1 else items
        images = _expand_videos(items, frame_stride, live_videos, on_error)
        if isinstance(part, np.ndarray) and part.ndim < 4:
            yield from _process_items(pipeline._replace(thread_count=0), images, on_error)
        elif pipeline.batch_size == 1:
            yield from _process_items(pipeline, images, on_error)
        else:
            yield from _process_batches(pipeline, images, on_error)
    if live_videos:
        from darknet_py.media.live_capture import read_live_frames

        live_videos = [replace(video, verifies_certificate=verify_tls) for video in live_videos]
        with closing(read_live_frames(live_videos, frame_stride, on_error)) as frames:
            yield from map(pipeline.process_item, frames)


def _process_items[R](
    pipeline: Pipeline[Any, R], images: Iterator[Any], on_error: OnError
) -> Iterator[R]:
    """Process each image on one thread, from start to end, which suits a CPU."""
    for get_result in submit_ordered(
        lambda pair: pipeline.process_item(*pair),
        _add_throughput_flag(images),
        pipeline.thread_count,
    ):
        with handle_errors(on_error):
            yield get_result()


def _process_batches[R](
    pipeline: Pipeline[Any, R], images: Iterator[Any], on_error: OnError
) -> Iterator[R]:
    """Prepare images on all cores, while a GPU works on one batch and another is postprocessed."""

    def generate_batches() -> Iterator[list[Any]]:
        batch = []
        try:
            for get_input in submit_ordered(
                pipeline.prepare_item, images, pipeline.thread_count, pipeline.batch_size
            ):
                with handle_errors(on_error):
                    batch.append(get_input())
                if len(batch) == pipeline.batch_size:
                    yield batch
                    batch = []
        except Exception:
            yield from [batch] if batch else ()  # the images before the error get their results
            raise
        yield from [batch] if batch else ()

    for get_results in submit_ordered(
        lambda batch: pipeline.process_batch(batch, True),
        generate_batches(),
        OVERLAPPING_BATCH_COUNT,
        OVERLAPPING_BATCH_COUNT,
    ):
        with handle_errors(on_error):
            yield from get_results()


def _expand_videos(
    items: Iterable[Any], frame_stride: int, live_videos: list[Video], on_error: OnError
) -> Iterator[Any]:
    """Yield `items`, expanding video files into frames. Append live videos to `live_videos`."""
    for item in items:
        if isinstance(item, Video) and item.is_live:
            live_videos.append(item)
        elif isinstance(item, Video):
            from darknet_py.media.video_reader import read_frames

            with handle_errors(on_error):
                frames = read_frames(item, on_error or log_as_warning)
                yield from (frame for frame in frames if frame.frame_index % frame_stride == 0)
        elif isinstance(item, np.ndarray):
            yield item.copy()  # the caller may reuse the buffer
        else:
            yield item.clone() if is_tensor(item) else item


def _add_throughput_flag(images: Iterator[Any]) -> Iterator[tuple[Any, bool]]:
    """Pair each image with whether there are at least MIN_THROUGHPUT_IMAGE_COUNT of them."""
    buffered_images = []
    try:
        for image in islice(images, MIN_THROUGHPUT_IMAGE_COUNT):
            buffered_images.append(image)
    finally:  # yield the buffered images even if a later source raises
        throughput = len(buffered_images) == MIN_THROUGHPUT_IMAGE_COUNT
        while buffered_images:
            yield buffered_images.pop(0), throughput
    for image in images:
        yield image, True
