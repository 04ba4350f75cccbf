"""Knowledge distillation from a teacher's output maps (Hinton, Vinyals and Dean, 2015).

    box        = 5·Σ over predictions w·(1 - CIoU with the teacher's box)
    objectness = Σ over predictions KL(the teacher's objectness, the student's)
    class      = Σ over predictions and classes w·KL(the teacher's probability, the student's)
    w = the teacher's objectness

Each term is divided by Σw. All are 0 if the student's outputs equal the teacher's.
If the data has labels, the cfg's loss is added.
"""

import hashlib
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from darknet_py.inference.detector import Detector
from darknet_py.network.config import Config
from darknet_py.network.config_edits import set_keys
from darknet_py.network.graph import Graph
from darknet_py.network.settings import ALIGNED, UNTRAINABLE
from darknet_py.nn.torch_devices import copy_to_device
from darknet_py.training.augment import Batch
from darknet_py.training.recipe import DISABLED_NET_KEYS, is_shallow
from darknet_py.training.tasks import DetectionTask
from darknet_py.yolo.box_coder import decode_scores
from darknet_py.yolo.boxes import compute_ciou
from darknet_py.yolo.head_output import HeadOutput, read_head_outputs
from darknet_py.yolo.losses.terms import LossTerms

BOX_WEIGHT = 5
EPSILON = 1e-6  # keeps a probability's logarithm finite

SEEN_COUNT_OFFSET = 1_000_000  # images added to `seen_count`, to skip the [region] warm-up
MAX_CACHE_BYTES = 500_000_000
DISTILLATION_SETTINGS = {
    "batch": 8,
    "subdivisions": 1,
    "adam": 1,
    "learning_rate": 0.002,
    "decay": 0,
    "policy": "poly",
    "power": 1,
    "burn_in": 10,
    "ema_alpha": 0,
    "hue": 0.015,
    "saturation": 1.3,
    "exposure": 1.3,
    **DISABLED_NET_KEYS,
    "jitter": 0.15,
    "resize": 1,
    "random": 0,  # the teacher has a fixed input size
}


class DistillationTargets(NamedTuple):
    """The targets of one student head. Each tensor is (images, predictions, values)."""

    boxes: Tensor
    objectness: Tensor
    probabilities: Tensor


def create_distillation_targets(teacher: HeadOutput, class_ids: list[int]) -> DistillationTargets:
    """Return the targets for a student that has only the teacher's classes `class_ids`.

    Objects of other classes become background. Each score (objectness * probability) is unchanged.
    """
    objectness, probabilities = decode_scores(teacher.predictions, teacher.head, torch)
    kept_probabilities = probabilities[..., class_ids]
    if len(class_ids) == teacher.head.classes:
        return DistillationTargets(teacher.decode_corners(), objectness, kept_probabilities)
    kept_fraction = (
        kept_probabilities.sum(-1, keepdim=True)
        if teacher.head.softmax
        else kept_probabilities.amax(-1, keepdim=True)
    )
    return DistillationTargets(
        teacher.decode_corners(),
        objectness * kept_fraction,
        kept_probabilities / kept_fraction.clamp(min=EPSILON),
    )


def compute_distillation_loss(
    student_outputs: list[HeadOutput], targets: list[DistillationTargets]
) -> LossTerms:
    head_terms = [_compute_head_terms(*pair) for pair in zip(student_outputs, targets, strict=True)]
    total_weight = torch.stack([head_targets.objectness.sum() for head_targets in targets]).sum()
    return LossTerms(*torch.stack(head_terms).sum(0) / total_weight.clamp(min=1))


def _compute_head_terms(student: HeadOutput, targets: DistillationTargets) -> Tensor:
    """Return the (3,) box, objectness and class terms of one head, not yet divided by Σw."""
    objectness, probabilities = decode_scores(student.predictions, student.head, torch)
    w = targets.objectness
    box_loss = (
        BOX_WEIGHT
        * (w[..., 0] * (1 - compute_ciou(student.decode_corners(), targets.boxes, torch))).sum()
    )
    class_loss = (w * _compute_kl_divergence(targets.probabilities, probabilities)).sum()
    return torch.stack([box_loss, _compute_kl_divergence(w, objectness).sum(), class_loss])


def _compute_kl_divergence(target: Tensor, predicted: Tensor) -> Tensor:
    """Return the elementwise Kullback-Leibler divergence between two Bernoulli probabilities."""
    p, q = (probability * (1 - 2 * EPSILON) + EPSILON for probability in (target, predicted))
    return p * (p / q).log() + (1 - p) * ((1 - p) / (1 - q)).log()


class Teacher:
    """The original model. Its targets are cached, because every stage trains on the same crops."""

    def __init__(self, detector: Detector, class_ids: list[int], has_labels: bool) -> None:
        self.detector = detector
        self.class_ids = class_ids  # the teacher's id for each of the student's classes
        self.has_labels = has_labels  # whether the data has labels for all of those classes
        self._cache: dict[bytes, list[DistillationTargets]] = {}
        self._free_cache_bytes = MAX_CACHE_BYTES

    def __call__(self, images: np.ndarray) -> list[DistillationTargets]:
        key = hashlib.sha256(images.data).digest()
        if key in self._cache:
            return self._cache[key]
        maps = [torch.from_numpy(raw_map) for raw_map in self.detector.engine(images)]
        outputs = read_head_outputs(self.detector.graph, maps, self.detector.size)
        targets = [create_distillation_targets(output, self.class_ids) for output in outputs]
        if self._free_cache_bytes > 0:
            self._cache[key] = targets
            self._free_cache_bytes -= sum(
                tensor.nbytes for head_targets in targets for tensor in head_targets
            )
        return targets


def apply_distillation_recipe(graph: Graph, overrides: dict[str, object]) -> Config:
    """Return the student's cfg: DISTILLATION_SETTINGS, then `overrides`, and no frozen layer."""
    changes: dict[tuple[int, str], object] = {}
    for index in range(-1, len(graph.nodes)):
        disabled_keys = UNTRAINABLE["net"] if index < 0 else (*UNTRAINABLE["layer"], "stopbackward")
        neutral_values = dict.fromkeys(disabled_keys, 0) | {"learning_rate": 1}
        changes |= {
            (index + 1, key): value
            for key, value in neutral_values.items()
            if key in graph.get_section_reader(index)
        }
    norm_settings = {"frozen_statistics": 0.3 if is_shallow(graph) else 0}
    return set_keys(
        graph.config.replace_values(changes), DISTILLATION_SETTINGS | norm_settings | overrides
    )


class DistillationTask(DetectionTask):
    validation_count = 1  # a student is evaluated only after its last step

    def __init__(self, teacher: Teacher, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.teacher = teacher

    def compute_default_loss(self, maps: list[Tensor], batch: Batch, seen_count: int) -> Tensor:
        image_count = len(batch.images)
        outputs = read_head_outputs(self.graph, maps, self.graph.input.size)
        targets = [
            DistillationTargets(*(copy_to_device(tensor, self.device) for tensor in head_targets))
            for head_targets in self.teacher(batch.images)
        ]
        terms = image_count * torch.stack(compute_distillation_loss(outputs, targets))
        if not self.teacher.has_labels:
            return terms
        # The cfg's loss keeps scores calibrated. Darknet's loss grows with the object count.
        divisor = 1 if self.loss.name == ALIGNED else max(len(batch.targets) / image_count, 1)
        return (
            terms
            + super().compute_default_loss(maps, batch, seen_count + SEEN_COUNT_OFFSET) / divisor
        )
