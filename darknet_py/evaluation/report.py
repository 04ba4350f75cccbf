"""The charts of an evaluation, and its report: one HTML page without scripts or external files."""

from base64 import b64encode
from collections import Counter
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import Environment, StrictUndefined

from darknet_py.base.atomic_write import write_bytes
from darknet_py.base.errors import handle_errors, log_as_warning
from darknet_py.datasets.samples import BoxType
from darknet_py.evaluation.error_analysis import ImageErrorReport
from darknet_py.evaluation.metrics import BACKGROUND, PrecisionRecallCurve
from darknet_py.evaluation.thresholds import sample_curve
from darknet_py.media.charts import create_chart, format_class_label
from darknet_py.media.images import encode_image, read_image
from darknet_py.media.resizing import downscale_to_fit
from darknet_py.models.names import Names

THUMBNAIL_SIZE = 640  # the longer side, in pixels
MAX_CURVE_CLASSES = 20
MAX_CONFUSION_CLASSES = 40  # a chart with more rows is unreadable


def write_report(path: Path, chart_paths: dict[str, Path], **context: Any) -> None:
    """Render report.html with the variables in `context`, embedding the PNGs in `chart_paths`."""
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    template = environment.from_string((files(__package__) / "report.html").read_text("utf-8"))
    urls = {
        title: _encode_data_url("png", chart_path.read_bytes())
        for title, chart_path in chart_paths.items()
    }
    write_bytes(path, template.render(charts=urls, **context).encode("utf-8", "replace"))


def create_image_card(report: ImageErrorReport) -> dict[str, Any]:
    """Return an image's thumbnail and all its boxes. The boxes of an error have its number."""
    numbered_errors = list(enumerate(report.errors, 1))
    number_by_label = {error.label_index: number for number, error in numbered_errors}
    number_by_detection = {error.detection_index: number for number, error in numbered_errors}
    labels = [
        report.describe_label(index)
        | {"number": number_by_label.get(index), "ignored": box_type != BoxType.OBJECT}
        for index, box_type in enumerate(report.sample.box_type)
    ]
    detections = [
        report.describe_detection(index) | {"number": number_by_detection.get(index)}
        for index in range(len(report.detections))
    ]
    sample, url = report.sample, ""
    with handle_errors(log_as_warning):
        thumbnail, _ = downscale_to_fit(read_image(sample.image), THUMBNAIL_SIZE)
        url = _encode_data_url("jpeg", encode_image(thumbnail, ".jpg"))
    image = {"width": sample.width, "height": sample.height, "url": url}
    return report.to_dict() | image | {"labels": labels, "detections": detections}


def collect_label_issues(reports: Sequence[ImageErrorReport]) -> list[dict[str, Any]]:
    """Return the probable label errors of all images, by descending weight."""
    weighted_issues = [
        (error.weight, entry | {"source": str(report.sample.image), "rank": rank})
        for rank, report in enumerate(reports, 1)
        if report.get_label_issue(report.errors[0])
        for error, entry in zip(report.errors, report.to_dict()["mistakes"], strict=True)
        if entry["label_fault"]
    ]
    return [issue for _, issue in sorted(weighted_issues, key=lambda pair: -pair[0])]


def _encode_data_url(image_format: str, data: bytes) -> str:
    return f"data:image/{image_format};base64,{b64encode(data).decode()}"


def _select_frequent_classes(curves: Sequence[PrecisionRecallCurve]) -> list[int]:
    class_ids = np.argsort([-curve.object_count for curve in curves], kind="stable")
    return [index for index in class_ids[:MAX_CURVE_CLASSES].tolist() if curves[index].object_count]


def plot_curves(curves: Sequence[PrecisionRecallCurve], names: Names, path: Path) -> None:
    plotted_ids = _select_frequent_classes(curves)
    with create_chart(path, 8.5, 5.5, tuple(names[class_id] for class_id in plotted_ids)) as figure:
        axes = figure.subplots()
        lines, labels = [], []
        for rank, class_id in enumerate(plotted_ids):
            precision, recall = curves[class_id].compute_points()
            lines += axes.plot(recall, precision, "-" if rank < 10 else "--", linewidth=1.2)
            labels.append(
                f"{format_class_label(names, class_id)} "
                f"{curves[class_id].compute_average_precision():.2f}"
            )
        title_suffix = (
            ", the 20 most frequent classes" if len(plotted_ids) == MAX_CURVE_CLASSES else ""
        )
        axes.set(xlabel="recall", ylabel="precision", xlim=(0, 1), ylim=(0, 1.02))
        axes.set_title(f"Precision and recall at IoU 0.5{title_suffix}")
        figure.legend(lines, labels, loc="outside right upper", title="AP", fontsize=8)


def plot_confidence_curves(
    curves: Sequence[PrecisionRecallCurve],
    names: Names,
    min_conf: np.ndarray,
    thresholds: np.ndarray,
    path: Path,
) -> None:
    """Plot each class's precision and recall against the threshold, with a dot at `thresholds`."""
    plotted_ids = _select_frequent_classes(curves)
    with create_chart(path, 11, 4.5, [names[class_id] for class_id in plotted_ids]) as figure:
        for column, (axes, metric) in enumerate(
            zip(figure.subplots(1, 2), ("precision", "recall"), strict=True)
        ):
            lines = []
            for rank, class_id in enumerate(plotted_ids):
                curve, threshold = curves[class_id], thresholds[class_id]
                arrays = sample_curve(curve, min_conf[class_id])
                lines += axes.plot(
                    arrays["confidence"], arrays[metric], "-" if rank < 10 else "--", linewidth=1.2
                )
                axes.plot(
                    threshold,
                    curve.compute_metrics_at(threshold)[column],
                    "o",
                    color=lines[-1].get_color(),
                )
            axes.set(xlabel="confidence threshold", ylabel=metric, xlim=(0, 1), ylim=(0, 1.02))
        labels = [
            f"{format_class_label(names, index)} {thresholds[index]:g}" for index in plotted_ids
        ]
        figure.legend(lines, labels, loc="outside right upper", title="threshold", fontsize=8)


def plot_confusion(
    confusions: Counter[tuple[int, int]], names: Names, title: str, path: Path
) -> None:
    """Plot the counts by (true class, predicted class) of the most frequent classes."""
    label_counts, frequencies = Counter[int](), Counter[int]()
    for (true_id, predicted_id), count in confusions.items():
        label_counts[true_id] += count
        frequencies[true_id] += count
        frequencies[predicted_id] += count
    has_background = frequencies.pop(BACKGROUND, 0) or not frequencies
    plotted_ids = sorted(dict(frequencies.most_common(MAX_CONFUSION_CLASSES)))
    rows = plotted_ids + ([BACKGROUND] if has_background else [])
    labels = [
        "(background)" if index == BACKGROUND else format_class_label(names, index)
        for index in rows
    ]
    counts = np.array([[confusions[row, column] for column in rows] for row in rows])
    fractions = counts / [[max(label_counts[row], 1)] for row in rows]
    size_inches = 4 + 0.2 * len(rows)
    with create_chart(
        path, size_inches, size_inches, [names[class_id] for class_id in plotted_ids]
    ) as figure:
        axes = figure.subplots()
        axes.imshow(fractions, cmap="Blues", vmin=0, vmax=1)
        for row, column in np.argwhere(counts):
            color = "white" if fractions[row, column] > 0.6 else "black"
            axes.text(
                column, row, str(counts[row, column]), ha="center", va="center", color=color, size=7
            )
        axes.set_xticks(range(len(rows)), labels, rotation=90, size=8)
        axes.set_yticks(range(len(rows)), labels, size=8)
        axes.set(xlabel="predicted", ylabel="labelled", title=title)
