"""Detection and classification tasks. Each supplies the trainer's batches, loss and metrics."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, cast

import torch
from torch import Tensor

from darknet_py.base.errors import DarknetError, log, report_problems
from darknet_py.datasets.class_mapping import match_classes
from darknet_py.datasets.holdout import Holdout
from darknet_py.engines.engine import NotFiniteError
from darknet_py.evaluation.evaluator import DetectionSettings, create_runner, evaluate_split
from darknet_py.models.model import Model
from darknet_py.network.graph import Node
from darknet_py.network.layers import Softmax
from darknet_py.network.training_config import TrainingPlan
from darknet_py.network.weights import Weights
from darknet_py.nn.darknet import Darknet
from darknet_py.nn.loss import Loss
from darknet_py.nn.torch_devices import copy_to_device
from darknet_py.training.augment import Augmenter, Batch
from darknet_py.training.augment.classification import ClassificationAugmenter
from darknet_py.training.augment.detection import DetectionAugmenter
from darknet_py.training.callbacks import Callbacks
from darknet_py.training.distributed import ProcessGroup
from darknet_py.training.history import METRIC_LABELS, STEP_COLUMNS
from darknet_py.training.loader import Loader
from darknet_py.training.memory import get_free_bytes
from darknet_py.training.recipe import get_box_limit_keys

VALIDATION_CONF = 0.01  # low enough to rank checkpoints, and fast with untrained weights
CACHE_FRACTION = 0.25  # of the free memory, for decoded images
MIN_PROBABILITY = 1e-30  # keeps the logarithm and its gradient finite


class Task(ABC):
    term_names: tuple[str, ...]
    metric_names: ClassVar[tuple[str, ...]]  # best.weights has their highest sum
    augmenter_type: ClassVar[type[Augmenter]]
    validation_count: ClassVar[int] = 8  # approximate, per run

    def __init__(
        self,
        network: Darknet,
        plan: TrainingPlan,
        holdout: Holdout,
        group: ProcessGroup,
        callbacks: Callbacks,
    ) -> None:
        self.graph, self.names, self.holdout, self.device = (
            plan.graph,
            network.names,
            holdout,
            group.device,
        )
        self.train_count, self.valid_count = len(holdout.train.samples), len(holdout.valid.samples)
        mapping, problems = match_classes(holdout.combined, self.names, self.graph.classes)
        location = self.graph.get_section_reader(min(self.graph.heads, default=0)).format_location(
            "classes"
        )
        hint = (
            "add --epochs N to fit the cfg to the data, or write one with `darknet-py cfg --data`"
        )
        report_problems(
            replace(problem, message=f"{problem.message} ({location})", hint=hint)
            if problem.fatal
            else problem
            for problem in problems
        )
        samples = holdout.train.map_classes(mapping, self.names).samples
        augmenter = self.augmenter_type(samples, self.graph, plan.augmentation)
        augmenter.enable_cache(int(CACHE_FRACTION * get_free_bytes(torch.device("cpu"))))
        self.loader = Loader(augmenter, plan, group, callbacks.transform)
        self._loss_callable = callbacks.loss
        if self._loss_callable is not None:
            self.term_names = ()  # set from the callable's first result

    def compute_loss(self, maps: list[Tensor], batch: Batch, seen_count: int) -> Tensor:
        """Return a vector of the terms, each summed over the images of `batch`.

        `seen_count` is the number of images in all earlier steps.
        """
        if self._loss_callable is None:
            return self.compute_default_loss(maps, batch, seen_count)
        targets = copy_to_device(torch.tensor(batch.targets, dtype=torch.float32), self.device)
        terms = _parse_loss_terms(self._loss_callable([tensor.float() for tensor in maps], targets))
        self.term_names = self.term_names or tuple(terms)
        if terms.keys() != set(self.term_names):
            raise DarknetError(
                "loss", f"expected the terms {self.term_names} at every step, got {tuple(terms)}"
            )
        return len(batch.images) * torch.stack(
            [terms[name].reshape(()).to(targets) for name in self.term_names]
        )

    @abstractmethod
    def compute_default_loss(self, maps: list[Tensor], batch: Batch, seen_count: int) -> Tensor:
        """Return the terms of the cfg's loss, in the format of `compute_loss`."""

    def validate_weights(
        self, weights: Weights, max_image_count: int | None = None
    ) -> dict[str, float]:
        """Return the metrics of `weights` on the validation images."""
        split = replace(self.holdout.valid, samples=self.holdout.valid.samples[:max_image_count])
        open_runner = partial(
            create_runner, Model(self.graph, self.names, weights), device=str(self.device)
        )
        settings = DetectionSettings(VALIDATION_CONF)
        try:
            result = evaluate_split(open_runner(), split, settings=settings)
        except NotFiniteError:  # 16 bits can overflow on valid weights
            result = evaluate_split(open_runner(precision="fp32"), split, settings=settings)
        return {name: result.metrics[name] or 0.0 for name in self.metric_names}


class DetectionTask(Task):
    term_names = ("box", "objectness", "class")
    metric_names = ("ap50", "ap")
    augmenter_type = DetectionAugmenter

    def __init__(
        self,
        network: Darknet,
        plan: TrainingPlan,
        holdout: Holdout,
        group: ProcessGroup,
        callbacks: Callbacks,
    ) -> None:
        super().__init__(network, plan, holdout, group, callbacks)
        self.loss = Loss(network)
        if box_count := get_box_limit_keys(self.graph, holdout.train.samples).get("max"):
            message = "%s: an image has %d boxes, and those past max=%d are trained as background"
            location = self.graph.get_section_reader(self.graph.outputs[-1].index).format_location(
                "max"
            )
            log.warning(
                f"{message}\nhint: set max=%d",
                location,
                box_count,
                plan.augmentation.max,
                box_count,
            )

    def compute_default_loss(self, maps: list[Tensor], batch: Batch, seen_count: int) -> Tensor:
        image_count, height, width, _ = batch.images.shape
        return image_count * torch.stack(
            self.loss(maps, batch.targets, (width, height), seen_count)
        )


class ClassificationTask(Task):
    term_names = ("class",)
    metric_names = ("top1", "top5")
    augmenter_type = ClassificationAugmenter

    def compute_default_loss(self, maps: list[Tensor], batch: Batch, seen_count: int) -> Tensor:
        """Return the cross-entropy, scaled to Darknet's gradient: probability minus target."""
        probabilities = maps[0].flatten(1).clamp(min=MIN_PROBABILITY)
        targets = copy_to_device(torch.from_numpy(batch.targets), self.device)
        softmax = cast(Softmax, cast(Node, self.graph.softmax).layer)
        return -softmax.temperature * (targets * probabilities.log()).sum()[None]


def _parse_loss_terms(result: Any) -> dict[str, Tensor]:
    """Return the named terms in the result of a caller's loss function."""
    terms = result._asdict() if hasattr(result, "_asdict") else result
    terms = dict(terms) if isinstance(terms, Mapping) else {"loss": terms}
    for name, term in terms.items():
        if not isinstance(term, Tensor) or term.numel() != 1:
            actual = (
                f"shape {tuple(term.shape)}" if isinstance(term, Tensor) else type(term).__name__
            )
            raise DarknetError(
                "loss",
                f"expected a scalar tensor as {name!r}, got {actual}",
                "return a mean over the images, or a dict of them",
            )
        if name in (*STEP_COLUMNS, *METRIC_LABELS, "total"):
            raise DarknetError(
                "loss",
                f"a term cannot be named {name!r}",
                "rename it, or omit it if it is the sum: the terms are summed",
            )
    if not any(term.requires_grad for term in terms.values()):
        hint = "compute it from the maps, in torch; write a zero loss as 0 * maps[0].sum()"
        raise DarknetError("loss", "no term has a gradient", hint)
    return terms
