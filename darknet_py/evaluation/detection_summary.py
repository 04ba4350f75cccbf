"""The printed form of a detector's metrics."""

from typing import Any

from darknet_py.base.terminal import format_table
from darknet_py.evaluation.result import format_metric

CLASS_COLUMNS = ("ap", "ap50", "voc_ap", "precision", "recall")
AP_LINES = (
    "COCO      AP {ap}  AP50 {ap50}  AP75 {ap75}  small {ap_small}  medium {ap_medium}  "
    "large {ap_large}",
    "Darknet   mAP@0.5 {voc_map} over all points, {voc07_map} over VOC07's 11{note}",
)
MAX_LISTED_CLASSES = 10


def format_class_rows(metrics: dict[str, Any]) -> list[list[str]]:
    """Return a header, and a row for each class that has a label or a false positive."""
    return [["class", "boxes", *CLASS_COLUMNS, "false", "at conf"]] + [
        [
            row["name"],
            str(row["boxes"]),
            *(format_metric(row[key] if row["boxes"] else None) for key in CLASS_COLUMNS),
            str(row["false_positives"]),
            f"{row['conf']:g}",
        ]
        for row in metrics["per_class"]
        if row["boxes"] or row["false_positives"]
    ]


def format_summary(metrics: dict[str, Any], best_rates: tuple[float, float, float]) -> list[str]:
    """Return the lines below the table. `best_rates` is precision, recall and F1 at best_conf."""
    lines, counts = [metrics["protocol"]], metrics["image_level"]
    setting = "each class's threshold" if metrics["conf"] is None else f"--conf {metrics['conf']}"
    if counts["object_images"]:
        lines += _format_ap_lines(metrics)
        lines.append(
            f"best F1   {_format_rates(f'--conf {metrics["best_conf"]}', *best_rates)}; "
            f"top score {metrics['top_score']:.3f}"
        )
        if metrics["conf"] != metrics["best_conf"]:
            rates = (metrics[key] for key in ("precision", "recall", "f1"))
            lines.append(f"F1        {_format_rates(setting, *rates)}")
    clauses = [
        f"{counts[error_key]} of {counts[total_key]} {description}"
        for error_key, total_key, description in (
            ("missed_images", "object_images", "images with objects have no detection"),
            ("false_alarm_images", "background_images", "background images have a detection"),
        )
        if counts[total_key]
    ]
    lines += [f"images    at {setting}, {' and '.join(clauses)}"] if clauses else []
    if entries := metrics["unlabelled_classes"]:
        texts = ["{detections} {name} above {conf:g}".format(**entry) for entry in entries]
        texts[MAX_LISTED_CLASSES:] = ["..."] if texts[MAX_LISTED_CLASSES:] else []
        lines.append(f"unscored  detections of classes that the data lacks: {', '.join(texts)}")
    return lines + (_format_target_lines(metrics) if "target" in metrics else [])


def _format_ap_lines(metrics: dict[str, Any]) -> list[str]:
    values = {
        key: format_metric(value)
        for key, value in metrics.items()
        if isinstance(value, float | None)
    }
    absent_count = sum(not row["boxes"] for row in metrics["per_class"])
    note = f"; {absent_count} classes without boxes count as 0" if absent_count else ""
    return [line.format(**values, note=note) for line in AP_LINES]


def _format_rates(setting: str, precision: float, recall: float, f1: float) -> str:
    return f"{f1:.3f} at {setting}: precision {precision:.3f}, recall {recall:.3f}"


def _format_target_lines(metrics: dict[str, Any]) -> list[str]:
    ((metric, value),) = metrics["target"].items()
    rows = [[f"target {metric} {value:g}", "status", "conf", "recall", "precision"]]
    for row in metrics["per_class"]:
        cells = (
            "{:.3f} ({:.3f} to {:.3f})".format(row[key], *row[f"{key}_interval"])
            for key in ("recall", "precision")
        )
        rows.append([row["name"], row["status"], f"{row['conf']:g}", *cells])
    note = "The intervals contain, at 95%, the result on another such set of as many images."
    return ["", format_table(rows, text_column_count=2), note]
