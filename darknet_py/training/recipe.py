"""Deriving a cfg that fits a data set: classes, anchors, schedule, optimizer and augmentation."""

import math
from collections.abc import Mapping
from dataclasses import fields
from typing import NamedTuple

import numpy as np

from darknet_py.base.errors import log
from darknet_py.datasets.anchors import compute_box_shapes, count_anchors
from darknet_py.datasets.samples import Sample
from darknet_py.models.names import Names
from darknet_py.network.config import Config
from darknet_py.network.config_edits import set_anchors, set_classes, set_keys
from darknet_py.network.graph import Graph, build_graph
from darknet_py.network.heads import Head, Region, Yolo
from darknet_py.network.loss_settings import LossSettings
from darknet_py.network.section_reader import SectionReader
from darknet_py.network.settings import ALIGNED, Augmentation, read_loss_name
from darknet_py.network.sizes import find_nearest_size
from darknet_py.network.training_config import TrainingPlan, find_unused_keys
from darknet_py.training.left_right import find_left_right_name
from darknet_py.yolo.anchors import cluster_anchors, compute_mean_iou
from darknet_py.yolo.boxes import compute_shape_iou

# The default length of a run: the images over all epochs, and the limits of the epochs.
DEFAULT_IMAGE_COUNT, MIN_EPOCHS, MAX_EPOCHS = 6000, 30, 200
GPU_IMAGE_COUNT, MIN_GPU_EPOCHS, MIN_GPU_BATCH = 50_000, 100, 16
# The minimum images per run for each batch size. Small batches give a short run more updates.
MIN_IMAGE_COUNT_BY_BATCH = {32: 500_000, 16: 50_000, 8: 8000}
MIN_PASS_SIZE = 4  # images, over which batch norm computes its statistics
# Disabled if a cfg has them: they slow convergence in a short run, especially of untrained heads.
DISABLED_NET_KEYS = {"mosaic": 0, "mixup": 0, "cutmix": 0}
DISABLED_HEAD_KEYS = {"resize": 1, "objectness_smooth": 0}
# These keys are specific to the data, so they are never reset.
CLASS_BALANCE_KEYS = {"focal_loss", "counters_per_class"}
IOU_LOSS_WEIGHT = 0.25  # Darknet's step for an `iou_loss` is about 12 times the true gradient
MAX_UNMASKED_FRACTION = 0.02  # of the boxes, whose best anchor is in no mask
MAX_SHALLOW_NORM_COUNT = 16
# The fractions of the objects that the initial weights detect, in data that is unlike their
# training data and in data that is like it. The learning rate falls between the two.
UNFAMILIAR_RECALL, FAMILIAR_RECALL = 0.15, 0.45
FAMILIAR_RATE_FACTOR = 0.2
# From this length, a run overfits without strong augmentation. On familiar data, that is soon.
OVERFITTING_EPOCHS, FAMILIAR_OVERFITTING_EPOCHS, MIN_OVERFITTING_RECALL = 100, 12, 0.35
REGULARIZING_KEYS = {"hue": 0.05, "saturation": 1.5, "exposure": 1.5, "frozen_statistics": 0}
REGULARIZING_HEAD_KEYS, MIN_REGULARIZING_BATCH = {"jitter": 0.2, "resize": 1.5}, 8
MIN_OBJECT_CELLS = 2  # the median side of an object, in cells of the finest head
MAX_SIZE_FACTOR = 2
MIN_ANCHOR_IOU = 0.55  # mean IoU; the COCO anchors reach 0.6 to 0.7 on most data


class Conditions(NamedTuple):
    """What a run depends on, apart from its cfg and its data."""

    world_size: int = 1  # the number of training processes
    has_gpu: bool = False
    initial_recall: float | None = None  # the fraction of objects that the initial weights detect
    should_fit_size: bool = False  # whether the input may be enlarged for small objects


def fit_to_data(
    config: Config,
    samples: list[Sample],
    class_count: int,
    epochs: float | None = None,
    settings: Mapping[str, object] | None = None,
    conditions: Conditions | None = None,
    names: Names | None = None,
) -> Config:
    """Return `config` with training keys for `samples`. docs/training.md gives the reasons.

    Args:
        config: The cfg of the network.
        samples: The training samples.
        class_count: The number of classes that the network predicts.
        epochs: The length of the run. The default depends on the data and the device.
        settings: The user's keys. They take precedence, and dependent keys follow from them.
        conditions: The device and the initial weights.
        names: The names of the samples' classes.
    """
    settings, conditions = settings or {}, conditions or Conditions()
    graph = build_graph(set_keys(set_classes(config, class_count), settings))
    name_count = len(names) if names else class_count
    labelled_ids = {class_id for sample in samples for class_id in sample.class_id.tolist()}
    if (missing_count := name_count - len(labelled_ids)) > 0:
        message = "%d of the %d classes have no examples; check the class names"
        log.warning(message, missing_count, name_count)
    override_keys = {key.lower().removeprefix("net.") for key in settings}
    cfg_bflops = graph.bflops
    if conditions.should_fit_size and graph.heads and override_keys.isdisjoint(("width", "height")):
        graph = _enlarge_for_small_objects(graph, samples)
    net, min_batch = graph.get_section_reader(), MIN_PASS_SIZE * conditions.world_size
    user_batch, user_step_count = (
        net.read_integer(key, 0, minimum=1) if key in override_keys else 0
        for key in ("batch", "max_batches")
    )
    if user_step_count:
        epochs = epochs or user_step_count * (user_batch or min_batch) / len(samples)
    elif not epochs:
        epochs = _choose_epochs(len(samples), graph.bflops / cfg_bflops, conditions.has_gpu)
        min_batch = max(min_batch, MIN_GPU_BATCH if conditions.has_gpu else 0)
    is_regularized = bool(graph.heads) and _can_overfit(epochs, conditions.initial_recall)
    min_batch = max(min_batch, MIN_REGULARIZING_BATCH if is_regularized else 0)
    batch = user_batch or max(min_batch, _choose_batch(epochs * len(samples)))
    step_count = user_step_count or max(1, round(epochs * len(samples) / batch))
    values: dict[str, object] = {
        "batch": batch,
        "subdivisions": 1,
        "max_batches": step_count,
        "ema_alpha": 0.99,
        "adam": 1,  # because no single SGD learning rate suits every data set
        "policy": "poly",
        "burn_in": min(step_count // 15, 500),
        "hue": 0.015,
        "saturation": 1.3,
        "exposure": 1.3,
    }
    values |= {key: value for key, value in DISABLED_NET_KEYS.items() if key in net}
    if "flip" not in override_keys and (name := find_left_right_name(names or ())):
        log.info(
            "horizontal flip is disabled, because the class %s depends on left and right", name
        )
        values["flip"] = 0
    if graph.softmax:
        return set_keys(set_keys(graph.config, values | _get_classifier_keys(graph)), settings)
    loss = read_loss_name(net) if "loss" in net else _choose_loss(graph, override_keys)
    recall = None if "learning_rate" in override_keys else conditions.initial_recall
    values |= {
        "loss": loss,
        **_get_detector_keys(graph, recall),
        **get_box_limit_keys(graph, samples),
    }
    values |= REGULARIZING_KEYS if is_regularized else {}
    for index, head in graph.trainable_heads.items():
        head_values = _get_head_keys(graph.get_section_reader(index), head, loss, epochs)
        head_values |= REGULARIZING_HEAD_KEYS if is_regularized else {}
        values |= {f"{index}.{key}": value for key, value in head_values.items()}
    return set_keys(set_keys(_choose_anchors(graph, samples, loss), values), settings)


def _choose_epochs(image_count: int, cost_factor: float, has_gpu: bool) -> int:
    """Return the default length. On a CPU, a larger input (`cost_factor`) takes no more time."""
    if has_gpu:
        epochs = min(max(round(GPU_IMAGE_COUNT / image_count), MIN_GPU_EPOCHS), MAX_EPOCHS)
        log.info("a GPU allows a longer run with larger batches: %d epochs", epochs)
        return epochs
    epochs = min(max(round(DEFAULT_IMAGE_COUNT / image_count), MIN_EPOCHS), MAX_EPOCHS)
    epochs = math.ceil(epochs / cost_factor)
    log.info("the default length is %d epochs; more (--epochs) usually give a better model", epochs)
    return epochs


def _choose_batch(image_count: float) -> int:
    sizes = MIN_IMAGE_COUNT_BY_BATCH.items()
    return next((size for size, min_count in sizes if image_count >= min_count), 0)


def _can_overfit(epochs: float, initial_recall: float | None) -> bool:
    is_familiar = (initial_recall or 0) >= MIN_OVERFITTING_RECALL
    if epochs < (FAMILIAR_OVERFITTING_EPOCHS if is_familiar else OVERFITTING_EPOCHS):
        return False
    log.info("augmentation is strong, because %.0f epochs would otherwise overfit", epochs)
    return True


def log_key_changes(old_config: Config, new_config: Config) -> None:
    """Log each changed key once, as "batch=4 (was 64)"."""
    changes: dict[str, None] = {}  # an ordered set
    for old_section, section in zip(old_config.sections, new_config.sections, strict=True):
        for key, option in section.options.items():
            old_value = old_section.options[key].value if key in old_section.options else "not set"
            if old_value != option.value:
                changes[f"\n  {key}={option.value} (was {old_value})"] = None
    if changes:
        message = "fitted to the data, the run's cfg differs from %s in these keys:%s"
        log.info(message, new_config.source, "".join(changes))


def warn_unused_settings(plan: TrainingPlan, settings: Mapping[str, object]) -> None:
    unused_keys = find_unused_keys(plan)
    for name in settings:
        if reason := unused_keys.get(name.lower().removeprefix("net.").removeprefix("yolo.")):
            log.warning("the setting %s has no effect with %s", name, reason)


def _choose_loss(graph: Graph, override_keys: set[str]) -> str:
    """Return ALIGNED, or "darknet" if a head does not support it or a loss key is tuned."""
    tuned_keys = {key.rpartition(".")[2] for key in override_keys} & {
        field.name for field in fields(LossSettings)
    }
    for index, head in graph.heads.items():
        if type(head) is not Yolo:
            return "darknet"
        tuned_keys |= CLASS_BALANCE_KEYS.intersection(
            LossSettings.read(graph.get_section_reader(index), head).get_non_default_keys()
        )
    return "darknet" if tuned_keys else ALIGNED


def _get_classifier_keys(graph: Graph) -> dict[str, object]:
    """Return a classifier's keys. A crop covers most of the image, like inference's centre crop."""
    crop_keys = {"min_crop": graph.input.w, "max_crop": round(1.25 * graph.input.w)}
    rate_keys = {"learning_rate": _format_learning_rate(graph, 3), "power": 1}
    return {**rate_keys, **crop_keys, "angle": 0, "aspect": 1, "label_smooth_eps": 0.1}


def _get_detector_keys(graph: Graph, initial_recall: float | None) -> dict[str, object]:
    """Return a detector's keys. The learning rate decays late, because the EMA removes noise."""
    familiarity = np.interp(initial_recall or 0, (UNFAMILIAR_RECALL, FAMILIAR_RECALL), (0, 1))
    rate = _format_learning_rate(graph, 4.7, FAMILIAR_RATE_FACTOR**familiarity)
    if initial_recall is not None:
        effect = "preserves their features" if familiarity > 0.5 else "lets them learn new features"
        message = "the initial weights detect %.0f%% of the objects, so learning_rate=%s %s"
        log.info(message, 100 * initial_recall, rate, effect)
    rate_keys = {"learning_rate": rate, "power": 0.5, "b2": 0.99, "decay": 0}
    return rate_keys | {"frozen_statistics": 0.6 if is_shallow(graph) else 0}


def get_box_limit_keys(graph: Graph, samples: list[Sample]) -> dict[str, object]:
    """Return a higher `max` if an image has more boxes, which would be trained as background."""
    max_box_count = max(len(sample.class_id) for sample in samples)
    readers = graph.get_section_reader(), graph.get_section_reader(graph.outputs[-1].index)
    return {"max": max_box_count} if max_box_count > Augmentation.read(*readers).max else {}


def is_shallow(graph: Graph) -> bool:
    """Return whether `graph` has few enough batch norms to train stably with frozen statistics."""
    return sum("mean" in node.arrays for node in graph.nodes) <= MAX_SHALLOW_NORM_COUNT


def _format_learning_rate(graph: Graph, coefficient: float, factor: float = 1) -> str:
    """Return `coefficient` / sqrt(parameter count) * `factor`, within limits, as a cfg value."""
    return f"{min(max(coefficient / graph.float_count**0.5, 3e-4) * factor, 2e-3):.2g}"


def _enlarge_for_small_objects(graph: Graph, samples: list[Sample]) -> Graph:
    """Return `graph` with a larger input if its grid is too coarse, up to the images' size."""
    shapes = compute_box_shapes(samples, graph.input.size, graph.letter_box)
    if not len(shapes):
        return graph
    median_side = np.median(np.sqrt(shapes.prod(1)))
    stride = graph.input.w / max(graph.nodes[index].shape.w for index in graph.heads)
    factor = np.clip(MIN_OBJECT_CELLS * stride / median_side, 1, MAX_SIZE_FACTOR)
    image_size = np.median([(sample.width, sample.height) for sample in samples], 0)
    input_size = np.array(graph.input.size)
    size = find_nearest_size(
        graph.layers, *np.maximum(np.minimum(factor * input_size, image_size), input_size)
    )
    if size == graph.input.size:
        return graph
    message = "the median object has %.0f pixels a side at %dx%d, so the input is enlarged to %dx%d"
    log.info(message, median_side, *graph.input.size, *size)
    return build_graph(graph.config.replace_size(*size))


def _get_head_keys(
    reader: SectionReader, head: Head, loss: str, epochs: float
) -> dict[str, object]:
    values: dict[str, object] = {"random": 0, "jitter": 0.15 if epochs >= MIN_EPOCHS else 0.1}
    values |= {key: value for key, value in DISABLED_HEAD_KEYS.items() if key in reader}
    if isinstance(head, Region):
        return values
    if loss == ALIGNED:  # this loss reads none of the keys of Darknet's loss
        defaults = {
            key: getattr(LossSettings, key)
            for key in LossSettings.read(reader, head).get_non_default_keys()
        }
        defaults |= {"iou_loss": "mse", "objectness_smooth": 0, "max_delta": 0}
        return values | {
            key: value
            for key, value in defaults.items()
            if key in reader and key not in CLASS_BALANCE_KEYS
        }
    values |= {"ignore_thresh": 0.5, "iou_thresh": 0.3}
    if type(head) is Yolo:
        # Boxes are more accurate if the box term has a higher weight than Darknet's default.
        values["iou_normalizer"] = 1 if loss == "l1" else 3
        if loss != "darknet" and "iou_loss" in reader:
            values["iou_loss"] = "mse"
        elif LossSettings.read(reader, head).iou_loss:
            values["iou_normalizer"] = IOU_LOSS_WEIGHT
    return values


def _choose_anchors(graph: Graph, samples: list[Sample], loss: str) -> Config:
    """Return the cfg with clustered anchors or reassigned masks, if `samples` need them."""
    shapes = compute_box_shapes(samples, graph.input.size, graph.letter_box)
    heads = graph.trainable_heads
    anchor_count, cfg_anchors = count_anchors(graph), np.array(graph.get_pixel_anchors(min(heads)))
    mean_iou = compute_mean_iou(shapes, cfg_anchors) if len(shapes) else 1.0
    layouts = {
        (graph.nodes[index].shape.size, head.masked_anchors) for index, head in heads.items()
    }
    if len(layouts) < len(heads):
        return graph.config  # an unfrozen --keep-classes branch shares the anchors of its original
    if (mean_iou < MIN_ANCHOR_IOU or len(cfg_anchors) != anchor_count) and len(
        shapes
    ) >= anchor_count:
        fit = cluster_anchors(shapes, anchor_count)
        log.info("fitted new anchors: mean IoU %.2f (was %.2f)", fit.mean_iou, mean_iou)
        return set_anchors(graph, fit.anchors.tolist())
    mask_indices = [index for head in heads.values() for index in head.mask]
    if len(cfg_anchors) == anchor_count and len(set(mask_indices)) < anchor_count:
        # The tiny networks have an anchor that is in no mask.
        is_unmasked = ~np.isin(
            compute_shape_iou(shapes[:, None], cfg_anchors).argmax(1), mask_indices
        )
        # New masks invalidate pretrained heads, and the aligned loss tolerates a similar anchor.
        if loss != ALIGNED or is_unmasked.sum() > MAX_UNMASKED_FRACTION * len(shapes):
            return set_anchors(graph, cfg_anchors.tolist())
    return graph.config
