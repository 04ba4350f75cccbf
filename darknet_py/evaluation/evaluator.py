"""Running a detector or a classifier on labelled images."""

from collections.abc import Iterable
from dataclasses import replace
from itertools import compress
from numbers import Real
from typing import Any, NamedTuple, cast, overload

import numpy as np

from darknet_py.base.errors import DarknetError, Problem, log, report_problems
from darknet_py.base.files import PathLike
from darknet_py.base.terminal import create_progress_bar
from darknet_py.datasets.class_mapping import match_classes
from darknet_py.datasets.dataset import Dataset
from darknet_py.datasets.factory import open_dataset_for_graph
from darknet_py.datasets.holdout import choose_evaluation_split
from darknet_py.datasets.options import DataOptions, restore_options
from darknet_py.datasets.samples import Sample, Split, has_objects
from darknet_py.engines.engine import NotFiniteError
from darknet_py.evaluation.classification import ClassifierEvaluation
from darknet_py.evaluation.coco_metrics import MAX_COCO_DETECTIONS, choose_detection_limit
from darknet_py.evaluation.coco_results import get_category_ids
from darknet_py.evaluation.detection import DetectorEvaluation
from darknet_py.evaluation.result import Evaluation
from darknet_py.evaluation.thresholds import Target
from darknet_py.inference.class_options import (
    Classes,
    Confidence,
    list_class_keys,
    resolve_class_ids,
    resolve_thresholds,
)
from darknet_py.inference.classifier import Classifier
from darknet_py.inference.detections import Detections
from darknet_py.inference.detector import Detector
from darknet_py.inference.runner import Runner
from darknet_py.inference.streaming import map_sources
from darknet_py.models.model import Model, ModelLike, open_model
from darknet_py.models.names import find_name
from darknet_py.network.graph import Graph
from darknet_py.network.sizes import Size
from darknet_py.yolo import CONF, EVAL_CONF, IOU, TILE_OVERLAP


class DetectionSettings(NamedTuple):
    """The arguments of `evaluate` that apply only to a detector."""

    conf: Confidence | None = None
    iou: float = IOU
    tile: bool | Size = False
    tile_overlap: float = TILE_OVERLAP
    target: Target | None = None
    counts_unlabelled_classes: bool = True


@overload
def evaluate(
    model: Classifier, data: PathLike | Dataset, **options: Any
) -> ClassifierEvaluation: ...
@overload
def evaluate(model: Detector, data: PathLike | Dataset, **options: Any) -> DetectorEvaluation: ...
@overload
def evaluate(model: ModelLike, data: PathLike | Dataset, **options: Any) -> Any: ...
def evaluate(
    model: ModelLike | Detector | Classifier,
    data: PathLike | Dataset,
    *,
    split: str | None = None,
    conf: Confidence | None = None,
    iou: float = IOU,
    tile: bool | Size = False,
    tile_overlap: float = TILE_OVERLAP,
    classes: Classes | None = None,
    target_recall: float | None = None,
    target_precision: float | None = None,
    baseline: ModelLike | Detector | Classifier | None = None,
    **options: Any,
) -> Any:
    """Evaluate a model on one split of a data set.

    Args:
        model: Any MODEL, a `Detector` or a `Classifier`.
        data: A data set or its path.
        split: The split's name. The default is valid, or else test, or else all images.
        conf: The minimum score of a detection, as for a `Detector` call. Precision and recall are
            measured at it. By default it is 0.001, and they are measured at the best F1.
        iou: The IoU threshold of NMS.
        tile: As for a `Detector` call.
        tile_overlap: As for a `Detector` call.
        classes: The names or ids of the only classes to evaluate.
        target_recall: Choose for each class the highest threshold that gives this recall.
        target_precision: Choose for each class the threshold of best recall at this precision.
        baseline: A model to compare with, on the images that neither was trained on.
        **options: Arguments of `Detector`. The default `precision` is "fp32". Also `images`,
            `format`, `valid` and `rename`, as for `open_dataset`; a run's own are the default.

    Returns:
        A `DetectorEvaluation` or a `ClassifierEvaluation`.

    Raises:
        DarknetError: The model or the data is invalid, or their classes do not match.
    """
    data_keys = options.keys() & DataOptions.__optional_keys__
    data_options = cast(DataOptions, {key: options.pop(key) for key in data_keys})
    if not isinstance(model, Runner):
        overrides = {
            key: options.pop(key) for key in ("weights", "names", "size") if key in options
        }
        model = open_model(model, **overrides, allow_custom=True)
    elif options:
        class_name = type(model).__name__
        raise DarknetError(
            ", ".join(options),
            f"the {class_name.lower()} has already been created",
            f"pass these options to {class_name}",
        )
    settings = DetectionSettings(
        conf,
        iou,
        tile,
        tile_overlap,
        Target.from_options(target_recall, target_precision),
        classes is None,
    )
    if model.graph.softmax and settings != DetectionSettings():
        location = "--conf, --iou, --tile, --classes and --target-*"
        raise DarknetError(location, "a classifier has no boxes", "omit these options")
    candidates = [model] if baseline is None else [model, _open_baseline(baseline, model.graph)]
    models = [
        candidate.model if isinstance(candidate, Runner) else candidate for candidate in candidates
    ]
    data, data_names, data_options = restore_options(
        models[0].run, data, model.names, data_options, split
    )
    labels, description = choose_evaluation_split(
        open_dataset_for_graph(model.graph, data, data_names, **data_options), split, models
    )
    runners = [
        candidate
        if isinstance(candidate, Runner)
        else create_runner(candidate, **{"precision": "fp32"} | options)
        for candidate in candidates
    ]
    if not any(len(sample.boxes) for sample in labels.samples):  # any class is a false alarm
        labels = replace(labels, names=runners[0].names, has_class_order=True, category_ids=None)
    if classes is not None:
        labels = _select_classes(labels, classes, runners[0])
    if not has_objects(labels.samples) and (settings.target or runners[1:]):
        message = f"there are no labelled boxes in the images{description}"
        raise DarknetError(labels.source, message, "a target and a baseline need labelled objects")
    if baseline is None:
        return evaluate_split(runners[0], labels, description, settings)
    baseline_settings = _adapt_to_baseline(settings, labels, *runners)
    return replace(
        evaluate_split(runners[0], labels, description, settings),
        baseline=evaluate_split(runners[1], labels, description, baseline_settings),
    )


def _match_runner_classes(split: Split, runner: Runner) -> tuple[np.ndarray, list[Problem]]:
    return match_classes(split, runner.names if runner.has_names else None, len(runner.names))


def _adapt_to_baseline(
    settings: DetectionSettings, split: Split, runner: Runner, baseline: Runner
) -> DetectionSettings:
    """Check the baseline's classes, and return `settings` with `conf` by its class ids."""
    mapping, _ = _match_runner_classes(split, runner)
    baseline_mapping, problems = _match_runner_classes(split, baseline)
    if problem := next((problem for problem in problems if problem.fatal), None):
        hint = "select the classes that both models have with --classes, or correct its .names file"
        raise DarknetError("--baseline", problem.message, hint)
    if settings.conf is None or isinstance(settings.conf, Real):
        return settings
    thresholds = resolve_thresholds(settings.conf, runner.names)
    pairs = zip(mapping.tolist(), baseline_mapping.tolist(), strict=False)
    return settings._replace(
        conf={
            baseline_id: thresholds[class_id]
            for class_id, baseline_id in pairs
            if min(class_id, baseline_id) >= 0
        }
    )


def _open_baseline(
    baseline: ModelLike | Detector | Classifier, graph: Graph
) -> Model | Detector | Classifier:
    if not isinstance(baseline, Runner):
        baseline = open_model(baseline, allow_custom=True)
    if bool(baseline.graph.softmax) != bool(graph.softmax):
        raise DarknetError("--baseline", "a detector and a classifier cannot be compared")
    return baseline


def create_runner(model: Model, **options: Any) -> Detector | Classifier:
    return (Classifier if model.graph.softmax else Detector)(model, **options)


def evaluate_split(
    runner: Detector | Classifier,
    split: Split,
    description: str = "",
    settings: DetectionSettings | None = None,
) -> Evaluation:
    """Run `runner` on each image of `split`. `description` identifies them in the protocol."""
    mapping, problems = _match_runner_classes(split, runner)
    report_problems(problems)
    if all(isinstance(sample.id, int) for sample in split.samples):  # COCO breaks ties by id
        split = replace(split, samples=sorted(split.samples, key=lambda sample: sample.id or 0))
    if isinstance(runner, Classifier):
        result: Evaluation = _evaluate_classifier(runner, split, mapping)
    else:
        result = _evaluate_detector(runner, split, mapping, settings or DetectionSettings())
    protocol = f"{len(result.samples)} images{description}, {result.protocol}"
    return replace(result, protocol=protocol, model=runner.graph.config.source)


def _evaluate_classifier(
    classifier: Classifier, split: Split, mapping: np.ndarray
) -> ClassifierEvaluation:
    split, size = split.map_classes(mapping, classifier.names), classifier.graph.input.size
    paths = [sample.image for sample in split.samples]
    stream = map_sources(classifier.create_pipeline(), paths, 1, _skip_image)
    method = f"center-cropped to {size[0]}x{size[1]}, {classifier.engine.precision}"
    return ClassifierEvaluation(*_collect_predictions(stream, split), classifier.names, [], method)


def _evaluate_detector(
    detector: Detector, split: Split, mapping: np.ndarray, settings: DetectionSettings
) -> DetectorEvaluation:
    """`mapping` has the model's class id, or -1, for each class of `split`."""
    names, data_ids = split.names or detector.names, np.full(len(detector.names), -1)
    data_ids[mapping[mapping >= 0]] = np.flatnonzero(mapping >= 0)  # for each class of the model
    thresholds = resolve_thresholds(
        EVAL_CONF if settings.conf is None else settings.conf, detector.names
    )
    requested_conf = np.where(mapping >= 0, thresholds[mapping], thresholds.min())
    # A class that the data does not label is only counted, at a threshold that `detect` would use.
    thresholds[data_ids < 0] = np.maximum(
        thresholds[data_ids < 0], CONF if settings.counts_unlabelled_classes else 1
    )
    stream = detector.stream(
        [sample.image for sample in split.samples],
        dict(enumerate(thresholds.tolist())),
        settings.iou,
        tile=settings.tile,
        tile_overlap=settings.tile_overlap,
        on_error=_skip_image,
    )
    samples, results = _collect_predictions(stream, split)
    class_counts = np.bincount(np.concatenate([result.class_id for result in results]))
    unlabelled_classes = [
        {
            "name": detector.names[index],
            "detections": int(class_counts[index]),
            "conf": float(thresholds[index]),
        }
        for index in np.argsort(-class_counts, kind="stable")
        if class_counts[index] and data_ids[index] < 0
    ]
    for index, result in enumerate(results):
        result = replace(result, class_id=data_ids[result.class_id], names=names)
        results[index] = result[result.class_id >= 0] if unlabelled_classes else result
    class_keys = list_class_keys(detector.names)
    return DetectorEvaluation(
        samples,
        results,
        names,
        split.category_ids or get_category_ids(names),
        _describe_method(detector, samples, requested_conf, settings),
        requested_conf=None if settings.conf is None else requested_conf,
        target=settings.target,
        model_names={
            data_id: class_keys[index] for data_id, index in enumerate(mapping) if index >= 0
        },
        unlabelled_classes=unlabelled_classes,
    )


def _describe_method(
    detector: Detector, samples: list[Sample], thresholds: np.ndarray, settings: DetectionSettings
) -> str:
    resizing = "{} to {}x{}".format(
        "letterboxed" if detector.graph.letter_box else "stretched", *detector.size
    )
    if tiling := detector.plan_tiling(settings.tile, settings.tile_overlap):
        resizing += " and tiled at {}x{} with an overlap of {:g}".format(
            *tiling.size, tiling.overlap
        )
    conf = f"{thresholds[0]:g}" if len(set(thresholds)) == 1 else "each class's threshold"
    method = (
        f"{resizing}, {detector.engine.precision}, scores above {conf}, NMS at {settings.iou:g}"
    )
    if (limit := choose_detection_limit(samples)) != MAX_COCO_DETECTIONS:
        method += f", COCO's limit of {MAX_COCO_DETECTIONS} detections raised to {limit}"
    return method


def _collect_predictions(
    stream: Iterable[Detections], split: Split
) -> tuple[list[Sample], list[Detections]]:
    """Return the samples of `split` that could be read, and their predictions."""
    predictions = list(
        create_progress_bar(stream, total=len(split.samples), unit="image", desc="evaluating")
    )
    if not predictions:
        raise DarknetError(split.source, "none of the images to evaluate can be read")
    readable_paths = {prediction.source for prediction in predictions}
    return [sample for sample in split.samples if str(sample.image) in readable_paths], predictions


def _select_classes(split: Split, classes: Classes, runner: Runner) -> Split:
    if not (split.names and runner.has_names):
        message = "expected class names for both the model and the data"
        raise DarknetError(
            "--classes",
            message,
            "pass the model's with --names, and put the data's in a classes.txt",
        )
    requested_ids = {
        find_name(runner.names[index], split.names)
        for index in resolve_class_ids(classes, runner.names)
    }
    if requested_ids <= {None}:
        hint = "without --classes, the detections of such classes are counted as `unscored`"
        raise DarknetError("--classes", "the data has none of these classes", hint)
    is_kept = [index in requested_ids for index in range(len(split.names))]
    selection = split.map_classes(
        np.where(is_kept, np.cumsum(is_kept) - 1, -1), tuple(compress(split.names, is_kept))
    )
    return replace(
        selection,
        category_ids=list(compress(split.category_ids or get_category_ids(split.names), is_kept)),
    )


def _skip_image(error: DarknetError) -> None:
    """Skip an unreadable image with a warning. Re-raise a NotFiniteError of the network."""
    if isinstance(error, NotFiniteError):
        raise error
    log.warning("%s; skipped", replace(error.problem, hint=""))
