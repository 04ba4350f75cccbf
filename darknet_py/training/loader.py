"""Batches as a pure function of the seed and the step, so that a resumed run reproduces them."""

from collections.abc import Iterator
from functools import lru_cache
from itertools import islice

import numpy as np

from darknet_py.base.errors import DarknetError, log
from darknet_py.base.parallel import get_core_count, map_ordered
from darknet_py.media.drawing import SHEET_IMAGE_COUNT, create_contact_sheet
from darknet_py.models.names import Names
from darknet_py.network import limits
from darknet_py.network.sizes import find_nearest_size
from darknet_py.network.training_config import TrainingPlan
from darknet_py.training.augment import Augmenter, Batch, Example, draw_random_factor
from darknet_py.training.callbacks import Transform
from darknet_py.training.distributed import ProcessGroup

ORDER_STREAM, SIZE_STREAM, AUGMENTATION_STREAM = range(3)  # independent random streams
STEPS_PER_SIZE = 10


class Loader:
    """Loads one rank's shard of each step's images. An epoch contains every sample once."""

    def __init__(
        self,
        augmenter: Augmenter,
        plan: TrainingPlan,
        group: ProcessGroup,
        transform: Transform | None = None,
    ) -> None:
        self.augmenter, self.plan, self.device, self.transform = (
            augmenter,
            plan,
            group.device,
            transform,
        )
        self.seed, self.pass_count = (
            plan.schedule.seed,
            plan.schedule.count_passes(group.world_size),
        )
        self.batch_indices = range(group.rank, plan.schedule.batch, group.world_size)
        _check_pass_size(plan, group.world_size)

    def iterate_batches(self, first_step: int) -> Iterator[list[Batch]]:
        """Yield a batch for each subdivision of each step from `first_step`, counted from 1."""
        # On a few cores, a loading thread would delay the threads of the step itself.
        thread_count = (
            get_core_count() // 4 if self.device.type == "cpu" else min(get_core_count(), 16)
        )
        schedule = self.plan.schedule
        steps = range(first_step, schedule.max_batches + 1)
        jobs = (
            ((step - 1) * schedule.batch + index, size)
            for step, size in zip(steps, map(self.get_input_size, steps), strict=True)
            for index in self.batch_indices
        )
        examples = map_ordered(
            lambda job: self.load_example(*job), jobs, thread_count, 2 * len(self.batch_indices)
        )
        # The caller's transform runs in this thread and in order, so it need not be thread-safe.
        examples = (self.augmenter.apply_transform(example, self.transform) for example in examples)
        pass_indices = np.array_split(self.batch_indices, self.pass_count)
        for _ in steps:
            yield [
                self.augmenter.collate_examples(list(islice(examples, len(indices))))
                for indices in pass_indices
            ]

    def load_example(self, example_index: int, size: tuple[int, int]) -> Example:
        """Return the augmented example at `example_index`, counted from the start of the run."""
        rng = np.random.default_rng((self.seed, AUGMENTATION_STREAM, example_index))
        return self.augmenter(self._get_sample_index(example_index), size, rng)

    def get_input_size(self, step: int) -> tuple[int, int]:
        """Return the width and height at `step`. With `random`, they change every ten steps."""
        # The largest size is first, so that an out-of-memory error occurs immediately.
        factor = self.plan.augmentation.random
        if period := (step - 1) // STEPS_PER_SIZE:
            factor = draw_random_factor(
                factor, np.random.default_rng((self.seed, SIZE_STREAM, period))
            )
        return scale_input_size(self.plan, factor)

    def draw_sample_sheet(self, names: Names) -> np.ndarray:
        """Draw the first examples after augmentation. A mosaic is captioned with one file name."""
        example_indices = range(SHEET_IMAGE_COUNT)
        examples = (
            self.load_example(index, self.plan.graph.input.size) for index in example_indices
        )
        images = [
            self.augmenter.draw_example(
                self.augmenter.apply_transform(example, self.transform), names
            )
            for example in examples
        ]
        paths = [
            self.augmenter.read_sample(self._get_sample_index(index))[0].image
            for index in example_indices
        ]
        return create_contact_sheet(images, paths)

    def _get_sample_index(self, example_index: int) -> int:
        epoch, index = divmod(example_index, len(self.augmenter.samples))
        return _shuffle_indices(self.seed, epoch, len(self.augmenter.samples))[index]


def scale_input_size(plan: TrainingPlan, factor: float) -> tuple[int, int]:
    """Return the cfg's input size times `factor`, rounded to a size that the network accepts."""
    graph, step = plan.graph, plan.augmentation.resize_step
    if factor == 1:
        return graph.input.size
    width, height = (
        min(max(side * factor, 2 * step), limits.MAX_INPUT_SIDE) for side in graph.input.size
    )
    try:
        return graph.resize_input(*find_nearest_size(graph.layers, width, height, step)).input.size
    except DarknetError:  # a [connected] layer, for example, fixes the size
        return graph.input.size


def _check_pass_size(plan: TrainingPlan, world_size: int) -> None:
    schedule, reader = plan.schedule, plan.graph.get_section_reader()
    if schedule.batch < world_size:
        message = f"expected batch >= {world_size}, the number of processes, got {schedule.batch}"
        raise reader.create_error("batch", message, f"set batch={8 * world_size}")
    if schedule.batch // world_size // schedule.count_passes(world_size) > 1:
        return
    if schedule.batch // schedule.subdivisions > 1:
        message = "with %d processes, batch norm gets only 1 image per pass; set batch=%d"
        log.warning(message, world_size, schedule.batch * world_size)
    for node in plan.graph.nodes[plan.count_frozen_layers(schedule.max_batches) :]:
        if "mean" in node.arrays and node.shape.size == (1, 1):
            message = f"layer {node.index} normalises a 1x1 map, so a pass needs at least 2 images"
            raise reader.create_error("subdivisions", message, "lower subdivisions, or raise batch")


@lru_cache(4)
def _shuffle_indices(seed: int, epoch: int, count: int) -> np.ndarray:
    return np.random.default_rng((seed, ORDER_STREAM, epoch)).permutation(count)
